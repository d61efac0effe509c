"""Attribution patching with integrated gradients (Hanna, Pezzelle and Belinkov, 2024)."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware.sharding import on_each_replica
from circuitjax.method_table import Method
from circuitjax.methods.gradients.batch import BatchScorer, BatchScores, Found, Scoring, changes_at
from circuitjax.methods.gradients.edge_rows import EdgeRows
from circuitjax.methods.gradients.scorer import GradientScorer
from circuitjax.models.transformer import Transformer
from circuitjax.parts.features import Features
from circuitjax.parts.kinds import Edges, Parts
from circuitjax.passes.pairs import PairBatch
from circuitjax.passes.suffix import Result, SuffixPass
from circuitjax.passes.taps import Offset


class EapIg(GradientScorer):
    """score = (corrupted - clean) . the mean gradient on runs between the two."""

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
    edge_rows: EdgeRows | None,
    *,
    scoring: Scoring,
    method: Method,
) -> BatchScores:
    """The runs start at the corrupted one, and stop one step short of the clean one.

    Over inputs, the embedding moves and serves every part. Over activations, each sublayer's
    output moves alone and serves that sublayer's parts, and so does the stream into each layer.
    For features, what moves is a dictionary's site: all its features and its error together.
    """
    run = SuffixPass.after_prefix(net, batch)
    clean_BTD, n_layers = run.embed(batch.clean), net.config.n_layers
    clean = run(clean_BTD, scoring.compared_sites)
    corrupted = Result(*run.run_corrupted(scoring.compared_sites)[1:])
    targets = scoring.metric.aimed(batch.targets, functools.partial(net.logits, clean.final))
    scorer = BatchScorer(run, scoring, targets)
    changes = changes_at(scoring.changed_sites, clean, corrupted)
    by_sublayer = method.ig_over == "activations"
    # What moves has a number: 0 is the input, and these are each layer's sites.
    movers = {site: 1 + kind * n_layers + np.arange(n_layers) for kind, site in enumerate(changes)}
    served = Found(
        _movers_of_parts(scoring.parts, movers),
        0,
        movers["resid"] if scoring.parts.places else None,
        movers["z"].reshape(-1, 1, 1, 1, 1) if scoring.parts.has_links else None,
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
    return scorer.results(mean, clean, corrupted, edge_rows)


def _movers_of_parts(parts: Parts, movers: Mapping[str, np.ndarray]) -> Any:
    """The number of the sublayer that each part, each edge's source or each dictionary is in."""
    if isinstance(parts, Features):
        return [movers[site][layer] for layer, site in parts.locations]
    by_site = [movers[site][:, None].repeat(size, axis=1) for site, size in parts.sites.items()]
    movers_E = np.hstack(by_site).ravel()
    return np.append(0, movers_E)[:, None] if isinstance(parts, Edges) else movers_E
