"""What a user's circuit or array of masks means, on a model and a task."""

import dataclasses
from collections.abc import Sequence

from circuitjax.api.dictionaries import dictionaries_for
from circuitjax.errors import InputError, warn
from circuitjax.models.dictionaries.load import Dictionary, Sources, features_of
from circuitjax.models.model import Model
from circuitjax.parts.features import Features
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges, Parts, parts_of
from circuitjax.passes.pairs import Pairs
from circuitjax.results.circuit import Circuit, parts_for
from circuitjax.tasks.metrics import Metric
from circuitjax.tasks.places import check_places, names_by
from circuitjax.tasks.task import Task


def circuit_parts_on(circuit: Circuit, model: Model, task: Task) -> Parts:
    """A circuit's parts. Refuses another architecture, and places that the task lacks."""
    parts = parts_for(circuit, model.config)
    has_no_scores = not circuit.scores.any()  # So its places were typed, and may be mistyped.
    check_places(parts.places, task, by_hand=has_no_scores)
    return parts


def dictionaries_of(
    circuit: Circuit | None, given: Sources | None, model: Model, task: Task, show: bool = True
) -> list[Dictionary]:
    """Those that a circuit was made with, or for an array of masks, those `given`."""
    check_dictionary_use(circuit, given)
    prompts = [example.clean for example in task.examples]
    return dictionaries_for(
        model, given, prompts, circuit.dictionaries if circuit else (), show=show
    )


def check_dictionary_use(circuit: Circuit | None, given: Sources | None) -> None:
    if circuit is not None and given is not None and not circuit.dictionaries:
        raise InputError(f"This circuit is of {circuit.level}s, and so needs no dictionary.")


def warn_of_gaps(pairs: Pairs) -> None:
    if pairs.places and pairs.places.has_gaps:
        warn(
            "Some tokens of these prompts are in none of the circuit's places, so every part is "
            "removed there. The prompts may be longer than those that were scored."
        )


def parts_of_masks(
    shape: tuple[int, ...],
    levels: Sequence[str],
    model: Model,
    task: Task,
    metric: Metric,
    *,
    by: str | None,
    shared_kv: bool = False,
    stack: str = "...",
    dictionaries: Sequence[Dictionary] = (),
) -> Parts:
    """The first kind of part that masks of this shape fit: [..., parts] or [..., places, parts].

    `stack` is what a message calls the leading axes. With `dictionaries`, the kind is features.
    """
    places = () if by is None else names_by(by, task, metric)
    graph, leading = graph_of(model.config, shared_kv=shared_kv), [len(places)] if places else []
    if not dictionaries and Features.level in levels:
        raise InputError("A mask of features needs `dictionary`.")
    kinds = (
        [features_of(model, dictionaries)] if dictionaries else [parts_of(graph, x) for x in levels]
    )
    kinds = [dataclasses.replace(parts, places=places) for parts in kinds]
    for parts in kinds:
        if list(shape[-1 - len(leading) :]) == [*leading, parts.per_place]:
            return parts
    axes = "".join(f"{count}, " for count in leading)
    needed = ", ".join(f"[{stack}, {axes}{parts.per_place}] for {parts.level}s" for parts in kinds)
    message = f"keep has the shape {shape}. This model needs {needed}."
    if any(isinstance(parts, Edges) for parts in kinds):
        message += (
            f" A mask of edges may also be [..., {axes}{graph.n_sources}, {graph.n_readers}]."
        )
    if by == "span":
        message += f" The task's spans are {', '.join(places)}."
    raise InputError(message)
