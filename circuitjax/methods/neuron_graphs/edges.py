"""Edge weights: one end of each edge is carried through frozen attention to meet the other.

Going up, a source reaches only later layers and positions; going down, a target reaches only
earlier ones. A short prompt's neurons are mostly at its last position, where going up takes one row
of each product. A long prompt has more tokens than neurons, and each would have to go up.

A node's rows are the positions that it reaches. They are packed end to end with other nodes', so
that one kernel computes little padding. Axes: Y is a group of N rows of one prompt, Z is a span of
those rows, X is a node that uses the span, and R is a node at the edges' other end.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware import sharding, threads
from circuitjax.methods.neuron_graphs import linear
from circuitjax.methods.neuron_graphs.linear import Ends, Frozen, Linearized
from circuitjax.models import layers
from circuitjax.models.transformer import Transformer
from circuitjax.passes.batching import chunks
from circuitjax.tasks.tokens import Array

_MET_AT_ONCE = 32  # Nodes of one depth whose products with a group are taken together.
_ROWS_A_SPAN = 32  # With more, picking each span's one row costs less than a product with all.
_OPEN_GROUPS = 3  # A span goes into one of the latest groups, if it has room.


class Shape(NamedTuple):
    """The sizes of a chunk: Y, N, Z and X."""

    groups: int
    rows: int
    spans: int
    members: int


class Chunk(NamedTuple):
    """The groups of one kernel call. A span of no width is padding."""

    prompt: Array  # [Y]
    start: Array  # [Y, Z]: the span's first position.
    width: Array  # [Y, Z]
    members: Array  # [Y, Z, X]: indices of sources if they go up, and else of targets.


class Carried(NamedTuple):
    """One prompt's sources or targets, on the host."""

    nodes: np.ndarray  # Their indices in the kernel's `Ends`.
    layers: np.ndarray  # How many attention layers each has to pass.
    rows: np.ndarray  # How many positions each reaches.
    length: int  # The prompt's tokens.


def is_upward_cheaper(sources: Sequence[Carried], targets: Sequence[Carried]) -> bool:
    """Whether the sources take fewer rows through all their layers than the targets do."""
    upward, downward = (sum(x.layers @ x.rows for x in ends) for ends in (sources, targets))
    return bool(upward <= downward)


def make_chunks(prompts: Sequence[Carried], shape: Shape, *, upward: bool) -> list[Chunk]:
    """Packs all nodes. A chunk runs the layers of its farthest one, so alike ones go together."""
    groups = []
    for row, each in enumerate(prompts):
        widest = np.lexsort((-each.layers, -each.rows))
        spans_ZX = np.r_[widest, widest[-1:].repeat(-len(widest) % shape.members)]
        spans_ZX = spans_ZX.reshape(-1, shape.members)
        spans_ZX = spans_ZX[np.argsort(-each.layers[spans_ZX].max(1), kind="stable")]
        width_Z = each.rows[spans_ZX].max(1)
        for taken in _packed(width_Z.tolist(), shape):
            own_ZX = spans_ZX[np.resize(taken, shape.spans)]
            own_Z = np.r_[width_Z[taken], np.zeros(shape.spans - len(taken), int)]
            start_Z = each.length - own_Z if upward else np.zeros_like(own_Z)
            groups.append((each.layers[own_ZX].max(), row, start_Z, own_Z, each.nodes[own_ZX]))
    groups.sort(key=lambda group: -group[0])
    groups += groups[-1:] * (-len(groups) % shape.groups)
    columns = (list(zip(*part, strict=True))[1:] for part in chunks(groups, shape.groups))
    return [Chunk(*(np.array(column, np.int32) for column in each)) for each in columns]


def _packed(widths: Sequence[int], shape: Shape) -> list[list[int]]:
    """The spans of each group, nearly in the given order.

    >>> _packed([3, 3, 1, 1, 1], Shape(groups=1, rows=5, spans=2, members=1))
    [[0, 2], [1, 3], [4]]
    """
    groups: list[list[int]] = []
    free: list[int] = []
    for span, width in enumerate(widths):
        latest = range(len(groups))[-_OPEN_GROUPS:]
        fitting = (i for i in latest if free[i] >= width and len(groups[i]) < shape.spans)
        if (place := next(fitting, len(groups))) == len(groups):
            groups.append([])
            free.append(shape.rows)
        groups[place].append(span)
        free[place] -= width
    return groups


