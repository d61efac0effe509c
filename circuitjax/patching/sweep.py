"""Ablation sweeps: a stack of masks, evaluated on every example."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from circuitjax import devices
from circuitjax.errors import InputError
from circuitjax.method import ABLATIONS
from circuitjax.models import cost
from circuitjax.models.config import Config
from circuitjax.models.graphs import graph_of
from circuitjax.models.model import Model
from circuitjax.patching import ablation as kernels
from circuitjax.patching.questions import QuestionBatch, Questions
from circuitjax.runs.progress import progress_bar
from circuitjax.tasks import batching, metrics, packing
from circuitjax.tasks.task import Example, Task


@dataclasses.dataclass(frozen=True, eq=False)
class Outcomes:
    """How each example fares under each mask. Every array is [masks, examples].

    Attributes:
      metric: The metric on the clean prompt.
      top_token: Whether every token of the answer is the top one of the vocabulary.
      best_label: Whether the answer is likelier than every other label (or than the wrong answer,
        where a task has no labels). Under either accuracy, a tie is not right.
    """

    metric: np.ndarray
    top_token: np.ndarray
    best_label: np.ndarray


def ablate(
    model: Model,
    task: Task,
    keep: ArrayLike,
    *,
    ablation: str = "zero",
    metric: str | metrics.MetricFunction | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Outcomes:
    """Evaluates a stack of masks on the clean prompts, compiling once for each length bucket.

    At every position, a component with `keep` false carries a stand-in: a head at its
    attention-weighted values, an MLP at what it adds to the stream, a neuron at its activation.

    Args:
      model: From `load_model`.
      task: From `load_task`. Its `examples` are evaluated.
      keep: Booleans [masks, components], in the order of the `names` of node or neuron scores.
      ablation: `"zero"`; `"mean"`, over all positions of the task's clean prompts; or
        `"counterfactual"`, the activation on the example's corrupted prompt.
      metric: As in `attribute`.
      batch_size: The most examples in a batch. By default chosen from the device's memory.
      progress: Whether long work shows a bar.

    >>> import circuitjax
    >>> model = circuitjax.load_model("openai-community/gpt2")
    >>> task = circuitjax.load_task(model, "ioi", num_examples=8)
    >>> keep = np.ones((2, 156), bool)
    >>> keep[1, 12] = False  # m0
    >>> intact, ablated = ablate(model, task, keep).metric.mean(axis=1)
    >>> bool(ablated < intact / 2)
    True
    """
    if ablation not in ABLATIONS:
        raise InputError(f"ablation is {ablation!r}; use one of {', '.join(ABLATIONS)}.")
    if not task.examples:
        raise InputError("The task has no examples.")
    if metric == "kl":
        raise InputError("`ablate` does not measure kl. `patch` does, for masks of nodes or edges.")
    masks_MLC, original = _distinct(model.config, keep)
    neurons = masks_MLC.shape[2] > model.config.n_heads + 1
    asked = Questions(task.examples, metrics.resolve(metric, task), ablation == "counterfactual")
    plans = [_plan(model, asked, members, batch_size) for members in asked.buckets()]
    stand_ins = zeros(model.config, neurons)
    if ablation == "mean":
        stand_ins = _means(model, asked, [groups for groups, _ in plans], neurons)

    shape = len(masks_MLC), len(task.examples)
    results = np.empty(shape, np.float32), np.empty(shape, bool), np.empty(shape, bool)
    with progress_bar(math.prod(shape), "ablations", " evaluations", show=progress) as bar:
        for groups, fold in plans:
            for indices, batch in asked.batches(groups):
                if ablation == "counterfactual":
                    stand_ins = kernels.record(model.transformer, batch.packed, neurons=neurons)
                for masks, outcomes in _sweep(model, asked, batch, stand_ins, masks_MLC, fold):
                    for result, outcome in zip(results, outcomes, strict=True):
                        result[masks[:, None], indices] = outcome[: len(masks), : len(indices)]
                    bar.update(len(masks) * len(indices))
    return Outcomes(*(result[original] for result in results))


def sweep_flops(config: Config, examples: Sequence[Example]) -> float:
    """The arithmetic of one mask that ablates something in the first layer."""
    asked = Questions(examples, metrics.Metric("logit_diff"))
    rows = packing.count_rows(asked.sequences(range(len(examples))))
    reads = sum(len(example.correct) for example in examples)
    return (
        cost.forward_flops(config, rows, reads) + 2.0 * reads * config.vocab_size * config.d_model
    )


def distinct_rows(rows: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row of booleans first is, in lexical order, and each row's place."""
    keys = np.array([np.packbits(row).tobytes() for row in rows], object)
    return np.unique(keys, return_index=True, return_inverse=True)[1:]


