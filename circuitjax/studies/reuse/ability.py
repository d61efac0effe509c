"""Whether the model can do a task. An ablation says nothing about one that it cannot."""

from collections.abc import Mapping

import numpy as np

from circuitjax import intervals
from circuitjax.tasks.chance import chance_levels, levels_to_beat
from circuitjax.tasks.task import Task

ACCURACIES = ("top_token", "best_label")


def accuracy_used(task: str, accuracy: str | None) -> str:
    """Which of the two accuracies the `accuracy` setting means for a task."""
    if accuracy == "by_task":
        return "top_token" if task == "addition" else "best_label"
    return str(accuracy)


def ability_rows(
    task: Task, intact: Mapping[str, np.ndarray], accuracy: str | None
) -> list[intervals.Row]:
    """Both accuracies of the intact model, from its outcomes [B] on the held-out examples.

    The model can do the task if the best label's 95% interval lies above chance, and so does the
    top token's where that is the accuracy in use.
    """
    used, chances = accuracy_used(task.name, accuracy), chance_levels(task, task.held_out)
    to_beat = levels_to_beat(task, task.held_out)
    rows: dict[str, intervals.Row] = {}
    for measure, chance in chances.items():
        correct, total = int(intact[measure].sum()), len(task.held_out)
        low, high = intervals.binomial_interval(correct, total)
        rows[measure] = {
            "task": task.name,
            "measure": measure,
            "used": measure == used,
            "num_eval": total,
            **intervals.columns("accuracy", correct / total, low, high),
            "chance": chance,
            "beats_chance": low > chance,
        }
    judged = {"best_label", used} & to_beat.keys()
    can_do = all(rows[measure]["accuracy_low"] > to_beat[measure] for measure in judged)
    return [
        row | {"can_do": can_do, "chance_used": to_beat.get(measure, np.nan)}
        for measure, row in rows.items()
    ]
