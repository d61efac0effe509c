"""The cases of the PyTorch hooks, each at the batch size that is fastest."""

import functools
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from . import graph_hooks, graph_work, hooks, timing, workload
from .workload import Job, Tokens

_CPU_GRADIENT_BATCH, _CPU_FORWARD_BATCH = 32, 64
_GPU_BATCH_TOKENS = 2048, 8192, 16_384, 32_768, 65_536
_GRAPH_BATCHES = {"cpu": (1, 2, 4, 8), "cuda": (16, 64, 256)}

# Takes pairs and a batch size.
Run = Callable[[Tokens, int], Any]

_model = functools.lru_cache(1)(hooks.load)  # Cases that share a process load it once.


def scores(job: Job) -> dict[str, Any]:
    """Per-example node scores."""
    model, pairs = _load(job)
    sizes = _batch_sizes(
        pairs, _CPU_FORWARD_BATCH if job.method == "exact" else _CPU_GRADIENT_BATCH
    )
    run = functools.partial(hooks.node_scores, model, job.method)
    rows, values = _measure(job, run, pairs, sizes)
    return values | {"rows": rows}


def sweep(job: Job) -> dict[str, Any]:
    """Zero ablation. The rate counts (mask, example) pairs."""
    model, pairs = _load(job)
    config = model.config
    keep = workload.random_masks(job.masks, config.num_hidden_layers, config.num_attention_heads)
    run = functools.partial(hooks.zero_ablation, model, keep)
    rows, values = _measure(job, run, pairs, _batch_sizes(pairs, _CPU_FORWARD_BATCH), job.masks)
    return values | {"masks": job.masks, "rows": rows}


def graphs(job: Job) -> dict[str, Any]:
    """Attribution graphs and their ablations, on the prompts of `ours.graphs`."""
    model, pairs = _load(job)

    def run(pairs: Tokens, size: int) -> list[graph_work.Graph]:
        return graph_hooks.graphs(model, pairs.clean_BT[:, : graph_work.TOKENS + 1], size)

    found, values = _measure(job, run, pairs, _GRAPH_BATCHES[workload.device()])
    return values | {"rows": np.stack([graph_work.fingerprint(graph) for graph in found])}


def _load(job: Job) -> tuple[torch.nn.Module, Tokens]:
    model = _model(job.model, job.dtype)
    return model, workload.tokens(job, model.config.vocab_size)


def _batch_sizes(pairs: Tokens, on_a_cpu: int) -> list[int]:
    if workload.device() == "cpu":
        return [on_a_cpu]
    return [max(1, tokens // pairs.clean_BT.shape[1]) for tokens in _GPU_BATCH_TOKENS]


def _measure(
    job: Job, run: Run, pairs: Tokens, sizes: Sequence[int], units_each: int = 1
) -> tuple[Any, dict[str, Any]]:
    units, size = units_each * job.count, sizes[0]
    if len(sizes) > 1:
        size = _fastest(run, pairs, sorted({min(each, units) for each in sizes}))
    result, rates = timing.measure(lambda: run(pairs, size), units, job.repeats)
    return result, {"examples": job.count, "batch_size": size, **rates}


def _fastest(run: Run, pairs: Tokens, sizes: Sequence[int]) -> int:
    """Times one batch of each size that fits in memory, by the best of three trials."""
    seconds_each: dict[int, float] = {}
    for size in sizes:
        batch = pairs.first(size)
        try:
            trials = timeit.repeat(functools.partial(run, batch, size), number=1, repeat=3)
        except torch.OutOfMemoryError:
            if not seconds_each:
                raise
            break
        seconds_each[size] = min(trials) / len(batch.clean_BT)
    torch.cuda.empty_cache()
    return min(seconds_each, key=seconds_each.__getitem__)
