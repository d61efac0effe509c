"""What a user's circuit or array of masks means, on a model and a task."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.api.dictionaries import dictionaries_for
from circuitjax.errors import InputError, read_array, warn
from circuitjax.models.dictionaries.load import Dictionary, Sources, features_of, open_dictionaries
from circuitjax.models.model import Model
from circuitjax.parts.features import Features
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges, Experts, Neurons, Parts, parts_of
from circuitjax.parts.names import is_span
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.steering import edits_features
from circuitjax.requests.calls import PatchRequest
from circuitjax.results.circuit import Circuit, parts_for
from circuitjax.tasks.metrics import Metric
from circuitjax.tasks.places import Places, check_places, names_by
from circuitjax.tasks.task import Task


class Stack(NamedTuple):
    """Masks [masks, entries] over the same parts, and their `indices` among all those given."""

    parts: Parts
    dictionaries: list[Dictionary]
    keep: Any
    indices: Sequence[int]


def pairs_for(model: Model, task: Task, request: PatchRequest) -> Pairs:
    """The task under the request's metric and edit."""
    is_edited = edits_features(request.edit) and request.dictionary is not None
    dictionaries = open_dictionaries(model, request.dictionary) if is_edited else ()
    return Pairs.of(model, task, request.metric, request.edit, dictionaries)


def read_masks(
    model: Model, task: Task, metric: Metric, request: PatchRequest, show: bool = True
) -> tuple[list[Stack], tuple[int, ...]]:
    """What `patch` and `ablate` take as `keep`, and the axes along which its masks were stacked."""
    keep, dictionary, level, by = request.keep, request.dictionary, request.level, request.by
    is_only_edited = (
        edits_features(request.edit)
        and level != Features.level
        and not getattr(keep, "dictionaries", ())
    )
    dictionary = None if is_only_edited else dictionary
    circuits = [keep] if isinstance(keep, Circuit) else keep
    if isinstance(circuits, list | tuple) and {*map(type, circuits)} == {Circuit}:
        alike: dict[Parts, list[int]] = {}
        for index, circuit in enumerate(circuits):
            alike.setdefault(circuit_parts_on(circuit, model, task), []).append(index)
        stacks = [
            Stack(
                parts,
                _dictionaries_of(circuits[own[0]], dictionary, model, task, show),
                np.stack([circuits[index].kept for index in own]),
                own,
            )
            for parts, own in alike.items()
        ]
        return stacks, () if isinstance(keep, Circuit) else (len(circuits),)
    dictionaries = _dictionaries_of(None, dictionary, model, task, show)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(keep))
    keep = read_array("keep", keep, jnp.asarray if is_traced else np.asarray)
    if keep.dtype.kind in "OSU":
        raise InputError("keep is not an array of numbers, a Circuit or a list of circuits.")
    graph, levels = (
        graph_of(model.config, shared_kv=request.shared_kv),
        [level] if level else [*request.guessed_levels],
    )
    if graph.n_experts and not level:
        levels[levels.index(Neurons.level)] = Experts.level
    if Edges.level in levels and keep.shape[-2:] == (graph.n_sources, graph.n_readers):
        keep, levels = keep[..., *graph.edges], [Edges.level]
    places = () if by is None else names_by(by, task, metric)
    if not dictionaries and Features.level in levels:
        raise InputError("A mask of features needs `dictionary`.")
    kinds = (
        [features_of(model, dictionaries)] if dictionaries else [parts_of(graph, x) for x in levels]
    )
    parts = _fitting(keep.shape, [dataclasses.replace(each, places=places) for each in kinds])
    keep_ME = keep.reshape(-1, parts.size)
    stack = Stack(parts, dictionaries, keep_ME, range(len(keep_ME)))
    return [stack], keep.shape[: -2 if places else -1]


def circuit_parts_on(circuit: Circuit, model: Model, task: Task) -> Parts:
    """A circuit's parts. Refuses another architecture, and places that the task lacks."""
    parts = parts_for(circuit, model.config)
    has_no_scores = not circuit.scores.any()  # So its places were typed, and may be mistyped.
    check_places(parts.places, task, by_hand=has_no_scores)
    return parts


def _dictionaries_of(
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


def warn_of_gaps(places: Places | None) -> None:
    if places and places.has_gaps:
        warn(
            "Some tokens of these prompts are in none of the circuit's places, so every part is "
            "removed there. The prompts may be longer than those that were scored."
        )


def _fitting(shape: tuple[int, ...], kinds: Sequence[Parts]) -> Parts:
    """The first kind of part that masks of this shape fit: [..., parts] or [..., places, parts]."""
    graph, places = kinds[0].graph, kinds[0].places
    leading = [len(places)] if places else []
    for parts in kinds:
        if list(shape[-1 - len(leading) :]) == [*leading, parts.per_place]:
            return parts
    axes = "".join(f"{count}, " for count in leading)
    needed = ", ".join(f"[..., {axes}{parts.per_place}] for {parts.level}s" for parts in kinds)
    message = f"keep has the shape {shape}. This model needs {needed}."
    if Edges.level in (parts.level for parts in kinds):
        message += (
            f" A mask of edges may also be [..., {axes}{graph.n_sources}, {graph.n_readers}]."
        )
    if places and is_span(places[0]):
        message += f" The task's spans are {', '.join(places)}."
    raise InputError(message)
