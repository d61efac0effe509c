"""Edge scores: each source's change against the gradient at each reader's input."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from circuitjax.models import layers
from circuitjax.models.transformer import Block, Transformer
from circuitjax.patching.suffix import Sites

# The sites whose gradients are needed, and those of the clean run at which norms are linearised.
READERS = ("q", "k", "v", "mlp_in")
CONTEXT = ("resid", "attn")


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
    width = config.n_heads + 1

    def product(changes_SBTD: jax.Array, grads_RBTD: jax.Array) -> jax.Array:
        if summed:
            return layers.einsum("sbtd,rbtd->sr", changes_SBTD, grads_RBTD)[None]
        return layers.einsum("sbtd,rbtd->bsr", changes_SBTD, grads_RBTD)

    def step(sources_SBTD: jax.Array, inputs: tuple) -> tuple[jax.Array, jax.Array]:
        block, clean, changes, grads = inputs
        written = _source_changes(block, clean["attn"], changes)
        start = 1 + block.index[...] * width
        sources_SBTD = jax.lax.dynamic_update_slice_in_dim(sources_SBTD, written, start, 0)
        return sources_SBTD, product(sources_SBTD, _reader_grads(block, clean["resid"], grads))

    sources_SBTD = jnp.zeros(
        (1 + config.n_layers * width, *input_change_BTD.shape), input_change_BTD.dtype
    )
    sources_SBTD, scores_LBSR = jax.lax.scan(
        step, sources_SBTD.at[0].set(input_change_BTD), (net.blocks, clean, changes, grads)
    )
    scores_BSR = jnp.moveaxis(scores_LBSR, 0, 2).reshape(*scores_LBSR.shape[1:3], -1)
    return jnp.concatenate([scores_BSR, product(sources_SBTD, final_grad_BTD[None])], axis=-1)


def _source_changes(block: Block, attn_BTD: jax.Array, changes: Sites) -> jax.Array:
    """A layer's heads and MLP [H + 1, B, T, D]. A head's change passes through any output norm."""
    heads_HBTD = jnp.moveaxis(block.head_outputs(changes["z"]), 2, 0)
    through_norm: Callable = jax.linearize(block.attn_out_norm, attn_BTD)[1]
    return jnp.concatenate([jax.vmap(through_norm)(heads_HBTD), changes["mlp"][None]])


def _reader_grads(block: Block, resid_BTD: jax.Array, grads: Sites) -> jax.Array:
    """The gradient at the stream as each of a layer's readers sees it [3H + 1, B, T, D]."""
    through_norm = jax.vmap(jax.vjp(block.attn_in_norm, resid_BTD)[1])
    readers = []
    for site, linear in (("q", block.q), ("k", block.k), ("v", block.v)):
        weight_DHK = block.ungroup(block.split(linear.weight[...]))
        readers += through_norm(layers.weigh("bthk,dhk->hbtd", grads[site], weight_DHK))
    return jnp.concatenate([*readers, grads["mlp_in"][None]])
