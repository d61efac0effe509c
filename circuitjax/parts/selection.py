"""Sets of edges as graphs: which are connected, and how one grows from the logits."""

import heapq
from typing import NamedTuple

import numpy as np

from circuitjax.parts.graph import Graph


def live_nodes(graph: Graph, keep_E: np.ndarray) -> np.ndarray:
    """The sources [S] that have both an edge in and an edge out. The input needs none in."""
    sources_E, readers_E = graph.edges
    readers, nodes = _inputs(graph)
    is_fed_R = np.bincount(readers_E[keep_E], minlength=graph.n_readers) > 0
    is_fed_S = np.bincount(nodes, is_fed_R[readers], graph.n_sources) > 0
    is_fed_S[0] = True
    return is_fed_S & (np.bincount(sources_E[keep_E], minlength=graph.n_sources) > 0)


def between(graph: Graph, nodes_S: np.ndarray) -> np.ndarray:
    """The edges [E] from these sources to them or to the logits."""
    readers, nodes = _inputs(graph)
    counts_R = np.append(np.bincount(readers, nodes_S[nodes]), 1)
    return nodes_S[graph.edges[0]] & (counts_R > 0)[graph.edges[1]]


class Wiring(NamedTuple):
    """A mask's entries as arcs between vertices: the sources and the readers, at each place.

    Attributes:
      arcs: [2, E]: the vertex that each entry leaves, and the one that it enters.
      fixed: [2, X]: the arcs that no mask removes, such as those from a reader to its node.
      inputs: The input's vertex at each place.
      logits: The logits' vertex at each place.
    """

    arcs: np.ndarray
    fixed: np.ndarray
    inputs: np.ndarray
    logits: np.ndarray

    @classmethod
    def of(cls, graph: Graph, n_places: int, span_pairs: np.ndarray) -> "Wiring":
        """With no `span_pairs`, a head at any place reads the keys and values of every place."""
        width = graph.n_sources + graph.n_readers
        starts_P = width * np.arange(n_places)

        def at_each_place(tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
            return (np.stack([tails, heads])[:, None] + starts_P[:, None]).reshape(2, -1)

        (sources_E, readers_E), (readers, nodes) = graph.edges, _inputs(graph)
        readers = graph.n_sources + readers
        arcs = [at_each_place(sources_E, graph.n_sources + readers_E)]
        fixed = [at_each_place(readers, nodes)]
        readers_LH3, nodes_LH3 = (
            x.reshape(graph.n_layers, -1)[:, :-1].reshape(graph.n_layers, 3, -1).swapaxes(1, 2)
            for x in (readers, nodes)
        )
        for source, destination in starts_P[span_pairs]:
            ends = readers_LH3 + np.array([destination, source, source]), nodes_LH3 + destination
            arcs.append(np.reshape(ends, (2, -1)))
        if not len(span_pairs):  # Through one more vertex for each head, after all the places'.
            keys, heads = at_each_place(readers_LH3[..., 1:].ravel(), nodes_LH3[..., 1:].ravel())
            anywhere = n_places * width + heads % width
            fixed += [np.stack([keys, anywhere]), np.stack([anywhere, heads])]
        return cls(np.hstack(arcs), np.hstack(fixed), starts_P, starts_P + width - 1)

    def connected(self, keep_E: np.ndarray) -> np.ndarray:
        """The kept entries that lie on a path from the input to the logits."""
        arcs = np.hstack([self.arcs[:, keep_E], self.fixed])
        is_fed, is_read = self._reached(arcs, self.inputs), self._reached(arcs[::-1], self.logits)
        return keep_E & is_fed[self.arcs[0]] & is_read[self.arcs[1]]

    def grow(self, order_E: np.ndarray, size: int) -> np.ndarray:
        """`size` entries, each the first in `order_E` into the logits or a node reached."""
        tails_E, heads_E = self.arcs[:, order_E]
        ranks_into, fixed_into = (grouped(x, self._size) for x in (heads_E, self.fixed[1]))
        keep_E, is_reached = np.zeros(len(order_E), bool), np.zeros(self._size, bool)
        waiting: list[int] = []

        def reach(vertex: int) -> None:
            if not is_reached[vertex]:
                is_reached[vertex] = True
                for rank in ranks_into[vertex].tolist():
                    heapq.heappush(waiting, rank)
                for earlier in self.fixed[0, fixed_into[vertex]]:
                    reach(earlier)

        for vertex in self.logits:
            reach(vertex)
        for _ in range(size):
            rank = heapq.heappop(waiting)
            keep_E[order_E[rank]] = True
            reach(tails_E[rank])
        return keep_E

    @property
    def _size(self) -> int:
        return max(self.fixed.max(), self.logits.max()) + 1

    def _reached(self, arcs: np.ndarray, starts: np.ndarray) -> np.ndarray:
        is_reached = np.zeros(self._size, bool)
        is_reached[starts] = True
        while (is_next := is_reached[arcs[0]]).any():
            is_reached[arcs[1, is_next]] = True
            arcs = arcs[:, ~is_next]
        return is_reached


def grouped(labels: np.ndarray, count: int = 0) -> list[np.ndarray]:
    """The indices that have each label, from 0 up to the largest or to `count` - 1."""
    ends = np.bincount(labels, minlength=count).cumsum()
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])


def _inputs(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Every reader but the logits, paired with each source that it is an input of."""
    groups = graph.nodes_of_readers
    return np.arange(len(groups)).repeat([*map(len, groups)]), np.concatenate(groups)
