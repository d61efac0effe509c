"""When the numbers of an evaluation are no finding, and why. None of this needs a model."""

import bisect
from collections.abc import Mapping
from typing import Any

import numpy as np

from circuitjax.choices import CIRCUIT_RANKINGS
from circuitjax.parts.ranking import ranking_keys
from circuitjax.results.circuit import Circuit

# Greedy selection is tried up to this many times a circuit's size, as dangling edges were removed.
_MOST_GROWN = 20


def inability(summary: Mapping[str, Any]) -> str | None:
    """Why no faithfulness means anything, if the model is no better than the empty circuit."""
    clean, corrupted, metric = summary["clean"], summary["corrupted"], summary["metric"]
    if summary["beats_empty"]:
        return None
    return (
        f"The model is no better than the empty circuit, as far as these examples show: {metric} "
        f"is {clean:.3g} against {corrupted:.3g}. Faithfulness divides by that difference, so it "
        "and its areas say nothing. Check the pairs and the metric, or use more examples."
    )


def why_no_curve(summary: Mapping[str, Any]) -> str | None:
    """Why the curves and their areas say nothing about what was evaluated, if they do not."""
    if not summary["scored_parts"] and summary["circuit"]["origin"] == "given":
        return (
            "The given circuit has no scores to rank parts by, so only its own faithfulness is "
            "reported, and no curve."
        )
    if not summary["scored_parts"]:
        return "There are no scores, or all are 0, so there is no ranking and no curve to report."
    if summary["cpr"] is None and summary["circuit"]["follows_scores"] and not inability(summary):
        return (
            f"Only {summary['scored_parts']:,} of {summary['parts']:,} parts have a score, so "
            "there is no ranking of all parts, and no curve to report."
        )
    if not summary["circuit"]["follows_scores"]:
        return (
            "The given circuit was not selected from a ranking of all parts by its scores, so only "
            "its own faithfulness is reported. To measure the scores, select with --top_n."
        )
    return None


def follows_scores(circuit: Circuit) -> bool:
    """Whether most parts have a score, and `select` could have chosen the circuit from them."""
    if np.count_nonzero(circuit.scores) < (1 if circuit.dictionaries else len(circuit.kept) / 2):
        return False
    return any(_is_selection(circuit, ranking) for ranking in CIRCUIT_RANKINGS)


def _is_selection(circuit: Circuit, ranking: str) -> bool:
    """Whether the smallest selection that holds the circuit adds only dangling parts to it."""

    def adds_nothing(selected: Circuit) -> bool:
        return np.array_equal(selected.connected().kept, circuit.connected().kept)

    def grown(size: int) -> Circuit:
        return circuit.select(top_n=size, greedy=True, ranking=ranking)

    keys_E = ranking_keys(circuit.scores, ranking)
    count = np.count_nonzero(circuit.kept | (keys_E < keys_E[circuit.kept].max()))
    if adds_nothing(circuit.select(top_n=int(count), ranking=ranking)):
        return True
    if circuit.level != "edge":
        return False
    sizes = range(circuit.size, min(_MOST_GROWN * circuit.size, len(keys_E)) + 1)
    place = bisect.bisect_left(sizes, True, key=lambda size: grown(size).kept[circuit.kept].all())
    return place < len(sizes) and adds_nothing(grown(sizes[place]))
