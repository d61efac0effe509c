"""The graph of heads and MLPs: its sources, its readers and which edges exist."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from circuitjax.parts.config import Config


@dataclasses.dataclass(frozen=True)
class Graph:
    """The dense [source, reader] tensor of a model, with EAP-IG's names and order.

    Sources are `input`, then each layer's heads and MLP. Readers are each layer's queries, keys,
    values and MLP, then `logits`.

    Attributes:
      n_kv_readers: The k (and v) readers of a layer: one for each query head or for each kv head.
      parallel: Whether a layer's MLP is blind to its heads.

    >>> graph = Graph(n_layers=12, n_heads=12, n_kv_readers=12, d_mlp=3072)
    >>> graph.n_edges, graph.readers[-2:]
    (32491, ['m11', 'logits'])
    """

    n_layers: int
    n_heads: int
    n_kv_readers: int
    d_mlp: int
    parallel: bool = False
    d_model: int = 0
    n_experts: int = 0

    @property
    def n_sources(self) -> int:
        return 1 + self.n_layers * (self.n_heads + 1)

    @property
    def n_readers(self) -> int:
        return self.n_layers * (self.n_heads + 2 * self.n_kv_readers + 1) + 1

    @property
    def n_edges(self) -> int:
        return len(self.edges[0])

    @property
    def shape(self) -> "Shape":
        return Shape(self.n_layers, self.n_heads, self.n_kv_readers, self.d_model, self.parallel)

    @property
    def readers(self) -> list[str]:
        """The name of each reader."""
        heads, kv_heads, names = range(self.n_heads), range(self.n_kv_readers), []
        kv = "h" if self.n_kv_readers == self.n_heads else "kv"
        for layer in range(self.n_layers):
            names += [f"a{layer}.h{head}<q>" for head in heads]
            names += [f"a{layer}.{kv}{head}<{kind}>" for kind in "kv" for head in kv_heads]
            names.append(f"m{layer}")
        return [*names, "logits"]

    @functools.cached_property
    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The source and the reader of every edge.

        Each layer has its attention edges (by source, then head, then q, k, v), then its MLP's.
        """
        heads, kv = self.n_heads, self.n_kv_readers
        width = heads + 2 * kv + 1
        head_of = np.concatenate([np.arange(heads), np.arange(kv), np.arange(kv)])
        by_head = np.argsort(head_of, kind="stable")
        groups: list[tuple[int, np.ndarray | list[int]]] = []
        for layer in range(self.n_layers):
            earlier = 1 + layer * (heads + 1)
            groups.append((earlier, layer * width + by_head))
            groups.append(
                (earlier if self.parallel else earlier + heads, [(layer + 1) * width - 1])
            )
        groups.append((self.n_sources, [self.n_readers - 1]))
        return (
            np.concatenate([np.arange(n).repeat(len(readers)) for n, readers in groups]),
            np.concatenate([np.tile(readers, n) for n, readers in groups]),
        )

    @functools.cached_property
    def nodes_of_readers(self) -> list[np.ndarray]:
        """For each reader but `logits`, the sources that it is an input of."""
        heads = np.arange(self.n_heads)
        kv_groups = np.split(heads, self.n_kv_readers)
        layer = [*heads[:, None], *kv_groups, *kv_groups, np.array([self.n_heads])]
        return [1 + i * (self.n_heads + 1) + nodes for i in range(self.n_layers) for nodes in layer]

    def places(self) -> np.ndarray:
        """Each edge's index at [source, reader], with a k and a v reader for every query head.

        Where there is no edge, it is `n_edges`.
        """
        places_SR = np.full((self.n_sources, self.n_readers), self.n_edges)
        places_SR[self.edges] = np.arange(self.n_edges)
        return places_SR.repeat([*map(len, self.nodes_of_readers), 1], axis=1)


class Shape(NamedTuple):
    """The sizes of the model that scores or a circuit belong to."""

    n_layers: int
    n_heads: int
    n_kv_readers: int
    d_model: int
    parallel: bool

    @property
    def graph(self) -> Graph:
        """Its nodes and edges. It knows nothing of neurons or experts."""
        return make_graph(*self[:3], 0, bool(self.parallel), self.d_model)

    def __str__(self) -> str:
        shared = "" if self.n_kv_readers == self.n_heads else f" ({self.n_kv_readers} for k and v)"
        sizes = f"{self.n_layers} layers of {self.n_heads} heads{shared}, width {self.d_model}"
        return f"{sizes} and parallel blocks" if self.parallel else sizes


make_graph = functools.lru_cache(maxsize=8)(Graph)  # Listing a large graph's edges takes time.


def graph_of(config: Config, *, shared_kv: bool = False) -> Graph:
    """With `shared_kv`, query heads that share a kv head share its k and v readers too."""
    n_kv_readers = config.n_kv_heads if shared_kv else config.n_heads
    sizes = config.n_layers, config.n_heads, n_kv_readers, config.d_mlp
    return make_graph(*sizes, config.parallel, config.d_model, config.n_experts)
