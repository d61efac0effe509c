"""Inside a kernel: the scores of one batch, as each part's change times its gradient."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax

from circuitjax.methods.gradients.basis import Backward, Basis, Found
from circuitjax.methods.gradients.edge_basis import EdgeBasis
from circuitjax.methods.gradients.feature_basis import FeatureBasis
from circuitjax.methods.gradients.transcoder_basis import TranscoderBasis
from circuitjax.models import layers
from circuitjax.models.block import Sites
from circuitjax.models.rules import GRADIENT, Rule, Steps, recorder
from circuitjax.parts.kinds import Parts
from circuitjax.passes.edits import Edit, Offset
from circuitjax.passes.suffix import Result, SuffixPass
from circuitjax.tasks.metrics import Metric, Targets
from circuitjax.tasks.tokens import Array

_BASES = {"edge": EdgeBasis, "feature": FeatureBasis}


def basis_of(parts: Parts, rule: Rule, tile_tokens: int | None, summed: bool = False) -> Basis:
    """How these parts are scored."""
    kind = TranscoderBasis if parts.are_transcoders else _BASES.get(parts.level, Basis)
    return kind(parts, rule, summed and not kind.is_sparse, tile_tokens if kind.has_tiles else None)


class Scoring(NamedTuple):
    """What a kernel is compiled for. `trims` is as in `SuffixPass`."""

    metric: Metric
    basis: Basis
    trims: bool = False


class BatchScores(NamedTuple):
    """A padding example's scores and metrics are zero."""

    scores: Any  # [B, E], or their sum [1, E]. For features, a kernel gives `AtSites`.
    clean: Array  # [B]
    corrupted: Array  # [B]
    final: Array  # [B, D]: the clean run's last stream, where the metric is first read.
    input: Array  # [B]: the score of the embedding, which is the sum of its edges' scores.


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
        basis = self.scoring.basis
        sites = basis.compared_sites

        def edit(site: str, zeros: jax.Array) -> Edit:
            return basis.edit(site, zeros, changes.get(site) if changes else None)

        def edited(resid_BTD: jax.Array, zeros: Sites) -> tuple[jax.Array, tuple[Result, Result]]:
            edits = offsets or {}, {site: edit(site, each) for site, each in zeros.items()}
            if changes is None:
                own, other = self.run.beside_corrupted(resid_BTD, basis.rule, sites, edits)
            else:
                own = other = self.run(resid_BTD, sites, edits)
            return own.final, (own, other)

        # Examples are independent, so the gradient of the summed metric holds each one's own.
        _, run_back, runs = jax.vjp(
            edited, resid_BTD, basis.zeros(self.run, resid_BTD), has_aux=True
        )
        final_grad_BAD = self._metric_gradient(*runs)
        input_grad_BTD, grads = run_back(final_grad_BAD)
        changes = changes or changes_at(sites, *runs)
        top = self.run.net.top
        is_of_stream = not top or top.site in ("resid", "mid", "out")
        final_grad_BTD = self.run.spread(final_grad_BAD) if is_of_stream else 0 * resid_BTD
        ends = self.input_change, final_grad_BTD
        found = basis.found(Backward(self.run, *runs, changes, grads, *ends))
        return found._replace(input=(input_grad_BTD * ends[0]).sum((1, 2))), *runs

    def results(
        self, found: Found, clean: Result, corrupted: Result, row_maker: Any
    ) -> BatchScores:
        """What a kernel returns."""
        rows = self.scoring.basis.rows(self.run, found, (clean.sites, corrupted.sites), row_maker)
        clean_B, corrupted_B = (self._measure(each.final, clean) for each in (clean, corrupted))
        return BatchScores(rows, clean_B, corrupted_B, clean.final[:, 0], found.input)

    def _measure(self, final_BAD: jax.Array, clean: Result, steps: Steps = GRADIENT) -> jax.Array:
        """The metric [B]."""
        metric, net = self.scoring.metric, self.run.net
        targets = metric.aimed(self.targets, functools.partial(net.output, clean.final))
        logits = functools.partial(layers.with_steps(net, steps).output, final_BAD)
        return metric(logits, targets, steps)

    def _metric_gradient(self, own: Result, other: Result) -> jax.Array:
        """The gradient at the final stream [B, A, D], signed so that more is better."""
        seen: dict[str, tuple[jax.Array, ...]] = {}
        self._measure(other.final, own, recorder(seen))
        steps = self.scoring.basis.rule.against(seen)
        gradient = jax.grad(lambda final_BAD: self._measure(final_BAD, own, steps).sum())
        return self.scoring.metric.sign * gradient(own.final)
