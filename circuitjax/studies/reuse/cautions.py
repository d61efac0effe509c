"""What limits a reuse run's findings, in sentences made from its tables."""

from collections.abc import Iterator

import pandas as pd

from circuitjax.figures.display import counted
from circuitjax.intervals import Row, binomial_interval, describe
from circuitjax.runs.tables import Tables


def cautions(tables: Tables) -> list[str]:
    """Tasks that the model cannot do, scores that are 0, and sets that are empty."""
    reuse = tables["reuse"]
    return [
        *_ability(tables),
        *_scarcity(reuse),
        *_emptiness(reuse),
        *_lone_task(tables),
        *_related(tables),
    ]


def chance_used(accuracy: pd.DataFrame) -> pd.Series:
    """What each row's accuracy had to beat."""
    return accuracy["chance_used"].fillna(accuracy["chance"])


def _ability(tables: Tables) -> Iterator[str]:
    if (table := tables.get("accuracy")) is None:
        return
    for task, of_task in table.assign(chance_used=chance_used(table)).groupby("task", sort=False):
        rows = {row["measure"]: row for row in of_task.to_dict("records")}
        label = rows["best_label"]
        if label["chance_used"] < label["chance"]:
            del rows["top_token"]
            yield (
                f"Every example of {task} has the same answer, so it is judged by best label "
                f"against {label['chance_used']:.0%}. A model that ignores the question may pass."
            )
        if not label["can_do"]:
            measured = "; ".join(
                f"{name} {describe(row, 'accuracy', '.0%')}, chance {row['chance_used']:.0%}"
                for name, row in rows.items()
            )
            yield (
                f"{label['num_eval']} held-out examples do not show that the model can do {task} "
                f"({measured}). Ablations say nothing about that task.{_out_of_reach(label)}"
            )


def _out_of_reach(row: Row) -> str:
    """The cause, if even a perfect model would not have passed."""
    if binomial_interval(row["num_eval"], row["num_eval"])[0] > row["chance_used"]:
        return ""
    remedy = "Hold out more with num_eval"
    if row["chance_used"] > 0.75:
        remedy += f", or vary the answers: {row['chance_used']:.0%} have the same answer"
    return f" No accuracy could show it on so few. {remedy}."


def _scarcity(reuse: pd.DataFrame) -> Iterator[str]:
    for (kind, task), rows in reuse.groupby(["circuits", "task"], sort=False):
        circuits, short = rows["num_circuits"].max(), rows[rows["num_short"] > 0]
        if not circuits:
            yield (
                f"Every score of {task} is 0, so it has no {kind} circuits, and no finding. Check "
                "the pairs, the metric and the model."
            )
        elif circuits == 1:
            yield f"Only one example of {task} has a {kind} circuit, and reuse needs two or more."
        elif len(short):
            yield (
                f"From K = {short['top_k'].min():g}% up, some {kind} circuits of {task} are "
                "smaller than K, as a component whose score is 0 is in no circuit. That lowers "
                "reuse."
            )


def _emptiness(reuse: pd.DataFrame) -> Iterator[str]:
    for kind, rows in reuse.groupby("circuits", sort=False):
        if rows["empty"].any():
            by_task = rows.groupby("task", sort=False)["empty"].sum()
            counts = ", ".join(f"{task} {count}" for task, count in by_task.items() if count)
            sets = counted(len(rows) // len(by_task), "shared set")
            sets += "" if kind == "plain" else f" of the kind {kind}"
            yield (
                f"Each task has {sets}, one for each K and P. This "
                f"many are empty, so that ablating them changes nothing: {counts}."
            )


def _related(tables: Tables) -> Iterator[str]:
    if (table := tables.get("unrelated")) is None:
        return
    for row in table.drop_duplicates("task").itertuples():
        if row.unrelated_change > row.task_change / 2:
            yield (
                f"The control's words may matter to {row.task}: changing one moves the metric by "
                f"{row.unrelated_change:.3g}, and the task's own change by {row.task_change:.3g}."
            )


def _lone_task(tables: Tables) -> Iterator[str]:
    if (table := tables.get("specificity")) is None:
        return
    if len(able := set(table.query("can_do").task)) == 1:
        yield (
            f"The model is shown to do no task but {able.pop()}, so there is no set to compare "
            "its own with, and no finding on specificity."
        )
