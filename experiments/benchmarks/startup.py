"""How long a user waits for `circuitjax attribute`, from the start of its process.

Each run has a new folder. `cold` fills the compilation cache, and the `warm` ones read it.
"""

import contextlib
import os
import pty
import re
import resource
import subprocess
import sys
import tempfile
import termios
import time
from typing import Any

from .workload import MODEL, PAIRS

# What shows on the terminal at each moment. A progress bar is hidden for its first two seconds,
# so the first batch was scored by `first_batch_s` at the latest.
_MOMENTS = {
    "first_batch_s": re.compile(rb"edge scores:[^\r]*\| [1-9]\d*/|The largest of"),
    "result_s": re.compile(rb"\w->\w\S* +[-+]\d"),
}


def first_result(count: int, repeats: int) -> dict[str, Any]:
    """Edge scores of a few pairs."""
    return _cold_and_warm(repeats, f"--data={PAIRS}", "--bos=always", f"--num_examples={count}")


def readme_command(repeats: int) -> dict[str, Any]:
    """The README's command."""
    return _cold_and_warm(repeats, "--task=ioi")


def _cold_and_warm(repeats: int, *flags: str) -> dict[str, Any]:
    program = [sys.executable, "-c", "from circuitjax.cli.main import main; main()"]
    command = [*program, "attribute", f"--model={MODEL}", "--level=edge", *flags]
    runs = []
    for _ in range(1 + repeats):
        with tempfile.TemporaryDirectory() as out:
            runs.append(_watch([*command, f"--out={out}"]))
    values = {"cold": runs[0], "warm": sorted(runs[1:], key=lambda run: run["end_s"])}
    unit = 1024 if sys.platform == "linux" else 1
    return values | {"peak_gb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 1e9}


def _watch(command: list[str]) -> dict[str, float]:
    """Runs the command on a terminal, as a user does, and notes when each moment shows."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    shown, moments = b"", {}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # How Linux says that the terminal was closed.
            while chunk := os.read(ours, 65536):
                shown += chunk
                for name, pattern in _MOMENTS.items():
                    if name not in moments and pattern.search(shown):
                        moments[name] = time.perf_counter() - start
    moments["end_s"] = time.perf_counter() - start
    os.close(ours)
    print(shown.decode(errors="replace"), flush=True)
    if process.returncode or "result_s" not in moments:
        raise RuntimeError(f"The command failed or printed no scores: status {process.returncode}.")
    return moments
