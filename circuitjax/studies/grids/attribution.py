"""One cell of a grid of attributions, and the cells' merged tables."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from circuitjax.api.attribute import Attribute
from circuitjax.api.evaluation.evaluate import evaluate
from circuitjax.doubts import doubt
from circuitjax.errors import warn
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.passes.patcher import Patcher
from circuitjax.results import evidence
from circuitjax.results.scores import Scores
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.grid import Cell
from circuitjax.runs.protocol import run_job
from circuitjax.studies.grids import cautions

EVALUATION = "evaluation"

_AUDITED = "examples", "metric", "clean", "corrupted", "top_token_accuracy", "best_label_accuracy"
_AREAS = [f"{area}{end}" for area in ("cpr", "cmd") for end in ("", "_low", "_high")]


def memory(job: Attribute, *, evaluated: bool) -> list[MemoryEstimate]:
    """The memory of each kind of batch in a cell."""
    if not evaluated:
        return job.memory()
    pairs = dataclasses.replace(job.scorer.pairs, examples=job.task.held_out or job.task.examples)
    parts, ablation = job.scorer.parts, job.method.ablation
    pairs = pairs.placed(parts.places)
    patcher = Patcher(
        job.model, pairs, parts, ablation, job.scorer.batch_size, dictionaries=job.dictionaries
    )
    return job.memory() + patcher.plan.memory


def run_cell(job: Attribute, folder: Path, *, evaluated: bool) -> None:
    """A run of `attribute` in the folder, and perhaps one of `evaluate` inside it."""
    if evaluated and not job.task.held_out:
        doubt("scored_pairs", "--evaluate would test the scored pairs. Give --num_eval too.")
    scores, metric = run_job(job, folder), job.scorer.pairs.metric
    if evaluated:
        evaluate(
            job.model,
            job.task,
            scores,
            metric=metric.function or metric.name,
            ablation=job.method.ablation,
            batch_size=job.scorer.batch_size,
            out=folder / EVALUATION,
        )


def merge(
    cells: Sequence[Cell], folder: Path, top: int, evaluated: bool
) -> dict[str, pd.DataFrame]:
    """`summary`, with a row for each cell, and `scores`, with each one's largest."""
    rows, scores = [], []
    for cell in cells:
        audit = read_manifest(folder / cell.folder)["audit"]
        rows.append({"cell": cell.label, **cell.columns} | {name: audit[name] for name in _AUDITED})
        if evaluated:
            summary = json.loads((folder / cell.folder / EVALUATION / "summary.json").read_bytes())
            rows[-1] |= {name: summary[name] for name in _AREAS}
            rows[-1]["is_finding"] = not (
                evidence.inability(summary) or evidence.why_no_curve(summary)
            )
        largest = Scores.load(folder / cell.folder).to_frame().head(top)
        scores.append(pd.DataFrame(dict(cell.columns), index=largest.index).join(largest))
    for caution in cautions.equal_weights(folder, {cell.label: cell.folder for cell in cells}):
        warn(caution)
    return {"summary": pd.DataFrame(rows), "scores": pd.concat(scores, ignore_index=True)}
