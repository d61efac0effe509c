"""Attribution patching (Syed, Rager and Conmy, 2023)."""

from collections.abc import Callable
from typing import Any

from circuitjax.hardware.sharding import on_each_replica
from circuitjax.methods.gradients.batch import BatchScorer, BatchScores, Scoring
from circuitjax.methods.gradients.scorer import GradientScorer
from circuitjax.models.transformer import Transformer
from circuitjax.passes.pairs import PairBatch
from circuitjax.passes.suffix import SuffixPass


class Eap(GradientScorer):
    """score = (corrupted - clean) . gradient on the clean run."""

    @property
    def kernel(self) -> Callable[..., BatchScores]:
        return score_batch


@on_each_replica("batch", static=["scoring"])
def score_batch(
    net: Transformer, batch: PairBatch, row_maker: Any, *, scoring: Scoring
) -> BatchScores:
    """One corrupted pass, one clean pass and one backward pass."""
    run = SuffixPass.after_prefix(net, batch, scoring.trims)
    scorer = BatchScorer(run, scoring, batch.targets)
    return scorer.results(*scorer.scores(run.embed(batch.clean)), row_maker)
