"""The arithmetic of a transcoder, which reads an MLP's input and predicts what MLPs write.

Axes: X is its features, and W is the layers that they write to, from its own up.
"""

import jax
import jax.numpy as jnp
from flax import struct

from circuitjax.models import layers
from circuitjax.models.dictionaries.autoencoder import is_top
from circuitjax.models.layers import Norm

# What a transcoder can read: the stream that enters the MLP, that stream over its norm's divisor,
# and the result of the whole norm.
STREAM, SCALED, NORMED = INPUTS = "mlp_in", "mlp_scaled", "mlp_normed"


def input_of(norm: Norm, kind: str, mlp_in_D: jax.Array) -> jax.Array:
    """One of the `INPUTS`, from the stream and the MLP's norm."""
    if kind == STREAM or norm.gain is None:
        return mlp_in_D
    return norm(mlp_in_D) if kind == NORMED else norm.centre(mlp_in_D) * norm.scale(mlp_in_D)


class Transcoder(struct.PyTreeNode):
    """One layer's encoder on the devices. Its decoder stays on disk, but for the `rows` in use.

    JumpReLU and top-k apply no ReLU here, so an active feature can be negative.

    Attributes:
      threshold: What a feature must exceed. It is 0 for ReLU, and top-k does not use it.
      rows: The features that are edited, [R]. `w_dec` has their decoder rows, [R, W, D].
    """

    w_enc: jax.Array  # [X, D]
    b_enc: jax.Array
    threshold: jax.Array
    rows: jax.Array | None = None
    w_dec: jax.Array | None = None
    k: int | None = struct.field(pytree_node=False, default=None)
    reads: str = struct.field(pytree_node=False, default=STREAM)

    def features(self, x_D: jax.Array) -> jax.Array:
        """The features [..., X] of what it reads."""
        before_X = layers.einsum("...d,xd->...x", layers.widen(x_D), self.w_enc) + self.b_enc
        if self.k is None:
            return jnp.where(before_X > self.threshold, before_X, 0)
        return jnp.where(is_top(jax.lax.stop_gradient(before_X), self.k), before_X, 0)

    def one_feature(self, x_D: jax.Array, index: jax.Array) -> jax.Array:
        """The feature `index` [...] of each row. Only top-k needs the other features for that."""
        if self.k is not None:
            return jnp.take_along_axis(self.features(x_D), index[..., None], -1)[..., 0]
        before = (x_D * layers.widen(self.w_enc[index])).sum(-1) + self.b_enc[index]
        return jnp.where(before > self.threshold[index], before, 0)

    def written(self, change_X: jax.Array) -> jax.Array:
        """What a change in the edited features adds to the MLPs' outputs: [W, ..., D]."""
        assert self.w_dec is not None
        return layers.einsum("...r,rwd->w...d", change_X[..., self.rows], self.w_dec)
