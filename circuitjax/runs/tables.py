"""A folder's tables. The manifest lists them, so none of an earlier analysis is ever shown."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from circuitjax.errors import InputError
from circuitjax.runs import files
from circuitjax.runs.folder import Run, read_manifest

_TEXT_COLUMNS = (
    "task",
    "other",
    "on",
    "ablated_task",
    "model",
    "checkpoint",
    "skill",
    "of_skill",
    "original",
    "background",
    "self",
    "top",
)


def write_tables(run: Run, tables: Mapping[str, pd.DataFrame], **entries: Any) -> None:
    """Replaces a run's tables, removes the report drawn from the old ones, and finishes the run."""
    known = dict.fromkeys([*run.manifest.get("tables", ()), *tables])
    run.record(finished=False, tables=known)
    figures = (run.folder / "figures").glob("*.p[nd][gf]")
    stale = [path for path in run.folder.glob("*.csv") if path.stem in known.keys() - tables.keys()]
    for path in [run.folder / "report.html", *figures, *stale]:
        path.unlink(missing_ok=True)
    for name, table in tables.items():
        files.write_table(run.folder / f"{name}.csv", table)
    run.record(
        **entries, tables={name: len(table) for name, table in tables.items()}, finished=True
    )


def read_tables(folder: Path) -> dict[str, pd.DataFrame]:
    """The tables of a finished run."""
    manifest = read_manifest(folder)
    if not manifest["finished"]:
        raise InputError("Its tables are not written yet.")
    tables = {}
    for name, rows in manifest["tables"].items():
        tables[name] = files.read_table(folder / f"{name}.csv", _TEXT_COLUMNS)
        if len(tables[name]) != rows:
            raise InputError(
                f"{folder / name}.csv has {len(tables[name])} of its {rows} rows. "
                "Run its command again to rewrite it."
            )
    return tables


def finished_tables(run: Run) -> dict[str, pd.DataFrame] | None:
    """The run's tables, or None if any has to be written."""
    try:
        return read_tables(run.folder)
    except InputError:
        return None
