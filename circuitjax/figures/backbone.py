"""Chooses which edges to draw: the largest ones, with the paths that join them to both ends.

A node may be at a place, as in `m0@S2`. There is then an input at each place.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from circuitjax.parts.graph import Shape
from circuitjax.parts.names import ends_of, split

INPUT, LOGITS = "input", "logits"


class Arc(NamedTuple):
    """An edge between two nodes. `kind` is the input of a head that it enters: q, k, v or none.

    An arc with no `score` is one that no circuit removes: it leads from keys or values to a head
    that attends to them. `part` is the edge's name, if that does not follow from its ends.
    """

    source: str
    target: str
    kind: str
    score: float | None
    part: str = ""

    @property
    def name(self) -> str:
        return self.part or f"{self.source}->{self.target}" + (self.kind and f"<{self.kind}>")

    @property
    def strength(self) -> float:
        return math.inf if self.score is None else abs(self.score)

    @property
    def changes_place(self) -> bool:
        return split(self.source).place != split(self.target).place


def label(node: str) -> str:
    """A node's name without its place, and without the input of a head that it stands for.

    >>> label("a3.h0<v>@S2")
    'a3.h0'
    """
    return split(node).part.partition("<")[0]


def depth(node: str) -> float:
    """The order of a node's sublayer, from the input to the logits. Keys and values precede heads.

    >>> [depth(node) for node in ("input", "resid.3.f9", "a3.kv0", "a3.h0", "resid.3.mid.f9")]
    [0, 6.25, 6.5, 7, 7.5]
    >>> depth("m3.n7"), depth("logits")
    (8, inf)
    """
    if found := re.match(r"(resid\.|a|m)(\d+)(\.mid|\.kv|\.h\d+<)?", node):
        offsets = {"resid.": 1.5 if found[3] else 0.25, "a": 0.5 if found[3] else 1, "m": 2}
        return 2 * int(found[2]) + offsets[found[1]]
    return 0 if label(node) == INPUT else math.inf


def arcs_of(names: Sequence[str], scores: Sequence[float], shape: Shape) -> list[Arc]:
    """The named edges in their order, then the arcs that any shared key-value heads need."""
    arcs = [Arc(*ends_of(name), score) for name, score in zip(names, scores, strict=True)]
    for shared in dict.fromkeys(arc.target for arc in arcs if ".kv" in arc.target):
        arcs += [Arc(shared, head, "", None) for head in heads_of(shared, shape)]
    return arcs


def heads_of(reader: str, shape: Shape) -> list[str]:
    """The heads that attend to these keys or values."""
    layer, is_shared, index = label(reader).partition(".kv")
    if not is_shared:
        return [layer]
    group = shape.n_heads // shape.n_kv_readers
    return [f"{layer}.h{group * int(index) + head}" for head in range(group)]


def growing(arcs: Sequence[Arc]) -> Iterator[list[Arc]]:
    """Ever larger subgraphs, in each of which every arc is on a path from the input to the logits.

    Each step adds the next of `arcs`. If it hangs loose, it brings the path to the input or to the
    logits whose weakest arc is the strongest. An arc that has no such path is passed over.

    >>> names = ["m1->logits", "m2->logits", "m0->m1", "input->m0", "input->m1"]
    >>> arcs = arcs_of(names, [-9, -8, -3, -2, -1], Shape(3, 1, 1, 8, False))
    >>> [arc.name for arc in next(growing(arcs))]
    ['m1->logits', 'm0->m1', 'input->m0']
    """
    into = _strongest_paths(sorted(arcs, key=lambda arc: depth(arc.target)), INPUT)
    out_of = _strongest_paths(sorted(arcs, key=lambda arc: -depth(arc.source)), LOGITS)
    chosen: dict[Arc, None] = {}
    joined = {node for arc in arcs for node in arc[:2] if label(node) in (INPUT, LOGITS)}
    for arc in arcs:
        is_fed = arc.source in joined or arc.source in into
        is_read = arc.target in joined or arc.target in out_of
        if arc in chosen or arc.score is None or not (is_fed and is_read):
            continue
        path, first, last = [arc], arc.source, arc.target
        while first not in joined:
            path.append(into[first])
            first = path[-1].source
        while last not in joined:
            path.append(out_of[last])
            last = path[-1].target
        chosen |= dict.fromkeys(path)
        joined |= {node for each in path for node in each[:2]}
        yield list(chosen)


def subgraphs(arcs: Sequence[Arc], counts: Sequence[int]) -> list[list[Arc]]:
    """For each count, the largest of `growing` that has no more edges, or else the smallest."""
    found: dict[int, list[Arc]] = {}
    for subgraph in growing(arcs):
        size = sum(arc.score is not None for arc in subgraph)
        found |= {count: subgraph for count in counts if size <= count or count not in found}
        if size >= max(counts):
            break
    return list({len(subgraph): subgraph for subgraph in found.values()}.values())


def _strongest_paths(arcs: Sequence[Arc], start: str) -> dict[str, Arc]:
    """For each node that `start` reaches, the last arc of its strongest path from there.

    From the logits, arcs are followed backward. They must come in the order of their far ends.
    """
    strengths = {node: math.inf for arc in arcs for node in arc[:2] if label(node) == start}
    last = {}
    for arc in arcs:
        near, far = arc[:2] if start == INPUT else arc[1::-1]
        if near in strengths and min(strengths[near], arc.strength) > strengths.get(far, -1):
            strengths[far], last[far] = min(strengths[near], arc.strength), arc
    return last
