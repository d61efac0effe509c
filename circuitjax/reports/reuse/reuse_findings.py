"""What a reuse run shows, in sentences that claim no more than its intervals allow."""

import math

import pandas as pd

from circuitjax.intervals import Row, describe
from circuitjax.runs.tables import Tables
from circuitjax.studies.reuse.cautions import cautions, chance_used
from circuitjax.studies.reuse.paper import plain_rows

__all__ = ["cautions", "findings", "focus"]

_PAPER_TOP_K = 10
SIGNIFICANCE = 0.05
# A study decides four times in five if the effect is this many of its interval's half-widths.
_POWER = 2.8 / 1.96
_MOST_GROWTH = 1000
# The sign-flip test needs about this many examples to differ, however narrow the interval is.
_LEAST_DIFFERING = 8
_FLOOR = 0.05
_MEANINGS = {
    "Necessity": "how much more it hurts to remove the shared set than a matched random set, as a "
    "share of the intact model's accuracy",
    "Specificity": "how much more accuracy a task loses without its own shared set than without "
    "the other tasks' sets, on a scale of 0 to 1",
}


def focus(tables: Tables) -> tuple[float, float]:
    """The K and P that the findings are about, chosen without looking at any effect.

    Among those ablated, if any, K is the nearest to the paper's 10, and P is the strictest of
    those that leave the fewest shared sets empty.
    """
    reuse = tables["reuse"][tables["reuse"]["circuits"] == "plain"]
    for name in ("necessity", "specificity", "sufficiency", "selective"):
        if name in tables:
            reuse = reuse.merge(tables[name][["top_k", "threshold"]].drop_duplicates())
    top_k = min(reuse["top_k"], key=lambda each: abs(each - _PAPER_TOP_K))
    empty = reuse[reuse["top_k"] == top_k].groupby("threshold")["empty"].sum()
    return top_k, empty.iloc[::-1].idxmin()


def findings(tables: Tables) -> list[str]:
    """A sentence or two for each question, at the K and P of `focus`."""
    top_k, threshold = focus(tables)
    here = {
        name: table[(table["top_k"] == top_k) & (table["threshold"] == threshold)]
        for name, table in tables.items()
        if "threshold" in table
    }
    plain = plain_rows(here)
    guessed = _guessed(tables)
    control = here["reuse"].query("circuits == 'unrelated'").set_index("task")["reuse"].dropna()
    against = {task: f" against {x:.0%} with no task" for task, x in control.items()}
    reuse = ", ".join(
        _reuse(row, guessed, against.get(row["task"], ""))
        for row in plain["reuse"].to_dict("records")
    )
    said = [
        f"Reuse is the share of an example's circuit (its top K = {top_k:g}% of components) that "
        f"is in the task's shared set (those in P = {threshold:g}% of the circuits). With 95% "
        f"intervals, it is: {reuse}."
    ]
    if "necessity" in plain:
        outcomes = ["Removing it hurts more than a random set", "It hurts less than one"]
        verdicts = _verdicts("Necessity", plain["necessity"], "necessity", ".2f", outcomes)
        verdicts += _needed(tables, plain["necessity"], "necessity")
        said.append(verdicts + _reused(_informative(plain["necessity"], "necessity")))
    if "sufficiency" in plain and len(kept := _informative(plain["sufficiency"], "sufficiency")):
        shares = _each(kept, "sufficiency", ".0%")
        said.append(f"Sufficiency: the shared set alone keeps this much of the accuracy: {shares}.")
    if "overlap" in plain:
        said.append(_overlap(plain["overlap"], guessed))
    if "specificity" in plain:
        said.append(_specificity(tables, plain["specificity"], len(plain["reuse"])))
    if "unrelated" in here:
        said.append(_without_task(here, guessed))
    if "variants" in here:
        said += [_variant(row) for row in here["variants"].to_dict("records")]
    return said


def _guessed(tables: Tables) -> set[str]:
    """The tasks on which the model picks the right label no more often than chance."""
    if "accuracy" not in tables:
        return set()
    rows = tables["accuracy"].query("measure == 'best_label'")
    return set(rows["task"][rows["accuracy"] <= chance_used(rows)])


