"""The tables of the ablations. Axes: B held-out example, I resample, X draw of a control."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from circuitjax import intervals
from circuitjax.intervals import Row
from circuitjax.studies.reuse.ability import ACCURACIES, accuracy_used
from circuitjax.studies.reuse.plan import INTACT, AblatedSet, Ablations, Group
from circuitjax.studies.reuse.settings import ReuseSettings

# By mask key, then by "metric", "top_token" or "best_label": a value for each example.
OutcomesByMask = Mapping[str, Mapping[str, np.ndarray]]

MEASURES = (*ACCURACIES, "metric")


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The planned ablations and their outcomes.

    Attributes:
      tasks: All the tasks that have circuits.
      outcomes: By task, for the tasks on which the ablations were run.
    """

    settings: ReuseSettings
    plan: Ablations
    tasks: Sequence[str]
    outcomes: Mapping[str, OutcomesByMask]
    can_do: Mapping[str, bool]

    def values(
        self, task: str, masks: Sequence[AblatedSet], measure: str | None = None
    ) -> np.ndarray:
        """A measure under each mask, [X, B]. By default the accuracy in use."""
        measure = measure or accuracy_used(task, self.settings.accuracy)
        return np.array([self.outcomes[task][mask.key][measure] for mask in masks], float)

    def drop(self, task: str, group: Group) -> np.ndarray:
        """The fall in a task's accuracy when a set, or each of its controls, is ablated, [X, B]."""
        return self.values(task, [INTACT]) - self.values(task, self.plan[group].masks)

    def gap(self, own: Group) -> np.ndarray:
        """The drop from a task's own shared set, less the mean drop from its rivals, [B].

        With no rival it is NaN.
        """
        others = [self.drop(own.task, rival) for rival in self.rivals(own)]
        return (self.drop(own.task, own) - np.mean(others or np.full(1, math.nan), axis=0))[0]

    def rivals(self, own: Group) -> list[Group]:
        """The other tasks' shared sets that have members, and whose task the model can do."""
        groups = (own._replace(task=task) for task in self.tasks if task != own.task)
        return [each for each in groups if self.plan[each].size and self.can_do.get(each.task)]

    def resampled(self, task: str, values: np.ndarray) -> np.ndarray:
        """Bootstrap means [I]: paired within a task, and independent between tasks."""
        return intervals.resampled_means(values, self.settings.seed, self.tasks.index(task))

    def mean(
        self,
        name: str,
        values: Mapping[str, np.ndarray],
        *,
        exact: bool = False,
        relative: bool = False,
        limits: tuple[float, float] = (-math.inf, 1),
    ) -> Row:
        """The columns of the mean of some tasks' mean values, and its interval.

        If all examples agree, so do all resamples, and the interval allows for unseen examples.

        Args:
          name: The first column's name.
          values: For each task, [B] or [X, B].
          exact: Whether nothing was ablated, so that no unseen example could differ either.
          relative: Whether to divide by the intact accuracy, which is resampled with the values.
          limits: The least and the most that the value could be.
        """

        def pooled(values: Mapping[str, np.ndarray]) -> np.ndarray:
            """The mean, and then the mean in each resample."""
            return np.mean([np.r_[x.mean(), self.resampled(t, x)] for t, x in values.items()], 0)

        intact = {task: self.values(task, [INTACT]) for task in values}
        if not values or (relative and not any(map(np.any, intact.values()))):
            return intervals.columns(name, math.nan, math.nan, math.nan)
        unit = pooled(intact) if relative else np.ones(1)
        with np.errstate(divide="ignore", invalid="ignore"):
            means = pooled(values) / unit
        value, (low, high) = means[0], intervals.percentile_interval(means[1:], digits=6)
        if low == high and not exact:
            unseen = intervals.unseen_share(sum(x.size for x in intact.values())) / unit[0]
            low, high = value - unseen, value + unseen
        return intervals.columns(name, *np.clip([value, low, high], *limits).tolist())

    def groups(self, name: str) -> list[Group]:
        """The evaluated tasks' groups of that name."""
        return [each for each in self.plan if each.group == name and each.task in self.outcomes]

    def crossed_groups(self) -> list[Group]:
        """Their shared sets that are ablated on the other tasks too."""
        return [each for each in self.groups("shared") if self.plan[each].everywhere]


def effect_tables(evidence: Evidence) -> dict[str, pd.DataFrame]:
    """The tables of the chosen parts, by name. Those with no rows are left out."""
    parts = evidence.settings.parts
    rows = {"ablations": _ablations(evidence)}
    for part in ("necessity", "sufficiency"):
        if part in parts:
            rows[part] = _against_controls(evidence, part)
    if "cross_task" in parts and len(evidence.tasks) > 1:
        rows |= {"cross_task": _cross_task(evidence), "specificity": _specificity(evidence)}
    if "selective" in parts:
        rows["selective"] = _selective(evidence)
    tables = {name: pd.DataFrame(each) for name, each in rows.items()}
    return {name: table for name, table in tables.items() if len(table)}


