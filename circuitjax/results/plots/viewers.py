"""Scores and circuits as graphs for the viewer, on a page or in a notebook."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from circuitjax.figures import display, place_circuit
from circuitjax.figures.backbone import Arc
from circuitjax.figures.diagram_layout import Drawing
from circuitjax.figures.viewer import Graph
from circuitjax.parts.kinds import UNITS, Nodes, at_places
from circuitjax.parts.names import ends_of
from circuitjax.parts.ranking import largest
from circuitjax.requests.method import is_signed
from circuitjax.results.circuit import Circuit, kept_scores
from circuitjax.results.feature_table import feature_table
from circuitjax.results.place_scores import nodes_by_place, place_word
from circuitjax.results.plots import by_place, diagram, kept_circuit
from circuitjax.results.scores import Scores, by_node, example_scores, scored_parts

_MOST_PARTS = 300  # Besides heads and MLPs, this many of the largest can be opened.
_SUMS = {"edge": "its outgoing edges' scores"} | {level: f"its {level}s' scores" for level in UNITS}


def of_scores(scores: Scores) -> list[Graph]:
    """The largest parts by place, if they have places, and then as whole parts."""
    if scores.shape is None:
        return []
    has_places = scores.spans is not None and not scores.dictionaries
    graphs = [_by_place(scores)] if has_places else []
    usual = diagram.USUAL_EDGES if scores.level == "edge" else diagram.USUAL_NODES
    drawings = diagram.drawings(scores, _sizes(usual)) if scores.mean.any() else []
    kept = "" if scores.kept is None else " that were kept"
    about = f"The {scores.level}s with the largest scores{kept}"
    if scores.level == "edge":
        about += ", with the strongest paths that join them to the input and the logits"
    graphs.append(_graph("Whole parts", f"{about}.", scores, drawings, usual))
    return [graph for graph in graphs if graph.drawings]


def of_circuit(circuit: Circuit) -> list[Graph]:
    """The kept parts, if any can be drawn."""
    signed, usual = kept_circuit.tells_signs(circuit), kept_circuit.MOST_DRAWN
    sizes = [size for size in _sizes(usual) if size < circuit.size][:4]
    sizes.append(min(circuit.size, _sizes(usual)[-1]))
    if not (drawings := _distinct(kept_circuit.drawing_of(circuit, signed, n) for n in sizes)):
        return []
    about = "The parts that the circuit keeps, from the largest absolute score."
    if drawings[0]["columns"]:
        about += f" {place_circuit.caption(drawings[-1], place_word(circuit.places))}"
    kept = kept_scores(circuit)
    kept = dataclasses.replace(kept, parts=None) if circuit.places else kept
    return [_graph("The circuit", about, kept, drawings, usual, signed, "kept ")]


def node_scores(scores: Scores) -> Scores:
    """Each head's and MLP's score: the sum of its outgoing edges', or of its neurons'."""
    names = Nodes(scored_parts(scores).graph).names
    return Scores("node", names, by_node(scores).ravel(), method=scores.method)


def _by_place(scores: Scores) -> Graph:
    assert scores.spans is not None
    word, usual = place_word(scores.spans), by_place.usual_size(scores)
    parts = by_place.largest_parts(scores)
    drawings = _distinct(by_place.circuit_drawing(scores, parts, n) for n in _sizes(usual)[:4])
    about = f"The largest {scores.level}s by {word}."
    if drawings:
        about += f" {place_circuit.caption(drawings[-1], word)}"
    if len(scores.spans) > (most := place_circuit.MOST_PLACES):
        about += f" Only parts at the {most} {word}s with the largest scores are drawn."
    names, values = np.array([x.name for x in parts], str), np.array([x.score for x in parts])
    graph = _graph(f"By {word}", about, Scores(scores.level, names, values), drawings, usual)
    sums_E = nodes_by_place(scores).ravel()
    nodes = at_places(Nodes(scored_parts(scores).graph).names, scores.spans.tolist())
    top = [i for i in largest(np.nan_to_num(sums_E), 10 * _MOST_PARTS) if np.isfinite(sums_E[i])]
    sums = {str(nodes[i]): sums_E[i] for i in top}
    said = "An edge from here is the effect of a head's query on its attention to this span."
    notes = {f"{place_circuit.ATTENDED}@{place}": said for place in scores.spans}
    return dataclasses.replace(graph, nodes={**sums, **graph.nodes}, notes={**notes, **graph.notes})


def _graph(
    title: str,
    about: str,
    scores: Scores,
    drawings: Sequence[Drawing],
    usual: int,
    signed: bool | None = None,
    which: str = "",
) -> Graph:
    """It opens at the largest drawing that has no more than the `usual` number of parts."""
    signed = is_signed(scores.method) if signed is None else signed
    is_edge, is_scored = scores.level == "edge", bool(scores.mean.any())
    order = largest(scores.mean, diagram.CANDIDATES if is_edge else _MOST_PARTS)
    values = scores.mean[order].tolist() if is_scored else [None] * len(order)
    parts = dict(zip(scores.names[order].tolist(), values, strict=True))
    nodes = {} if is_edge else parts
    notes = _notes(scores, order[:_MOST_PARTS]) if is_scored else {}
    if is_scored and scores.parts and scores.level in _SUMS:
        sums = node_scores(scores)
        nodes = dict(zip(sums.names.tolist(), sums.mean.tolist(), strict=True)) | nodes
        summed = f"That is the sum of {_SUMS[scores.level].replace('its ', f'its {which}')}."
        notes |= {name: summed for name in sums.names if is_edge or name.startswith("m")}
    return Graph(
        title,
        f"{about} {diagram.caption(scores.level, signed=signed, scored=is_scored)}",
        [x | {"title": display.counted(x["count"], _noun(scores))} for x in drawings],
        first=max(0, sum(each["count"] <= usual for each in drawings) - 1),
        nodes=nodes,
        edges=[_arc(name, score) for name, score in parts.items()] if is_edge else [],
        notes=notes,
        helpful=-1 if signed else 0,
    )


def _noun(scores: Scores) -> str:
    """A circuit of neurons also holds heads, and one of features also holds errors."""
    return scores.level if scores.level in ("edge", "node") else "part"


def _arc(name: str, score: float | None) -> Arc:
    if "@" not in name:
        return Arc(*ends_of(name), score)
    return place_circuit.arc_of(kept_circuit.placed(name, 0))._replace(score=score)


def _notes(scores: Scores, order: np.ndarray) -> dict[str, str]:
    """Each of the largest parts' rank, its range over the examples, and a feature's tokens."""
    texts = [f"Its rank by size is {rank:,}." for rank in range(1, len(order) + 1)]
    if scores.per_example is not None and scores.per_example.shape[0] > 1:
        ranges = np.quantile(example_scores(scores, order), [0.1, 0.9], axis=0).T
        texts = [
            f"{text} In 80% of the examples it scores {low:+#.3g} to {high:+#.3g}."
            for text, (low, high) in zip(texts, ranges, strict=True)
        ]
    notes = dict(zip(scores.names[order].tolist(), texts, strict=True))
    for row in feature_table(scores).itertuples() if scores.described is not None else ():
        said = f"\nFires on: {row.fires_on or 'no sampled token'}\nPromotes: {row.promotes}"
        notes[row.name] = notes.get(row.name, "") + said
    return notes


def _sizes(usual: int) -> list[int]:
    return [usual // 4, usual // 2, usual, 2 * usual, 4 * usual]


def _distinct(drawings: Iterable[Drawing | None]) -> list[Drawing]:
    return list({each["count"]: each for each in drawings if each}.values())
