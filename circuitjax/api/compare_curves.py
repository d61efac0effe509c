"""The faithfulness curves of several runs of `evaluate`, which may be of different models."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from circuitjax import storage
from circuitjax.errors import InputError, warn
from circuitjax.figures.display import shared_name
from circuitjax.results import evidence
from circuitjax.runs import folder
from circuitjax.runs.summary import read_summary
from circuitjax.runs.tables import Tables

_ENDS = "", "_low", "_high"


def curve_tables(runs: Sequence[str | os.PathLike[str]], names: Sequence[str]) -> Tables:
    """`circuits` has a row for each run, and `curves` has the curves that are findings."""
    rows, curves = [], []
    for run, name in zip(runs, names, strict=True):
        path = Path(run).expanduser()
        if (manifest := folder.read_manifest(path)).get("command") != "evaluate":
            raise InputError(
                f"{run} is a run of {manifest.get('command')}. Only runs of evaluate can be "
                "compared more than two at a time."
            )
        if not manifest.get("finished"):
            raise InputError(f"The run in {run} is not finished. Run its command again.")
        summary, model = read_summary(path), shared_name(manifest["settings"]["model"])
        row = {"run": name, "model": model, "task": manifest["task"], "method": manifest["method"]}
        row |= {key: summary[key] for key in ("metric", "level", "parts")}
        unable = evidence.inability(summary)
        if reason := unable or evidence.why_no_curve(summary):
            warn(f"{name} has no curve. {reason}")
        else:
            curves.append(storage.read_table(path / "faithfulness.csv").assign(run=name))
        row |= {"kept": summary["circuit"]["kept"]}
        row |= _with_interval("faithfulness", {} if unable else summary["circuit"])
        for area in "cpr", "cmd":
            row |= _with_interval(area, {} if reason else summary)
        rows.append(row)
    tables = {"circuits": pd.DataFrame(rows)}
    if len(tables["circuits"].drop_duplicates(["task", "metric", "level"])) > 1:
        warn("The runs differ in task, metric or kind of part, and so do their curves' meanings.")
    return tables | ({"curves": pd.concat(curves, ignore_index=True)} if curves else {})


def _with_interval(name: str, values: dict[str, Any]) -> dict[str, float]:
    return pd.Series({name + end: values.get(name + end) for end in _ENDS}, dtype=float).to_dict()
