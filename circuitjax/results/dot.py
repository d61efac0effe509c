"""A circuit as Graphviz DOT."""

import json
import math
from pathlib import Path

import numpy as np

from circuitjax import storage
from circuitjax.figures.display import colour
from circuitjax.parts.graph import Graph
from circuitjax.parts.names import ends_of, split
from circuitjax.results.exchange import Contents


def write_dot(path: Path, contents: Contents) -> None:
    """Draws the kept parts, with the logits on top. Blue helps, red does not; width is size."""
    parts, kept, importance, *_ = contents
    lines = ["digraph circuit {", "  rankdir=BT;", "  node [shape=box, style=rounded];"]
    largest = np.abs(importance[kept]).max(initial=0) or 1
    for name, score in zip(parts.names_at(np.flatnonzero(kept)), importance[kept], strict=True):
        look = f'color="{colour(-score)}"'
        look += f", penwidth={0.5 + 4.5 * math.sqrt(abs(score) / largest):.2f}"
        part, place, origin = split(name)
        source, target, kind = ends_of(part)
        if origin:
            head, _, kind = part.rstrip(">").partition("<")
            ends = f"{_vertex(head, origin)} -> {_vertex(head, place)}"
            lines.append(f'  {ends} [label="{kind}", style=dashed, {look}];')
        elif not target:
            lines.append(f"  {_vertex(part, place)} [{look}];")
        else:
            for node in _nodes_of(parts.graph, target):
                ends = f"{_vertex(source, place)} -> {_vertex(node, place)}"
                lines.append(f'  {ends} [label="{kind}", {look}];')
    with storage.atomic(path) as file:
        file.write("\n".join([*lines, "}\n"]).encode())


def _vertex(node: str, place: str) -> str:
    return json.dumps(f"{node}@{place}" if place else node, ensure_ascii=False)


def _nodes_of(graph: Graph, target: str) -> list[str]:
    """The node of that name, or all the query heads of a kv head."""
    layer, shared, index = target.partition(".kv")
    group = graph.n_heads // graph.n_kv_readers
    return [f"{layer}.h{int(index) * group + i}" for i in range(group)] if shared else [target]
