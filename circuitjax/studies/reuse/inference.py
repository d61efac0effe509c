"""95% intervals and significance tests. Axes: B resample, E example, R control draw."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from circuitjax.studies.reuse import sets

RESAMPLES = 2000

_COLUMNS_AT_ONCE = 4096


@functools.lru_cache(maxsize=64)
def resample_counts(size: int, *seed: int) -> np.ndarray:
    """How often each of `size` items is drawn in each bootstrap resample, [B, size]."""
    rng = np.random.default_rng([size, *seed])
    return rng.multinomial(size, np.full(size, 1 / size), RESAMPLES).astype(np.float32)


def resampled_means(values: np.ndarray, *seed: int) -> np.ndarray:
    """The mean of values [E] or [R, E] in each resample of both axes, [B].

    Calls with one seed resample the examples alike, so their differences and ratios are paired.
    """
    values_RE = np.atleast_2d(values).astype(np.float32)
    draws, examples = values_RE.shape
    sums_BR = resample_counts(examples, *seed, 0) @ values_RE.T
    return (sums_BR * resample_counts(draws, *seed, 1)).sum(axis=1, dtype=float) / values_RE.size


def interval(samples_B: np.ndarray) -> tuple[float, float]:
    """The central 95% of the resamples in which the statistic is defined."""
    defined = samples_B[np.isfinite(samples_B)]
    if not len(defined):
        return math.nan, math.nan
    low, high = np.quantile(defined, [0.025, 0.975]).round(6) + 0.0  # No float32 dust about zero.
    return float(low), float(high)


def paired_p_value(differences_E: np.ndarray, seed: int) -> float:
    """The two-sided sign-flip test that paired differences are centred on zero.

    >>> paired_p_value(np.array([1.0, -1.0, 0.0]), seed=0)
    1.0
    """
    flipped_B = _signs(len(differences_E), seed) @ differences_E
    as_large = np.count_nonzero(np.abs(flipped_B) >= abs(differences_E.sum()) - 1e-9)
    return float(as_large + 1) / (RESAMPLES + 1)


def binomial_interval(correct: int, total: int) -> tuple[float, float]:
    """Clopper and Pearson's exact interval, which stays honest at 0% and 100%.

    >>> np.round(binomial_interval(10, 10), 2)
    array([0.69, 1.  ])
    """
    low = special.betaincinv(correct, total - correct + 1, 0.025) if correct else 0.0
    high = special.betaincinv(correct + 1, total - correct, 0.975) if correct < total else 1.0
    return float(low), float(high)


def unseen_share(examples: int) -> float:
    """The largest share of the population that may differ when all of a sample agree."""
    return binomial_interval(0, examples)[1]


def reuse_margins(
    circuits_EN: np.ndarray, thresholds: Sequence[float], formula: str, seed: int
) -> list[float]:
    """For each threshold, the distance from the measured reuse that holds 95% of the resamples'.

    Each resample finds its shared set anew. It repeats examples, which favours larger sets, so
    the interval is the symmetric one: percentiles would lie wholly above the estimate at P = 100.
    """
    examples, size = len(circuits_EN), int(circuits_EN[0].sum())
    needed = [sets.circuits_needed(examples, threshold) for threshold in thresholds]
    counts_N = circuits_EN.sum(axis=0)
    # A count's standard deviation is at most sqrt(n) / 2: the rest are six of those short.
    near = np.flatnonzero(counts_N >= max(1, min(needed) - 3 * math.sqrt(examples)))
    # Row 0 is the sample itself.
    weights_BE = np.vstack([np.ones(examples, np.float32), resample_counts(examples, seed)])
    members, uses = np.zeros((2, len(needed), len(weights_BE)))
    for start in range(0, len(near), _COLUMNS_AT_ONCE):
        columns = near[start : start + _COLUMNS_AT_ONCE]
        counts_BN = weights_BE @ circuits_EN[:, columns].astype(np.float32)
        for index, least in enumerate(needed):
            shared_BN = counts_BN >= least
            members[index] += np.count_nonzero(shared_BN, axis=1)
            uses[index] += np.einsum("bn,bn->b", counts_BN, shared_BN, dtype=float)
    values = sets.reuse(members, uses, examples, size, formula)
    return np.quantile(np.abs(values[:, 1:] - values[:, :1]), 0.95, axis=1).tolist()


@functools.lru_cache(maxsize=16)
def _signs(size: int, seed: int) -> np.ndarray:
    return np.random.default_rng([size, seed]).choice([-1.0, 1.0], (RESAMPLES, size))
