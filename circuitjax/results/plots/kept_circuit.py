"""The drawing of a `Circuit`, for the report of `evaluate` and for `Circuit.plot`."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

import numpy as np

from circuitjax.figures import place_circuit
from circuitjax.figures.diagram_layout import Drawing
from circuitjax.parts.names import Placed, may_overlap, split
from circuitjax.results.circuit import Circuit, kept_scores
from circuitjax.results.plots import diagram

MOST_DRAWN = 60


def tells_signs(circuit: Circuit) -> bool:
    """Some methods make all that matters negative, and another tool's signs may be flipped."""
    return bool(circuit.oriented and (circuit.scores > 0).any())


def drawing_of(circuit: Circuit, signed: bool, most: int = MOST_DRAWN) -> Drawing | None:
    """A drawing of up to `most` kept parts, with their `count`. None if it would show none."""
    if not circuit.size:
        return None
    if circuit.level == "edge" and may_overlap(circuit.places):
        circuit = _without_places(circuit)
    kept = kept_scores(circuit)
    kept = kept if signed else dataclasses.replace(kept, mean=-np.abs(kept.mean))
    if circuit.places:
        order = diagram.candidates(kept, np.arange(len(kept.mean)))
        parts = [placed(str(kept.names[i]), float(kept.mean[i])) for i in order]
        parts = _in_order(parts, circuit.places)
        texts, most_places = dict.fromkeys(circuit.places, ""), max(place_circuit.MOST_PLACES, most)
        drawing = place_circuit.drawing_of(parts, circuit.shape, texts, most, most_places)
    else:
        drawing = next(iter(diagram.drawings(kept, [most])), None)
    if drawing and drawing["count"] < circuit.size:
        drawing["notes"].append(f"{drawing['count']:,} of {circuit.size:,} kept parts are drawn")
    return drawing


def _in_order(parts: list[Placed], places: Sequence[str]) -> list[Placed]:
    """Among equal scores, parts that are kept at few places come first, and then later places."""
    spread = Counter(each.part for each in parts)
    return sorted(parts, key=lambda x: (-abs(x.score), spread[x.part], -places.index(x.place)))


def _without_places(circuit: Circuit) -> Circuit:
    """Only a task tells whether `END` and `-1` are one token, so such edges are drawn whole."""
    by_place = len(circuit.places), -1
    kept, scores = circuit.kept.reshape(by_place), circuit.scores.reshape(by_place)
    whole = (kept * scores).sum(0)
    return dataclasses.replace(circuit, kept=kept.max(0), scores=whole, parts=circuit.parts.whole)


def placed(name: str, score: float) -> Placed:
    part, place, origin = split(name)
    return Placed(part, place, score, origin or None)
