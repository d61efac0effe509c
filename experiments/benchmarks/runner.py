"""Runs cases in processes of their own, one after another, and saves after each process."""

import contextlib
import dataclasses
import itertools
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from circuitjax import storage
from circuitjax.errors import InputError

from . import peers, results, workload
from .cases import Case, peak
from .results import Outcome

# Without these, glibc returns every large tensor to the kernel and PyTorch waits on page faults.
_TORCH_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


@contextlib.contextmanager
def benchmark(out: str | Path, name: str) -> Iterator["Runner"]:
    """Fills `out` with NAME.json, NAME.csv and logs/. It prints a table, and exits on a failure."""
    path = Path(out).expanduser().resolve() / f"{name}.json"
    if path.exists():
        raise InputError(f"{out} already holds a benchmark. Change --out, or remove that folder.")
    (path.parent / "logs").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # It can hold gigabytes.
        yield (runner := Runner(path, Path(scratch), _machine()))
    print(results.summary(results.with_ratios(runner.outcomes.values())))
    if failed := [name for name, outcome in runner.outcomes.items() if outcome.error]:
        sys.exit(f"Failed: {', '.join(failed)}. The logs are in {out}.")


@dataclasses.dataclass
class Runner:
    """A benchmark in progress. `variables` are added to the environment of every process."""

    path: Path
    scratch: Path
    machine: dict[str, Any]
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    peer_folder: Path | None = None
    outcomes: dict[str, Outcome] = dataclasses.field(default_factory=dict)

    def run(self, cases: Iterable[Case]) -> None:
        """Runs the cases in order. One that fails does not stop the rest."""
        for _, together in itertools.groupby(cases, _process):
            group = list(together)
            if (earlier := self.outcomes.get(group[0].name)) and earlier.error:
                continue  # A peak that failed keeps its log.
            print(", ".join(case.name for case in group), file=sys.stderr)
            for outcome in self._outcomes(group):
                self._record(outcome)
            results.save(self.path, results.with_ratios(self.outcomes.values()), self.machine)

    def peaks(self, dtypes: Iterable[str]) -> dict[str, Mapping[str, Any]]:
        """Measures the device's best rate in each dtype. Jobs are sized by it, so it must work."""
        cases = {dtype: dataclasses.replace(peak(dtype), shares_process=True) for dtype in dtypes}
        self.run(cases.values())
        if any(self.outcomes[case.name].error for case in cases.values()):
            sys.exit(f"The device's peak was not measured. The logs are in {self.path.parent}.")
        return {dtype: self.outcomes[case.name].values for dtype, case in cases.items()}

    def _record(self, outcome: Outcome) -> None:
        case = outcome.case
        if case.reference and not outcome.error:
            outcome = results.checked(outcome, self.outcomes[case.reference])
        if case.suite == "machine":
            outcome = results.best_round(self.outcomes.get(case.name), outcome)
        if outcome.error:
            print(f"  {case.name}: {outcome.error}", file=sys.stderr)
        elif "rate" in outcome.values:
            print(f"  {case.name}: {outcome.values['rate']:,.2f} a second", file=sys.stderr)
        self.outcomes[case.name] = outcome

    def _outcomes(self, group: Sequence[Case]) -> Iterator[Outcome]:
        """Of one process. If it is killed, the cases that it had finished still count."""
        listing, log = self.scratch / "cases.json", self.path.parent / f"logs/{group[0].name}.log"
        listing.write_text(json.dumps([dataclasses.asdict(case) for case in group]))
        about, error = {}, ""
        try:
            about = self._work(group[0], listing, log)
        except subprocess.CalledProcessError as failure:
            last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
            error = f"Exit status {failure.returncode}: {last_line}"
        for case in group:
            if not (path := self.scratch / f"{case.name}.json").exists():
                yield Outcome(case, error=error)
                continue
            found = json.loads(path.read_text())
            path.unlink()  # A peak is measured again.
            arrays = storage.read_arrays(path.with_suffix(".npz"))
            yield Outcome(case, found["values"] | about, arrays, found["versions"], found["error"])

    def _work(self, first: Case, listing: Path, log: Path) -> dict[str, float]:
        """Runs a worker from an empty compilation cache, and gives its time."""
        environment = {
            **os.environ,
            **self.variables,
            **first.variables,
            **({} if first.environment == "jax" else _TORCH_SETTINGS),
            "JAX_COMPILATION_CACHE_DIR": str(self.scratch / f"{first.name}.compiled"),
            workload.FOLDER_VARIABLE: str(self.scratch),
        }
        with log.open("wb") as file:
            python = Path(sys.executable)
            if first.is_peer and self.peer_folder:
                python = peers.interpreter(self.peer_folder, first.environment, file)
            start = time.perf_counter()
            subprocess.run(
                [python, "-m", "benchmarks.worker", listing],
                cwd=Path(__file__).parents[1],
                env=environment,
                stdout=file,
                stderr=file,
                check=True,
            )
        return {"process_s": time.perf_counter() - start}


def _process(case: Case) -> object:
    """What neighbours that run in one process have in common."""
    return (case.suite, case.environment, case.variables) if case.shares_process else case.name


def _machine() -> dict[str, Any]:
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
