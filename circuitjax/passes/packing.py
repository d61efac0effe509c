"""Sequences as the rows of one matrix, with no padding and each shared start stored once.

A position's activations depend only on the tokens up to it, so sequences that start alike share
rows: the rows are the nodes of a prefix tree. Weight products run on the rows, and only attention
sees the rectangle [sequence, position].
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from circuitjax.tasks.tokens import Array, common_length, padded


class Packed(NamedTuple):
    """A prefix tree. Padding points at row 0, or at cell 0."""

    tokens: Array  # [N, ...]
    cells: Array  # [N]: one place in the flattened `rows` that points at this row.
    positions: Array  # [N]
    rows: Array  # [B, T]: the row of each position of each sequence.
    lengths: Array  # [B]


def pack(sequences: Sequence[Sequence[Hashable]], shape: tuple[int, int, int]) -> Packed:
    """Packs into the sizes (N, B, T). A token may be a tuple, to pack several runs in step.

    >>> pack([(5, 6, 7), (5, 8)], (4, 2, 3)).rows.tolist()
    [[0, 1, 2], [0, 3, 0]]
    """
    n_rows, n_sequences, length = shape
    nodes: dict[tuple[int, Hashable], int] = {}
    rows = np.zeros((n_sequences, length), np.int32)
    cells = np.zeros(n_rows, np.int32)
    for index, sequence in enumerate(sequences):
        row = -1
        for position, token in enumerate(sequence):
            row = rows[index, position] = nodes.setdefault((row, token), len(nodes))
            cells[row] = index * length + position
    found = np.array([token for _, token in nodes], np.int32)
    tokens = np.zeros((n_rows, *found.shape[1:]), np.int32)
    tokens[: len(found)] = found
    lengths = padded([[len(sequence) for sequence in sequences]], (1, n_sequences))[0]
    return Packed(tokens, cells, cells % max(length, 1), rows, lengths)


def count_rows(sequences: Iterable[Sequence[Hashable]]) -> int:
    """The rows that `sequences` need: their distinct prefixes."""
    ordered = sorted(sequences)  # type: ignore[type-var]
    return sum(map(len, ordered)) - sum(map(common_length, ordered, ordered[1:]))