@sharding.on_each_replica("linearized", "chunk", static=("rows", "upward"))
def edge_weights(
    net: Transformer,
    linearized: Linearized,
    chunk: Chunk,
    until: jax.Array | None = None,
    skips: jax.Array | None = None,
    *,
    rows: int,
    upward: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """[Y, R, Z, X]: each member's edge with every node of the other kind.

    Members that go only `until` some depth meet no node beyond it, and their rows [Y, N, X, D]
    there are the second result. `skips` [L, D, D] are the matrices of any skip terms.

    Two neurons of one layer may get a weight too. They have no edge, and the caller drops it.
    """
    frozen, sources, targets = linearized
    carried, others = (sources, targets) if upward else (targets, sources)
    n_layers, groups_Y1 = net.config.n_layers, jnp.arange(len(chunk.prompt))[:, None]
    end_YZ = chunk.width.cumsum(1)
    span_YN = (jnp.arange(rows)[:, None] >= end_YZ[:, None]).sum(-1)
    is_real_YN = span_YN < end_YZ.shape[1]
    spans = groups_Y1, jnp.where(is_real_YN, span_YN, 0)
    first_row_YZ = end_YZ - chunk.width
    position_YN = is_real_YN * (jnp.arange(rows) + (chunk.start - first_row_YZ)[spans])
    own = jax.tree.map(
        lambda x_BE: x_BE[chunk.prompt[:, None, None], chunk.members[spans]], carried
    )
    is_own_row_YNX = is_real_YN[..., None] & (own.position == position_YN[..., None])

    def arrive(depth: jax.Array, parts_YNXD: jax.Array, weights_YRZX: jax.Array) -> tuple:
        joins_YNX1 = (is_own_row_YNX & (own.depth == depth))[..., None]
        parts_YNXD = jnp.where(joins_YNX1, own.vector, parts_YNXD)
        return parts_YNXD, _meet(others, chunk, depth, parts_YNXD, weights_YRZX)

    def step(left: jax.Array, state: tuple) -> tuple:
        """`left` counts up to 0, from minus the depth that is still to pass."""
        depth = end + left if upward else end - left
        parts_YNXD, weights_YRZX = arrive(depth, *state)
        layer, stage = jnp.divmod(depth if upward else depth - 1, stages)
        packed = _at_rows(frozen, layer, chunk.prompt, position_YN, span_YN)

        def attend(x_YNXD: jax.Array) -> jax.Array:
            return linear.attend(net.layer(layer), packed, x_YNXD, biased=False)

        def through(linear_map: Callable[[jax.Array], jax.Array]) -> jax.Array:
            if upward:
                return linear_map(parts_YNXD)
            return jax.vjp(linear_map, parts_YNXD)[1](parts_YNXD)[0]

        maps = [attend]
        if skips is not None:
            maps.append(lambda x_YNXD: linear.skip(skips[layer], packed, x_YNXD))
        if stages == 1:
            return parts_YNXD + sum(map(through, maps)), weights_YRZX
        branches = [functools.partial(through, each) for each in maps]
        return parts_YNXD + jax.lax.switch(stage, branches), weights_YRZX

    stages = linear.stages(net.config, skips)
    end = jnp.array(stages * n_layers * upward) if until is None else until
    farthest = sharding.max_over_replicas((end - own.depth if upward else own.depth - end).max())
    shape = len(groups_Y1), others.depth.shape[1], *chunk.members.shape[1:]
    state = jnp.zeros_like(own.vector), jnp.zeros(shape, own.vector.dtype)
    parts_YNXD, weights_YRZX = arrive(end, *jax.lax.fori_loop(-farthest, 0, step, state))
    return weights_YRZX, None if until is None else parts_YNXD


def run_chunks(
    net: Transformer, linearized: Linearized, made: Sequence[list[Chunk]], *rest: Any, **how: Any
) -> Iterator[tuple[int, Chunk, Any]]:
    """`edge_weights` of each replica's chunks: the replica, the chunk and its fetched result."""
    mesh = sharding.mesh_of(net)

    def calls() -> Iterator[tuple[Sequence[Chunk | None], Any]]:
        for parts in itertools.zip_longest(*made):  # One chunk, or none, for each replica.
            spare = next(filter(None, parts))
            chunk = sharding.scatter(mesh, [part or spare for part in parts])
            yield parts, edge_weights(net, linearized, chunk, *rest, **how)

    for parts, outputs in threads.queued(calls(), net.tuning.queued_calls):
        each = enumerate(zip(parts, sharding.gather(mesh, outputs), strict=False))
        yield from ((replica, part, found) for replica, (part, found) in each if part)


def _at_rows(
    frozen: Frozen,
    layer: jax.Array,
    prompt_Y: jax.Array,
    position_YN: jax.Array,
    span_YN: jax.Array,
) -> Frozen:
    """One layer's constants for packed rows, each of which attends only within its span."""

    def of_group(prompt: jax.Array, position_N: jax.Array, span_N: jax.Array) -> Frozen:
        pattern_HTT, *scales = jax.tree.map(lambda x_LB: x_LB[layer, prompt], frozen)
        pattern_HNN = pattern_HTT[:, position_N][:, :, position_N] * (span_N[:, None] == span_N)
        return Frozen(pattern_HNN, *jax.tree.map(lambda x_T1: x_T1[position_N], scales))

    return jax.vmap(of_group)(prompt_Y, position_YN, span_YN)


def _meet(
    others: Ends, chunk: Chunk, depth: jax.Array, parts_YNXD: jax.Array, weights_YRZX: jax.Array
) -> jax.Array:
    """Fills in the weights of the other ends that are at this depth."""
    depth_YR, first_row_Y1Z = (
        others.depth[chunk.prompt],
        (chunk.width.cumsum(1) - chunk.width)[:, None],
    )
    first_Y1, count_Y1 = (x.sum(1, keepdims=True) for x in (depth_YR < depth, depth_YR == depth))
    groups_Y1, beyond = jnp.arange(len(depth_YR))[:, None], depth_YR.shape[1]

    def some(turn: jax.Array, weights_YRZX: jax.Array) -> jax.Array:
        rank_R = turn * _MET_AT_ONCE + jnp.arange(_MET_AT_ONCE)
        index_YR = jnp.where(rank_R < count_Y1, first_Y1 + rank_R, beyond)
        places = chunk.prompt[:, None], jnp.minimum(index_YR, beyond - 1)
        offset_YRZ = others.position[places][..., None] - chunk.start[:, None]
        is_met_YRZ = (offset_YRZ >= 0) & (offset_YRZ < chunk.width[:, None])
        row_YRZ1 = (is_met_YRZ * (first_row_Y1Z + offset_YRZ))[..., None]
        if parts_YNXD.shape[1] > _ROWS_A_SPAN * chunk.width.shape[1]:
            met_YRZXD = parts_YNXD[groups_Y1[..., None], row_YRZ1[..., 0]]
            found_YRZX = (met_YRZXD * others.vector[places][:, :, None, None]).sum(-1)
        else:
            # With the rows on the right, a CPU would transpose them in every turn.
            products_YNXR = layers.einsum("ynxd,yrd->ynxr", parts_YNXD, others.vector[places])
            found_YRZX = jnp.take_along_axis(jnp.moveaxis(products_YNXR, 3, 1), row_YRZ1, axis=2)
        found_YRZX *= is_met_YRZ[..., None]
        return weights_YRZX.at[groups_Y1, index_YR].set(found_YRZX, mode="drop")

    turns = sharding.max_over_replicas(-(-count_Y1.max() // _MET_AT_ONCE))
    return jax.lax.fori_loop(0, turns, some, weights_YRZX)
