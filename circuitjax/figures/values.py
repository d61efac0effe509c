"""Reads a figure's values back from it, with their places, for a page to show on demand.

So a chart is described once, to matplotlib. A place is a share of the figure, from its top left.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import FuncFormatter

_MOST_POINTS = 2000  # Of one series. Those farthest from the origin are read.
_NAMES = weakref.WeakKeyDictionary[Artist, np.ndarray]()


def name(artist: Artist, names: Any) -> None:
    """Names each point of a scatter plot, or each cell of a heat map, after its part."""
    _NAMES[artist] = np.asarray(names, str)


def read(figure: Figure) -> dict[str, list[Any]]:
    """The `grids` of a drawn figure's heat maps, and the `marks` of its points and bars."""
    panels = [
        axes for axes in figure.axes if axes.get_label() != "<colorbar>" and axes.get_visible()
    ]
    grids = [_grid(axes, image) for axes in panels for image in axes.images]
    return {"grids": grids, "marks": [mark for axes in panels for mark in _marks(axes)]}


def _grid(axes: Axes, image: AxesImage) -> dict[str, Any]:
    cells_YX: np.ndarray = np.ma.filled(np.ma.asarray(image.get_array(), float), np.nan)
    left, right, first, last = image.get_extent()
    first, last = (first, last) if image.origin == "lower" else (last, first)

    def labels(axis: Axis, start: float, stop: float, count: int) -> list[str]:
        return _described(axis, start + (np.arange(count) + 0.5) * (stop - start) / count)

    return {
        "title": _plain(axes.get_title()),
        "corners": _places(axes, [[left, first], [right, last]]),
        "rows": labels(axes.yaxis, first, last, len(cells_YX)),
        "columns": labels(axes.xaxis, left, right, cells_YX.shape[1]),
        "values": [[float(f"{x:.3g}") if np.isfinite(x) else None for x in y] for y in cells_YX],
        "names": _NAMES[image].tolist() if image in _NAMES else None,
    }


def _marks(axes: Axes) -> Iterator[list[Any]]:
    """Each mark's two corners, the name of its part if it has one, and its lines of text."""

    def marks(source: Any, points_X2: Any, corners_X2: Any, names: Any) -> Iterator[list[Any]]:
        series = "" if source.get_label().startswith("_") else _plain(source.get_label())
        xs, ys = _described(axes.xaxis, points_X2[:, 0]), _described(axes.yaxis, points_X2[:, 1])
        for (start, end), part, x, y in zip(corners_X2, names, xs, ys, strict=True):
            lines = dict.fromkeys([part, _plain(axes.get_title()), series, x, y])
            yield [start, end, part, "\n".join(filter(None, lines))]

    series: list[tuple[Artist, Any]] = [
        *((x, x.get_xydata()) for x in axes.lines if x.get_transform() == axes.transData),
        *((x, x.get_offsets()) for x in axes.collections if isinstance(x, PathCollection)),
    ]
    for artist, given in series:
        points_X2: np.ndarray = np.ma.filled(np.ma.asarray(given, float), np.nan)
        sizes_X = np.abs(points_X2).sum(1)
        kept = np.sort(np.argsort(-sizes_X)[: min(_MOST_POINTS, np.isfinite(sizes_X).sum())])
        names = _NAMES.get(artist, np.full(len(points_X2), "")).ravel()[kept].tolist()
        corners = [(place, place) for place in _places(axes, points_X2[kept])]
        yield from marks(artist, points_X2[kept], corners, names)
    for bars in (each for each in axes.containers if isinstance(each, BarContainer)):
        along = int(bars.orientation == "vertical")
        for bar, value in zip(bars, np.asarray(bars.datavalues, float), strict=True):
            if np.isfinite(value):
                point_12 = np.array([bar.get_center()])
                point_12[0, along] = value
                names = [""] if along else _described(axes.yaxis, point_12[:, 1])
                yield from marks(bars, point_12, [_places(axes, bar.get_bbox())], names)


def _described(axis: Axis, values_X: np.ndarray) -> list[str]:
    """Each value after the axis's title, or else its tick's label on an axis of categories."""
    axes, ticks, formatter = axis.axes, axis.get_majorticklocs(), axis.get_major_formatter()
    figure: Any = axes.figure
    is_x, title = axis is axes.xaxis, axis.get_label_text()
    row = [x for x in figure.axes if not is_x and x.get_position().y0 == axes.get_position().y0]
    title = title or (figure.get_supxlabel() if is_x else row[0].get_ylabel())
    title = _plain(title).partition(" (log scale")[0]
    labels = {}
    if isinstance(formatter, FuncFormatter):  # As `set_ticks` leaves it, when given labels.
        labels = dict(zip(ticks, map(_plain, formatter.format_ticks(list(ticks))), strict=True))
    texts = [
        labels.get(round(x)) or (f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.3g}") for x in values_X
    ]
    return [f"{title}: {text}" if title else text for text in texts]


def _places(axes: Axes, points_X2: Any) -> list[list[float]]:
    shares_X2 = (axes.transData + axes.figure.transFigure.inverted()).transform(points_X2)
    return np.round([0, 1] + shares_X2 * [1, -1], 4).tolist()


def _plain(text: str) -> str:
    return " ".join(text.replace(r"\$", "$").strip().splitlines())
