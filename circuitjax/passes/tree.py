"""Attention over the rows of a prefix tree, and the keys and values that a prefix leaves."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.models.block import Block, Function, Qkv
from circuitjax.models.transformer import Transformer
from circuitjax.passes.packing import Packed


class KeysAndValues(NamedTuple):
    """Finished keys and values [..., N, G, K]. The values are in the `activation_dtype`."""

    keys: jax.Array
    values: jax.Array


def take(table_N: jax.Array, rows: jax.Array, axis: int = 0) -> jax.Array:
    """Rows of a table along `axis`, by indices that are known to be in range."""
    index = (slice(None),) * (axis % table_N.ndim) + (rows,)
    return table_N.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Tree:
    """Attention among packed rows [..., N, D]. Given `only` [A], just those rows are computed."""

    packed: Packed
    only: jax.Array | None = None

    @property
    def tokens(self) -> jax.Array:
        return self.packed.tokens

    def query_rows(self, resid_D: jax.Array) -> jax.Array:
        return resid_D if self.only is None else take(resid_D, self.only, axis=-2)

    def attend(self, block: Block, raw: Qkv, edit_pattern: Function | None = None) -> jax.Array:
        packed, length = self.packed, self.packed.rows.shape[1]
        positions_T, cached = jnp.arange(length), self.finished(block, *raw[1:])
        if self.only is not None:
            positions_A = take(packed.positions, self.only)
            seen_AU = take(packed.rows, take(packed.cells, self.only) // length)
            q_A1HK = block.queries(raw[0], positions_A)[..., None, :, :]
            qkv = q_A1HK, take(cached.keys, seen_AU, -3), take(cached.values, seen_AU, -3)
            return block.attend(qkv, positions_A[:, None], positions_T, edit_pattern)[..., 0, :, :]
        q_NHK = block.queries(raw[0], packed.positions)
        q, k, v = (take(x, packed.rows, axis=-3) for x in (q_NHK, *cached))
        z_BTHK = block.attend((q, k, v), positions_T, positions_T, edit_pattern)
        return take(jax.lax.collapse(z_BTHK, z_BTHK.ndim - 4, z_BTHK.ndim - 2), packed.cells, -3)

    def finished(self, block: Block, k_NGK: jax.Array, v_NGK: jax.Array) -> KeysAndValues:
        """Raw keys and values, as attention multiplies them."""
        k_NGK = block.keys(k_NGK, self.packed.positions)
        return KeysAndValues(k_NGK, v_NGK.astype(block.activation_dtype))


def keys_and_values(net: Transformer, packed: Packed) -> KeysAndValues:
    """What later positions need of these rows, for every layer [L, N, G, K]."""
    rows, last = Tree(packed), net.last_layer

    def run(resid_ND: jax.Array, index: jax.Array, is_last: bool) -> tuple:
        block = net.layer(index)
        out_ND, sites = block.run(resid_ND, rows, record=("k", "v"))
        # Nothing reads the last layer's output, so the compiler drops the work for it.
        return resid_ND if is_last else out_ND, rows.finished(block, sites["k"], sites["v"])

    def step(resid_ND: jax.Array, index: jax.Array) -> tuple[jax.Array, KeysAndValues]:
        branches = (functools.partial(run, is_last=is_last) for is_last in (True, False))
        return jax.lax.cond(index == last, *branches, resid_ND, index)

    return jax.lax.scan(step, net.embed(packed.tokens, packed.positions), jnp.arange(last + 1))[1]
