"""The report of `circuitjax report A B ...`."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from circuitjax.api.compare_runs import WHOLE
from circuitjax.figures import charts
from circuitjax.intervals import describe
from circuitjax.reports.page import Section, write_page
from circuitjax.results.plots.curves import mark_levels
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import Tables, read_tables

_ORDERS = {"absolute": "Largest absolute score first", "helpful": "Most helpful first"}


def write(folder: Path) -> None:
    """Draws the page from the folder's tables."""
    manifest, tables = read_manifest(folder), read_tables(folder)
    sections = list(_curves(tables))
    if "agreement" in tables:
        sections += _rankings(tables, manifest["runs"])
    title = " against ".join(manifest["runs"])
    write_page(folder, title, sections, found := findings(tables), leading=len(found))


def _curves(tables: Tables) -> Iterator[Section]:
    if "circuits" in tables:
        yield Section("The circuits", "Brackets give 95% intervals.", tables["circuits"])
    if "curves" in tables:
        curves = tables["curves"].query("ranking != 'random' and requested > 0")
        size = "Share of the model's parts (log scale)"
        curves = curves.assign(**{size: curves["fraction"]}, order=curves["ranking"].map(_ORDERS))
        figure = charts.lines(curves, size, "faithfulness", "run", "order", label="Faithfulness")
        figure.set_size_inches(9.5, 3.8)
        for axes in figure.axes:
            axes.set_xscale("log")
            mark_levels(axes)
        text = "Sizes are shares, so that models can be compared. The dotted line is at 0.9."
        yield Section("Faithfulness by size", text, tables["curves"], figure, "faithfulness")


def _rankings(tables: Tables, runs: list[str]) -> list[Section]:
    tasks = dict(list(tables["largest"].groupby("task", sort=False)))
    has_one_unit = tables["largest"]["difference"].notna().all()
    return [
        Section(
            "Rank agreement",
            "Each point is one of the parts that are largest in either run.",
            tables["agreement"],
            charts.scatter(tasks, "first", "second", runs, diagonal=has_one_unit),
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
            "Difference = second - first. Scores of different metrics are compared by rank alone.",
            tables["differences"],
        ),
        Section("Settings that differ", table=tables["settings"]),
    ]


def findings(tables: Tables) -> list[str]:
    """The comparison in a few sentences."""
    found = []
    for row in tables.get("circuits", pd.DataFrame()).to_dict("records"):
        said = f"{row['run']} ({row['model']} on {row['task']})"
        if pd.isna(row["faithfulness"]):
            found.append(f"{said}: the model is no better than the empty circuit.")
            continue
        said += f": {row['kept']:,} of {row['parts']:,} {row['level']}s have faithfulness "
        areas = [
            f" {x.upper()} is {describe(row, x, '.3f')}."
            for x in ("cpr", "cmd")
            if pd.notna(row[x])
        ]
        found.append(f"{said}{describe(row, 'faithfulness', '.3f')}.{''.join(areas)}")
    for row in tables.get("agreement", pd.DataFrame()).to_dict("records"):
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
        differences = tables["differences"].query("task == @task").dropna(subset="difference")
        if len(differences) and not is_unscored:
            most = next(differences.itertuples())
            change = f"{most.name} differs most: by {most.difference:+.3g}, from {most.first:.3g}."
            sentences.append(change if most.difference else "No value differs.")
        found.append(" ".join(sentences))
    return found


def _how(by: str | None) -> str:
    """How parts were compared, if either run has places."""
    if by == WHOLE:
        return ", compared as whole parts, because the runs do not have the same places"
    return f", compared by {by}: each counts once at each {by}" if by else ""


def _overlap(overlap: pd.DataFrame) -> Figure:
    both = pd.concat([overlap, overlap.assign(task="chance", shared=overlap["chance"])])
    both = both.drop_duplicates(["task", "top_n"]).rename(columns={"top_n": "n (log scale)"})
    figure = charts.lines(both, "n (log scale)", "shared", "task", label="Share in both")
    figure.set_size_inches(6, 3.4)
    figure.axes[0].set(xscale="log", ylim=(-0.03, 1.03))
    return figure
