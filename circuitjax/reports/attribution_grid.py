"""The report of a grid of attributions."""

from pathlib import Path

from circuitjax.reports import charts
from circuitjax.reports.page import Section, write_page
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import read_tables


def write(folder: Path) -> None:
    """Draws the page from the merged tables."""
    missing, tables = read_manifest(folder)["missing"], read_tables(folder)
    summary = tables["summary"]
    frame = summary.assign(model=(summary["model"] + " " + summary["revision"]).str.strip())
    ends = charts.stack(frame, "prompts", clean="clean", corrupted="corrupted")
    figure = charts.bars(ends, "model", "value", "prompts", "task", label="metric")
    text = "The metric, on a sample of each cell's examples."
    sections = [Section("Can the models do the tasks?", text, summary, figure, "metric")]
    if "cpr" in summary:
        areas = charts.stack(frame, "area", cpr="CPR", cmd="CMD")
        figure = charts.bars(areas, "model", "value", "area", "task", label="area")
        text = "Higher CPR and lower CMD are better. Lines are 95% intervals."
        sections.append(Section("Faithfulness", text, None, figure, "faithfulness"))
    sections.append(Section("The largest scores", "A helpful part is negative.", tables["scores"]))
    text = "`circuitjax report FOLDER` draws the full report of one cell."
    sections.append(Section("The runs", text, tables["cells"]))
    able = (summary["clean"] > summary["corrupted"]).sum()
    findings = [
        f"{len(summary)} of {len(tables['cells'])} cells are finished. In {able} of them, the "
        "metric is higher on the clean prompts than on the corrupted ones."
    ]
    warnings = [f"{label} is missing: {why}" for label, why in missing.items()]
    write_page(folder, "A grid of attributions", sections, findings=findings, warnings=warnings)
