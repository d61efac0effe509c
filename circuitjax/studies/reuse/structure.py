"""The tables that need scores alone: reuse, overlap and composition."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from circuitjax.studies.reuse import sets
from circuitjax.studies.reuse.circuits import Circuits
from circuitjax.studies.reuse.settings import ReuseSettings

Row = dict[str, Any]


def structure_tables(kinds: Sequence[Circuits], settings: ReuseSettings) -> dict[str, pd.DataFrame]:
    """The tables of the chosen parts, by name."""
    makers = {"reuse": _reuse}
    if "overlap" in settings.parts and len(kinds[0].tasks) > 1:
        makers |= {"overlap": _overlap, "decomposition": _decomposition}
    if "composition" in settings.parts:
        makers |= {"composition": _composition, "layers": _layers}
    tables = {
        name: pd.DataFrame(
            {"circuits": circuits.kind, **row}
            for circuits in kinds
            for row in make(circuits, settings)
        )
        for name, make in makers.items()
    }
    members = [frame for circuits in kinds for frame in _members(circuits, settings)]
    return tables | {"members": pd.concat(members, ignore_index=True)}


def partition(task_N: np.ndarray, other_N: np.ndarray) -> dict[str, np.ndarray]:
    """Two tasks' sets as three disjoint groups."""
    return {
        "core": task_N & other_N,
        "task_only": task_N & ~other_N,
        "other_only": other_N & ~task_N,
    }


def _reuse(circuits: Circuits, settings: ReuseSettings) -> Iterator[Row]:
    for (task, top_k), tally in circuits.tallies.items():
        for threshold, margin in tally.margins.items():
            shared_N = tally.shared(threshold)
            heads, mlps = _count(shared_N, circuits)
            uses, formula = int(tally.counts[shared_N].sum()), str(settings.reuse_formula)
            reuse = float(sets.reuse(heads + mlps, uses, tally.examples, tally.size, formula))
            yield {
                "task": task,
                "top_k": top_k,
                "threshold": threshold,
                "reuse": reuse,
                "reuse_low": max(0.0, reuse - margin),
                "reuse_high": min(1.0, reuse + margin),
                "circuit_size": tally.size,
                "shared_size": heads + mlps,
                "shared_heads": heads,
                "shared_mlps": mlps,
                "empty": not heads + mlps,
            }


def _members(circuits: Circuits, settings: ReuseSettings) -> Iterator[pd.DataFrame]:
    """The members of the largest shared sets. Their counts give the stricter ones."""
    names = circuits.graph.names(circuits.level)
    for (task, top_k), tally in circuits.tallies.items():
        shared_N = tally.shared(min(settings.thresholds))
        where = {"circuits": circuits.kind, "task": task, "top_k": top_k}
        percent = 100 * tally.counts[shared_N] / tally.examples
        yield pd.DataFrame(where | {"component": names[shared_N], "percent_of_circuits": percent})


def _pairs(
    circuits: Circuits, settings: ReuseSettings
) -> Iterator[tuple[Row, np.ndarray, np.ndarray]]:
    for top_k, threshold in itertools.product(settings.top_k, settings.thresholds):
        shared = circuits.shared(top_k, threshold)
        for task, other in itertools.permutations(circuits.tasks, 2):
            where = {"task": task, "other": other, "top_k": top_k, "threshold": threshold}
            yield where, shared[task], shared[other]


def _overlap(circuits: Circuits, settings: ReuseSettings) -> Iterator[Row]:
    everything = _count(np.ones_like(circuits.is_mlp), circuits)
    for where, task_N, other_N in _pairs(circuits, settings):
        mine, theirs = _count(task_N, circuits), _count(other_N, circuits)
        pools = list(zip(everything, mine, theirs, strict=True))
        both = np.count_nonzero(task_N & other_N)
        yield where | {
            "jaccard": sets.jaccard(task_N, other_N),
            "chance": sets.chance_jaccard((sum(everything), sum(mine), sum(theirs))),
            "chance_by_kind": sets.chance_jaccard(*pools),
            "p_value": min(1.0, sets.chance_overlap(*pools)[both:].sum()),
            "size": sum(mine),
            "other_size": sum(theirs),
            "empty": not (sum(mine) and sum(theirs)),
        }


def _decomposition(circuits: Circuits, settings: ReuseSettings) -> Iterator[Row]:
    for where, task_N, other_N in _pairs(circuits, settings):
        for group, members_N in partition(task_N, other_N).items():
            heads, mlps = _count(members_N, circuits)
            yield where | {"group": group, "size": heads + mlps, "heads": heads, "mlps": mlps}


def _composition(circuits: Circuits, settings: ReuseSettings) -> Iterator[Row]:
    for (task, top_k), tally in circuits.tallies.items():
        mlps = tally.counts[circuits.is_mlp].sum() / tally.examples
        yield {
            "task": task,
            "top_k": top_k,
            "circuit_size": tally.size,
            "heads": tally.size - mlps,
            "mlps": mlps,
            "mlp_share": mlps / tally.size,
        }


def _layers(circuits: Circuits, settings: ReuseSettings) -> Iterator[Row]:
    for (task, top_k), tally in circuits.tallies.items():
        counts_L = tally.counts.reshape(circuits.graph.n_layers, -1).sum(axis=1)
        for layer, count in enumerate(counts_L):
            yield {
                "task": task,
                "top_k": top_k,
                "layer": layer,
                "share": count / counts_L.sum(),
                "cumulative": counts_L[: layer + 1].sum() / counts_L.sum(),
            }


def _count(members_N: np.ndarray, circuits: Circuits) -> tuple[int, int]:
    """Heads, and MLPs or neurons."""
    mlps = int(np.count_nonzero(members_N & circuits.is_mlp))
    return int(np.count_nonzero(members_N)) - mlps, mlps
