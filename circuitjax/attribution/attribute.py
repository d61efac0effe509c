"""Attribution patching of a whole task."""

import warnings
from collections.abc import Callable

import jax
import numpy as np

from circuitjax import devices
from circuitjax.attribution import eap, planning
from circuitjax.circuit import Scores
from circuitjax.errors import InputError, InputWarning
from circuitjax.graph import LEVELS, Graph
from circuitjax.models.config import Config
from circuitjax.models.graphs import graph_of
from circuitjax.models.model import Model
from circuitjax.patching.pairs import PairBatch, Pairs
from circuitjax.runs.progress import progress_bar
from circuitjax.tasks import metrics
from circuitjax.tasks.task import Task


def attribute(
    model: Model,
    task: Task,
    *,
    level: str = "node",
    metric: str | metrics.MetricFunction | None = None,
    per_example: bool | None = None,
    shared_kv: bool = False,
    batch_size: int | None = None,
    progress: bool = True,
) -> Scores:
    """Scores every node, edge or neuron by attribution patching (EAP).

    For each example, with a the part's activation and m the metric,

        score = (a(corrupted) - a(clean)) . dm/da on the clean run

    summed over positions: the first-order effect of corrupting that part (Li and Subramani 2026,
    Appendix B). **A part that helps the task is negative.** A node's score is the sum of its
    outgoing edges', and an MLP's is the sum of its neurons' unless its output is normed.

    Args:
      model: From `load_model`.
      task: From `load_task`.
      level: `"node"` (heads and MLPs), `"edge"`, or `"neuron"` (heads and MLP neurons).
      metric: `"logit_diff"`, `"logprob"`, `"prob_diff"`, or a JAX function
        `(logits [V], correct_id, incorrect_id) -> scalar`, which is read at the token where the
        answers part. By default the task's own.
      per_example: Whether to keep each example's scores. By default, only at node level.
      shared_kv: At edge level, one k and one v reader for each kv head, not for each query head.
      batch_size: The most examples in a batch. By default chosen from the device's memory.
      progress: Whether long work shows a bar.

    >>> import circuitjax
    >>> model = circuitjax.load_model("openai-community/gpt2")
    >>> task = circuitjax.load_task(model, "ioi", num_examples=8)
    >>> attribute(model, task).per_example.shape
    (8, 156)
    """
    if level not in LEVELS:
        raise InputError(f"level is {level!r}; use one of {', '.join(LEVELS)}.")
    graph = graph_of(model.config, shared_kv=shared_kv)
    keep = level == "node" if per_example is None else per_example
    select = (lambda dense: _edges(graph, dense)) if level == "edge" else (lambda scores: scores)
    pairs = _pairs(model.config, task, metric)
    if keep:
        planning.check_kept_scores(len(task.examples), graph.size(level))
    columns = _score(model, pairs, level, select, keep, batch_size, progress)
    return Scores(level, graph.names(level), metric=pairs.metric.name, **columns)


def outgoing_magnitudes(
    model: Model,
    task: Task,
    *,
    metric: str | metrics.MetricFunction | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Scores:
    """For each example and node, the sum of |score| over its edges, with k and v per kv head."""
    graph = graph_of(model.config, shared_kv=True)
    exists_SR = np.zeros((graph.n_sources, graph.n_readers), bool)
    exists_SR[graph.edges] = True

    def select(dense_BSR: np.ndarray) -> np.ndarray:
        return np.abs(_share_kv(graph, dense_BSR)).sum(-1, where=exists_SR)[:, 1:]

    pairs = _pairs(model.config, task, metric)
    columns = _score(model, pairs, "edge", select, True, batch_size, progress)
    return Scores("node", graph.names("node"), metric=pairs.metric.name, **columns)


def check_fits(
    config: Config,
    dtype: str,
    task: Task,
    *,
    level: str,
    metric: str | metrics.MetricFunction | None,
    batch_size: int | None,
) -> None:
    """Refuses, with no weights read, a faulty metric or a batch too large for the memory."""
    planning.plan(config, dtype, _pairs(config, task, metric), level, batch_size)


def _pairs(config: Config, task: Task, metric: str | metrics.MetricFunction | None) -> Pairs:
    if not isinstance(task, Task):
        raise InputError(f"task is a {type(task).__name__}; make one with `load_task(model, ...)`.")
    resolved = metrics.resolve(metric, task)
    if resolved.function is not None:
        _check_function(resolved.name, resolved.function, config.vocab_size)
    return Pairs(task.examples, resolved)


def _check_function(name: str, function: metrics.MetricFunction, vocab_size: int) -> None:
    """Traces a user's metric alone, so that its faults are not reported from inside a kernel."""
    token = jax.ShapeDtypeStruct((), np.int32)
    arguments = jax.ShapeDtypeStruct((vocab_size,), np.float32), token, token
    try:
        jax.eval_shape(jax.grad(function), *arguments)
    except Exception as error:  # The user's function can raise anything.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"The metric {name} failed with {type(error).__name__}: {cause}\nIt must take (logits, "
            "correct, incorrect), use only JAX operations, and return one number, a float."
        ) from error


