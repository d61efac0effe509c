"""The study over several models or checkpoints: a run for each, and their tables merged."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from circuitjax.errors import InputError, warn
from circuitjax.models.loading import cards
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.grid import Cell, short_names
from circuitjax.runs.tables import Tables, read_tables
from circuitjax.studies.grids import cautions
from circuitjax.studies.reuse import paper

# These tables are too long to be worth a second copy, so they stay in each cell's own folder.
_UNMERGED = ("members", "ablations")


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
    return [Cell(label, model, dtype=dtype) for label, model in short_names(models)]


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
    if unknown := [name for name in checkpoints if name not in known]:
        raise InputError(f"{model} has no checkpoint {unknown[0]!r}. It has {', '.join(known)}.")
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


def merge(
    experiment: Experiment, cells: Sequence[Cell], folder: Path
) -> tuple[Tables, dict[str, Any]]:
    """The finished cells' tables with the paper's, and what the manifest says of them."""
    parts: dict[str, list[pd.DataFrame]] = {}
    for cell in cells:
        labels = {experiment.column: cell.label, **cell.columns}
        for name, table in read_tables(folder / cell.folder).items():
            if name not in _UNMERGED:
                parts.setdefault(name, []).append(pd.DataFrame(labels, table.index).join(table))
    tables = {name: pd.concat(each, ignore_index=True) for name, each in parts.items()}
    manifests = {cell.label: read_manifest(folder / cell.folder) for cell in cells}
    summary = {"analysis": manifests[cells[0].label]["analysis"]}  # All the cells have the same.
    for key in ("model_commit", "num_examples", "num_eval", "timing"):
        summary[key] = {label: manifest[key] for label, manifest in manifests.items()}
    runs = {cell.label: cell.folder for cell in cells}
    for caution in cautions.equal_weights(folder, runs):
        warn(caution)
    summary["warnings"] = cautions.cautions(folder, runs)
    return tables | experiment.paper_tables(tables), summary
