"""Algorithm 1 of Chen et al., on heads and MLPs: pruning that keeps every top token."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from circuitjax.memory.search.search import SAFE_SHARE, SAFE_SLACK
from circuitjax.methods.removal import removal_loop, top_tokens
from circuitjax.methods.scorer import MaskScorer
from circuitjax.passes.loop import Driver
from circuitjax.passes.masked import BatchMetric
from circuitjax.results.scores import Scores
from circuitjax.tasks.metrics import Logits


class Greedy(MaskScorer):
    """From the first layer up, removes each part that no example's top token needs."""

    def score(self, driver: Driver) -> Scores:
        ((_, batch),) = self.patcher.batches()
        masked, metric = self.patcher.prepare(batch)
        rule = _KeepsTopTokens(metric, top_tokens(masked, np.ones((1, self.parts.size), bool)))
        found = driver.run(removal_loop(masked, rule, self.patcher.receivers))
        (kept_E,), (margin_lost_E,) = found["keep"], np.maximum(found["rise"], 0)
        return self.scores(-(margin_lost_E * kept_E), kept=kept_E, metric="top_token_lead")


class _KeepsTopTokens(struct.PyTreeNode):
    """Every example's top token must stay on top, by more than rounding could explain."""

    metric: BatchMetric
    tokens: jax.Array  # [B]

    def cost(self, logits: Logits) -> jax.Array:
        logits_BV = logits(None)[:, 0]
        is_own_BV = self.tokens[:, None] == jnp.arange(logits_BV.shape[1])
        own_B = jnp.where(is_own_BV, logits_BV, 0).sum(1)
        rival_B = jnp.where(is_own_BV, -jnp.inf, logits_BV).max(1)
        shortfall_B = rival_B - own_B + jnp.maximum(SAFE_SLACK, SAFE_SHARE * jnp.abs(own_B))
        return jnp.where(self.metric.weights > 0, shortfall_B, -jnp.inf).max(1)

    def allows(self, new_M: jax.Array, old_M: jax.Array) -> jax.Array:
        return new_M < 0
