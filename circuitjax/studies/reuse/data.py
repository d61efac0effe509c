"""The study's tasks: some examples for circuits, and others held out for accuracy."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from circuitjax.doubts import accepted_in, accepting, doubt
from circuitjax.errors import InputError, InputWarning, noting
from circuitjax.models.model import Model
from circuitjax.studies.reuse.settings import TASK_OPTIONS, ReuseSettings
from circuitjax.tasks import leaks, sources
from circuitjax.tasks.load import load_task
from circuitjax.tasks.options import Options
from circuitjax.tasks.tables.layouts import parse_columns
from circuitjax.tasks.task import Task

_PAPER_EXAMPLES = 1000
_MOST_HELD_OUT = 200


def load_tasks(model: Model, given: Sequence[Any], settings: ReuseSettings) -> dict[str, Task]:
    """The tasks by name. Each name is also a folder's, so no two may differ in case alone."""
    if isinstance(given, str | os.PathLike | Task):
        given = [given]
    if not (given := list(given)):
        raise InputError("There are no tasks. Give at least one, such as ioi.")
    tasks: dict[str, Task] = {}
    for source in given:
        with accepting(["missing_counterfactual"] if len(given) > 1 else []):  # All get the same.
            task = source if isinstance(source, Task) else _load(model, source, settings)
        scored = leaks.are_scored(task, task.held_out, leaks.fingerprints(task, task.examples))
        if any(scored):
            fair = tuple(x for x, leaked in zip(task.held_out, scored, strict=True) if not leaked)
            said = f"{sum(scored):,} held-out pairs repeat a scored one, and are left out."
            task = dataclasses.replace(task, held_out=fair, warnings=(*task.warnings, said))
        if task.name != sources.safe_name(task.name):
            raise InputError(f"A task's name must suit a folder, and {task.name!r} does not.")
        if task.name.casefold() in map(str.casefold, tasks):
            raise InputError(f"Two tasks are named {task.name}. Rename a file's with NAME=FILE.")
        tasks[task.name] = task
    if len(tasks) > 1 and all(
        "missing_counterfactual" in accepted_in(t.warnings) for t in tasks.values()
    ):
        doubt(
            "missing_counterfactual",
            f"None of these tasks has the counterfactual {settings.counterfactual}. Leave it out.",
        )
    elif len(tasks) > 1:  # No flag accepted these, so they are plain warnings.
        for name, task in tasks.items():
            plain = (x.removeprefix("Accepted missing_counterfactual: ") for x in task.warnings)
            tasks[name] = dataclasses.replace(task, warnings=tuple(plain))
    return tasks


def _load(model: Model, source: Any, settings: ReuseSettings) -> Task:
    source = list(source) if isinstance(source, Iterator) else source
    how = {name: getattr(settings, name) for name in (*TASK_OPTIONS, "seed", "digits", "bos")}
    columns = parse_columns(settings.columns)
    options = Options(how["seed"], how["counterfactual"], how["digits"], columns, how["encoding"])
    with warnings.catch_warnings(), noting():  # `load_task` gives the same warnings below.
        warnings.simplefilter("ignore", InputWarning)
        opened = sources.open_source(source, model.tokenizer, model.config.vocab_size, options)
    num_examples, num_eval = _sizes(opened, settings)
    return load_task(model, source, num_examples=num_examples, num_eval=num_eval, **how)


def _sizes(opened: sources.Opened, settings: ReuseSettings) -> tuple[int | None, int]:
    """How many examples give circuits (None: the rest of a file), and how many are held out."""
    rows, examples, held_out = opened.problems.count, settings.num_examples, settings.num_eval
    if examples is None and opened.default_examples:
        examples = min(_PAPER_EXAMPLES, rows - rows // 5)
    if settings.split == "extra":
        spare = min(examples, rows - examples) if examples else rows // 5
        return examples, max(0, min(_MOST_HELD_OUT, spare)) if held_out is None else held_out
    held_out = (examples or rows) // 5 if held_out is None else held_out
    if examples and held_out >= examples:
        raise InputError(
            f"With split=within, num_eval ({held_out}) is a part of num_examples ({examples}), "
            "and must be smaller."
        )
    return examples and examples - held_out, held_out