def _ablations(evidence: Evidence) -> Iterator[Row]:
    for group, ablation in evidence.plan.items():
        tasks = [task for task in evidence.outcomes if ablation.everywhere or task == group.task]
        for draw, mask in enumerate(ablation.masks):
            for task in tasks:
                outcome = evidence.outcomes[task][mask.key]
                means = {measure: float(outcome[measure].mean()) for measure in MEASURES}
                yield group._asdict() | {"draw": draw, "size": ablation.size, "on": task} | means


def _against_controls(evidence: Evidence, part: str) -> Iterator[Row]:
    """The accuracy with each shared set ablated, or alone kept, beside that with its controls.

    Necessity is (control - ablated) / baseline (Equation 5), and sufficiency is kept / baseline.
    """
    name, suffix = ("ablated", "") if part == "necessity" else ("kept", "_kept")
    plan = evidence.plan
    for group in evidence.groups(f"shared{suffix}"):
        task, control = group.task, group._replace(group=f"control{suffix}")
        masks = {"baseline": [INTACT], name: plan[group].masks, "control": plan[control].masks}
        accuracy = {column: evidence.values(task, masks[column]) for column in masks}
        row = _where(group) | {"shared_size": plan[group].size}
        for column, values_XB in accuracy.items():
            row |= evidence.mean(column, {task: values_XB}, limits=(0, 1))
        _, shared_XB, control_XB = accuracy.values()
        above_XB, least = (shared_XB, 0) if suffix else (control_XB - shared_XB, -math.inf)
        row |= evidence.mean(
            part,
            {task: above_XB},
            exact=not plan[group].size,
            relative=True,
            limits=(least, math.inf),
        )
        difference_B = (control_XB - shared_XB).mean(axis=0)
        row["p_value"] = intervals.paired_p_value(difference_B, evidence.settings.seed)
        row |= {"control_reused": plan[control].reused} | _flags(evidence, task, plan[group].size)
        for measure, column in itertools.product(MEASURES, masks):
            row[f"{column}_{measure}"] = evidence.values(task, masks[column], measure).mean()
        yield row


def _cross_task(evidence: Evidence) -> Iterator[Row]:
    for own in evidence.crossed_groups():
        for source in evidence.tasks:
            group = own._replace(task=source)
            drop_XB, size = evidence.drop(own.task, group), evidence.plan[group].size
            yield {
                **_where(own),
                "ablated_task": source,
                "shared_size": size,
                "baseline": evidence.values(own.task, [INTACT]).mean(),
                **evidence.mean("drop", {own.task: drop_XB}, exact=not size),
                **_flags(evidence, own.task, size),
            }


def _specificity(evidence: Evidence) -> Iterator[Row]:
    for own in evidence.crossed_groups():
        own_B, gap_B = evidence.drop(own.task, own)[0], evidence.gap(own)
        sizes = {task: evidence.plan[own._replace(task=task)].size for task in evidence.tasks}
        size, rivals = sizes.pop(own.task), [sizes[each.task] for each in evidence.rivals(own)]
        row = _where(own) | {"shared_size": size, "other_size": np.mean(rivals or [0])}
        row |= evidence.mean("own_drop", {own.task: own_B}, exact=not size)
        for name, values_B in ("other_drop", own_B - gap_B), ("gap", gap_B):
            row |= evidence.mean(name, {own.task: values_B} if rivals else {})
        seed = evidence.settings.seed
        row["p_value"] = intervals.paired_p_value(gap_B, seed) if rivals else math.nan
        row |= {"others_compared": len(rivals), "others_empty": [*sizes.values()].count(0)}
        yield row | _flags(evidence, own.task, size)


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
        size = float(np.mean([evidence.plan[group].size for group in groups]))
        reused = np.mean([evidence.plan[group].reused for group in groups])
        row: Row = _where(where) | {"group": where.group, "size": size, "control_reused": reused}
        rest = [task for task in drops if task != where.task and evidence.can_do[task]]
        for name, tasks in {"target": [where.task], "others": rest}.items():
            own = {task: drops[task] for task in tasks}
            row |= evidence.mean(f"{name}_drop", own, exact=not size)
            row |= evidence.mean(f"{name}_relative", own, exact=not size, relative=True)
        row["others_cannot_do"] = len(drops) - 1 - len(rest)
        yield row | _flags(evidence, where.task, size)


def _where(group: Group) -> Row:
    return {name: getattr(group, name) for name in ("circuits", "task", "top_k", "threshold")}


def _flags(evidence: Evidence, task: str, size: float) -> Row:
    return {"empty": not size, "can_do": evidence.can_do[task]}
