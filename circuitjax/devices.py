"""What the device can hold, and how much work it wants at once."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import jax
import psutil

from circuitjax.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

IN_PROGRESS = 2

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def total_memory() -> int:
    """Bytes on the default device. Total, not free, so that a plan is the same on every run."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"]
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else 2**63)


def target_rows() -> int:
    """Rows of a matrix product beyond which the device gets no faster."""
    return 640 if jax.default_backend() == "cpu" else 8192


def fit_batch(
    wanted: int,
    *,
    each: float,
    fixed: float,
    asked: int | None,
    what: str,
    setting: str = "batch_size",
) -> int:
    """The examples in a batch: `asked`, or else as many of `wanted` as fit in memory.

    A batch takes `fixed` bytes and `each` for every example; `what` describes one example.
    """
    memory = total_memory()
    fitting = int((0.85 * memory - fixed) // each)
    if asked is not None and asked < 1:
        raise InputError(f"batch_size is {asked}; it must be at least 1.")
    if (asked or 1) > fitting:
        remedy = "Use shorter prompts, smaller weights or a larger device."
        if fitting >= 1:
            remedy = f"A {setting} of {fitting} would fit."
        raise InputError(
            f"A batch of {asked or 1} with {what} needs about "
            f"{(fixed + (asked or 1) * each) / 1e9:.1f} GB, and the device has "
            f"{memory / 1e9:.1f} GB. {remedy}"
        )
    return asked or max(1, min(wanted, fitting // 2))


def overlapped(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, with two items in progress: one's serial steps overlap the other's products."""
    pending: collections.deque[Future[Result]] = collections.deque()
    with ThreadPoolExecutor(IN_PROGRESS) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) == IN_PROGRESS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
