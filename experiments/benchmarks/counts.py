"""What a job needs: its arithmetic, and an estimate of the bytes that its batches move."""

import math
from typing import NamedTuple

import numpy as np

from circuitjax.memory.search import plan
from circuitjax.methods.gradients import planning
from circuitjax.models import cost
from circuitjax.models.model import LazyModel, Model, hardware_of
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Nodes, parts_of
from circuitjax.passes import batching, packing
from circuitjax.passes.labels import LabelBatcher
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.tree_sweep import TreeSweep
from circuitjax.tasks.metrics import built_in
from circuitjax.tasks.task import Task


class Needs(NamedTuple):
    """Of a whole job. Attention's own products and all elementwise work count for nothing."""

    flops: float
    bytes: float
    padding: float | None = None  # The share of token passes that it does not need, if counted.

    def values(self, units: int, seconds: float) -> dict[str, float]:
        """What a case reports."""
        return {
            "gflop_each": self.flops / units / 1e9,
            "mb_each": self.bytes / units / 1e6,
            "useful_gflops": self.flops / seconds / 1e9,
        } | ({} if self.padding is None else {"padding": self.padding})


def attribution(model: Model, task: Task, level: str) -> Needs:
    """Each pass of a batch reads the layers. Its planned memory is written once and read once."""
    pairs = Pairs.of(model, task, None)
    parts = parts_of(graph_of(model.config), level)
    buckets, fits = planning.plan(model, pairs, parts, None)
    layers = cost.token_flops(model.config) / 2 * model.transformer.embedding.dtype.itemsize
    at_once = min(hardware_of(model).host_threads, sum(len(bucket.batches) for bucket in buckets))
    moved, run = 0.0, 0
    for bucket, fit in zip(buckets, fits, strict=True):
        rows, size = bucket.prefix_rows, bucket.size
        moved += len(bucket.batches) * ((3 + bool(rows)) * layers + 2 * size * fit.each / at_once)
        run += len(bucket.batches) * (rows + (3 - bucket.has_twins) * size * bucket.suffix)
    prefixes = [pairs.prefix(*each) for each in enumerate(pairs.suffix_lengths)]
    needed = packing.count_rows(prefixes) + 3 * sum(pairs.suffix_lengths)
    flops = planning.attribution_flops(model.config, task.examples, parts)
    if all(bucket.has_twins for bucket in buckets):  # No corrupted run is needed.
        needed -= (tokens := sum(pairs.suffix_lengths))
        flops -= cost.forward_flops(model.config, tokens, len(task.examples))
    return Needs(flops, moved, 1 - needed / run)


def sweep(model: Model, task: Task, keep_ME: np.ndarray) -> Needs:
    """Nothing is needed for an ablated part, or for layers up to which two masks are alike.

    Each call of the kernel reads all the weights.
    """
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
    calls = run = 0
    zeroed = Patcher(model, Pairs(task.examples, asked.metric), Nodes(graph_of(config)), "zero")
    for groups, masks, _ in TreeSweep(zeroed).plan:
        for _, batch in asked.batches(groups):
            calls += math.ceil(len(keep_ME) / masks)
            run += batching.round_up(len(keep_ME), masks) * len(batch.packed.tokens)
    moved = calls * cost.weight_bytes(config, model.dtype)
    return Needs(float(flops), moved, 1 - len(keep_ME) * rows / run)


def search(source: LazyModel, texts: int, length: int) -> Needs:
    """Each step of each thread reads the weights above its receiver, once for all of its rows.

    Candidates tried in vain and products with the whole vocabulary are not counted.
    """
    config = source.config
    flops = plan.pass_flops(config, plan.Strategy(), [length] * texts)
    rows = -(-texts // plan.threads(source.hardware, texts * length, texts)) * length
    return Needs(flops, flops / 2 * 4 / (rows * plan.window(source.hardware.tuning.search, rows)))
