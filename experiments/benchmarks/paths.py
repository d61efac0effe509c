"""Skill paths at the paper's scale, on the published QA graphs drawn with replacement."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from circuitjax.errors import InputError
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


def _samples(count: int) -> Samples:
    folder = os.environ.get("CIRCUITJAX_REFERENCE_DATA")
    if not folder:
        raise InputError("Set CIRCUITJAX_REFERENCE_DATA to the folder with the published graphs.")
    records = Records.load(Path(folder) / "skills/published_graphs.npz")
    rows = np.random.default_rng(0).choice(np.flatnonzero(records.skill == "icl_qa"), count)
    return Samples(records, rows, "paper")
