"""A secant run's check of its own arithmetic.

The input's score must equal the change in the metric. What it misses is the conservation error.
"""

import numpy as np

from circuitjax.errors import InputError

# docs/attribution.md has the measured errors of sound runs, which are all under half of this.
_LIMIT = 0.2
# One pair's change can be near 0 while its scores are large, so fewer pairs are not judged.
_FEWEST_PAIRS = 8
# Errors below this share of the metric, or of 1, are float32's own rounding of the metric.
_ROUNDING = 1e-4


def _relative(error_B: np.ndarray, change_B: np.ndarray) -> float:
    """The root mean square of the errors, over that of the changes in the metric."""
    return float(np.linalg.norm(error_B) / (np.linalg.norm(change_B) or 1))


def check(error_B: np.ndarray, clean_B: np.ndarray, corrupted_B: np.ndarray, remedy: str) -> None:
    """Stops a run whose pairs so far show that rounding has spoiled the scores."""
    floor_B = _ROUNDING * np.maximum(np.abs(clean_B), 1)
    error = _relative(error_B, np.hypot(corrupted_B - clean_B, floor_B))
    if len(error_B) >= _FEWEST_PAIRS and error > _LIMIT:
        raise InputError(
            f"Rounding has spoiled the scores. On the first {len(error_B):,} pairs, the input's "
            f"score misses the change in the metric by {error:.0%} of that change, where exact "
            f"arithmetic would miss nothing. {remedy}"
        )


def finding(
    error_B: np.ndarray, clean_B: np.ndarray, corrupted_B: np.ndarray, *, is_aligned: bool
) -> str:
    """One line on a finished run."""
    error = _relative(error_B, corrupted_B - clean_B)
    size = f"{error:.1e}" if error < 1e-3 else f"{error:.1%}"
    if is_aligned:
        return (
            f"The conservation error is {size} of the change in the metric. Pairs of unequal "
            "length do not conserve that change, so only the others test the arithmetic."
        )
    return f"The conservation error, a test of the rounding, is {size} of the metric's change."