def _reuse(row: Row, guessed: set[str], against: str = "") -> str:
    """A task with its reuse, or with the reason why it has none."""
    if row.get("num_circuits") == 0:
        return f"{row['task']} no finding (every score is 0)"
    if row.get("num_circuits") == 1:
        return f"{row['task']} no finding (only one example has a circuit)"
    if row["task"] in guessed:
        return f"{row['task']} no finding (the model is no better than chance)"
    return f"{row['task']} {describe(row, 'reuse', '.0%')}{against}"


def _verdicts(topic: str, table: pd.DataFrame, name: str, spec: str, outcomes: list[str]) -> str:
    """Sorts the tasks by sign. A sign is claimed only if both the interval and the test agree."""
    rows = _informative(table, name)
    if rows.empty and (table["can_do"] & ~table["empty"]).any():
        return (
            f"{topic}: undefined, as the intact model's accuracy is 0. Try --accuracy=best_label."
        )
    if rows.empty:
        return f"{topic}: undecided, as no task has both a shared set and a model that can do it."
    above, below = _signs(rows, name)
    groups = zip((*outcomes, "Undecided"), (above, below, ~above & ~below), strict=True)
    sentences = [
        f"{lead} for {_each(rows[chosen], name, spec)}." for lead, chosen in groups if any(chosen)
    ]
    return " ".join([f"{topic} is {_MEANINGS[topic]}.", *sentences])


def _signs(rows: pd.DataFrame, name: str) -> tuple[pd.Series, pd.Series]:
    """Which values are shown to be above zero, and which below."""
    tested = rows["p_value"] < SIGNIFICANCE
    return tested & (rows[f"{name}_low"] > 0), tested & (rows[f"{name}_high"] < 0)


def is_at_floor(necessity: Row) -> bool:
    """Whether random sets leave so little accuracy that no set could do clearly more harm."""
    return necessity["control"] <= _FLOOR * necessity["baseline"]


def _needed(tables: Tables, table: pd.DataFrame, name: str) -> str:
    """The sample that would decide each undecided task, if its effect is as large as measured.

    An interval narrows with the root of the number of examples, and for necessity, of controls too.
    """
    rows, sizes, flat, floored = _informative(table, name), [], [], []
    examples = tables["accuracy"].groupby("task")["num_eval"].first()
    above, below = _signs(rows, name)
    for row in rows[~above & ~below].to_dict("records"):
        task, effect = row["task"], abs(row[name])
        margin = _POWER * (row[f"{name}_high"] - row[f"{name}_low"]) / 2
        if name == "necessity" and is_at_floor(row):
            floored.append(task)
        elif not margin**2 < _MOST_GROWTH * effect**2:
            flat.append(task)
        else:
            differing = effect * row.get("baseline", 1) * examples[task]
            growth = math.ceil(max(2, (margin / effect) ** 2, _LEAST_DIFFERING / differing))
            sizes.append(f"{task} {growth * examples[task]:,} held-out examples")
            if name == "necessity":
                sizes[-1] += f" and {growth * (tables['ablations']['draw'].max() + 1):,} controls"
    sentences = {
        " If the effect is as measured, deciding it takes about: {}.": sizes,
        " For {}, it is so near 0 that more examples would only bound it.": flat,
        " For {}, random sets leave no accuracy either: try a lower K or mean ablation.": floored,
    }
    return "".join(text.format(", ".join(names)) for text, names in sentences.items() if names)


def _without_task(here: Tables, guessed: set[str]) -> str:
    """Reuse and overlap where an unrelated word is corrupted."""
    rows = here["reuse"][here["reuse"]["circuits"] == "unrelated"]
    reuse = ", ".join(_reuse(row, guessed) for row in rows.to_dict("records"))
    said = f"The control corrupts an unrelated word, and needs no task. Its reuse is: {reuse}."
    if (rows[~rows["task"].isin(guessed)]["reuse_low"] > 0).any():
        said += " Reuse up to that level is a property of the model, and not of a task."
    else:
        said += " It shows no reuse that is a property of the model alone."
    pairs = here.get("overlap", pd.DataFrame(columns=["circuits", "empty", "task", "other"]))
    pairs = pairs[(pairs["circuits"] == "unrelated") & ~pairs["empty"].astype(bool)]
    if len(pairs := pairs[~pairs["task"].isin(guessed) & ~pairs["other"].isin(guessed)]):
        said += (
            f" Its sets overlap by a mean Jaccard index of {pairs['jaccard'].mean():.2f}, where "
            f"chance is {pairs['chance'].mean():.2f}. Overlap up to that level needs no task."
        )
    return said


