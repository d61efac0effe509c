"""The names that the reuse study's figures give to K, P, and tasks that the model cannot do."""

import pandas as pd

K = "K (%)"
UNABLE_NOTE = "\N{DAGGER} marks a task that the model cannot do."
FLAG_NOTE = f"{UNABLE_NOTE} \N{EMPTY SET} marks an empty set. Vertical lines are 95% intervals."


def labelled(table: pd.DataFrame) -> pd.DataFrame:
    """Adds the columns `K (%)`, `K`, `P`, and `marked`: the task, flagged if it cannot be done."""
    labels: dict[str, pd.Series] = {}
    if "top_k" in table:
        labels |= {K: table["top_k"], "K": table["top_k"].map("K = {:g}%".format)}
    if "threshold" in table:
        labels["P"] = table["threshold"].map("{:g}%".format)
    if "task" in table:
        labels["marked"] = table["task"]
    if "can_do" in table:
        labels["marked"] = table["task"].where(table["can_do"], table["task"] + " \N{DAGGER}")
    return table.assign(**labels)
