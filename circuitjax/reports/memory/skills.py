"""The report of `circuitjax skills`."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from circuitjax.figures import charts, skill_figures
from circuitjax.figures.display import ending
from circuitjax.memory.edges import MemoryEdges
from circuitjax.reports.memory import skill_findings
from circuitjax.reports.memory.prune_findings import CIRCUITS_IN_WORDS
from circuitjax.reports.page import Section, write_page
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import Tables, read_tables

_SHOWN = 5
_LISTED = 20


def write(folder: Path) -> None:
    """Draws the page from the run's tables."""
    manifest, tables = read_manifest(folder), read_tables(folder)
    summary = tables["skills"].set_index("skill").T.rename_axis("measure").reset_index()
    summary["measure"] = summary["measure"].str.removeprefix("num_").str.replace("_", " ")
    typed = {name: name for name in tables["skills"]["skill"]}
    text = "Intervals are 95%, over resampled samples."
    sections = [
        *_skill_graphs(tables, manifest["conventions"]),
        Section("The skills", text, summary, headings=typed),
        *_graphs(tables),
        *_validation(tables),
        *_samples(tables),
        *_details(tables),
    ]
    title = f"Language skills of {manifest['settings']['model'] or 'saved graphs'}"
    findings = [*skill_findings.answer(tables), *skill_findings.findings(tables)]
    warnings, leading = skill_findings.cautions(tables), len(tables["skills"])
    write_page(folder, title, sections, findings, warnings, _examples(tables), leading)


def _skill_graphs(tables: Tables, sizes: dict[str, int]) -> Iterator[Section]:
    """The viewer, with the figure of each skill's graph."""
    if (edges := tables.get("edges", pd.DataFrame())).empty:
        yield Section("The graphs", "No skill has an edge of its own, so there is no graph.")
        return
    layout = MemoryEdges(sizes["n_layers"], sizes["n_heads"])
    for end in "sender", "receiver":
        layer_E, circuit_E = edges[f"{end}_layer"], edges[f"{end}_circuit"]
        edges[end] = layout.names[layer_E * layout.width + circuit_E - 1]
    graphs = [skill_figures.memory_graph(*each) for each in edges.groupby("skill", sort=False)]
    table = edges.sort_values("effect", ascending=False).groupby("skill").head(_LISTED)
    table = table.filter(regex="^(skill|name)$|effect")
    for index, graph in enumerate(graphs, 1):
        name = f"graph{index}"
        yield Section("The graphs", CIRCUITS_IN_WORDS, table, graph.figure(), name, graphs)


def _examples(tables: Tables) -> list[str]:
    """The first sample of each skill. Graphs that come without their texts have none."""
    if "original" not in (samples := tables.get("samples", pd.DataFrame())):
        return []
    firsts = samples.groupby("skill", sort=False)["original"].first().dropna()
    return [f"{skill}: {ending(text, 400)!r}" for skill, text in firsts.items()]


def _graphs(tables: Tables) -> Iterator[Section]:
    """Where the skill graphs lie in the model, and how they overlap."""
    if (table := tables.get("receivers")) is not None:
        keys = table[table["key"]]
        names = "[" + keys["layer"].astype(str) + ", " + keys["circuit"].astype(str) + "]"
        names = keys["name"] + " " + names if "name" in keys else names
        listed = names.groupby(keys["skill"], sort=False).agg(", ".join).rename("receivers")
        if len(keys):
            text = "Table 4 of Chen et al. (2024). Their [layer, circuit] follows each name."
            yield Section("Key receivers", text, listed.reset_index())
    if (table := tables.get("layers")) is not None and table["edges"].any():
        both = charts.stack(table, "count", edges="Skill edges", key_receivers="Key receivers")
        both["value"] /= both.groupby(["skill", "count"])["value"].transform("sum")
        both = both.drop(columns=["value_low", "value_high"])
        figure = charts.lines(both, "layer", "value", "skill", "count", label="Share")
        yield Section("Stratification", "Where each skill's receivers are.", None, figure, "layers")
    if (table := tables.get("overlap")) is not None and table["contained"].notna().any():
        names = {
            "contained": "Edges contained",
            "chance": "By chance",
            "keys_contained": "Key receivers",
        }
        each = charts.stack(table, "measure", **names)
        figure = charts.matrices(each, "skill", "other", "value", "measure", label="%")
        text = (
            "How much of the column's skill graph the row's contains. The table also counts the "
            "paths of several edges that hold an edge of the other skill."
        )
        yield Section("Inclusiveness", text, table, figure, "overlap")
    if (table := tables.get("inclusive_paths")) is not None:
        text = "The strongest of those paths, with the edges that they share (Appendix G)."
        yield Section("Inclusive paths", text, table.groupby(["skill", "other"]).head(_SHOWN))


