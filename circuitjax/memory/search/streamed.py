"""Products of a few rows on a CPU, with the weight on the left.

A CPU repacks a product's right side on every call, and streams its left. For 32 rows, repacking a
layer's weights takes nearly as long as multiplying by them.
"""

import jax
from jax.typing import DTypeLike

from circuitjax.hardware.tuning import SearchTuning
from circuitjax.models import cost, layers
from circuitjax.models.block import Block
from circuitjax.models.layers import Linear
from circuitjax.parts.config import Config

# From this many rows, the side of the weight makes no difference.
MANY_ROWS = 256


def product(weight_YX: jax.Array, rows_NX: jax.Array) -> jax.Array:
    """Their products [..., N, Y]. The barriers keep XLA from swapping the sides."""
    rows_XN = jax.lax.optimization_barrier(rows_NX.mT)
    return jax.lax.optimization_barrier(layers.einsum("...yx,...xn->...yn", weight_YX, rows_XN)).mT


class _Streamed(Linear):
    """`weight` is [out, in], in float32. So only calling it is valid, and no other method."""

    def __call__(
        self, x: jax.Array, *, biased: bool = True, stored_as: DTypeLike | None = None
    ) -> jax.Array:
        y = product(self.weight[...], x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        return y + layers.widen(self.bias[...]) if biased and self.bias is not None else y


def copied_bytes(config: Config, tuned: SearchTuning) -> float:
    """The memory that transposed copies of all layers take, or 0 for a model that gets none."""
    size = config.n_layers * cost.layer_bytes(config, 1)
    return size if size <= tuned.max_copied_bytes else 0


@jax.jit
def copy(block: Block) -> Block:
    """The same layer, with transposed copies of its weights."""

    def turn(part: object) -> object:
        if not isinstance(part, Linear):
            return part
        return _Streamed(part.weight[...].T, None if part.bias is None else part.bias[...])

    return jax.tree.map(turn, block, is_leaf=lambda x: isinstance(x, Linear))
