"""The members of each shared set, as a list and as a map of the model."""

import re
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from circuitjax.figures import charts, style, values
from circuitjax.reports.page import Section
from circuitjax.reports.reuse import reuse_answer
from circuitjax.runs.tables import Tables

# What a report calls each value of the tables' column `circuits`.
MADE_OF = {
    "plain": "heads and MLPs",
    "neuron": "heads and neurons",
    "expert": "heads and experts",
    "feature": "features",
    "span": "by span",
    "unrelated": "unrelated word",
}

_MOST_LISTED = 200


def section(
    tables: Tables, top_k: float, threshold: float, sizes: dict[str, int] | None
) -> Section | None:
    """`sizes` has the model's `n_layers` and `n_heads`. Without it, the members set the axes."""
    if (table := reuse_answer.members(tables, top_k, threshold)).empty:
        return None
    kinds = table["circuits"].replace(MADE_OF).rename("kind")
    groups = table.groupby(["task", kinds], sort=False)["component"]
    lists = groups.agg(size="size", members=lambda x: reuse_answer.listed([*x], _MOST_LISTED))
    text = (
        f"The components that are in at least {threshold:g}% of a task's circuits, where an "
        f"example's circuit is its top {top_k:g}%. a9.h6 is head 6 of layer 9, m9 is that layer's "
        "MLP, m9.n5 a neuron and m9.f5 a feature. members.csv has every size of circuit."
    )
    nodes = table[table["circuits"].isin(["plain", "unrelated"])]
    figure = _map(nodes, sizes) if len(nodes) else None
    return Section("The shared sets", text, lists.reset_index(), figure, "members")


def _map(table: pd.DataFrame, sizes: dict[str, int] | None) -> Figure:
    """Layers upward and heads across, with the MLP last. A panel for each task that has a set."""
    numbers = [[*map(int, re.findall(r"\d+", name)), -1][:2] for name in table["component"]]
    layers, heads = np.transpose(numbers)
    sizes = sizes or {"n_layers": layers.max() + 1, "n_heads": heads.max() + 1}
    n_layers, n_heads = sizes["n_layers"], sizes["n_heads"]
    table = table.assign(layer=layers, column=np.where(heads < 0, n_heads + 0.5, heads))
    figure, panels = charts.grid(
        table, None, "task", (1.3 + 0.13 * n_heads, 0.8 + 0.13 * n_layers), "Layer"
    )
    looks: dict[str, dict[str, Any]] = {
        "plain": {"color": style.BLUE, "marker": "s", "s": 26, "label": "In the task's shared set"},
        "unrelated": {"facecolors": "none", "edgecolors": style.ORANGE, "s": 70},
    }
    looks["unrelated"]["label"] = "Recurs when an unrelated word is corrupted"
    handles = {}
    for axes, own in panels:
        for kind, part in own.groupby("circuits"):
            handles[kind] = axes.scatter(part["column"], part["layer"], **looks[kind])
            values.name(handles[kind], part["component"])
        ticks = range(0, n_heads - 1, max(1, n_heads // 6))
        axes.set_xticks([*ticks, n_heads + 0.5], [*map(str, ticks), "MLP"])
        axes.set_yticks(range(0, n_layers, -(-n_layers // 12)))
        axes.axvline(n_heads - 0.3, **style.GUIDE)
        axes.set(xlim=(-0.8, n_heads + 1.4), ylim=(-0.8, n_layers - 0.2), xlabel="Head")
    figure.legend(handles=list(handles.values()), loc="outside lower center", **style.LEGEND)
    return figure
