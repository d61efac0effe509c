"""Dense edge scores [B, S, R] to the row that is kept for each example, inside a kernel.

The dense scores have a k and a v reader for each query head.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from circuitjax.parts.graph import Graph
from circuitjax.tasks.tokens import Array


class EdgeScores(struct.PyTreeNode):
    """The score of each edge of a graph, in the order of its names."""

    places: Array  # [E]: each edge's index in the graph's flattened [S, R].
    graph: Graph = struct.field(pytree_node=False)

    @classmethod
    def of(cls, graph: Graph) -> "EdgeScores":
        places_E = np.ravel_multi_index(graph.edges, (graph.n_sources, graph.n_readers))
        return cls(places_E.astype(np.int32), graph)

    def __call__(self, dense_BSR: jax.Array) -> jax.Array:
        return _share_kv(self.graph, dense_BSR).reshape(len(dense_BSR), -1)[:, self.places]


class OutgoingMagnitudes(struct.PyTreeNode):
    """For each node, the sum of |score| over its outgoing edges in a graph."""

    is_edge: Array  # [S, R]
    graph: Graph = struct.field(pytree_node=False)

    @classmethod
    def of(cls, graph: Graph) -> "OutgoingMagnitudes":
        is_edge_SR = np.zeros((graph.n_sources, graph.n_readers), bool)
        is_edge_SR[graph.edges] = True
        return cls(is_edge_SR, graph)

    def __call__(self, dense_BSR: jax.Array) -> jax.Array:
        return jnp.abs(_share_kv(self.graph, dense_BSR)).sum(-1, where=self.is_edge)[:, 1:]


def _share_kv(graph: Graph, dense_BSR: jax.Array) -> jax.Array:
    """Sums the k and v readers of the query heads that share a reader in `graph`."""
    heads, leading = graph.n_heads, dense_BSR.shape[:2]
    if graph.n_kv_readers == heads:
        return dense_BSR
    layers_BSLQ = dense_BSR[..., :-1].reshape(*leading, graph.n_layers, -1)
    q_BSLH, kv_BSLQ, mlp_BSL1 = jnp.split(layers_BSLQ, [heads, 3 * heads], axis=-1)
    kv_BSLQ = kv_BSLQ.reshape(*leading, graph.n_layers, 2 * graph.n_kv_readers, -1).sum(-1)
    layers_BSR = jnp.concatenate([q_BSLH, kv_BSLQ, mlp_BSL1], axis=-1).reshape(*leading, -1)
    return jnp.concatenate([layers_BSR, dense_BSR[..., -1:]], axis=-1)
