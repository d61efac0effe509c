"""Lays a graph out as boxes and arrows, which `viewer.js` and `diagram_figure.py` both draw.

A drawing holds JSON values. Its lengths are in points, and y grows from the input to the logits.
With `columns`, a node such as `m0@S2` stands in the column of its place.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from circuitjax.figures import backbone, display, lanes, style
from circuitjax.figures.backbone import INPUT, LOGITS, Arc
from circuitjax.parts.graph import Shape
from circuitjax.parts.names import split

Drawing = dict[str, Any]
Columns = Mapping[str, str]  # The caption under each place, from left to right.

_MOST_ABREAST = 8
_ROW, _BOX_HEIGHT, _PORT, _GAP = 46.0, 20.0, 5.5, 8.0
_CROSSING = 5.0  # The height that a row gains for each edge from another column.
_ONE_COLUMN = {"": ""}


def of_edges(
    arcs: Sequence[Arc], rows: Mapping[str, int] | None = None, columns: Columns = _ONE_COLUMN
) -> Drawing:
    """Nodes in `rows`, by default as few as can be, and arcs in the lanes between the nodes."""
    rows = rows or lanes.rows_of(arcs)
    entering: dict[str, list[Arc]] = defaultdict(list)
    leaving: dict[str, list[Arc]] = defaultdict(list)
    for arc in arcs:
        entering[arc.target].append(arc)
        leaving[arc.source].append(arc)
    widths = {
        node: max(_box_width(node), _PORT * max(len(leaving[node]), len(entering[node]) + 3))
        for node in rows
    }
    least = {place: _text_width(caption) for place, caption in columns.items()}
    x, borders = lanes.arrange(arcs, rows, widths, least)
    crossing = Counter(rows[arc.target] for arc in arcs if arc.changes_place)
    steps = (_ROW + _CROSSING * min(crossing[row], 10) for row in range(1, max(rows.values()) + 1))
    y = [0.0, *itertools.accumulate(steps)]
    across = {arc: [x[slot] for slot in lanes.route(arc, rows)] for arc in arcs}
    starts: dict[Arc, float] = {}
    ends: dict[Arc, float] = {}
    boxes = []
    for node, row in rows.items():
        outgoing = sorted(leaving[node], key=lambda arc: across[arc][1])
        starts |= _spread([outgoing], x[node], widths[node])
        incoming = sorted(entering[node], key=lambda arc: across[arc][-2])
        # A head's inputs are grouped by kind, each on the side that its first edge comes from.
        kinds = dict.fromkeys(arc.kind for arc in incoming)
        groups = [[arc for arc in incoming if arc.kind == kind] for kind in kinds]
        ends |= _spread(groups, x[node], widths[node])
        labels = [
            [each[0].kind, sum(ends[arc] for arc in each) / len(each)]
            for each in groups
            if each[0].kind
        ]
        boxes.append(_box(node, x[node], y[row], widths[node], labels=labels))
    reach, lines = max((abs(arc.score or 0) for arc in arcs), default=0), []
    for arc in reversed(arcs):
        stops = [starts[arc], *across[arc][1:-1], ends[arc]]
        points = [
            [at, y[row] + side * _BOX_HEIGHT / 2]
            for row, at in enumerate(stops, rows[arc.source])
            for side in (-1, 1)
        ][1:-1]
        look = _look(arc.score, reach)
        lines.append({"name": arc.name, "ends": list(arc[:2]), "points": points, **look})
    return _framed(boxes, lines, columns, borders)


def of_nodes(
    scores: Mapping[str, float],
    shape: Shape,
    columns: Columns = _ONE_COLUMN,
    read: Collection[str] = ("",),
    *,
    in_order: bool = True,
) -> Drawing:
    """Each sublayer's parts stand in a row beside the residual stream of their place.

    The places in `read` have logits. If the columns are `in_order` of the prompt, a head also reads
    the streams to its left.
    """

    def depth(name: str) -> float:
        """A parallel block's MLP reads the stream where its heads do."""
        return backbone.depth(name) - (shape.parallel and name.startswith("m"))

    reach, depths = max(map(abs, scores.values())), sorted(set(map(depth, scores)))
    half, top = _BOX_HEIGHT / 2, _ROW * (len(depths) + 0.6)
    boxes, lines, borders = [], [], [0.0]
    margin = _box_width(LOGITS) / 2 + _GAP
    for place, caption in columns.items():
        stream, at = borders[-1] + margin, place and f"@{place}"
        right = max(stream + margin, borders[-1] + _text_width(caption))
        boxes.append(_box(INPUT + at, stream, 0, _box_width(INPUT)))
        if place in read:
            boxes.append(_box(LOGITS + at, stream, top, _box_width(LOGITS)))
        lines.append(_stream([[stream, half], [stream, top - half]]) | {"stroke": 2.0})
        own = sorted((name for name in scores if split(name).place == place), key=depth)
        for level, names in itertools.groupby(own, depth):
            y, left = _ROW * (depths.index(level) + 0.8), stream + 2 * _GAP
            for name in _cut(list(names), at):
                x, width = left + _box_width(name) / 2, _box_width(name)
                first = margin if in_order and name.startswith("a") else stream
                boxes.append(_box(name, x, y, width, **_look(scores.get(name), reach)))
                under, over = y - 2 * half, y + 1.7 * half
                lines.append(_stream([[first, under], [x, under], [x, y - half]]))
                lines.append(_stream([[x, y + half], [x, over], [stream, over]]))
                left += width + _GAP
            right = max(right, left)
        borders.append(right)
    return _framed(boxes, lines, columns, borders)


