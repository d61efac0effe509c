"""What the reports of the reuse study's two experiments share."""

from collections.abc import Callable, Iterator
from pathlib import Path

from circuitjax.reports import reuse_findings
from circuitjax.reports.page import Section, write_page
from circuitjax.reports.reuse_labels import labelled
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.tables import Tables, read_tables
from circuitjax.studies.reuse.paper import TITLES


def write_grid_page(
    folder: Path,
    title: str,
    column: str,
    figures: Callable[[Tables, float, float], Iterator[Section]],
    *,
    last_only: bool = False,
) -> None:
    """Draws `figures(plain tables, K, P)`, then the paper's tables.

    The findings are each cell's, or with `last_only` the last one's.
    """
    manifest, tables = read_manifest(folder), read_tables(folder)
    warnings = [f"{label} is missing: {why}" for label, why in manifest["missing"].items()]
    findings = []
    tidy = {name: table for name, table in tables.items() if name not in (*TITLES, "cells")}
    labels = list(manifest["cells"])
    for label in labels[-1:] if last_only else labels:
        own = {name: table[table[column] == label] for name, table in tidy.items()}
        own = {name: table for name, table in own.items() if len(table)}
        findings += [f"{label}. {finding}" for finding in reuse_findings.findings(own)]
        warnings += [f"{label}. {caution}" for caution in reuse_findings.cautions(own)]
    plain = {
        name: labelled(table[table["circuits"] == "plain"] if "circuits" in table else table)
        for name, table in tidy.items()
    }
    sections = list(figures(plain, *reuse_findings.focus(tidy)))
    sections += [Section(TITLES[name], table=tables[name]) for name in TITLES if name in tables]
    text = f"`circuitjax report FOLDER` draws the full report of one {column}."
    sections.append(Section("The runs", text, tables["cells"]))
    write_page(folder, title, sections, findings=findings, warnings=warnings)
