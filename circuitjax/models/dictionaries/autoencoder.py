"""The arithmetic of a sparse autoencoder. The axis X is its features."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from circuitjax.models import layers

NORMALIZATIONS = ("none", "constant_norm_rescale", "layer_norm")


class Code(NamedTuple):
    """An activation as a dictionary sees it: about gain * (features @ W_dec + b_dec) + shift.

    The gain and the shift undo each token's normalization.
    """

    features: jax.Array  # [..., X]
    gain: jax.Array  # [..., 1]
    shift: jax.Array  # [..., 1]


class Autoencoder(struct.PyTreeNode):
    """Float32 weights, whatever the model's dtype: rounding would change which features fire.

    Attributes:
      input_bias: What is subtracted before encoding: `b_dec`, or zeros.
      scale: What the activation is multiplied by before all else.
      threshold: For JumpReLU, what each feature must exceed.
      magnitude: For a gated autoencoder, the factor and the bias of each feature's size.
      k: For top-k, how many features may fire at a token.
      centred: Whether the mean over the width is taken away. It is then left in the error.
    """

    w_enc: jax.Array  # [D, X]
    b_enc: jax.Array
    w_dec: jax.Array  # [X, D]
    b_dec: jax.Array
    input_bias: jax.Array
    scale: jax.Array
    threshold: jax.Array | None = None
    magnitude: tuple[jax.Array, jax.Array] | None = None
    k: int | None = struct.field(pytree_node=False, default=None)
    normalization: str = struct.field(pytree_node=False, default="none")
    centred: bool = struct.field(pytree_node=False, default=False)

    def encode(self, x_D: jax.Array) -> Code:
        x_D = layers.widen(x_D)
        y_D, gain_1, shift_1 = self._normalized(self.scale * (centre(x_D) if self.centred else x_D))
        product_X = _rows_times(y_D - self.input_bias, "dx", self.w_enc)
        before_X = product_X + self.b_enc
        size_X, fires_X = before_X, before_X > 0
        if self.threshold is not None:
            fires_X &= before_X > self.threshold
        if self.k is not None:
            fires_X &= is_top(jax.lax.stop_gradient(before_X), self.k)
        if self.magnitude is not None:
            size_X = jax.nn.relu(product_X * self.magnitude[0] + self.magnitude[1])
        return Code(jnp.where(fires_X, size_X, 0), gain_1 / self.scale, shift_1 / self.scale)

    def features(self, x_D: jax.Array) -> jax.Array:
        return self.encode(x_D).features

    def one_feature(self, x_D: jax.Array, index: int) -> jax.Array:
        """The feature `index` [...]. Only top-k needs the other features for that.

        The weights are read on the host, so that any kernel can hold them as constants.
        """
        host = jax.tree.map(np.asarray, self)
        if self.k is not None:
            return host.features(x_D)[..., index]
        whole = {n: getattr(host, n) for n in ("w_enc", "b_enc", "threshold", "magnitude")}
        own = jax.tree.map(lambda weight_X: weight_X[..., index, None], whole)
        return host.replace(**own).features(x_D)[..., 0]

    def split(self, x_D: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The features [..., X] and the error [..., D]."""
        code = self.encode(x_D)
        return code.features, x_D - self.decode(code)

    def decode(self, code: Code) -> jax.Array:
        """The reconstruction [..., D]."""
        return self.written(code.features, code) + code.gain * self.b_dec + code.shift

    def written(self, features_X: jax.Array, code: Code) -> jax.Array:
        """What some features, or a change in them, add to the activation that gave `code`."""
        return code.gain * _rows_times(features_X, "xd", self.w_dec, summed="x")

    def along_features(self, direction_D: jax.Array) -> jax.Array:
        """A direction's product with each row of the decoder [..., X]."""
        return _rows_times(layers.widen(direction_D), "xd", self.w_dec)

    def _normalized(self, x_D: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        zero_1 = jnp.zeros_like(x_D[..., :1])
        if self.normalization == "layer_norm":
            deviation_1 = x_D.std(-1, ddof=1, keepdims=True)
            return centre(x_D) / (deviation_1 + 1e-5), deviation_1, x_D.mean(-1, keepdims=True)
        if self.normalization == "constant_norm_rescale":
            square_1 = jnp.square(x_D).mean(-1, keepdims=True)
            gain_1 = jnp.sqrt(jnp.where(square_1 > 0, square_1, 1))
            return x_D / gain_1, gain_1, zero_1
        return x_D, zero_1 + 1, zero_1


def centre(x_D: jax.Array) -> jax.Array:
    return x_D - x_D.mean(-1, keepdims=True)


def is_top(values_X: jax.Array, k: int) -> jax.Array:
    """Exactly the `k` largest, with ties going to the earlier one."""
    top_C, indices_C = jax.lax.top_k(values_X, k)
    least_1 = top_C.min(-1, keepdims=True)
    last_1 = jnp.where(top_C == least_1, indices_C, 0).max(-1, keepdims=True)
    return (values_X > least_1) | (
        (values_X == least_1) & (jnp.arange(values_X.shape[-1]) <= last_1)
    )


def _rows_times(rows: jax.Array, axes: str, weight: jax.Array, summed: str = "d") -> jax.Array:
    spec = f"n{summed},{axes}->n{axes.replace(summed, '')}"
    product = layers.einsum(spec, rows.reshape(-1, rows.shape[-1]), weight)
    return product.reshape(*rows.shape[:-1], product.shape[-1])
