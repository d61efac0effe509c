"""The attribution graph of one prompt, as a figure and for the viewer: tokens across, layers up."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from circuitjax.figures import diagram_figure, diagram_layout, display, place_labels, style
from circuitjax.figures.backbone import Arc, label
from circuitjax.figures.diagram_layout import Drawing
from circuitjax.figures.place_labels import quoted
from circuitjax.figures.viewer import MOST_LISTED, Graph
from circuitjax.parts.ranking import largest
from circuitjax.results import influence
from circuitjax.results.attribution_graph import BIAS, REST, AttributionGraph, FeatureGraph, excerpt

_SIZES = 10, 20, 40, 80
_MOST_TOKENS, _LAST_TOKENS, _EDGES_A_NODE = 16, 8, 2
_MOST_OPENED = 300  # The edges of this many neurons are listed.
_TITLE_HEIGHT = 22  # In points.
_ABOUT = {
    BIAS: "All biases and position embeddings.",
    REST: "All {}s that are not in the graph.",
}


def for_viewer(
    graph: AttributionGraph,
    among: np.ndarray | None = None,
    promoted: Mapping[str, Sequence[list[str]]] | None = None,
) -> Graph:
    """The graph at several sizes, with only neurons `among` these nodes, if any are given.

    `promoted` has, for some neurons, the tokens that a positive activation raises and lowers.
    """
    graph, among = _reduced(graph, among)
    weights_RS, names = influence.merged(graph).toarray(), _names(graph)
    drawings = {x["title"]: x for x in (drawing_of(graph, n, among) for n in _SIZES)}
    later = np.flatnonzero(graph.is_later_neuron)
    others = np.flatnonzero(graph.neuron < 0)
    opened = np.r_[others, later[largest(graph.attribution[later], _MOST_OPENED)]]
    ends = {(r, s) for r in opened for s in largest(weights_RS[r], MOST_LISTED)}
    ends |= {(r, s) for s in opened for r in largest(weights_RS[:, s], MOST_LISTED)}
    drawn = (line["ends"] for drawing in drawings.values() for line in drawing["lines"])
    index = {name: i for i, name in enumerate(names)}
    ends |= {(index[target], index[source]) for source, target in drawn}
    arcs = [Arc(names[s], names[r], "", weights_RS[r, s]) for r, s in ends if weights_RS[r, s]]
    listed = sorted({*opened, *(node for pair in ends if weights_RS[pair] for node in pair)})
    notes = {names[i]: _note(graph, i, promoted or {}) for i in listed}
    for i in {*listed} - {*opened}:
        notes[names[i]] += "\nIts attribution is small, so only some of its edges are listed."
    tokens = {
        names[i]: quoted(str(graph.tokens[graph.position[i]])) for i in listed if "@" in names[i]
    }
    tokens |= zip(names[graph.logit :], map(quoted, _logit_texts(graph)), strict=True)
    return Graph(
        f"{display.ending(graph.text, 70)!r} \N{RIGHTWARDS ARROW} {quoted(graph.target_text)}",
        f"{quoted(graph.target_text)} has probability {graph.probability:.3g}: "
        f"{graph.ablated_probability:.3g} without the {len(graph.ablated)} most helpful "
        f"{graph.unit}s, and {graph.random_probability:.3g} without as many random ones. Tokens go "
        f"across and layers go up. The {graph.unit}s of largest absolute attribution are drawn, "
        "each with its strongest edges. Blue is positive, and orange is negative.",
        list(drawings.values()),
        first=min(1, len(drawings) - 1),
        nodes={names[i]: graph.attribution[i] for i in listed},
        edges=sorted(arcs, key=lambda arc: (-arc.strength, arc.name)),
        notes=notes,
        tokens=tokens,
        helpful=1,
        unit="Attribution in logits",
        edge_unit="Weight",
    )


def drawing_of(graph: AttributionGraph, top_n: int, among: np.ndarray | None = None) -> Drawing:
    """The `top_n` neurons of largest absolute attribution, each with its strongest edges.

    The neurons at the first position count as part of its token.
    """
    graph, among = _reduced(graph, among)
    later, logit = np.flatnonzero(graph.is_later_neuron | graph.is_error), graph.logit
    later = later if among is None else np.intersect1d(later, among)
    neurons = later[largest(graph.attribution[later], top_n)]
    tokens = np.arange(len(graph.tokens))  # A token's index is its position.
    if len(tokens) > _MOST_TOKENS:
        tokens = np.union1d(tokens[-_LAST_TOKENS:], graph.position[neurons])
    shown = np.r_[tokens, neurons, logit]
    weights_RS = influence.merged(graph)[shown][:, shown].toarray()
    nodes = np.array(_names(graph))[shown].tolist()
    # Unlike a score, a helpful weight or attribution is positive.
    arcs = [
        Arc(nodes[s], nodes[r], "", -float(weights_RS[r, s])) for r, s in _strongest(weights_RS)
    ]
    arcs.sort(key=lambda arc: -arc.strength)
    rows = np.unique(graph.layer[shown], return_inverse=True)[1].tolist()
    columns = {str(i): place_labels.caption(str(i), str(graph.tokens[i])) for i in tokens}
    drawing = diagram_layout.of_edges(arcs, dict(zip(nodes, rows, strict=True)), columns)
    for box, node in zip(drawing["boxes"], shown, strict=True):
        if node in neurons:
            box |= {"colour": display.colour(-graph.attribution[node]), "stroke": 1.2}
    if len(tokens) < len(graph.tokens):
        drawing["notes"].append(f"{len(tokens)} of {len(graph.tokens):,} tokens are drawn")
    noun = "node" if graph.is_error.any() else graph.unit
    return drawing | {"title": display.counted(len(neurons), noun)}


def figure_of(graph: AttributionGraph, drawing: Drawing) -> Figure:
    """A drawing of the graph, under the target's probability."""
    *others, top = drawing["bounds"]
    taller = drawing | {"bounds": [*others, top + _TITLE_HEIGHT]}
    figure = diagram_figure.with_legend(taller, _legend(drawing))
    target = place_labels.legible(quoted(graph.target_text))
    title = f"{target} has probability {graph.probability:.3g}"
    figure.suptitle(title, y=1 - 6 / 72 / figure.get_figheight(), size=10, **place_labels.font())
    return figure


