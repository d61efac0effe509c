"""Two batches in progress at once, so that one's serial steps overlap the other's products."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

Item = TypeVar("Item")
Result = TypeVar("Result")

_END: Any = object()


def interleaved(jobs: Iterable[Iterator[Result]], width: int) -> Iterator[Result]:
    """The results of all jobs, with `width` of them taking turns, each on a thread."""
    if width == 1:
        yield from itertools.chain.from_iterable(jobs)
        return
    waiting, precision = iter(jobs), jax.config.values["jax_default_matmul_precision"]

    def advance(job: Iterator[Result]) -> tuple[Iterator[Result], Result]:
        with jax.default_matmul_precision(precision):  # The caller's context is its thread's alone.
            return job, next(job, _END)

    with ThreadPoolExecutor(width) as pool:
        turns = collections.deque(pool.submit(advance, j) for j in itertools.islice(waiting, width))
        while turns:
            job, result = turns.popleft().result()
            if result is _END:
                turns.extend(pool.submit(advance, j) for j in itertools.islice(waiting, 1))
            else:
                turns.append(pool.submit(advance, job))
                yield result


def overlapped(
    work: Callable[[Item], Result], items: Sequence[Item], width: int
) -> Iterator[Result]:
    """`map`, with `width` items in progress."""
    return interleaved([map(work, items[first::width]) for first in range(width)], width)
