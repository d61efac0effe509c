"""The report of the comparison of methods on the memory-circuit graph."""

from pathlib import Path

from circuitjax.reports import charts
from circuitjax.reports.page import Section, write_page
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import read_tables


def write(folder: Path) -> None:
    """Draws the page from the folder's tables."""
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
    write_page(folder, title, sections, findings=findings)
