"""The attribution graph of one prompt as a still figure: tokens across, and layers up."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from circuitjax.figures import diagram_figure, diagram_layout, display, place_labels, style
from circuitjax.figures.backbone import Arc, label
from circuitjax.parts.ranking import largest
from circuitjax.results import influence
from circuitjax.results.attribution_graph import AttributionGraph

_MOST_TOKENS, _LAST_TOKENS, _EDGES_A_NODE = 16, 8, 2
_TITLE_HEIGHT = 22  # In points.


def figure_of(graph: AttributionGraph, top_n: int) -> Figure:
    """The `top_n` neurons of largest absolute attribution, each with its strongest edges.

    The neurons at the first position count as part of its token.
    """
    later, logit = np.flatnonzero(graph.is_later_neuron), len(graph.names) - 1
    neurons = later[largest(graph.attribution[later], top_n)]
    tokens = np.arange(len(graph.tokens))  # A token's index is its position.
    if len(tokens) > _MOST_TOKENS:
        tokens = np.union1d(tokens[-_LAST_TOKENS:], graph.position[neurons])
    shown = np.r_[tokens, neurons, logit]
    weights_RS = influence.merged(graph)[np.ix_(shown, shown)]
    nodes = [f"{label(graph.names[i])}@{graph.position[i]}" for i in shown]
    # Unlike a score, a helpful weight or attribution is positive.
    arcs = [Arc(nodes[s], nodes[r], "", -weights_RS[r, s]) for r, s in _strongest(weights_RS)]
    arcs.sort(key=lambda arc: -arc.strength)
    rows = np.unique(graph.layer[shown], return_inverse=True)[1].tolist()
    columns = {str(i): place_labels.caption(str(i), str(graph.tokens[i])) for i in tokens}
    drawing = diagram_layout.of_edges(arcs, dict(zip(nodes, rows, strict=True)), columns)
    for box, node in zip(drawing["boxes"], shown, strict=True):
        if graph.neuron[node] >= 0:
            box |= {"colour": display.colour(-graph.attribution[node]), "stroke": 1.2}
    if len(tokens) < len(graph.tokens):
        drawing["notes"].append(f"{len(tokens)} of {len(graph.tokens):,} tokens are drawn")
    drawing["bounds"][3] += _TITLE_HEIGHT
    figure = diagram_figure.with_legend(drawing, _legend(drawing))
    target = place_labels.legible(place_labels.quoted(graph.target_text))
    title = f"{target} has probability {graph.probability:.3g}"
    figure.suptitle(title, y=1 - 6 / 72 / figure.get_figheight(), size=10, **place_labels.font())
    return figure


def _legend(drawing: diagram_layout.Drawing) -> list[Line2D]:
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
