"""Edge scores one tile of tokens at a time, which is the faster way on an accelerator.

For a tile, every source and every reader is built once at the stream's width, in the model's
`activation_dtype`, and they are multiplied once with a float32 sum. A tile is some whole examples,
or part of one long example. Its tokens are the rows N. A product's sum is over X, in Y pieces.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from circuitjax.methods.gradients import edge_ends
from circuitjax.methods.gradients.edge_ends import Context, Projection
from circuitjax.models import layers
from circuitjax.models.block import Sites
from circuitjax.models.rules import Rule
from circuitjax.models.transformer import Transformer

# The product of sources and readers has a small result and a very long sum. To fill the device, it
# is a batch of about this many products, each with a part of the sum.
_PRODUCTS = 16


def tile_shape(count: int, length: int, most_tokens: int) -> tuple[int, int]:
    """The examples and the positions in a tile. The tiles of a batch are as even as can be.

    >>> tile_shape(10, 32, most_tokens=256), tile_shape(10, 600, most_tokens=256)
    ((5, 32), (1, 200))
    """

    def even(size: int, most: int) -> int:
        return math.ceil(size / math.ceil(size / max(most, 1)))

    return even(count, most_tokens // length), even(length, most_tokens)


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
    tile_tokens: int,
) -> jax.Array:
    """The dense scores [B, S, R], or their sum over the batch. Non-edges hold arbitrary values."""
    config, (count, length, _) = net.config, input_change_BTD.shape
    examples, positions = tile_shape(count, length, tile_tokens)
    down, across = math.ceil(count / examples), math.ceil(length / positions)
    projections = {
        site: jax.vmap(functools.partial(edge_ends.projection, site=site))(net.blocks)
        for site in edge_ends.HEAD_INPUTS
    }
    changes = {**changes, "input": input_change_BTD[None]}
    grads = {**grads, "final": final_grad_BTD[None]}

    def add_tile(number: jax.Array, total_BSR: jax.Array) -> jax.Array:
        # The last tile of either axis is moved back to fit. What it then repeats counts as zero.
        new_example, new_position = number // across * examples, number % across * positions
        example = jnp.minimum(new_example, count - examples)
        position = jnp.minimum(new_position, length - positions)
        is_new_B = example + jnp.arange(examples) >= new_example
        is_new_T = position + jnp.arange(positions) >= new_position
        is_new_N = (is_new_B[:, None] & is_new_T).ravel()

        def rows(x_LBT: jax.Array) -> jax.Array:
            x_LBT = jax.lax.dynamic_slice_in_dim(x_LBT, example, examples, axis=1)
            x_LBT = jax.lax.dynamic_slice_in_dim(x_LBT, position, positions, axis=2)
            return jax.lax.collapse(x_LBT, 1, 3)

        def new_rows(x_LBT: jax.Array) -> jax.Array:
            return jnp.where(is_new_N.reshape(-1, *[1] * (x_LBT.ndim - 3)), rows(x_LBT), 0)

        ends = jax.tree.map(new_rows, changes), jax.tree.map(rows, grads)
        tile = jax.tree.map(rows, context), *ends
        scores_BSR = _score_tile(net, rule, projections, *tile, examples)
        if summed:
            return total_BSR + scores_BSR.sum(0)
        before_BSR = jax.lax.dynamic_slice_in_dim(total_BSR, example, examples)
        return jax.lax.dynamic_update_slice_in_dim(total_BSR, before_BSR + scores_BSR, example, 0)

    n_sources = 1 + config.n_layers * (config.n_heads + 1)
    n_readers = config.n_layers * (3 * config.n_heads + 1) + 1
    zeros_BSR = jnp.zeros((1 if summed else count, n_sources, n_readers), input_change_BTD.dtype)
    return jax.lax.fori_loop(0, down * across, add_tile, zeros_BSR)


def _score_tile(
    net: Transformer,
    rule: Rule,
    projections: Mapping[str, Projection],
    context: Context,
    changes: Sites,
    grads: Sites,
    examples: int,
) -> jax.Array:
    """The scores [examples, S, R], from arrays [L, N, ...]."""
    blocks, dtype, n_layers = net.blocks, net.blocks.activation_dtype, net.config.n_layers

    def each_layer(function: Callable[..., Any], *arrays: Any, **options: str) -> Any:
        return jax.vmap(functools.partial(function, rule=rule, **options))(blocks, *arrays)

    written = {site: changes[site] for site in ("z", "mlp")}
    written_LQND = each_layer(edge_ends.source_changes, context, written)
    sources_SND = jnp.concatenate(
        [changes["input"].astype(dtype), jax.lax.collapse(written_LQND, 0, 2)]
    )

    # One narrow product for each token serves the MLPs, the logits and each layer's norm.
    others = [grads["mlp_in"], grads["final"]]
    if net.config.input_norms:
        others.append(each_layer(edge_ends.scale_gradient, context))
    others_RND = jnp.concatenate([each.astype(dtype) for each in others])
    others_NSR = layers.weigh("snd,rnd->nsr", sources_SND, others_RND)
    mlps_BTSL, logits_BTS1, on_scales_BTSL = jnp.split(
        others_NSR.reshape(examples, -1, *others_NSR.shape[1:]), [n_layers, n_layers + 1], axis=-1
    )

    by_kind = []
    for site, (weight_LGDK, offset_LHK) in projections.items():
        grad_LNHK, along_LNH = each_layer(
            edge_ends.head_terms, offset_LHK, context, grads[site], site=site
        )
        scores_BSR = _multiply(sources_SND, _readers(grad_LNHK, weight_LGDK, dtype), examples)
        scores_BSLH = scores_BSR.reshape(*scores_BSR.shape[:2], n_layers, -1)
        if along_LNH is not None:
            along_LBTH = along_LNH.reshape(n_layers, examples, -1, along_LNH.shape[-1])
            scores_BSLH += layers.einsum("btsl,lbth->bslh", on_scales_BTSL, along_LBTH)
        by_kind.append(scores_BSLH)
    layers_BSLQ = jnp.concatenate([*by_kind, mlps_BTSL.sum(1)[..., None]], axis=-1)
    return jnp.concatenate([jax.lax.collapse(layers_BSLQ, 2, 4), logits_BTS1.sum(1)], axis=-1)


def _readers(grad_LNHK: jax.Array, weight_LGDK: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """The q, k or v reader of every head [L x H, N, D], short of the term of the norm's scale."""
    n_layers, n_groups, d_model, d_head = weight_LGDK.shape
    grad_LGNK = grad_LNHK.swapaxes(1, 2).reshape(n_layers, n_groups, -1, d_head)
    readers_LGND = layers.weigh("lgnk,lgdk->lgnd", grad_LGNK, weight_LGDK, dtype)
    return readers_LGND.reshape(-1, grad_LNHK.shape[1], d_model)


def _multiply(sources_SND: jax.Array, readers_RND: jax.Array, examples: int) -> jax.Array:
    """The sum over each example's positions and the stream's width: [examples, S, R]."""
    parts = math.gcd(sources_SND.shape[-1], 1 << (max(_PRODUCTS // examples, 1).bit_length() - 1))
    sources_SYX, readers_RYX = (
        x.reshape(len(x), examples * parts, -1) for x in (sources_SND, readers_RND)
    )
    products_YSR = layers.weigh("syx,ryx->ysr", sources_SYX, readers_RYX)
    return products_YSR.reshape(examples, parts, *products_YSR.shape[1:]).sum(1)
