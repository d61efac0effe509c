"""The answer that a reuse report opens with: each task's components, and what they do for it."""

from collections.abc import Iterator

import pandas as pd

from circuitjax.figures import charts
from circuitjax.intervals import Row
from circuitjax.reports.reuse.reuse_findings import SIGNIFICANCE, focus, is_at_floor
from circuitjax.runs.tables import Tables

_MOST_NAMED = 12


def answer(tables: Tables) -> list[str]:
    """A few sentences for each task and its kinds of circuit, at the K and P of `focus`."""
    top_k, threshold = focus(tables)
    reuse = charts.rows_at(tables["reuse"], {"top_k": top_k, "threshold": threshold})
    accuracy = tables.get("accuracy", pd.DataFrame(columns=["task", "can_do"]))
    unable = set(accuracy["task"][~accuracy["can_do"].astype(bool)])
    return [
        f"The model is not shown to do {task}, so its circuits are no evidence about that task."
        if task in unable
        else " ".join(text for row in rows.to_dict("records") for text in _of_set(tables, row))
        for task, rows in reuse.groupby("task", sort=False)
    ]


def members(tables: Tables, top_k: float, threshold: float) -> pd.DataFrame:
    """The rows of the table `members` that are in the shared sets at this K and P."""
    table = tables["members"]
    return table[(table["top_k"] == top_k) & (table["percent_of_circuits"] >= threshold - 1e-9)]


def listed(names: list[str], most: int = _MOST_NAMED) -> str:
    """Names as a sentence has them.

    >>> listed(["m0", "m1", "m2"]), listed(["m0", "m1", "m2"], most=1)
    ('m0, m1 and m2', 'm0 and 2 more')
    """
    shown = names if len(names) <= most else [*names[:most], f"{len(names) - most:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def _of_set(tables: Tables, row: Row) -> Iterator[str]:
    kind, task = row["circuits"], row["task"]
    if row.get("num_circuits", 2) < 2:
        if kind == "plain":
            yield f"Fewer than two examples of {task} have a circuit, so nothing can recur."
        return
    if kind == "unrelated":
        yield from _unrelated(_row(tables, "unrelated", row))
        return
    subject = task if kind == "plain" else _SUBJECTS[kind]
    if row["empty"]:
        yield f"{subject} has nothing that recurs in {row['threshold']:g}% of its circuits."
        return
    own = members(tables, row["top_k"], row["threshold"])
    own = own[(own["circuits"] == kind) & (own["task"] == task)]
    most = _MOST_NAMED if kind == "plain" else _MOST_NAMED // 3
    if len(own) > most:
        own = own.sort_values("percent_of_circuits", ascending=False, kind="stable")
    names, effect = listed(own["component"].tolist(), most), _row(tables, "necessity", row)
    if not effect or pd.isna(effect["necessity"]):
        yield f"{subject} reuses {names}."
        return
    is_needed = effect["necessity_low"] > 0 and effect["p_value"] < SIGNIFICANCE
    verb = "falls" if effect["ablated"] < effect["baseline"] else "goes"
    yield (
        f"{subject} {'relies on' if is_needed else 'reuses'} {names}. Without "
        f"{'it' if len(own) == 1 else 'them'} accuracy {verb} from {effect['baseline']:.0%} to "
        f"{effect['ablated']:.0%}, against {effect['control']:.0%} for random sets."
    )
    if reused := effect["control_reused"]:
        yield f"For want of others, those sets hold {reused:,} of its {len(own):,} members."
    if is_at_floor(effect):
        yield "Random sets remove the ability too, so this cannot show a need for its own set."
    elif not is_needed:
        yield "These examples do not show that its own set matters more than a random one."


_SUBJECTS = {
    "contrastive": "Ranked against the other tasks, it",
    "neuron": "Among heads and neurons, it",
    "expert": "Among heads and experts, it",
    "feature": "Among features, it",
    "span": "By span, it",
}


def _unrelated(row: Row) -> Iterator[str]:
    if row["in_both"]:
        yield (
            f"Of its {row['shared_size']:,} heads and MLPs, {row['in_both']:,} also recur when an "
            "unrelated word is corrupted instead, so their reuse is no evidence about the task."
        )
    elif row["shared_size"]:
        yield "None of its heads and MLPs recurs when an unrelated word is corrupted instead."


def _row(tables: Tables, name: str, where: Row) -> Row:
    """A table's row for the same set, or an empty one."""
    keys = {column: where[column] for column in ("circuits", "task", "top_k", "threshold")}
    table = charts.rows_at(tables.get(name, pd.DataFrame()), keys)
    return table.to_dict("records")[0] if len(table) else {}
