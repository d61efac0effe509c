"""Results as a notebook shows them."""

import html
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING

import numpy as np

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


def table(title: str, frame: "pd.DataFrame", beside: str = "") -> str:
    """A title over the first rows of a frame, and perhaps more HTML beside them."""
    more = f" (the first {_ROWS} of {len(frame):,})" if len(frame) > _ROWS else ""
    rows = frame.head(_ROWS).to_html(index=False, float_format="{:.3g}".format)
    layout = "display:flex;flex-wrap:wrap;gap:2em;align-items:start"
    return f'<p><b>{html.escape(title)}</b>{more}</p><div style="{layout}">{rows}{beside}</div>'


def heat_map(scores_LQ: np.ndarray) -> str:
    """Layers by heads and the MLP, as SVG. Blue helps; a cell's name and score show on hover."""
    (layers, columns), reach = scores_LQ.shape, np.abs(scores_LQ).max() or 1.0
    side, cells = min(20, 420 // max(layers, columns)) or 1, []
    for (layer, column), score in np.ndenumerate(scores_LQ):
        name = f"m{layer}" if column == columns - 1 else f"a{layer}.h{column}"
        cells.append(
            f'<rect x="{column}" y="{layer}" width="1" height="1" '
            f'fill="{colour(score)}" opacity="{abs(score) / reach:.3f}">'
            f"<title>{name}: {score:+.3g}</title></rect>"
        )
    return (
        f'<div><svg viewBox="0 0 {columns} {layers}" width="{side * columns}" '
        f'style="background:#fff;border:1px solid #888">{"".join(cells)}</svg>'
        "<br><small>Layers down; heads across, then the MLP. Blue is negative.</small></div>"
    )


def shared_name(model: str) -> str:
    """A model's name for files that are made to be shared. Of a path, that is its last name.

    >>> shared_name("/home/ada/secret/tiny/"), shared_name("openai-community/gpt2")
    ('tiny', 'openai-community/gpt2')
    """
    path = PureWindowsPath(model)  # It takes either slash.
    return path.name if path.anchor or model.startswith(("~", "..")) else model
