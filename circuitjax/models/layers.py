"""Products, norms and attention.

Axes, here and throughout the package: B batch, T position, D model width, L layer, H head,
G kv head, K head width, F MLP width, V vocabulary, S source, R receiver, N packed row,
A answer position, M mask.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from circuitjax.devices import matmul_precision
from circuitjax.models.config import Config, Rotary

# Names the results of weight products, for a backward pass to keep.
PRODUCT = "product"

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def widen(x: jax.Array) -> jax.Array:
    """`x` in float32 or better: activations are never narrower, whatever the weights are."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A product at the stated precision, summed in float32 or better."""
    wide = jnp.promote_types(jnp.result_type(a, b), jnp.float32)
    return jnp.einsum(spec, a, b, precision=matmul_precision(), preferred_element_type=wide)


def weigh(spec: str, x: jax.Array, weight: jax.Array) -> jax.Array:
    """`einsum` with a weight: multiplied in the weight's dtype, summed in float32 or better."""
    if weight.dtype == jnp.bfloat16:
        return _weigh_narrow(spec, x, weight)
    return einsum(spec, x, weight)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _weigh_narrow(spec: str, x: jax.Array, weight: jax.Array) -> jax.Array:
    x = x.astype(weight.dtype)
    x_axes, weight_axes, out_axes = spec.replace("->", ",").split(",")
    if set(x_axes) & set(weight_axes) & set(out_axes) and jax.default_backend() == "cpu":
        x, weight = widen(x), widen(weight)  # XLA lacks some batched bfloat16 products there.
    return einsum(spec, x, weight)


def _weigh_narrow_backward(
    spec: str, saved: tuple[jax.Array, jax.Array], grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # JAX's own rule multiplies by a float32 gradient, which makes a float32 copy of the weight.
    x, weight = saved
    x_axes, weight_axes, out_axes = spec.replace("->", ",").split(",")
    return (
        _weigh_narrow(f"{out_axes},{weight_axes}->{x_axes}", grad, weight).astype(x.dtype),
        einsum(f"{x_axes},{out_axes}->{weight_axes}", x, grad).astype(weight.dtype),
    )


_weigh_narrow.defvjp(
    lambda spec, x, weight: (_weigh_narrow(spec, x, weight), (x, weight)), _weigh_narrow_backward
)


def weigh_left(weight_OI: jax.Array, x_I: jax.Array) -> jax.Array:
    """[O, ...] from [..., I]. A CPU repacks a product's right side on every call, and streams its
    left, so for a few rows the weight belongs on the left. The barriers keep XLA from swapping."""
    x_IN = jax.lax.optimization_barrier(x_I.reshape(-1, x_I.shape[-1]).T)
    y_ON = jax.lax.optimization_barrier(einsum("oi,in->on", weight_OI, x_IN))
    return y_ON.reshape(-1, *x_I.shape[:-1])


class Linear(nnx.Module):
    """x @ weight + bias, with `weight` as [in, out]."""

    def __init__(self, weight: jax.Array, bias: jax.Array | None = None) -> None:
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: jax.Array, *, biased: bool = True) -> jax.Array:
        rows = weigh("ni,io->no", x.reshape(-1, x.shape[-1]), self.weight[...])
        y = checkpoint_name(rows, PRODUCT).reshape(*x.shape[:-1], -1)
        return y + self.offset() if biased else y

    def offset(self) -> jax.Array:
        """The bias: zeros if there is none."""
        if self.bias is None:
            return jnp.zeros(self.weight.shape[-1], jnp.float32)
        return widen(self.bias[...])


class Norm(nnx.Module):
    """Layer norm or RMS norm of the last axis. With no gain it is the identity."""

    def __init__(
        self, config: Config, gain: jax.Array | None = None, bias: jax.Array | None = None
    ) -> None:
        self.config = config
        self.gain = None if gain is None else nnx.Param(gain)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.share(x, x)
        return y if self.bias is None else y + widen(self.bias[...])

    def share(self, part: jax.Array, whole: jax.Array) -> jax.Array:
        """`part` scaled as the norm scales `whole`. The shares of a sum add up to its norm."""
        if self.gain is None:
            return part
        return self.centre(part) * self.scale(whole) * self.gains()

    def centre(self, x: jax.Array, axis: int = -1) -> jax.Array:
        """Takes away the mean, if this kind of norm does."""
        return x - x.mean(axis, keepdims=True) if self.config.norm == "layer" else x

    def scale(self, x: jax.Array) -> jax.Array:
        """What the centred `x` is multiplied by, before the gains: [..., 1]."""
        variance = jnp.square(self.centre(x)).mean(-1, keepdims=True)
        return jax.lax.rsqrt(variance + self.config.norm_eps)

    def gains(self) -> jax.Array:
        """The factor on each feature. The identity has none."""
        assert self.gain is not None
        return widen(self.gain[...]) + (self.config.norm == "rms_one_plus")


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    """Squeezes `x` into (-cap, cap)."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def rotate(rotary: Rotary | None, x_HK: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotates heads [..., H, K] by their positions [...]."""
    if rotary is None:
        return x_HK
    angles = positions[..., None, None].astype(x_HK.dtype) * _frequencies(rotary).astype(x_HK.dtype)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second, rest = jnp.split(x_HK, [rotary.size // 2, rotary.size], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _frequencies(rotary: Rotary) -> np.ndarray:
    frequencies = rotary.theta ** -(np.arange(0, rotary.size, 2) / rotary.size)
    if rotary.llama3 is None:
        return frequencies
    factor, low, high, context = rotary.llama3
    turns = context * frequencies / (2 * math.pi)
    unscaled = np.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (unscaled + (1 - unscaled) / factor)


def match_keys(q_THK: jax.Array, k_SGK: jax.Array) -> jax.Array:
    """Query-key products [..., H, T, S]. Consecutive query heads share a kv head."""
    *batch, n_queries, n_heads, width = q_THK.shape
    q_TGJK = q_THK.reshape(*batch, n_queries, k_SGK.shape[-2], -1, width)
    products = einsum("...tgjk,...sgk->...gjts", q_TGJK, k_SGK)
    return products.reshape(*products.shape[:-4], n_heads, n_queries, -1)


def mix_values(pattern_HTS: jax.Array, v_SGK: jax.Array) -> jax.Array:
    """Attention-weighted values [..., T, H, K]."""
    *batch, n_heads, n_queries, n_keys = pattern_HTS.shape
    pattern_GJTS = pattern_HTS.reshape(*batch, v_SGK.shape[-2], -1, n_queries, n_keys)
    z_TGJK = einsum("...gjts,...sgk->...tgjk", pattern_GJTS, v_SGK)
    return z_TGJK.reshape(*z_TGJK.shape[:-3], n_heads, -1)
