"""The tables that need graphs alone."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from circuitjax import intervals
from circuitjax.choices import KEY_EDGES
from circuitjax.intervals import Row
from circuitjax.studies.reuse import sets
from circuitjax.studies.skills.records import ROLES, Records
from circuitjax.studies.skills.skill import RECLUSTERED, RESAMPLES, Skill

DELTAS = tuple(step / 10 for step in range(10))

_HIGH_EFFECT = 0.5
_MOST_INCLUSIVE = 1000
_BINS = np.linspace(0, 1, 11)


def finding_tables(records: Records, skills: Sequence[Skill]) -> dict[str, pd.DataFrame]:
    """The tables by name. Those with no rows are left out, except `edges`."""
    each = {
        "skills": _summary,
        "edges": _edges,
        "receivers": _receivers,
        "layers": _layers,
        "samples": _samples,
        "bisections": _bisections,
        "thresholds": _thresholds,
        "densities": _densities,
        "absence": _absence,
    }
    rows = {
        name: [{"skill": skill.name, **row} for skill in skills for row in make(skill)]
        for name, make in each.items()
    }
    rows |= {"overlap": list(_overlap(skills)), "confounding": list(_confounding(skills))}
    rows["inclusive_paths"] = list(_inclusive_paths(skills))
    none = records.edges.table(np.zeros(records.edges.count, bool)).assign(effect=0.0, skill="")
    tables = {name: pd.DataFrame(table) for name, table in rows.items() if table}
    return tables | {"edges": tables.get("edges", none)}


def _with_margin(
    name: str, value: float, resampled_I: np.ndarray, samples: int, most: float = math.inf
) -> Row:
    """The columns of a value and its symmetric interval, clipped to between 0 and `most`."""
    if samples < 2:  # Every resample would be the same.
        return intervals.columns(name, value, math.nan, math.nan)
    margin = intervals.symmetric_margin(value, resampled_I)
    return intervals.columns(name, value, max(value - margin, 0.0), min(value + margin, most))


def _summary(skill: Skill) -> Iterator[Row]:
    samples, clusters, graph_E = skill.samples, skill.clusters, skill.graph
    single_E, layer_E = samples.graph(skill.delta), samples.edges.ends[0] // samples.edges.width

    def depth(name: str, counted_E: np.ndarray) -> Row:
        """The mean layer of the receivers of the counted edges."""
        value, resampled_I = (
            _ratio(graphs_E @ (layer_E * counted_E), graphs_E @ counted_E.astype(int))
            for graphs_E in (single_E, skill.resampled)
        )
        return _with_margin(name, float(value), resampled_I, len(samples))

    order = np.random.default_rng(skill.seed).permutation(len(samples))
    halves = [samples.subset(half) for half in np.array_split(order, 2) if len(half)]
    graphs = [half.graph(skill.delta) for half in halves]
    yield {
        "num_samples": len(skill.everyone),
        "num_kept": len(samples),
        "num_held_out": len(clusters.held_out),
        "num_held_out_alike": len(clusters.held_out_alike),
        "num_reclustered": RECLUSTERED if len(clusters.held_out) else 0,
        "delta": skill.delta,
        "graph_edges": int(graph_E.sum()),
        **_with_margin("single_edges", int(single_E.sum()), skill.resampled.sum(1), len(samples)),
        "paths": math.nan if skill.paths is None else sum(len(p.edges) for p in skill.paths),
        "longest_path": skill.paths[-1].edges.shape[1] if skill.paths else math.nan,
        "key_receivers": int((skill.received() > KEY_EDGES).sum()),
        # The last layer can hold most of a skill's edges, so the depth is given both ways.
        **depth("depth", layer_E < samples.edges.n_layers - 1),
        **depth("depth_with_last", layer_E >= 0),
        **{name: _ratio(x[graph_E].sum(), graph_E.sum()) for name, x in _effects(skill).items()},
        "split_half_jaccard": sets.jaccard(*graphs) if len(graphs) == 2 else math.nan,
    }


def _effects(skill: Skill) -> dict[str, np.ndarray]:
    return {
        "effect": skill.samples.effects,
        "held_out_effect": skill.clusters.held_out_alike.effects,
        "all_held_out_effect": skill.clusters.held_out.effects,
    }


def _edges(skill: Skill) -> Iterator[Row]:
    effects = {name: values_E[skill.graph] for name, values_E in _effects(skill).items()}
    yield from skill.samples.edges.table(skill.graph).assign(**effects).to_dict("records")


def _receivers(skill: Skill) -> Iterator[Row]:
    for receiver, count in enumerate(skill.received().ravel()):
        if count:
            yield _circuit(skill, receiver) | {"edges": count, "key": count > KEY_EDGES}


def _circuit(skill: Skill, index: int) -> Row:
    layer, circuit = skill.samples.edges.place(index)
    return {"name": str(skill.samples.edges.names[index]), "layer": layer, "circuit": circuit}


def _layers(skill: Skill) -> Iterator[Row]:
    for layer, counts in list(enumerate(skill.received()))[1:]:
        yield {"layer": layer, "edges": counts.sum(), "key_receivers": (counts > KEY_EDGES).sum()}


def _samples(skill: Skill) -> Iterator[Row]:
    everyone, text = skill.everyone, skill.everyone.records.text
    chosen = np.flatnonzero(skill.graph)
    effects_B = np.concatenate([_ratio(x.sum(1), len(chosen)) for x in everyone.terms(chosen)])
    group = dict.fromkeys(skill.clusters.held_out.rows.tolist(), "held out")
    group |= dict.fromkeys(skill.samples.rows.tolist(), "high")
    for row, effect in zip(everyone.rows.tolist(), effects_B, strict=True):
        texts = {} if text is None else dict(zip(ROLES, text[row].tolist(), strict=True))
        yield {"sample": row, "cluster": group.get(row, "low"), "effect": effect, **texts}


def _bisections(skill: Skill) -> Iterator[Row]:
    for number, split in enumerate(skill.clusters.bisections, 1):
        for name, size, effects in zip(("high", "low"), split.sizes, split.effects, strict=True):
            where = {"bisection": number, "accepted": split.accepted, "cluster": name, "size": size}
            yield from (where | {"rank": rank, "effect": x} for rank, x in enumerate(effects))


def _thresholds(skill: Skill) -> Iterator[Row]:
    for delta in DELTAS:
        yield {"delta": delta, "edges": int(skill.samples.graph(delta).sum())}


def _densities(skill: Skill) -> Iterator[Row]:
    """The joint histogram of Eff in the original and in another role, of edges above 0.2."""
    original_E, *others = skill.samples.held / len(skill.samples)
    centres, seen_E = (_BINS[1:] - 0.05).round(2), original_E > 0.2
    for role, other_E in zip(ROLES[1:], others, strict=True):
        counts = np.histogram2d(original_E[seen_E], other_E[seen_E], [_BINS, _BINS])[0]
        for (i, j), count in np.ndenumerate(counts.astype(int)):
            yield {"role": role, "in_original": centres[i], "in_role": centres[j], "edges": count}


def _absence(skill: Skill) -> Iterator[Row]:
    """(N+ - N-) / N+, where N is the skill edges that a circuit receives in the mean sample."""
    records, samples = skill.everyone.records, skill.samples
    if records.error_deleted is None or records.error_kind is None:
        return
    edges, chosen = samples.edges, np.flatnonzero(skill.graph)
    receivers, places = np.unique(edges.ends[0][chosen], return_inverse=True)
    into_ER = places[:, None] == np.arange(len(receivers))

    def received(deleted_B: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean [R], and its resamples [I, R]."""
        counts_BR = np.unpackbits(~deleted_B, axis=-1)[:, chosen] @ into_ER.astype(np.float32)
        weights_IB = intervals.resample_counts(len(counts_BR), skill.seed)[:RESAMPLES]
        return counts_BR.mean(0), weights_IB @ counts_BR / len(counts_BR)

    # Wrong samples were not clustered, so they are compared with all the right ones.
    right_R, right_IR = received(records.deleted[skill.everyone.rows[:2000], 0])
    own = records.error_skill == skill.name
    for kind in dict.fromkeys(records.error_kind[own].tolist()):
        deleted_B = records.error_deleted[own & (records.error_kind == kind)]
        wrong_R, wrong_IR = received(deleted_B)
        absence_R = 1 - _ratio(wrong_R, right_R)
        for index, receiver in enumerate(receivers):
            absence_I = 1 - _ratio(wrong_IR[:, index], right_IR[:, index])
            low, high = intervals.percentile_interval(absence_I, digits=6)
            if min(len(deleted_B), len(skill.everyone)) < 2:
                low = high = math.nan
            yield {
                "kind": kind,
                "num_wrong": len(deleted_B),
                **_circuit(skill, receiver),
                "right": right_R[index],
                "wrong": wrong_R[index],
                **intervals.columns("absence", absence_R[index], low, high),
            }


