"""The PyTorch hooks' side of the benchmark, at the batch size that is fastest for each job."""

import functools
import timeit
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import graph_hooks, hooks, timing
from ..workload import Workload
from . import jobs

_BATCH_TOKENS = {"cpu": (512, 2048), "cuda": (2048, 8192, 16_384, 32_768, 65_536)}


def rates(
    folder: Path, dtype: str, device: str, chosen: Sequence[jobs.Job], repeats: int
) -> Iterator[dict[str, Any]]:
    """Each job's rate and results. Attention is PyTorch's fused kernel."""
    model = _load(folder, dtype, device)
    for job in chosen:
        run = functools.partial(_results, model, job, job.arrays(model.config.vocab_size))
        batch_size = _fastest_batch(run, job, _BATCH_TOKENS[device])
        work = functools.partial(run, job.count, batch_size)
        rows, measured = timing.measure(work, work, job.units, repeats)
        yield measured | {"rows": rows, "batch_size": batch_size, "torch": torch.__version__}


def graphs(
    folder: Path, dtype: str, device: str, tokens_BT: np.ndarray, repeats: int
) -> Iterator[dict[str, Any]]:
    """The rate of attribution graphs. Each row's last token is its target."""
    yield graph_hooks.measure(_load(folder, dtype, device), tokens_BT, repeats)


def _load(folder: Path, dtype: str, device: str) -> torch.nn.Module:
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("This PyTorch cannot use the GPU. Install a CUDA build of torch.")
    return hooks.load(str(folder), dtype, device)


def _results(
    model: torch.nn.Module, job: jobs.Job, arrays: Sequence[np.ndarray], count: int, batch_size: int
) -> np.ndarray:
    """A row for each of the first `count` pairs."""
    clean_BT, corrupted_BT, answers_B2 = (array[:count] for array in arrays)
    pairs, config = Workload("", clean_BT, corrupted_BT, answers_B2, [], []), model.config
    if job.kind == "sweep":
        keep = jobs.masks(config.num_hidden_layers, config.num_attention_heads)
        return hooks.zero_ablation(model, pairs, keep, batch_size).T
    return hooks.node_scores(model, pairs, count, batch_size, job.method)


def _fastest_batch(run: Callable[[int, int], object], job: jobs.Job, tokens: Sequence[int]) -> int:
    """Times one batch of each size that fits in memory, after one that warms up."""
    seconds_each: dict[int, float] = {}
    for size in sorted({max(1, min(each // job.tokens, job.units)) for each in tokens}):
        count = min(size, job.count)
        try:
            trials = timeit.repeat(functools.partial(run, count, size), number=1, repeat=2)
        except torch.OutOfMemoryError:
            if not seconds_each:
                raise
            break
        seconds_each[size] = trials[-1] / count
    torch.cuda.empty_cache()
    return min(seconds_each, key=seconds_each.__getitem__)
