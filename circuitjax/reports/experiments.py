"""The reports of the scripts in experiments/: three grids of runs, and the methods compared."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from circuitjax.figures import charts
from circuitjax.reports.page import Section, write_page
from circuitjax.reports.reuse import reuse_findings
from circuitjax.reports.reuse.sections import DROPS, K, labelled
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import Tables, read_tables
from circuitjax.storage import MANIFEST
from circuitjax.studies.grids.cautions import cautions
from circuitjax.studies.reuse.paper import TITLES, at_threshold, plain_rows


def write_attributions(folder: Path) -> None:
    """Draws the page of a grid of attributions."""
    tables = read_tables(folder)
    summary = tables["summary"]
    if "is_finding" in summary:
        for area in ("cpr", "cmd"):
            summary = charts.blank(summary, area, ~summary["is_finding"])
    frame = summary.assign(model=(summary["model"] + " " + summary["revision"]).str.strip())
    ends = charts.stack(frame, "prompts", clean="clean", corrupted="corrupted")
    figure = charts.bars(ends, "model", "value", "prompts", "task", label="metric")
    text = "The metric, on a sample of each cell's examples."
    sections = [Section("Can the models do the tasks?", text, summary, figure, "metric")]
    if "cpr" in summary:
        areas = charts.stack(frame, "area", cpr="CPR", cmd="CMD")
        figure = charts.bars(areas, "model", "value", "area", "task", label="area")
        text = (
            "A higher circuit performance ratio (CPR) and a lower circuit-model distance (CMD) are "
            "better. Lines are 95% intervals. A cell is blank if its model is no better than the "
            "empty circuit, or all its scores are 0."
        )
        sections.append(Section("Faithfulness", text, None, figure, "faithfulness"))
    sections.append(Section("The largest scores", "A helpful part is negative.", tables["scores"]))
    able = (summary["clean"] > summary["corrupted"]).sum()
    finding = (
        f"{len(summary)} of {len(tables['cells'])} cells are finished. In {able} of them, the "
        "metric is higher on the clean prompts than on the corrupted ones."
    )
    _write_grid(folder, "A grid of attributions", "cell", tables, sections, [finding])


def write_methods(folder: Path) -> None:
    """Draws the page of the comparison of methods on the memory-circuit graph."""
    manifest, tables = read_manifest(folder), read_tables(folder)
    sections, findings = [], []
    if "recovery" in tables:
        table = tables["recovery"]
        text = (
            "The share of texts whose circuit keeps the model's top token, with exact 95% "
            "intervals. EAP and learned masks have as many edges as ACDC kept at that threshold. "
            "The greedy search keeps the token by construction, at a size of its own, and its "
            "deleted edges carry zero where the others' carry the corrupted run."
        )
        figure = charts.bars(table, "task", "kept", "method", "threshold", label="Outputs kept")
        sections.append(Section("Outputs kept (Table 1)", text, table, figure, "recovery"))
        texts = tables["texts"].query("kind == 'task'")
        for threshold, part in texts.groupby("threshold"):
            counts = part.groupby("method", sort=False)["keeps_token"].agg(["sum", "size"])
            shares = ", ".join(f"{m} {kept} of {size}" for m, kept, size in counts.itertuples())
            findings.append(f"At the threshold {threshold:g}, outputs kept: {shares}.")
    if "layers" in tables:
        table = tables["layers"]
        totals = table.groupby(["threshold", "method", "skill"])["edges"].transform("sum")
        shares = table.assign(share=table["edges"] / totals)
        figure = charts.lines(
            shares, "layer", "share", "skill", "method", row="threshold", label="Share of edges"
        )
        text = "The layers in which the edges of each skill's graph end. An empty graph is blank."
        sections.append(Section("Skills by layer (Appendix I)", text, table, figure, "layers"))
    if "overlap" in tables:
        table = tables["overlap"]
        text = (
            "The share of each row's graph that the column's holds. A method's graph is the edges "
            "in more than delta of its circuits. Skill paths also leave out what the background "
            "and self texts use. An empty graph is blank."
        )
        figure = charts.matrices(
            table, "skill", "other", "overlap", "method", row="threshold", label="Overlap (%)"
        )
        sections.append(Section("Overlap of skills (Table 11)", text, table, figure, "overlap"))
    sections.append(Section("Every circuit", table=tables["texts"]))
    title = f"Methods on the memory circuits of {manifest['settings']['model']}"
    write_page(folder, title, sections, findings)


def write_models(folder: Path) -> None:
    """Draws the page of the reuse study over several models."""
    _write_reuse(folder, "Circuit reuse across models", "model", _model_figures)


def write_checkpoints(folder: Path) -> None:
    """Draws the page of the reuse study over a training run's checkpoints."""
    _write_reuse(folder, "Circuit reuse over pretraining", "checkpoint", _checkpoint_figures)


