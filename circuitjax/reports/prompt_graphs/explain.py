"""The report of `circuitjax explain`."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from circuitjax.api.explain import GRAPH
from circuitjax.figures import style
from circuitjax.reports.page import Section, write_page
from circuitjax.reports.prompt_graphs import neuron_graph
from circuitjax.results.attribution_graph import AttributionGraph
from circuitjax.results.influence import Thresholds
from circuitjax.results.plots import neuron_figure
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import read_tables

MOST_GRAPHS = 12
_MOST_ROWS = 100
_QUOTED_PERCENT = 95
_STILL_NEURONS = 20
_TESTS = {
    "probability": ("Nothing zeroed", style.GREY),
    "random_probability": ("Random neurons zeroed", style.ORANGE),
    "ablated_probability": ("Most helpful neurons zeroed", style.BLUE),
}


def write(folder: Path) -> None:
    """Draws the page from `run.json`, the tables and the first graphs."""
    manifest, tables = read_manifest(folder), read_tables(folder)
    summary, neurons, reuse = tables["summary"], tables["neurons"], tables["reuse"]
    count = len(summary)
    graphs = (AttributionGraph.load(folder / GRAPH.format(i)) for i in range(count)[:MOST_GRAPHS])
    first_graph, which = AttributionGraph.load(folder / GRAPH.format(0)), ""
    if count > MOST_GRAPHS:
        which = (
            f" These are the first {MOST_GRAPHS} of {count:,} graphs. The folders graphs and "
            "neuronpedia have them all."
        )
    rows = summary.head(_MOST_ROWS)
    rows = rows.assign(text=[neuron_graph.ending(text, 60) for text in rows.text])
    first = f" summary.csv has all {count:,} texts." if count > _MOST_ROWS else ""
    sections = [
        Section(
            "The graph" if count == 1 else "The graphs",
            "Tokens go across and layers go up. Circles are neurons, sized by attribution. Blue is "
            "positive and orange is negative. Click a node for its inputs, its outputs and the "
            f"tokens whose logits it raises directly.{which}",
            graphs=neuron_graph.layout(graphs, Thresholds(**manifest["pruning"]), neurons),
        ),
        Section(
            "A figure of the graph" if count == 1 else "A figure of the first graph",
            "The neurons of largest absolute attribution, each with its strongest edges.",
            figure=neuron_figure.figure_of(first_graph, _STILL_NEURONS),
            name="graph",
        ),
        Section(
            "Ablation in the real model",
            "The most helpful neurons after the first position are set to zero, each at its "
            f"position. The random neurons are as many, at the same layers and positions.{first}",
            figure=_each_text(summary) if count <= MOST_GRAPHS else _all_texts(summary),
            table=rows,
            name="ablation",
        ),
    ]
    if count > 1:
        sections += [
            Section(
                "Reuse",
                "A neuron is shared if it is in at least the given percent of the graphs. The "
                "first position counts only in a text of one token. Reuse is the mean share of a "
                "graph's neurons that are shared.",
                table=reuse,
            ),
            Section(
                "The neurons that recur",
                "The tokens are those that a neuron promotes when its activation is positive. "
                f"neurons.csv has all {len(neurons):,} neurons.",
                table=neurons.head(_MOST_ROWS).drop(columns=["layer", "neuron"]),
            ),
        ]
    example = f"{neuron_graph.ending(summary.text[0], 400)!r} -> {summary.target[0]!r}"
    title = f"Attribution graphs of {manifest['settings']['model']}"
    write_page(folder, title, sections, findings(summary, neurons, reuse), examples=[example])


def findings(summary: pd.DataFrame, neurons: pd.DataFrame, reuse: pd.DataFrame) -> list[str]:
    """What the tables show, in sentences."""
    count, mean = len(summary), summary.mean(numeric_only=True)
    lead, means = ("The", "") if count == 1 else ("On average, the", " mean")
    is_one = round(mean.ablated) == 1
    helpful = "most helpful neuron" if is_one else f"{mean.ablated:,.0f} most helpful neurons"
    lines = [
        f"{lead} graph's {_counted(mean.neurons, 'neuron')} and its tokens directly give "
        f"{mean.share_graph:z.0%} of the target's value, its logit minus the mean logit. "
        f"Biases give {mean.share_bias:z.0%}, and all other neurons {mean.share_rest:z.0%}.",
        f"Pruning by influence keeps {_counted(mean.neurons_drawn, 'neuron')} and "
        f"{_counted(mean.edges_drawn, 'edge')}. Those neurons and the tokens give "
        f"{mean.share_drawn:z.0%} of the target's value.",
        f"Zeroing the {helpful} in the real model takes the target's{means} probability from "
        f"{mean.probability:.3g} to {mean.ablated_probability:.3g}. Zeroing "
        f"{'a random one' if is_one else 'as many random ones'} gives "
        f"{mean.random_probability:.3g}.",
    ]
    if failed := int((summary.ablated_probability >= summary.random_probability).sum()):
        verb = "fails" if failed == 1 else "fail"
        which = "The graph fails" if count == 1 else f"{failed:,} of {count:,} graphs {verb}"
        lines.append(
            f"{which} this test: the random neurons lower the probability as much or more."
        )
    if count > 1:
        row = reuse.set_index("percent").loc[_QUOTED_PERCENT]
        names = ", ".join(neurons.name[: min(5, int(row.shared_neurons))])
        often = f"in at least {_QUOTED_PERCENT}% of the {count:,} graphs"
        lines.append(
            f"Neurons {often}: {row.shared_neurons:,.0f}, led by {names}. On average they are "
            f"{row.reuse:z.0%} of a graph's neurons (reuse@{_QUOTED_PERCENT})."
            if names
            else f"No neuron is {often}, so reuse@{_QUOTED_PERCENT} is 0%."
        )
    return lines


def _counted(mean: float, noun: str) -> str:
    return f"{mean:,.0f} {noun}{'' if round(mean) == 1 else 's'}"


def _each_text(summary: pd.DataFrame) -> Figure:
    figure, axes = style.panel(7, 0.9 + 0.5 * len(summary))
    places = np.arange(len(summary))
    for rank, (column, (label, colour)) in enumerate(_TESTS.items()):
        bars = axes.barh(
            places + (rank - 1) * 0.28, summary[column], 0.28, color=colour, label=label
        )
        axes.bar_label(bars, fmt="%.2g", fontsize=7, padding=2)
    texts = [f"{neuron_graph.ending(r.text, 30)!r} {r.target!r}" for r in summary.itertuples()]
    axes.set_yticks(places, [style.plain(text, 60) for text in texts])
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set_xlabel("The target's probability")
    figure.legend(loc="outside upper center", ncols=3, **style.LEGEND)
    return figure


def _all_texts(summary: pd.DataFrame) -> Figure:
    figure, axes = style.panel(4.6, 4)
    for column, (label, colour) in list(_TESTS.items())[1:]:
        axes.scatter(summary.probability, summary[column], 9, colour, label=label, rasterized=True)
    axes.axline((0, 0), slope=1, **style.GUIDE)
    axes.set(xlabel="The target's probability", ylabel="Its probability after zeroing")
    axes.legend(**style.LEGEND)
    return figure
