"""The figures of the skill study that are not plain charts."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from circuitjax.choices import KEY_EDGES
from circuitjax.figures import charts, style


def skill_graph(edges: pd.DataFrame, n_layers: int, n_heads: int) -> Figure:
    """Layers upward and circuits across. A dot's area is the edges that it receives."""
    width = 2 * n_heads + 1
    figure, axes = style.panel(np.clip(1.5 + 0.3 * width, 6, 10), min(1.5 + 0.45 * n_layers, 8))
    names = [f"{end}_{axis}" for end in ("sender", "receiver") for axis in ("circuit", "layer")]
    segments = edges[names].to_numpy().reshape(-1, 2, 2)
    alpha = float(np.clip(6 / np.sqrt(len(edges)), 0.04, 0.8))
    axes.add_collection(LineCollection(list(segments), colors=style.BLUE, lw=0.6, alpha=alpha))
    senders = np.unique(segments[:, 0], axis=0)
    axes.scatter(senders[:, 0], senders[:, 1], 6, style.BLACK, label="Only sends", zorder=2)
    places, counts = np.unique(segments[:, 1], axis=0, return_counts=True)
    is_key, sizes = counts > KEY_EDGES, np.minimum(14 + 6 * counts, 260)
    kinds = {
        f"Receives 1 to {KEY_EDGES} edges": (~is_key, style.SKY),
        "Receives more (a key receiver)": (is_key, style.ORANGE),
    }
    for label, (chosen, colour) in kinds.items():
        if chosen.any():
            dots = axes.scatter(places[chosen, 0], places[chosen, 1], sizes[chosen], color=colour)
            dots.set(edgecolor=style.BLACK, linewidth=0.4, zorder=3, label=label)
    for (circuit, layer), count in zip(places[is_key], counts[is_key], strict=True):
        axes.text(circuit, layer, count, fontsize=6, ha="center", va="center", zorder=4)
    for border in (n_heads + 0.5, n_heads + 1.5):
        axes.axvline(border, color=style.GREY, linewidth=0.5, linestyle=":")
    axes.set(xlim=(0.3, width + 0.7), ylim=(-0.5, n_layers - 0.5), yticks=range(n_layers))
    name_circuits(axes, n_heads)
    axes.set_ylabel("Layer (edges run upward)")
    figure.legend(loc="outside upper center", ncols=3, markerscale=0.7, **style.LEGEND)
    return figure


def name_circuits(axes: Axes, n_heads: int, most: int = 27) -> None:
    """Labels a layer's circuits: as elsewhere below the axes, and by the paper's index above."""
    heads = range(0, n_heads, -(-(2 * n_heads + 1) // most))
    at = [*(1 + h for h in heads), n_heads + 1, *(n_heads + 2 + h for h in heads)]
    names = [*(f"h{h}" for h in heads), "m", *(f"h{h}+m" for h in heads)]
    axes.set_xticks(at, names, rotation=90)
    axes.set_xlabel("A head (h), the MLP (m), or a head through the MLP", fontsize=9)
    above = axes.secondary_xaxis("top")
    above.set_xticks(at)
    above.tick_params(labelsize=7, colors=style.GREY)
    above.set_xlabel("The index in Chen et al.", fontsize=8, color=style.GREY)


def outputs(table: pd.DataFrame) -> Figure:
    """The t-SNE of each skill's outputs."""
    figure, panels = _panels(table, None, (2.6, 2.5))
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
    figure, panels = _panels(table, "split")
    for axes, part in panels:
        for index, ((name, size), line) in enumerate(part.groupby(["cluster", "size"])):
            colour, text = style.COLOURS[index], f"{name}: {size:,} samples"
            axes.scatter(
                "rank", "effect", data=line, s=2, color=colour, label=text, rasterized=True
            )
        verdict = "kept the high" if part["accepted"].all() else "not accepted"
        axes.legend(fontsize=6, markerscale=2, title=verdict, title_fontsize=6, loc="upper right")
        axes.set(ylim=(None, 1.5), yticks=[0, 0.5, 1])
    figure.supxlabel("The top tenth of the edges, from shallow to deep", fontsize=9)
    figure.supylabel("Effect", fontsize=9)
    return figure


def densities(table: pd.DataFrame) -> Figure:
    """Edges by the share of original graphs that hold them, and of background or self graphs."""
    figure, panels = _panels(table, "role", (2.4, 2.1))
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
    figure, panels = _panels(table, "place" if row else None, (side, side))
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


def _panels(
    table: pd.DataFrame, row: str | None, size: tuple[float, float] = (3.0, 2.0)
) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """A figure with a column for each skill, and each panel that has data, with that data."""
    skills, rows = table["skill"].unique(), table[row].unique() if row else [None]
    figure, grid = style.panels(len(rows), len(skills), size)
    filled = []
    for (i, j), axes in np.ndenumerate(grid):
        part = charts.rows_at(table, {"skill": skills[j], row: rows[i]})
        if part.empty:
            axes.remove()
            continue
        axes.set_title(style.plain(skills[j]) if i == 0 else "", fontsize=9)
        if row:
            axes.set_ylabel(style.plain(rows[i]), fontsize=8)
        filled.append((axes, part))
    return figure, filled
