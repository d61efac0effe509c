"""Rates after warm-up, by the wall clock. Importing this needs neither JAX nor PyTorch."""

import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def measure(work: Callable[[], T], units: int, repeats: int) -> tuple[T, dict[str, Any]]:
    """The result and the seconds of a first pass, and the others' median rate in `units`/s."""
    result, first_s = timed(work)
    if not (seconds := [timed(work)[1] for _ in range(repeats)]):
        return result, {"first_s": first_s}
    return result, {
        "first_s": first_s,
        "pass_s": statistics.median(seconds),
        "rate": units / statistics.median(seconds),
        "rate_low": units / max(seconds),
        "rate_high": units / min(seconds),
        "repeats": repeats,
    }


def in_turn(work: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, Any]:
    """The first job's seconds, and each other's time as a multiple of them, after a warm-up.

    A round runs every job once, because the machine drifts by more than some of them differ.
    """
    rounds = [[timed(each)[1] for each in work.values()] for _ in range(1 + repeats)][1:]
    first, *others = work
    found: dict[str, Any] = {f"{first}_s": statistics.median(each[0] for each in rounds)}
    for place, name in enumerate(others, 1):
        ratios = [each[place] / each[0] for each in rounds]
        found[name] = {"median": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}
    return found


def command(arguments: Sequence[str], **variables: str) -> tuple[float, float]:
    """The seconds and the peak GB of a whole `circuitjax` command, in a process of its own."""
    program = [sys.executable, "-c", "from circuitjax.cli.main import main; main()"]
    _, seconds = timed(
        lambda: subprocess.run([*program, *arguments], env=os.environ | variables, check=True)
    )
    resident = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return seconds, resident * (1024 if sys.platform == "linux" else 1) / 1e9


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """Its result, and its seconds."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start
