"""The arithmetic that a job needs. Attention's own products and elementwise work do not count."""

import numpy as np

from circuitjax import Model, Task
from circuitjax.methods.gradients import planning
from circuitjax.models import cost
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import parts_of
from circuitjax.passes import packing
from circuitjax.passes.labels import LabelBatcher
from circuitjax.passes.pairs import Pairs
from circuitjax.tasks.metrics import built_in

from . import kernel
from .workload import Job


def attribution(model: Model, task: Task, job: Job, seconds: float) -> dict[str, float]:
    """A pass's useful rate, the share of its token passes that are padding, and its memory plan."""
    pairs, parts = Pairs.of(model, task, None), parts_of(graph_of(model.config), job.level)
    buckets, fits = planning.plan(model, pairs, parts, None, kernel.RULES[job.method])
    run = sum(
        len(each.batches) * (each.prefix_rows + (3 - each.has_twins) * each.size * each.suffix)
        for each in buckets
    )
    prefixes = [pairs.prefix(*each) for each in enumerate(pairs.suffix_lengths)]
    needed = packing.count_rows(prefixes) + 3 * sum(pairs.suffix_lengths)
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
    layer = cost.token_flops(config) / config.n_layers
    mlp = 2.0 * (2 + config.gated) * config.d_model * config.d_mlp
    shares_Q = np.array([*[(layer - mlp) / config.n_heads] * config.n_heads, mlp]) / layer
    whole_L = np.full(config.n_layers, rows * layer)
    whole_L[-1] = cost.forward_flops(config, rows, len(task.examples)) - whole_L[1:].sum()
    keep_MLQ = keep_ME.reshape(len(keep_ME), config.n_layers, -1)
    flops = len(keep_ME) * 2.0 * len(task.examples) * config.vocab_size * config.d_model
    for index, whole in enumerate(whole_L):
        flops += whole * (np.unique(keep_MLQ[:, : index + 1], axis=0)[:, -1] @ shares_Q).sum()
    return float(flops)