def _overlap(skills: Sequence[Skill]) -> Iterator[Row]:
    """How much of `other` each skill contains.

    `chance` keeps each one's edges in their layers, and `chance_by_receiver` at their receivers.
    """
    for skill, other in itertools.permutations(skills, 2):
        mine, theirs = skill.received()[1:], other.received()[1:]
        every = skill.received(np.ones_like(skill.graph))[1:]
        shared = int((skill.graph & other.graph).sum())
        resampled_I = _ratio((skill.resampled & other.resampled).sum(1), other.resampled.sum(1))
        contained = _ratio(shared, other.graph.sum())
        fewest = min(len(skill.samples), len(other.samples))
        keys, other_keys = skill.received() > KEY_EDGES, other.received() > KEY_EDGES
        longer = [p.edges for p in skill.paths or [] if p.edges.shape[1] > 1]
        yield {
            "skill": skill.name,
            "other": other.name,
            "shared_edges": shared,
            "jaccard": sets.jaccard(skill.graph, other.graph),
            **_with_margin("contained", contained, resampled_I, fewest, most=1.0),
            "chance": _ratio((theirs.sum(1) * mine.sum(1) / every.sum(1)).sum(), theirs.sum()),
            "chance_by_receiver": _ratio((theirs * mine / every).sum(), theirs.sum()),
            "keys_contained": _ratio((keys & other_keys).sum(), other_keys.sum()),
            "longer_paths": sum(map(len, longer)),
            "longer_paths_with_other": sum(other.graph[x].any(1).sum() for x in longer),
        }


