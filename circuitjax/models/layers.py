"""Products, norms and rotary positions. docs/architecture.md has the letters of the axes."""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from circuitjax.hardware.devices import matmul_precision
from circuitjax.models.rules import GRADIENT, Steps
from circuitjax.parts.config import Config, Rotary, ScaledRotary

# Names what a backward pass keeps, such as the results of weight products. It recomputes the rest.
KEPT = "kept"

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}

Module = TypeVar("Module", bound=nnx.Module)


def with_steps(module: Module, steps: Steps) -> Module:
    """The same weights, not copied, whose nonlinear steps are run by `steps`, such as a rule."""
    module = jax.tree.map(lambda weight: weight, module)
    for _, each in nnx.iter_modules(module):
        if hasattr(each, "step"):
            each.step = steps
    return module


def widen(x: jax.Array) -> jax.Array:
    """`x` in float32 or better. All arithmetic but the products is done in that dtype."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A product at the stated precision, summed in float32 or better."""
    wide = jnp.promote_types(jnp.result_type(a, b), jnp.float32)
    return jnp.einsum(spec, a, b, precision=matmul_precision(), preferred_element_type=wide)


def weigh(spec: str, x: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`einsum` multiplied in the dtype of `weight`, and summed in float32 or better.

    Where that dtype is bfloat16, the sum is rounded to `dtype` if one is given, and each operand's
    gradient is rounded to the operand's own dtype.
    """
    if weight.dtype == jnp.bfloat16:
        return _weigh_narrow(spec, jnp.dtype(dtype or jnp.float32), x, weight)
    return einsum(spec, x, weight)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _weigh_narrow(spec: str, dtype: np.dtype, x: jax.Array, other: jax.Array) -> jax.Array:
    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(spec, a, b, precision="default", preferred_element_type=dtype)

    def product_on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
        """XLA has bfloat16 products there only for rows times a matrix, with float32 results."""
        x_axes, other_axes, out_axes = spec.replace("->", ",").split(",")
        if set(x_axes) & set(other_axes) != {x_axes[-1]} - set(out_axes):
            a, b = widen(a), widen(b)
        wide = jnp.einsum(spec, a, b, precision="default", preferred_element_type=jnp.float32)
        return rounded(wide, dtype).astype(dtype)

    operands = x.astype(jnp.bfloat16), other.astype(jnp.bfloat16)
    return jax.lax.platform_dependent(*operands, cpu=product_on_cpu, default=product)


def _weigh_narrow_backward(
    spec: str, _: np.dtype, saved: tuple[jax.Array, jax.Array], grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # JAX's own rule multiplies by a float32 gradient, which makes a float32 copy of the weight.
    x, other = saved
    x_axes, other_axes, out_axes = spec.replace("->", ",").split(",")
    return (
        _weigh_narrow(f"{out_axes},{other_axes}->{x_axes}", x.dtype, grad, other),
        _weigh_narrow(f"{x_axes},{out_axes}->{other_axes}", other.dtype, x, grad),
    )


_weigh_narrow.defvjp(
    lambda spec, dtype, x, other: (_weigh_narrow(spec, dtype, x, other), (x, other)),
    _weigh_narrow_backward,
)


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x` widened, with only the digits that `dtype` has.

    XLA may drop a cast to bfloat16 and back. A value that is both stored and used at once would
    then differ from its stored copy.
    """
    if jnp.dtype(dtype) != jnp.bfloat16:
        return widen(x)
    return jax.lax.reduce_precision(widen(x), jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)


class Linear(nnx.Module):
    """x @ weight + bias, with `weight` as [in, out]."""

    def __init__(self, weight: jax.Array, bias: jax.Array | None = None) -> None:
        self.weight = nnx.Param(weight)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(
        self, x: jax.Array, *, biased: bool = True, stored_as: DTypeLike | None = None
    ) -> jax.Array:
        """The product is written to memory in the dtype `stored_as`, and widened as it is read."""
        rows = weigh("nx,xy->ny", x.reshape(-1, x.shape[-1]), self.weight[...], stored_as)
        y = widen(checkpoint_name(rows, KEPT)).reshape(*x.shape[:-1], -1)
        return y + self.offset() if biased else y

    def offset(self) -> jax.Array:
        """The bias: zeros if there is none."""
        if self.bias is None:
            return jnp.zeros(self.weight.shape[-1], jnp.float32)
        return widen(self.bias[...])


class Norm(nnx.Module):
    """Layer norm or RMS norm of the last axis. With no gain it is the identity."""

    def __init__(
        self, name: str, config: Config, gain: jax.Array | None, bias: jax.Array | None
    ) -> None:
        self.name, self.config = name, config
        self.step: Steps = GRADIENT
        self.gain = None if gain is None else nnx.Param(gain)
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.gain is None:
            return x
        y = self.scaled(self.centre(x), self.scale(x)) * self.gains()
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
        variance = self.step(f"{self.name}.square", jnp.square, self.centre(x))
        variance = variance.mean(-1, keepdims=True) + self.config.norm_eps
        return self.step(f"{self.name}.divisor", jax.lax.rsqrt, variance)

    def scaled(self, centred: jax.Array, scale: jax.Array) -> jax.Array:
        """Their product, as a step."""
        return self.step(f"{self.name}.scale", jnp.multiply, centred, scale)

    def gains(self) -> jax.Array:
        """The factor on each feature. The identity has none."""
        assert self.gain is not None
        return widen(self.gain[...]) + (1 if self.config.norm == "rms_one_plus" else 0)


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    """Squeezes `x` into (-cap, cap)."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def capped(step: Steps, name: str, x: jax.Array, cap: float | None) -> jax.Array:
    """`soft_cap` as a step of the part with this name."""
    return x if cap is None else step(f"{name}.cap", functools.partial(soft_cap, cap=cap), x)


def rotate(config: Config, layer: jax.Array, x_HK: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotates a layer's heads [..., H, K] by their positions [...]. X is a pair of features."""
    rotaries = config.rotaries
    if not any(rotaries):
        return x_HK

    def own(values_L: np.ndarray) -> jax.Array:
        """This layer's row. It is a constant if all layers have the same."""
        if (values_L == values_L[0]).all():
            return jnp.asarray(values_L[0], x_HK.dtype)
        return jnp.asarray(values_L, x_HK.dtype)[layer]

    frequencies_LX = np.stack(np.broadcast_arrays(*map(_frequencies, rotaries)))
    angles = positions[..., None, None].astype(x_HK.dtype) * own(frequencies_LX)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    magnitudes_L = np.array([r.magnitude if isinstance(r, ScaledRotary) else 1 for r in rotaries])
    if (magnitudes_L != 1).any():
        magnitude = own(magnitudes_L)
        cos, sin = magnitude * cos, magnitude * sin
    pairs = angles.shape[-1]  # An odd size is rounded up, as in transformers.
    first, second, rest = jnp.split(x_HK, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _frequencies(rotary: Rotary | None) -> np.ndarray:
    if rotary is None:
        return np.zeros(1)
    frequencies = rotary.theta ** -(np.arange(0, rotary.size, 2) / rotary.size)
    if isinstance(rotary, ScaledRotary):
        return frequencies / np.array(rotary.divisors)
    if rotary.llama3 is None:
        return frequencies
    factor, low, high, context = rotary.llama3
    turns = context * frequencies / (2 * math.pi)
    unscaled = np.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (unscaled + (1 - unscaled) / factor)
