"""Grids of small charts from tidy frames: a panel for each value of `row` and of `column`.

Where a frame has `<y>_low` and `<y>_high`, they are drawn as its intervals. Panels, series and
categories keep the order in which they first come.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import AsinhNorm
from matplotlib.figure import Figure

from circuitjax.figures import style, values

_MOST_COLUMNS = 6
_MOST_MARKERS = 20
_MOST_ANNOTATED = 10
_MOST_SHAPES = 500  # More points are drawn as pixels, which keeps the files small.


def lines(
    frame: pd.DataFrame,
    x: str,
    y: str,
    hue: str,
    column: str | None = None,
    *,
    row: str | None = None,
    label: str,
    graded: bool = False,
) -> Figure:
    """A line for each value of `hue`. With `graded`, later ones are darker."""
    places = _values(frame, x)
    numeric = pd.api.types.is_numeric_dtype(frame[x])
    figure, panels = grid(frame, row, column, (2.3 if numeric else 3.0, 2.2), label)
    hues = _values(frame, hue)
    for panel, part in panels:
        for index, name in enumerate(hues):
            line = part[part[hue] == name]
            look: dict[str, Any] = style.series(index)
            if graded:
                look["color"] = colormaps[style.SEQUENTIAL](0.85 * (1 - (index + 1) / len(hues)))
            if len(places) > _MOST_MARKERS:
                look["marker"] = None
            if not numeric:  # So that a missing point is a gap in the line.
                line = line.set_index(x).reindex(places)
            at = line[x] if numeric else range(len(places))
            panel.plot(at, line[y], markersize=3.5, linewidth=1.2, label=_key(name), **look)
            if f"{y}_low" in line:
                ends = line[f"{y}_low"], line[f"{y}_high"]
                panel.vlines(at, *ends, color=look["color"], linewidth=2.5, alpha=0.3)
        if not numeric:
            _name_ticks(panel, places)
        elif len(places) <= _MOST_COLUMNS:
            panel.set_xticks(places)
        else:
            panel.locator_params(axis="x", integer=True, nbins=6)
        panel.axhline(0, color=style.GREY, linewidth=0.5)
    figure.supxlabel(x, fontsize=9)
    return _with_legend(figure, hue, hues)


def bars(
    frame: pd.DataFrame,
    x: str,
    y: str,
    hue: str,
    column: str | None = None,
    *,
    row: str | None = None,
    label: str,
) -> Figure:
    """For each value of `x`, a bar for each value of `hue`. A column `empty` marks empty sets."""
    places, hues = _values(frame, x), _values(frame, hue)
    size = max(1.8, len(places) * (0.1 * len(hues) + 0.14)), 2.1
    figure, panels = grid(frame, row, column, size, label)
    width = 0.8 / len(hues)
    for panel, part in panels:
        for index, name in enumerate(hues):
            bar = part[part[hue] == name].set_index(x).reindex(places)
            at = np.arange(len(places)) + (index - (len(hues) - 1) / 2) * width
            colour = style.series(index)["color"]
            panel.bar(at, bar[y], width, color=colour, label=_key(name))
            if f"{y}_low" in bar:
                panel.vlines(at, bar[f"{y}_low"], bar[f"{y}_high"], color="black", linewidth=0.7)
        for place in set(part[x][part["empty"]]) if "empty" in part else ():
            x_at, top = places.index(place), panel.get_xaxis_transform()
            panel.text(x_at, 1.02, "\N{EMPTY SET}", size=8, transform=top, ha="center", va="top")
        _name_ticks(panel, places)
        panel.set_xlim(-0.6, len(places) - 0.4)
        panel.axhline(0, color=style.GREY, linewidth=0.5)
    return _with_legend(figure, hue, hues)


def matrices(
    frame: pd.DataFrame,
    down: str,
    across: str,
    value: str,
    column: str,
    *,
    row: str | None = None,
    label: str,
    signed: bool = False,
) -> Figure:
    """Heat maps of values up to 1 in size, as percentages. A missing value is blank."""
    downs, acrosses = _values(frame, down), _values(frame, across)
    if set(downs) == set(acrosses):
        acrosses = downs
    side = max(2.0, 0.3 * len(acrosses) + 0.7)
    figure, panels = grid(frame, row, column, (side, side))
    colours, lowest = (style.DIVERGING, -100) if signed else (style.SEQUENTIAL, 0)
    for panel, part in panels:
        table = part.pivot(index=down, columns=across, values=value)
        cells = 100 * table.reindex(index=downs, columns=acrosses).to_numpy(float)
        image = panel.imshow(cells, cmap=colours, vmin=lowest, vmax=100, aspect="auto")
        for i, j in np.argwhere(np.isfinite(cells) & (len(acrosses) <= _MOST_ANNOTATED)):
            dark = abs(cells[i, j]) > 60 if signed else cells[i, j] < 55
            text, ink = str(round(cells[i, j])), "white" if dark else "black"
            panel.text(j, i, text, size=7, color=ink, ha="center", va="center", in_layout=False)
        _name_ticks(panel, acrosses)
        panel.set_yticks(range(len(downs)), [style.plain(name) for name in downs])
    figure.colorbar(image, ax=figure.axes, shrink=0.8, pad=0.01, label=label)
    return figure


def scatter(
    groups: Mapping[str, pd.DataFrame],
    x: str,
    y: str,
    titles: Sequence[str],
    *,
    diagonal: bool = True,
) -> Figure:
    """A colour for each group. Any column `name` names the points. `titles` are the two axes'."""
    figure, axes = style.panel(4.6, 4.0)
    if diagonal:
        axes.axline((0, 0), slope=1, **style.GUIDE)
    for index, (name, rows) in enumerate(groups.items()):
        look = style.series(index, label=_key(name), rasterized=len(rows) > _MOST_SHAPES)
        points = axes.scatter(rows[x], rows[y], s=15, alpha=0.7, **look)
        if "name" in rows:
            values.name(points, rows["name"])
    axes.set(xlabel=style.plain(titles[0], 50), ylabel=style.plain(titles[1], 44))
    if len(groups) > 1:
        axes.legend(**style.LEGEND)
    return figure


