"""Drawings of the largest parts of some scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from circuitjax.figures import backbone
from circuitjax.figures.backbone import INPUT, LOGITS
from circuitjax.figures.diagram_layout import Drawing, of_edges, of_nodes
from circuitjax.results.scores import Scores

USUAL_EDGES, USUAL_NODES = 40, 20
CANDIDATES = 20_000  # The paths that join the largest edges are sought among this many.


def drawings(scores: Scores, counts: Sequence[int]) -> list[Drawing]:
    """A drawing of about each number of parts, less any that would repeat the one before.

    They show the largest parts, and only kept ones if a method chose a circuit. There are none if
    no edge is on a path from the input to the logits.
    """
    among = np.arange(len(scores.mean)) if scores.kept is None else np.flatnonzero(scores.kept)
    order = candidates(scores, among)
    names, values = scores.names[order].tolist(), scores.mean[order].tolist()
    assert scores.shape is not None
    if not names:
        return []
    if scores.level == "edge":
        arcs = backbone.arcs_of(names, values, scores.shape)
        made = [of_edges(subgraph) for subgraph in backbone.subgraphs(arcs, counts)]
    else:
        sizes = dict.fromkeys(min(count, len(names)) for count in counts)
        made = [
            of_nodes(dict(zip(names[:size], values, strict=False)), scores.shape) for size in sizes
        ]
    return [drawing | {"count": len(_parts(drawing))} for drawing in made]


def caption(level: str, *, signed: bool, scored: bool = True) -> str:
    """How to read a drawing."""
    sign = "Blue helps the task, and orange works against it."
    if not signed:
        sign = "The method tells how much a part matters, and not whether it helps."
    if level == "edge":
        text = (
            "Information flows upward, from the input to the logits. The letters q, k and v say "
            "whether an edge enters a head's query, key or value."
        )
        size = "A line's width grows with the square root of the edge's absolute score."
    else:
        text = (
            "Information flows upward along the residual stream, which every part reads from and "
            "writes to. Scores of edges (--level=edge) show which part feeds which."
        )
        size = "A frame's width grows with the square root of the part's absolute score."
    return f"{text} {sign} {size}" if scored else text


def candidates(scores: Scores, among: np.ndarray) -> np.ndarray:
    """The largest parts in order, then the other edges at either end. Those also win a tie."""
    names = scores.names[among]
    is_end = np.strings.startswith(names, f"{INPUT}->")
    is_end |= np.strings.find(names, f"->{LOGITS}") >= 0
    order = np.lexsort((~is_end, -np.abs(scores.mean[among])))
    return among[order[is_end[order] | (np.arange(len(order)) < CANDIDATES)]]


def _parts(drawing: Drawing) -> list[dict[str, Any]]:
    return [each for each in drawing["lines"] + drawing["boxes"] if each["score"] is not None]