def _inclusive_paths(skills: Sequence[Skill]) -> Iterator[Row]:
    """Each skill's strongest paths of several edges that hold an edge of the `other` skill."""
    for skill, other in itertools.permutations(skills, 2):
        names, (receivers_E, senders_E) = skill.samples.edges.names, skill.samples.edges.ends
        found: list[tuple[float, np.ndarray]] = []
        for paths in (each for each in skill.paths or [] if each.edges.shape[1] > 1):
            rows = np.flatnonzero(other.graph[paths.edges].any(1))
            rows = rows[np.argsort(-paths.effects[rows], kind="stable")[:_MOST_INCLUSIVE]]
            found += zip(paths.effects[rows], paths.edges[rows], strict=True)
        for effect, edges_Z in sorted(found, key=lambda each: -each[0])[:_MOST_INCLUSIVE]:
            shared = (names[[senders_E[e], receivers_E[e]]] for e in edges_Z if other.graph[e])
            yield {
                "skill": skill.name,
                "other": other.name,
                "path": "->".join(names[[senders_E[edges_Z[0]], *receivers_E[edges_Z]]]),
                "effect": effect,
                "shared": ", ".join(map("->".join, shared)),
            }


def _confounding(skills: Sequence[Skill]) -> Iterator[Row]:
    """Which skill graphs hold the edges that most background or self graphs have."""
    graphs = {skill.name: skill.graph for skill in skills}
    graphs["(none)"] = ~np.any(list(graphs.values()), axis=0)
    for skill, role in itertools.product(skills, (1, 2)):
        high_E = skill.samples.held[role] >= skill.samples.needed(_HIGH_EFFECT)
        for name, graph_E in graphs.items():
            share = _ratio((high_E & graph_E).sum(), high_E.sum())
            where = {"skill": skill.name, "role": ROLES[role], "high_edges": int(high_E.sum())}
            yield where | {"other": name, "share": share}


def _ratio(above: Any, below: Any) -> Any:
    """The ratio, or NaN where `below` is zero."""
    return above / np.where(below == 0, np.nan, below)
