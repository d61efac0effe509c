"""A folder's tables. The manifest lists them, so none of an earlier analysis is ever shown."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from circuitjax import cluster
from circuitjax.errors import InputError
from circuitjax.runs import files, saved
from circuitjax.runs.folder import PAGE, Run, read_manifest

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
    "cell",
    "setting",
    "revision",
    "reason",
)


def write_tables(
    run: Run, tables: Mapping[str, pd.DataFrame], others: Sequence[str] = (), **entries: Any
) -> None:
    """Replaces a run's tables, removes the report drawn from the old ones, and finishes the run.

    `others` names the rest of its results.
    """
    known = dict.fromkeys([*run.manifest.get("tables", ()), *tables])
    run.record(finished=False, tables=known)
    figures = (run.folder / "figures").glob("*.p[nd][gf]")
    stale = [path for path in run.folder.glob("*.csv") if path.stem in known.keys() - tables.keys()]
    for path in [run.folder / PAGE, *figures, *stale]:
        saved.remove(path)
    for name, table in tables.items():
        files.write_table(run.folder / f"{name}.csv", table)
    lengths = {name: len(table) for name, table in tables.items()}
    run.finish([*(f"{name}.csv" for name in tables), *others], **entries, tables=lengths)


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
    if not run.finished:
        return None
    paths = {name: run.folder / f"{name}.csv" for name in run.manifest["tables"]}
    return {
        name: files.read_table(io.BytesIO(cluster.first_bytes(path.read_bytes)), _TEXT_COLUMNS)
        for name, path in paths.items()
    }
