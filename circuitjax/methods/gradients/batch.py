"""Inside a kernel: the scores of one batch, as each part's change times its gradient."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.methods.gradients import edge_ends, edges_by_layer, edges_by_tile, links
from circuitjax.methods.gradients.edge_rows import EdgeRows
from circuitjax.methods.gradients.feature_rows import AtSites
from circuitjax.models import layers
from circuitjax.models.block import Sites
from circuitjax.models.rules import GRADIENT, Rule, Steps, recorder
from circuitjax.parts.features import Features
from circuitjax.parts.kinds import Edges, Parts
from circuitjax.passes.suffix import Result, SuffixPass
from circuitjax.passes.taps import Gate, Gradient, Offset, Tap
from circuitjax.tasks.metrics import Metric, Targets
from circuitjax.tasks.tokens import Array


@dataclasses.dataclass(frozen=True)
class Scoring:
    """What a kernel is compiled to score.

    Attributes:
      summed: Whether it gives only the sum of the examples' scores.
      tile_tokens: For edges, the most tokens in a tile. With None, they are scored by layer.
      rule: What the backward pass follows.
    """

    metric: Metric
    parts: Parts
    summed: bool = False
    tile_tokens: int | None = None
    rule: Rule = GRADIENT

    @property
    def changed_sites(self) -> tuple[str, ...]:
        """The sites whose change is scored."""
        return (*dict.fromkeys([*self.parts.sites, *(["resid"] if self.parts.places else [])]),)

    @property
    def compared_sites(self) -> tuple[str, ...]:
        """The sites that may be needed of both runs. The compiler drops those that are not."""
        context = edge_ends.CONTEXT if isinstance(self.parts, Edges) else ()
        return (*dict.fromkeys([*self.changed_sites, *context]),)


class BatchScores(NamedTuple):
    """A padding example's scores and metrics are zero."""

    scores: Any  # [B, E], or their sum [1, E]. For features, a kernel gives `AtSites`.
    clean: Array  # [B]
    corrupted: Array  # [B]
    final: Array  # [B, D]: the clean run's last stream, where the metric is first read.
    input: Array  # [B]: the score of the embedding, which is the sum of its edges' scores.


class Found(NamedTuple):
    """What one backward pass finds. It is linear in the gradient, so passes can be averaged."""

    # [B or 1, E], or by place [B, T, E]. For edges, E is a dense [S, R]. For features, it is a list
    # of the gradient at each dictionary's site.
    parts: Any
    input: Array  # [B]
    stream: Array = None  # By place, [B, T, L].
    z_grad: Array = None  # For edges between spans, [L, B, T, H, K].


def changes_at(sites: Collection[str], clean: Result, corrupted: Result) -> Sites:
    """Corrupted less clean."""
    return {site: layers.widen(corrupted.sites[site]) - clean.sites[site] for site in sites}


