"""Any site of a layer, as it is after the edits. Some are computed again from the layer's own."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from circuitjax.models.block import MASKED, Block, Function, Sites
from circuitjax.models.dictionaries.transcoder import NORMED, SCALED, input_of

# The sites of `Block.run` that each of the others is computed from.
_SOURCES = {
    **dict.fromkeys(("pre", SCALED, NORMED), ("mlp_in",)),
    **dict.fromkeys(("q_rot", "k_rot", "head_k_rot", "attn_logits", "pattern"), ("q", "k", "v")),
    **{f"head_{site}": (site,) for site in "kv"},
}


def read(
    kinds: Collection[str],
    block: Block,
    resid_D: jax.Array,
    attender: Any,
    edits: Mapping[str, Function],
    *rest: Any,
    **options: Any,
) -> tuple[jax.Array, Sites, Sites]:
    """What `Block.run` gives for these arguments, and the sites of those `kinds`.

    For a rotated site or a pattern, the attender must have `positions` and `finished`.
    """
    seen: dict[str, jax.Array] = {}

    def keep(site: str, value: jax.Array) -> jax.Array:
        return seen.setdefault(site, edits[site](value) if site in edits else value)

    def computed(kind: str) -> jax.Array:
        if kind.startswith("head_"):
            return block.ungroup(per_head(kind.removeprefix("head_")))
        if kind in ("k", "v", "k_rot"):  # Under edges, each query head has a copy of its own.
            x_HK, n_kv_heads = per_head(kind), block.config.n_kv_heads
            return x_HK.reshape(*x_HK.shape[:-2], n_kv_heads, -1, x_HK.shape[-1]).mean(-2)
        if kind == "pre":
            return block.pre_activations(seen["mlp_in"])
        if kind in (SCALED, NORMED):
            return input_of(block.mlp_in_norm, kind, seen["mlp_in"])
        if kind not in _SOURCES:
            return seen[kind]
        (q, k, _), *positions = attender.finished(block, (seen["q"], seen["k"], seen["v"]))
        if kind == "q_rot":
            return q
        logits_HTU = block.attention_logits(q, k, *positions)
        if kind == "pattern":
            return block.softmax(logits_HTU).swapaxes(-2, -3)
        return jnp.where(logits_HTU > MASKED, logits_HTU, 0).swapaxes(-2, -3)

    def per_head(kind: str) -> jax.Array:
        return block.keys(seen["k"], attender.positions) if kind == "k_rot" else seen[kind]

    kept = {s: functools.partial(keep, s) for kind in kinds for s in _SOURCES.get(kind, (kind,))}
    resid_D, recorded = block.run(resid_D, attender, {**edits, **kept}, *rest, **options)
    return resid_D, recorded, {kind: computed(kind) for kind in kinds}
