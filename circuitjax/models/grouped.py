"""Products in which each row takes the matrix of its own expert, and no other is computed.

`jax.lax.ragged_dot` means the same, but on a CPU it multiplies every row by every matrix. Here the
rows are sorted by expert, and a loop takes each expert's rows in tiles of one size.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from circuitjax.hardware import sharding
from circuitjax.models import layers

_NO_ROW = 2**30  # It is out of bounds, so it reads zeros and writes nothing.


class Groups(struct.PyTreeNode):
    """The work of one product, sorted by expert.

    Attributes:
      bounds: [E + 1]: where each expert's entries start in `sources` and `targets`.
      n_tiles: [E]: how many tiles each expert takes.
      sources: The row of the input that each entry reads.
      targets: The row of the result that it is added to.
      size: The rows of a tile.
    """

    layer: jax.Array
    bounds: jax.Array
    n_tiles: jax.Array
    sources: jax.Array
    targets: jax.Array
    size: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, experts_N: jax.Array, layer: jax.Array, n_experts: int, usual: float) -> "Groups":
        """Takes each row to the same row. A row whose expert is `n_experts` is left out.

        An expert has about `usual` rows. Larger tiles have more padding, and smaller ones read the
        matrix more often, so the best size grows as the root of that.
        """
        size = 16 * math.ceil(math.sqrt(usual) / 4) if usual > 1 else 4
        rows_E, order_N = jnp.bincount(experts_N, length=n_experts + 1)[:-1], experts_N.argsort()
        n_tiles_E = sharding.max_over_replicas(-(-rows_E // size))
        groups = cls(layer, jnp.append(0, rows_E.cumsum()), n_tiles_E, order_N, order_N, size)
        return jax.tree.map(lambda x: checkpoint_name(x, layers.KEPT), groups)

    def over_experts(self, step: Callable, total: jax.Array) -> jax.Array:
        """Applies `step(expert, total)` for each expert that has rows."""
        used_E, count = (self.n_tiles == 0).argsort(), (self.n_tiles > 0).sum()
        return jax.lax.fori_loop(0, count, lambda turn, x: step(used_E[turn], x), total)

    def over_tiles(self, expert: jax.Array, step: Callable, total: jax.Array) -> jax.Array:
        """Applies `step(sources, targets, total)` for each of an expert's tiles."""

        def one(tile: jax.Array, total: jax.Array) -> jax.Array:
            at_Y = self.bounds[expert] + tile * self.size + jnp.arange(self.size)
            is_own_Y, sides = at_Y < self.bounds[expert + 1], (self.sources, self.targets)
            return step(*(jnp.where(is_own_Y, rows_N[at_Y], _NO_ROW) for rows_N in sides), total)

        return jax.lax.fori_loop(0, self.n_tiles[expert], one, total)


class Form(NamedTuple):
    """What a product is compiled for: its result's rows, and how it uses a matrix."""

    n_rows: int
    dtype: DTypeLike
    is_transposed: bool = False


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def product(form: Form, x_N: jax.Array, stack_LE: jax.Array, groups: Groups) -> jax.Array:
    """result[target] += x[source] @ its expert's matrix, for each entry of the groups.

    The stack holds every layer, since a loop would need a copy of any slice of it.
    """
    spec = "nx,yx->ny" if form.is_transposed else "nx,xy->ny"

    @jax.custom_batching.sequential_vmap  # Batched loops would copy their results at every turn.
    def loop(x_N: jax.Array, stack_LE: jax.Array, groups: Groups) -> jax.Array:
        def of_expert(expert: jax.Array, total_N: jax.Array) -> jax.Array:
            # Without the barrier, a CPU would widen a whole bfloat16 stack before the loop.
            own_LE, expert = jax.lax.optimization_barrier((stack_LE, expert))
            matrix = own_LE[groups.layer, expert].astype(form.dtype)

            def add(sources_Y: jax.Array, targets_Y: jax.Array, total_N: jax.Array) -> jax.Array:
                rows_Y = layers.weigh(spec, _rows(x_N, sources_Y), matrix)
                return total_N.at[targets_Y].add(rows_Y, mode="drop")

            return groups.over_tiles(expert, add, total_N)

        shape = form.n_rows, stack_LE.shape[-2 if form.is_transposed else -1]
        return groups.over_experts(of_expert, jnp.zeros(shape, x_N.dtype))

    return loop(x_N, stack_LE, groups)


def _backward(form: Form, saved: tuple, grad_N: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    """JAX cannot reverse a loop of unknown length. The compiler drops a gradient that is unused."""
    x_N, stack_LE, groups = saved

    def of_expert(expert: jax.Array, total_LE: jax.Array) -> jax.Array:
        def add(sources_Y: jax.Array, targets_Y: jax.Array, total_LE: jax.Array) -> jax.Array:
            spec = "nx,ny->yx" if form.is_transposed else "nx,ny->xy"
            matrix = layers.einsum(spec, _rows(x_N, sources_Y), _rows(grad_N, targets_Y))
            return total_LE.at[groups.layer, expert].add(matrix.astype(total_LE.dtype))

        return groups.over_tiles(expert, add, total_LE)

    back = groups.replace(sources=groups.targets, targets=groups.sources)
    return (
        product(Form(len(x_N), form.dtype, not form.is_transposed), grad_N, stack_LE, back),
        groups.over_experts(of_expert, jnp.zeros_like(stack_LE)),
        None,
    )


product.defvjp(lambda form, *operands: (product(form, *operands), operands), _backward)


def _rows(x_N: jax.Array, rows_Y: jax.Array) -> jax.Array:
    return jnp.take(x_N, rows_Y, axis=0, mode="fill", fill_value=0)
