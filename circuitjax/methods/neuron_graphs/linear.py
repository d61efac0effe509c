"""The model as a linear map, with attention patterns and norms' divisors held at a prompt's values.

An edge passes through no MLP, so only attention lies between its ends. A node's depth is the number
of attention layers below the place where it writes to the stream, or reads from it. Transcoders'
skip terms lie between the ends too, and count toward the depth where they follow attention.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.methods.relp import Relp
from circuitjax.models import layers
from circuitjax.models.block import Block, Causal, Sites
from circuitjax.models.layers import Norm
from circuitjax.models.rules import constant
from circuitjax.parts.config import Config
from circuitjax.parts.sites import token_shape
from circuitjax.tasks.tokens import Array

RULE = dataclasses.replace(Relp.rule, softmax=constant)
SITES = "resid", "pattern", "attn"  # What `frozen_of` needs.


class Frozen(NamedTuple):
    """What makes one layer's attention linear. A whole model's has a leading axis L."""

    pattern: jax.Array  # [B, H, T, T]
    in_scale: jax.Array  # [B, T, 1]: one over the divisor of the norm before attention.
    out_scale: jax.Array  # [B, T, 1]: the same for the norm after it.
    z_gain: jax.Array  # [B, T, H x K]: the factors of a user's edit of z. Without one, [B, T, 1].
    skip_scale: jax.Array | None = None  # [B, T, 1]: one over the divisor before a skip term.


def frozen_of(block: Block, tokens_BT: jax.Array, sites: Sites) -> Frozen:
    scales = block.attn_in_norm.scale(sites["resid"]), block.attn_out_norm.scale(sites["attn"])
    pattern_BHTT = sites["pattern"].astype(block.activation_dtype)
    return Frozen(pattern_BHTT, *scales, edit_at(block, tokens_BT, "z")[0])


class Ends(NamedTuple):
    """The sources or the targets of each prompt's edges, in the order of their depth."""

    vector: Array  # [B, E, D]: what a source adds to the stream, or a target's gradient there.
    depth: Array  # [B, E]
    position: Array  # [B, E]


class Linearized(NamedTuple):
    """All that a batch's edges are computed from."""

    frozen: Frozen
    sources: Ends  # The tokens, then the neurons.
    targets: Ends  # The neurons, then the logit.


def attend(
    block: Block, frozen: Frozen, parts_BTXD: jax.Array, z_shift_BT1Y: Array = 0, *, biased: bool
) -> jax.Array:
    """What attention adds to each of X parts of the stream, with its biases or with none."""
    norm, dtype = block.attn_in_norm, block.activation_dtype
    normed_BTXD = _scaled(norm, parts_BTXD, frozen.in_scale)
    if biased and norm.bias is not None:
        normed_BTXD += layers.widen(norm.bias[...])
    v_BUXGK = block.split(block.v(normed_BTXD.astype(dtype), biased=biased, stored_as=dtype))
    count, _, width, _ = frozen.pattern.shape
    pattern_BGJTU = frozen.pattern.reshape(count, block.config.n_kv_heads, -1, width, width)
    z_BTXGJK = layers.weigh("bgjtu,buxgk->btxgjk", pattern_BGJTU, v_BUXGK.astype(dtype), dtype)
    z_BTXY = z_BTXGJK.reshape(*parts_BTXD.shape[:3], -1) * frozen.z_gain[:, :, None]
    attn_BTXD = block.out(z_BTXY + z_shift_BT1Y, biased=biased)
    return _scaled(block.attn_out_norm, attn_BTXD, frozen.out_scale)


def stages(config: Config, skips: jax.Array | None) -> int:
    """How much one layer adds to the depth."""
    return 1 if skips is None or config.parallel else 2


def skip(skip_DD: jax.Array, frozen: Frozen, parts_BTXD: jax.Array) -> jax.Array:
    """What a skip term adds. Its matrix has the gains and the centring of any norm before it."""
    assert frozen.skip_scale is not None
    return layers.einsum("btxd,dy->btxy", parts_BTXD, skip_DD) * frozen.skip_scale[..., None]


def _scaled(norm: Norm, parts_BTXD: jax.Array, scale_BT1: jax.Array) -> jax.Array:
    if norm.gain is None:
        return parts_BTXD
    return norm.centre(parts_BTXD) * scale_BT1[..., None] * norm.gains()


def edit_at(block: Block, tokens_BT: jax.Array, site: str) -> tuple[jax.Array, jax.Array]:
    """The factors and the shifts [B, T, X] of a user's edits at a site. X is 1 if it has none."""
    if not (block.steering and site in block.steering.sites):
        return jnp.ones((*tokens_BT.shape, 1)), jnp.zeros((*tokens_BT.shape, 1))
    zeros = jnp.zeros((*tokens_BT.shape, *token_shape(block.config, site)))

    def edited(x: jax.Array) -> jax.Array:
        return jax.lax.collapse(block.steering(block, Causal(tokens=tokens_BT), site, x), 2)

    shift_BTX, gain_BTX = jax.jvp(edited, (zeros,), (zeros + 1,))
    return gain_BTX, shift_BTX
