"""Attribution patching of one batch, as one compiled function."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.attribution import edges
from circuitjax.models.transformer import Transformer
from circuitjax.patching.pairs import PairBatch
from circuitjax.patching.suffix import SuffixPass
from circuitjax.tasks.metrics import Metric


class BatchScores(NamedTuple):
    """Padding examples have zeros throughout."""

    scores: jax.Array  # [B, components]; for edges [B, S, R], or their sum [1, S, R].
    clean: jax.Array  # [B]
    corrupted: jax.Array  # [B]


@functools.partial(jax.jit, static_argnames=("metric", "level", "summed"))
def score_batch(
    net: Transformer, batch: PairBatch, *, metric: Metric, level: str, summed: bool = False
) -> BatchScores:
    """(corrupted - clean) . gradient on the clean run, summed over positions.

    Examples are independent, so the gradient of the batch's summed metric holds each one's own.
    """
    run = SuffixPass.after_prefix(net, batch)
    writers = ("z", "neurons" if level == "neuron" else "mlp")
    recorded = (*writers, *edges.CONTEXT) if level == "edge" else writers
    nudged = edges.READERS if level == "edge" else writers

    def measure(final_BAD: jax.Array) -> jax.Array:
        return metric(functools.partial(net.logits, final_BAD), batch.targets)

    clean_BTD, corrupted_BTD = run.embed(batch.clean), run.embed(batch.corrupted)
    corrupted_BAD, corrupted = run(corrupted_BTD, writers, {})
    final_BAD, run_back, clean = jax.vjp(
        functools.partial(run, clean_BTD, recorded), run.zero_nudges(nudged), has_aux=True
    )
    metric_B, measure_back = jax.vjp(measure, final_BAD)
    (final_grad_BAD,) = measure_back(jnp.ones_like(metric_B))
    (grads,) = run_back(final_grad_BAD)
    changes = {site: corrupted[site] - clean[site] for site in writers}

    if level == "edge":
        ends = corrupted_BTD - clean_BTD, run.spread(final_grad_BAD)
        scores = edges.edge_scores(net, clean, changes, grads, *ends, summed=summed)
    else:
        heads_LBH = (changes["z"] * grads["z"]).sum((2, 4))
        mlp_LBF = (changes[writers[1]] * grads[writers[1]]).sum(2)
        if level == "node":
            mlp_LBF = mlp_LBF.sum(-1, keepdims=True)
        scores = jnp.concatenate([heads_LBH, mlp_LBF], -1).swapaxes(0, 1).reshape(len(metric_B), -1)
    return BatchScores(scores, metric_B, measure(corrupted_BAD))