def score_map(
    axes: Axes, scores_XY: np.ndarray, names_XY: Any, label: str, *, signed: bool = True
) -> None:
    """Draws the named parts' scores as a heat map, from the lowest row up. NaN is dark grey."""
    reach = np.nan_to_num(np.abs(scores_XY)).max() or 1.0
    # A few parts dwarf the rest, so the colours are linear only near zero.
    scale = AsinhNorm(reach / 10, -reach, reach)
    colours = colormaps[style.DIVERGING].with_extremes(bad=style.GREY)
    image = axes.imshow(scores_XY, colours, scale, aspect="auto", origin="lower")
    values.name(image, names_XY)
    ticks = reach * np.array([-1, -0.3, -0.1, 0, 0.1, 0.3, 1])
    bar = axes.figure.colorbar(image, ticks=ticks, format="%.2g")
    bar.set_label(f"{label}\n(not linear: asinh scale)", size=8)
    bar.minorticks_off()
    bar.ax.tick_params(labelsize=8)
    bar.ax.set_ylim(-reach, reach if signed else 0)


def stack(frame: pd.DataFrame, hue: str, **columns: str) -> pd.DataFrame:
    """One copy of the rows for each named column, which becomes `value`, with its interval."""
    return pd.concat(
        frame.assign(
            **{hue: name},
            **{f"value{end}": frame.get(f"{column}{end}", np.nan) for end in ("", "_low", "_high")},
        )
        for column, name in columns.items()
    )


def blank(frame: pd.DataFrame, column: str, hidden: pd.Series) -> pd.DataFrame:
    """Hides some of a column's values, and their intervals, but keeps their places in a chart."""
    names = [column, f"{column}_low", f"{column}_high"]
    return frame.assign(**{name: np.where(hidden, np.nan, frame[name]) for name in names})


def rows_at(frame: pd.DataFrame, values: Mapping[Any, Any]) -> pd.DataFrame:
    """The rows that have these values, by column. A column that the frame lacks is ignored."""
    for column, value in values.items():
        if column in frame:
            frame = frame[frame[column] == value]
    return frame


def grid(
    frame: pd.DataFrame,
    row: str | None,
    column: str | None,
    size: tuple[float, float],
    label: str = "",
    *,
    shared: bool = True,
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """The figure, and each panel with its rows of the frame. Without `row`, the columns wrap.

    Panels whose axes are not `shared` are left out where they would be empty.
    """
    columns = _values(frame, column) if column else [""]
    rows = _values(frame, row) if row else [None]
    height = len(rows) if row else math.ceil(len(columns) / _MOST_COLUMNS)
    width = len(columns) if row else math.ceil(len(columns) / height)
    size = size[0] + 1.2 / width, size[1] + 0.6 / height  # Room for the outer labels.
    figure, axes = style.panels(height, width, size, sharex=shared and bool(row), sharey=shared)
    cells = [(down, across) for down in rows for across in columns]
    for unused in axes.flat[len(cells) :]:
        unused.remove()
    for panel, down in zip(axes[:, 0], rows if row else rows * height, strict=True):
        names = [style.plain(down)] if len(rows) > 1 else []
        panel.set_ylabel("\n".join([*names, label]).strip(), fontsize=9)
    for panel, across in zip(axes.flat, columns, strict=False):
        panel.set_title(style.plain(across), fontsize=9)
    parts = [rows_at(frame, {row: down, column: across}) for down, across in cells]
    filled = list(zip(axes.flat, parts, strict=False))
    for panel, part in filled:
        panel.set_visible(shared or not part.empty)
    return figure, [(panel, part) for panel, part in filled if panel.get_visible()]


def _key(name: Any) -> str:
    """A series' label. matplotlib would hide one that starts with an underscore."""
    return f" {style.plain(name)}"


def _values(frame: pd.DataFrame, column: str) -> list[Any]:
    return frame[column].drop_duplicates().tolist()


def _name_ticks(panel: Axes, names: Sequence[Any]) -> None:
    labels = [style.plain(name) for name in names]
    turn = 45 if len(names) < 12 else 90
    panel.set_xticks(range(len(names)), labels, rotation=turn, ha="right", rotation_mode="anchor")


def _with_legend(figure: Figure, title: str, names: Sequence[Any]) -> Figure:
    first = figure.axes[0]
    handles: Any = first.containers or first.lines[: len(names)]
    labels = [style.plain(name) for name in names]
    look: dict[str, Any] = style.LEGEND | {"title": title, "title_fontsize": 8}
    figure.legend(handles, labels, loc="outside right upper", **look)
    return figure
