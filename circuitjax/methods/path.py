"""Path patching: the effect that senders have through chosen receivers alone."""

import dataclasses
import functools
from typing import Any

import numpy as np

from circuitjax.errors import InputError, suggestion
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods.scorer import Scorer
from circuitjax.models.model import Model
from circuitjax.parts import patterns
from circuitjax.parts.graph import Graph, graph_of
from circuitjax.parts.kinds import Edges, Nodes, readers_like
from circuitjax.parts.names import Name, like, parse_all
from circuitjax.passes.loop import Driver
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.sweep import effects
from circuitjax.results.scores import Scores
from circuitjax.tasks.places import check_places, span_settings
from circuitjax.tasks.task import Task


class Path(Scorer):
    """Scores each head or MLP among the senders."""

    def __post_init__(self) -> None:
        if not isinstance(self.parts, Nodes):
            raise InputError("path scores heads and MLPs as senders: leave out level.")
        if "@" in self.method.senders:
            raise InputError("Name the place on the receivers, as in a9.h9<q>@END.")

    @functools.cached_property
    def _plan(self) -> tuple[Patcher, dict[str, np.ndarray]]:
        ends = self.method.senders, self.method.receivers
        patcher, paths = plan_paths(
            self.model, self._task, self.pairs, *ends, self.method.ablation, self.batch_size
        )
        paths = {name: paths[name] for name in Nodes(self.parts.graph).names if name in paths}
        if not paths:
            raise InputError("No head or MLP among the senders has an edge to any receiver.")
        return patcher, paths

    @property
    def _task(self) -> Task:
        return Task("given", tuple(self.pairs.examples))

    def memory(self) -> list[MemoryEstimate]:
        return self._plan[0].plan.memory

    def settings(self) -> dict[str, Any]:
        return super().settings() | (
            span_settings(self._task) if "@" in self.method.receivers else {}
        )

    def score(self, driver: Driver) -> Scores:
        patcher, paths = self._plan
        effects_BE = effects("paths", patcher, list(paths.values()), driver)
        return self.scores(
            effects_BE.mean(0, dtype=np.float64),
            names=np.array(list(paths)),
            per_example=effects_BE if self.per_example else None,
        )


def plan_paths(
    model: Model,
    task: Task,
    pairs: Pairs,
    senders: Any,
    receivers: Any,
    ablation: str,
    batch_size: int | None,
) -> tuple[Patcher, dict[str, np.ndarray]]:
    """A patcher of edges, and the entries of its mask that lead from each sender."""
    senders, receivers = parse_all(senders), parse_all(receivers)
    for name in (x for x in senders + receivers if x.is_inside_mlp):
        raise InputError(f"A path joins whole heads and MLPs, and {name} is a part of an MLP.")
    graph = graph_of(model.config, shared_kv=patterns.shares_kv(receivers))
    edges = Edges(graph, patterns.parts_named(graph, senders + receivers).places)
    check_places(edges.places, task, by_hand=True)
    pairs = pairs.placed(edges.places)
    if pairs.places:
        pairs = dataclasses.replace(
            pairs, places=dataclasses.replace(pairs.places, removal_wins=True)
        )
    return Patcher(model, pairs, edges, ablation, batch_size), _paths(edges, senders, receivers)


def _paths(edges: Edges, senders: list[Name], receivers: list[Name]) -> dict[str, np.ndarray]:
    """The entries of a mask that lead from each sender to the receivers."""
    graph, places = edges.graph, edges.places or ("",)
    (sources_E, readers_E), sources = graph.edges, edges.sources
    reads_PR = np.zeros((len(places), graph.n_readers), bool)
    for receiver in receivers:
        name, at_P = _at(receiver, places)
        reads_PR |= np.outer(at_P, _readers(graph, name))
    paths = {}
    for sender in senders:
        name, at_P = _at(sender, places)
        if not (is_sender_S := like(name, sources)).any():
            raise Nodes(graph).unknown(name)
        reaches_PE = at_P[:, None] & reads_PR[:, readers_E]
        for source in np.flatnonzero(is_sender_S):
            if len(entries := np.flatnonzero(reaches_PE & (sources_E == source))):
                paths[str(sender._replace(part=sources[source]))] = entries
    if not paths:
        raise InputError(
            "No sender has an edge to any receiver. A sender must be in an earlier layer than its "
            "receiver, and if both name a place, it must be the same one."
        )
    return paths


def _at(name: Name, places: tuple[str, ...]) -> tuple[str, np.ndarray]:
    part, place, origin = name
    at_P = like(place or "*", places)
    if origin or not at_P.any() or ("*" in place and place != "*"):
        raise InputError(f"{name} must name one span or position, as in {part}@-1.")
    return part, at_P


def _readers(graph: Graph, name: str) -> np.ndarray:
    if not (is_reader_R := readers_like(graph, name)).any():
        raise InputError(f"There is no receiver {name!r}.{suggestion(name, graph.readers)}")
    return is_reader_R
