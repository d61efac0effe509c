"""What a job costs, by counting: the arithmetic that it needs, and its kernel compiled but not run.

Attention's own products and elementwise work do not count as arithmetic.
"""

from typing import Any

import jax
import numpy as np

from circuitjax import Model, Task
from circuitjax.hardware import tuning
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods import eap, secant
from circuitjax.methods.gradients import planning
from circuitjax.methods.gradients.batch import Scoring, basis_of
from circuitjax.methods.gradients.edge_rows import EdgeScores
from circuitjax.models import cost, shapes
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import parts_of
from circuitjax.parts.sublayers import sublayers
from circuitjax.passes import packing
from circuitjax.passes.labels import LabelBatcher
from circuitjax.passes.pairs import Pairs
from circuitjax.tasks.metrics import built_in

from . import inputs
from .workload import Job

# The methods that run one kernel once for each batch, each with its backward rule.
RULES = {"secant": secant.Secant.rule, "eap": eap.Eap.rule}


def attribution(model: Model, task: Task, job: Job, seconds: float) -> dict[str, float]:
    """A pass's useful rate, the share of its token passes that are padding, and its memory plan."""
    pairs, parts = Pairs.of(model, task, None), parts_of(graph_of(model.config), job.level)
    buckets, fits = planning.plan(model, pairs, parts, None, RULES[job.method])
    run = sum(each.rows for each in buckets)
    needed = pairs.prefix_rows() + 3 * sum(pairs.suffix_lengths)
    flops = planning.attribution_flops(model.config, task.examples, parts)
    if all(bucket.has_twins for bucket in buckets):  # No corrupted run is needed.
        needed -= (tokens := sum(pairs.suffix_lengths))
        flops -= cost.forward_flops(model.config, tokens, len(task.examples))
    plan_gb = max(fit.peak for fit in fits) / 1e9
    return {"useful_gflops": flops / seconds / 1e9, "padding": 1 - needed / run, "plan_gb": plan_gb}


def sweep_flops(model: Model, task: Task, keep_ME: np.ndarray) -> float:
    """Nothing is needed for an ablated part, or for layers up to which two masks are alike."""
    config, asked = model.config, LabelBatcher(task.examples, built_in("logit_diff"))
    rows = packing.count_rows(asked.sequences(range(len(task.examples))))
    attention, mlp = (each.flops for each in sublayers(config))
    layer = attention + mlp
    shares_Q = np.array([*[attention / config.n_heads] * config.n_heads, mlp]) / layer
    whole_L = np.full(config.n_layers, rows * layer)
    whole_L[-1] = cost.forward_flops(config, rows, len(task.examples)) - whole_L[1:].sum()
    keep_MLQ = keep_ME.reshape(len(keep_ME), config.n_layers, -1)
    flops = len(keep_ME) * 2.0 * len(task.examples) * config.vocab_size * config.d_model
    for index, whole in enumerate(whole_L):
        flops += whole * (np.unique(keep_MLQ[:, : index + 1], axis=0)[:, -1] @ shares_Q).sum()
    return float(flops)


def kernel(model: Model, job: Job, card: Any = None) -> tuple[Any, int, MemoryEstimate]:
    """The kernel of the job's first batch, that batch's size, and its planned memory.

    With a `card`, a device that need not be present, the model's weights are not read.
    """
    graph, rule = graph_of(model.config), RULES[job.method]
    pairs, parts = Pairs.of(model, inputs.load_pairs(model, job), None), parts_of(graph, job.level)
    plan = planning.plan(model, pairs, parts, None, rule)
    _, batch = next(pairs.batches(plan.buckets))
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
    trims = planning.trimming_pays(model, pairs, plan, 3)
    traced = eap.score_batch.trace(*arguments, scoring=Scoring(pairs.metric, basis, trims))
    return traced.lower().compile(), len(batch.clean), plan.memory[0]
