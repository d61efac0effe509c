"""Chooses the figure for a call of `plot`, or says why there is none."""

from matplotlib.figure import Figure

from circuitjax.errors import InputError, check_integer, one_of, warn
from circuitjax.figures import diagram_figure
from circuitjax.figures.diagram_layout import Drawing
from circuitjax.requests.method import is_signed
from circuitjax.results.attribution_graph import AttributionGraph
from circuitjax.results.circuit import Circuit
from circuitjax.results.plots import by_place, diagram, kept_circuit, prompt_graph, score_figures
from circuitjax.results.scores import Scores

_MOST_DRAWN = 500
_NO_PATH = "No edge is on a path from the input to the logits, so there is nothing to draw."


def of_scores(scores: Scores, kind: str | None) -> Figure:
    has_nodes = scores.shape is not None and not scores.dictionaries
    kind = kind or ("bars" if not has_nodes else "heads" if scores.spans is None else "places")
    one_of("kind", kind, ("bars", "heads", "places", "circuit", "circuit_by_place"))
    if kind == "bars":
        return score_figures.bars(scores)
    if not has_nodes:
        raise InputError('Features and the scores of `by_place()` have only the kind "bars".')
    if kind == "heads":
        return score_figures.node_map(scores)
    if kind in ("places", "circuit_by_place") and scores.spans is None:
        raise InputError('These scores have no places. Pass by="position" or by="span".')
    if kind == "places":
        return by_place.layer_figure(scores, score_figures.label_of(scores))
    if not scores.mean.any():
        raise InputError("Every score is 0, so there is no circuit to draw.")
    count = diagram.USUAL_EDGES if scores.level == "edge" else diagram.USUAL_NODES
    if kind == "circuit":
        drawings: list[Drawing | None] = [*diagram.drawings(scores, [count])]
    else:
        parts = by_place.largest_parts(scores)
        drawings = [by_place.circuit_drawing(scores, parts, by_place.usual_size(scores))]
    for drawing in filter(None, drawings):
        return diagram_figure.figure_of(drawing, signed=is_signed(scores.method))
    raise InputError(_NO_PATH)


def of_circuit(circuit: Circuit, top_n: int) -> Figure:
    top_n = check_integer("top_n", top_n, 1, _MOST_DRAWN)
    signed = kept_circuit.tells_signs(circuit)
    if drawing := kept_circuit.drawing_of(circuit, signed, top_n):
        if loose := circuit.size - circuit.connected().size:
            warn(f"Of the kept edges, {loose:,} are on no path from the input to the logits.")
        return diagram_figure.figure_of(drawing, signed=signed)
    raise InputError(_NO_PATH if circuit.size else "This circuit keeps nothing. Use `select`.")


def of_prompt(graph: AttributionGraph, top_n: int) -> Figure:
    top_n = check_integer("top_n", top_n, 1, _MOST_DRAWN)
    return prompt_graph.figure_of(graph, prompt_graph.drawing_of(graph, top_n))
