"""The report of `circuitjax explain`."""

import json
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from circuitjax.api.activity import MOST_GRAPHS
from circuitjax.api.explain import GRAPH
from circuitjax.figures import charts
from circuitjax.figures.display import counted, ending
from circuitjax.figures.place_labels import quoted
from circuitjax.reports import examples
from circuitjax.reports.page import Section, write_page
from circuitjax.results import influence
from circuitjax.results.attribution_graph import AttributionGraph
from circuitjax.results.plots import prompt_graph
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import read_tables

_MOST_ROWS = 100
_QUOTED_PERCENT = 95
_TESTS = {
    "ablated_probability": "Most helpful {}s zeroed",
    "random_probability": "Random {}s zeroed",
    "probability": "Nothing zeroed",
}


def write(folder: Path, survey: Path | None = None) -> None:
    """Draws the page from `run.json`, the tables, the first graphs and any `activity.json`."""
    manifest, tables = read_manifest(folder), read_tables(folder)
    summary, neurons, reuse = tables["summary"], tables["neurons"], tables["reuse"]
    count, thresholds = len(summary), influence.Thresholds(**manifest["pruning"])
    unit, tests = _unit(summary), _tests(summary)
    promoted = {
        row.name: [json.loads(row.promotes), json.loads(row.suppresses)]
        for row in neurons[neurons.promotes != ""].itertuples()
    }
    graphs = []
    for index in range(min(count, MOST_GRAPHS)):
        graph = AttributionGraph.load(folder / GRAPH.format(index))
        shown = prompt_graph.for_viewer(graph, influence.prune(graph, thresholds).nodes, promoted)
        graphs.append(shown)
        if index == 0:
            figure = prompt_graph.figure_of(graph, shown.drawings[shown.first])
    which = ""
    if count > MOST_GRAPHS:
        which = (
            f"These are the first {MOST_GRAPHS} of {count:,} graphs. The folders graphs and "
            "neuronpedia have them all."
        )
    rows = summary.head(_MOST_ROWS)[["graph", "text", "target", "predicted", *_TESTS]]
    rows = rows.assign(text=[ending(text, 60) for text in rows.text])
    first = f" summary.csv has all {count:,} texts." if count > _MOST_ROWS else ""
    graphs = examples.added(graphs, folder, survey)
    sections = [
        Section("The graph" if count == 1 else "The graphs", which, None, figure, "graph", graphs),
        Section(
            "Ablation in the real model",
            f"The most helpful {unit}s after the first position are set to zero, each at its "
            f"position. The random {unit}s are as many, at the same layers and positions.{first}",
            rows,
            _ablation(summary),
            "ablation",
            headings=tests,
        ),
    ]
    recurring = neurons[neurons.graphs > 1].head(_MOST_ROWS)
    if count > 1:
        sections += [
            Section(
                "Reuse",
                f"A {unit} is shared if it is in at least the given percent of the graphs. The "
                "first position counts only in a text of one token. Reuse is the mean share of a "
                f"graph's {unit}s that are shared.",
                table=reuse,
            ),
            Section(
                f"The {unit}s that recur",
                f"These are in two graphs or more. The tokens are those that a {unit} promotes "
                f"when its activation is positive. neurons.csv has all {len(neurons):,} {unit}s."
                if len(recurring)
                else f"No {unit} is in more than one graph.",
                table=recurring.drop(columns=["layer", "neuron"]) if len(recurring) else None,
            ),
        ]
    example = f"{ending(summary.text[0], 400)!r} -> {quoted(summary.target[0])}"
    title = f"Attribution graphs of {manifest['settings']['model']}"
    write_page(folder, title, sections, findings(summary, neurons, reuse), (), [example], 2)


def findings(summary: pd.DataFrame, neurons: pd.DataFrame, reuse: pd.DataFrame) -> list[str]:
    """What the tables show, in sentences."""
    count, mean, unit = len(summary), summary.mean(numeric_only=True), _unit(summary)
    lead, means = ("The", "") if count == 1 else ("On average, the", " mean")
    is_one = round(mean.ablated) == 1
    helpful = f"most helpful {unit}" if is_one else f"{mean.ablated:,.0f} most helpful {unit}s"
    lines = [
        f"Zeroing the {helpful} in the real model takes the target's{means} probability from "
        f"{mean.probability:.3g} to {mean.ablated_probability:.3g}. Zeroing "
        f"{'a random one' if is_one else 'as many random ones'} gives "
        f"{mean.random_probability:.3g}.",
    ]
    if failed := int((summary.ablated_probability >= summary.random_probability).sum()):
        verb = "fails" if failed == 1 else "fail"
        which = "The graph fails" if count == 1 else f"{failed:,} of {count:,} graphs {verb}"
        lines.append(
            f"{which} this test: the random {unit}s lower the probability as much or more."
        )
    lines += [
        f"{lead} graph's {counted(round(mean.neurons), unit)} and its tokens directly give "
        f"{mean.share_graph:z.0%} of the target's value, its logit minus the mean logit. "
        f"Biases give {mean.share_bias:z.0%}, and all other {unit}s {mean.share_rest:z.0%}.",
        f"Pruning by influence keeps {counted(round(mean.neurons_drawn), unit)} and "
        f"{counted(round(mean.edges_drawn), 'edge')}. Those {unit}s and the tokens give "
        f"{mean.share_drawn:z.0%} of the target's value.",
    ]
    if unit == "feature":
        lines.append(
            f"{lead} replacement score is {mean.replacement_score:.2f} and the completeness score "
            f"is {mean.completeness_score:.2f}. The transcoders' errors directly give "
            f"{mean.share_error:z.0%} of the target's value."
        )
    if count > 1:
        row = reuse.set_index("percent").loc[_QUOTED_PERCENT]
        names = ", ".join(neurons.name[: min(5, int(row.shared_neurons))])
        often = f"in at least {_QUOTED_PERCENT}% of the {count:,} graphs"
        lines.append(
            f"{unit.title()}s {often}: {row.shared_neurons:,.0f}, led by {names}. On average "
            f"they are {row.reuse:z.0%} of a graph's {unit}s (reuse@{_QUOTED_PERCENT})."
            if names
            else f"No {unit} is {often}, so reuse@{_QUOTED_PERCENT} is 0%."
        )
    return lines


def _unit(summary: pd.DataFrame) -> str:
    return "feature" if "replacement_score" in summary else "neuron"


def _tests(summary: pd.DataFrame) -> dict[str, str]:
    return {column: heading.format(_unit(summary)) for column, heading in _TESTS.items()}


def _ablation(summary: pd.DataFrame) -> Figure:
    """Bars for each of a few texts, or else a point for each."""
    label, tests = "The target's probability", charts.stack(summary, "test", **_tests(summary))
    if len(summary) <= MOST_GRAPHS:
        names = [f"{row.graph}: {ending(row.text, 22)}" for row in tests.itertuples()]
        figure = charts.bars(tests.assign(text=names), "text", "value", "test", label=label)
        figure.set_figwidth(4.5 + 0.6 * len(summary))
        return figure
    zeroed = dict(list(tests.groupby("test", sort=False))[:2])
    return charts.scatter(zeroed, "probability", "value", [label, "Its probability after zeroing"])