def _score(
    model: Model,
    pairs: Pairs,
    level: str,
    select: Callable[[np.ndarray], np.ndarray],
    keep: bool,
    batch_size: int | None,
    progress: bool,
) -> dict[str, np.ndarray]:
    """Runs every batch. `select` takes a batch's raw scores to one row for each example."""
    count = len(pairs.examples)
    if not count:
        raise InputError("The task has no examples.")
    buckets = planning.plan(model.config, model.dtype, pairs, level, batch_size)
    summed = level == "edge" and not keep
    columns = {"clean": np.empty(count, np.float32), "corrupted": np.empty(count, np.float32)}
    total = np.zeros((), np.float64)

    def run(numbered: tuple[list[int], PairBatch]) -> tuple[list[int], eap.BatchScores]:
        indices, batch = numbered
        outputs = eap.score_batch(
            model.transformer, batch, metric=pairs.metric, level=level, summed=summed
        )
        return indices, jax.device_get(outputs)

    with progress_bar(count, f"{level} scores", " examples", show=progress) as bar:
        for indices, outputs in devices.overlapped(run, pairs.batches(buckets)):
            raw, clean, corrupted = (np.asarray(x)[: len(indices)] for x in outputs)
            scores = select(raw)
            finite = np.isfinite(clean + corrupted)
            if finite.all():
                finite = finite & np.isfinite(scores).all(-1)
            if not finite.all():
                rows = sorted(pairs.examples[index].row for index in np.array(indices)[~finite])
                raise InputError(f"The metric or the scores are not finite in rows {rows}.")
            if keep and "per_example" not in columns:
                columns["per_example"] = np.empty((count, scores.shape[1]), np.float32)
            if keep:
                columns["per_example"][indices] = scores
            columns["clean"][indices], columns["corrupted"][indices] = clean, corrupted
            total = total + scores.sum(0, dtype=np.float64)
            bar.update(len(indices))
    if not total.any():
        message = (
            f"Every score is 0: the metric {pairs.metric.name} has no gradient on these pairs."
        )
        warnings.warn(message, InputWarning, stacklevel=3)
    return columns | {"mean": (total / count).astype(np.float32)}


def _edges(graph: Graph, dense_BSR: np.ndarray) -> np.ndarray:
    """The graph's edges, in its order."""
    return _share_kv(graph, dense_BSR)[:, *graph.edges]


def _share_kv(graph: Graph, dense_BSR: np.ndarray) -> np.ndarray:
    """Sums the k and v readers of the query heads that share a reader in `graph`."""
    heads, group = graph.n_heads, graph.n_heads // graph.n_kv_readers
    if group == 1:
        return dense_BSR
    layer = np.r_[0:heads, heads : 3 * heads : group, 3 * heads]
    starts = (np.arange(graph.n_layers)[:, None] * (3 * heads + 1) + layer).ravel()
    return np.add.reduceat(dense_BSR, np.append(starts, dense_BSR.shape[-1] - 1), axis=-1)
