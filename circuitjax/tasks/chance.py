"""The accuracy that a model reaches on a task without doing it."""

import collections
from collections.abc import Sequence

import numpy as np

from circuitjax.models.tokenizer import Tokens
from circuitjax.tasks.task import Example, Task


def chance_levels(task: Task, tested: Sequence[Example]) -> dict[str, float]:
    """What each accuracy on some of its examples would be for a model that ignores the question.

    For the top token, that model always gives the task's commonest answer. For the best label,
    it does that or picks a label at random, whichever is better.
    """
    examples, has_sets = task.examples + task.held_out, task.settings.get("answer_sets")
    answers = collections.Counter(
        answer for e in examples for answer in _right_answers(e, bool(has_sets))
    )
    constant = max(answers.values()) / len(examples)
    return {"top_token": constant, "best_label": max(constant, _random_label(tested))}


def levels_to_beat(task: Task, tested: Sequence[Example]) -> dict[str, float]:
    """What each accuracy must exceed to show that the model can do the task.

    If all examples have one answer, nothing exceeds chance. The best label alone is then judged,
    against a random label.
    """
    chances = chance_levels(task, tested)
    is_constant = chances["top_token"] == 1 and all(each.incorrect for each in tested)
    return {"best_label": _random_label(tested)} if is_constant else chances


def _right_answers(example: Example, has_sets: bool) -> list[Tokens]:
    if has_sets and example.correct_set:
        return [(token,) for token in set(example.correct_set)]
    return [example.correct]


def _random_label(tested: Sequence[Example]) -> float:
    """With no wrong answer, the best label is the top token, which a guess all but never hits."""
    shares = [1 / (len(e.labels) or 2) if e.incorrect or e.labels else 0 for e in tested]
    return float(np.mean(shares))
