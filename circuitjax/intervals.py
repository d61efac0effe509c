"""Bootstrap resamples, 95% intervals and significance tests.

In a table, the interval of the column `x` is the columns `x_low` and `x_high`.
Axes: B example, I bootstrap resample, X draw of a random control.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

RESAMPLES = 2000

# Some or all of the cells of a table's row, by column.
Row = dict[str, Any]


def draw_resamples(size: int, resamples: int, seed: int | list[int]) -> np.ndarray:
    """How often each of `size` examples is drawn in each bootstrap resample, [I, B]."""
    return np.random.default_rng(seed).multinomial(size, np.full(size, 1 / size), resamples)


@functools.lru_cache(maxsize=64)
def resample_counts(size: int, *seed: int) -> np.ndarray:
    """`draw_resamples` in float32, cached for the studies, which use the same ones many times."""
    return draw_resamples(size, RESAMPLES, [size, *seed]).astype(np.float32)


def resampled_means(values: np.ndarray, *seed: int) -> np.ndarray:
    """The mean of values [B] or [X, B] in each resample of both axes, [I].

    Calls with one seed resample the examples alike, so their differences and ratios are paired.
    """
    values_XB = np.atleast_2d(values).astype(np.float32)
    draws, examples = values_XB.shape
    sums_IX = resample_counts(examples, *seed, 0) @ values_XB.T
    return (sums_IX * resample_counts(draws, *seed, 1)).sum(axis=1, dtype=float) / values_XB.size


def can_reach(counts: np.ndarray, needed: int, examples: int) -> np.ndarray:
    """Which counts of examples could reach `needed` in a resample. The others can be skipped.

    A count's standard deviation is at most sqrt(examples) / 2, and the others are six short.
    """
    return counts >= max(1, needed - 3 * math.sqrt(examples))


def percentile_interval(resampled_I: np.ndarray, digits: int | None = None) -> list[float]:
    """The central 95% of the resamples in which the statistic is defined.

    Rounding to `digits` keeps a float32 error from moving an end to one side of zero.
    """
    ends = _quantiles(resampled_I, [0.025, 0.975])
    return (ends if digits is None else ends.round(digits) + 0.0).tolist()


def symmetric_margin(value: float, resampled_I: np.ndarray) -> float:
    """The distance from `value` within which 95% of the resamples lie.

    This is for statistics of what passes a threshold. A resample repeats examples, which lifts
    more over the threshold, so the percentile interval could lie wholly to one side of the value.
    """
    return float(_quantiles(np.abs(resampled_I - value), [0.95])[0])


def binomial_interval(correct: int, total: int) -> tuple[float, float]:
    """Clopper and Pearson's exact interval, which keeps its coverage at 0% and 100%.

    >>> np.round(binomial_interval(10, 10), 2)
    array([0.69, 1.  ])
    """
    from scipy import special  # It is slow to import.

    low = special.betaincinv(correct, total - correct + 1, 0.025) if correct else 0.0
    high = special.betaincinv(correct + 1, total - correct, 0.975) if correct < total else 1.0
    return float(low), float(high)


@functools.cache
def unseen_share(examples: int) -> float:
    """The largest share of the population that may differ when all of a sample agree."""
    return binomial_interval(0, examples)[1]


def paired_p_value(differences_B: np.ndarray, seed: int) -> float:
    """The two-sided sign-flip test that paired differences are centred on zero.

    >>> paired_p_value(np.array([1.0, -1.0, 0.0]), seed=0)
    1.0
    """
    flipped_I = _random_signs(len(differences_B), seed) @ differences_B
    as_large = np.count_nonzero(np.abs(flipped_I) >= abs(differences_B.sum()) - 1e-9)
    return float(as_large + 1) / (RESAMPLES + 1)


def columns(name: str, value: Any, low: Any, high: Any) -> Row:
    """The three columns of a value and its interval."""
    return {name: value, f"{name}_low": low, f"{name}_high": high}


def describe(row: Mapping[str, Any], name: str, spec: str) -> str:
    """Those columns as text, each in the format `spec`.

    >>> describe(columns("reuse", 0.5, 0.25, 0.75), "reuse", ".0%")
    '50% (25% to 75%)'
    >>> describe(columns("reuse", 0.5, None, None), "reuse", ".0%")
    '50% (no interval)'
    """
    if row[f"{name}_low"] is None or math.isnan(row[f"{name}_low"]):
        return f"{row[name]:{spec}} (no interval)"
    return f"{row[name]:{spec}} ({row[f'{name}_low']:{spec}} to {row[f'{name}_high']:{spec}})"


def _quantiles(values: np.ndarray, levels: list[float]) -> np.ndarray:
    """The quantiles of the finite values, or NaN if there are none."""
    finite = values[np.isfinite(values)]
    return np.quantile(finite, levels) if len(finite) else np.full(len(levels), np.nan)


@functools.lru_cache(maxsize=16)
def _random_signs(size: int, seed: int) -> np.ndarray:
    return np.random.default_rng([size, seed]).choice([-1.0, 1.0], (RESAMPLES, size))
