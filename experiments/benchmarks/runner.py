"""Runs cases one after another, each in a process of its own, and saves after each."""

import dataclasses
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from circuitjax import storage
from circuitjax.errors import InputError

from . import chart, peers, results, suites, workload
from .cases import Case, Sizes
from .results import Outcome

# Without these, glibc returns every large tensor to the kernel and PyTorch waits on page faults.
TORCH_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


def run_cases(
    cases: Sequence[Case],
    sizes: Sizes,
    out: Path,
    peer_folder: Path | None = None,
    device: str = "cpu",
) -> list[Outcome]:
    """Writes benchmark.csv, .json and .png, and logs/. A failed case does not stop the rest."""
    if (out / "benchmark.json").exists():
        raise InputError(f"{out} already holds a benchmark. Change --out, or remove that folder.")
    about = {"sizes": dataclasses.asdict(sizes), "machine": machine(), "device": device}
    outcomes: dict[str, Outcome] = {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        count = max(sizes.num_examples, sizes.sweep_examples)
        workload.write(scratch / "workload.npz", count)
        (out / "logs").mkdir(parents=True, exist_ok=True)
        turns = suites.schedule(cases)
        for number, case in enumerate(turns, 1):
            print(f"[{number}/{len(turns)}] {case.name}", file=sys.stderr)
            if case.name in outcomes and outcomes[case.name].error:
                continue  # A peak that failed keeps its log.
            log = out / "logs" / f"{case.name}.log"
            outcome = run_case(case, scratch, log, peer_folder, device)
            if case.reference and not outcome.error:
                outcome = results.checked(outcome, outcomes[case.reference])
            if outcome.error:
                print(f"  {outcome.error}", file=sys.stderr)
            if case.suite == "machine":
                outcome = results.best_round(outcomes.get(case.name), outcome)
            if "rate" in outcome.values:
                print(f"  {outcome.values['rate']:,.2f} a second", file=sys.stderr)
            outcomes[case.name] = outcome
            results.save(out, results.with_ratios(list(outcomes.values())), about)
    if figure := chart.draw(list(outcomes.values())):
        figure.savefig(out / "benchmark.png", dpi=110)
    return results.with_ratios(list(outcomes.values()))


def run_case(
    case: Case, scratch: Path, log: Path, peer_folder: Path | None, device: str
) -> Outcome:
    """Runs one case, from an empty compilation cache."""
    stem = scratch / case.name
    environment = {
        **os.environ,
        "JAX_PLATFORMS": device,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # A case can start a command on the same device.
        workload.DEVICE_VARIABLE: device,
        **({} if case.environment == "jax" else TORCH_SETTINGS),
        "JAX_COMPILATION_CACHE_DIR": f"{stem}.compiled",
        workload.VARIABLE: str(scratch / "workload.npz"),
    }
    arguments = ["-m", "benchmarks.worker", case.function, json.dumps(case.arguments), str(stem)]
    try:
        with log.open("wb") as file:
            python = Path(sys.executable)
            if case.is_peer and peer_folder:
                python = peers.interpreter(peer_folder, case.environment, file)
            start, stolen = time.perf_counter(), _stolen()
            subprocess.run(
                [str(python), *arguments],
                cwd=Path(__file__).parents[1],
                env=environment,
                stdout=file,
                stderr=file,
                check=True,
            )
            seconds = time.perf_counter() - start
    except subprocess.CalledProcessError as error:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return Outcome(case, error=f"Exit status {error.returncode}: {last_line}")
    result = json.loads(Path(f"{stem}.json").read_text())
    values = result["values"] | {"process_s": seconds}
    values["stolen_share"] = (_stolen() - stolen) / seconds / (os.cpu_count() or 1)
    return Outcome(case, values, storage.read_arrays(Path(f"{stem}.npz")), result["versions"])


def _stolen() -> float:
    """The CPU seconds that a hypervisor has given to other guests."""
    return getattr(psutil.cpu_times(), "steal", 0.0)


def machine() -> dict[str, Any]:
    """The hardware, and how busy it was at the start."""
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    limited = hasattr(os, "sched_getaffinity")
    return {
        "processor": names[0] if names else platform.processor(),
        "cores": len(os.sched_getaffinity(0)) if limited else os.cpu_count(),
        "memory_gb": psutil.virtual_memory().total / 1e9,
        "load_average": psutil.getloadavg()[0],
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
