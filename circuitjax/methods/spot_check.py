"""A gradient method's top parts and some random ones, patched exactly to test its estimates."""

import dataclasses
import functools
import hashlib

import numpy as np

from circuitjax.methods.scorer import Scorer
from circuitjax.parts.ranking import largest
from circuitjax.passes.loop import Driver
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.sweep import effects
from circuitjax.results.scores import Scores


@dataclasses.dataclass(frozen=True)
class SpotCheck:
    """Patches the `count` largest scores' parts, and as many others whose scores are not 0."""

    scorer: Scorer
    count: int

    @functools.cached_property
    def patcher(self) -> Patcher:
        scorer, parts = self.scorer, dataclasses.replace(self.scorer.parts, has_links=False)
        problem = scorer.model, scorer.pairs, parts, "counterfactual", scorer.batch_size
        return Patcher(*problem, dictionaries=scorer.dictionaries)

    def checked(self, scores: Scores, driver: Driver) -> Scores:
        """The scores, with the check's fields."""
        parts = self.patcher.parts
        estimate_E = scores.mean if scores.by_span is None else scores.by_span.ravel()
        order = largest(estimate_E, int(np.count_nonzero(estimate_E)))
        if not len(order):
            return scores
        top, others = order[: self.count], order[self.count :]
        drawn = np.random.default_rng(0).permutation(np.sort(others))[: self.count]
        chosen = np.append(top, drawn)
        by_layer = np.argsort(parts.first_layers[chosen], kind="stable")
        # A resumed run has the same scores up to rounding, which may choose other parts.
        name = f"spot-check-{hashlib.sha256(chosen.tobytes()).hexdigest()[:16]}"
        effects_BE = effects(name, self.patcher, list(chosen[by_layer, None]), driver)
        return scores.with_details(
            checked=parts.names_at(chosen),
            checked_exact=effects_BE.mean(0)[np.argsort(by_layer)],
            checked_is_top=np.arange(len(chosen)) < len(top),
        )
