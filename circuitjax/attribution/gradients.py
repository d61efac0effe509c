"""EAP and EAP-IG of a whole task."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from circuitjax import sharding, threads
from circuitjax.attribution import eap, integrated, planning
from circuitjax.errors import InputError, warn
from circuitjax.graph import Graph
from circuitjax.method import Method
from circuitjax.models.graphs import graph_of, shape_of
from circuitjax.models.model import Model, hardware_of
from circuitjax.patching.pairs import Bucket, Pairs
from circuitjax.runs.checkpoints import Checkpoints
from circuitjax.runs.progress import progress_bar
from circuitjax.runs.rows import Rows
from circuitjax.scores import Scores
from circuitjax.tasks import batching, metrics
from circuitjax.tasks.task import check_finite

# The batches that run at once, one on each replica.
Round = tuple[Bucket, Sequence[list[int]]]


@dataclasses.dataclass(frozen=True)
class Gradients:
    """Scores from gradients. With a folder as `state`, the same call carries on from it."""

    model: Model
    pairs: Pairs
    method: Method
    batch_size: int | None
    state: Path | None
    progress: bool

    def scores(self, level: str, *, per_example: bool, shared_kv: bool) -> Scores:
        """The scores that `attribute` describes."""
        graph = graph_of(self.model.config, shared_kv=shared_kv)

        def select(raw: np.ndarray) -> np.ndarray:
            return _share_kv(graph, raw)[:, *graph.edges] if level == "edge" else raw

        fields = self._score(level, select, graph.size(level), per_example)
        shape = shape_of(self.model.config, shared_kv=shared_kv)
        return Scores(level, graph.names(level), shape=shape, **fields)

    def outgoing_magnitudes(self) -> Scores:
        """For each example and node, the sum of |score| over its edges, k and v by kv head."""
        graph = graph_of(self.model.config, shared_kv=True)
        exists_SR = np.zeros((graph.n_sources, graph.n_readers), bool)
        exists_SR[graph.edges] = True

        def select(dense_BSR: np.ndarray) -> np.ndarray:
            return np.abs(_share_kv(graph, dense_BSR)).sum(-1, where=exists_SR)[:, 1:]

        fields = self._score("edge", select, graph.size("node"), True)
        return Scores("node", graph.names("node"), shape=shape_of(self.model.config), **fields)

    def _score(
        self, level: str, select: Callable[[np.ndarray], np.ndarray], size: int, keep: bool
    ) -> dict[str, Any]:
        """Runs every batch. `select` takes raw scores to a row of `size` for each example."""
        count, checkpoints = (
            len(self.pairs.examples),
            Checkpoints(self.state and self.state / "sums"),
        )
        rows = Rows(self.state and self.state / "rows", (count, size)) if keep else None
        if rows and not rows.is_resumed:
            checkpoints.clear()
            rows.reset()
        sums = checkpoints.load() or {
            "total": np.zeros(size),
            "metric": np.zeros((2, count), np.float32),
            "done": np.zeros(count, bool),
        }
        run = functools.partial(self._run, level, select, level == "edge" and not keep)
        width, done = hardware_of(self.model).in_progress, int(sums["done"].sum())
        with progress_bar(
            count, f"{level} scores", " examples", show=self.progress, done=done
        ) as bar:
            for batches in threads.overlapped(run, self._rounds(level, sums["done"]), width):
                for indices, (scores, *both) in batches:
                    if rows:
                        rows.write(indices, scores)
                    sums["total"] += scores.sum(0, dtype=np.float64)
                    sums["metric"][:, indices], sums["done"][indices] = both, True
                    bar.update(len(indices))
                checkpoints.offer(sums)
        name = self.pairs.metric.name
        if not sums["total"].any():
            message = f"Every score is 0: the metric {name} has no gradient on these pairs."
            warn(message)
        return {
            "mean": (sums["total"] / count).astype(np.float32),
            "per_example": rows and rows.whole(),
            "clean": sums["metric"][0],
            "corrupted": sums["metric"][1],
            "metric": name,
            "method": self.method.name,
        }

    def _rounds(self, level: str, done_B: np.ndarray) -> list[Round]:
        """What is left of the plan. Work saved under another one leaves a plan to be made anew."""
        buckets = planning.plan(self.model, self.pairs, level, self.batch_size).buckets
        if any(done_B[b].any() != done_B[b].all() for each in buckets for b in each.batches):
            left = np.flatnonzero(~done_B).tolist()
            buckets = planning.plan(self.model, self.pairs, level, self.batch_size, left).buckets
        replicas = hardware_of(self.model).replicas
        return [
            (bucket, batches)
            for bucket in buckets
            for batches in batching.rounds(
                [b for b in bucket.batches if not done_B[b[0]]], replicas
            )
        ]

    def _run(
        self, level: str, select: Callable[[np.ndarray], np.ndarray], summed: bool, work: Round
    ) -> list[tuple[list[int], eap.BatchScores]]:
        (bucket, batches), net = work, self.model.transformer
        mesh, kernel = sharding.mesh_of(net), eap.score_batch
        if self.method.name == "eap_ig":
            kernel = functools.partial(integrated.score_batch, method=self.method)
        dealt = sharding.deal(mesh, [self.pairs.batch(bucket, indices) for indices in batches])
        outputs = kernel(net, dealt, metric=self.pairs.metric, level=level, summed=summed)
        results = []
        for indices, padded in zip(batches, sharding.collect(mesh, outputs), strict=False):
            raw, clean_B, corrupted_B = (x[: len(indices)] for x in padded)
            scores = select(raw)
            finite_B = np.isfinite(clean_B + corrupted_B) & np.isfinite(scores).all(-1)
            if summed and not finite_B.all():
                self._run(level, select, False, work)  # Finds the examples that spoil the sum.
            examples = [self.pairs.examples[index] for index in indices]
            check_finite(examples, finite_B, "The metric or the scores are")
            results.append((indices, eap.BatchScores(scores, clean_B, corrupted_B)))
        return results


def refuse_kl(metric: metrics.Metric) -> None:
    """Plain EAP has nothing to say of KL."""
    if metric.name == "kl":
        raise InputError(
            "EAP cannot use the metric kl: it takes the gradient on the clean run, where KL from "
            "the clean run is at its minimum, so every score would be 0. Use the method eap_ig, "
            "or another metric."
        )


def _share_kv(graph: Graph, dense_BSR: np.ndarray) -> np.ndarray:
    """Sums the k and v readers of the query heads that share a reader in `graph`."""
    heads, group = graph.n_heads, graph.n_heads // graph.n_kv_readers
    if group == 1:
        return dense_BSR
    layer = np.r_[0:heads, heads : 3 * heads : group, 3 * heads]
    starts = (np.arange(graph.n_layers)[:, None] * (3 * heads + 1) + layer).ravel()
    return np.add.reduceat(dense_BSR, np.append(starts, dense_BSR.shape[-1] - 1), axis=-1)
