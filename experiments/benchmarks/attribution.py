"""circuitjax's attribution, through its public function and with its default batch size."""

import functools
from typing import Any

import numpy as np

from circuitjax.attribution.planning import attribution_flops
from circuitjax.models.graphs import graph_of
from circuitjax.models.model import Model, load_model
from circuitjax.scores import Scores
from circuitjax.studies.attribute import attribute

from . import timing, workload


def nodes(count: int, repeats: int) -> dict[str, Any]:
    """Per-example node scores."""
    scores, values = _measure(load_model(workload.MODEL), "node", count, repeats)
    return values | {"rows": scores.per_example}


def edges(count: int, repeats: int) -> dict[str, Any]:
    """Mean edge scores. Their sum for each source is checked against the node scores."""
    model = load_model(workload.MODEL)
    scores, values = _measure(model, "edge", count, repeats)
    sources, _ = graph_of(model.config).edges
    return values | {"mean": np.bincount(sources, weights=scores.mean)[1:]}  # 0 is `input`.


def integrated_edges(count: int, repeats: int) -> dict[str, Any]:
    """Mean edge scores by five-step EAP-IG."""
    model = load_model(workload.MODEL)
    task = workload.load_pairs(model, count)
    score = functools.partial(attribute, model, task, level="edge", method="eap_ig", progress=False)
    return {"examples": count, **timing.measure_compiled(score, score, count, repeats)[1]}


def edge_reference(count: int) -> dict[str, Any]:
    """Per-example edge scores, untimed, to compare with peers that take only a few pairs."""
    model = load_model(workload.MODEL)
    task = workload.load_pairs(model, count)
    scores = attribute(model, task, level="edge", per_example=True, progress=False)
    return {"examples": count, "rows": scores.per_example}


def _measure(model: Model, level: str, count: int, repeats: int) -> tuple[Scores, dict[str, Any]]:
    task = workload.load_pairs(model, count)
    score = functools.partial(attribute, model, task, level=level, progress=False)
    # The warm-up is a whole pass, since batch shapes depend on all the pairs.
    scores, rates = timing.measure_compiled(score, score, count, repeats)
    gflops = attribution_flops(model.config, task.examples, level) / rates["pass_s"] / 1e9
    return scores, {"examples": count, **rates, "useful_gflops": gflops}
