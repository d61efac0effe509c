"""A circuit's accuracy, and the checks that are run on request. Axes are as in `areas.py`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from circuitjax import intervals
from circuitjax.api.evaluation import areas
from circuitjax.choices import CHECKS
from circuitjax.errors import InputError, one_of
from circuitjax.passes.loop import State
from circuitjax.requests.calls import EvaluateRequest
from circuitjax.results.circuit import Circuit

# Minimality runs one circuit for each kept part, and holds all their masks.
_MOST_REMOVED, _MOST_MASK_BYTES = 5000, 2 * 10**9
_SUBSETS, _RESELECTIONS = 20, 100

# Gives the faithfulness [1 + resamples, masks] of a named set of masks.
Faithfulness = Callable[[str, Sequence[np.ndarray]], np.ndarray]


def accuracies(judged: State, tested: slice) -> dict[str, float]:
    """The shares right by best label, from outcomes of the model, the circuit and all but it."""
    found: dict[str, float] = {}
    names = "model_accuracy", "accuracy", "accuracy_without"
    for name, right_B in zip(names, judged["best_label"][:, tested], strict=True):
        if np.isnan(right_B).any():  # A `Readout` has none.
            continue
        ends = intervals.binomial_interval(int(right_B.sum()), len(right_B))
        found |= intervals.columns(name, float(right_B.mean()), *ends)
    return found


def refuse_impossible(request: Any) -> None:
    """Before any work, refuses an unknown check, and one that these scores do not allow."""
    for check in request.check_names:
        one_of("A check", check, CHECKS)
    if "minimality" in request.check_names:
        _check_size(request.select(request.circuit).connected())
    if "stability" in request.check_names and _example_scores(request.scores) is None:
        raise InputError(
            "stability selects the circuit again from resamples of the scored pairs, so it needs "
            "each pair's scores of every part. Score with --per_example (in Python, "
            "per_example=True). Edges between spans have none, and nor do positions that no scored "
            "prompt had."
        )


def run(
    request: EvaluateRequest, circuit: Circuit, requested: int, faithfulness: Faithfulness
) -> tuple[pd.DataFrame | None, dict[str, float]]:
    """A row for each kept part, if a check gives any, and the checks' entries of the summary."""
    kept, rng = np.flatnonzero(circuit.kept), np.random.default_rng(request.seed)
    columns: dict[str, Any] = {}
    found: dict[str, float] = {}
    checks = request.check_names if len(kept) else ()
    if "minimality" in checks:
        _check_size(circuit)
        found_IM = faithfulness(f"minimality-{requested}", _without(circuit.kept, [[], *kept]))
        drops = [areas.with_interval("drop", found_IM[:, 0] - x) for x in found_IM.T[1:]]
        columns |= pd.DataFrame(drops).to_dict("list")
        found["needed_parts"] = sum(each["drop_low"] > 0 for each in drops)
    if "completeness" in checks:
        layers = circuit.parts.first_layers[kept]
        subsets = [kept[layers == layer] for layer in np.unique(layers)]
        subsets += [kept[rng.random(len(kept)) < 0.5] for _ in range(_SUBSETS)]
        masks = _without(circuit.kept, subsets) + _without(np.ones_like(circuit.kept), subsets)
        own_IM, model_IM = np.split(faithfulness(f"completeness-{requested}", masks), 2, axis=1)
        gaps_IM = np.abs(own_IM - model_IM)
        found |= areas.with_interval("incompleteness", gaps_IM[:, gaps_IM[0].argmax()])
    if "stability" in checks:
        columns["frequency"] = _frequencies(request, circuit, requested)[kept]
        found["mean_frequency"] = float(columns["frequency"].mean())
    if not columns:
        return None, found
    table = pd.DataFrame({"name": circuit.parts.names_at(kept), "score": circuit.scores[kept]})
    table = table.assign(**columns).sort_values("score", key=lambda x: -x.abs(), kind="stable")
    return table.reset_index(drop=True), found


def _check_size(circuit: Circuit) -> None:
    if circuit.size > (most := min(_MOST_REMOVED, _MOST_MASK_BYTES // len(circuit.kept))):
        raise InputError(
            f"minimality removes each part in turn, and the limit is {most:,} parts. This circuit "
            f"has {circuit.size:,}. Select a smaller one with --top_n."
        )


def _without(kept_E: np.ndarray, removed: Sequence[Any]) -> list[np.ndarray]:
    return [kept_E & ~np.isin(np.arange(len(kept_E)), each) for each in removed]


def _example_scores(scores: Any) -> Any:
    """[B, all parts], which may be sparse. None unless the scores have one for every entry."""
    if isinstance(scores, Circuit) or scores.parts is None:
        return None
    rows = scores.per_example_by_span if scores.parts.places else scores.per_example
    if rows is None or np.prod(rows.shape[1:]) != scores.parts.size:
        return None
    return rows.reshape(rows.shape[0], -1)


def _frequencies(request: EvaluateRequest, circuit: Circuit, requested: int) -> np.ndarray:
    """The share of resamples of the scored pairs whose selection keeps each part."""
    rows_BE, total_E = _example_scores(request.scores), np.zeros(len(circuit.kept))
    how: dict[str, Any] = {"greedy": request.greedy, "ranking": request.ranking}
    how |= {"top_n": requested} if request.threshold is None else {"threshold": request.threshold}
    for weights_B in intervals.draw_resamples(rows_BE.shape[0], _RESELECTIONS, request.seed):
        mean_E = (weights_B / weights_B.sum()).astype(np.float32) @ rows_BE
        total_E += dataclasses.replace(circuit, scores=mean_E).select(**how).connected().kept
    return total_E / _RESELECTIONS
