"""Reads a drawn graph back from its figure: what is joined to what, and what crosses what."""

import numpy as np
from matplotlib.patches import FancyBboxPatch, PathPatch, Rectangle


def drawn(figure):
    """Each box's bounds, and each line's name with points along it."""
    artists, along = figure.axes[0].get_children(), np.linspace(0.005, 0.995, 25)
    boxes = {x.get_gid(): x.get_bbox() for x in artists if isinstance(x, FancyBboxPatch)}
    lines = [
        (x.get_gid(), np.vstack([piece(along) for piece, _ in x.get_path().iter_bezier()][1:]))
        for x in artists
        if isinstance(x, PathPatch)
    ]
    return boxes, lines


def reached(start, pairs):
    found = set(start)
    while more := {far for near, far in pairs if near in found} - found:
        found |= more
    return found


def assert_clear(figure):
    """No line passes behind a box, no boxes overlap, and a box at a place is in its column."""
    boxes, lines = drawn(figure)
    points = np.vstack([points for _, points in lines])
    artists = figure.axes[0].get_children()
    columns = {x.get_gid(): x.get_bbox() for x in artists if isinstance(x, Rectangle)}
    for name, box in boxes.items():
        assert not box.count_contains(points) and box.count_overlaps(list(boxes.values())) == 1
        if place := name.partition("@")[2]:
            assert columns[place].x0 <= box.x0 and box.x1 <= columns[place].x1


def ends(figure):
    """For each line's name, the box that it leaves and the box that it points at, or None."""
    boxes, lines = drawn(figure)

    def at(point, reach):
        near = (name for name, box in boxes.items() if box.padded(0.1, reach).contains(*point))
        return next(near, None)

    return {name: (at(points[0], 2), at(points[-1], 7)) for name, points in lines}


def assert_joined(figure):
    """Every box is on a path of lines from an input to the logits."""
    boxes, pairs = set(drawn(figure)[0]), [pair for pair in ends(figure).values() if pair[0]]
    first, last = ({name for name in boxes if name.startswith(x)} for x in ("input", "logit"))
    assert reached(first, pairs) == reached(last, [pair[::-1] for pair in pairs]) == boxes
