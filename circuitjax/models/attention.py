"""The two products of attention. Consecutive query heads share a kv head."""

import jax
from jax.typing import DTypeLike

from circuitjax.models import layers


def match_keys(q_THK: jax.Array, k_UGK: jax.Array) -> jax.Array:
    """Query-key products [..., H, T, U], in float32 or better whatever the weights' dtype.

    They reach 100,000 in Pythia, where bfloat16's rounding would swamp their differences.
    """
    *batch, n_queries, n_heads, width = q_THK.shape
    q_TGJK = layers.widen(q_THK).reshape(*batch, n_queries, k_UGK.shape[-2], -1, width)
    products = layers.einsum("...tgjk,...ugk->...gjtu", q_TGJK, layers.widen(k_UGK))
    return products.reshape(*products.shape[:-4], n_heads, n_queries, -1)


def mix_values(pattern_HTU: jax.Array, v_UGK: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Attention-weighted values [..., T, H, K], multiplied in `dtype` and rounded to it."""
    *batch, n_heads, n_queries, n_keys = pattern_HTU.shape
    pattern_GJTU = pattern_HTU.astype(dtype).reshape(*batch, v_UGK.shape[-2], -1, n_queries, n_keys)
    z_TGJK = layers.weigh("...gjtu,...ugk->...tgjk", pattern_GJTU, v_UGK.astype(dtype), dtype)
    return layers.widen(z_TGJK.reshape(*z_TGJK.shape[:-3], n_heads, -1))
