"""What a job needs: its arithmetic, and the bytes that its batches must move through memory."""

from typing import NamedTuple

import numpy as np

from circuitjax.attribution import planning
from circuitjax.models import cost
from circuitjax.models.model import Model, Source, hardware_of
from circuitjax.patching import sweep as sweeping
from circuitjax.patching.pairs import Pairs
from circuitjax.patching.questions import Questions
from circuitjax.pruning import plan
from circuitjax.tasks import packing
from circuitjax.tasks.metrics import Metric
from circuitjax.tasks.task import Task


class Needs(NamedTuple):
    """Of a whole job. Attention's own products and all elementwise work count for nothing."""

    flops: float
    bytes: float
    padding: float = 0.0  # The share of the token passes that the job does not need.

    def values(self, units: int, seconds: float) -> dict[str, float]:
        """What a case reports."""
        return {
            "gflop_each": self.flops / units / 1e9,
            "mb_each": self.bytes / units / 1e6,
            "padding": self.padding,
            "useful_gflops": self.flops / seconds / 1e9,
        }


def attribution(model: Model, task: Task, level: str) -> Needs:
    """Each pass of a batch reads the layers. What it keeps is written once and read once."""
    pairs = Pairs.of(model.config, task, None)
    buckets, fits = planning.plan(model, pairs, level, None)
    layers = cost.token_flops(model.config) / 2 * model.transformer.embedding.dtype.itemsize
    at_once = min(hardware_of(model).in_progress, sum(len(bucket.batches) for bucket in buckets))
    moved, run = 0.0, 0
    for bucket, fit in zip(buckets, fits, strict=True):
        rows, size, _ = bucket.prefix_shape
        moved += len(bucket.batches) * ((3 + bool(rows)) * layers + 2 * size * fit.each / at_once)
        run += len(bucket.batches) * (rows + 3 * size * bucket.suffix)
    prefixes = [pairs.prefix(*each) for each in enumerate(pairs.suffix_lengths)]
    needed = packing.count_rows(prefixes) + 3 * sum(pairs.suffix_lengths)
    flops = planning.attribution_flops(model.config, task.examples, level)
    return Needs(flops, moved, 1 - needed / run)


def sweep(model: Model, task: Task, keep_MC: np.ndarray) -> Needs:
    """An ablated head or MLP needs nothing. Each call of the kernel reads all the weights."""
    config = model.config
    mlp = 2.0 * (2 + config.gated) * config.d_model * config.d_mlp
    head = (cost.token_flops(config) / config.n_layers - mlp) / config.n_heads
    ablated_M = ~keep_MC @ np.tile([*[head] * config.n_heads, mlp], config.n_layers)
    logits = 2.0 * len(task.examples) * config.vocab_size * config.d_model
    layers = sweeping.sweep_flops(config, task.examples) - logits
    flops = (layers * (1 - ablated_M / cost.token_flops(config)) + logits).sum()
    buckets = sweeping.plan(model, Questions(task.examples, Metric("logit_diff")), None)
    calls = sum(len(each.groups) * -(-len(keep_MC) // each.fold) for each in buckets)
    return Needs(float(flops), calls * cost.weight_bytes(config, model.dtype))


def search(source: Source, texts: int, length: int) -> Needs:
    """Each step of each lane reads the weights above its receiver, once for all of its rows."""
    config = source.config
    flops = plan.pass_flops(config, plan.Strategy(), [length] * texts)
    rows = -(-texts // plan.lanes(source.hardware, texts * length, texts)) * length
    return Needs(flops, flops / 2 * 4 / (rows * plan.window(rows)))
