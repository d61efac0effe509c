"""The faithfulness curves of several runs of `evaluate`, which may be of different models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from circuitjax import storage
from circuitjax.errors import InputError, warn
from circuitjax.figures.display import shared_name
from circuitjax.results import evidence
from circuitjax.runs.summary import read_summary
from circuitjax.runs.tables import Tables

_ENDS = "", "_low", "_high"


def curve_tables(
    folders: Sequence[Path], manifests: Sequence[dict[str, Any]], names: Sequence[str]
) -> Tables:
    """`circuits` has a row for each run, and `curves` has the curves that are findings."""
    rows, curves = [], []
    for path, manifest, name in zip(folders, manifests, names, strict=True):
        if manifest.get("command") != "evaluate":
            raise InputError(
                f"{path} is a run of {manifest.get('command')}. Only runs of evaluate can be "
                "compared more than two at a time."
            )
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
