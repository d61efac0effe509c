"""circuitjax's attribution, through its public function and with its default batch size.

The method is EAP, which the peers have too, unless a case names another.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from circuitjax.api.attribute import attribute
from circuitjax.models.model import Model, load_model
from circuitjax.parts.graph import graph_of
from circuitjax.results.scores import Scores

from . import counts, timing, workload


def nodes(**how: Any) -> dict[str, Any]:
    """Per-example node scores."""
    _, scores, values = _measure("node", **how)
    return values | {"rows": scores.per_example}


def edges(**how: Any) -> dict[str, Any]:
    """Mean edge scores. Their sum for each source is checked against the node scores."""
    model, scores, values = _measure("edge", **how)
    sources, _ = graph_of(model.config).edges
    return values | {"mean": np.bincount(sources, weights=scores.mean)[1:]}  # 0 is `input`.


def integrated_nodes(count: int, pairs: str) -> dict[str, Any]:
    """Per-example node scores by five-step EAP-IG, untimed, to compare with the hooks'."""
    model = load_model(workload.MODEL)
    task = workload.load_pairs(model, count, pairs)
    scores = attribute(model, task, method="eap_ig", progress=False)
    return {"examples": count, "rows": scores.per_example}


def exact(count: int, repeats: int) -> dict[str, Any]:
    """Exact patching of every node, on each example."""
    model = load_model(workload.MODEL)
    task = workload.load_pairs(model, count)
    score = functools.partial(attribute, model, task, method="exact", progress=False)
    scores, rates = timing.measure_compiled(score, score, count, repeats)
    return {"examples": count, **rates, "rows": scores.per_example}


def edge_reference(count: int) -> dict[str, Any]:
    """Per-example edge scores, untimed, to compare with peers that take only a few pairs."""
    model = load_model(workload.MODEL)
    task = workload.load_pairs(model, count)
    scores = attribute(model, task, level="edge", method="eap", per_example=True, progress=False)
    return {"examples": count, "rows": scores.per_example}


def alone(count: int, pairs: str = "ioi", model: str = workload.MODEL) -> dict[str, Any]:
    """The node scores of the first two of `count` pairs, untimed: no padding, nothing shared."""
    loaded = load_model(model)
    task = workload.load_pairs(loaded, count, pairs)
    singles = [dataclasses.replace(task, examples=(each,)) for each in task.examples[:2]]
    rows = [attribute(loaded, single, method="eap", progress=False).mean for single in singles]
    return {"examples": len(rows), "rows": np.stack(rows)}


def _measure(
    level: str,
    count: int,
    repeats: int,
    pairs: str = "ioi",
    copies: int = 1,
    model: str = workload.MODEL,
    dtype: str = "float32",
    method: str = "eap",
) -> tuple[Model, Scores, dict[str, Any]]:
    loaded = load_model(model, dtype=dtype)
    task = workload.load_pairs(loaded, count, pairs, copies)
    score = functools.partial(attribute, loaded, task, level=level, method=method, progress=False)
    # The warm-up is a whole pass, since batch shapes depend on all the pairs.
    scores, rates = timing.measure_compiled(score, score, count, repeats)
    needs = counts.attribution(loaded, task, level)
    return loaded, scores, {"examples": count, **rates, **needs.values(count, rates["pass_s"])}
