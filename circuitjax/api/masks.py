"""What a user's circuit or array of masks means, on a model and a task."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.api.dictionaries import opened, tested
from circuitjax.errors import InputError, read_array, warn
from circuitjax.models.dictionaries.load import Dictionary, Sources, features_of, reopened
from circuitjax.models.model import Model
from circuitjax.parts.features import Features
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges, Experts, Neurons, Parts, parts_of
from circuitjax.parts.names import is_span
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.steering import edits_features
from circuitjax.requests.calls import PatchRequest
from circuitjax.results.circuit import Circuit, parts_for
from circuitjax.tasks.places import Places, check_places, names_by
from circuitjax.tasks.task import Task


class Stack(NamedTuple):
    """Masks [masks, entries] over the same parts, and their `indices` among all those given."""

    parts: Parts
    dictionaries: list[Dictionary]
    keep: Any
    indices: Sequence[int]


class Masks:
    """What `patch` and `ablate` take as `keep`, in a stack for each kind of part.

    Attributes:
      leading: The axes along which the masks were given.
      order: Puts the rows of all the stacks back in the order given.
    """

    def __init__(self, model: Model, task: Task, request: PatchRequest, show: bool = True) -> None:
        self._model, self._task, self._request, self._show = model, task, request, show
        keep, is_edited = request.keep, edits_features(request.edit)
        edited = opened(model, request.dictionary) if is_edited else ()
        self._pairs = Pairs.of(model, task, request.metric, request.edit, edited)
        is_of_features = request.level == Features.level or bool(getattr(keep, "dictionaries", ()))
        self._given = None if is_edited and not is_of_features else request.dictionary
        self.leading: tuple[int, ...]
        if isinstance(keep, Circuit):
            self.stacks, self.leading = self._of_circuits([keep]), ()
        elif isinstance(keep, list | tuple) and {*map(type, keep)} == {Circuit}:
            self.stacks, self.leading = self._of_circuits(keep), (len(keep),)
        else:
            self.stacks, self.leading = self._of_array(keep)
        self.order = np.argsort([index for stack in self.stacks for index in stack.indices])

    def patchers(self, *, gradient: bool = False) -> Iterator[tuple[Patcher, Any]]:
        """The runner of each stack, and its masks."""
        for parts, dictionaries, keep_ME, _ in self.stacks:
            pairs = self._pairs.placed(parts.places)
            warn_of_gaps(pairs.places)
            problem = self._model, pairs, parts, self._request.ablation, self._request.batch_size
            yield Patcher(*problem, gradient=gradient, dictionaries=dictionaries), keep_ME

    def _of_circuits(self, circuits: Sequence[Circuit]) -> list[Stack]:
        alike: dict[Parts, list[int]] = {}
        for index, circuit in enumerate(circuits):
            alike.setdefault(circuit_parts_on(circuit, self._model, self._task), []).append(index)
        stacks = []
        for parts, own in alike.items():
            keep_ME = np.stack([circuits[index].kept for index in own])
            stacks.append(Stack(parts, self._dictionaries(circuits[own[0]]), keep_ME, own))
        return stacks

    def _of_array(self, keep: Any) -> tuple[list[Stack], tuple[int, ...]]:
        model, request, dictionaries = self._model, self._request, self._dictionaries()
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(keep))
        keep = read_array("keep", keep, jnp.asarray if is_traced else np.asarray)
        if keep.dtype.kind in "OSU":
            raise InputError("keep is not an array of numbers, a Circuit or a list of circuits.")
        graph = graph_of(model.config, shared_kv=request.shared_kv)
        levels = [request.level] if request.level else [*request.guessed_levels]
        if graph.n_experts and not request.level:
            levels[levels.index(Neurons.level)] = Experts.level
        if Edges.level in levels and keep.shape[-2:] == (graph.n_sources, graph.n_readers):
            keep, levels = keep[..., *graph.edges], [Edges.level]
        places = () if request.by is None else names_by(request.by, self._task, self._pairs.metric)
        if dictionaries:
            kinds: list[Parts] = [features_of(model, dictionaries)]
        elif Features.level in levels:
            raise InputError("A mask of features needs `dictionary`.")
        else:
            kinds = [parts_of(graph, level) for level in levels]
        parts = _fitting(keep.shape, [dataclasses.replace(each, places=places) for each in kinds])
        keep_ME = keep.reshape(-1, parts.size)
        stack = Stack(parts, dictionaries, keep_ME, range(len(keep_ME)))
        return [stack], keep.shape[: -2 if places else -1]

    def _dictionaries(self, circuit: Circuit | None = None) -> list[Dictionary]:
        """Those that a circuit was made with, or for an array of masks, those given."""
        model, given = self._model, self._given
        check_dictionary_use(circuit, given)
        records = circuit.dictionaries if circuit else ()
        found = reopened(model, records, given) if records else opened(model, given)
        return tested(model, found, [example.clean for example in self._task.examples], self._show)


def circuit_parts_on(circuit: Circuit, model: Model, task: Task) -> Parts:
    """A circuit's parts. Refuses another architecture, and places that the task lacks."""
    parts = parts_for(circuit, model.config)
    has_no_scores = not circuit.scores.any()  # So its places were typed, and may be mistyped.
    check_places(parts.places, task, by_hand=has_no_scores)
    return parts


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
