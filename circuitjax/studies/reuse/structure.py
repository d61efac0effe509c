"""The tables that need scores alone: reuse, overlap and composition."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from circuitjax import intervals
from circuitjax.intervals import Row
from circuitjax.studies.reuse import sets
from circuitjax.studies.reuse.circuits import Circuits
from circuitjax.studies.reuse.settings import ReuseSettings


def structure_tables(kinds: Sequence[Circuits], settings: ReuseSettings) -> dict[str, pd.DataFrame]:
    """The tables of the chosen parts, by name."""
    makers = {"reuse": _reuse}
    if "overlap" in settings.parts and len(kinds[0].tasks) > 1:
        makers |= {"overlap": _overlap, "decomposition": _decomposition}
    if "composition" in settings.parts:
        makers |= {"composition": _composition, "layers": _layers}
    tables = {
        name: pd.DataFrame(
            {"circuits": circuits.kind.name, **row}
            for circuits in kinds
            for row in make(circuits, settings)
        )
        for name, make in makers.items()
    }
    members = [frame for circuits in kinds for frame in _members(circuits, settings)]
    if kinds[-1].kind.name == "unrelated":
        tables["unrelated"] = pd.DataFrame(_unrelated(kinds[0], kinds[-1], settings))
    return tables | {"members": pd.concat(members, ignore_index=True)}


def _reuse(circuits: Circuits, settings: ReuseSettings) -> Iterator[Row]:
    for (task, top_k), tally in circuits.tallies.items():
        for threshold, margin in tally.margins.items():
            shared_E = tally.shared(threshold)
            heads, mlps = _count(shared_E, circuits)
            uses, formula = int(tally.counts[shared_E].sum()), str(settings.reuse_formula)
            reuse = float(sets.reuse(heads + mlps, uses, tally.examples, tally.size, formula))
            low, high = max(0.0, reuse - margin), min(1.0, reuse + margin)
            if (num_circuits := np.count_nonzero(tally.sizes)) < 2:  # Nothing could recur.
                reuse = low = high = math.nan
            yield {
                "task": task,
                "top_k": top_k,
                "threshold": threshold,
                **intervals.columns("reuse", reuse, low, high),
                "circuit_size": tally.size,
                "shared_size": heads + mlps,
                "shared_heads": heads,
                "shared_mlps": mlps,
                "empty": not heads + mlps,
                "num_circuits": num_circuits,
                "num_short": np.count_nonzero(tally.sizes < tally.size),
            }


def _members(circuits: Circuits, settings: ReuseSettings) -> Iterator[pd.DataFrame]:
    """The members of the largest shared sets. The stricter sets follow from their percentages."""
    for (task, top_k), tally in circuits.tallies.items():
        shared_E = tally.shared(min(settings.thresholds))
        where = {"circuits": circuits.kind.name, "task": task, "top_k": top_k}
        percent = 100 * tally.counts[shared_E] / tally.examples
        names = circuits.kind.parts.names_at(np.flatnonzero(shared_E))
        yield pd.DataFrame(where | {"component": names, "percent_of_circuits": percent})


def _unrelated(plain: Circuits, control: Circuits, settings: ReuseSettings) -> Iterator[Row]:
    """How much of each task's shared set is also shared where an unrelated word is corrupted."""
    for top_k, threshold in itertools.product(settings.top_k, settings.thresholds):
        in_control = control.shared(top_k, threshold)
        for task, shared_E in plain.shared(top_k, threshold).items():
            yield {
                "task": task,
                "top_k": top_k,
                "threshold": threshold,
                "shared_size": np.count_nonzero(shared_E),
                "unrelated_size": np.count_nonzero(in_control[task]),
                "in_both": np.count_nonzero(shared_E & in_control[task]),
                "jaccard": sets.jaccard(shared_E, in_control[task]),
            }


def _pairs(
    circuits: Circuits, settings: ReuseSettings
) -> Iterator[tuple[Row, np.ndarray, np.ndarray]]:
    for top_k, threshold in itertools.product(settings.top_k, settings.thresholds):
        shared = circuits.shared(top_k, threshold)
        # A span's name belongs to its own task, so circuits by span are not compared.
        tasks = () if circuits.kind.parts.places else circuits.tasks
        for task, other in itertools.permutations(tasks, 2):
            where = {"task": task, "other": other, "top_k": top_k, "threshold": threshold}
            yield where, shared[task], shared[other]


def _overlap(circuits: Circuits, settings: ReuseSettings) -> Iterator[Row]:
    everything = _count(circuits.is_possible, circuits)
    for where, task_E, other_E in _pairs(circuits, settings):
        mine, theirs = _count(task_E, circuits), _count(other_E, circuits)
        pools = list(zip(everything, mine, theirs, strict=True))
        both = np.count_nonzero(task_E & other_E)
        yield where | {
            "jaccard": sets.jaccard(task_E, other_E),
            "chance": sets.chance_jaccard((sum(everything), sum(mine), sum(theirs))),
            "chance_by_kind": sets.chance_jaccard(*pools),
            "p_value": min(1.0, sets.chance_overlap(*pools)[both:].sum()),
            "size": sum(mine),
            "other_size": sum(theirs),
            "empty": not (sum(mine) and sum(theirs)),
        }


def _decomposition(circuits: Circuits, settings: ReuseSettings) -> Iterator[Row]:
    for where, task_E, other_E in _pairs(circuits, settings):
        for group, members_E in sets.partition(task_E, other_E).items():
            heads, mlps = _count(members_E, circuits)
            yield where | {"group": group, "size": heads + mlps, "heads": heads, "mlps": mlps}


def _composition(circuits: Circuits, settings: ReuseSettings) -> Iterator[Row]:
    if circuits.kind.dictionaries:  # Features are neither heads nor MLPs.
        return
    for (task, top_k), tally in circuits.tallies.items():
        size, mlps = tally.sizes.mean(), tally.counts[circuits.kind.is_mlp].sum() / tally.examples
        yield {
            "task": task,
            "top_k": top_k,
            "circuit_size": tally.size,
            "heads": size - mlps,
            "mlps": mlps,
            "mlp_share": mlps / size if size else math.nan,
        }


def _layers(circuits: Circuits, settings: ReuseSettings) -> Iterator[Row]:
    parts = circuits.kind.parts
    for (task, top_k), tally in circuits.tallies.items():
        counts_L = np.bincount(parts.first_layers, tally.counts, parts.graph.n_layers)
        total = counts_L.sum() or math.nan
        for layer, (count, so_far) in enumerate(zip(counts_L, counts_L.cumsum(), strict=True)):
            where = {"task": task, "top_k": top_k, "layer": layer}
            yield where | {"share": count / total, "cumulative": so_far / total}


def _count(members_E: np.ndarray, circuits: Circuits) -> tuple[int, int]:
    """How many of the members are heads, and how many are MLPs, neurons or features."""
    mlps = int(np.count_nonzero(members_E & circuits.kind.is_mlp))
    return int(np.count_nonzero(members_E)) - mlps, mlps
