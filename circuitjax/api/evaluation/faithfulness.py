"""How much of the model's behaviour circuits of each size recover."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from circuitjax.api.evaluation import areas
from circuitjax.api.evaluation.sizes import Measure, random_like, smallest_faithful
from circuitjax.errors import InputError, check_integer, warn
from circuitjax.parts.config import Config
from circuitjax.parts.kinds import Parts
from circuitjax.requests.calls import EvaluateRequest
from circuitjax.results import evidence
from circuitjax.results.circuit import Circuit, parts_for
from circuitjax.results.evaluation import Evaluation
from circuitjax.results.scores import Scores, scored_parts
from circuitjax.tasks.metrics import Metric

if TYPE_CHECKING:
    pass

# The most circuits in the random baseline. Each takes over 8 kB for its resamples, beside its mask.
MOST_RANDOM_CIRCUITS = 1_000_000

_ORIENTING_SHARES = (0.02, 0.05, 0.2)

_MOST_RANDOM_OF_ITS_SIZE = 10


class Asked(EvaluateRequest):
    """A request, with what follows from its scores."""

    @functools.cached_property
    def circuit(self) -> Circuit:
        """What was given, as a circuit."""
        if not isinstance(self.scores, Scores | Circuit):
            raise InputError(f"scores is a {type(self.scores).__name__}; give Scores or a Circuit.")
        return Circuit.of(self.scores) if isinstance(self.scores, Scores) else self.scores

    @property
    def baseline(self) -> str:
        """The ablation, which by default is that of the scores."""
        return self.ablation or self.circuit.settings.get("ablation", "counterfactual")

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
        return parts

    def settings(self) -> dict[str, Any]:
        """The request as JSON values, with a digest in place of the scores."""
        circuit, names = (
            self.circuit,
            ("top_n", "threshold", "greedy", "ranking", "num_random", "seed"),
        )
        digest = hashlib.sha256(circuit.scores.tobytes() + circuit.kept.tobytes()).hexdigest()
        own = {"scores": digest[:16], "sizes": sorted({*map(int, self.sizes)})}
        own["ablation"] = self.baseline
        return {name: getattr(self, name) for name in names} | own | {"oriented": circuit.oriented}


def evaluation(
    request: Asked, metric: Metric, measure: Measure, choose: Measure, first_tested: int = 0
) -> Evaluation:
    """The curves and their areas, from what `measure` says of each circuit.

    `choose` measures the pairs that a circuit's size is searched on. If those are the first of
    `measure`'s, that circuit is tested on the others, from the index `first_tested`.
    """
    scores, given, selects = request.scores, request.circuit, request.selects
    ranking, seed = request.ranking, request.seed
    flipped = not given.oriented and _is_upside_down(given, metric, measure)
    given = dataclasses.replace(
        given, scores=0 - given.scores if flipped else given.scores, oriented=True
    )
    asked = request.select(given)
    chosen = asked.connected()

    points = _points(given, request.sizes, request.num_random, seed)
    everything = np.ones_like(given.kept)
    masks = [*points["mask"], chosen.kept, ~everything, everything]
    values_MB = measure("curve", masks)
    empty_B, full_B = values_MB[-2:]
    if abs(full_B.mean() - empty_B.mean()) <= 1e-6 * np.abs(values_MB[-2:]).mean():
        raise InputError(
            f"{metric.name} is {full_B.mean():.4g} for the model and for the empty circuit, "
            "so there is nothing to recover. Check the pairs and the metric."
        )
    found_IM = areas.faithfulness(values_MB, empty_B, full_B, seed)
    curve = _curve(points, values_MB, found_IM)
    requested, is_given = asked.size, request.has_circuit
    own_MB, tested = values_MB[len(points) :][:1], slice(None)
    if not (selects or is_given):
        requested = smallest_faithful(given, ranking, points["requested"].tolist(), choose)
        chosen, tested = (
            given.select(top_n=requested, ranking=ranking).connected(),
            slice(first_tested, None),
        )
        own_MB = measure("circuit", [chosen.kept])
    rng, count = np.random.default_rng(seed), min(request.num_random, _MOST_RANDOM_OF_ITS_SIZE)
    if others := [random_like(chosen, _counted(given), rng) for _ in range(count)]:
        own_MB = np.vstack([own_MB, measure("random", others)])
    own_IM = areas.faithfulness(own_MB[:, tested], empty_B[tested], full_B[tested], seed)
    by_chance = areas.with_interval("random_faithfulness", own_IM[:, 1:].mean(1)) if others else {}
    found, beats_empty = (
        _areas(points, found_IM),
        areas.is_above_zero(metric.sign * (full_B - empty_B), seed),
    )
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
            **_without_nan(areas.with_interval("faithfulness", own_IM[:, 0]) | by_chance),
            "follows_scores": not is_foreign or evidence.follows_scores(given),
        },
    }
    for reason in filter(None, (evidence.inability(summary), evidence.why_no_curve(summary))):
        warn(reason)
    return Evaluation(found["cpr"], found["cmd"], curve, chosen, summary)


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


def _is_upside_down(circuit: Circuit, metric: Metric, measure: Measure) -> bool:
    """Whether helpful parts are positive. Files differ in that, and do not say."""
    if circuit.scores.min() >= 0 or circuit.scores.max() <= 0:
        return bool(circuit.scores.max() > 0)  # Scores of one sign are sizes.
    counts = [max(1, int(share * len(circuit.kept))) for share in _ORIENTING_SHARES]
    masks = [
        each.select(top_n=count, ranking="helpful").connected().kept
        for each in (circuit, dataclasses.replace(circuit, scores=-circuit.scores))
        for count in counts
    ]
    as_given, turned = measure("orientation", masks).reshape(2, -1).mean(1)
    return bool(metric.sign * (turned - as_given) > 0)


def _points(circuit: Circuit, sizes: Sequence[int], num_random: int, seed: int) -> pd.DataFrame:
    """Every circuit of the curves. `standard` marks MIB's sizes, which may repeat.

    Random rankings put the `_counted` parts first. The last circuit is still the whole model.
    """
    count, rng = len(circuit.kept), np.random.default_rng(seed)
    counted_E = _counted(circuit)
    total = np.count_nonzero(counted_E)
    ranked = [("helpful", circuit), ("absolute", circuit)]
    for _ in range(num_random):
        ranked.append(
            ("random", dataclasses.replace(circuit, scores=rng.random(count) * counted_E))
        )
    wanted = [
        (count if each == 1000 else int(each * total // 1000), each / 1000, True)
        for each in areas.THOUSANDTHS
    ]
    wanted += [
        (size, min(1, size / total), False) for size in set(sizes) - {each[0] for each in wanted}
    ]
    rows = [
        (name, fraction, size, standard, chosen.connected().kept)
        for name, scored in ranked
        for size, fraction, standard in sorted(wanted)
        for chosen in [scored.select(top_n=size, ranking=name.replace("random", "absolute"))]
    ]
    return pd.DataFrame(rows, columns=["ranking", "fraction", "requested", "standard", "mask"])


def _curve(points: pd.DataFrame, values_MB: np.ndarray, found_IM: np.ndarray) -> pd.DataFrame:
    """A random baseline's row is the mean of its rankings'."""
    keys = ["ranking", "fraction", "requested"]
    return pd.DataFrame(
        dict(zip(keys, key, strict=True))
        | {"kept": round(np.mean([mask.sum() for mask in alike["mask"]]))}
        | {"value": values_MB[alike.index].mean()}
        | areas.with_interval("faithfulness", found_IM[:, alike.index].mean(1))
        for key, alike in points.groupby(keys, sort=False)
    )


def _areas(points: pd.DataFrame, found_IM: np.ndarray) -> dict[str, float]:
    found: dict[str, float] = {}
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
