"""Places on an axis: a span's name or a position, with the prompt's text there."""

import functools
import unicodedata
from collections.abc import Sequence
from typing import Any

from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from circuitjax.figures import style
from circuitjax.parts.names import is_position

# matplotlib's own font lacks many scripts. Those of these that are installed fill in for it.
_FONTS = (
    *("DejaVu Sans", "Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei"),
    *("Droid Sans Fallback", "Arial Unicode MS", "Hiragino Sans", "Microsoft YaHei"),
    *("Malgun Gothic", "Noto Sans Devanagari", "Noto Sans Thai"),
)
_LONGEST = 20


def quoted(text: str) -> str:
    r"""Text in quotes that show its spaces, with what does not print written as Python does.

    >>> print(quoted(" a\n"))
    “ a\n”
    """
    shown = "".join(char if char.isprintable() else _escaped(char) for char in text)
    return f"\N{LEFT DOUBLE QUOTATION MARK}{shown}\N{RIGHT DOUBLE QUOTATION MARK}"


def legible(text: str, most: int = _LONGEST) -> str:
    """`style.plain`, with its code in place of a character that no installed font can draw."""
    return style.plain("".join(c if _can_draw(c) else _escaped(c) for c in text), most)


def font() -> dict[str, Any]:
    """The keyword arguments of any text that `legible` made."""
    return {"fontfamily": list(_installed())}


def in_any_script(figure: Figure) -> Figure:
    """Gives `font` to all of a figure's text."""
    for text in figure.findobj(Text):
        text.set(**font())
    return figure


def caption(place: str, text: str) -> str:
    """One example's text at a place, if there is one, over the place's name."""
    if text:
        return f"{style.shortened(quoted(text), _LONGEST)}\n{style.shortened(place, _LONGEST)}"
    return f"position\n{place}" if is_position(place) else style.shortened(place, _LONGEST)


def name_places(axes: Axes, places: Sequence[tuple[str, str]], at: Sequence[float]) -> None:
    """Labels the x axis with some places, each a name and one example's text there."""
    labels = [
        f"{_left_to_right(legible(quoted(text)))}  {legible(name)}" if text else legible(name)
        for name, text in places
    ]
    turn = 45 if len(places) <= 20 else 90
    look: dict[str, Any] = font() | {"ha": "right", "va": "top" if turn == 45 else "center"}
    axes.set_xticks(at, labels, rotation=turn, rotation_mode="anchor", **look)


def _left_to_right(text: str) -> str:
    """Keeps Hebrew or Arabic from turning the position beside it, such as -5, into 5-."""
    if any(unicodedata.bidirectional(char) in ("R", "AL") for char in text):
        return f"\N{LEFT-TO-RIGHT MARK}{text}\N{LEFT-TO-RIGHT MARK}"
    return text


def _escaped(char: str) -> str:
    return char.encode("unicode_escape").decode()


@functools.cache
def _installed() -> dict[str, str]:
    known = set(font_manager.get_font_names())
    return {name: font_manager.findfont(name) for name in _FONTS if name in known}


def _can_draw(char: str) -> bool:
    return any(font_manager.get_font(x).get_char_index(ord(char)) for x in _installed().values())
