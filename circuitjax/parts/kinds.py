"""The kinds of part that are scored, kept and ablated: nodes, neurons, experts and edges.

Features are one more kind, in `features.py`.

The public functions and the files name a kind by its `level`. Everything else is given its type.
"""

import abc
import dataclasses
import difflib
import math
import re
from collections.abc import Iterable, Sequence
from typing import ClassVar, Self

import numpy as np

from circuitjax import errors
from circuitjax.errors import InputError
from circuitjax.parts import selection
from circuitjax.parts.dictionaries import Records
from circuitjax.parts.graph import Graph
from circuitjax.parts.names import like, split
from circuitjax.parts.sublayers import Mixture, Mlp, require_mlp


@dataclasses.dataclass(frozen=True)
class Parts(abc.ABC):
    """All parts of one kind in a model. A mask has an entry for each, in the order of `names`.

    Attributes:
      mlp_site: The site of a layer at which this kind reads and replaces the MLP.
      is_few: Whether there are few enough to patch each one, and keep each example's scores.
      places: Names of spans or positions. If there are any, a part at a place, such as `a9.h9@END`,
        is one entry, and the entries are a flattened [places, parts].
      has_links: For edges, whether each head's q, k and v edges from one span to another, such as
        `a9.h9<v>@IO->END`, are entries too. They follow the others, as [`span_pairs`, L, H, 3].
      dictionaries: For features, what they are features of.
    """

    level: ClassVar[str]
    mlp_site: ClassVar[str] = "mlp"
    is_few: ClassVar[bool] = False

    graph: Graph
    places: tuple[str, ...] = ()
    has_links: bool = False
    dictionaries: Records = ()

    @property
    def sites(self) -> dict[str, int]:
        """The sites that a layer's parts write to, and how many write to each."""
        return {"z": self.graph.n_heads, self.mlp_site: 1}

    @property
    def layer_size(self) -> int:
        """How many parts of one layer write to its sites."""
        return sum(self.sites.values())

    @property
    def per_place(self) -> int:
        return self.graph.n_layers * self.layer_size

    @property
    def size(self) -> int:
        return max(1, len(self.places)) * self.per_place

    @property
    def are_transcoders(self) -> bool:
        """Whether they are the features of a set of transcoders."""
        return any(record.reads for record in self.dictionaries)

    @property
    def whole(self) -> Self:
        """The same kind, where each part stands for all its positions."""
        return dataclasses.replace(self, places=(), has_links=False)

    @property
    def names(self) -> np.ndarray:
        return at_places(self._whole_names(), self.places) if self.places else self._whole_names()

    @property
    def first_layers(self) -> np.ndarray:
        """For each entry, the first layer that changes when it is removed."""
        return np.resize(np.arange(self.graph.n_layers).repeat(self.layer_size), self.size)

    @abc.abstractmethod
    def _whole_names(self) -> np.ndarray: ...

    def by_node(self, values_E: np.ndarray) -> np.ndarray:
        """The parts' values summed for each node: [layers, heads + 1]."""
        by_layer_LQ = values_E.reshape(self.graph.n_layers, -1)
        heads_LH, mlp_LF = np.split(by_layer_LQ, [self.graph.n_heads], axis=1)
        return np.column_stack([heads_LH, mlp_LF.sum(1)])

    def nodes_of(self, kept_E: np.ndarray) -> np.ndarray:
        """Which heads and MLPs the kept parts belong to or join."""
        return self.by_node(kept_E).ravel() > 0

    def connected(self, kept_E: np.ndarray) -> np.ndarray:
        """The kept parts that lie on a path from the input to the logits."""
        return kept_E

    def grown(self, order_E: np.ndarray, count: int) -> np.ndarray:
        """That many parts, each the first in this order that feeds the logits or those before."""
        raise InputError(f"Greedy selection follows edges, and these scores are of {self.level}s.")

    def like(self, pattern: str) -> np.ndarray:
        """The parts that a name with no place stands for."""
        return like(pattern, self._whole_names())

    @property
    def is_head(self) -> np.ndarray:
        """Which entries are heads."""
        return np.resize(np.arange(self.layer_size) < self.graph.n_heads, self.size)

    @property
    def errors(self) -> np.ndarray:
        """The indices of any entries that hold what the others fail to explain."""
        return np.zeros(0, int)

    @property
    def pools(self) -> np.ndarray:
        """A number for each entry, which is the same for entries of one sort at one place."""
        return 2 * (np.arange(self.size) // self.per_place) + ~self.is_head

    def names_at(self, indices: np.ndarray) -> np.ndarray:
        """The names of some entries."""
        return self.names[indices]

    def indices(self, names: Iterable[str]) -> np.ndarray:
        """The index of each name, or -1 for one that no entry has."""
        known, wanted = self.names, np.array(list(names), str)
        by_name = np.argsort(known)
        indices = by_name[np.searchsorted(known, wanted, sorter=by_name) % len(known)]
        return np.where(known[indices] == wanted, indices, -1)

    def find(self, names: Iterable[str]) -> np.ndarray:
        """The indices of some names. An unknown one is refused with a suggestion."""
        wanted = list(map(str, names))
        indices = self.indices(wanted)
        if (indices < 0).any():
            raise self.unknown(wanted[indices.argmin()])
        return indices

    def unknown(self, name: str) -> InputError:
        """The error for a name that no entry has."""
        part, place, origin = split(name)
        if place and not self.places:
            return InputError(
                f"{name} is a part at a place, and these {self.level}s have no places. Score them "
                "with --by=position or --by=span (in Python, by=), or use Circuit.from_names."
            )
        for each in filter(None, (origin, place)):
            if each not in self.places:
                return unknown_place(each, self.places)
        if self.places and part in self.whole.names:
            return InputError(f"{name} needs one place, as in {part}@{self.places[-1]}.")
        return InputError(
            f"A model with {self.graph.n_layers} layers of {self.graph.n_heads} heads has no "
            f"{self.level} {part!r}.{self.whole.suggestion(part)}"
        )

    def suggestion(self, name: str) -> str:
        """The end of a message about an unknown name, if a known one is near it."""
        if "->" in name:
            return " It is an edge, which needs the level edge."
        return errors.suggestion(_in_our_notation(name), self.names)


class Nodes(Parts):
    """Each layer's heads (`a9.h9`), then its MLP (`m9`).

    >>> Nodes(Graph(n_layers=12, n_heads=12, n_kv_readers=12, d_mlp=3072)).suggestion("L9H9")
    ' Did you mean a9.h9?'
    """

    level = "node"
    is_few = True

    def _whole_names(self) -> np.ndarray:
        return _names_by_layer(self.graph, [""])


@dataclasses.dataclass(frozen=True)
class Units(Parts):
    """Each layer's heads, then the parts of its MLP. An MLP's name stands for all of those.

    Attributes:
      mlp: The kind of MLP that has such parts.
      counted_by: The field of a `Graph`, and of a file, that says how many an MLP has.
    """

    mlp: ClassVar[type[Mlp]]
    counted_by: ClassVar[str]

    def __post_init__(self) -> None:
        require_mlp(self.mlp, self.graph.n_experts, f"The level {self.level}")

    @classmethod
    def sized(cls, graph: Graph, count: int) -> Graph:
        """The graph, with that many of these parts in each MLP."""
        return dataclasses.replace(graph, **{cls.counted_by: count})  # type: ignore[arg-type]

    @property
    def sites(self) -> dict[str, int]:
        return super().sites | {self.mlp_site: getattr(self.graph, self.counted_by)}

    def _whole_names(self) -> np.ndarray:
        numbers = range(self.sites[self.mlp_site])
        return _names_by_layer(self.graph, [f".{self.mlp.letter}{number}" for number in numbers])

    def like(self, pattern: str) -> np.ndarray:
        nodes = np.strings.partition(self._whole_names(), f".{self.mlp.letter}")[0]
        return super().like(pattern) | like(pattern, nodes)


class Neurons(Units):
    """Each layer's heads, then its MLP's neurons (`m0.n17`)."""

    level = "neuron"
    mlp, mlp_site, counted_by = Mlp, Mlp.units, "d_mlp"


class Experts(Units):
    """Each layer's heads, then its experts (`m3.e17`). An expert is its output times its gate."""

    level = "expert"
    mlp, mlp_site, counted_by = Mixture, Mixture.units, "n_experts"


class Stream(Parts):
    """The residual stream that enters each layer (`resid.8`). It is scored only by place."""

    level = "stream"

    @property
    def sites(self) -> dict[str, int]:
        return {"resid": 1}

    def _whole_names(self) -> np.ndarray:
        return np.array([f"resid.{layer}" for layer in range(self.graph.n_layers)])


class Edges(Parts):
    """The edges of the graph, such as `m0->a3.h0<v>`. A node's value is its outgoing edges' sum.

    >>> edges = Edges(Graph(n_layers=12, n_heads=12, n_kv_readers=12, d_mlp=3072))
    >>> edges.suggestion("mlp0->a9.h9<Q")
    ' Did you mean m0->a9.h9<q>?'
    """

    level = "edge"

    @property
    def per_place(self) -> int:
        return self.graph.n_edges

    @property
    def span_pairs(self) -> np.ndarray:
        """The source span and the destination span of each set of links: [pairs, 2]."""
        return np.argwhere(~np.eye(len(self.places) if self.has_links else 0, dtype=bool))

    @property
    def link_shape(self) -> tuple[int, int, int, int]:
        return len(self.span_pairs), self.graph.n_layers, self.graph.n_heads, 3

    @property
    def size(self) -> int:
        return super().size + math.prod(self.link_shape)

    @property
    def sources(self) -> np.ndarray:
        """The name of each source."""
        return np.append("input", Nodes(self.graph).names)

    @property
    def names(self) -> np.ndarray:
        if not self.has_links:
            return super().names
        routes = [f"{self.places[s]}->{self.places[t]}" for s, t in self.span_pairs]
        return np.append(super().names, at_places(link_names(self.graph), routes))

    @property
    def first_layers(self) -> np.ndarray:
        graph = self.graph
        layers_E = graph.edges[1] // ((graph.n_readers - 1) // graph.n_layers)
        of_links = np.broadcast_to(np.arange(graph.n_layers)[:, None, None], self.link_shape)
        return np.append(np.tile(layers_E, max(1, len(self.places))), of_links)

    @property
    def wiring(self) -> selection.Wiring:
        return selection.Wiring.of(self.graph, max(1, len(self.places)), self.span_pairs)

    def _whole_names(self) -> np.ndarray:
        (sources_E, readers_E), readers = self.graph.edges, np.array(self.graph.readers)
        return np.strings.add(np.strings.add(self.sources, "->")[sources_E], readers[readers_E])

    def by_node(self, values_E: np.ndarray) -> np.ndarray:
        return super().by_node(np.bincount(self.graph.edges[0], values_E)[1:])

    def nodes_of(self, kept_E: np.ndarray) -> np.ndarray:
        is_end_S, fed = np.append(False, super().nodes_of(kept_E)), self.graph.nodes_of_readers
        for reader in {*self.graph.edges[1][kept_E]} - {len(fed)}:
            is_end_S[fed[reader]] = True
        return is_end_S[1:]

    def connected(self, kept_E: np.ndarray) -> np.ndarray:
        return self.wiring.connected(kept_E)

    def grown(self, order_E: np.ndarray, count: int) -> np.ndarray:
        return self.wiring.grow(order_E, count)

    def like(self, pattern: str) -> np.ndarray:
        source, arrow, reader = pattern.partition("->")
        sources_E, readers_E = self.graph.edges
        into_R = readers_like(self.graph, reader if arrow else "*")
        return like(source, self.sources)[sources_E] & into_R[readers_E]

    def suggestion(self, name: str) -> str:
        if ">" not in name and _in_our_notation(name) in self.sources:
            return " It is a node, which needs the level node."
        source, _, reader = _in_our_notation(name).replace(" ", "").partition("->")
        (sources_E, readers_E), readers = self.graph.edges, self.graph.readers
        close_readers = difflib.get_close_matches(reader or "logits", readers, n=1)
        if not close_readers:
            return ""
        feeding = self.sources[sources_E[readers_E == readers.index(close_readers[0])]].tolist()
        close_sources = difflib.get_close_matches(source, feeding, n=1)
        return f" Did you mean {close_sources[0]}->{close_readers[0]}?" if close_sources else ""


UNITS = {kind.level: kind for kind in (Neurons, Experts)}
KINDS: dict[str, type[Parts]] = {Nodes.level: Nodes, Edges.level: Edges, **UNITS}


def parts_of(graph: Graph, level: str) -> Parts:
    """The parts that a user's `level` stands for."""
    errors.one_of("level", level, KINDS)
    return KINDS[level](graph)


def at_places(names: np.ndarray, places: Sequence[str] | np.ndarray) -> np.ndarray:
    """Every name at the first place, then at the next.

    >>> at_places(np.array(["a0.h0", "m0"]), ["S2", "END"]).tolist()
    ['a0.h0@S2', 'm0@S2', 'a0.h0@END', 'm0@END']
    """
    return np.strings.add(names, np.strings.add("@", np.array(places, str))[:, None]).ravel()


def readers_like(graph: Graph, pattern: str) -> np.ndarray:
    """The readers [R] that a name stands for."""
    heads = [reader.partition("<")[0] for reader in graph.readers]
    return like(pattern, graph.readers) | like(pattern, heads)


def link_names(graph: Graph) -> np.ndarray:
    """Each head's q, k and v edge between two spans, without the spans: a flattened [L, H, 3]."""
    heads = np.ndindex(graph.n_layers, graph.n_heads)
    return np.array([f"a{layer}.h{head}<{kind}>" for layer, head in heads for kind in "qkv"])


def unknown_place(name: str, known: Sequence[str]) -> InputError:
    listed = ", ".join(known) if len(known) <= 20 else f"{known[0]} to {known[-1]}"
    hint = errors.suggestion(name, known)
    if name.lstrip("-").isdigit():
        hint = " Scores count positions from the prompt's end." if "-1" in known else ""
    return InputError(f"There is no place {name!r} here.{hint} The places are {listed}.")


def _names_by_layer(graph: Graph, mlp_suffixes: list[str]) -> np.ndarray:
    names = []
    for layer in range(graph.n_layers):
        names += [f"a{layer}.h{head}" for head in range(graph.n_heads)]
        names += [f"m{layer}{suffix}" for suffix in mlp_suffixes]
    return np.array(names)


def _in_our_notation(name: str) -> str:
    """Rewrites heads that are typed as L9H9 or 9.9."""
    return re.sub(r"\b[la]?(\d+)(?:[._ ]?h|\.)(\d+)", r"a\1.h\2", name.lower().strip())
