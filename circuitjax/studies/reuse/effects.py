"""The tables of the ablations. Axes: E held-out example, R control draw, B resample."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from circuitjax.studies.reuse import inference
from circuitjax.studies.reuse.ability import ACCURACIES, accuracy_used
from circuitjax.studies.reuse.plan import INTACT, Group, Mask, Plan
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.studies.reuse.structure import Row

# By mask key, then by "metric", "top_token" or "best_label": a value for each example.
Outcomes = Mapping[str, Mapping[str, np.ndarray]]

MEASURES = (*ACCURACIES, "metric")


@dataclasses.dataclass(frozen=True)
class Evidence:
    """A plan and what came of it.

    Attributes:
      tasks: All that have circuits.
      outcomes: For those of them on which the plan was carried out.
    """

    settings: ReuseSettings
    plan: Plan
    tasks: Sequence[str]
    outcomes: Mapping[str, Outcomes]
    can_do: Mapping[str, bool]

    def values(self, task: str, masks: Sequence[Mask], measure: str | None = None) -> np.ndarray:
        """A measure under each mask, [R, E]. By default the accuracy in use."""
        measure = measure or accuracy_used(task, self.settings.accuracy)
        return np.array([self.outcomes[task][mask.key][measure] for mask in masks], float)

    def drop(self, task: str, group: Group) -> np.ndarray:
        """The fall in a task's accuracy when a set, or each of its controls, is ablated, [R, E]."""
        return self.values(task, [INTACT]) - self.values(task, self.plan[group].masks)

    def gap(self, own: Group) -> np.ndarray:
        """The drop from a task's own shared set, less the mean drop from the others', [E]."""
        others = [self.drop(own.task, own._replace(task=other)) for other in self.others(own.task)]
        return (self.drop(own.task, own) - np.mean(others, axis=0))[0]

    def resampled(self, task: str, values: np.ndarray) -> np.ndarray:
        """Bootstrap means [B]: paired within a task, and independent between tasks."""
        return inference.resampled_means(values, self.settings.seed, self.tasks.index(task))

    def mean(self, name: str, task: str, values: np.ndarray, *, exact: bool = False) -> Row:
        """The columns of a mean and its interval. `exact`: nothing was ablated, so none differ."""
        unseen = 0.0 if exact else inference.unseen_share(values.shape[-1])
        return estimate(name, values.mean(), self.resampled(task, values), unseen)

    def others(self, task: str) -> list[str]:
        return [other for other in self.tasks if other != task]

    def groups(self, name: str) -> list[Group]:
        """The evaluated tasks' groups of that name."""
        return [each for each in self.plan if each.group == name and each.task in self.outcomes]


def effect_tables(evidence: Evidence) -> dict[str, pd.DataFrame]:
    """The tables of the chosen parts, by name. Those with no rows are left out."""
    parts = evidence.settings.parts
    rows = {"ablations": _ablations(evidence)}
    if "necessity" in parts:
        rows["necessity"] = _necessity(evidence)
    if "sufficiency" in parts:
        rows["sufficiency"] = _sufficiency(evidence)
    if "cross_task" in parts and len(evidence.tasks) > 1:
        rows |= {"cross_task": _cross_task(evidence), "specificity": _specificity(evidence)}
    if "selective" in parts:
        rows["selective"] = _selective(evidence)
    tables = {name: pd.DataFrame(each) for name, each in rows.items()}
    return {name: table for name, table in tables.items() if len(table)}


def estimate(name: str, value: float, samples_B: np.ndarray, unseen: float = 0.0) -> Row:
    """The columns of a value and its interval.

    If all examples agree, so do all resamples. The interval is then `unseen` to either side.
    """
    low, high = inference.interval(samples_B)
    if low == high:
        low, high = value - unseen, value + unseen
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def _ablations(evidence: Evidence) -> Iterator[Row]:
    for group, cut in evidence.plan.items():
        tasks = [task for task in evidence.outcomes if cut.everywhere or task == group.task]
        for draw, mask in enumerate(cut.masks):
            for task in tasks:
                outcome = evidence.outcomes[task][mask.key]
                means = {measure: float(outcome[measure].mean()) for measure in MEASURES}
                yield group._asdict() | {"draw": draw, "size": cut.size, "on": task} | means


def _necessity(evidence: Evidence) -> Iterator[Row]:
    """Equation 5: (control - ablated) / baseline."""
    for group in evidence.groups("shared"):
        control = group._replace(group="control")
        row, (baseline, ablated, controls) = _against_control(evidence, group, control, "ablated")
        row |= _ratio(evidence, group, "necessity", controls - ablated, baseline)
        yield row | _closing(evidence, group, control, "ablated")


def _sufficiency(evidence: Evidence) -> Iterator[Row]:
    """The accuracy with only the shared set kept, over the baseline."""
    for group in evidence.groups("shared_kept"):
        control = group._replace(group="control_kept")
        row, (baseline, kept, _) = _against_control(evidence, group, control, "kept")
        row |= _clipped(_ratio(evidence, group, "sufficiency", kept, baseline), math.inf)
        yield row | _closing(evidence, group, control, "kept")


def _against_control(
    evidence: Evidence, group: Group, control: Group, name: str
) -> tuple[Row, list[np.ndarray]]:
    """The accuracies of the intact model, a set and its controls: as columns, and as [R, E]."""
    row = _where(group) | {"shared_size": evidence.plan[group].size}
    accuracies = []
    for column, masks in _arms(evidence, group, control, name).items():
        values_RE = evidence.values(group.task, masks)
        row |= _clipped(evidence.mean(column, group.task, values_RE), 1)
        accuracies.append(values_RE)
    return row, accuracies


