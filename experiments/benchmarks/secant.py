"""Secant scores of edges, beside our own EAP and EAP-IG."""

import functools
from typing import Any

from circuitjax.api.attribute import attribute
from circuitjax.methods.gradients import planning
from circuitjax.methods.gradients.batch import Scoring, basis_of
from circuitjax.methods.gradients.edge_rows import EdgeScores
from circuitjax.methods.scorer import scorer_for
from circuitjax.models.model import Model, load_model
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges
from circuitjax.passes.pairs import Pairs
from circuitjax.requests.method import Method
from circuitjax.tasks.task import Task

from . import timing, workload


def costs(count: int, repeats: int) -> dict[str, Any]:
    """The time of EAP and of five-step EAP-IG, each as a multiple of the secants'."""
    model = load_model(workload.MODEL)
    task = workload.load_pairs(model, count)
    score = functools.partial(attribute, model, task, level="edge", progress=False)
    work = {name: functools.partial(score, method=name) for name in ("secant", "eap", "eap_ig")}
    return {"examples": count, **timing.in_turn(work, repeats)}


def working_bytes(model: Model, task: Task, method: str) -> float:
    """What XLA allots to the kernel of edge scores beyond its arguments, for each example."""
    pairs, edges = Pairs.of(model, task, None), Edges(graph_of(model.config))
    scorer = scorer_for(model, pairs, edges, Method(method), per_example=False, batch_size=None)
    _, batch = next(pairs.batches(scorer.plan.buckets))
    scoring = Scoring(pairs.metric, basis_of(edges, scorer.rule, planning.tile_tokens(model), True))
    arguments = model.transformer, batch, EdgeScores.of(edges.graph)
    compiled = scorer.kernel.trace(*arguments, scoring=scoring).lower().compile()
    return compiled.memory_analysis().temp_size_in_bytes / len(batch.clean)
