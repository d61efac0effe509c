"""The report of `circuitjax report A B`."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from circuitjax.api.compare_runs import WHOLE
from circuitjax.figures import style
from circuitjax.reports.page import Section, write_page
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import Tables, read_tables


def write(folder: Path) -> None:
    """Draws the page from the folder's tables."""
    manifest, tables = read_manifest(folder), read_tables(folder)
    first, second = manifest["runs"]
    sections = [
        Section(
            "Rank agreement",
            "Each point is one of the parts that are largest in either run.",
            tables["agreement"],
            _scatter(tables["largest"], first, second),
            "agreement",
        ),
        Section(
            "Overlap",
            "The share of one run's n largest parts that are among the other's n largest.",
            tables["overlap"],
            _overlap(tables["overlap"]) if len(tables["overlap"]) else None,
            "overlap",
        ),
        Section(
            "The largest differences",
            "difference = second - first. Scores of different metrics are compared by rank alone.",
            tables["differences"],
        ),
        Section("Settings that differ", table=tables["settings"]),
    ]
    title = f"{first} against {second}"
    write_page(folder, title, sections, findings(tables))


def findings(tables: Tables) -> list[str]:
    """The comparison in a few sentences."""
    found = []
    for row in tables["agreement"].to_dict("records"):
        task, parts = row["task"], f"{row['kind']}s"
        sentences = [f"{task}: {row['parts']:,} {parts}{_how(row.get('by'))}."]
        if is_unscored := pd.isna(row["same_sign_of_largest"]):
            sentences.append("Every score of a run is 0, so it has no ranking to compare.")
        if pd.notna(row["spearman"]):
            pearson = "" if pd.isna(row["pearson"]) else f"{row['pearson']:.3f}, and "
            sentences.append(f"Their correlation is {pearson}{row['spearman']:.3f} by rank.")
        if row["largest"] < row["parts"] and pd.notna(row["spearman_of_largest"]):
            sentences.append(
                f"The {row['largest']} largest have {row['spearman_of_largest']:.3f} by rank."
            )
        overlap = tables["overlap"].query("task == @task and top_n in (10, 100)")
        for size, share in overlap[["top_n", "shared"]].itertuples(index=False):
            sentences.append(f"The top {size} share {size * share:.0f}.")
        if pd.notna(row.get("both_kept")):
            sentences.append(
                f"The circuits keep {row['first_kept']:,.0f} and {row['second_kept']:,.0f}, of "
                f"which {row['both_kept']:,.0f} are in both."
            )
        for most in (
            tables["differences"]
            .query("task == @task")
            .dropna(subset="difference")
            .head(1)
            .itertuples()
        ):
            change = f"{most.name} differs most: by {most.difference:+.3g}, from {most.first:.3g}."
            if not is_unscored:
                sentences.append(change if most.difference else "No value differs.")
        found.append(" ".join(sentences))
    return found


def _how(by: str | None) -> str:
    """How parts were compared, if either run has places."""
    if by == WHOLE:
        return ", compared as whole parts, because the runs do not have the same places"
    return f", compared by {by}: each counts once at each {by}" if by else ""


def _scatter(largest: pd.DataFrame, first: str, second: str) -> Figure:
    figure, axes = style.panel(4.6, 4.0)
    if largest["difference"].notna().all():  # The two scores have one unit.
        axes.axline((0, 0), slope=1, **style.GUIDE)
    for index, (task, part) in enumerate(largest.groupby("task", sort=False)):
        look = style.series(index, label=f" {style.plain(task)}")
        axes.scatter(part["first"], part["second"], s=14, alpha=0.7, **look)
    axes.set(xlabel=style.plain(first, 50), ylabel=style.plain(second, 44))
    if len(largest):
        axes.legend(**style.LEGEND)
    return figure


def _overlap(overlap: pd.DataFrame) -> Figure:
    figure, axes = style.panel(5.4, 3.0)
    for index, (task, part) in enumerate(overlap.groupby("task", sort=False)):
        look = style.series(index, label=f" {style.plain(task)}")
        axes.plot(part["top_n"], part["shared"], markersize=4, **look)
        chance = " chance" if index == 0 else None
        axes.plot(part["top_n"], part["chance"], "--", label=chance, **style.GUIDE)
    axes.set(xscale="log", xlabel="n (log scale)", ylabel="Share in both", ylim=(-0.03, 1.03))
    axes.legend(**style.LEGEND)
    return figure