def of_rows(rows: Sequence[Sequence[str]]) -> Drawing:
    """Boxes alone, in rows from the lowest."""
    width = max(_box_width(name) for row in rows for name in row) + _GAP
    boxes = [
        _box(name, (x + 0.5) * width, y * (_BOX_HEIGHT + _GAP), width - _GAP)
        for y, row in enumerate(rows)
        for x, name in enumerate(row)
    ]
    return _framed(boxes, [], _ONE_COLUMN, [0, width * max(map(len, rows))])


def _cut(row: list[str], at: str) -> list[str]:
    if len(row) <= _MOST_ABREAST + 1:
        return row
    return [*row[:_MOST_ABREAST], f"{len(row) - _MOST_ABREAST} more{at}"]


def _look(score: float | None, reach: float) -> dict[str, Any]:
    if not score:
        return {"score": score, "colour": style.GREY, "stroke": 0.8}
    stroke = 0.3 + 3.2 * (abs(score) / reach) ** 0.5
    return {"score": score, "colour": display.colour(score), "stroke": round(stroke, 2)}


def _box(name: str, x: float, y: float, width: float, **more: Any) -> dict[str, Any]:
    sizes = {"x": x, "y": y, "width": width, "height": _BOX_HEIGHT}
    return {"name": name, **sizes, "labels": [], **_look(None, 1), **more}


def _box_width(node: str) -> float:
    return _text_width(backbone.label(node))


def _text_width(text: str) -> float:
    """Chinese, Japanese and Korean characters are twice as wide as others."""
    letters = (len(line) + sum(ord(x) > 0x2E7F for x in line) for line in text.split("\n"))
    return 12 + 5.2 * max(letters)


def _spread(groups: Sequence[Sequence[Arc]], middle: float, width: float) -> dict[Arc, float]:
    """The x at which each arc meets a box. One place stays free between two groups."""
    places = [arc for group in groups for arc in (*group, None)][:-1]
    step = width / max(1, len(places))
    return {arc: middle - width / 2 + step * (i + 0.5) for i, arc in enumerate(places) if arc}


def _stream(points: list[list[float]]) -> dict[str, Any]:
    return {"name": "", "ends": [], "points": points, **_look(None, 1)}


def _framed(
    boxes: list[dict[str, Any]],
    lines: list[dict[str, Any]],
    columns: Columns,
    borders: Sequence[float],
) -> Drawing:
    """Gives each line its arrowhead and its curve, and the drawing its bounds and columns."""
    top = max(box["y"] for box in boxes)
    bounds = [borders[0] - _GAP, -_BOX_HEIGHT, borders[-1] + _GAP, top + _BOX_HEIGHT]
    lines = [_with_arrow(line.pop("points"), line["stroke"]) | line for line in lines]
    bands = [
        {"place": place, "caption": columns[place], "left": left, "right": right}
        for place, (left, right) in zip(columns, itertools.pairwise(borders), strict=True)
        if place
    ]
    return {"bounds": bounds, "boxes": boxes, "lines": lines, "columns": bands, "notes": []}


def _with_arrow(points: list[list[float]], stroke: float) -> dict[str, Any]:
    """`curve` is a first point, then three for each cubic Bezier piece. `arrow` is a triangle."""
    points_X2 = np.array(points, float)
    tip, last = points_X2[-1].copy(), points_X2[-1] - points_X2[-2]
    ahead = np.array([0, 1.0]) if last[1] else np.sign(last)
    points_X2[-1] -= 5 * ahead
    wing = (1.7 + stroke / 2) * ahead[::-1]
    curve = [points_X2[0]]
    for start, end in itertools.pairwise(points_X2):
        rise = [0, (end[1] - start[1]) / 2]
        curve += [start + rise, end - rise, end]
    arrow = [points_X2[-1] - wing, tip, points_X2[-1] + wing]
    return {"curve": np.round(curve, 1).tolist(), "arrow": np.round(arrow, 1).tolist()}
