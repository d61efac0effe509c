"""The data from which `neuron_graph.js` draws attribution graphs. Axes: S source, R target."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from circuitjax.figures import display
from circuitjax.parts.names import split
from circuitjax.parts.ranking import largest
from circuitjax.results import influence
from circuitjax.results.attribution_graph import BIAS, LOGIT, REST, AttributionGraph
from circuitjax.results.influence import Thresholds

_MOST_NEURONS, _MOST_TOKENS, _MOST_EDGES, _MOST_LINKS = 300, 24, 600, 8
_LAST_TOKENS = 8  # These are drawn whatever their influence.
_ABOUT = {
    BIAS: "All biases and position embeddings.",
    REST: "All neurons that are not in the graph.",
}


def layout(
    graphs: Iterable[AttributionGraph], thresholds: Thresholds, neurons: pd.DataFrame
) -> dict[str, Any]:
    """JSON values, of a bounded size for each graph. `neurons` has the promoted tokens."""
    known = neurons[neurons.promotes != ""]
    tokens = dict(zip(known.name, zip(known.promotes, known.suppresses, strict=True), strict=True))
    drawn = [_graph(number, graph, thresholds, tokens) for number, graph in enumerate(graphs)]
    return {"graphs": drawn, "helps": display.HELPS, "harms": display.HARMS}


def ending(text: str, most: int) -> str:
    """A prompt shortened to its last characters.

    >>> ending("The capital of France is", 12)
    '...France is'
    """
    return text if len(text) <= most else f"...{text[3 - most :]}"


def _graph(
    number: int, graph: AttributionGraph, thresholds: Thresholds, tokens: Mapping[str, tuple]
) -> dict[str, Any]:
    pruned, weights_RS = influence.prune(graph, thresholds), influence.merged(graph)
    ranked = pruned.nodes[np.argsort(pruned.cumulative, kind="stable")]
    neurons = ranked[graph.neuron[ranked] >= 0][:_MOST_NEURONS]
    inputs = ranked[ranked < len(graph.tokens)][:_MOST_TOKENS]  # A token's index is its position.
    always = np.flatnonzero(np.isin(graph.names, [BIAS, REST, LOGIT]))
    last = np.arange(len(graph.tokens))[-_LAST_TOKENS:]
    shown = np.unique(np.r_[inputs, last, graph.position[neurons], neurons, always])

    # `bias` and `rest` lead to every neuron, and their edges would hide the others.
    is_shown = np.isin(pruned.source, shown[graph.position[shown] >= 0]) & np.isin(
        pruned.target, shown
    )
    order = np.flatnonzero(is_shown)[np.argsort(-pruned.score[is_shown])][:_MOST_EDGES]
    ends = (np.searchsorted(shown, x[order]).tolist() for x in (pruned.source, pruned.target))
    sizes = np.sqrt(pruned.score[order] / pruned.score[order].max(initial=0)).round(2).tolist()
    kept = int((graph.neuron[pruned.nodes] >= 0).sum())
    return {
        "title": f"{number}: {ending(graph.text, 70)!r} \N{RIGHTWARDS ARROW} {graph.target_text!r}",
        "about": _about(graph, kept, len(neurons), pruned.share),
        "layers": int(graph.layer[-1]),
        "nodes": [_node(graph, index, weights_RS, tokens) for index in shown.tolist()],
        "edges": list(zip(*ends, map(_short, pruned.weight[order]), sizes, strict=True)),
    }


def _about(graph: AttributionGraph, kept: int, drawn: int, share: float) -> str:
    cut = f" The {drawn} most influential are drawn." if drawn < kept else ""
    return (
        f"{ending(graph.text, 400)}\n\N{RIGHTWARDS ARROW} {graph.target_text!r} has probability "
        f"{graph.probability:.3g}: {graph.ablated_probability:.3g} without the "
        f"{len(graph.ablated)} most helpful neurons, and {graph.random_probability:.3g} without as "
        f"many random ones. Pruning keeps {kept:,} neurons, which with the tokens give "
        f"{share:z.0%} of the target's value.{cut}"
    )


def _node(
    graph: AttributionGraph, index: int, weights_RS: np.ndarray, tokens: Mapping[str, tuple]
) -> dict[str, Any]:
    name, position = str(graph.names[index]), int(graph.position[index])
    activation, attribution = float(graph.activation[index]), float(graph.attribution[index])
    node: dict[str, Any] = {
        "name": name,
        "layer": int(graph.layer[index]),
        "position": position,
        "attribution": _short(attribution),
        "inputs": _largest(graph, weights_RS[index]),
        "outputs": _largest(graph, weights_RS[:, index]),
    }
    size = f"Attribution {attribution:+.3g} logits."
    if name in _ABOUT:
        return node | {"about": f"{_ABOUT[name]} {size}"}
    if name == LOGIT:
        about = f"The logit of {graph.target_text!r} minus the mean logit: {activation:.3g}."
        return node | {"token": graph.target_text, "about": about}
    token = node["token"] = str(graph.tokens[position])
    if graph.neuron[index] < 0:
        first = int(((graph.neuron >= 0) & ~graph.is_later_neuron).sum()) if position == 0 else 0
        more = f" Its edges include those of the {first} neurons at this position." if first else ""
        return node | {"about": f"The token {token!r}. {size}{more}"}
    # A negative activation lowers the logits that a positive one raises.
    lists = [json.loads(each) for each in tokens[split(name).part]]
    node["promotes"], node["suppresses"] = lists if activation >= 0 else lists[::-1]
    about = f"At {token!r}. Activation {activation:+.3g}. {size}"
    return node | {"activation": _short(activation), "about": about}


def _largest(graph: AttributionGraph, weights: np.ndarray) -> list[tuple[str, float]]:
    order = largest(weights, _MOST_LINKS)
    return [(str(graph.names[i]), _short(weights[i])) for i in order if weights[i]]


def _short(value: float) -> float:
    return float(f"{value:.3g}")
