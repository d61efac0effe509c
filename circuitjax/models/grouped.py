"""Products in which each row takes the matrix of its own expert, and no other is computed.

`jax.lax.ragged_dot` means the same, but on a CPU it multiplies every row by every matrix. Here the
rows are sorted by expert and cut into tiles, and a loop takes one tile and one matrix at a time.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from circuitjax.hardware import sharding
from circuitjax.models import layers

_NO_ROW = 2**30


class Tiles(NamedTuple):
    """The work of one product: X tiles, each with Y places for rows.

    Attributes:
      count: How many of the tiles are in use.
      matrices: [X, 2]: the layer and the expert of each tile.
      sources: [X, Y]: the row of the input that each place takes. An empty place is out of bounds.
      targets: [X, Y]: likewise, the row of the result that it is added to.
    """

    count: jax.Array
    matrices: jax.Array
    sources: jax.Array
    targets: jax.Array


def tiles_of(experts_N: jax.Array, layer: jax.Array, n_experts: int, usual: float) -> Tiles:
    """The tiles that take each row to the same row. A row whose expert is `n_experts` is left out.

    An expert has about `usual` rows. Larger tiles waste more places, and smaller ones read each
    matrix more often, so the best size grows as the root of that.
    """
    size = 16 * math.ceil(math.sqrt(usual) / 4) if usual > 1 else 4
    tile_X = jnp.arange(min(len(experts_N), len(experts_N) // size + n_experts))
    rows_E = jnp.bincount(experts_N, length=n_experts + 1)[:-1]
    tiles_E, ends_E = -(-rows_E // size), rows_E.cumsum()
    expert_X = (tile_X[:, None] >= tiles_E.cumsum()[:-1]).sum(1)
    first_X = (ends_E - rows_E - size * (tiles_E.cumsum() - tiles_E))[expert_X] + size * tile_X
    at_XY = first_X[:, None] + jnp.arange(size)
    rows_XY = jnp.where(at_XY < ends_E[expert_X, None], jnp.argsort(experts_N)[at_XY], _NO_ROW)
    matrices_X2 = jnp.column_stack([jnp.full_like(expert_X, layer), expert_X])
    tiles = Tiles(sharding.max_over_replicas(tiles_E.sum()), matrices_X2, rows_XY, rows_XY)
    return jax.tree.map(lambda x: checkpoint_name(x, layers.KEPT), tiles)


class Form(NamedTuple):
    """What a product is compiled for: its result's rows, and how it uses a matrix."""

    n_rows: int
    dtype: DTypeLike
    is_transposed: bool = False


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def product(form: Form, x_N: jax.Array, stack_LE: jax.Array, tiles: Tiles) -> jax.Array:
    """result[target] += x[source] @ its tile's matrix, for each place of each tile.

    The stack holds every layer, since a loop would need a copy of any slice of it.
    """
    spec = "nx,yx->ny" if form.is_transposed else "nx,xy->ny"

    @jax.custom_batching.sequential_vmap  # Batched loops would copy their results at every turn.
    def loop(x_N: jax.Array, stack_LE: jax.Array, tiles: Tiles) -> jax.Array:
        def add(tile: jax.Array, total_N: jax.Array) -> jax.Array:
            # Without the barrier, a CPU would widen a whole bfloat16 stack before the loop.
            own_LE, at_2 = jax.lax.optimization_barrier((stack_LE, tiles.matrices[tile]))
            matrix = own_LE[at_2[0], at_2[1]].astype(form.dtype)
            rows_Y = layers.weigh(spec, _rows(x_N, tiles.sources[tile]), matrix)
            return total_N.at[tiles.targets[tile]].add(rows_Y, mode="drop")

        shape = form.n_rows, stack_LE.shape[-2 if form.is_transposed else -1]
        return jax.lax.fori_loop(0, tiles.count, add, jnp.zeros(shape, x_N.dtype))

    return loop(x_N, stack_LE, tiles)


def _backward(form: Form, saved: tuple, grad_N: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    """JAX cannot reverse a loop of unknown length. The compiler drops a gradient that is unused."""
    x_N, stack_LE, tiles = saved

    def add(tile: jax.Array, total_LE: jax.Array) -> jax.Array:
        sides = _rows(x_N, tiles.sources[tile]), _rows(grad_N, tiles.targets[tile])
        matrix = layers.einsum("nx,ny->yx" if form.is_transposed else "nx,ny->xy", *sides)
        return total_LE.at[*tiles.matrices[tile]].add(matrix.astype(total_LE.dtype))

    back = tiles._replace(sources=tiles.targets, targets=tiles.sources)
    return (
        product(Form(len(x_N), form.dtype, not form.is_transposed), grad_N, stack_LE, back),
        jax.lax.fori_loop(0, tiles.count, add, jnp.zeros_like(stack_LE)),
        None,
    )


product.defvjp(lambda form, *operands: (product(form, *operands), operands), _backward)


def _rows(x_N: jax.Array, rows_Y: jax.Array) -> jax.Array:
    return jnp.take(x_N, rows_Y, axis=0, mode="fill", fill_value=0)
