"""The report of `circuitjax skills`."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from circuitjax.reports import charts, skill_figures, skill_findings
from circuitjax.reports.page import Section, write_page
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import read_tables

Tables = Mapping[str, pd.DataFrame]

_SHOWN = 5


def write(folder: Path) -> None:
    """Draws the page from the run's tables."""
    manifest, tables = read_manifest(folder), read_tables(folder)
    sizes = manifest["conventions"]
    summary = tables["skills"].set_index("skill").T.rename_axis("").reset_index()
    sections = [Section("The skills", "Intervals are 95%, over resampled samples.", summary)]
    graphs = tables["edges"].groupby("skill", sort=False) if "edges" in tables else ()
    for index, (skill, edges) in enumerate(graphs, 1):
        figure = skill_figures.skill_graph(edges, sizes["n_layers"], sizes["n_heads"])
        text = "A key receiver gets more than 10 skill edges, and shows how many."
        sections.append(Section(f"The graph of {skill}", text, figure=figure, name=f"graph{index}"))
    for name, make in _SECTIONS.items():
        if name in tables:
            sections += make(tables[name])
    write_page(
        folder,
        f"Language skills of {manifest['settings']['model'] or 'saved graphs'}",
        sections,
        findings=skill_findings.findings(tables),
        warnings=[*manifest["warnings"], *skill_findings.cautions(tables)],
    )


def _receivers(table: pd.DataFrame) -> Iterator[Section]:
    keys = table[table["key"]]
    names = "[" + keys["layer"].astype(str) + ", " + keys["circuit"].astype(str) + "]"
    listed = names.groupby(keys["skill"], sort=False).agg(" ".join).rename("[layer, circuit]")
    yield Section("Key receivers", "The paper's Table 4.", listed.reset_index())


def _layers(table: pd.DataFrame) -> Iterator[Section]:
    both = charts.stack(table, "count", edges="Skill edges", key_receivers="Key receivers")
    both["value"] /= both.groupby(["skill", "count"])["value"].transform("sum").replace(0, np.nan)
    both = both.drop(columns=["value_low", "value_high"])
    figure = charts.lines(both, "layer", "value", "skill", "count", label="Share")
    yield Section(
        "Stratification", "Where each skill's receivers are.", figure=figure, name="layers"
    )


def _overlap(table: pd.DataFrame) -> Iterator[Section]:
    names = {
        "contained": "Edges contained",
        "chance": "By chance",
        "keys_contained": "Key receivers",
    }
    each = charts.stack(table, "measure", **names)
    figure = charts.matrices(each, "skill", "other", "value", "measure", label="%")
    text = (
        "How much of the column's skill graph the row's contains. The table also counts the paths "
        "of several edges that hold an edge of the other skill."
    )
    yield Section("Inclusiveness", text, table, figure, "overlap")


def _removal(table: pd.DataFrame) -> Iterator[Section]:
    by_skill = table[table["of_skill"] != ""]
    figure = charts.bars(by_skill, "of_skill", "kept", "removed", "skill", label="Outputs kept")
    text = "Each panel's samples lose edges of the skill named below it, from their own graphs."
    yield Section("Removing skill graphs", text, table, figure, "removal")
    random = table[table["removed"].isin(["nothing", "random"])].assign(panel="")
    figure = charts.lines(random, "count", "kept", "skill", "panel", label="Outputs kept")
    figure.axes[0].set_xscale("symlog", linthresh=50, linscale=0.3)
    figure.axes[0].set_xticks(counts := random["count"].unique(), map(str, counts))
    figure.axes[0].set_xlim(-10, 1.2 * counts.max())
    figure.supxlabel("Edges removed, at most", fontsize=9)
    yield Section("Removing random edges", figure=figure, name="random_removal")


def _outputs(table: pd.DataFrame) -> Iterator[Section]:
    text = "t-SNE of the top five tokens' unembeddings, averaged by probability."
    yield Section("Outputs", text, figure=skill_figures.outputs(table), name="outputs")


def _thresholds(table: pd.DataFrame) -> Iterator[Section]:
    figure = charts.lines(table.assign(panel=""), "delta", "edges", "skill", "panel", label="Edges")
    figure.axes[0].set_yscale("symlog")
    figure.axes[0].set_ylim(bottom=0)
    yield Section("Size against delta", figure=figure, name="thresholds")


