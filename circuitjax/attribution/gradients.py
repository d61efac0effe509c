"""EAP and EAP-IG of a whole task."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from circuitjax import devices
from circuitjax.attribution import eap, integrated, planning
from circuitjax.errors import InputError, InputWarning
from circuitjax.graph import Graph
from circuitjax.method import Method
from circuitjax.models.graphs import graph_of, shape_of
from circuitjax.models.model import Model
from circuitjax.patching.pairs import PairBatch, Pairs
from circuitjax.runs.progress import progress_bar
from circuitjax.scores import Scores
from circuitjax.tasks import metrics
from circuitjax.tasks.task import Task


def gradient_scores(
    model: Model,
    pairs: Pairs,
    level: str,
    method: Method,
    per_example: bool,
    shared_kv: bool,
    batch_size: int | None,
    progress: bool,
) -> Scores:
    """The scores that `attribute` describes."""
    graph = graph_of(model.config, shared_kv=shared_kv)
    shape = shape_of(model.config, shared_kv=shared_kv)
    select = (lambda dense: _edges(graph, dense)) if level == "edge" else (lambda scores: scores)
    fields = _score(model, pairs, level, method, select, per_example, batch_size, progress)
    return Scores(level, graph.names(level), shape=shape, **fields)


def outgoing_magnitudes(
    model: Model,
    task: Task,
    *,
    method: Method = Method(),  # noqa: B008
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

    pairs = Pairs.of(model.config, task, metric)
    fields = _score(model, pairs, "edge", method, select, True, batch_size, progress)
    return Scores("node", graph.names("node"), shape=shape_of(model.config), **fields)


def refuse_kl(metric: metrics.Metric) -> None:
    """Plain EAP has nothing to say of KL."""
    if metric.name == "kl":
        raise InputError(
            "EAP cannot use the metric kl: it takes the gradient on the clean run, where KL from "
            "the clean run is at its minimum, so every score would be 0. Use the method eap_ig, "
            "or another metric."
        )


def _score(
    model: Model,
    pairs: Pairs,
    level: str,
    method: Method,
    select: Callable[[np.ndarray], np.ndarray],
    keep: bool,
    batch_size: int | None,
    progress: bool,
) -> dict[str, Any]:
    """Runs every batch. `select` takes a batch's raw scores to one row for each example."""
    count = len(pairs.examples)
    buckets = planning.plan(model.config, model.dtype, pairs, level, batch_size)
    summed = level == "edge" and not keep
    columns = {"clean": np.empty(count, np.float32), "corrupted": np.empty(count, np.float32)}
    total = np.zeros((), np.float64)
    kernel: Callable[..., eap.BatchScores] = eap.score_batch
    if method.name == "eap_ig":
        kernel = functools.partial(integrated.score_batch, method=method)

    def run(numbered: tuple[list[int], PairBatch]) -> tuple[list[int], eap.BatchScores]:
        indices, batch = numbered
        outputs = kernel(model.transformer, batch, metric=pairs.metric, level=level, summed=summed)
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
        warnings.warn(message, InputWarning, stacklevel=6)
    mean = (total / count).astype(np.float32)
    return columns | {"mean": mean, "metric": pairs.metric.name, "method": method.name}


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
