"""Mask in, logits out: what both graphs offer, and all that the methods on masks know of them.

A mask is flat, [M, E]: an entry for each edge (or node), and a row for each circuit. The examples
of a batch share one circuit, or have one each.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from circuitjax.models.transformer import Transformer
from circuitjax.tasks.metrics import Logits, Metric, Targets


class Masked(struct.PyTreeNode):
    """A batch of examples, ready to run under any mask. A graph defines the first four methods.

    The state of a pass only grows: a layer reads what those below it wrote, and writes a part of
    its own. So a pass can start again from any layer, and its end holds all that a gradient needs.
    """

    net: Transformer

    def dense(self, keep_ME: jax.Array) -> Any:
        """The mask in the shape that the graph computes with."""
        raise NotImplementedError

    def start(self) -> Any:
        """The state before the first layer."""
        raise NotImplementedError

    def step(self, index: jax.Array, state: Any, dense: Any) -> Any:
        """The state after one more layer."""
        raise NotImplementedError

    def final(self, state: Any, dense: Any) -> jax.Array:
        """What the unembedding reads at the answer positions: [B, A, D]."""
        raise NotImplementedError

    def skip_ahead(
        self, state: Any, keep_ME: jax.Array, first: jax.Array, entry: jax.Array
    ) -> tuple[Any, jax.Array]:
        """A shortcut that a graph may offer: updates the state, and says which layer to rerun from.

        The new mask differs from the state's only at the receiver of `entry`, which is in the layer
        `first`. With an `entry` of -1, it may differ anywhere from that layer up.
        """
        return state, first

    def __call__(self, keep_ME: jax.Array) -> Logits:
        """The logits under a mask, differentiable in it."""
        dense = self.dense(keep_ME)
        return self.logits(self.final(_all_layers(self, dense), dense))

    def rerun(self, state: Any, keep_ME: jax.Array, first: jax.Array) -> tuple[Any, jax.Array]:
        """The state and `final` under a mask that agrees with the state's below layer `first`."""
        dense = self.dense(keep_ME)
        state = _layers_from(self, first, state, dense)
        return state, self.final(state, dense)

    def logits(self, final_BAD: jax.Array) -> Logits:
        return functools.partial(self.net.output, final_BAD)

    @property
    def depth(self) -> int:
        """How many layers are run whole. `final` runs the one whose site a metric reads."""
        return self.net.top.layer if self.net.top else self.net.config.n_layers


class BatchMetric(struct.PyTreeNode):
    """A metric on one batch, and its value on the unmodified model."""

    targets: Targets
    intact: jax.Array  # [B]
    weights: jax.Array  # [M, B]: each example's share in each circuit's mean.
    metric: Metric = struct.field(pytree_node=False)
    final: jax.Array | None = None  # [B, D]: that model's stream where the answer starts.

    @classmethod
    def of(cls, metric: Metric, targets: Targets, intact: Logits, *, shared: bool) -> "BatchMetric":
        """With `shared`, the examples have one circuit between them."""
        targets, real_B = metric.aimed(targets, intact), targets.valid[:, 0]
        weights_MB = (real_B / real_B.sum())[None] if shared else jnp.eye(len(real_B))
        return cls(targets, metric(intact, targets), weights_MB, metric)

    def values(self, logits: Logits) -> jax.Array:
        """The metric [B]."""
        return self.metric(logits, self.targets)

    def signed_mean(self, logits: Logits) -> jax.Array:
        """The mean metric [M], signed so that more is better."""
        return self.metric.sign * (self.weights * self.values(logits)).sum(1)

    def distance(self, logits: Logits) -> jax.Array:
        """How far the metric is from the model's, in the mean over the examples [M]."""
        return (self.weights * jnp.abs(self.values(logits) - self.intact)).sum(1)


@dataclasses.dataclass(frozen=True)
class Receiver:
    """The entries of a mask that lead into one place.

    Attributes:
      layer: The first layer that they change.
      entries: Their indices in the mask, earliest sender first.
      outgoing: The indices of this node's outgoing edges. If all of those are 0, its inputs cannot
        matter. None where they can matter anyway.
    """

    layer: int
    entries: np.ndarray
    outgoing: np.ndarray | None = None


def _layers_from(masked: Masked, first: jax.Array | int, state: Any, dense: Any) -> Any:
    return jax.lax.fori_loop(first, masked.depth, lambda i, x: masked.step(i, x, dense), state)


@jax.custom_vjp
def _all_layers(masked: Masked, dense: Any) -> Any:
    return _layers_from(masked, 0, masked.start(), dense)


def _all_layers_forward(masked: Masked, dense: Any) -> tuple[Any, tuple]:
    state = _all_layers(masked, dense)
    return state, (masked, dense, state)


def _all_layers_backward(saved: tuple, state_grad: Any) -> tuple[None, Any]:
    # JAX's own rule would keep a copy of the whole state for each layer.
    masked, dense, state = saved

    def step(state_grad: Any, index: jax.Array) -> tuple[Any, jax.Array]:
        return jax.vjp(functools.partial(masked.step, index), state, dense)[1](state_grad)

    indices = jnp.arange(masked.depth)
    by_layer = jax.lax.scan(step, state_grad, indices, reverse=True)[1]
    return None, jax.tree.map(lambda grad_L: grad_L.sum(0), by_layer)


_all_layers.defvjp(_all_layers_forward, _all_layers_backward)
