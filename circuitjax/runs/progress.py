"""Progress bars, and the clock that splits a run's time into loading, compiling and computing."""

import sys
import time
from typing import Any, Self

import jax
import tqdm

from circuitjax import storage
from circuitjax.models.model import LOAD_EVENT


def progress_bar(
    total: float, label: str, unit: str | None, *, show: bool = True, done: float = 0
) -> tqdm.tqdm:
    """A bar on standard error that appears only if the work is long. A log gets few updates.

    With no `unit` it shows only the share done and the times.
    """
    look = {"unit": unit} if unit else {"bar_format": "{l_bar}{bar}| {elapsed}<{remaining}"}
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm.tqdm(
        total=total,
        initial=done,
        desc=label,
        disable=not (show and storage.is_first_process()),
        delay=2,
        mininterval=interval,
        **look,
    )


def announce(message: str, show: bool = True) -> None:
    """A line about the work to come, on standard error."""
    if show and storage.is_first_process():
        print(message, file=sys.stderr, flush=True)


class Clock:
    """Splits the wall time of a `with` block into reading weights, compiling and computing."""

    timing: dict[str, float]

    def __enter__(self) -> Self:
        self._spans: list[tuple[float, float, str]] = []
        self._start = time.time()
        jax.monitoring.register_event_time_span_listener(self._listen)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._listen)
        seconds, reached = {"load_s": 0.0, "compile_s": 0.0}, self._start
        for start, end, kind in sorted(self._spans):  # Spans nest: a trace holds those it calls.
            seconds[kind] += max(0.0, end - max(start, reached))
            reached = max(reached, end)
        seconds["compute_s"] = time.time() - self._start - sum(seconds.values())
        self.timing = {kind: round(each, 3) for kind, each in seconds.items()}

    def _listen(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event == LOAD_EVENT:
            self._spans.append((start_time, end_time, "load_s"))
        elif event.startswith("/jax/core/compile/"):
            self._spans.append((start_time, end_time, "compile_s"))
