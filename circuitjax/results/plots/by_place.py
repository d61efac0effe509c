"""Figures of scores by position or by span."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from circuitjax.figures import place_circuit, place_maps
from circuitjax.figures.diagram_layout import Drawing
from circuitjax.parts.names import Placed
from circuitjax.results.place_scores import nodes_by_place, place_texts, top_between, top_within
from circuitjax.results.plots import diagram
from circuitjax.results.scores import Scores

_DRAWN_NODES, _DRAWN_EDGES = 30, 60


def layer_figure(scores: Scores, label: str) -> Figure:
    """The scores by layer and place."""
    maps, _, shown = layer_maps(scores)
    return place_maps.layers(place_texts(scores), maps, shown, label)


def layer_maps(scores: Scores) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """The maps [places, layers] by title, the heads' scores, and the places that fit on an axis."""
    nodes_PLQ = nodes_by_place(scores)
    heads_PLH = nodes_PLQ[..., :-1]
    maps = {} if scores.stream_by_span is None else {"Residual stream": scores.stream_by_span}
    maps["MLP"] = nodes_PLQ[..., -1]
    maps["Attention"] = np.where(np.isnan(heads_PLH).all(-1), np.nan, np.nansum(heads_PLH, -1))
    maps = {title: map_PL for title, map_PL in maps.items() if not np.isnan(map_PL).all()}
    shown = place_maps.strongest([*maps.values(), heads_PLH.reshape(len(heads_PLH), -1)])
    return maps, heads_PLH, shown


def largest_parts(scores: Scores) -> list[Placed]:
    """The parts at their places that a drawing chooses among, from the largest."""
    count = diagram.CANDIDATES
    return by_size([*top_within(scores, count), *top_between(scores, count)])


def usual_size(scores: Scores) -> int:
    return _DRAWN_EDGES if scores.level == "edge" else _DRAWN_NODES


def circuit_drawing(scores: Scores, parts: Sequence[Placed], count: int) -> Drawing | None:
    """About `count` of the `largest_parts`. None if no edge is on a path to the logits."""
    assert scores.shape is not None
    if not parts:
        return None
    return place_circuit.drawing_of(parts, scores.shape, place_texts(scores), count)


def by_size(parts: Sequence[Placed]) -> list[Placed]:
    return sorted(parts, key=lambda part: -abs(part.score))
