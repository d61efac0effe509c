"""The size of the circuit that `evaluate` reports, and random circuits of that size."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from circuitjax.results.circuit import Circuit

# With no circuit given, the one reported is the smallest that reaches this on the scored pairs.
FAITHFUL = 0.9

# Each round of the search cuts the range that holds the size into this many steps.
_ROUNDS, _STEPS = 2, 8

# Gives the metric [masks, examples] of a named set of masks.
Measure = Callable[[str, Sequence[np.ndarray]], np.ndarray]


def smallest_faithful(
    circuit: Circuit, ranking: str, sizes: Sequence[int], measure: Measure
) -> int:
    """The first of these rising sizes that is faithful, narrowed down toward the one before it."""

    def means(name: str, counts: Sequence[int]) -> np.ndarray:
        masks = [circuit.select(top_n=n, ranking=ranking).connected().kept for n in counts]
        return measure(name, masks).mean(1)

    sizes = sorted({0, *sizes, len(circuit.kept)})
    values_M = means("sizes-0", sizes)
    empty, gain = values_M[0], values_M[-1] - values_M[0]
    if not gain:
        return sizes[-1]
    for number in range(1, _ROUNDS + 2):
        first = int(np.argmax((values_M - empty) / gain >= FAITHFUL))
        low, high = sizes[first - 1 : first + 1]
        if high - low == 1 or number > _ROUNDS:
            break
        sizes = np.unique(np.linspace(low, high, _STEPS + 1).round().astype(int)).tolist()
        inner_M = means(f"sizes-{number}", sizes[1:-1])
        values_M = np.array([values_M[first - 1], *inner_M, values_M[first]])
    return high


def random_like(circuit: Circuit, counted_E: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random connected circuit that keeps as many parts, or the fewest more that can connect.

    It takes the `counted_E` parts first.
    """
    order_E = np.lexsort((rng.random(len(counted_E)), ~counted_E))
    rank_E = np.argsort(order_E)

    def connected(count: int) -> Circuit:
        return dataclasses.replace(circuit, kept=rank_E < count).connected()

    counts = range(circuit.size, len(rank_E))
    return connected(
        circuit.size + bisect.bisect_left(counts, circuit.size, key=lambda n: connected(n).size)
    ).kept
