"""One skill as its graphs show it: its samples, its graph and its paths."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from circuitjax import intervals, storage
from circuitjax.studies.skills import clustering, paths
from circuitjax.studies.skills.effects import Samples
from circuitjax.studies.skills.records import Records
from circuitjax.studies.skills.settings import SkillSettings

RESAMPLES = 400
# With clustering, this many distinct resamples are each clustered anew.
RECLUSTERED = 100

_PATHS_AT_ONCE = 50_000


@dataclasses.dataclass(frozen=True, eq=False)
class Skill:
    """A skill's samples and what was found in them.

    Attributes:
      graph: bool [E], the skill graph.
      paths: By length; None if they were not listed.
    """

    name: str
    delta: float
    seed: int
    everyone: Samples
    clusters: clustering.Clusters
    graph: np.ndarray
    paths: list[paths.Paths] | None

    @classmethod
    def find(cls, records: Records, name: str, settings: SkillSettings) -> "Skill":
        """Clusters the skill's samples, and finds its graph and paths."""
        everyone = Samples(records, np.flatnonzero(records.skill == name), settings.preset)
        clusters = clustering.find_clusters(everyone, settings.cluster, settings.seed)
        delta = settings.delta_of(name)
        graph_E = clusters.kept.graph(delta)
        found = paths.find_paths(clusters.kept, delta) if "paths" in settings.parts else None
        if found and settings.skill_graph == "paths":
            for each in found:
                counts = np.rint(each.effects * len(clusters.kept))
                graph_E[each.edges[counts >= clusters.kept.supported(delta)]] = True
        return cls(name, delta, settings.seed, everyone, clusters, graph_E, found)

    @property
    def samples(self) -> Samples:
        """The samples that the effects are measured on."""
        return self.clusters.kept

    @functools.cached_property
    def resampled(self) -> np.ndarray:
        """The single-edge skill graph of each bootstrap resample of the samples: bool [I, E]."""
        if len(held_out := self.clusters.held_out):
            pool = self.everyone.subset(~np.isin(self.everyone.rows, held_out.rows))
            kept = (clustering.reclustered(pool, self.seed, each) for each in range(RECLUSTERED))
            graphs_IE = np.array([samples.graph(self.delta) for samples in kept])
            return np.tile(graphs_IE, (RESAMPLES // RECLUSTERED, 1))
        samples, needed = self.samples, self.samples.supported(self.delta)
        can_reach_E = intervals.can_reach(samples.counts, needed, len(samples))
        near = np.flatnonzero(samples.allowed & can_reach_E)
        weights_IB = intervals.draw_resamples(len(samples), RESAMPLES, self.seed).astype(np.float32)
        counts_IE, start = np.zeros((RESAMPLES, len(near))), 0
        for terms_BE in samples.terms(near):
            counts_IE += weights_IB[:, start : start + len(terms_BE)] @ terms_BE
            start += len(terms_BE)
        graphs_IE = np.zeros((RESAMPLES, samples.edges.count), bool)
        graphs_IE[:, near] = counts_IE >= needed
        return graphs_IE

    def received(self, graph_E: np.ndarray | None = None) -> np.ndarray:
        """The edges that each circuit receives [L, 2H + 1], by default of the skill graph."""
        edges = self.samples.edges
        receivers = edges.ends[0][self.graph if graph_E is None else graph_E]
        return np.bincount(receivers, minlength=edges.size).reshape(edges.n_layers, edges.width)


def write_paths(path: Path, skills: Sequence[Skill]) -> None:
    """Writes every skill path as JSON, one to a line, without holding the text in memory."""
    with storage.atomic(path) as file:
        for index, skill in enumerate(skills):
            file.write(f"{',' if index else '{'}\n{json.dumps(skill.name)}: [".encode())
            separator = "\n"
            for same_length in skill.paths or []:
                for start in range(0, len(same_length.edges), _PATHS_AT_ONCE):
                    part = slice(start, start + _PATHS_AT_ONCE)
                    chunk = paths.Paths(same_length.edges[part], same_length.effects[part])
                    file.write((separator + ",\n".join(_entries(skill, chunk))).encode())
                    separator = ",\n"
            file.write(b"]")
        file.write(b"}\n")


def _entries(skill: Skill, chunk: paths.Paths) -> list[str]:
    edges, alike = skill.samples.edges, skill.clusters.held_out_alike
    receivers_E, senders_E = edges.ends
    layer, circuit = edges.place(np.c_[senders_E[chunk.edges[:, 0]], receivers_E[chunk.edges]])
    nodes = (layer * (edges.width + 4) + circuit).tolist()
    ends = ["}"] * len(nodes)
    if len(alike):
        ends = [f', "held_out_effect": {x}}}' for x in paths.effects_on(alike, chunk).tolist()]
    rows = zip(nodes, chunk.effects.tolist(), ends, strict=True)
    return [f'{{"nodes": {each}, "effect": {effect}{end}' for each, effect, end in rows]
