"""Edge scores: each source's change against the gradient at each reader's input.

A batch's positions are the rows N here, and sources and readers lead. In any other layout XLA
transposes these arrays, which takes longer than multiplying them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from circuitjax.models import layers
from circuitjax.models.transformer import Block, Transformer
from circuitjax.patching.suffix import Sites

# The sites whose gradients are needed, and those of the clean run at which norms are linearised.
READERS = ("q", "k", "v", "mlp_in")
CONTEXT = ("resid", "q", "k", "v", "attn")


def edge_scores(
    net: Transformer,
    clean: Sites,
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
        block: Block, sources_SX: jax.Array, clean: Sites, changes: Sites, grads: Sites
    ) -> tuple[jax.Array, jax.Array]:
        written_SX = arrange(_source_changes(block, clean["attn"], changes))
        start = 1 + block.index[...] * width
        sources_SX = jax.lax.dynamic_update_slice_in_dim(sources_SX, written_SX, start, -2)
        readers_RX = arrange(_reader_grads(block, clean, grads))
        return sources_SX, layers.einsum("...sx,...rx->...sr", sources_SX, readers_RX)

    input_1X, final_1X = arrange(input_change_BTD[None]), arrange(final_grad_BTD[None])
    sources_SX = jnp.repeat(input_1X, 1 + config.n_layers * width, axis=-2)
    sites = jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), (clean, changes, grads))
    sources_SX, scores_LSR = net.scan(step, sources_SX, *sites)
    last_S1 = layers.einsum("...sx,...rx->...sr", sources_SX, final_1X)
    scores_SR = jnp.concatenate([*scores_LSR, last_S1], axis=-1)
    return scores_SR[None] if summed else scores_SR


def _source_changes(block: Block, attn_ND: jax.Array, changes: Sites) -> jax.Array:
    """A layer's heads and MLP [H + 1, N, D]. A head's change passes through any output norm."""
    z_HNK = changes["z"].swapaxes(0, 1)
    weight_HKD = block.out.weight[...].reshape(len(z_HNK), -1, attn_ND.shape[-1])
    through_norm: Callable = jax.vmap(jax.linearize(block.attn_out_norm, attn_ND)[1])
    heads_HND = through_norm(layers.weigh("hnk,hkd->hnd", z_HNK, weight_HKD))
    return jnp.concatenate([heads_HND, changes["mlp"][None]])


def _reader_grads(block: Block, clean: Sites, grads: Sites) -> jax.Array:
    """The gradient at the stream as each of a layer's readers sees it [3H + 1, N, D].

    Through a norm y = gains * u, with u = scale * centre(x), a gradient g becomes

        scale * (centre(gains * g) - u mean(g * y)).

    Here g is a projection of the head's own gradient, so all but the last step is done at head
    width or on the weights, and not on 3H copies of the stream.
    """
    norm, resid_ND = block.attn_in_norm, clean["resid"]
    readers = []
    for site, linear in (("q", block.q), ("k", block.k), ("v", block.v)):
        grad_NHK, weight_DX, along_HND = grads[site], linear.weight[...], jnp.zeros(())
        if norm.gain is not None:
            scale_N1 = norm.scale(resid_ND)
            grad_NHK = grad_NHK * scale_N1[..., None]
            offset_HK = block.ungroup(block.split(linear(norm(jnp.zeros_like(resid_ND[0])))))
            mean_NH = (grad_NHK * (clean[site] - offset_HK)).sum(-1) / resid_ND.shape[-1]
            along_HND = mean_NH.T[..., None] * (norm.centre(resid_ND) * scale_N1)
            weight_DX = norm.centre(weight_DX * norm.gains()[:, None], 0).astype(weight_DX.dtype)
        weight_HDK = block.ungroup(block.split(weight_DX)).swapaxes(0, 1)
        readers += [layers.weigh("hnk,hdk->hnd", grad_NHK.swapaxes(0, 1), weight_HDK) - along_HND]
    return jnp.concatenate([*readers, grads["mlp_in"][None]])
