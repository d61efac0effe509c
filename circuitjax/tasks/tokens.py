"""Sequences of token ids: their common start, and a padded matrix of them."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

# A field of a batch: NumPy's array where it is made, and JAX's inside a kernel.
Array = Any


def common_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    """How many tokens two sequences share at their start."""
    length = 0
    for a, b in zip(first, second, strict=False):
        if a != b:
            break
        length += 1
    return length


def padded(
    rows: Sequence[Sequence[int] | np.ndarray], shape: tuple[int, int], fill: int = 0
) -> np.ndarray:
    """Ragged rows at the top left of an int32 matrix."""
    matrix = np.full(shape, fill, np.int32)
    lengths = np.fromiter(map(len, rows), int, len(rows))
    values = np.fromiter(itertools.chain.from_iterable(rows), np.int32, lengths.sum())
    matrix[: len(rows)][np.arange(shape[1]) < lengths[:, None]] = values
    return matrix


def bucket(length: int) -> int:
    """The padded length: under a quarter more, and exact up to 8.

    >>> [bucket(length) for length in (2, 7, 9, 30, 100)]
    [2, 7, 10, 32, 112]
    """
    step = 1 << max((length - 1).bit_length() - 3, 0)
    return -(-length // step) * step
