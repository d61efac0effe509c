"""A folder's tables. The manifest lists them, so none of an earlier analysis is ever shown."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from circuitjax import storage
from circuitjax.errors import InputError
from circuitjax.hardware import cluster
from circuitjax.runs import migrate, saved
from circuitjax.runs.folder import Run, changes, read_manifest
from circuitjax.runs.protocol import Job

Tables = dict[str, pd.DataFrame]


class TablesJob(Job[Tables]):
    """A job whose result is tables by name."""

    uses_state = False

    def save(self, run: Run, result: Tables) -> Tables:
        result = self.earlier_tables(run) | result
        write_tables(run, result)
        return result

    def earlier_tables(self, run: Run) -> Tables:
        """The folder's whole tables, if they were made with these settings and any `parts`."""
        now = json.loads(storage.to_json(self.analysis())).get("analysis", {})
        changed = {name for name, *_ in changes(run.manifest.get("analysis"), now)}
        if "parts" not in now or not changed <= {"parts"}:
            return {}
        names = [name for name, rows in run.manifest.get("tables", {}).items() if rows]
        whole = cluster.agreed(lambda: [n for n in names if (run.path / f"{n}.csv").exists()])
        return _read(run, whole)

    def load(self, run: Run) -> Tables | None:
        return load_tables(run)


def load_tables(run: Run) -> Tables | None:
    """An open run's tables, if it is finished. All processes must ask."""
    return _read(run, run.manifest["tables"]) if run.finished else None


def _read(run: Run, names: Iterable[str]) -> Tables:
    texts = run.manifest.get("text_columns", {})
    return {x: migrate.upgraded_table(x, run.read_table(f"{x}.csv", texts[x])) for x in names}


def write_tables(run: Run, tables: Mapping[str, pd.DataFrame]) -> None:
    """Replaces a run's tables, while it is `finishing`."""
    known = dict.fromkeys([*run.manifest.get("tables", ()), *tables])
    run.record(tables=known)  # So that, after a kill, the next run still removes the old ones.
    for path in run.path.glob("*.csv"):
        if path.stem in known.keys() - tables.keys():
            saved.remove(path)
    for name, table in tables.items():
        storage.write_table(run.result(f"{name}.csv"), table)
    texts = {
        name: [key for key in table if pd.api.types.infer_dtype(table[key]) == "string"]
        for name, table in tables.items()
    }
    run.record(text_columns=texts, tables={name: len(table) for name, table in tables.items()})


def read_tables(folder: Path) -> dict[str, pd.DataFrame]:
    """The tables of a finished run."""
    manifest = read_manifest(folder)
    if not manifest["finished"]:
        raise InputError("Its tables are not written yet.")
    tables, texts = {}, manifest["text_columns"]
    for name, rows in manifest["tables"].items():
        table = storage.read_table(folder / f"{name}.csv", texts[name])
        tables[name] = migrate.upgraded_table(name, table)
        if len(tables[name]) != rows:
            raise InputError(
                f"{folder / name}.csv has {len(tables[name])} of its {rows} rows. "
                "Run its command again to rewrite it."
            )
    return tables
