"""What limits a grid's findings: its cells' own warnings, and cells with the same weights."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from circuitjax.results.scores import SCORES
from circuitjax.runs.folder import read_manifest
from circuitjax.storage import MANIFEST

_COMPARED_SCORES = 1000
_ROUNDING = 1e-6  # Of the largest score. An accelerator's sums need not repeat to the last bit.


def cautions(folder: Path, cells: Mapping[str, str]) -> list[str]:
    """The warnings of a grid, whose `cells` give each finished run's folder by its label."""
    own = [
        f"{label}. {warning}"
        for label, run in cells.items()
        for manifest in sorted((folder / run).rglob(MANIFEST))
        for warning in read_manifest(manifest.parent).get("warnings", ())
    ]
    return [*equal_weights(folder, cells), *dict.fromkeys(own)]


def equal_weights(folder: Path, cells: Mapping[str, str]) -> list[str]:
    """A warning for each group of cells with the same results on the same tasks.

    Commits cannot tell: the hub has many revisions that hold copies of one checkpoint.
    """
    groups: list[tuple[list[str], object, np.ndarray]] = []
    for label, run in cells.items():
        task, values = _results(folder / run)
        if not values.any():  # Any two models may have scores of 0.
            continue
        for labels, other_task, other in groups:
            is_comparable = task == other_task and values.shape == other.shape
            if is_comparable and np.abs(values - other).max() <= _ROUNDING * np.abs(values).max():
                labels.append(label)
                break
        else:
            groups.append(([label], task, values))
    return [
        f"The cells {', '.join(labels)} have identical scores, so they almost surely have the same "
        "weights. A curve through them is flat for that reason alone. Check the revisions."
        for labels, _, _ in groups
        if len(labels) > 1
    ]


def _results(run: Path) -> tuple[object, np.ndarray]:
    """A run's task, if it has only one, and an even sample of its mean scores."""
    values, task = [np.zeros(0)], None
    if (run / MANIFEST).exists():
        manifest = read_manifest(run)
        task = manifest.get("task")
        if "audit" in manifest:  # Some methods' scores are only ranks.
            values.append(np.array([manifest["audit"]["clean"]]))
    is_scored = False
    for path in sorted([*run.glob(SCORES), *run.glob(f"*/{SCORES}")]):
        with np.load(path) as stored:  # Unlike `Scores.load`, it leaves each example's unread.
            mean = stored["mean"]
        is_scored |= bool(mean.any())
        values.append(mean[:: -(-len(mean) // _COMPARED_SCORES)])
    return task, np.concatenate(values) if is_scored else np.zeros(0)
