"""Attribution patching with integrated gradients (Hanna, Pezzelle and Belinkov, 2024)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware.sharding import on_each_replica
from circuitjax.methods.gradients.basis import Found
from circuitjax.methods.gradients.batch import BatchScorer, BatchScores, Scoring, changes_at
from circuitjax.methods.gradients.scorer import GradientScorer
from circuitjax.models.transformer import Transformer
from circuitjax.passes.edits import Offset
from circuitjax.passes.pairs import PairBatch
from circuitjax.passes.suffix import SuffixPass
from circuitjax.requests.method import Method


class EapIg(GradientScorer):
    """score = (corrupted - clean) . the mean gradient on runs between the two."""

    shares_runs = False

    @property
    def kernel(self) -> Callable[..., BatchScores]:
        return functools.partial(score_batch, method=self.method)

    @property
    def passes(self) -> int:
        n_layers = self.model.config.n_layers
        paths = (len(self.dictionaries) or 2 * n_layers) + (n_layers if self.parts.places else 0)
        return 2 + 2 * self.method.ig_steps * (1 if self.method.ig_over == "inputs" else paths)

    @property
    def mask_values(self) -> np.ndarray:
        return np.arange(self.method.ig_steps) / self.method.ig_steps


@on_each_replica("batch", static=["scoring", "method"])
def score_batch(
    net: Transformer,
    batch: PairBatch,
    row_maker: Any,
    *,
    scoring: Scoring,
    method: Method,
) -> BatchScores:
    """The runs start at the corrupted one, and stop one step short of the clean one.

    Over inputs, the embedding moves and serves every part. Over activations, each sublayer's
    output moves alone and serves that sublayer's parts, and so does the stream into each layer.
    For features, what moves is a dictionary's site: all its features and its error together.
    """
    run = SuffixPass.after_prefix(net, batch, scoring.trims)
    clean_BTD, n_layers = run.embed(batch.clean), net.config.n_layers
    clean = run(clean_BTD, scoring.basis.compared_sites)
    corrupted = run.run_corrupted(scoring.basis.compared_sites)
    targets = scoring.metric.aimed(batch.targets, functools.partial(net.output, clean.final))
    scorer = BatchScorer(run, scoring, targets)
    changes = changes_at(scoring.basis.changed_sites, clean, corrupted)
    by_sublayer = method.ig_over == "activations"
    # What moves has a number: 0 is the input, and these are each layer's sites.
    movers = {site: 1 + kind * n_layers + np.arange(n_layers) for kind, site in enumerate(changes)}
    served = Found(
        scoring.basis.movers(movers),
        0,
        movers["resid"] if scoring.basis.parts.places else None,
        movers["z"].reshape(-1, 1, 1, 1, 1) if scoring.basis.parts.has_links else None,
    )

    def found_at(point: tuple) -> Found:
        moved, share = point
        offsets = {
            site: Offset(
                jax.vmap(jnp.multiply)(jnp.where(movers_L == moved, share, 0), changes[site])
            )
            for site, movers_L in (movers.items() if by_sublayer else ())
        }
        resid_BTD = clean_BTD + jnp.where(moved == 0, share, 0) * scorer.input_change
        found = scorer.scores(resid_BTD, changes, offsets)[0]
        if not by_sublayer:
            return found
        return jax.tree.map(lambda x, by: jnp.where(by == moved, x, 0), found, served)

    def add(total: Found, point: tuple) -> tuple[Found, None]:
        return jax.tree.map(jnp.add, total, found_at(point)), None

    shares = 1 - np.arange(method.ig_steps, dtype=clean_BTD.dtype) / method.ig_steps
    moving = np.zeros(1, int)
    if by_sublayer:
        moving = np.unique(np.concatenate([np.ravel(each) for each in jax.tree.leaves(served)]))
    points = moving.repeat(len(shares)), np.tile(shares, len(moving))
    zeros = jax.tree.map(
        lambda x: jnp.zeros(x.shape, clean_BTD.dtype), jax.eval_shape(found_at, (0, shares[0]))
    )
    mean = jax.tree.map(lambda x: x / len(shares), jax.lax.scan(add, zeros, points)[0])
    return scorer.results(mean, clean, corrupted, row_maker)
