"""The study over several models or checkpoints: a run for each, and their tables merged."""

import dataclasses
import gc
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from circuitjax.errors import InputError
from circuitjax.models import cards
from circuitjax.models.model import find_model
from circuitjax.runs import tables as stored
from circuitjax.runs.folder import digest, open_run, read_manifest
from circuitjax.studies.reuse import paper
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.studies.reuse.study import study_reuse

# Too long to be worth a second copy: they stay in each cell's own folder.
_UNMERGED = ("members", "ablations")

Tables = dict[str, pd.DataFrame]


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

    @property
    def folder(self) -> str:
        """Where its run is, inside the grid's folder."""
        return "runs/" + re.sub(r"[^\w.+-]|^\.", "_", self.label)


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What a grid varies, and which of the paper's tables come of it."""

    command: str
    column: str
    paper_tables: Callable[[Tables], Tables]


MODELS = Experiment("circuit_reuse", "model", paper.model_tables)
CHECKPOINTS = Experiment("pretraining_dynamics", "checkpoint", paper.checkpoint_tables)


def model_cells(models: Sequence[str], dtype: str | None) -> list[Cell]:
    """A cell for each hub id, folder or card, named by its last part where those all differ."""
    labels = [Path(model).name.removesuffix(".toml") for model in models]
    if len(set(labels)) < len(labels):
        labels = list(models)
    return [Cell(label, model, dtype=dtype) for label, model in zip(labels, models, strict=True)]


def checkpoint_cells(
    model: str | None, checkpoints: Sequence[str], dtype: str | None
) -> list[Cell]:
    """Some or all of a card's checkpoints; revisions of a hub model; or, with no model, folders."""
    if model is None:
        return model_cells(checkpoints, dtype)
    card = cards.read_card(model) if cards.is_card(model) else cards.Card(model)
    if not card.checkpoints:
        return [Cell(revision, model, revision, dtype) for revision in checkpoints]
    known = {each.name: each for each in card.checkpoints}
    if strays := [name for name in checkpoints if name not in known]:
        raise InputError(f"{model} has no checkpoint {strays[0]!r}. It has {', '.join(known)}.")
    return [
        Cell(
            each.name,
            each.model,
            each.revision,
            dtype or card.dtype,
            {"tokens_billions": each.tokens_billions},
        )
        for each in [known[name] for name in checkpoints or known]
    ]


def run_grid(
    experiment: Experiment,
    cells: Sequence[Cell],
    tasks: Sequence[Any],
    settings: ReuseSettings,
    out: str | os.PathLike[str],
) -> dict[str, str]:
    """Runs the cells that are not finished, one model in memory at a time, and merges them.

    A cell that fails does not stop the rest. Returns why each such cell is missing.

    Raises:
      InputError: Every cell failed. Earlier tables are left as they were.
    """
    _check(cells, experiment)
    with open_run(Path(out), experiment.command, {}) as run:
        done, missing = [], {}
        for number, cell in enumerate(cells, 1):
            print(f"{cell.label} ({number} of {len(cells)})", file=sys.stderr)
            try:
                source = find_model(cell.model, revision=cell.revision, dtype=cell.dtype)
                study_reuse(source, tasks, settings, out=run.folder / cell.folder)
                done.append(cell)
            except (InputError, MemoryError, RuntimeError) as error:  # JAX's are RuntimeErrors.
                missing[cell.label] = str(error) or repr(error)
                print(f"{cell.label} failed: {missing[cell.label]}", file=sys.stderr)
            gc.collect()  # The weights must go before the next ones come, cycles or not.
        if not done:  # Most likely a mistake in the flags, which must not cost the earlier tables.
            raise InputError(f"No {experiment.column} could be run, so no tables were written.")
        manifests = {cell.label: read_manifest(run.folder / cell.folder) for cell in done}
        state = digest([list(manifests.items()), missing])
        if run.manifest.get("state") != state or stored.finished_tables(run) is None:
            tables = _merge(experiment.column, done, run.folder)
            stored.write_tables(
                run,
                tables | experiment.paper_tables(tables),
                state=state,
                cells={cell.label: cell.folder for cell in done},
                missing=missing,
                **_summary(manifests),
            )
    return missing


def _check(cells: Sequence[Cell], experiment: Experiment) -> None:
    if not cells:
        raise InputError(f"There is nothing to run: give at least one {experiment.column}.")
    folders = [cell.folder.casefold() for cell in cells]
    if twice := [cell for cell in cells if folders.count(cell.folder.casefold()) > 1]:
        raise InputError(f"The {experiment.column} {twice[0].label} is given twice.")


def _merge(column: str, cells: Sequence[Cell], folder: Path) -> Tables:
    parts: dict[str, list[pd.DataFrame]] = {}
    for cell in cells:
        for name, table in stored.read_tables(folder / cell.folder).items():
            if name not in _UNMERGED:
                labels = pd.DataFrame({column: cell.label, **cell.columns}, index=table.index)
                parts.setdefault(name, []).append(labels.join(table))
    return {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}


def _summary(manifests: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The cells' common analysis, and what differs between them."""
    analyses = [manifest["analysis"] for manifest in manifests.values()]
    return {"analysis": analyses[0]} | {
        key: {label: manifest[key] for label, manifest in manifests.items()}
        for key in ("model_commit", "num_examples", "num_eval", "timing")
    }
