"""The edges between memory circuits: dense masks, packed files and what a deletion means.

Circuits 1..2H+1 of each layer send and receive. Circuit i of layer l is row and column
(2H + 1) l + i - 1 of a dense mask [receiver, sender], in which 1 is a kept edge.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from circuitjax.choices import SENDERS
from circuitjax.errors import one_of
from circuitjax.parts.config import Config
from circuitjax.parts.sublayers import Mlp, require_mlp

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True)
class Convention:
    """What a deleted edge takes from its receiver's input.

    Attributes:
      senders: `"live"`, the sender's output in the same pass; or `"layer0"`, the output of the
        same circuit of layer 0.
      mlp_norms: 1; or 2, where the MLP circuit applies attention's norm before its own.
    """

    senders: str = "live"
    mlp_norms: int = 1

    def __post_init__(self) -> None:
        one_of("senders", self.senders, SENDERS)
        one_of("mlp_norms", self.mlp_norms, (1, 2))


DRAWS = 3  # The random graphs that a graph is compared with.
PRESETS = {"paper": Convention("live", 1), "authors": Convention("layer0", 2)}


@dataclasses.dataclass(frozen=True)
class MemoryEdges:
    """The candidate edges of a model: from every circuit to those of each later layer.

    >>> edges = MemoryEdges(n_layers=12, n_heads=12)
    >>> edges.count, edges.valid().shape
    (41250, (300, 300))
    """

    n_layers: int
    n_heads: int

    @classmethod
    def of(cls, config: Config) -> "MemoryEdges":
        """The edges of an architecture."""
        require_mlp(Mlp, config.n_experts, "A memory circuit")
        return cls(config.n_layers, config.n_heads)

    @property
    def width(self) -> int:
        """The circuits of one layer that send and receive."""
        return 2 * self.n_heads + 1

    @property
    def size(self) -> int:
        """The side of a dense mask."""
        return self.n_layers * self.width

    @property
    def count(self) -> int:
        """The number of edges."""
        return self.width**2 * self.n_layers * (self.n_layers - 1) // 2

    def valid(self) -> np.ndarray:
        """The complete graph: bool [receiver, sender]. Its row-major order is that of files."""
        layer = np.arange(self.size) // self.width
        return layer[:, None] > layer[None, :]

    @functools.cached_property
    def ends(self) -> tuple[np.ndarray, ...]:
        """The receiver and the sender of every edge, in the order of files."""
        return np.nonzero(self.valid())

    @functools.cached_property
    def names(self) -> np.ndarray:
        """The circuits of a dense mask: each layer's heads, its MLP, and each head through the MLP.

        >>> MemoryEdges(n_layers=1, n_heads=2).names.tolist()
        ['a0.h0', 'a0.h1', 'm0', 'a0.h0+m0', 'a0.h1+m0']
        """
        names = []
        for layer in range(self.n_layers):
            heads = [f"a{layer}.h{head}" for head in range(self.n_heads)]
            names += [*heads, f"m{layer}", *(f"{head}+m{layer}" for head in heads)]
        return np.array(names)

    def place(self, index: Any) -> tuple[Any, Any]:
        """The paper's layer and circuit of a mask's row or column, or of an array of them."""
        return index // self.width, index % self.width + 1

    def table(self, graph_E: np.ndarray) -> "pd.DataFrame":
        """A row for each edge of a graph, with its ends by name and by the paper's index."""
        import pandas as pd

        ends = {"sender": self.ends[1][graph_E], "receiver": self.ends[0][graph_E]}
        table = pd.DataFrame({end: self.names[index] for end, index in ends.items()})
        table.insert(0, "name", table["sender"] + "->" + table["receiver"])
        for end, index in ends.items():
            table[f"{end}_layer"], table[f"{end}_circuit"] = self.place(index)
        return table

    def drawn_like(
        self, graph_E: np.ndarray, rng: np.random.Generator, avoid: bool = False
    ) -> np.ndarray:
        """Random edges, as many between each two layers as the graph has.

        With `avoid`, as few of them as possible are the graph's own.
        """
        receivers_E, senders_E = (end // self.width for end in self.ends)
        pair_E, drawn_E = receivers_E * self.n_layers + senders_E, np.zeros_like(graph_E)
        for pair, count in zip(*np.unique(pair_E[graph_E], return_counts=True), strict=True):
            between = rng.permutation(np.flatnonzero(pair_E == pair))
            drawn_E[between[np.argsort(graph_E[between] & avoid, kind="stable")[:count]]] = True
        return drawn_E

    def pack(self, keep: np.ndarray) -> np.ndarray:
        """Dense masks [..., R, S] as a file's `deleted`: uint8 [..., bytes], with 1 deleted."""
        return np.packbits(~np.asarray(keep, bool)[..., self.valid()], axis=-1)

    def kept(self, deleted: np.ndarray) -> np.ndarray:
        """A file's `deleted` as flat masks: bool [..., edges], in the order of files."""
        return np.unpackbits(deleted, axis=-1, count=self.count) == 0

    def unpack(self, deleted: np.ndarray) -> np.ndarray:
        """The inverse of `pack`. Entries that are not edges are False."""
        keep = np.zeros((*deleted.shape[:-1], self.size, self.size), bool)
        keep[..., self.valid()] = self.kept(deleted)
        return keep
