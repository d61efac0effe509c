"""What all figures share. Nothing here touches pyplot or matplotlib's global settings."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuitjax.figures.display import HARMS, HELPS

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
BLUE, ORANGE, GREEN, PINK = HELPS, "#e69f00", "#009e73", "#cc79a7"
SKY, RED, BLACK, GREY = "#56b4e9", HARMS, "#000000", "#888888"
COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, RED, BLACK)
MARKERS = "osD^vP"
SEQUENTIAL = "viridis"
DIVERGING = "RdBu_r"

# Keyword arguments of every legend, and of a line that marks a reference value.
LEGEND: dict[str, Any] = {"frameon": False, "fontsize": 8}
GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.8}


class NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot. A viewer's HTML may take its place there."""

    viewer: Callable[[], str] | None = None

    def _repr_html_(self) -> str | None:
        return (self.viewer() or None) if self.viewer else None

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def panels(
    rows: int = 1,
    columns: int = 1,
    size: tuple[float, float] = (6.0, 3.5),
    *,
    sharex: bool = False,
    sharey: bool = False,
) -> tuple[Figure, np.ndarray]:
    """A figure and its axes [rows, columns]. `size` is one panel's width and height in inches."""
    figure = NotebookFigure((size[0] * columns + 0.6, size[1] * rows + 0.6), layout="constrained")
    axes = figure.subplots(rows, columns, sharex=sharex, sharey=sharey, squeeze=False)
    for each in axes.flat:
        each.spines[["top", "right"]].set_visible(False)
        each.tick_params(labelsize=8)
    return figure, axes


def panel(width: float, height: float) -> tuple[Figure, Axes]:
    """A figure with one panel of this size in inches."""
    figure, axes = panels(size=(width, height))
    return figure, axes[0, 0]


def series(index: int, **more: Any) -> dict[str, Any]:
    """The colour and marker of a figure's `index`th line, with `more` of its keyword arguments."""
    return dict(color=COLOURS[index % len(COLOURS)], marker=MARKERS[index % len(MARKERS)], **more)


def plain(text: object, most: int = 28) -> str:
    r"""A user's text as a label: on one line, shortened, and never read as mathematics.

    >>> print(plain("from $1\nto $2"))
    from \$1 to \$2
    """
    return shortened(str(text), most).replace("$", r"\$")


def shortened(text: str, most: int) -> str:
    """The text on one line, with its middle left out if it is too long."""
    line = " ".join(text.splitlines())
    cut = f"{line[: most // 2]}\N{HORIZONTAL ELLIPSIS}{line[-(most // 2 - 1) :]}"
    return line if len(line) <= most else cut
