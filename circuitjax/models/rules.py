"""Backward rules: other gradients for the nonlinear steps, which leave every value as it is.

The model runs each such step by name, as in `step("mlp.activation", f, x)`. What follows the last
dot is the step's kind, and a `Rule` has a wrapper for any kind whose gradient it changes.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Function = Callable[..., jax.Array]

# Takes a step's name, its function and that function's inputs, and gives its result.
Steps = Callable[..., jax.Array]

# The inputs of one run's steps, by the steps' names.
Inputs = Mapping[str, tuple[jax.Array, ...]]


class Step(NamedTuple):
    """What a wrapper is given.

    Attributes:
      other: The same step's inputs on the corrupted run, if that runs beside this one.
      dtype: The dtype in which to keep an array for the backward pass.
    """

    function: Function
    inputs: tuple[jax.Array, ...]
    other: tuple[jax.Array, ...]
    dtype: DTypeLike


class InSlots(NamedTuple):
    """An elementwise step of a token's experts. Its inputs are [..., slots, F], then their labels.

    The two runs may hold an expert in different slots, so a wrapper is given the other run's inputs
    in the order of this one's. Where only this run has the expert, it is given this run's again.
    """

    function: Function

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return self.function(*inputs[:-1])

    def matched(self, step: Step) -> Step:
        *own, labels_X = step.inputs
        if not step.other:
            return Step(self.function, tuple(own), (), step.dtype)
        is_same_XY = labels_X[..., None] == step.other[-1][..., None, :]
        slots_X1, is_shared_X1 = is_same_XY.argmax(-1)[..., None], is_same_XY.any(-1)[..., None]
        other = (
            jnp.where(is_shared_X1, jnp.take_along_axis(b, slots_X1, -2, mode="clip"), a)
            for a, b in zip(jax.lax.stop_gradient(own), step.other[:-1], strict=True)
        )
        return Step(self.function, tuple(own), tuple(other), step.dtype)


# Gives a function of a step's inputs, whose gradient takes the place of the step's own.
Wrapper = Callable[[Step], jax.Array]


@dataclasses.dataclass(frozen=True)
class Rule:
    """A wrapper for each kind of step. A kind that has none keeps its ordinary gradient.

    Attributes:
      square: In a norm, the square of its centred input.
      divisor: In a norm, 1 / sqrt of the mean square.
      scale: In a norm, the product of its centred input and that number. Also a router's products.
      match: The products of queries and keys.
      cap: A soft-cap, of attention's logits or of the final ones.
      softmax: Attention's softmax.
      mix: The product of the attention pattern and the values.
      activation: The MLP's activation function.
      gate: A gated MLP's product of its two halves.
      choice: From a router's logits to 1 for each chosen expert, and 0 for the others.
      reciprocal: In a router, 1 / the sum of the gates.
      routed: The product of the gates [..., E] and the experts' outputs, with their slots' labels.
      probabilities: In a metric or a router, the softmax of the logits.
      logsumexp: In a metric, a log-sum-exp over the last axis.
      function: A user's metric, from logits [B, V] to [B].
      edit: A user's edit that is built into the model, unless it only scales and shifts.
      conserves: Whether every step's map takes the change of its input between the two runs to the
        change of its output. The input's score is then the whole change in the metric.
    """

    square: Wrapper | None = None
    divisor: Wrapper | None = None
    scale: Wrapper | None = None
    match: Wrapper | None = None
    cap: Wrapper | None = None
    softmax: Wrapper | None = None
    mix: Wrapper | None = None
    activation: Wrapper | None = None
    gate: Wrapper | None = None
    choice: Wrapper | None = None
    reciprocal: Wrapper | None = None
    routed: Wrapper | None = None
    probabilities: Wrapper | None = None
    logsumexp: Wrapper | None = None
    function: Wrapper | None = None
    edit: Wrapper | None = None
    conserves: bool = False

    def __call__(self, name: str, function: Function, *inputs: jax.Array) -> jax.Array:
        """Runs a step, with no other run beside it."""
        return self._run(lambda *_: (), jnp.float32, name, function, *inputs)

    def against(self, other: Inputs, dtype: DTypeLike = jnp.float32) -> Steps:
        """The same rule, whose wrappers see what `recorder` found on the corrupted run."""
        return functools.partial(self._run, lambda name, _: other[name], dtype)

    def among(self, twins_B: jax.Array, dtype: DTypeLike) -> Steps:
        """The same, where each row's corrupted run is another row of this one."""
        return functools.partial(self._run, lambda _, own: tuple(x[twins_B] for x in own), dtype)

    def _run(
        self, other: Callable, dtype: DTypeLike, name: str, function: Function, *inputs: jax.Array
    ) -> jax.Array:
        if (wrapper := getattr(self, name.rpartition(".")[2])) is None:
            return function(*inputs)
        constants = jax.lax.stop_gradient(inputs)
        step = Step(function, inputs, jax.lax.stop_gradient(other(name, constants)), dtype)
        step = function.matched(step) if isinstance(function, InSlots) else step
        return differentiated_as(function(*constants), wrapper(step))


GRADIENT = Rule()


def recorder(seen: dict[str, tuple[jax.Array, ...]]) -> Steps:
    """Runs steps as they are, and puts their inputs in `seen`."""

    def record(name: str, function: Function, *inputs: jax.Array) -> jax.Array:
        seen[name] = inputs
        return function(*inputs)

    return record


def constant(step: Step) -> jax.Array:
    """No gradient passes."""
    return jax.lax.stop_gradient(step.function(*step.inputs))


def halved(step: Step) -> jax.Array:
    """A product shares its gradient between its two factors."""
    return step.function(*step.inputs) / 2


def through_origin(step: Step) -> jax.Array:
    """The slope of an activation f is f(x) / x."""
    (x,) = step.inputs
    return secant_slope(step.function, x, jnp.zeros_like(x)) * x


def secant_slope(function: Function, a: jax.Array, b: jax.Array) -> jax.Array:
    """(f(b) - f(a)) / (b - a) of an elementwise f, as a constant.

    Where b is near a, the quotient would be mostly rounding, so it is f' at their midpoint. The
    switch is where both are about equally good: 1% apart in float32, for an error near 1e-5.
    """
    a, b = jax.lax.stop_gradient((a, b))
    middle = (a + b) / 2
    is_near = jnp.abs(b - a) <= 2 * float(jnp.finfo(a.dtype).eps) ** (1 / 3) * jnp.abs(middle)
    _, derivative = jax.jvp(function, (middle,), (jnp.ones_like(middle),))
    return jnp.where(
        is_near, derivative, (function(b) - function(a)) / jnp.where(is_near, 1, b - a)
    )


@jax.custom_jvp
def differentiated_as(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    """`value`, with the gradient of `surrogate`, whose own value is never computed."""
    return value


differentiated_as.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