def _faithfulness(table: pd.DataFrame) -> Iterator[Section]:
    text = "Each sample keeps only those edges of its own graph whose effect is above delta."
    figure = charts.lines(
        table.assign(panel=""), "delta", "kept", "skill", "panel", label="Outputs kept"
    )
    yield Section("Outputs against delta", text, figure=figure, name="faithfulness")
    both = charts.stack(
        table, "from", kl_from_graph="From its graph", kl_from_model="From the model"
    )
    figure = charts.lines(both, "delta", "value", "skill", "from", label="KL divergence")
    yield Section("KL divergence against delta", figure=figure, name="divergence")


def _bisections(table: pd.DataFrame) -> Iterator[Section]:
    yield Section("Clustering", figure=skill_figures.bisections(table), name="bisections")


def _samples(table: pd.DataFrame) -> Iterator[Section]:
    if "original" in table:
        shown = table[table["cluster"] != "held out"].groupby(["skill", "cluster"]).head(_SHOWN)
        shown = shown.sort_values(["skill", "cluster"])[["skill", "cluster", "effect", "original"]]
        yield Section(
            "Samples of each cluster", "The effect is the mean over the skill graph.", shown
        )


def _absence(table: pd.DataFrame) -> Iterator[Section]:
    ranked = table.sort_values(["skill", "kind", "absence"], ascending=[True, True, False])
    top = ranked[ranked["right"] >= 1].groupby(["skill", "kind"]).head(_SHOWN)
    text = (
        "Of the circuits that receive at least one skill edge in a right sample, those that lose "
        "the largest share in wrong ones. Picking the largest flatters them."
    )
    figure = None
    if len(top):
        places = top.assign(rank=top.groupby(["skill", "kind"]).cumcount() + 1)
        figure = charts.bars(places, "rank", "absence", "kind", "skill", label="Absence rate")
        figure.supxlabel("The circuit's place in the table", fontsize=9)
    yield Section("Wrong outputs", text, top, figure, "absence")


def _confounding(table: pd.DataFrame) -> Iterator[Section]:
    figure = charts.matrices(table, "skill", "other", "share", "role", label="%")
    text = (
        "Of the edges in over half of a skill's background or self graphs, the share in each graph."
    )
    yield Section("Confounding", text, figure=figure, name="confounding")


def _densities(table: pd.DataFrame) -> Iterator[Section]:
    text = "Edges in over a fifth of the original graphs. Skill edges lie at the lower right."
    yield Section("Effect densities", text, figure=skill_figures.densities(table), name="densities")


def _attention(table: pd.DataFrame) -> Iterator[Section]:
    text = "The key heads' mean attention to the first token, the previous one and their own."
    yield Section("Attention of key circuits", text, table)


def _patterns(table: pd.DataFrame) -> Iterator[Section]:
    figure = skill_figures.heat_maps(table, "query", "key", "weight", "circuit")
    text = "On one sample of each skill: queries down, keys across."
    yield Section("Attention patterns", text, figure=figure, name="patterns")


def _similarity(table: pd.DataFrame) -> Iterator[Section]:
    figure = skill_figures.heat_maps(table, "circuit", "other", "cosine", None)
    text = "The mean cosine between key circuits' outputs at the last position."
    yield Section("Similarity of key circuits", text, figure=figure, name="similarity")


def _backgrounds(table: pd.DataFrame) -> Iterator[Section]:
    figure = charts.matrices(table, "form", "other", "hp", "graph", label="HP (%)")
    text = "HP is 0 for equal graphs and 100 for disjoint ones."
    yield Section("Induction's background forms", text, figure=figure, name="backgrounds")


def _strategies(table: pd.DataFrame) -> Iterator[Section]:
    means = table.drop(columns="original").groupby("strategy", sort=False).mean().reset_index()
    shown = means.assign(panel="", measure="deleted")
    figure = charts.bars(shown, "strategy", "deleted", "measure", "panel", label="Share of edges")
    text = "Means over the texts. The Hamming distance is from breadth1."
    yield Section("Search strategies", text, means, figure, "strategies")


_SECTIONS: dict[str, Callable[[pd.DataFrame], Iterator[Section]]] = {
    "receivers": _receivers,
    "layers": _layers,
    "overlap": _overlap,
    "removal": _removal,
    "outputs": _outputs,
    "thresholds": _thresholds,
    "faithfulness": _faithfulness,
    "bisections": _bisections,
    "samples": _samples,
    "absence": _absence,
    "confounding": _confounding,
    "densities": _densities,
    "attention": _attention,
    "patterns": _patterns,
    "similarity": _similarity,
    "backgrounds": _backgrounds,
    "strategies": _strategies,
}