def _validation(tables: Tables) -> Iterator[Section]:
    """What the model does without the skill graphs, or with them alone."""
    if (table := tables.get("full_removal")) is not None:
        both = charts.stack(table, "removed", change="Its edges", random_change="Random edges")
        label = "Change in probability"
        figure = charts.bars(both, "of_skill", "value", "removed", "skill", label=label)
        text = (
            "Each panel's samples lose, from the full graph, the edges of the skill named below "
            "it, or as many random edges between the same layers. Where a skill has over half the "
            "edges between two layers, the random ones include some of its own, and so understate "
            "the difference. The changes are in the "
            "probability of the model's token, and beyond random is their difference."
        )
        yield Section("Removal from the full graph", text, table, figure, "full_removal")
    if (table := tables.get("removal")) is not None:
        by_skill = table[table["of_skill"] != ""]
        figure = charts.bars(by_skill, "of_skill", "kept", "removed", "skill", label="Outputs kept")
        text = "Each panel's samples lose edges of the skill named below it, from their own graphs."
        yield Section("Removal from the pruned graphs", text, table, figure, "removal")
        random = table[table["removed"].isin(["nothing", "random"])]
        figure = charts.lines(random, "count", "kept", "skill", label="Outputs kept")
        figure.axes[0].set_xscale("symlog", linthresh=50, linscale=0.3)
        figure.axes[0].set_xticks(counts := random["count"].unique(), map(str, counts))
        figure.axes[0].set_xlim(-10, 1.2 * counts.max())
        figure.supxlabel("Edges removed, at most (log scale above 50)", fontsize=9)
        yield Section("Removing random edges", figure=figure, name="random_removal")
    if (table := tables.get("outputs")) is not None:
        text = "t-SNE of the top five tokens' unembeddings, averaged by probability."
        yield Section("Outputs", text, figure=skill_figures.outputs(table), name="outputs")
    if (table := tables.get("thresholds")) is not None and table["edges"].any():
        figure = charts.lines(table, "delta", "edges", "skill", label="Edges")
        figure.axes[0].set_yscale("symlog")
        figure.axes[0].set(ylim=(0, None), ylabel="Edges (log scale above 2)")
        yield Section("Size against delta", figure=figure, name="thresholds")
    if (table := tables.get("faithfulness")) is not None:
        text = "Each sample keeps only those edges of its own graph whose effect is above delta."
        figure = charts.lines(table, "delta", "kept", "skill", label="Outputs kept")
        yield Section("Outputs against delta", text, figure=figure, name="faithfulness")
        names = {"kl_from_graph": "From its graph", "kl_from_model": "From the model"}
        both = charts.stack(table, "from", **names)
        figure = charts.lines(both, "delta", "value", "skill", "from", label="KL divergence")
        yield Section("KL divergence against delta", figure=figure, name="divergence")


