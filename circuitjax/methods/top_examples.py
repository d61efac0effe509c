"""For each neuron or feature, the texts of a corpus in which it is largest so far."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circuitjax.models.block import unmarked
from circuitjax.passes.corpus import Piece

# The tokens that are kept of an example: the one at which it fired, and those before it.
CONTEXT_TOKENS = 16


class Top(NamedTuple):
    """Arrays [X, places], in no order. An empty place has the activation -inf."""

    activation: np.ndarray
    text: np.ndarray
    position: np.ndarray
    context: np.ndarray  # With a last axis of tokens, padded at its start with -1.

    @classmethod
    def empty(cls, units: int, places: int) -> "Top":
        shape = units, places
        return cls(
            np.full(shape, -np.inf, np.float32),
            np.full(shape, -1),
            np.zeros(shape, np.int32),
            np.zeros((*shape, CONTEXT_TOKENS), np.int32),
        )

    def add(
        self, pieces: Sequence[Piece], largest_SX: np.ndarray, at_SX: np.ndarray, floor: float
    ) -> None:
        """Takes in each piece's largest values above `floor`. A text holds one place at most."""
        least_X = np.maximum(self.activation.min(1), floor)
        for piece, largest_X, at_X in zip(pieces, largest_SX, at_SX, strict=False):
            if not len(units := np.flatnonzero(largest_X > least_X)):
                continue
            is_own_XP = self.text[units] == piece.text
            places = np.where(
                is_own_XP.any(1), is_own_XP.argmax(1), self.activation[units].argmin(1)
            )
            is_larger = largest_X[units] > self.activation[units, places]
            where = units, _ = units[is_larger], places[is_larger]
            tokens_T = np.append(np.full(CONTEXT_TOKENS - 1, -1), unmarked(np.array(piece.tokens)))
            self.activation[where], self.text[where] = largest_X[units], piece.text
            self.position[where] = piece.start + at_X[units]
            self.context[where] = tokens_T[at_X[units, None] + np.arange(CONTEXT_TOKENS)]
            least_X[units] = np.maximum(self.activation[units].min(1), floor)