@dataclasses.dataclass(frozen=True)
class BatchScorer:
    """change . gradient on one run of a batch, summed over all positions or over each place."""

    run: SuffixPass
    scoring: Scoring
    targets: Targets

    @property
    def input_change(self) -> jax.Array:
        """The embedding's change [B, T, D]."""
        run = self.run
        return run.at_partners(run.embed(run.batch.corrupted)) - run.embed(run.batch.clean)

    def scores(
        self,
        resid_BTD: jax.Array,
        changes: Sites | None = None,
        offsets: Mapping[str, Offset] | None = None,
    ) -> tuple[Found, Result, Result]:
        """The scores on the run from this stream, that run, and the corrupted run beside it.

        Given the sites' `changes`, it needs no corrupted run, and gives its own run twice.
        """
        parts, sites = self.scoring.parts, self.scoring.compared_sites

        def tap(site: str, zeros: jax.Array) -> Tap:
            if isinstance(parts, Features) or (isinstance(parts, Edges) and site != "resid"):
                return Gradient(zeros)
            return Gate(zeros, None if changes is None else changes[site])

        def tapped(resid_BTD: jax.Array, zeros: Sites) -> tuple[jax.Array, tuple[Result, Result]]:
            taps = offsets or {}, {site: tap(site, each) for site, each in zeros.items()}
            if changes is None:
                own, other = self.run.beside_corrupted(resid_BTD, self.scoring.rule, sites, taps)
            else:
                own = other = self.run(resid_BTD, sites, taps)
            return own.final, (own, other)

        # Examples are independent, so the gradient of the summed metric holds each one's own.
        _, run_back, runs = jax.vjp(tapped, resid_BTD, self._zeros(resid_BTD), has_aux=True)
        final_grad_BAD = self._metric_gradient(*runs)
        input_grad_BTD, grads = run_back(final_grad_BAD)
        found = self._found(
            grads, self.run.spread(final_grad_BAD), changes or changes_at(sites, *runs), runs
        )
        return found._replace(input=(input_grad_BTD * self.input_change).sum((1, 2))), *runs

    def results(
        self, found: Found, clean: Result, corrupted: Result, edge_rows: EdgeRows | None
    ) -> BatchScores:
        """What a kernel returns."""
        rows = self._rows(found, edge_rows, clean.sites, corrupted.sites)
        clean_B, corrupted_B = (self._measure(each.final, clean) for each in (clean, corrupted))
        return BatchScores(rows, clean_B, corrupted_B, clean.final[:, 0], found.input)

    def _measure(self, final_BAD: jax.Array, clean: Result, steps: Steps = GRADIENT) -> jax.Array:
        """The metric [B]."""
        metric, net = self.scoring.metric, self.run.net
        targets = metric.aimed(self.targets, functools.partial(net.logits, clean.final))
        logits = functools.partial(layers.with_steps(net, steps).logits, final_BAD)
        return metric(logits, targets, steps)

    def _metric_gradient(self, own: Result, other: Result) -> jax.Array:
        """The gradient at the final stream [B, A, D], signed so that more is better."""
        seen: dict[str, tuple[jax.Array, ...]] = {}
        self._measure(other.final, own, recorder(seen))
        steps = self.scoring.rule.against(seen)
        gradient = jax.grad(lambda final_BAD: self._measure(final_BAD, own, steps).sum())
        return self.scoring.metric.sign * gradient(own.final)

    def _found(
        self, grads: Sites, final_grad_BTD: jax.Array, changes: Sites, runs: tuple[Result, Result]
    ) -> Found:
        """The scores, from what the taps read."""
        parts = self.scoring.parts
        if isinstance(parts, Features):  # The gradient passes each site as if it had no dictionary.
            stream_BTL = None
            if parts.places:
                stream_BTL = jnp.moveaxis((changes["resid"] * grads["resid"]).sum(-1), 0, -1)
            return Found([grads[site][layer] for layer, site in parts.locations], None, stream_BTL)
        stream_BTL = jnp.moveaxis(grads["resid"][..., 0], 0, -1) if parts.places else None
        if not isinstance(parts, Edges):
            scores_LBQ = jnp.concatenate([grads[site] for site in parts.sites], axis=-1)
            scores_BE = jax.lax.collapse(jnp.moveaxis(scores_LBQ, 0, -2), -2)
            is_summed = self.scoring.summed and not parts.places
            scores_BE = scores_BE.sum(0, keepdims=True) if is_summed else scores_BE
            return Found(scores_BE, None, stream_BTL)
        context = tuple({site: run.sites[site] for site in edge_ends.CONTEXT} for run in runs)
        written = {site: changes[site] for site in parts.sites}
        readers = {site: grads[site] for site in (*edge_ends.HEAD_INPUTS, "mlp_in")}
        scores = self._edges((context, written, readers), (self.input_change, final_grad_BTD))
        return Found(scores, None, stream_BTL, grads.get("z"))

    def _rows(
        self, found: Found, edge_rows: EdgeRows | None, clean: Sites, corrupted: Sites
    ) -> jax.Array | AtSites:
        """Each example's row of scores, or their sum. See `gradients.rows`."""
        places, scores, batch = self.scoring.parts.places, found.parts, self.run.batch
        if isinstance(self.scoring.parts, Features):
            return self._at_sites(self.scoring.parts, found, clean, corrupted)
        if not places:
            return scores if edge_rows is None else edge_rows(scores)
        places_BTP = jax.nn.one_hot(batch.in_suffix(batch.places), len(places))

        def by_place(x_BTE: jax.Array) -> jax.Array:
            if self.scoring.summed:
                return jnp.einsum("btp,bt...->p...", places_BTP, x_BTE, precision="highest")[None]
            return jnp.einsum("btp,bt...->bp...", places_BTP, x_BTE, precision="highest")

        scores = scores if edge_rows is None else jax.vmap(edge_rows)(scores)
        pieces = [by_place(x_BTE) for x_BTE in (scores, found.stream) if x_BTE is not None]
        if found.z_grad is not None:
            between = links.link_scores(
                self.run, self.scoring.rule, clean, corrupted, found.z_grad, len(places)
            )
            pieces.append(between.sum(0, keepdims=True) if self.scoring.summed else between)
        return jnp.concatenate([x.reshape(len(x), -1) for x in pieces], axis=1)

    def _at_sites(self, parts: Features, found: Found, clean: Sites, corrupted: Sites) -> AtSites:
        batch = self.run.batch
        sites = [
            tuple(
                layers.widen(jax.lax.collapse(x_BT, 2))
                for x_BT in (clean[site][layer], corrupted[site][layer], grad_BT)
            )
            for (layer, site), grad_BT in zip(parts.locations, found.parts, strict=True)
        ]
        if not parts.places:
            return AtSites(sites, jnp.ones((*batch.clean.shape, 1)), None)
        places_BTP = jax.nn.one_hot(batch.in_suffix(batch.places), len(parts.places))
        stream_BPL = jnp.einsum("btp,btl->bpl", places_BTP, found.stream, precision="highest")
        return AtSites(sites, places_BTP, stream_BPL)

    def _zeros(self, resid_BTD: jax.Array) -> Sites:
        """The zeros of each site's tap."""
        net, parts = self.run.net, self.scoring.parts
        config, (count, length, _) = net.config, resid_BTD.shape
        by_token = (config.n_layers, count, length)
        if isinstance(parts, Features):
            widths = {"z": (config.n_heads, config.d_head)}
            return {
                site: jnp.zeros((*by_token, *widths.get(site, [config.d_model])), resid_BTD.dtype)
                for site in self.scoring.changed_sites
            }
        zeros = {"resid": jnp.zeros((*by_token, 1), resid_BTD.dtype)} if parts.places else {}
        if not isinstance(parts, Edges):
            leading = by_token if parts.places else by_token[:2]
            return zeros | {
                s: jnp.zeros((*leading, n), resid_BTD.dtype) for s, n in parts.sites.items()
            }
        dtype = net.blocks.activation_dtype
        at_head_width = (*edge_ends.HEAD_INPUTS, *(["z"] if parts.has_links else []))
        zeros_LBTHK = jnp.zeros((*by_token, config.n_heads, config.d_head), dtype)
        zeros["mlp_in"] = jnp.zeros((*by_token, config.d_model), dtype)
        return zeros | dict.fromkeys(at_head_width, zeros_LBTHK)

    def _edges(self, sites: tuple[Any, ...], ends: tuple[jax.Array, ...]) -> jax.Array:
        """Dense edge scores. By place, each token is scored as if it were an example."""
        edge_scores: Callable[..., jax.Array] = edges_by_layer.edge_scores
        if tile_tokens := self.scoring.tile_tokens:
            edge_scores = functools.partial(edges_by_tile.edge_scores, tile_tokens=tile_tokens)
        if not self.scoring.parts.places:
            return edge_scores(
                self.run.net, self.scoring.rule, *sites, *ends, summed=self.scoring.summed
            )
        count, length, _ = ends[0].shape

        def apart(x_BT: jax.Array) -> jax.Array:
            return jax.lax.collapse(x_BT, 0, 2)[:, None]

        sites, ends = jax.tree.map(jax.vmap(apart), sites), jax.tree.map(apart, ends)
        scores_NSR = edge_scores(self.run.net, self.scoring.rule, *sites, *ends, summed=False)
        return scores_NSR.reshape(count, length, *scores_NSR.shape[1:])
