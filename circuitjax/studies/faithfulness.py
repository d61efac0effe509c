"""How much of the model's behaviour circuits of each size recover."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from circuitjax.circuit import Circuit
from circuitjax.errors import InputError, InputWarning, whole
from circuitjax.models.config import Config
from circuitjax.models.graphs import shape_of
from circuitjax.models.model import Model
from circuitjax.patching import circuits
from circuitjax.patching.pairs import Pairs
from circuitjax.patching.patcher import Patcher
from circuitjax.patching.sweep import distinct_rows
from circuitjax.scores import Scores
from circuitjax.studies import areas
from circuitjax.tasks.metrics import MetricFunction
from circuitjax.tasks.task import Task

# With no circuit given, the one reported is the smallest on the curve that reaches this.
FAITHFUL = 0.9

_ORIENTING_SHARES = (0.02, 0.05, 0.2)


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """Made by `evaluate`.

    Attributes:
      cpr: MIB's area under the curve of the most helpful parts. Higher is better.
      cmd: MIB's area between 1 and the curve of the largest parts. Lower is better.
      curve: A row for each `ranking` and `requested` size, with `kept` and `faithfulness`.
      circuit: The one that was given or selected, or else the smallest that reaches 0.9.
      summary: All of `summary.json`: the intervals, the baseline, and that circuit's figures.
    """

    cpr: float
    cmd: float
    curve: pd.DataFrame = dataclasses.field(repr=False)
    circuit: Circuit
    summary: dict[str, Any] = dataclasses.field(repr=False)


def evaluate(
    model: Model,
    task: Task,
    scores: Scores | Circuit,
    *,
    top_n: int | None = None,
    threshold: float | None = None,
    greedy: bool = False,
    ranking: str = "absolute",
    metric: str | MetricFunction | None = None,
    ablation: str = "counterfactual",
    sizes: Sequence[int] = (),
    num_random: int = 3,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Evaluation:
    """Measures the circuits that scores select, at MIB's ten sizes (Mueller et al., 2025).

    With m the mean metric, and dangling nodes removed from each circuit,

        faithfulness = (m(circuit) - m(empty circuit)) / (m(model) - m(empty circuit))

    Args:
      model: From `load_model`.
      task: From `load_task`. Its held-out pairs are evaluated, or if it has none, its examples.
      scores: From `attribute`, by any method; or a `Circuit`. An unknown sign is tried both ways.
      top_n: As in `Circuit.select`: one more circuit to measure. By default the one given, if any.
      threshold: Likewise.
      greedy: Likewise.
      ranking: Likewise.
      metric: As in `attribute`.
      ablation: As in `patch`.
      sizes: More sizes for the curve. They do not enter CPR or CMD.
      num_random: The random rankings that the baseline is the mean of.
      seed: Of those, and of the bootstrap.
      batch_size: The most examples in a batch. By default chosen from the device's memory.
      progress: Whether long work shows a bar.

    >>> import circuitjax
    >>> model = circuitjax.load_model("openai-community/gpt2")
    >>> task = circuitjax.load_task(model, "ioi", num_examples=8, num_eval=2)
    >>> found = evaluate(model, task, circuitjax.attribute(model, task), num_random=0)
    >>> found.cpr > 0.5
    True
    """
    given = Circuit.of(scores) if isinstance(scores, Scores) else scores
    how: dict[str, Any] = {"top_n": top_n, "threshold": threshold, "greedy": greedy}
    selects = check(model.config, given, sizes, num_random, ranking=ranking, **how)
    pairs = Pairs.of(model.config, task, metric)
    pairs = dataclasses.replace(pairs, examples=task.held_out or task.examples)
    shared_kv = given.shape.n_kv_readers != given.shape.n_heads
    patcher = Patcher.of(
        model, pairs, given.level, ablation, shared_kv=shared_kv, batch_size=batch_size
    )
    flipped = not given.oriented and _is_upside_down(patcher, given, progress)
    given = dataclasses.replace(
        given, scores=0 - given.scores if flipped else given.scores, oriented=True
    )
    asked = given.select(ranking=ranking, **how) if selects else given
    chosen = asked.connected()

    points = _points(given, sizes, num_random, seed)
    everything = np.ones(patcher.size, bool)
    masks = [*points["mask"], chosen.kept, ~everything, everything]
    values_MB = _measure(patcher, masks, progress)
    empty_B, full_B = values_MB[-2:]
    if abs(full_B.mean() - empty_B.mean()) <= 1e-6 * np.abs(values_MB[-2:]).mean():
        raise InputError(
            f"{pairs.metric.name} is {full_B.mean():.4g} for the model and for the empty circuit, "
            "so there is nothing to recover. Check the pairs and the metric."
        )
    found_RM = areas.faithfulness(values_MB, empty_B, full_B, seed)
    curve = _curve(points, values_MB, found_RM)
    place, requested = len(points), asked.size
    is_given = scores.kept is not None if isinstance(scores, Scores) else given.size > 0
    if not (selects or is_given):
        reaching = (points["ranking"] == ranking) & (found_RM[0, : len(points)] >= FAITHFUL)
        place = int(reaching.to_numpy().argmax())
        chosen = dataclasses.replace(given, kept=masks[place])
        requested = int(points["requested"][place])
    summary: dict[str, Any] = {
        **_areas(points, found_RM),
        "metric": pairs.metric.name,
        "clean": float(full_B.mean()),
        "corrupted": float(empty_B.mean()),
        "level": given.level,
        "parts": patcher.size,
        "scored_parts": int(np.count_nonzero(given.scores)),
        "num_examples": len(full_B),
        "sign_flipped": bool(flipped),
        "circuit": {
            "origin": "selected" if selects else "given" if is_given else "smallest faithful",
            "requested": requested,
            "kept": chosen.size,
            "metric": float(values_MB[place].mean()),
            **areas.with_interval("faithfulness", found_RM[:, place]),
        },
    }
    return Evaluation(summary["cpr"], summary["cmd"], curve, chosen, summary)


def check(
    config: Config, circuit: Circuit, sizes: Sequence[int], num_random: int, **selection: Any
) -> bool:
    """Refuses, with no weights read, what `evaluate` cannot do. Returns whether it selects."""
    if not isinstance(circuit, Circuit):
        raise InputError(f"scores is a {type(circuit).__name__}; give Scores or a Circuit.")
    own = shape_of(config, shared_kv=circuit.shape.n_kv_readers != circuit.shape.n_heads)
    if circuit.shape != own:
        raise InputError(f"The circuit is for a model with {circuit.shape}; this one has {own}.")
    count = len(circuit.kept)
    if strays := [size for size in sizes if whole("A size", size, least=0) > count]:
        raise InputError(f"sizes has {strays[0]:,}, and there are {count:,} {circuit.level}s.")
    whole("num_random", num_random, least=0)
    selects = (selection["top_n"], selection["threshold"], selection["greedy"]) != (
        None,
        None,
        False,
    )
    circuit.select(**selection if selects else selection | {"top_n": 0})
    return selects


def _is_upside_down(patcher: Patcher, circuit: Circuit, progress: bool) -> bool:
    """Whether helpful parts are positive. Files differ in that, and do not say."""
    if circuit.scores.min() >= 0 or circuit.scores.max() <= 0:
        return bool(circuit.scores.max() > 0)  # Scores of one sign are sizes.
    counts = [max(1, int(share * patcher.size)) for share in _ORIENTING_SHARES]
    masks = [
        each.select(top_n=count, ranking="helpful").connected().kept
        for each in (circuit, dataclasses.replace(circuit, scores=-circuit.scores))
        for count in counts
    ]
    as_given, turned = _measure(patcher, masks, progress).reshape(2, -1).mean(1)
    return bool(patcher.pairs.metric.sign * (turned - as_given) > 0)


def _points(circuit: Circuit, sizes: Sequence[int], num_random: int, seed: int) -> pd.DataFrame:
    """Every circuit of the curves. `standard` marks MIB's sizes, which may repeat."""
    count, rng = len(circuit.kept), np.random.default_rng(seed)
    if not circuit.scores.any():
        message = "The circuit has no scores, so the curve takes its parts in the order of names."
        warnings.warn(message, InputWarning, stacklevel=3)
    ranked = [("helpful", circuit), ("absolute", circuit)]
    for _ in range(num_random):
        ranked.append(("random", dataclasses.replace(circuit, scores=rng.random(count))))
    wanted = [(int(each * count // 1000), each / 1000, True) for each in areas.THOUSANDTHS]
    wanted += [(size, size / count, False) for size in set(sizes) - {each[0] for each in wanted}]
    rows = [
        (name, fraction, size, standard, chosen.connected().kept)
        for name, scored in ranked
        for size, fraction, standard in sorted(wanted)
        for chosen in [scored.select(top_n=size, ranking=name.replace("random", "absolute"))]
    ]
    return pd.DataFrame(rows, columns=["ranking", "fraction", "requested", "standard", "mask"])


def _measure(patcher: Patcher, masks: Sequence[np.ndarray], progress: bool) -> np.ndarray:
    """The metric [masks, examples], with equal masks run once."""
    first, original = distinct_rows(masks)
    values_MB = circuits.sweep(patcher, lambda i: masks[first[i]], len(first), progress=progress)
    return values_MB[original].astype(np.float64)


def _curve(points: pd.DataFrame, values_MB: np.ndarray, found_RM: np.ndarray) -> pd.DataFrame:
    """A random baseline's row is the mean of its rankings'."""
    keys = ["ranking", "fraction", "requested"]
    return pd.DataFrame(
        dict(zip(keys, key, strict=True))
        | {"kept": round(np.mean([mask.sum() for mask in alike["mask"]]))}
        | {"value": values_MB[alike.index].mean()}
        | areas.with_interval("faithfulness", found_RM[:, alike.index].mean(1))
        for key, alike in points.groupby(keys, sort=False)
    )


def _areas(points: pd.DataFrame, found_RM: np.ndarray) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, area, ranking in (
        ("cpr", areas.cpr, "helpful"),
        ("cmd", areas.cmd, "absolute"),
        ("random_cpr", areas.cpr, "random"),
        ("random_cmd", areas.cmd, "random"),
    ):
        places = points.index[(points["ranking"] == ranking) & points["standard"]].to_numpy()
        if len(places):
            curves_RDP = found_RM[:, places.reshape(-1, len(areas.THOUSANDTHS))]
            found |= areas.with_interval(name, area(curves_RDP).mean(1))
    return found
