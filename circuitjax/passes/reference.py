"""Patching with no shortcut: the definition that the fast paths are checked against."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from circuitjax.models import layers
from circuitjax.models.block import Block, Causal
from circuitjax.models.transformer import Transformer


def patch_edges(
    net: Transformer,
    clean_T: jax.Array,
    corrupted_T: jax.Array,
    keep_SR: jax.Array,
    cast: Callable[[Any], Any] = lambda weights: weights,
    mlp: Callable[[Block, jax.Array], jax.Array] = Block.mlp,
) -> jax.Array:
    """Logits [T, V] of one pair, where an edge with keep = 0 carries the corrupted run's source.

    A reader sees any norm on the sum of a layer's heads applied to its own mix of those heads.
    `cast` is applied to each layer's weights as they are used, and `mlp` runs the patched MLPs.
    """
    config = net.config
    heads = config.n_heads

    def corrupted_step(block: Block, resid_TD: jax.Array) -> tuple[jax.Array, tuple]:
        block = cast(block)
        resid_TD, sites = block.run(resid_TD, Causal(), record=("z", "mlp"))
        return resid_TD, (block.head_outputs(sites["z"]), sites["mlp"])

    def mix(keep_R: jax.Array, own_TD: jax.Array, other_TD: jax.Array) -> jax.Array:
        return other_TD[:, None] + keep_R[:, None] * (own_TD - other_TD)[:, None]

    def step(block: Block, inputs_TRD: jax.Array, other: tuple, keep_QR: jax.Array) -> tuple:
        block, (other_THD, other_mlp_TD) = cast(block), other
        first = block.index[...] * (3 * heads + 1)
        qkv_in = jax.lax.dynamic_slice_in_dim(inputs_TRD, first, 3 * heads, axis=1)
        raw = block.project_each(*jnp.split(qkv_in, 3, axis=1))
        own_THD = block.head_outputs(Causal().attend(block, raw))
        kept_TRD = layers.einsum("hr,thd->trd", keep_QR[:heads], own_THD - other_THD)
        attn_TRD = block.attn_out_norm(other_THD.sum(1)[:, None] + kept_TRD + block.out.offset())
        mlp_in_TD = block.mlp_input(inputs_TRD, attn_TRD)[:, first + 3 * heads]
        mlp_TD = mlp(block, mlp_in_TD)
        return inputs_TRD + attn_TRD + mix(keep_QR[heads], mlp_TD, other_mlp_TD), None

    _, corrupted = net.scan(corrupted_step, net.embed(corrupted_T))
    inputs_TRD = mix(keep_SR[0], net.embed(clean_T), net.embed(corrupted_T))
    keep_LQR = keep_SR[1:].reshape(config.n_layers, heads + 1, -1)
    inputs_TRD, _ = net.scan(step, inputs_TRD, corrupted, keep_LQR)
    return cast(net).logits(inputs_TRD[:, -1])
