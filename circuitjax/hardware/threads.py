"""Keeps a device busy while the host prepares work and reads results.

A CPU runs two batches at once, so that one's serial steps overlap the other's products. An
accelerator is sent its next calls before the result of an earlier one is fetched.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from circuitjax.hardware import sharding
from circuitjax.hardware.devices import Hardware

Item = TypeVar("Item")
Result = TypeVar("Result")
Label = TypeVar("Label")

_END: Any = object()


def fetched(
    jobs: Iterable[Iterator[tuple[Label, Any]]], hardware: Hardware
) -> Iterator[tuple[Label, Any]]:
    """Each job calls kernels, and yields a label and the device arrays of each call. This yields
    the same with the arrays on the host, and keeps each job's order."""
    if hardware.host_threads > 1:
        return interleaved((queued(job, 0) for job in jobs), hardware.host_threads)
    return queued(itertools.chain.from_iterable(jobs), hardware.tuning.queued_calls)


def queued(calls: Iterable[tuple[Label, Any]], ahead: int) -> Iterator[tuple[Label, Any]]:
    """Fetches each call's arrays once `ahead` more calls have been made."""
    waiting: collections.deque[tuple[Label, Any]] = collections.deque()
    for call in itertools.chain(calls, [_END] * ahead):
        waiting.append(call)
        if len(waiting) > ahead:
            label, arrays = waiting.popleft()
            yield label, sharding.fetch(arrays)


def interleaved(jobs: Iterable[Iterator[Result]], width: int) -> Iterator[Result]:
    """The results of all jobs, on `width` threads.

    One job more than that takes turns, so that no thread waits for another, and an odd last job
    does not run alone.
    """
    if width == 1:
        yield from itertools.chain.from_iterable(jobs)
        return
    waiting, precision = iter(jobs), jax.config.values["jax_default_matmul_precision"]

    def advance(job: Iterator[Result]) -> tuple[Iterator[Result], Result]:
        with jax.default_matmul_precision(precision):  # The caller's context is its thread's alone.
            return job, next(job, _END)

    with ThreadPoolExecutor(width) as pool:
        first = itertools.islice(waiting, width + 1)
        turns = collections.deque(pool.submit(advance, job) for job in first)
        while turns:
            job, result = turns.popleft().result()
            if result is _END:
                turns.extend(pool.submit(advance, j) for j in itertools.islice(waiting, 1))
            else:
                turns.append(pool.submit(advance, job))
                yield result


def overlapped(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map`, with each item on a thread of its own."""
    return interleaved([map(work, [item]) for item in items], len(items))
