"""The paper's open question: are neuron or contrastive circuits more specific than plain ones?"""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from circuitjax.studies.reuse import inference, sets
from circuitjax.studies.reuse.circuits import Circuits
from circuitjax.studies.reuse.effects import Evidence, estimate
from circuitjax.studies.reuse.plan import Group
from circuitjax.studies.reuse.structure import Row


def variant_table(kinds: Sequence[Circuits], evidence: Evidence) -> pd.DataFrame:
    """Each variant beside the plain circuits, which come first in `kinds`.

    Less overlap is not enough: contrastive circuits have it by construction. The verdict rests on
    the own-minus-other drop, as the mean over the tasks that the model can do. An empty set costs
    nothing, so a task counts only if, in both kinds, it and some other task have a shared set.
    """
    plain, *variants = kinds
    settings, rows = evidence.settings, []
    for circuits, *cell in itertools.product(variants, settings.top_k, settings.thresholds):
        top_k, threshold = cell
        shared = circuits.shared(top_k, threshold)
        row = {
            "circuits": circuits.kind,
            "top_k": top_k,
            "threshold": threshold,
            "empty_sets": sum(not members_N.any() for members_N in shared.values()),
            "jaccard": _mean_jaccard(shared),
            "plain_jaccard": _mean_jaccard(plain.shared(top_k, threshold)),
        }
        groups = [
            Group(circuits.kind, top_k, threshold, task, "", "shared")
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
    others = (evidence.plan[own._replace(task=task)].size for task in evidence.others(own.task))
    return evidence.plan[own].size > 0 and any(others)


def _compare(evidence: Evidence, groups: Sequence[Group]) -> Row:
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
        samples_B = np.mean([evidence.resampled(*each) for each in values.items()], axis=0)
        mean = float(np.mean([each.mean() for each in values.values()]))
        row |= estimate(name, mean, samples_B, inference.unseen_share(sum(map(len, gaps.values()))))
    weighted = np.concatenate([gain_E / len(gain_E) for gain_E in gains.values()])
    row["p_value"] = inference.paired_p_value(weighted, evidence.settings.seed)
    return row | {"verdict": verdict(row)}


def verdict(row: Row) -> str:
    """The kind that wins must be specific itself: a gap of zero beats a negative one in vain."""
    if row["p_value"] < 0.05 and row["gain_low"] > 0 and row["gap_low"] > 0:
        return "more specific"
    if row["p_value"] < 0.05 and row["gain_high"] < 0 and row["plain_gap_low"] > 0:
        return "less specific"
    return "undecided"
