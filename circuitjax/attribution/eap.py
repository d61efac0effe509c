"""Attribution patching of one batch, as one compiled function."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.attribution import edges
from circuitjax.models.transformer import Transformer
from circuitjax.patching.pairs import PairBatch
from circuitjax.patching.suffix import Sites, SuffixPass
from circuitjax.sharding import on_each_replica
from circuitjax.tasks.metrics import Metric, Targets
from circuitjax.tasks.packing import Array


class BatchScores(NamedTuple):
    """Padding examples have zeros throughout."""

    scores: Array  # [B, components]; for edges [B, S, R], or their sum [1, S, R].
    clean: Array  # [B]
    corrupted: Array  # [B]


class Slope(NamedTuple):
    """One run, and the metric's gradient on it."""

    metric: jax.Array  # [B]
    sites: Sites
    grads: Sites
    final_grad: jax.Array  # [B, T, D]


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The two halves of a score: a gradient, and its product with the activations' changes."""

    run: SuffixPass
    metric: Metric
    targets: Targets
    level: str
    summed: bool

    def measure(self, final_BAD: jax.Array) -> jax.Array:
        """The metric [B]."""
        return self.metric(functools.partial(self.run.net.logits, final_BAD), self.targets)

    def slope(self, resid_BTD: jax.Array, offsets: Sites) -> Slope:
        """The gradient on the run from this stream, with `offsets` added at their sites.

        Examples are independent, so the gradient of the summed metric holds each one's own.
        """
        written = writers(self.level)
        recorded = (*written, *edges.CONTEXT) if self.level == "edge" else written
        nudges = {**self.run.zero_nudges(edges.READERS if self.level == "edge" else written)}
        final_BAD, run_back, sites = jax.vjp(
            functools.partial(self.run, resid_BTD, recorded), nudges | {**offsets}, has_aux=True
        )
        metric_B, measure_back = jax.vjp(self.measure, final_BAD)
        (final_grad_BAD,) = measure_back(jnp.full_like(metric_B, self.metric.sign))
        (grads,) = run_back(final_grad_BAD)
        return Slope(metric_B, sites, grads, self.run.spread(final_grad_BAD))

    def scores(self, slope: Slope, changes: Sites, input_change_BTD: jax.Array) -> jax.Array:
        """change . gradient, summed over positions."""
        if self.level == "edge":
            ends = input_change_BTD, slope.final_grad
            return edges.edge_scores(
                self.run.net, slope.sites, changes, slope.grads, *ends, summed=self.summed
            )
        heads_LBTHK, mlp_LBTF = (changes[site] * slope.grads[site] for site in writers(self.level))
        mlp_LBF = mlp_LBTF.sum(2)
        if self.level == "node":
            mlp_LBF = mlp_LBF.sum(-1, keepdims=True)
        scores_LBC = jnp.concatenate([heads_LBTHK.sum((2, 4)), mlp_LBF], -1)
        return scores_LBC.swapaxes(0, 1).reshape(len(slope.metric), -1)


def writers(level: str) -> tuple[str, str]:
    """The sites at which heads and MLPs are patched."""
    return "z", "neurons" if level == "neuron" else "mlp"


@on_each_replica("batch", static=["metric", "level", "summed"])
def score_batch(
    net: Transformer, batch: PairBatch, *, metric: Metric, level: str, summed: bool = False
) -> BatchScores:
    """(corrupted - clean) . gradient on the clean run."""
    run = SuffixPass.after_prefix(net, batch)
    scorer = Scorer(run, metric, batch.targets, level, summed)
    clean_BTD, corrupted_BTD = run.embed(batch.clean), run.embed(batch.corrupted)
    corrupted_BAD, corrupted = run(corrupted_BTD, writers(level), {})
    slope = scorer.slope(clean_BTD, {})
    changes = {site: corrupted[site] - slope.sites[site] for site in corrupted}
    scores = scorer.scores(slope, changes, corrupted_BTD - clean_BTD)
    return BatchScores(scores, slope.metric, scorer.measure(corrupted_BAD))
