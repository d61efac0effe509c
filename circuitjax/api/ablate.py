"""The metric and the accuracy of a model with some nodes, neurons or features ablated."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from circuitjax.api.masks import circuit_parts_on, dictionaries_of, parts_of_masks, warn_of_gaps
from circuitjax.choices import ABLATIONS
from circuitjax.doubts import Accept, accepts
from circuitjax.errors import InputError, check_batch_size, one_of, read_array
from circuitjax.figures import display
from circuitjax.models.dictionaries.load import Dictionary, Sources
from circuitjax.models.model import Model, as_model
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges, Neurons, Nodes, Parts
from circuitjax.passes.ablator import Ablator
from circuitjax.passes.pairs import Pairs
from circuitjax.results.circuit import Circuit
from circuitjax.runs.workspace import Workspace
from circuitjax.tasks import metrics
from circuitjax.tasks.task import Task

# Masks over the same parts: those, the masks' indices among all, and the booleans [masks, entries].
_Stack = tuple[Parts, list[int], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Outcomes:
    """How each example fares under each mask. Every array is [masks, examples].

    Attributes:
      metric: The metric on the clean prompt.
      top_token: Whether every token of the answer is the top one of the vocabulary.
      best_label: Whether the answer is likelier than every other label (or than the wrong answer,
        where a task has no labels). Under either accuracy, a tie is not right.
    """

    metric: np.ndarray
    top_token: np.ndarray
    best_label: np.ndarray

    def _repr_html_(self) -> str:
        import pandas as pd

        means = pd.DataFrame({name: values.mean(1) for name, values in vars(self).items()})
        title = f"Means over {self.metric.shape[1]:,} examples"
        return display.table(title, means.rename_axis("mask").reset_index())


@accepts
def ablate(
    model: Model | str | os.PathLike[str],
    task: Task,
    keep: ArrayLike | Circuit | Sequence[Circuit],
    *,
    ablation: str = "zero",
    metric: str | metrics.MetricFunction | None = None,
    batch_size: int | None = None,
    progress: bool = True,
    by: str | None = None,
    dictionary: Sources | None = None,
    accept: Accept = (),
) -> Outcomes:
    """Evaluates a stack of masks on the clean prompts, compiling once for each length bucket.

    A component with `keep` false is replaced: a head at its
    attention-weighted values, an MLP at what it adds to the stream, a neuron at its activation.
    A removed feature or error is replaced in the sum that makes up its dictionary's site.

    Args:
      model: From `load_model`, or what it takes.
      task: From `load_task`. Its `examples` are evaluated.
      keep: Booleans [masks, components], in the order of the `names` of their scores; or one
        `Circuit` of nodes, neurons or features, or several.
      ablation: As in `patch`, but `"zero"` by default.
      metric: As in `attribute`.
      batch_size: The most examples in a batch. By default chosen from the device's memory.
      progress: Whether long work shows a bar.
      by: With `"position"` or `"span"`, the booleans are [masks, places, components].
      dictionary: As in `patch`.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.

    >>> import circuitjax
    >>> model = circuitjax.load_model("openai-community/gpt2")
    >>> task = circuitjax.load_task(model, "ioi", num_examples=8)
    >>> keep = np.ones((2, 156), bool)
    >>> keep[1, 12] = False  # m0
    >>> intact, ablated = ablate(model, task, keep).metric.mean(axis=1)
    >>> bool(ablated < intact / 2)
    True
    """
    model = as_model(model)
    if metric == "kl":
        raise InputError("`ablate` does not measure kl. `patch` does.")
    check_batch_size(batch_size)
    one_of("ablation", ablation, ABLATIONS)
    pairs = Pairs.of(model, task, metric)
    keep = [keep] if isinstance(keep, Circuit) else keep
    if isinstance(keep, list | tuple) and keep and all(isinstance(x, Circuit) for x in keep):
        stacks = _stacks_of_circuits(keep, model, task)
        firsts: list[Any] = [keep[indices[0]] for _, indices, _ in stacks]
        opened = [dictionaries_of(each, dictionary, model, task, progress) for each in firsts]
    else:
        opened = [dictionaries_of(None, dictionary, model, task, progress)]
        keep = read_array("keep", keep, np.asarray)
        stacks = [_stack_of_array(keep, model, task, pairs, by, opened[0])]
    found = []
    for (parts, _, keep_ME), dictionaries in zip(stacks, opened, strict=True):
        placed = pairs.placed(parts.places)
        ablator = Ablator(model, placed, ablation, batch_size, dictionaries)
        warn_of_gaps(ablator.pairs)
        found.append(Workspace(progress=progress).run(ablator.loop(parts, keep_ME)))
    order = np.argsort(np.concatenate([indices for _, indices, _ in stacks]))
    return Outcomes(**{n: np.concatenate([each[n] for each in found])[order] for n in found[0]})


def _stacks_of_circuits(circuits: Sequence[Any], model: Model, task: Task) -> list[_Stack]:
    """Circuits of the same parts and places run together."""
    alike: dict[Parts, list[int]] = {}
    for index, circuit in enumerate(circuits):
        alike.setdefault(circuit_parts_on(circuit, model, task), []).append(index)
    if any(isinstance(parts, Edges) for parts in alike):
        raise InputError("`ablate` takes no circuits of edges. `patch` does.")
    return [(parts, own, np.stack([circuits[i].kept for i in own])) for parts, own in alike.items()]


def _stack_of_array(
    keep: np.ndarray,
    model: Model,
    task: Task,
    pairs: Pairs,
    by: str | None,
    dictionaries: list[Dictionary],
) -> _Stack:
    if keep.ndim != (2 if by is None else 3):
        graph = graph_of(model.config)
        raise InputError(
            f"The masks have the shape {keep.shape}. This model needs [masks, {Nodes(graph).size}] "
            f"for heads and MLPs, or [masks, {Neurons(graph).size}] for heads and neurons, or "
            "a column for each part of a `dictionary`. With `by`, and only then, an axis of places "
            "comes between the two."
        )
    parts = parts_of_masks(
        keep.shape,
        (Nodes.level, Neurons.level),
        model,
        task,
        pairs.metric,
        by=by,
        stack="masks",
        dictionaries=dictionaries,
    )
    if keep.dtype != bool and not np.isin(keep, (0, 1)).all():
        raise InputError("Masks must hold only True (kept) and False (ablated), or 1 and 0.")
    return parts, list(range(len(keep))), keep.astype(bool).reshape(len(keep), parts.size)
