"""A head's attention from one span to another, as a link that a mask can remove.

A removed link's share of z, the sum of pattern times value over the source span's tokens, is taken
out and the baseline's share is put in its place. The pattern's rows are not renormalised.
"""

import jax
import jax.numpy as jnp

from circuitjax.models import layers
from circuitjax.models.block import Block, Qkv
from circuitjax.parts.kinds import Edges
from circuitjax.passes.suffix import SuffixPass
from circuitjax.tasks.places import Places


def kept_links(parts: Edges, places: Places, keep_E: jax.Array) -> jax.Array:
    """[L, source cell, destination cell, H]. Any of a link's q, k and v edges keeps it.

    Attention within a span is always kept.
    """
    count = len(parts.places)
    kept_XLH = 1 - (1 - keep_E[count * parts.per_place :].reshape(parts.link_shape)).prod(-1)
    kept_XYLH = jnp.zeros((count, count, *kept_XLH.shape[1:]), keep_E.dtype)
    kept_XYLH = places.by_cell(kept_XYLH.at[*parts.span_pairs.T].set(kept_XLH), jnp)
    kept_YXLH = places.by_cell(kept_XYLH.swapaxes(0, 1), jnp)
    is_within_YX11 = jnp.eye(places.n_cells, dtype=bool)[..., None, None]
    return jnp.where(is_within_YX11, 1, kept_YXLH).transpose(2, 1, 0, 3)


def shares(run: SuffixPass, block: Block, raw: Qkv, n_cells: int) -> jax.Array:
    """Each source cell's share of z: [B, T, cells, H, K]."""
    q, k, v = map(layers.widen, raw)
    (q, k, v), query_at, key_at = run.finished(block, (q, k, v))
    pattern_BHTU = block.pattern(q, k, query_at, key_at)
    v_BUHK = layers.widen(block.ungroup(v))
    v_BUXHK = jax.nn.one_hot(run.batch.places, n_cells)[..., None, None] * v_BUHK[:, :, None]
    return layers.einsum("bhtu,buxhk->btxhk", pattern_BHTU, v_BUXHK)


def attend(
    run: SuffixPass, block: Block, raw: Qkv, kept_XYH: jax.Array, other_BTXHK: jax.Array
) -> jax.Array:
    """z [B, T, H, K] under one layer's `kept_links`, given the baseline's `shares`."""
    sources_BU = run.batch.places
    kept_BTXH = jnp.moveaxis(kept_XYH[:, run.batch.in_suffix(sources_BU)], 0, 2)
    kept_BHTU = jax.vmap(lambda kept_TXH, at_U: kept_TXH[:, at_U])(kept_BTXH, sources_BU)
    kept_BHTU = jnp.moveaxis(kept_BHTU, -1, 1)
    z_BTHK = run.attend(block, raw, lambda pattern_BHTU: pattern_BHTU * kept_BHTU)
    return z_BTHK + ((1 - kept_BTXH[..., None]) * other_BTXHK).sum(2)