def _samples(tables: Tables) -> Iterator[Section]:
    """How the samples and their three roles differ."""
    if (table := tables.get("bisections")) is not None:
        yield Section("Clustering", figure=skill_figures.bisections(table), name="bisections")
    if (table := tables.get("samples")) is not None and "original" in table:
        shown = table[table["cluster"] != "held out"].groupby(["skill", "cluster"]).head(_SHOWN)
        shown = shown.sort_values(["skill", "cluster"])[["skill", "cluster", "effect", "original"]]
        text = "The effect is the mean over the skill graph."
        yield Section("Samples of each cluster", text, shown)
    if (table := tables.get("absence")) is not None:
        ranked = table.sort_values(["skill", "kind", "absence"], ascending=[True, True, False])
        top = ranked[ranked["right"] >= 1].groupby(["skill", "kind"]).head(_SHOWN)
        text = (
            "Of the circuits that receive at least one skill edge in a right sample, those that "
            "lose the largest share in wrong ones. Picking the largest flatters them."
        )
        figure = None
        if len(top):
            places = top.assign(rank=top.groupby(["skill", "kind"]).cumcount() + 1)
            figure = charts.bars(places, "rank", "absence", "kind", "skill", label="Absence rate")
            figure.supxlabel("The circuit's place in the table", fontsize=9)
        yield Section("Wrong outputs", text, top, figure, "absence")
    if (table := tables.get("confounding")) is not None and table["share"].notna().any():
        figure = charts.matrices(table, "skill", "other", "share", "role", label="%")
        text = (
            "Of the edges in over half of a skill's background or self graphs, the share in each "
            "graph."
        )
        yield Section("Confounding", text, figure=figure, name="confounding")
    if (table := tables.get("densities")) is not None and table["edges"].any():
        text = "Edges in over a fifth of the original graphs. Skill edges lie at the lower right."
        yield Section("Effect densities", text, None, skill_figures.densities(table), "densities")


def _named(table: pd.DataFrame) -> pd.DataFrame:
    """Puts each circuit's name before the paper's index, if the table has names."""
    if "name" not in table:
        return table
    labels = dict(zip(table["circuit"], table["name"] + " " + table["circuit"], strict=True))
    return table.assign(**{c: table[c].map(labels) for c in ("circuit", "other") if c in table})


def _details(tables: Tables) -> Iterator[Section]:
    """What the key circuits do, and how much the graphs depend on the search."""
    if (table := tables.get("attention")) is not None:
        text = (
            "The key heads' mean attention to the first token, the previous one and their own. In "
            "a text of four or more tokens, the key token is the other one that gets the most "
            "attention, and key text is what that token most often is."
        )
        yield Section("Attention of key circuits", text, table)
    if (table := tables.get("patterns")) is not None:
        figure = skill_figures.heat_maps(_named(table), "query", "key", "weight", "circuit")
        text = "On one sample of each skill: queries down, keys across."
        yield Section("Attention patterns", text, figure=figure, name="patterns")
    if (table := tables.get("similarity")) is not None:
        figure = skill_figures.heat_maps(_named(table), "circuit", "other", "cosine", None)
        text = "The mean cosine between key circuits' outputs at the last position."
        yield Section("Similarity of key circuits", text, figure=figure, name="similarity")
    if (table := tables.get("backgrounds")) is not None:
        figure = charts.matrices(table, "form", "other", "hp", "graph", label="HP (%)")
        text = "The Hamming percentage (HP) is 0 for equal graphs and 100 for disjoint ones."
        yield Section("Induction's background forms", text, figure=figure, name="backgrounds")
    if (table := tables.get("strategies")) is not None:
        means = table.drop(columns="original").groupby("strategy", sort=False).mean().reset_index()
        shown = means.assign(measure="deleted")
        figure = charts.bars(shown, "strategy", "deleted", "measure", label="Share of edges")
        text = "Means over the texts. The Hamming distance is from breadth1."
        yield Section("Search strategies", text, means, figure, "strategies")
