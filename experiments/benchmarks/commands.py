"""Whole commands, from the start of each one's process to its report."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from circuitjax.studies.skills.records import Records

from . import timing, workload
from .workload import Job


def tested_circuit(job: Job) -> dict[str, Any]:
    """The README's command, then `evaluate`: from an empty compilation cache, and then again."""
    found: dict[str, Any] = {}
    for state in "cold", "warm":
        out = workload.folder() / state
        scoring_s, _ = timing.command([*_readme(job), f"--out={out}/scores"])
        testing_s, peak_gb = timing.command(["evaluate", f"{out}/scores", f"--out={out}/test"])
        found |= {state: {"attribute_s": scoring_s, "evaluate_s": testing_s}, "peak_gb": peak_gb}
    return found


def twice_from_cold(job: Job) -> dict[str, Any]:
    """The README's command twice, each from an empty compilation cache."""
    outs, seconds = [workload.folder() / name for name in ("first", "second")], []
    for out in outs:
        arguments = *_readme(job), f"--num_examples={job.count}", f"--out={out}"
        run_s, peak_gb = timing.command(arguments, JAX_COMPILATION_CACHE_DIR=f"{out}.compiled")
        seconds.append(run_s)
    first, second = ((out / "scores.npz").read_bytes() for out in outs)
    return {"seconds": seconds, "same_bytes": first == second, "peak_gb": peak_gb}


def others(job: Job) -> dict[str, Any]:
    """The commands that no other case runs."""
    model, out = f"--model={job.model}", workload.folder()
    sizes = "--num_examples=32", "--num_eval=16"
    runs = {
        "check": [model],
        "explain": [model, "--text=The capital of France is", f"--out={out}/explain"],
        "reuse": [model, "--tasks=ioi", "--parts=reuse", *sizes, f"--out={out}/reuse"],
        "report": [f"{out}/reuse"],
    }
    return {f"{name}_s": timing.command([name, *flags])[0] for name, flags in runs.items()}


def skill_paths(job: Job) -> dict[str, Any]:
    """`skills` at the paper's scale, on the published QA graphs drawn with replacement."""
    path = Path(os.environ["CIRCUITJAX_REFERENCE_DATA"], "skills/published_graphs.npz")
    records, out = Records.load(path), workload.folder() / "skills"
    rows = np.random.default_rng(0).choice(np.flatnonzero(records.skill == "icl_qa"), job.count)
    drawn = Records(records.edges, records.convention, records.deleted[rows], records.skill[rows])
    drawn.save(graphs := out.with_suffix(".npz"))
    seconds, peak_gb = timing.command(["skills", f"--graphs={graphs}", f"--out={out}"])
    found = int(pd.read_csv(out / "skills.csv")["paths"].sum())
    return {"samples": job.count, "paths": found, "seconds": seconds, "peak_gb": peak_gb}


def _readme(job: Job) -> list[str]:
    return ["attribute", f"--model={job.model}", "--task=ioi", "--level=edge"]