def _write_reuse(
    folder: Path, title: str, column: str, figures: Callable[..., Iterator[Section]]
) -> None:
    """Draws `figures(plain tables, K, P)`, then the paper's tables.

    The findings are those of each model, or of the last checkpoint.
    """
    tables, findings, warnings = read_tables(folder), [], []
    tidy = {name: table for name, table in tables.items() if name not in (*TITLES, "cells")}
    labels = list(read_manifest(folder)["cells"])
    for label in labels[-1:] if column == "checkpoint" else labels:
        own = {name: table[table[column] == label] for name, table in tidy.items()}
        own = {name: table for name, table in own.items() if len(table)}
        findings += [f"{label}. {finding}" for finding in reuse_findings.findings(own)]
        warnings += [f"{label}. {caution}" for caution in reuse_findings.cautions(own)]
    plain = {name: labelled(table) for name, table in plain_rows(tidy).items()}
    sections = list(figures(plain, *reuse_findings.focus(tidy)))
    sections += [Section(TITLES[name], table=tables[name]) for name in TITLES if name in tables]
    _write_grid(folder, title, column, tables, sections, findings, warnings)


def _write_grid(
    folder: Path,
    title: str,
    cell: str,
    tables: Tables,
    sections: Sequence[Section],
    findings: Sequence[str],
    warnings: Sequence[str] = (),
) -> None:
    """Adds what every grid's page has: its runs, their warnings, and the first one's prompts."""
    manifest = read_manifest(folder)
    missing = [f"{label} is missing: {why}" for label, why in manifest["missing"].items()]
    warnings = [*missing, *cautions(folder, manifest["cells"]), *warnings]
    first = folder / next(iter(manifest["cells"].values()))
    runs = (read_manifest(path.parent) for path in sorted(first.rglob(MANIFEST)))
    examples: list[str] = next(filter(None, (run.get("example_prompts") for run in runs)), [])
    text = f"`circuitjax report FOLDER` draws the full report of one {cell}."
    sections = [*sections, Section("The runs", text, tables["cells"])]
    write_page(folder, title, sections, findings, warnings, examples)


def _model_figures(tables: Tables, top_k: float, threshold: float) -> Iterator[Section]:
    for name, place in (("reuse", "top"), ("necessity", "bottom")):
        if name in tables:
            frame = at_threshold(tables[name], 97)
            text = f"At P = {frame['P'].iloc[0]}, with 95% intervals."
            if name == "necessity":
                text += " Tasks that a model cannot do, and empty sets, are left out."
                frame = charts.blank(frame, name, frame["empty"] | ~frame["can_do"])
            figure = charts.lines(frame, K, name, "model", "task", label=name)
            yield Section(f"{name.capitalize()} (Figure 2, {place})", text, None, figure, name)

    if "specificity" in tables:
        frame = charts.rows_at(tables["specificity"], {"top_k": top_k, "threshold": threshold})
        frame = charts.stack(frame, "set", **DROPS)
        is_shown = frame["can_do"] & ~frame["empty"]
        shown = frame[is_shown].groupby("model")["task"].nunique()
        frame = charts.blank(frame, "value", ~(is_shown & (frame["model"].map(shown) > 1)))
        figure = charts.bars(frame, "task", "value", "set", "model", label="drop")
        text = (
            f"At K = {top_k:g}% and P = {threshold:g}%. A task is left out if the model cannot do "
            "it, its own set is empty, or no other task is left. The others' mean leaves out "
            "empty sets, and those of tasks that the model cannot do."
        )
        title = "A task's own set against the others' (Figure 4)"
        yield Section(title, text, None, figure, "specificity")
    if "overlap" in tables:
        frame = charts.rows_at(tables["overlap"], {"threshold": threshold})
        axes = "task", "other", "jaccard", "K"
        figure = charts.matrices(frame, *axes, row="model", label="Jaccard (%)")
        text = f"At P = {threshold:g}%."
        yield Section("Overlap between tasks (Figure 6)", text, None, figure, "overlap")
    if "layers" in tables:
        frame = tables["layers"]
        figure = charts.lines(frame, "layer", "cumulative", "task", "K", row="model", label="share")
        yield Section("Depth (Figure 7)", "Cumulative share by layer.", None, figure, "layers")


def _checkpoint_figures(tables: Tables, top_k: float, threshold: float) -> Iterator[Section]:
    reuse = tables["reuse"][tables["reuse"]["top_k"] == top_k]
    figure = charts.lines(reuse, "checkpoint", "reuse", "P", "task", label="reuse", graded=True)
    text = f"At K = {top_k:g}%, with 95% intervals."
    yield Section("Reuse (Figure 3, top)", text, None, figure, "reuse")

    if "necessity" in tables:
        frame = at_threshold(tables["necessity"], 95)
        frame = frame[frame["top_k"] == top_k]
        text = (
            f"At K = {top_k:g}% and P = {frame['P'].iloc[0]}, with 95% intervals. Necessity is "
            "the gap between the two ablations; it says nothing where the model cannot do the task."
        )
        names = {"baseline": "intact", "control": "without control", "ablated": "without shared"}
        lines = charts.stack(frame, "model", **names)
        figure = charts.lines(lines, "checkpoint", "value", "model", "task", label="accuracy")
        table = frame[["checkpoint", "task", *names, "necessity", "empty", "can_do"]]
        yield Section("Accuracy (Figure 3, bottom)", text, table, figure, "accuracy")
