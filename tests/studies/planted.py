"""A substitute for the model, in which it is known which components each task needs."""

import dataclasses

import numpy as np

from circuitjax.api.ablate import Outcomes
from circuitjax.results.scores import Scores
from circuitjax.studies.reuse import worker
from circuitjax.tasks.task import Task
from tests import tiny

EXAMPLES, HELD_OUT = 20, 40

# Of 10 nodes, every task leans on m0 and m1. Each has a head of its own, and neurons of its own.
# An example of a task is right unless its head, or all of its own neurons, are gone.
OWN = {"sums": 0, "names": 1, "hard": 2}


def tasks(names=tuple(OWN)):
    def marked(examples, name):
        """The first example's row tells the kernels whose examples they have."""
        return dataclasses.replace(examples[0], row=OWN.get(name, 0)), *examples[1:]

    examples, held_out = tiny.task(EXAMPLES).examples, tiny.task(HELD_OUT, seed=1).examples
    return [Task(name, marked(examples, name), marked(held_out, name)) for name in names]


def install(monkeypatch, scattered=()):
    """Replaces the kernels, and returns the list to which each evaluated (task, mask) is added.

    The `scattered` tasks' scores are noise, so their shared sets are empty.
    """
    evaluated = []

    def attribute(scorer, _):
        examples, level, names = scorer.pairs.examples, scorer.parts.level, scorer.parts.names
        own = examples[0].row
        scores = np.random.default_rng(own).uniform(0, 0.1, (len(examples), len(names)))
        if own in map(OWN.get, scattered):
            pass
        elif level == "node":
            scores[:, [4, 9, own]] = -5, 4, -1
        else:
            scores[:, _own_neurons(own)] = -1
        return Scores(level, names, scores.mean(axis=0), scores.astype(np.float32))

    def ablate(sweep, keep, bar):
        examples = sweep.patcher.pairs.examples
        own, name = examples[0].row, list(OWN)[examples[0].row]
        evaluated.extend((name, mask.tobytes()) for mask in keep)
        if keep.shape[1] == 10:
            works = keep[:, [4, 9, own]].all(axis=1)
        else:
            works = keep[:, _own_neurons(own)].any(axis=1)
        known = np.arange(len(examples)) < (0 if name == "hard" else 36)
        right = works[:, None] & known
        best_label = right | (np.arange(len(known)) % 2 == 0)
        return vars(Outcomes(right.astype(np.float32), right, best_label))

    monkeypatch.setattr(worker, "_attribute", attribute)
    monkeypatch.setattr(worker, "_ablate", ablate)
    return evaluated


def _own_neurons(own):
    return [[*range(4, 28), *range(32, 56)][own * 11 + i] for i in range(11)]
