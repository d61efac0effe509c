"""The two ends of an edge at the stream's width: a source's change, and a reader's gradient.

The rows N are a batch's positions. An input norm is a product, centre(x) * scale(x), and a head's
q, k or v is linear in it. So the norm's backward rule can be applied at the head's width, to
(weights @ centre(x)) * scale, and never to 3H copies of the stream. A reader's gradient then has
two terms: one passes through the weights, and the other is a multiple of the scale's gradient.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.models import layers
from circuitjax.models.block import Block, Sites
from circuitjax.models.layers import Norm
from circuitjax.models.rules import Function, Rule, recorder

HEAD_INPUTS = ("q", "k", "v")

# The sites at which norms are linearised.
CONTEXT = ("resid", *HEAD_INPUTS, "attn")

# Those sites on the run that was differentiated, and on the corrupted run.
Context = tuple[Sites, Sites]


class Projection(NamedTuple):
    """A layer's q, k or v projection of the centred and scaled stream. For q, G is H."""

    weight: jax.Array  # [G, D, K], with the norm's gains and centring folded in.
    offset: jax.Array  # [H, K]: its output where that is zero.


def source_changes(block: Block, context: Context, changes: Sites, *, rule: Rule) -> jax.Array:
    """A layer's heads and MLP [H + 1, N, D]. A head's change passes through any output norm."""
    z_HNK, dtype = changes["z"].swapaxes(0, 1), block.activation_dtype
    weight_HKD = block.out.weight[...].reshape(len(z_HNK), -1, block.config.d_model)
    norm = _ruled(block.attn_out_norm, rule, Norm.__call__, context[1]["attn"])
    through_norm = jax.vmap(jax.linearize(norm, context[0]["attn"])[1])
    heads_HND = through_norm(layers.widen(layers.weigh("hnk,hkd->hnd", z_HNK, weight_HKD, dtype)))
    return jnp.concatenate([heads_HND.astype(dtype), changes["mlp"][None].astype(dtype)])


def projection(block: Block, site: str) -> Projection:
    """The projection that makes the site `"q"`, `"k"` or `"v"`."""
    norm, linear = block.attn_in_norm, getattr(block, site)
    weight_DX, offset_X = linear.weight[...], linear.offset()
    if norm.bias is not None:
        offset_X = linear(layers.widen(norm.bias[...]))
    if norm.gain is not None:
        weight_DX = norm.centre(weight_DX * norm.gains()[:, None], 0).astype(weight_DX.dtype)
    return Projection(block.split(weight_DX).swapaxes(0, 1), block.ungroup(block.split(offset_X)))


def scale_gradient(block: Block, context: Context, *, rule: Rule) -> jax.Array:
    """The gradient of the input norm's scale [N, D], for a layer that has that norm."""
    clean_ND, other_ND = (sites["resid"] for sites in context)
    scale = _ruled(block.attn_in_norm, rule, Norm.scale, other_ND)
    return jax.grad(lambda resid_ND: scale(resid_ND).sum())(clean_ND)


def head_terms(
    block: Block,
    offset_HK: jax.Array,
    context: Context,
    grad_NHK: jax.Array,
    *,
    site: str,
    rule: Rule,
) -> tuple[jax.Array, jax.Array | None]:
    """What multiplies the folded weights [N, H, K], and what multiplies `scale_gradient` [N, H]."""
    norm = block.attn_in_norm
    if norm.gain is None:
        return grad_NHK, None

    def factors(sites: Sites) -> tuple[jax.Array, jax.Array]:
        scale_NH1 = jnp.repeat(norm.scale(sites["resid"])[:, None], len(offset_HK), axis=1)
        return (block.ungroup(sites[site]) - offset_HK) / scale_NH1, scale_NH1

    clean, other = map(factors, context)
    _, back = jax.vjp(_ruled(norm, rule, Norm.scaled, *other), *clean)
    grad_NHK, along_NH1 = back(layers.widen(grad_NHK))
    return grad_NHK, along_NH1[..., 0]


def _ruled(norm: Norm, rule: Rule, method: Function, *other: jax.Array) -> Function:
    """A method of a norm under the rule, given its arguments on the corrupted run."""
    seen: dict[str, tuple[jax.Array, ...]] = {}
    method(layers.with_steps(norm, recorder(seen)), *other)
    return functools.partial(method, layers.with_steps(norm, rule.against(seen)))