def _reused(rows: pd.DataFrame) -> str:
    counts = ", ".join(
        f"{row['task']} {row['control_reused']} of {row['shared_size']}"
        for row in rows[rows["control_reused"] > 0].to_dict("records")
    )
    lead = " For want of others, the random sets hold members of the shared set"
    return f"{lead}, which pulls necessity towards 0: {counts}." if counts else ""


def _specificity(tables: Tables, table: pd.DataFrame, num_tasks: int) -> str:
    if (table["can_do"] & ~table["empty"]).sum() < 2:
        return (
            "Specificity: undecided, as no two tasks both have a shared set and a model that can "
            "do them."
        )
    more = "A task's own set costs it more"
    said = _verdicts("Specificity", table, "gap", "+.2f", [more, "Its own set costs it less"])
    said += _needed(tables, table, "gap")
    if left := num_tasks - len(_informative(table, "gap")):
        said += (
            f" Tasks that are left out, as their set is empty or the model cannot do them: {left}."
        )
    return said


def _overlap(table: pd.DataFrame, guessed: set[str]) -> str:
    pairs = table[~table["empty"] & (table["task"] < table["other"])]
    if pairs.empty:
        return "Overlap: undefined, as no two tasks both have a shared set."
    pairs = pairs[~pairs["task"].isin(guessed) & ~pairs["other"].isin(guessed)]
    if pairs.empty:
        return "Overlap: no finding, as the model is above chance on no two tasks with shared sets."
    mean = pairs[["jaccard", "chance", "chance_by_kind"]].mean()
    return (
        f"Overlap: the shared sets' mean Jaccard index is {mean['jaccard']:.2f}. Random sets of "
        f"their sizes would give {mean['chance']:.2f}, or {mean['chance_by_kind']:.2f} with their "
        f"head and MLP counts; {(pairs['p_value'] < SIGNIFICANCE).sum()} of {len(pairs)} pairs "
        f"are above the latter at p < {SIGNIFICANCE}."
    )


def _variant(row: Row) -> str:
    kind, verdict = row["circuits"], row["verdict"]
    overlap = (
        f"Their mean Jaccard index is {_decimal(row['jaccard'])}, against "
        f"{_decimal(row['plain_jaccard'])}; empty shared sets: {row['empty_sets']}."
    )
    whether = f"Whether {kind} circuits are more specific than those of heads and MLPs is"
    if verdict == "not ablated":
        needed = "cross-task ablation on a task that the model can do"
        return f"{whether} not known without {needed}. {overlap}"
    if verdict == "one task":
        return f"{whether} not known, as the model is shown to do only one task. {overlap}"
    if verdict == "empty sets":
        return f"{whether} not known, as too many shared sets are empty. {overlap}"
    lead = f"{kind.capitalize()} circuits are {verdict} than those of heads and MLPs"
    if verdict == "undecided":
        lead = f"{whether} undecided"
        if row["gap_low"] <= 0 and row["plain_gap_low"] <= 0:
            lead += ", as neither kind is shown to be specific"
    return (
        f"{lead}: a task's own set costs it {row['gap']:+.2f} more accuracy than the other tasks' "
        f"sets, against {row['plain_gap']:+.2f}, a change of {describe(row, 'gain', '+.2f')}. "
        f"{overlap}"
    )


def _informative(table: pd.DataFrame, name: str) -> pd.DataFrame:
    return table[table["can_do"] & ~table["empty"] & table[name].notna()]


def _each(table: pd.DataFrame, name: str, spec: str) -> str:
    """Each task with its value and interval."""
    return ", ".join(f"{row['task']} {describe(row, name, spec)}" for _, row in table.iterrows())


def _decimal(value: float) -> str:
    return "undefined" if pd.isna(value) else f"{value:.2f}"
