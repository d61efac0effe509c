"""Secant scores: each step's Jacobian gives way to a linear map that takes the change of its input
between the two runs exactly to the change of its output.

The idea is DeepLIFT's (Shrikumar et al., 2017). DeltaTrace and tangermeme have such rules for
norms, products and the softmax, and use them to score inputs.
"""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters.partial_eval import dce_jaxpr

from circuitjax.methods.eap import Eap
from circuitjax.models import layers
from circuitjax.models.rules import Rule, Step, constant, differentiated_as, secant_slope

_QUADRATURE_POINTS, _EDIT_POINTS = 16, 4


def _elementwise(step: Step, *, kept: bool = False) -> jax.Array:
    (a,), (b,) = step.inputs, step.other
    slope = secant_slope(step.function, a, b)
    return (_kept(slope, step) if kept else slope) * a


def _product(step: Step, *, kept: bool = False) -> jax.Array:
    """A product's gradient at the midpoint of the two runs gives its change exactly."""

    def midpoint(a: jax.Array, b: jax.Array) -> jax.Array:
        middle = (layers.widen(jax.lax.stop_gradient(a)) + b) / 2
        return differentiated_as(_kept(middle, step) if kept else middle, layers.widen(a))

    return step.function(*map(midpoint, step.inputs, step.other))


def _kept(x: jax.Array, step: Step) -> jax.Array:
    """The backward pass keeps `x`, which is half the size of the products that it comes from."""
    return layers.widen(checkpoint_name(x.astype(step.dtype), layers.KEPT))


def _logarithmic_mean(step: Step) -> jax.Array:
    """(p - q) / (log p - log q) of the two runs' softmaxes, in a form that cannot underflow."""
    log_p, log_q = map(jax.nn.log_softmax, jax.lax.stop_gradient((*step.inputs, *step.other)))
    gap = jnp.maximum(jnp.abs(log_p - log_q), 1e-12)
    return jnp.exp(jnp.maximum(log_p, log_q)) * -jnp.expm1(-gap) / gap


def _logsumexp(step: Step) -> jax.Array:
    weights = _logarithmic_mean(step)
    return (weights / weights.sum(-1, keepdims=True) * step.inputs[0]).sum(-1)


def _softmax(step: Step) -> jax.Array:
    return _logarithmic_mean(step) * (step.inputs[0] - _logsumexp(step)[..., None])


def _choice(step: Step) -> jax.Array:
    """A change of route is spread over the swing of the logits that brought it about.

    The swing is the rise of the entering experts' logits less that of the leaving ones'. It is the
    sum of the margins by which each run preferred its own experts, so it is positive.
    """
    (x_E,), (a_E, b_E) = step.inputs, jax.lax.stop_gradient((*step.inputs, *step.other))
    change_E = step.function(b_E) - step.function(a_E)
    swing_1 = (change_E * (b_E - a_E)).sum(-1, keepdims=True)
    slope_E = change_E / jnp.where(swing_1 > 0, swing_1, jnp.inf)
    return change_E * (slope_E * x_E).sum(-1, keepdims=True)


def _routed(step: Step) -> jax.Array:
    """An expert of both runs is a product. One of a single run changes only through its gate.

    So no expert is run on an input that did not choose it.
    """
    (gates_E, outputs_XD, labels_X), (other_E, other_XD, other_X) = step.inputs, step.other
    own_E, own_XD = jax.lax.stop_gradient((gates_E, outputs_XD))
    runs_E = jax.nn.one_hot(jnp.concatenate([labels_X, other_X], -1), gates_E.shape[-1]).sum(-2)
    # It multiplies the mean over the runs that have it.
    shared_E = gates_E / jnp.maximum(runs_E, 1)
    return (
        step.function(jnp.where(runs_E == 2, own_E + other_E, 0) / 2, outputs_XD, labels_X)
        + step.function(shared_E, own_XD, labels_X)
        + step.function(shared_E, other_XD, other_X)
    )