def _closing(evidence: Evidence, group: Group, control: Group, name: str) -> Row:
    """The test of a set against its controls, the flags, and every measure."""
    difference_RE = evidence.drop(group.task, group) - evidence.drop(group.task, control)
    row = {
        "p_value": inference.paired_p_value(difference_RE.mean(axis=0), evidence.settings.seed),
        "control_reused": evidence.plan[control].reused,
        **_flags(evidence, group),
    }
    for measure in MEASURES:
        for column, masks in _arms(evidence, group, control, name).items():
            row[f"{column}_{measure}"] = evidence.values(group.task, masks, measure).mean()
    return row


def _arms(evidence: Evidence, group: Group, control: Group, name: str) -> dict[str, Sequence[Mask]]:
    plan = evidence.plan
    return {"baseline": [INTACT], name: plan[group].masks, "control": plan[control].masks}


def _ratio(
    evidence: Evidence, group: Group, name: str, above: np.ndarray, below: np.ndarray
) -> Row:
    """A ratio of means, undefined where the lower one is zero."""
    if not below.any():
        return estimate(name, math.nan, np.empty(0))
    with np.errstate(divide="ignore", invalid="ignore"):
        samples_B = evidence.resampled(group.task, above) / evidence.resampled(group.task, below)
    unseen = inference.unseen_share(below.size) / below.mean() if evidence.plan[group].size else 0
    return estimate(name, above.mean() / below.mean(), samples_B, unseen)


def _clipped(columns: Row, most: float) -> Row:
    return {name: np.clip(value, 0, most) for name, value in columns.items()}


def _cross_task(evidence: Evidence) -> Iterator[Row]:
    for own in evidence.groups("shared"):
        for source in evidence.tasks:
            group = own._replace(task=source)
            drop_RE, size = evidence.drop(own.task, group), evidence.plan[group].size
            yield {
                **_where(own),
                "ablated_task": source,
                "shared_size": size,
                "baseline": evidence.values(own.task, [INTACT]).mean(),
                **evidence.mean("drop", own.task, drop_RE, exact=not size),
                "empty": not size,
                "can_do": evidence.can_do[own.task],
            }


def _specificity(evidence: Evidence) -> Iterator[Row]:
    for own in evidence.groups("shared"):
        own_E, gap_E = evidence.drop(own.task, own)[0], evidence.gap(own)
        sizes = [evidence.plan[own._replace(task=task)].size for task in evidence.others(own.task)]
        row = _where(own) | {"shared_size": evidence.plan[own].size, "other_size": np.mean(sizes)}
        columns = {"own_drop": own_E, "other_drop": own_E - gap_E, "gap": gap_E}
        for name, values_E in columns.items():
            row |= evidence.mean(
                name, own.task, values_E, exact=not (row["shared_size"] or any(sizes))
            )
        row["p_value"] = inference.paired_p_value(gap_E, evidence.settings.seed)
        yield row | {"others_empty": sizes.count(0)} | _flags(evidence, own)


def _selective(evidence: Evidence) -> Iterator[Row]:
    """Each group's drop on its task and on the rest, as the mean over the task's partners."""
    partners: dict[Group, list[Group]] = {}
    for group in evidence.plan:
        if group.other and group.task in evidence.outcomes:
            partners.setdefault(group._replace(other=""), []).append(group)
    for where, groups in partners.items():
        drops = {
            task: np.mean([evidence.drop(task, group) for group in groups], axis=0)
            for task in evidence.outcomes
        }
        size = np.mean([evidence.plan[group].size for group in groups])
        reused = np.mean([evidence.plan[group].reused for group in groups])
        row = _where(where) | {"group": where.group, "size": size, "control_reused": reused}
        rest = [task for task in drops if task != where.task]
        for name, tasks in {"target": [where.task], "others": rest}.items():
            row |= _mean_drop(evidence, name, {task: drops[task] for task in tasks}, exact=not size)
        row["others_cannot_do"] = sum(not evidence.can_do[task] for task in rest)
        yield row | {"empty": not size, "can_do": evidence.can_do[where.task]}


def _mean_drop(
    evidence: Evidence, name: str, drops: Mapping[str, np.ndarray], *, exact: bool
) -> Row:
    """The mean drop over some tasks: in points, and as a share of their baseline."""
    if not drops:
        return estimate(f"{name}_drop", math.nan, np.empty(0)) | {f"{name}_relative": math.nan}
    drop = np.mean([values.mean() for values in drops.values()])
    samples_B = np.mean([evidence.resampled(*each) for each in drops.items()], axis=0)
    baseline = np.mean([evidence.values(task, [INTACT]).mean() for task in drops])
    relative = drop / baseline if baseline else math.nan
    unseen = 0.0 if exact else inference.unseen_share(sum(v.shape[-1] for v in drops.values()))
    return estimate(f"{name}_drop", float(drop), samples_B, unseen) | {f"{name}_relative": relative}


def _where(group: Group) -> Row:
    return {name: getattr(group, name) for name in ("circuits", "task", "top_k", "threshold")}


def _flags(evidence: Evidence, group: Group) -> Row:
    return {"empty": not evidence.plan[group].size, "can_do": evidence.can_do[group.task]}
