"""How much of the model's behaviour circuits of each size recover."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from circuitjax.api.evaluation import areas, checks
from circuitjax.api.evaluation.sizes import random_like, smallest_faithful
from circuitjax.api.evaluation.trials import MOST_TEAMS, Trials
from circuitjax.errors import InputError, check_integer, warn
from circuitjax.parts.config import Config
from circuitjax.parts.kinds import Parts
from circuitjax.requests.calls import EvaluateRequest
from circuitjax.requests.request import ablation_name
from circuitjax.results import evidence
from circuitjax.results.circuit import Circuit, parts_for
from circuitjax.results.evaluation import Evaluation
from circuitjax.results.scores import Scores, scored_parts
from circuitjax.tasks.metrics import Metric

# The most circuits in the random baseline. Each takes over 8 kB for its resamples, beside its mask.
MOST_RANDOM_CIRCUITS = 1_000_000

_ORIENTING_SHARES = (0.02, 0.05, 0.2)


class Asked(EvaluateRequest):
    """A request, with what follows from its scores."""

    @functools.cached_property
    def circuit(self) -> Circuit:
        """What was given, as a circuit."""
        if not isinstance(self.scores, Scores | Circuit):
            raise InputError(f"scores is a {type(self.scores).__name__}; give Scores or a Circuit.")
        return Circuit.of(self.scores) if isinstance(self.scores, Scores) else self.scores

    @property
    def baseline(self) -> Any:
        """The ablation, which by default is that of the scores."""
        before = self.circuit.settings
        found = self.ablation or before.get("given", before).get("ablation", "counterfactual")
        if found == "survey":
            raise InputError("The scores were made with a survey's means. Give it as ablation.")
        return found

    @property
    def has_circuit(self) -> bool:
        """Whether the method or the user chose a circuit already."""
        if isinstance(self.scores, Scores):
            return self.scores.kept is not None
        return self.circuit.size > 0

    @property
    def selects(self) -> bool:
        return (self.top_n, self.threshold, self.greedy) != (None, None, False)

    def select(self, circuit: Circuit) -> Circuit:
        """The circuit that was asked for."""
        if not self.selects:
            return circuit
        return circuit.select(
            top_n=self.top_n, threshold=self.threshold, greedy=self.greedy, ranking=self.ranking
        )

    def checked_parts(self, config: Config) -> Parts:
        """The parts that the circuits are made of. Refuses what cannot be done on this model."""
        circuit, parts = self.circuit, parts_for(self.circuit, config)
        count = parts.size
        if self.sizes and self.has_circuit and not circuit.scores.any():
            raise InputError("sizes are points of a curve, and a circuit with no scores has none.")
        for size in self.sizes:
            if check_integer("A size", size, least=0) > count:
                raise InputError(f"sizes has {size:,}, and there are {count:,} {circuit.level}s.")
        on_curve = len(areas.THOUSANDTHS) + len(set(self.sizes))
        most = MOST_RANDOM_CIRCUITS // on_curve
        if self.num_random > most:
            raise InputError(
                f"num_random is {self.num_random:,}, and with {on_curve:,} sizes on the curve the "
                f"limit is {most:,}. A few random rankings are enough."
            )
        self.select(circuit)
        checks.refuse_impossible(self)
        return parts

    def settings(self) -> dict[str, Any]:
        """The request as JSON values, with a digest in place of the scores."""
        circuit = self.circuit
        names = "top_n", "threshold", "greedy", "ranking", "num_random", "seed"
        digest = hashlib.sha256(circuit.scores.tobytes() + circuit.kept.tobytes()).hexdigest()
        own = {"scores": digest[:16], "sizes": sorted({*map(int, self.sizes)})}
        own["ablation"] = ablation_name(self.baseline)
        return {name: getattr(self, name) for name in names} | own | {"oriented": circuit.oriented}


def evaluation(request: Asked, metric: Metric, trials: Trials, first_tested: int = 0) -> Evaluation:
    """The curves and their areas, and one circuit's own figures.

    If the first tested pairs also choose that circuit's size, it is tested on the others, from the
    index `first_tested`.
    """
    scores, given, selects = request.scores, request.circuit, request.selects
    ranking, seed, is_given = request.ranking, request.seed, request.has_circuit
    flipped = not given.oriented and _is_upside_down(given, metric, trials)
    scores_E = 0 - given.scores if flipped else given.scores
    given = dataclasses.replace(given, scores=scores_E, oriented=True)
    asked, everything = request.select(given), np.ones_like(given.kept)
    chosen, requested, tested = asked.connected(), asked.size, slice(None)
    has_curve = bool(given.scores.any()) or not is_given
    points = _points(given, request.sizes, request.num_random, seed, has_curve)
    masks, draws = [*points["mask"], chosen.kept, ~everything, everything], [*points["draw"]]
    values_MB = trials.test("curve" if has_curve else "given", masks, [*draws, -1, -1, -1])
    for _, alike in points[points["draw"] >= 0].groupby("requested"):
        values_MB[alike.index] = _filled(values_MB[alike.index])
    empty_B, full_B = values_MB[-2:]
    if abs(full_B.mean() - empty_B.mean()) <= 1e-6 * np.abs(values_MB[-2:]).mean():
        raise InputError(
            f"{metric.name} is {full_B.mean():.4g} for the model and for the empty circuit, "
            "so there is nothing to recover. Check the pairs and the metric."
        )
    found_IM = areas.faithfulness(values_MB, empty_B, full_B, seed)
    curve = _curve(points, values_MB, found_IM)

    if not (selects or is_given):
        requested = smallest_faithful(given, ranking, points["requested"].tolist(), trials)
        chosen = given.select(top_n=requested, ranking=ranking).connected()
        tested = slice(first_tested, None)
    judged = trials.judge(f"verdicts-{requested}", [everything, chosen.kept, ~chosen.kept])
    own_MB = judged["metric"][1:2].astype(float)
    rng, count = np.random.default_rng(seed), min(request.num_random, MOST_TEAMS)
    if others := [random_like(chosen, _counted(given), rng) for _ in range(count)]:
        by_chance_MB = trials.test(f"random-{requested}", others, range(count))
        own_MB = np.vstack([own_MB, _filled(by_chance_MB)])

    def faithfulness(values_MB: np.ndarray) -> np.ndarray:
        return areas.faithfulness(values_MB[:, tested], empty_B[tested], full_B[tested], seed)

    own_IM = faithfulness(own_MB)
    own = areas.with_interval("faithfulness", own_IM[:, 0]) | checks.accuracies(judged, tested)
    own |= areas.with_interval("random_faithfulness", own_IM[:, 1:].mean(1)) if others else {}
    table, checked = checks.run(
        request, chosen, requested, lambda name, masks: faithfulness(trials.test(name, masks))
    )
    found = _areas(points, found_IM)
    beats_empty = areas.is_above_zero(metric.sign * (full_B - empty_B), seed)
    if not beats_empty:
        found = dict.fromkeys(found, math.nan)
    elif not _ranks_most(scores, given):  # The curves take the others in the order of their names.
        found |= {name: math.nan for name in found if not name.startswith("random")}
    # A method's own circuit goes with its scores. Anyone may have changed a `Circuit`.
    is_foreign = isinstance(scores, Circuit) and is_given and not selects
    summary: dict[str, Any] = {
        **_without_nan(found),
        "metric": metric.name,
        "clean": float(full_B.mean()),
        "corrupted": float(empty_B.mean()),
        "beats_empty": beats_empty,
        "level": given.level,
        "parts": len(everything),
        "scored_parts": int(np.count_nonzero(given.scores)),
        "num_examples": len(full_B),
        "sign_flipped": bool(flipped),
        "circuit": {
            "origin": "selected" if selects else "given" if is_given else "smallest faithful",
            "ranking": ranking,
            "requested": requested,
            "kept": chosen.size,
            "metric": float(own_MB[0, tested].mean()),
            "num_examples": len(full_B[tested]),
            **_without_nan(own | checked),
            "follows_scores": not is_foreign or evidence.follows_scores(given),
        },
    }
    for reason in filter(None, (evidence.inability(summary), evidence.why_no_curve(summary))):
        warn(reason)
    return Evaluation(found["cpr"], found["cmd"], curve, chosen, summary, table)


def _filled(values_MB: np.ndarray) -> np.ndarray:
    """Random circuits of one size. A pair that did not run one has the mean of those it did."""
    return np.where(np.isnan(values_MB), np.nanmean(values_MB, axis=0), values_MB)


def _ranks_most(scores: Scores | Circuit, circuit: Circuit) -> bool:
    """Whether at least half of the parts were scored. Most features and places truly score 0."""
    if not circuit.scores.any():
        return False
    if isinstance(scores, Scores):
        return 2 * len(scores.names) >= scored_parts(scores).size
    is_sparse = bool(circuit.places or circuit.dictionaries)
    return is_sparse or 2 * int(np.count_nonzero(circuit.scores)) >= len(circuit.scores)


def _counted(circuit: Circuit) -> np.ndarray:
    """The parts that sizes are shares of. Most features never fire on a task, and are left out."""
    if circuit.dictionaries and circuit.scores.any():
        return circuit.scores != 0
    return np.ones(len(circuit.kept), bool)


def _without_nan(numbers: dict[str, float]) -> dict[str, float | None]:
    """JSON has no NaN, so a number that is not defined is null."""
    return {name: x if math.isfinite(x) else None for name, x in numbers.items()}


def _is_upside_down(circuit: Circuit, metric: Metric, trials: Trials) -> bool:
    """Whether helpful parts are positive. Files differ in that, and do not say."""
    if circuit.scores.min() >= 0 or circuit.scores.max() <= 0:
        return bool(circuit.scores.max() > 0)  # Scores of one sign are sizes.
    counts = [max(1, int(share * len(circuit.kept))) for share in _ORIENTING_SHARES]
    masks = [
        each.select(top_n=count, ranking="helpful").connected().kept
        for each in (circuit, dataclasses.replace(circuit, scores=-circuit.scores))
        for count in counts
    ]
    as_given, turned = trials.test("orientation", masks).reshape(2, -1).mean(1)
    return bool(metric.sign * (turned - as_given) > 0)


def _points(
    circuit: Circuit, sizes: Sequence[int], num_random: int, seed: int, has_curve: bool
) -> pd.DataFrame:
    """Every circuit of the curves. `standard` marks MIB's sizes, which may repeat.

    Random rankings put the `_counted` parts first. The last circuit is still the whole model.
    """
    count, rng = len(circuit.kept), np.random.default_rng(seed)
    counted_E = _counted(circuit)
    total = np.count_nonzero(counted_E)
    ranked = [("helpful", circuit), ("absolute", circuit)]
    for _ in range(num_random):
        shuffled = dataclasses.replace(circuit, scores=rng.random(count) * counted_E)
        ranked.append(("random", shuffled))
    wanted = [
        (count if each == 1000 else int(each * total // 1000), each / 1000, True)
        for each in areas.THOUSANDTHS
    ]
    wanted += [
        (size, min(1, size / total), False) for size in set(sizes) - {each[0] for each in wanted}
    ]
    rows = [
        (name, max(-1, draw), fraction, size, standard, chosen.connected().kept)
        for draw, (name, scored) in enumerate(ranked if has_curve else (), -2)
        for size, fraction, standard in sorted(wanted)
        for chosen in [scored.select(top_n=size, ranking=name.replace("random", "absolute"))]
    ]
    columns = ["ranking", "draw", "fraction", "requested", "standard", "mask"]
    return pd.DataFrame(rows, columns=columns)


def _curve(points: pd.DataFrame, values_MB: np.ndarray, found_IM: np.ndarray) -> pd.DataFrame:
    """A random baseline's row is the mean of its rankings'."""
    keys = ["ranking", "fraction", "requested"]
    rows = (
        dict(zip(keys, key, strict=True))
        | {"kept": round(np.mean([mask.sum() for mask in alike["mask"]]))}
        | {"value": values_MB[alike.index].mean()}
        | areas.with_interval("faithfulness", found_IM[:, alike.index].mean(1))
        for key, alike in points.groupby(keys, sort=False)
    )
    measured = ["faithfulness", "faithfulness_low", "faithfulness_high"]
    return pd.DataFrame(rows, columns=[*keys, "kept", "value", *measured])


def _areas(points: pd.DataFrame, found_IM: np.ndarray) -> dict[str, float]:
    found = {f"{area}{end}": math.nan for area in ("cpr", "cmd") for end in ("", "_low", "_high")}
    for name, area, ranking in (
        ("cpr", areas.cpr, "helpful"),
        ("cmd", areas.cmd, "absolute"),
        ("random_cpr", areas.cpr, "random"),
        ("random_cmd", areas.cmd, "random"),
    ):
        places = points.index[(points["ranking"] == ranking) & points["standard"]].to_numpy()
        if len(places):
            curves_IXM = found_IM[:, places.reshape(-1, len(areas.THOUSANDTHS))]
            found |= areas.with_interval(name, area(curves_IXM).mean(1))
    return found
