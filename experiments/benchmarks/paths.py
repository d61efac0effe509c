"""Skill paths at the paper's scale, on the published QA graphs drawn with replacement."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from circuitjax.errors import InputError
from circuitjax.studies.skills import paths
from circuitjax.studies.skills.effects import Samples
from circuitjax.studies.skills.records import Records

from . import timing


def resampled(count: int, flags: list[str]) -> dict[str, Any]:
    """The whole command, from the file of graphs to the report."""
    samples = _samples(count)
    records, rows = samples.records, samples.rows
    with tempfile.TemporaryDirectory() as name:
        graphs, out = Path(name) / "graphs.npz", Path(name) / "run"
        Records(records.edges, records.convention, records.deleted[rows], records.skill[rows]).save(
            graphs
        )
        seconds, peak_gb = timing.command(["skills", f"--graphs={graphs}", f"--out={out}", *flags])
        found = int(pd.read_csv(out / "skills.csv")["paths"].sum())
    return {"samples": count, "paths": found, "seconds": seconds, "peak_gb": peak_gb}


def refusal(count: int) -> dict[str, Any]:
    """How long it takes to be told that delta = 0.1 gives too many paths."""
    samples, start = _samples(count), time.perf_counter()
    try:
        paths.find_paths(samples, 0.1)
    except InputError as error:
        return {"samples": count, "seconds": time.perf_counter() - start, "message": str(error)}
    raise AssertionError("It was not refused.")


def _samples(count: int) -> Samples:
    folder = os.environ.get("CIRCUITJAX_REFERENCE_DATA")
    if not folder:
        raise InputError("Set CIRCUITJAX_REFERENCE_DATA to the folder with the published graphs.")
    records = Records.load(Path(folder) / "skills/published_graphs.npz")
    rows = np.random.default_rng(0).choice(np.flatnonzero(records.skill == "icl_qa"), count)
    return Samples(records, rows, "paper")
