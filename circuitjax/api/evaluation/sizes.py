"""The size of the circuit that `evaluate` reports, and random circuits of that size."""

import bisect
import dataclasses
from collections.abc import Sequence

import numpy as np

from circuitjax.api.evaluation.trials import Trials
from circuitjax.results.circuit import Circuit

# With no circuit given, the one reported is the smallest that reaches this on the scored pairs.
FAITHFUL = 0.9

# The search ends when it knows the size to within this share.
_PRECISION = 0.03


def smallest_faithful(circuit: Circuit, ranking: str, sizes: Sequence[int], trials: Trials) -> int:
    """The first of these rising sizes that is faithful, narrowed down toward the one before it."""

    def mean(size: int) -> float:
        kept_E = circuit.select(top_n=size, ranking=ranking).connected().kept
        return trials.choose(f"size-{size}", kept_E)

    low, high = 0, len(circuit.kept)
    empty = mean(low)
    if not (gain := mean(high) - empty):
        return high
    waiting = sorted({*sizes} - {low, high}, reverse=True)
    while high - low > max(1, _PRECISION * high):
        size = waiting.pop() if waiting else (low + high) // 2
        if (mean(size) - empty) / gain >= FAITHFUL:
            high, waiting = size, []
        else:
            low = size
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
    more = bisect.bisect_left(counts, circuit.size, key=lambda count: connected(count).size)
    return connected(circuit.size + more).kept
