"""The graphs of memory circuits, and the figures of the skill study that are not plain charts."""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from circuitjax.figures import charts, diagram_layout, display, style
from circuitjax.figures.backbone import Arc
from circuitjax.figures.viewer import Graph

_SIZES = 15, 30, 60, 120


def skill_graph(edges: pd.DataFrame) -> Figure:
    """The drawing that `memory_graph` opens at."""
    return memory_graph("", edges).figure()


def memory_graph(title: str, edges: pd.DataFrame) -> Graph:
    """The strongest edges between memory circuits, by their `effect` or else by their paths."""
    if "effect" in edges:
        unit, strengths = "Effect", edges["effect"].tolist()
        about = "The edges with the largest effects."
    else:
        unit, strengths = "Share of paths", _shares_of_paths(edges)
        about = "A kept edge has no score, so those on the most paths of kept edges are drawn."
    ends = edges["sender"], edges["receiver"]
    arcs = [Arc(source, target, "", x) for source, target, x in zip(*ends, strengths, strict=True)]
    arcs.sort(key=lambda arc: -arc.strength)
    layers: dict[str, int] = {}
    for end in "sender", "receiver":
        layers |= dict(zip(edges[end], edges[f"{end}_layer"].tolist(), strict=True))
    drawings = []
    for size in dict.fromkeys(min(size, len(arcs)) for size in _SIZES):
        nodes = list(dict.fromkeys(node for arc in arcs[:size] for node in arc[:2]))
        rows = np.unique([layers[node] for node in nodes], return_inverse=True)[1].tolist()
        helping = [arc._replace(score=-arc.strength) for arc in arcs[:size]]
        drawing = diagram_layout.of_edges(helping, dict(zip(nodes, rows, strict=True)))
        notes = [f"{size:,} of {len(arcs):,} edges are drawn"] if size < len(arcs) else []
        drawings.append(drawing | {"title": display.counted(size, "edge"), "notes": notes})
    sent, received = (Counter[str](end) for end in ends)
    return Graph(
        title,
        f"{about} Layers go up.",
        drawings,
        first=min(1, len(drawings) - 1),
        nodes={name: sent[name] + received[name] for name in layers},
        edges=arcs,
        notes={name: f"{received[name]:,} enter it, and {sent[name]:,} leave." for name in layers},
        helpful=0,
        unit="Edges",
        edge_unit=unit,
    )


def _shares_of_paths(edges: pd.DataFrame) -> list[float]:
    """For each edge, the share of all paths of one edge or more that take it."""
    into, out_of = defaultdict[str, float](lambda: 1), defaultdict[str, float](lambda: 1)
    pairs = edges.sort_values("receiver_layer")[["sender", "receiver"]].to_numpy()
    for sender, receiver in pairs:
        into[receiver] += into[sender]
    for sender, receiver in pairs[::-1]:
        out_of[sender] += out_of[receiver]
    total = sum(into[sender] for sender, _ in pairs)
    return [into[s] * out_of[r] / total for s, r in edges[["sender", "receiver"]].to_numpy()]


def outputs(table: pd.DataFrame) -> Figure:
    """The t-SNE of each skill's outputs."""
    figure, panels = charts.grid(table, None, "skill", (2.6, 2.5), shared=False)
    for axes, part in panels:
        for index, (name, points) in enumerate(part.groupby("output", sort=False)):
            axes.scatter("x", "y", data=points, s=14, alpha=0.7, label=name, **style.series(index))
        axes.set(xticks=[], yticks=[])
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, **style.LEGEND)
    return figure


def bisections(table: pd.DataFrame) -> Figure:
    """Each split's two clusters, on the edges that it used."""
    table = table.assign(split=table["bisection"].map("split {}".format))
    figure, panels = charts.grid(table, "split", "skill", (3.0, 2.0), shared=False)
    for axes, part in panels:
        for index, ((name, size), line) in enumerate(part.groupby(["cluster", "size"])):
            colour, text = style.COLOURS[index], f"{name}: {size:,} samples"
            axes.scatter(line["rank"], line["effect"], 2, color=colour, label=text, rasterized=True)
        verdict = "kept the high" if part["accepted"].all() else "not accepted"
        axes.legend(fontsize=6, markerscale=2, title=verdict, title_fontsize=6, loc="upper right")
        axes.set(ylim=(None, 1.5), yticks=[0, 0.5, 1])
    figure.supxlabel("The top tenth of the edges, from shallow to deep", fontsize=9)
    figure.supylabel("Effect", fontsize=9)
    return figure


def densities(table: pd.DataFrame) -> Figure:
    """Edges by the share of original graphs that hold them, and of background or self graphs."""
    figure, panels = charts.grid(table, "role", "skill", (2.4, 2.1), shared=False)
    norm = LogNorm(1, max(table["edges"].max(), 2))
    for axes, part in panels:
        counts = part.pivot(index="in_role", columns="in_original", values="edges")
        counts = counts.where(counts > 0)
        image = axes.imshow(counts, style.SEQUENTIAL, norm, origin="lower", extent=(0, 1, 0, 1))
    figure.supxlabel("Share of the original graphs", fontsize=9)
    figure.colorbar(image, ax=figure.axes, label="Edges (log scale)", shrink=0.8)
    return figure


def heat_maps(table: pd.DataFrame, down: str, across: str, value: str, row: str | None) -> Figure:
    """A panel for each skill, and for each of its own values of `row`, with its own axes."""
    signed, side = row is None, 3.4 if row is None else 2.0
    if row:
        numbers = table.groupby("skill")[row].transform(lambda x: pd.factorize(x)[0])
        table = table.assign(place=numbers)
    figure, panels = charts.grid(table, row and "place", "skill", (side, side), shared=False)
    colours, lowest = (style.DIVERGING, -1) if signed else (style.SEQUENTIAL, 0)
    for axes, part in panels:
        cells = part.pivot(index=down, columns=across, values=value)
        if signed:
            names = part[down].unique()
            cells = cells.loc[names, names]
            axes.set_xticks(range(len(names)), names, rotation=90, fontsize=6)
            axes.set_yticks(range(len(names)), names, fontsize=6)
        else:
            axes.set_ylabel(part[row].iloc[0], fontsize=8)
            axes.locator_params(integer=True)
        image = axes.imshow(cells, cmap=colours, vmin=lowest, vmax=1)
    figure.colorbar(image, ax=figure.axes, label=value, shrink=0.7)
    return figure