def _any_function(step: Step) -> jax.Array:
    """The mean gradient on the line between the runs, and along that line what it missed."""
    a_BV, b_BV = jax.lax.stop_gradient((*step.inputs, *step.other))
    tangent = jax.make_jaxpr(lambda x, d: jax.jvp(step.function, (x,), (d,))[1])(a_BV, b_BV)
    if not dce_jaxpr(tangent.jaxpr, [True])[1][1]:
        return constant(step)  # With no gradient, as for an accuracy, any share would be arbitrary.
    change_BV, gradient = b_BV - a_BV, jax.grad(lambda x_BV: step.function(x_BV).sum())

    def add(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # The loop holds the point. Computed in two places, it may round two ways and break a max.
        point_BV, slope_BV = state
        return point_BV + step_BV, slope_BV + gradient(point_BV) / _QUADRATURE_POINTS

    step_BV = change_BV / _QUADRATURE_POINTS
    _, slope_BV = jax.lax.fori_loop(0, _QUADRATURE_POINTS, add, (a_BV + step_BV / 2, 0 * a_BV))
    before_B, after_B = step.function(a_BV), step.function(b_BV)
    missed_B = after_B - before_B - (slope_BV * change_BV).sum(-1)
    # Between runs that are nearly equal, what is missed is rounding, and its slope would be huge.
    size_B = jnp.abs(before_B) + (jnp.abs(slope_BV) * (jnp.abs(a_BV) + 1)).sum(-1)
    is_real_B = jnp.abs(missed_B) > 16 * jnp.finfo(a_BV.dtype).eps * size_B
    is_read_BV = (slope_BV != 0) | ~slope_BV.any(-1, keepdims=True)
    change_BV = jnp.where(is_read_BV, change_BV, 0)  # A logit that is never read gets no share.
    squared_B = jnp.square(change_BV).sum(-1)
    along_B = jnp.where(is_real_B & (squared_B > 0), missed_B / squared_B, 0)
    return ((slope_BV + along_B[:, None] * change_BV) * step.inputs[0]).sum(-1)


def _any_edit(step: Step) -> jax.Array:
    """The same for a function of each token's activation [B, T, ...]."""
    (x,), (a, b) = step.inputs, jax.lax.stop_gradient((*step.inputs, *step.other))
    change, own = b - a, tuple(range(2, x.ndim))
    shares = (jnp.arange(_EDIT_POINTS, dtype=x.dtype) + 0.5) / _EDIT_POINTS

    def mean_slope(along: jax.Array) -> jax.Array:
        slopes = jax.vmap(lambda t: jax.jvp(step.function, (a + t * change,), (along,))[1])(shares)
        return slopes.mean(0)

    missed = step.function(b) - step.function(a) - mean_slope(change)
    squared, size = (jnp.square(y).sum(own, keepdims=True) for y in (change, a))
    is_real = squared > jnp.finfo(x.dtype).eps * size  # Otherwise what is missed is rounding.
    direction = jnp.where(is_real, change / jnp.where(is_real, squared, 1), 0)
    return mean_slope(x) + missed * (direction * x).sum(own, keepdims=True)


class Secant(Eap):
    """score = (corrupted - clean) . what a backward pass through the secants brings to the part.

    The scores are a flow: those of the edges out of the input sum to the change in the metric.
    """

    rule = Rule(
        square=_product,
        divisor=_elementwise,
        scale=_product,
        match=_product,
        cap=_elementwise,
        softmax=_softmax,
        mix=_product,
        activation=functools.partial(_elementwise, kept=True),
        gate=functools.partial(_product, kept=True),
        choice=_choice,
        reciprocal=_elementwise,
        routed=_routed,
        probabilities=_softmax,
        logsumexp=_logsumexp,
        function=_any_function,
        edit=_any_edit,
        conserves=True,
    )
