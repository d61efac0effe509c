"""A grid of independent runs in one folder, which the jobs of an array share out."""

import dataclasses
import gc
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from circuitjax import storage
from circuitjax.errors import CommonError, InputError, OutOfStepError
from circuitjax.hardware import cluster
from circuitjax.runs import migrate
from circuitjax.runs import tables as stored
from circuitjax.runs.folder import MANIFEST, Run, digest, open_run, read_manifest
from circuitjax.runs.progress import announce

# The tables of finished cells in a grid's folder, and entries for its manifest.
Merge = Callable[[Sequence["Cell"], Path], tuple[dict[str, pd.DataFrame], dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Cell:
    """One run of a grid.

    Attributes:
      label: Its name in the merged tables.
      columns: More that the merged tables say of it.
    """

    label: str
    model: str
    revision: str | None = None
    dtype: str | None = None
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    task: str | None = None

    @property
    def name(self) -> str:
        """Its label, as the name of a file."""
        safe = re.sub(r"[^\w.+-]|^\.", "_", self.label)
        return safe if len(safe.encode()) <= 120 else f"{safe[:24]}-{digest(self.label)}"

    @property
    def folder(self) -> str:
        """Where its run is, inside the grid's folder."""
        return f"runs/{self.name}"


def short_names(paths: Sequence[str]) -> list[tuple[str, str]]:
    """A label beside each hub id, folder or file: its last part, where those all differ."""
    labels = [re.sub(r"\.(toml|[ct]sv|jsonl?|parquet)(\.gz)?$", "", Path(x).name) for x in paths]
    return list(zip(labels if len(set(labels)) == len(labels) else paths, paths, strict=True))


@dataclasses.dataclass(frozen=True)
class Grid:
    """Each cell's status is a file of its own, so that jobs share nothing until they merge.

    Attributes:
      request: JSON values for all that the cells' results depend on. A cell that was finished
        under another request counts as missing.
    """

    folder: Path
    command: str
    cells: Sequence[Cell]
    request: Any

    def __post_init__(self) -> None:
        if not self.cells:
            raise InputError("There is nothing to run: the grid has no cells.")
        names = [cell.name.casefold() for cell in self.cells]
        if twice := [cell for cell in self.cells if names.count(cell.name.casefold()) > 1]:
            raise InputError(f"The cell {twice[0].label} is given twice.")

    def shard(self, index: int, count: int) -> Sequence[Cell]:
        """One job's cells: every `count`th."""
        if not 0 <= index < count:
            raise InputError(f"shard_index is {index}; of {count} shards it is 0 to {count - 1}.")
        return self.cells[index::count]

    def run(self, cells: Sequence[Cell], work: Callable[[Cell, Path], object]) -> list[str]:
        """Runs cells, one model in memory at a time. Returns the labels of those that failed."""
        with open_run(self.folder, self.command, {}, wait=True):  # It refuses another's folder.
            failed = []
        for number, cell in enumerate(cells, 1):
            announce(f"{cell.label} ({number} of {len(cells)})")
            self._record(cell, "unfinished", "It is still running, or was stopped.")
            try:
                work(cell, self.folder / cell.folder)
            except Exception as error:
                reason = str(error) if isinstance(error, InputError) else repr(error)
                announce(f"{cell.label} failed: {reason}")
                self._record(cell, "failed", reason)
                failed.append(cell.label)
                if cluster.is_shared() and not isinstance(error, CommonError):
                    if isinstance(error, OutOfStepError) or not isinstance(error, InputError):
                        raise
                    cluster.roll_call(True)
            else:
                self._record(cell, "finished", "")
            gc.collect()  # The weights must go before the next ones come, cycles or not.
        return failed

    def merge(self, run: Run, merge: Merge, options: Any) -> dict[str, str] | None:
        """Writes the tables of all finished cells, whichever job ran them.

        `options` is JSON values for all else that `merge` depends on.

        Returns why each other cell is missing. With none finished it returns None and writes
        nothing: a mistake in the flags must not cost the earlier tables.
        """
        status = {cell.label: self._status(cell) for cell in self.cells}
        done = [cell for cell in self.cells if status[cell.label][0] == "finished"]
        if not done:
            return None
        missing = {label: why for label, (kind, why) in status.items() if kind != "finished"}
        state = digest(
            [status, migrate.grid_request(self.request), options, [*map(self._contents, done)]]
        )
        if run.manifest.get("state") != state or not run.is_whole():
            tables, entries = merge(done, run.path)
            rows = [(cell.label, *status[cell.label], cell.folder) for cell in self.cells]
            tables["cells"] = pd.DataFrame(rows, columns=["cell", "status", "reason", "folder"])
            cells = {cell.label: cell.folder for cell in done}
            with run.finishing(state=state, cells=cells, missing=missing, **entries):
                stored.write_tables(run, tables)
        return missing

    def _path(self, cell: Cell) -> Path:
        key = digest([migrate.grid_request(self.request), dataclasses.asdict(cell)])
        return self.folder / "status" / f"{cell.name}-{key}.json"

    def _contents(self, cell: Cell) -> str | None:
        """What a cell's runs were made with, or None unless they are there and whole."""
        folders = sorted(path.parent for path in (self.folder / cell.folder).rglob(MANIFEST))
        try:
            runs = [Run(folder, manifest=read_manifest(folder)) for folder in folders]
        except InputError:
            return None
        if not (runs and runs[0].is_whole()):
            return None
        whole = [json.loads((run.path / MANIFEST).read_bytes()) for run in runs if run.is_whole()]
        return digest([[each["settings"], each.get("analysis")] for each in whole])

    def _record(self, cell: Cell, status: str, reason: str) -> None:
        """A finished cell stays so, whatever keeps a later job from checking it."""
        if status == "finished" or self._status(cell)[0] != "finished":
            entries = {"status": status, "reason": reason, "contents": self._contents(cell)}
            version = {"format_version": storage.FORMAT_VERSION}
            storage.write_json(self._path(cell), entries | version)

    def _status(self, cell: Cell) -> tuple[str, str]:
        try:
            entries = json.loads(self._path(cell).read_bytes())
        except (OSError, ValueError):
            return "waiting", "It has not been run with these flags."
        if entries["status"] == "finished" and entries["contents"] != self._contents(cell):
            return "waiting", "Its files have changed since it was run with these flags."
        return entries["status"], entries["reason"]
