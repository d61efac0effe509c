"""Prunes an attribution graph by influence, as circuit-tracer does. Axes: S source, R target."""

import dataclasses
from typing import NamedTuple

import numpy as np

from circuitjax.errors import InputError, check_number
from circuitjax.results.attribution_graph import BIAS, REST, AttributionGraph, is_first

_LEAST_ROW_SUM = 1e-10


@dataclasses.dataclass(frozen=True)
class Thresholds:
    """The shares of all influence that the kept nodes, and then the kept edges, must reach."""

    node_threshold: float = 0.8
    edge_threshold: float = 0.98

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < check_number(name, value) <= 1:
                raise InputError(f"{name} is {value}; use a share above 0 and at most 1.")


class Pruned(NamedTuple):
    """The part of a graph that is drawn. Its node `input@0` stands for the whole first position.

    Attributes:
      nodes: Indices into the graph's nodes, in their order.
      cumulative: For each, the share of influence that it and all more influential nodes have.
      source: The kept edges, as indices into the graph's nodes.
      score: For each of those, the influence that passes along it.
      share: The share of the target's value that comes directly from kept neurons and tokens.
    """

    nodes: np.ndarray
    cumulative: np.ndarray
    source: np.ndarray
    target: np.ndarray
    weight: np.ndarray
    score: np.ndarray
    share: float


def prune(graph: AttributionGraph, thresholds: Thresholds) -> Pruned:
    """The nodes and edges with the most influence on the logit."""
    weights_RS = merged(graph)
    is_fixed = graph.neuron < 0  # Only neurons are pruned.
    influence_S = _influence(weights_RS, graph.layer)[1]
    influence_S[-1] = 0  # The logit has none on itself.
    kept = is_fixed | _reaching(influence_S, thresholds.node_threshold)

    nodes = np.flatnonzero(kept)
    among_RS = weights_RS[np.ix_(nodes, nodes)]
    shares_RS, reach_R = _influence(among_RS, graph.layer[nodes])
    scores_RS = shares_RS * reach_R[:, None]
    is_edge_RS = _reaching(scores_RS, thresholds.edge_threshold)
    while True:
        stays = is_fixed[nodes] | (is_edge_RS.any(0) & is_edge_RS.any(1))
        if not (is_edge_RS[~stays].any() or is_edge_RS[:, ~stays].any()):
            break
        is_edge_RS &= stays & stays[:, None]

    order = np.argsort(-influence_S, kind="stable")
    cumulative = np.empty(len(order))
    cumulative[order] = np.cumsum(influence_S[order]) / max(influence_S.sum(), _LEAST_ROW_SUM)
    target, source = (nodes[ends] for ends in np.nonzero(is_edge_RS))
    nodes = nodes[stays]
    direct = weights_RS[-1, nodes[graph.position[nodes] >= 0]].sum(dtype=np.float64)
    edges = source, target, weights_RS[target, source], scores_RS[is_edge_RS]
    return Pruned(nodes, cumulative[nodes].clip(max=1), *edges, _share(direct, graph))


def merged(graph: AttributionGraph) -> np.ndarray:
    """The weights [target, source], where all edges from the first position leave its token."""
    weights_RS = graph.matrix()
    is_sink = (graph.neuron >= 0) & is_first(graph.position, len(graph.tokens))
    weights_RS[:, 0] += weights_RS[:, is_sink].sum(1)
    weights_RS[is_sink], weights_RS[:, is_sink] = 0, 0
    return weights_RS


def shares(graph: AttributionGraph) -> dict[str, float]:
    """The target's value by where it comes from directly. The three shares sum to 1."""
    is_direct = graph.target == len(graph.names) - 1
    names, weight = graph.names[graph.source[is_direct]], graph.weight[is_direct].astype(float)
    kinds = {"graph": ~np.isin(names, [BIAS, REST]), "bias": names == BIAS, "rest": names == REST}
    return {f"share_{kind}": _share(weight[mask].sum(), graph) for kind, mask in kinds.items()}


def _share(part: float, graph: AttributionGraph) -> float:
    return float(part / graph.target_value) if graph.target_value else np.nan


def _influence(weights_RS: np.ndarray, layer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """|W| with rows that sum to 1, and each node's influence on the last node, whose own is 1."""
    shares_RS = np.abs(weights_RS, dtype=np.float64)
    shares_RS /= np.maximum(shares_RS.sum(1, keepdims=True), _LEAST_ROW_SUM)
    influence_S = np.zeros(len(layer))
    influence_S[-1] = 1
    for each in np.unique(layer[layer >= 0])[::-1]:  # No edge stays within a layer.
        influence_S += (influence_S[layer == each, None] * shares_RS[layer == each]).sum(0)
    return shares_RS, influence_S


def _reaching(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Which scores are at least as large as the first at which the sorted sum reaches its share.

    >>> _reaching(np.array([1, 6, 0, 3]), 0.8).tolist()
    [False, True, False, True]
    """
    falling = np.sort(scores[scores > 0])[::-1]
    if not falling.size:
        return scores > 0
    sums = np.cumsum(falling)
    return scores >= falling[-1 if threshold == 1 else np.searchsorted(sums, threshold * sums[-1])]
