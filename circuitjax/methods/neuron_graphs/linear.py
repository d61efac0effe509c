"""The model as a linear map, with attention patterns and norms' divisors held at a prompt's values.

An edge passes through no MLP, so only attention lies between its ends. A node's depth is the number
of attention layers below the place where it writes to the stream, or reads from it.
"""

import dataclasses
from typing import NamedTuple

import jax

from circuitjax.methods.relp import Relp
from circuitjax.models import layers
from circuitjax.models.block import Block
from circuitjax.models.layers import Norm
from circuitjax.models.rules import constant

RULE = dataclasses.replace(Relp.rule, softmax=constant)


class Frozen(NamedTuple):
    """What makes one layer's attention linear. A whole model's has a leading axis L."""

    pattern: jax.Array  # [B, H, T, T]
    in_scale: jax.Array  # [B, T, 1]: one over the divisor of the norm before attention.
    out_scale: jax.Array  # [B, T, 1]: the same for the norm after it.


class Ends(NamedTuple):
    """The sources or the targets of each prompt's edges, in the order of their depth."""

    vector: jax.Array  # [B, E, D]: what a source adds to the stream, or a target's gradient there.
    depth: jax.Array  # [B, E]
    position: jax.Array  # [B, E]


class Linearized(NamedTuple):
    """All that a batch's edges are computed from."""

    frozen: Frozen
    sources: Ends  # The tokens, then the neurons.
    targets: Ends  # The neurons, then the logit.


def attend(block: Block, frozen: Frozen, parts_BTXD: jax.Array, *, biased: bool) -> jax.Array:
    """What attention adds to each of X parts of the stream, with its biases or with none."""
    norm, dtype = block.attn_in_norm, block.activation_dtype
    normed_BTXD = _scaled(norm, parts_BTXD, frozen.in_scale)
    if biased and norm.bias is not None:
        normed_BTXD += layers.widen(norm.bias[...])
    v_BUXGK = block.split(block.v(normed_BTXD.astype(dtype), biased=biased, stored_as=dtype))
    count, _, width, _ = frozen.pattern.shape
    pattern_BGJTU = frozen.pattern.reshape(count, block.config.n_kv_heads, -1, width, width)
    z_BTXGJK = layers.weigh("bgjtu,buxgk->btxgjk", pattern_BGJTU, v_BUXGK.astype(dtype), dtype)
    attn_BTXD = block.out(z_BTXGJK.reshape(*parts_BTXD.shape[:3], -1), biased=biased)
    return _scaled(block.attn_out_norm, attn_BTXD, frozen.out_scale)


def _scaled(norm: Norm, parts_BTXD: jax.Array, scale_BT1: jax.Array) -> jax.Array:
    if norm.gain is None:
        return parts_BTXD
    return norm.centre(parts_BTXD) * scale_BT1[..., None] * norm.gains()
