"""The paper's open question: are finer or contrastive circuits more specific than plain ones?"""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from circuitjax.intervals import Row, paired_p_value
from circuitjax.studies.reuse import sets
from circuitjax.studies.reuse.circuits import Circuits
from circuitjax.studies.reuse.effects import Evidence
from circuitjax.studies.reuse.plan import Group


def variant_table(kinds: Sequence[Circuits], evidence: Evidence) -> pd.DataFrame:
    """Each variant beside the plain circuits, which come first in `kinds`.

    Less overlap is not enough: contrastive circuits have it by construction. The verdict rests on
    the own-minus-other drop, as the mean over the tasks that the model can do. An empty set costs
    nothing, so a task counts only if, in both kinds, it and another such task have a shared set.
    """
    plain, *variants = kinds
    settings, rows = evidence.settings, []
    grid = itertools.product(variants, settings.top_k, settings.thresholds)
    for circuits, top_k, threshold in grid:
        shared = circuits.shared(top_k, threshold)
        row = {
            "circuits": circuits.kind.name,
            "top_k": top_k,
            "threshold": threshold,
            "empty_sets": sum(not members_E.any() for members_E in shared.values()),
            "jaccard": _mean_jaccard(shared),
            "plain_jaccard": _mean_jaccard(plain.shared(top_k, threshold)),
        }
        groups = [
            Group(circuits.kind.name, top_k, threshold, task, "", "shared")
            for task in evidence.outcomes
            if evidence.can_do[task]
        ]
        ablated = groups and "cross_task" in settings.parts and groups[0] in evidence.plan
        rows.append(row | (_compare(evidence, groups) if ablated else {"verdict": "not ablated"}))
    table = pd.DataFrame(rows)
    return table[[*table.columns.drop("verdict"), "verdict"]]


def _mean_jaccard(shared: dict[str, np.ndarray]) -> float:
    overlaps = [sets.jaccard(*pair) for pair in itertools.combinations(shared.values(), 2)]
    return pd.Series(overlaps).mean()  # Skips pairs of empty sets.


def _has_sets(evidence: Evidence, own: Group) -> bool:
    return evidence.plan[own].size > 0 and bool(evidence.rivals(own))


def _compare(evidence: Evidence, groups: Sequence[Group]) -> Row:
    if len(groups) == 1:
        return {"verdict": "one task"}
    groups = [
        group
        for group in groups
        if _has_sets(evidence, group) and _has_sets(evidence, group._replace(circuits="plain"))
    ]
    if not groups:
        return {"verdict": "empty sets"}
    gaps = {group.task: evidence.gap(group) for group in groups}
    plain = {group.task: evidence.gap(group._replace(circuits="plain")) for group in groups}
    gains = {task: gaps[task] - plain[task] for task in gaps}
    row: Row = {"num_tasks": len(groups)}
    for name, values in {"gap": gaps, "plain_gap": plain, "gain": gains}.items():
        row |= evidence.mean(name, values, limits=(-2, 2) if name == "gain" else (-1, 1))
    weighted = np.concatenate([gain_B / len(gain_B) for gain_B in gains.values()])
    row["p_value"] = paired_p_value(weighted, evidence.settings.seed)
    return row | {"verdict": verdict(row)}


def verdict(row: Row) -> str:
    """A kind is more specific only if its gap is larger than the other's, and also above zero."""
    if row["p_value"] < 0.05 and row["gain_low"] > 0 and row["gap_low"] > 0:
        return "more specific"
    if row["p_value"] < 0.05 and row["gain_high"] < 0 and row["plain_gap_low"] > 0:
        return "less specific"
    return "undecided"
