"""The kernel that scores one batch, compiled but not run."""

from typing import Any

import jax

from circuitjax import Model
from circuitjax.hardware import tuning
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods import eap, secant
from circuitjax.methods.gradients import planning
from circuitjax.methods.gradients.batch import Scoring, basis_of
from circuitjax.methods.gradients.edge_rows import EdgeScores
from circuitjax.models import shapes
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import parts_of
from circuitjax.passes.pairs import Pairs

from . import inputs
from .workload import Job

# The methods that run this kernel once, each with its backward rule.
RULES = {"secant": secant.Secant.rule, "eap": eap.Eap.rule}


def compiled(model: Model, job: Job, card: Any = None) -> tuple[Any, int, MemoryEstimate]:
    """The kernel of the job's first batch, that batch's size, and its planned memory.

    With a `card`, a device that need not be present, the model's weights are not read.
    """
    graph, rule = graph_of(model.config), RULES[job.method]
    pairs, parts = Pairs.of(model, inputs.load_pairs(model, job), None), parts_of(graph, job.level)
    buckets, (fit, *_) = planning.plan(model, pairs, parts, None, rule)
    _, batch = next(pairs.batches(buckets))
    edges = EdgeScores.of(graph) if job.level == "edge" else None
    if card is None:
        arguments = model.transformer, batch, edges
    else:
        net = shapes.abstract_transformer(model.config, job.dtype, tuning.ACCELERATOR)
        place = jax.sharding.SingleDeviceSharding(card)
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), (net, batch, edges)
        )
    basis = basis_of(parts, rule, planning.tile_tokens(model), summed=job.level != "node")
    traced = eap.score_batch.trace(*arguments, scoring=Scoring(pairs.metric, basis))
    return traced.lower().compile(), len(batch.clean), fit