def _distinct(config: Config, keep: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The distinct masks [M, L, C], and the place of each given mask among them.

    Their order is lexical, so that each shares as many lower layers as it can with the one before.
    """
    keep, graph = np.asarray(keep), graph_of(config)
    sizes = graph.size("node"), graph.size("neuron")
    if keep.ndim != 2 or keep.shape[1] not in sizes:
        raise InputError(
            f"The masks have the shape {keep.shape}. This model needs [masks, {sizes[0]}] for "
            f"heads and MLPs, or [masks, {sizes[1]}] for heads and neurons."
        )
    if keep.dtype != bool and not np.isin(keep, (0, 1)).all():
        raise InputError("Masks must hold only True (kept) and False (ablated), or 1 and 0.")
    first, original = distinct_rows(keep == 0)
    layer_size = keep.shape[1] // config.n_layers
    return keep[first].astype(bool).reshape(-1, config.n_layers, layer_size), original


def _plan(
    model: Model, asked: Questions, members: list[int], batch_size: int | None
) -> tuple[list[list[int]], int]:
    """A bucket's batches, and how many masks run together. Neither depends on the masks."""
    config, length = model.config, max(map(asked.length, members))
    rows_each = packing.count_rows(asked.sequences(members)) / len(members)
    floats = length * (config.n_layers * (2 * config.d_model + config.d_mlp) + 4 * config.d_mlp)
    floats += 4 * config.n_heads * length**2 + 4 * config.vocab_size
    most = devices.fit_batch(
        int(1.5 * devices.target_rows() / rows_each),
        each=4.0 * floats,
        fixed=cost.weight_bytes(config, model.dtype),
        asked=batch_size and min(batch_size, len(members)),
        what=f"prompts of {length} tokens",
    )
    groups = batching.even_batches(members, most)
    return groups, max(1, most // (2 * len(groups[0])))


def _sweep(
    model: Model,
    asked: Questions,
    batch: QuestionBatch,
    stand_ins: kernels.StandIns,
    masks_MLC: np.ndarray,
    fold: int,
) -> Iterator[tuple[np.ndarray, tuple[np.ndarray, ...]]]:
    """Runs all masks on one batch, `fold` at a time. Yields their indices and outcomes."""
    config, batch = model.config, jax.device_put(batch)
    streams = jnp.zeros((config.n_layers, fold, len(batch.packed.tokens), config.d_model))
    before = None
    for first in range(0, len(masks_MLC), fold):
        masks = np.arange(first, min(first + fold, len(masks_MLC)))
        keep_MLC = masks_MLC[np.pad(masks, (0, fold - len(masks)), mode="edge")]
        start = 0 if before is None else (keep_MLC != before).any((0, 2)).argmax()
        streams, outcomes = kernels.ablate_batch(
            model.transformer,
            batch,
            stand_ins,
            keep_MLC,
            streams,
            np.int32(start),
            metric=asked.metric,
        )
        before = keep_MLC
        yield masks, jax.device_get(outcomes)


def zeros(config: Config, neurons: bool = False) -> kernels.StandIns:
    """The stand-ins of zero ablation."""
    leading, d_mlp = (config.n_layers, 1), config.d_mlp if neurons else config.d_model
    return kernels.StandIns(
        jnp.zeros((*leading, config.n_heads, config.d_head)), jnp.zeros((*leading, d_mlp))
    )


def means(model: Model, examples: Sequence[Example]) -> kernels.StandIns:
    """The stand-ins of mean ablation, for heads and MLPs."""
    asked = Questions(examples, metrics.Metric("logit_diff"))
    buckets = [_plan(model, asked, members, None)[0] for members in asked.buckets()]
    return _means(model, asked, buckets, neurons=False)


def _means(
    model: Model, asked: Questions, buckets: Sequence[list[list[int]]], neurons: bool
) -> kernels.StandIns:
    """Mean activations over the prompts' own positions: no padding, and no token of an answer."""
    totals = [np.zeros(zero.shape) for zero in zeros(model.config, neurons)]
    for groups in buckets:
        for indices, batch in asked.batches(groups):
            rows_of = dict(zip(asked.sequences(indices), batch.packed.rows, strict=False))
            uses_N = np.zeros(len(batch.packed.tokens))
            for index in indices:
                example = asked.examples[index]
                uses_N[rows_of[asked.sequence(index, example.correct)][: len(example.clean)]] += 1
            recorded = kernels.record(model.transformer, batch.packed, neurons=neurons)
            for total, activations in zip(totals, jax.device_get(recorded), strict=True):
                total[:, 0] += np.einsum("n,ln...->l...", uses_N, activations)
    count = sum(len(example.clean) for example in asked.examples)
    return kernels.StandIns(*(jnp.asarray(total / count, jnp.float32) for total in totals))
