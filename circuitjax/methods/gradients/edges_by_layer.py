"""Edge scores one reader layer at a time, which is the faster way on a CPU.

A batch's positions are the rows N here, and sources and readers lead. In any other layout XLA
transposes these arrays, which takes longer than multiplying them.
"""

import jax
import jax.numpy as jnp

from circuitjax.methods.gradients import edge_ends
from circuitjax.methods.gradients.edge_ends import Context
from circuitjax.models import layers
from circuitjax.models.block import Block, Sites
from circuitjax.models.rules import Rule
from circuitjax.models.transformer import Transformer


def edge_scores(
    net: Transformer,
    rule: Rule,
    context: Context,
    changes: Sites,
    grads: Sites,
    input_change_BTD: jax.Array,
    final_grad_BTD: jax.Array,
    *,
    summed: bool,
) -> jax.Array:
    """The dense scores [B, S, R], or their sum over the batch. Non-edges hold arbitrary values."""
    config = net.config
    width, count = config.n_heads + 1, len(input_change_BTD)

    def arrange(x_RND: jax.Array) -> jax.Array:
        """All that a score sums over, as one axis: [R, X], or [B, R, X] for each example's own."""
        if summed:
            return x_RND.reshape(len(x_RND), -1)
        return x_RND.reshape(len(x_RND), count, -1).swapaxes(0, 1)

    def step(
        block: Block, sources_SX: jax.Array, context: Context, changes: Sites, grads: Sites
    ) -> tuple[jax.Array, jax.Array]:
        written_SX = arrange(edge_ends.source_changes(block, context, changes, rule=rule))
        start = 1 + block.index[...] * width
        sources_SX = jax.lax.dynamic_update_slice_in_dim(sources_SX, written_SX, start, -2)
        readers_RX = arrange(_reader_grads(block, rule, context, grads))
        return sources_SX, layers.einsum("...sx,...rx->...sr", sources_SX, readers_RX)

    input_1X, final_1X = arrange(input_change_BTD[None]), arrange(final_grad_BTD[None])
    sources_SX = jnp.repeat(input_1X, 1 + config.n_layers * width, axis=-2)
    sites = jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), (context, changes, grads))
    depth = net.last_layer + 1
    sources_SX, scores_LSR = jax.lax.scan(
        lambda sources_SX, own: step(net.layer(own[0]), sources_SX, *own[1]),
        sources_SX,
        (jnp.arange(depth), jax.tree.map(lambda x_L: x_L[:depth], sites)),
    )
    above = [jnp.zeros_like(scores_LSR[0])] * (config.n_layers - depth)
    last_S1 = layers.einsum("...sx,...rx->...sr", sources_SX, final_1X)
    scores_SR = jnp.concatenate([*scores_LSR, *above, last_S1], axis=-1)
    return scores_SR[None] if summed else scores_SR


def _reader_grads(block: Block, rule: Rule, context: Context, grads: Sites) -> jax.Array:
    """The gradient at the stream as each of a layer's readers sees it [3H + 1, N, D]."""
    readers = []
    for site in edge_ends.HEAD_INPUTS:
        weight_GDK, offset_HK = edge_ends.projection(block, site)
        grad_NHK, along_NH = edge_ends.head_terms(
            block, offset_HK, context, grads[site], site=site, rule=rule
        )
        weight_HDK = jnp.repeat(weight_GDK, len(offset_HK) // len(weight_GDK), axis=0)
        readers_HND = layers.weigh("hnk,hdk->hnd", grad_NHK.swapaxes(0, 1), weight_HDK)
        if along_NH is not None:
            scale_ND = edge_ends.scale_gradient(block, context, rule=rule)
            readers_HND += along_NH.T[..., None] * scale_ND
        readers.append(readers_HND)
    return jnp.concatenate([*readers, grads["mlp_in"][None]])
