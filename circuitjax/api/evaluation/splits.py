"""Which of a task's pairs test a circuit, and which choose its size. None of this needs a model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from circuitjax.doubts import doubt
from circuitjax.errors import noting
from circuitjax.results.circuit import Circuit
from circuitjax.tasks import leaks
from circuitjax.tasks.load import task_settings
from circuitjax.tasks.sources import GENERATED
from circuitjax.tasks.task import Example, Task

_MOST_CHOOSING = 40


class Split(NamedTuple):
    """The pairs of an evaluation.

    Attributes:
      tested: The held-out pairs, or else the task's examples, less those that were scored.
      choosing: The pairs on which a circuit's size is searched for.
      first_tested: If those are the first of `tested`, the index of the first that is not.
      is_held_out: Whether no tested pair was scored, or None if that is not known.
      num_left_out: How many pairs were left out for having been scored.
      notes: What was accepted, for the report.
    """

    tested: Sequence[Example]
    choosing: Sequence[Example]
    first_tested: int
    is_held_out: bool | None
    num_left_out: int
    notes: Sequence[str]

    @property
    def is_choice_apart(self) -> bool:
        """Whether the pairs that choose the size are others than those that test it."""
        return bool(self.first_tested) or self.choosing[0] is not self.tested[0]


def split_of(task: Task, circuit: Circuit) -> Split:
    """Refuses a task that has only pairs which made the circuit's scores."""
    offered, before = task.held_out or task.examples, circuit.settings.get("task", {})
    if (scored_B2 := _scored(task, circuit)) is None:
        is_held_out = _is_held_out_by_settings(before, task_settings(task))
        is_scored_B = [is_held_out is False] * len(offered)
    else:
        is_held_out, is_scored_B = True, leaks.are_scored(task, offered, scored_B2)
    tested, scored = (
        [each for each, is_scored in zip(offered, is_scored_B, strict=True) if is_scored == wanted]
        for wanted in (False, True)
    )
    with noting() as notes:
        if not tested:
            doubt(
                "scored_pairs",
                "These pairs were used to make the scores, so they would flatter any circuit. To "
                "hold others out, give the scoring and the evaluation the same --num_eval (in "
                "Python, num_eval= in load_task).",
            )
    choosing = task.examples if task.held_out else scored
    if not tested:
        return Split(scored, choosing[:_MOST_CHOOSING], 0, False, 0, notes)
    half = 0 if choosing else min(len(tested) // 2, _MOST_CHOOSING)
    choosing = choosing or tested[: max(half, 1)]
    return Split(tested, choosing[:_MOST_CHOOSING], half, is_held_out, len(scored), notes)


def _scored(task: Task, circuit: Circuit) -> np.ndarray | None:
    """The scored pairs' fingerprints. Scores that have none may still name this very task."""
    before = circuit.settings.get("task", {})
    if circuit.fingerprints is not None:
        return circuit.fingerprints
    if before.get("tokens_digest") != task_settings(task)["tokens_digest"]:
        return None
    return leaks.fingerprints(task, (task.held_out + task.examples)[-before["num_examples"] :])


def _is_held_out_by_settings(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool | None:
    """What the two tasks' sources and splits tell. Rows in memory have no name to go by."""
    source = now.get("source")
    identity = "seed" if source in GENERATED else "tokens_digest" if source == "rows" else "source"
    if source is None or before.get("source") != source or before.get(identity) != now[identity]:
        return None
    is_same_order = bool(before.get("shuffled")) == bool(now.get("shuffled"))
    is_set_aside = is_same_order and 0 < now["num_eval"] <= before["num_eval"]
    if not is_set_aside or before.get("split") == "held_out":
        return False
    # A file is known here only by its name, and its rows may have changed.
    return True if source in GENERATED else None
