"""Results as a notebook shows them."""

import html
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

HELPS, HARMS = "#0072b2", "#d55e00"

_ROWS = 10


def colour(score: float) -> str:
    """The colour of a part with this score, in every drawing."""
    return HARMS if score > 0 else HELPS


def counted(count: int, noun: str) -> str:
    """A number with its noun.

    >>> counted(1, "edge"), counted(1200, "edge")
    ('1 edge', '1,200 edges')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ending(text: str, most: int) -> str:
    """A prompt shortened to its last characters.

    >>> ending("The capital of France is", 12)
    '...France is'
    """
    return text if len(text) <= most else f"...{text[3 - most :]}"


def table(title: str, frame: "pd.DataFrame") -> str:
    """A title over the first rows of a frame."""
    more = f" (the first {_ROWS} of {len(frame):,})" if len(frame) > _ROWS else ""
    rows = frame.head(_ROWS).to_html(index=False, float_format="{:.3g}".format)
    return f"<p><b>{html.escape(title)}</b>{more}</p>{rows}"


def shared_name(model: str) -> str:
    """A model's name for files that are made to be shared. Of a path, that is its last name.

    >>> shared_name("/home/ada/secret/tiny/"), shared_name("openai-community/gpt2")
    ('tiny', 'openai-community/gpt2')
    """
    path = PureWindowsPath(model)  # It takes either slash.
    return path.name if path.anchor or model.startswith(("~", "..")) else model
