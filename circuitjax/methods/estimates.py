"""A gradient method's scores, as the starting point of a method that runs masks."""

import functools
from collections.abc import Collection
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware import sharding, tuning
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods.gradients.scorer import GradientScorer
from circuitjax.methods.scorer import MaskScorer, scorer_for
from circuitjax.models import layers
from circuitjax.passes.loop import Driver
from circuitjax.passes.masked import BatchMetric, Masked
from circuitjax.requests.method import METHODS, Method


class EstimatingScorer(MaskScorer):
    """A method on masks that first ranks the parts by a gradient method."""

    trains: ClassVar = False  # If it trains masks, `batch_size` is the training's alone.

    @functools.cached_property
    def estimator(self) -> GradientScorer:
        name, batch_size = self.method.estimated_by, None if self.trains else self.batch_size
        if self.pairs.metric.is_distance and METHODS[name].is_local:
            name = "eap_ig"
        problem = self.model, self.pairs, self.parts, Method(name)
        return scorer_for(
            *problem, per_example=False, batch_size=batch_size, dictionaries=self.dictionaries
        )

    @property
    def differentiates_masks(self) -> bool:
        """With no corrupted run, the estimate is a gradient in the mask."""
        return self.trains or self.method.ablation != "counterfactual"

    def memory(self) -> list[MemoryEstimate]:
        has_own_plan = self.method.ablation == "counterfactual"
        return [*(self.estimator.memory() if has_own_plan else ()), *super().memory()]

    def estimate(self, driver: Driver) -> np.ndarray:
        """The mean score of each entry of a mask [E]."""
        return driver.once("estimate", lambda: {"mean": self._estimate(driver)})["mean"]

    def _estimate(self, driver: Driver) -> np.ndarray:
        if self.method.ablation == "counterfactual":
            scores = self.estimator.score(driver)
            return scores.mean if scores.by_span is None else scores.by_span.ravel()
        net = layers.with_steps(self.pairs.net(self.model), self.estimator.rule)
        mean_E = np.zeros(self.parts.size)
        for indices, batch in self.patcher.batches():
            masked, metric = self.patcher.prepare(batch)
            (scores_E,) = mask_scores(
                masked.replace(net=net), metric, len(mean_E), self.estimator.mask_values
            )
            mean_E += len(indices) / len(self.pairs.examples) * scores_E
        return mean_E


def mask_scores(
    masked: Masked, metric: BatchMetric, size: int, values: Collection[float]
) -> np.ndarray:
    """Minus the mean gradient [M, E] in uniform masks of these values. At 1 alone, it is EAP."""
    full_ME = jnp.ones((len(metric.weights), size))
    total_ME = sum(_gradient(masked, metric, float(value) * full_ME) for value in values)
    return -sharding.fetch(total_ME) / len(values)


@tuning.jit
def _gradient(masked: Masked, metric: BatchMetric, keep_ME: jax.Array) -> jax.Array:
    return jax.grad(lambda keep: metric.signed_mean(masked(keep)).sum())(keep_ME)
