"""A drawing from `diagram_layout.py` as a figure, with its legend."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon, Rectangle
from matplotlib.path import Path

from circuitjax.figures import place_labels, style
from circuitjax.figures.backbone import label
from circuitjax.figures.diagram_layout import Drawing
from circuitjax.figures.display import HARMS, HELPS

DASHES = (0, (2.5, 1.5))

_LEAST_WIDTH, _CAPTION_HEIGHT = 380, 28  # In points.
_LEGEND_ROW, _LEGEND_KEY, _LEGEND_LETTER = 13, 42, 4.4


def figure_of(drawing: Drawing, *, signed: bool = True) -> Figure:
    """The figure of a circuit. If it is not `signed`, the legend does not say what helps."""
    return with_legend(drawing, _legend(drawing, signed))


def with_legend(drawing: Drawing, legend: Sequence[Line2D]) -> Figure:
    """One point of the drawing is one point on paper."""
    left, bottom, right, top = drawing["bounds"]
    legend = [*legend, *(Line2D([], [], linewidth=0, label=note) for note in drawing["notes"])]
    letters, rows = [len(str(entry.get_label())) for entry in legend], (len(legend) + 1) // 2
    longest = max(letters[:rows]) + max(letters[rows:], default=0)
    least = max(_LEAST_WIDTH, 2 * _LEGEND_KEY + _LEGEND_LETTER * longest)
    spare = max(0, least - (right - left)) / 2
    left, right = left - spare, right + spare
    bottom -= _LEGEND_ROW * (max(3, rows) + 0.5) + _CAPTION_HEIGHT * bool(drawing["columns"])
    figure = style.NotebookFigure(((right - left) / 72, (top - bottom) / 72))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(bottom, top))
    axes.set_axis_off()
    _draw_columns(axes, drawing)
    for line in drawing["lines"]:
        curve = Path(line["curve"], [Path.MOVETO, *[Path.CURVE4] * (len(line["curve"]) - 1)])
        look = {"color": line["colour"], "alpha": 0.8, "gid": line["name"]}
        look["linestyle"] = DASHES if line.get("dashed") else "-"
        axes.add_artist(PathPatch(curve, fill=False, linewidth=line["stroke"], **look))
        axes.add_artist(Polygon(line["arrow"], linewidth=0, color=line["colour"]))
    for box in drawing["boxes"]:
        _draw_box(axes, box)
    figure.legend(handles=legend, loc="lower center", ncols=2, **style.LEGEND)
    return figure


def _draw_columns(axes: Axes, drawing: Drawing) -> None:
    _, bottom, _, top = drawing["bounds"]
    for index, column in enumerate(drawing["columns"]):
        left, width = column["left"], column["right"] - column["left"]
        band = (left, bottom - _CAPTION_HEIGHT), width, top - bottom + _CAPTION_HEIGHT
        shade = "white" if index % 2 else "#f2f2f2"
        axes.add_artist(Rectangle(*band, color=shade, linewidth=0, gid=column["place"]))
        look = {"size": 8, "ha": "center", "va": "top", **place_labels.font()}
        lines = (place_labels.legible(line, 60) for line in column["caption"].split("\n"))
        axes.text(left + width / 2, bottom, "\n".join(lines), **look)


def _draw_box(axes: Axes, box: dict[str, Any]) -> None:
    x, y, width, height = (box[key] for key in ("x", "y", "width", "height"))
    corner, shape = (x - width / 2, y - height / 2), "round,pad=0,rounding_size=3"
    look = {"facecolor": "white", "edgecolor": box["colour"], "linewidth": box["stroke"]}
    look["linestyle"] = ":" if box.get("dotted") else "-"
    axes.add_artist(FancyBboxPatch(corner, width, height, shape, gid=box["name"], **look))
    middle = y + (3 if box["labels"] else 0)
    axes.text(x, middle, label(box["name"]), size=8, ha="center", va="center")
    for kind, at in box["labels"]:
        axes.text(at, corner[1] + 2.5, kind, size=6.5, ha="center", style="italic")


def _legend(drawing: Drawing, signed: bool) -> list[Line2D]:
    parts = [each for each in drawing["lines"] + drawing["boxes"] if each["score"]]
    meanings = {HELPS: "Helps the task" if signed else "Matters", HARMS: "Works against the task"}
    used = {part["colour"] for part in parts}
    found = [Line2D([], [], color=c, label=text) for c, text in meanings.items() if c in used]
    if parts:
        widest = max(parts, key=lambda part: part["stroke"])
        text = f"Absolute score {abs(widest['score']):.3g} (square-root scale)"
        found.append(Line2D([], [], color=style.BLACK, linewidth=widest["stroke"], label=text))
    if any(box["labels"] for box in drawing["boxes"]):
        found.append(Line2D([], [], linewidth=0, label="q, k, v: a head's query, key and value"))
    if any(not line["name"] for line in drawing["lines"]):
        found.append(Line2D([], [], color=style.GREY, label="The residual stream"))
    elif any(line["score"] is None for line in drawing["lines"]):
        text = "Attention, with no score" if drawing["columns"] else "Shared keys and values"
        found.append(Line2D([], [], color=style.GREY, label=text))
    if any(box.get("dotted") for box in drawing["boxes"]):
        look: dict[str, Any] = {"color": style.GREY, "linestyle": ":"}
        found.append(Line2D([], [], label="Dotted box: a head's keys or values", **look))
    if any(line.get("dashed") for line in drawing["lines"]):
        look = {"color": style.BLACK, "linestyle": DASHES}
        found.append(Line2D([], [], label="The query's attention to this span", **look))
    return found or [Line2D([], [], color=style.GREY, label="A kept edge")]
