"""The tokens of padded sequences [B, T] as rows [N], so that weights multiply no padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from circuitjax.models.block import Block
from circuitjax.models.layers import Linear
from circuitjax.passes.tree import take
from circuitjax.tasks.tokens import Array, padded


class Unpadded(NamedTuple):
    """Padding repeats a real token, since a user's edit may not be finite on other values."""

    rows: Array  # [B, T]: each position's row.
    cells: Array  # [N]: each row's index in the flattened [B, T].

    @classmethod
    def of(cls, lengths: Sequence[int], length: int, n_rows: int) -> "Unpadded":
        """For sequences of these lengths, which are padded to `length`.

        >>> [each.tolist() for each in Unpadded.of([2, 1], length=3, n_rows=4)]
        [[[0, 1, 1], [2, 2, 2]], [0, 1, 3, 0]]
        """
        is_token_BT = np.arange(length) < np.array(lengths)[:, None]
        rows_BT = is_token_BT.cumsum(dtype=np.int32).reshape(is_token_BT.shape) - 1
        return cls(rows_BT, padded([np.flatnonzero(is_token_BT)], (1, n_rows))[0])

    def packed(self, x_BT: jax.Array) -> jax.Array:
        return take(jax.lax.collapse(x_BT, 0, 2), self.cells)

    def unpacked(self, x_N: jax.Array) -> jax.Array:
        return take(x_N, self.rows)

    def around_products(self, block: Block) -> Block:
        """The same layer, which packs the input of each projection and unpacks its output."""
        return jax.tree.map(
            lambda part: _OnRows(part, self) if isinstance(part, Linear) else part,
            block,
            is_leaf=lambda part: isinstance(part, Linear),
        )


class _OnRows(Linear):
    def __init__(self, linear: Linear, tokens: Unpadded) -> None:
        self.weight, self.bias, self.tokens = linear.weight, nnx.data(linear.bias), nnx.data(tokens)

    def __call__(self, x: jax.Array, **options: Any) -> jax.Array:
        return self.tokens.unpacked(super().__call__(self.tokens.packed(x), **options))
