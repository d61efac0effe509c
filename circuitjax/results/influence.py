"""Prunes an attribution graph by influence, as circuit-tracer does. Axes: S source, R target."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from circuitjax.errors import InputError, check_number
from circuitjax.results.attribution_graph import (
    BIAS,
    REST,
    AttributionGraph,
    FeatureGraph,
    is_first,
)

_LEAST_ROW_SUM = 1e-10
_ROWS_AT_ONCE = 256  # A long prompt's graph has tens of millions of edges.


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
    """The nodes and edges with the most influence on the logits. Only edges that exist are held."""
    weights_RS, count, is_error = merged(graph), len(graph.names), graph.is_error
    is_fixed = (graph.neuron < 0) & ~is_error
    influence_S = _influence(weights_RS, graph.layer, graph.logit_weights)[1]
    direct_S = weights_RS[[graph.logit]].toarray()[0]
    influence_S[graph.logit :] = 0  # A logit has none on itself.
    nodes = np.flatnonzero(is_fixed | _reaching(influence_S, thresholds.node_threshold))

    among_RS = weights_RS[nodes][:, nodes]
    del weights_RS
    totals_R, reach_R = _influence(among_RS, graph.layer[nodes], graph.logit_weights)
    rows = np.arange(len(nodes), dtype=np.int32).repeat(np.diff(among_RS.indptr))
    score = np.abs(among_RS.data) * (reach_R / totals_R)[rows]
    edges = np.flatnonzero(_reaching(score, thresholds.edge_threshold))
    while True:
        source, target = nodes[among_RS.indices[edges]], nodes[rows[edges]]
        has_out, has_in = (np.bincount(ends, minlength=count) > 0 for ends in (source, target))
        stays = is_fixed | (has_out & (has_in | is_error))
        if (is_kept := stays[source] & stays[target]).all():
            break
        edges = edges[is_kept]

    order = np.argsort(-influence_S, kind="stable")
    cumulative = np.empty(len(order))
    cumulative[order] = np.cumsum(influence_S[order]) / max(influence_S.sum(), _LEAST_ROW_SUM)
    nodes = np.flatnonzero(stays)
    is_direct = stays & (graph.position >= 0) & ~is_error
    direct = direct_S[is_direct].sum(dtype=np.float64)
    kept = source, target, among_RS.data[edges], score[edges]
    return Pruned(nodes, cumulative[nodes].clip(max=1), *kept, _share(direct, graph))


def merged(graph: AttributionGraph) -> sparse.csr_array:
    """The weights [target, source], where all edges from the first position leave its token."""
    weight, source, target = graph.weight, graph.source, graph.target
    if (is_sink := (graph.neuron >= 0) & is_first(graph.position, len(graph.tokens))).any():
        weight, source = weight * ~is_sink[target], source * ~is_sink[source]
    weights_RS = sparse.csr_array((weight, (target, source)), (len(graph.names),) * 2)
    weights_RS.eliminate_zeros()
    return weights_RS


def scores(graph: AttributionGraph) -> dict[str, Any]:
    """The replacement score and the completeness score of a whole graph."""
    weights_RS = merged(graph)
    np.abs(weights_RS.data, out=weights_RS.data)
    totals_R, influence_S = _influence(weights_RS, graph.layer, graph.logit_weights)
    is_unexplained = graph.is_error | (graph.names == REST)
    tokens, unexplained = influence_S[: len(graph.tokens)].sum(), influence_S[is_unexplained].sum()
    explained_R = 1 - weights_RS @ is_unexplained / totals_R
    return {
        "replacement_score": float(tokens / max(tokens + unexplained, _LEAST_ROW_SUM)),
        "completeness_score": float(influence_S @ explained_R / influence_S.sum()),
    }


def shares(graph: AttributionGraph) -> dict[str, float]:
    """The target's value by where it comes from directly. The shares sum to 1."""
    is_direct = graph.target == graph.logit
    source, weight = graph.source[is_direct], graph.weight[is_direct].astype(float)
    names, is_error = graph.names[source], graph.is_error[source]
    kinds = {"graph": ~np.isin(names, [BIAS, REST]), "bias": names == BIAS, "rest": names == REST}
    parts = {kind: weight[mask & ~is_error].sum() for kind, mask in kinds.items()}
    if isinstance(graph, FeatureGraph):
        parts |= {"bias": graph.constant[graph.logit], "error": weight[is_error].sum()}
    return {f"share_{kind}": _share(part, graph) for kind, part in parts.items()}


def _share(part: float, graph: AttributionGraph) -> float:
    return float(part / graph.target_value) if graph.target_value else np.nan


def _influence(
    weights_RS: sparse.csr_array, layer: np.ndarray, logit_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The sums of the rows of |W|, and each node's influence. A logit's own is its weight."""
    totals_R, influence_S = np.full(len(layer), _LEAST_ROW_SUM), np.zeros(len(layer))
    influence_S[-len(logit_weights) :] = logit_weights
    is_target = np.diff(weights_RS.indptr) > 0
    for each in np.unique(layer[is_target])[::-1]:  # No edge stays within a layer.
        rows = np.flatnonzero(is_target & (layer == each))
        for own in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
            sizes_RS = abs(weights_RS[own]).astype(np.float64)
            totals_R[own] = np.maximum(sizes_RS.sum(1), _LEAST_ROW_SUM)
            influence_S += influence_S[own] / totals_R[own] @ sizes_RS
    return totals_R, influence_S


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
