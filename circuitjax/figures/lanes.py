"""Places a graph's nodes in rows, as Sugiyama's method does.

An edge gets a lane of its own in every row that it crosses. It bends only between two rows, so it
never passes behind a node. Each place has a column, and an edge's lanes are in its source's.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from scipy.optimize import isotonic_regression

from circuitjax.figures.backbone import Arc, depth
from circuitjax.parts.names import split

# A node's name, or an arc and the row in which it has a lane.
Slot = Hashable

_SWEEPS = 12
_LANE_WIDTH, _MARGIN = 4.5, 7.0  # In points. The margin is around a node.


def rows_of(arcs: Sequence[Arc]) -> dict[str, int]:
    """Each node's row: 0 if nothing feeds it, and else the highest below all that it feeds."""
    below: dict[str, int] = defaultdict(int)
    for arc in sorted(arcs, key=lambda arc: -depth(arc.source)):
        below[arc.source] = max(below[arc.source], below[arc.target] + 1)
    top, fed = max(below.values()), {arc.target for arc in arcs}
    return {node: top - count if node in fed else 0 for node, count in below.items()}


def route(arc: Arc, rows: Mapping[str, int]) -> list[Slot]:
    """An arc's slot in each row, from its source to its target."""
    lanes = [(arc, row) for row in range(rows[arc.source] + 1, rows[arc.target])]
    return [arc.source, *lanes, arc.target]


def arrange(
    arcs: Sequence[Arc],
    rows: Mapping[str, int],
    widths: Mapping[str, float],
    columns: Mapping[str, float],
) -> tuple[dict[Slot, float], list[float]]:
    """The x of each slot's middle and of the columns' borders, in points.

    `widths` are the nodes', and `columns` has the least width of each place. Each sweep sorts every
    row by where its slots' neighbours are, which leaves few crossings.
    """
    cells: dict[tuple[int, str], dict[Slot, float]] = defaultdict(dict)
    for node, row in rows.items():
        cells[row, split(node).place][node] = widths[node] + _MARGIN
    lower: dict[Slot, list[Slot]] = defaultdict(list)
    upper: dict[Slot, list[Slot]] = defaultdict(list)
    for arc in arcs:
        slots = route(arc, rows)
        for row, lane in enumerate(slots[1:-1], rows[arc.source] + 1):
            cells[row, split(arc.source).place][lane] = _LANE_WIDTH
        for under, over in itertools.pairwise(slots):
            lower[over].append(under)
            upper[under].append(over)
    needed = dict(columns)
    for (_, place), cell in cells.items():
        needed[place] = max(needed[place], sum(cell.values()) + _MARGIN)
    borders = [0.0, *itertools.accumulate(needed.values())]
    sides = dict(zip(columns, itertools.pairwise(borders), strict=True))
    x = {slot: sum(sides[place]) / 2 for (_, place), cell in cells.items() for slot in cell}
    both = {slot: lower[slot] + upper[slot] for slot in x}
    for arc in arcs:
        if arc.changes_place:  # It rises straight, and then crosses.
            own = route(arc, rows)[1:-1]
            both |= dict.fromkeys(own, own)
    for sweep in range(2 * _SWEEPS):
        is_upward = sweep % 2
        neighbours = both if sweep >= _SWEEPS else lower if is_upward else upper
        for row, place in sorted(cells, reverse=not is_upward):
            near = {slot: neighbours[slot] or [slot] for slot in cells[row, place]}
            wanted = {slot: sum(map(x.__getitem__, n)) / len(n) for slot, n in near.items()}
            x |= _packed(wanted, cells[row, place], *sides[place])
    return x, borders


def _packed(
    wanted: Mapping[Slot, float], widths: Mapping[Slot, float], left: float, right: float
) -> dict[Slot, float]:
    """The positions nearest to those wanted at which no slot overlaps another or a border."""
    order = sorted(wanted, key=wanted.__getitem__)
    widths_X = np.array([widths[slot] for slot in order])
    touching_X = widths_X.cumsum() - widths_X / 2
    shifts_X = isotonic_regression([wanted[slot] for slot in order] - touching_X).x
    shifts_X = shifts_X.clip(left + _MARGIN / 2, right - _MARGIN / 2 - widths_X.sum())
    return dict(zip(order, (touching_X + shifts_X).tolist(), strict=True))
