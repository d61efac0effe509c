"""Examples into a few shapes, so that compilations are few and padding is small."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def length_buckets(lengths: Sequence[int], compile_cost: float) -> list[list[int]]:
    """Groups indices by length, longest first, with the least padding plus compilation.

    `compile_cost` is the price of one more bucket, in tokens of padding.

    >>> length_buckets([3, 9, 4, 9], compile_cost=5)
    [[1, 3], [0, 2]]
    """
    sizes, counts = np.unique(lengths, return_counts=True)
    shorter = np.concatenate([[0], np.cumsum(counts)])
    # best[i] is the least cost of the i shortest sizes, whose last bucket begins at starts[i].
    best, starts = np.zeros(len(sizes) + 1), np.zeros(len(sizes) + 1, int)
    for end, size in enumerate(sizes, 1):
        costs = best[:end] + size * (shorter[end] - shorter[:end]) + compile_cost
        best[end], starts[end] = costs.min(), costs.argmin()
    buckets, end, each = [], len(sizes), np.asarray(lengths)
    while end:
        inside = (each >= sizes[starts[end]]) & (each <= sizes[end - 1])
        buckets.append(np.flatnonzero(inside).tolist())
        end = starts[end]
    return buckets


def even_batches(indices: Sequence[int], most: int, replicas: int = 1) -> list[list[int]]:
    """The fewest batches of at most `most`, as equal as can be, the largest first.

    Where there are indices enough, every replica gets as many batches.

    >>> even_batches(range(5), 4)
    [[0, 1, 2], [3, 4]]
    >>> even_batches(range(5), 4, replicas=3)
    [[0, 1], [2, 3], [4]]
    """
    count = min(round_up(math.ceil(len(indices) / most), replicas), len(indices))
    return [part.tolist() for part in np.array_split(indices, count)]


def level_batches(sizes: Mapping[int, Sequence[int]], count: int) -> list[list[int]]:
    """The indices in `count` even batches, whose totals are nearly equal in each kind of size.

    Indices are dealt out in rounds, those furthest from the mean first. A round looks at the kind
    of size with the largest excess, and gives its heaviest index to the lightest batch.

    >>> level_batches({0: [9, 1], 1: [8, 3], 2: [2, 3], 3: [1, 1]}, 2)
    [[0, 2], [3, 1]]
    """
    indices, excess_NX = [*sizes], np.array([*sizes.values()], float)
    excess_NX -= excess_NX.mean(0)
    batches: list[list[int]] = [[] for _ in range(count)]
    totals_BX = np.zeros((count, excess_NX.shape[1]))
    for turn in chunks(np.argsort(-np.abs(excess_NX).max(1), kind="stable").tolist(), count):
        axis = totals_BX.max(0).argmax()
        lightest = np.argsort(totals_BX[:, axis], kind="stable")
        heaviest = sorted(turn, key=lambda i: -excess_NX[i, axis])
        for place, own in zip(lightest, heaviest, strict=False):
            batches[place].append(indices[own])
            totals_BX[place] += excess_NX[own]
    return batches


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    """Consecutive slices of `size` items. The last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def round_up(size: int, multiple: int = 8) -> int:
    """Sizes that are nearly equal become one, and share a compilation."""
    return -(-size // multiple) * multiple
