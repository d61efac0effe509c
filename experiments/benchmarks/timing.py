"""Rates after warm-up, by the wall clock. Importing this needs neither JAX nor PyTorch."""

import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def measure(
    work: Callable[[], T], warm_up: Callable[[], object], units: int, repeats: int
) -> tuple[T, dict[str, Any]]:
    """The result of `work`, and its median rate in `units` a second."""
    warm_up()
    passes = [timed(work) for _ in range(repeats)]
    return passes[-1][0], _rates([seconds for _, seconds in passes], units)


def measure_compiled(
    work: Callable[[], T], warm_up: Callable[[], object], units: int, repeats: int
) -> tuple[T, dict[str, Any]]:
    """As `measure`, for JAX: it adds the time spent tracing and compiling."""
    from circuitjax.runs.progress import Clock

    with Clock() as clock:
        result, rates = measure(work, warm_up, units, repeats)
    return result, rates | {"compile_s": clock.timing["compile_s"]}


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


def command(arguments: Sequence[str]) -> tuple[float, float]:
    """The seconds and the peak GB of a whole `circuitjax` command, in a process of its own."""
    program = [sys.executable, "-c", "from circuitjax.cli.main import main; main()"]
    _, seconds = timed(lambda: subprocess.run([*program, *arguments], check=True))
    resident = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return seconds, resident * (1024 if sys.platform == "linux" else 1) / 1e9


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """Its result, and its seconds."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def _rates(seconds: Sequence[float], units: int) -> dict[str, Any]:
    median = statistics.median(seconds)
    return {
        "rate": units / median,
        "rate_low": units / max(seconds),
        "rate_high": units / min(seconds),
        "pass_s": median,
        "repeats": len(seconds),
    }