def _reduced(
    graph: AttributionGraph, among: np.ndarray | None
) -> tuple[AttributionGraph, np.ndarray | None]:
    """A graph over transcoders is too large to hold densely, and keeps only its largest nodes."""
    if not isinstance(graph, FeatureGraph):
        return graph, among
    is_inner = (graph.neuron >= 0) | graph.is_error
    inner = np.flatnonzero(is_inner & (graph.position > 0))
    inner = inner if among is None else np.intersect1d(inner, among)
    kept = inner[largest(graph.attribution[inner], _MOST_OPENED)]
    return excerpt(graph, np.union1d(np.flatnonzero(~is_inner), kept)), None


def _logit_texts(graph: AttributionGraph) -> list[str]:
    return graph.logit_texts.tolist() if isinstance(graph, FeatureGraph) else [graph.target_text]


def _names(graph: AttributionGraph) -> list[str]:
    """The logit's name gains its position, as it stands in that column."""
    places = zip(graph.names.tolist(), graph.position.tolist(), strict=True)
    return [name if position < 0 else f"{label(name)}@{position}" for name, position in places]


def _note(graph: AttributionGraph, node: int, promoted: Mapping[str, Sequence[list[str]]]) -> str:
    name, activation = str(graph.names[node]), graph.activation[node]
    if name in _ABOUT:
        return _ABOUT[name].format(graph.unit)
    if (rank := node - graph.logit) >= 0:
        return f"The logit of {quoted(_logit_texts(graph)[rank])} minus the mean logit."
    token = quoted(str(graph.tokens[graph.position[node]]))
    if graph.is_error[node]:
        return f"The part of this MLP's output at {token} that the transcoders do not predict."
    if graph.neuron[node] < 0:
        first = int(((graph.neuron >= 0) & ~graph.is_later_neuron).sum()) if node == 0 else 0
        more = f" Its edges include those of the {first} neurons at this position." if first else ""
        return f"The token {token}.{more}"
    lists = promoted.get(label(name), ())
    lists = lists if activation >= 0 else lists[::-1]  # A negative activation has the other effect.
    effects = zip(("Promotes", "Suppresses"), lists, strict=False)
    lines = [f"{verb}: {' '.join(map(quoted, tokens))}" for verb, tokens in effects]
    return "\n".join([f"At {token}, its activation is {activation:+.3g}.", *lines])


def _legend(drawing: Drawing) -> list[Line2D]:
    signs = {"Positive attribution or weight": display.HELPS, "Negative": display.HARMS}
    found = [Line2D([], [], color=colour, label=text) for text, colour in signs.items()]
    for widest in drawing["lines"][-1:]:
        text = f"Absolute weight {abs(widest['score']):.3g} (square-root scale)"
        found.append(Line2D([], [], color=style.BLACK, linewidth=widest["stroke"], label=text))
    return found


def _strongest(weights_RS: np.ndarray) -> list[tuple[int, int]]:
    """The target and the source of each node's strongest edges in, and of its strongest out."""
    edges = {(r, s) for r, row in enumerate(weights_RS) for s in largest(row, _EDGES_A_NODE)}
    edges |= {(r, s) for s, column in enumerate(weights_RS.T) for r in largest(column, 1)}
    return sorted(edge for edge in edges if weights_RS[edge])
