"""Automatic circuit discovery (Conmy et al., 2023)."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from flax import struct

from circuitjax.methods.removal import removal_loop
from circuitjax.methods.scorer import MaskScorer
from circuitjax.passes.loop import Driver, Loop
from circuitjax.passes.masked import BatchMetric, Masked, Receiver
from circuitjax.results.scores import Scores
from circuitjax.tasks.metrics import Logits


class Acdc(MaskScorer):
    """Removes each part whose loss moves the circuit less than a threshold from the model."""

    def score(self, driver: Driver) -> Scores:
        ((_, batch),) = self.patcher.batches()
        masked, metric = self.patcher.prepare(batch)
        found = driver.run(acdc_loop(masked, metric, self.patcher.receivers, self.method.threshold))
        return self.scores(-np.maximum(found["rise"][0], 0), kept=found["keep"][0])


class _StaysNear(struct.PyTreeNode):
    metric: BatchMetric
    threshold: float

    def cost(self, logits: Logits) -> jax.Array:
        return self.metric.distance(logits)

    def allows(self, new_M: jax.Array, old_M: jax.Array) -> jax.Array:
        return new_M - old_M < self.threshold


def acdc_loop(
    masked: Masked, metric: BatchMetric, receivers: Sequence[Receiver], threshold: float
) -> Loop:
    """On any graph: from the logits down, and each receiver's latest sender first."""
    downward = [dataclasses.replace(r, entries=r.entries[::-1]) for r in reversed(receivers)]
    return removal_loop(masked, _StaysNear(metric, threshold), downward)
