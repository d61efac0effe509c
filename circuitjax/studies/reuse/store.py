"""What the model computed: scores by task, and outcomes by mask. Saved as they come, if asked."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from circuitjax.passes.loop import State
from circuitjax.results.scores import Scores
from circuitjax.runs.folder import digest
from circuitjax.runs.workspace import Workspace
from circuitjax.studies.reuse.effects import MEASURES


class TaskStore:
    """One task's results. Without a folder, they are all held in memory.

    Attributes:
      outcomes: By mask key, then by measure: a value for each held-out example.
    """

    def __init__(self, workspace: Workspace, ablation: str) -> None:
        self.outcomes: dict[str, dict[str, np.ndarray]] = {}
        name = "grouped_mean" if ablation == "mean" else ablation  # Not one mean of all positions.
        self._workspace, self._ablations = workspace, workspace / f"{name}_ablations"
        self._held_scores: dict[str, dict[str, Any]] = {}
        for arrays in self._ablations.read_all():
            self._remember(arrays)

    def scores(self, level: str) -> Any:
        """Each example's scores [B, E], or None if they are yet to be computed."""
        fields = self._workspace.read(_file_of(level)) or self._held_scores.get(level, {})
        if (by_span := fields.get("per_example_by_span")) is not None:
            return by_span.reshape(len(by_span), -1)
        return fields.get("per_example")

    def metric_change(self, level: str) -> float:
        """The mean size of the change in the metric between the scored pairs' prompts, if known."""
        fields = self._workspace.read(_file_of(level)) or self._held_scores[level]
        if fields.get("clean") is None:
            return math.nan
        return float(np.abs(fields["clean"] - fields["corrupted"]).mean())

    def add_scores(self, level: str, score: Callable[[Workspace], Scores]) -> None:
        """`score` is given the place for its unfinished work."""
        state = self._workspace / f"{level}_state"
        scores = score(state)
        if self._workspace.folder is None:
            self._held_scores[level] = {"per_example": scores.per_example, **scores.details}
        else:
            scores.save(self._workspace.folder / _file_of(level))
            del scores  # They are mapped from the state, and a mapped file may not be removed.
            state.clean_up()

    def add_outcomes(self, keys: Sequence[str], outcomes: State) -> None:
        """Saves each chunk of masks in a file of its own, so that nothing saved is rewritten."""
        arrays = {"keys": np.array(keys)} | outcomes
        self._ablations.write(f"{digest(keys)}.npz", arrays)
        self._remember(arrays)

    def _remember(self, arrays: State) -> None:
        for index, key in enumerate(arrays["keys"].tolist()):
            self.outcomes[key] = {name: arrays[name][index] for name in MEASURES}


def _file_of(level: str) -> str:
    return "scores.npz" if level == "node" else f"{level}_scores.npz"
