"""Faithfulness, MIB's two areas under it, and their intervals. None of this needs a model.

Axes: B example, I bootstrap resample, M mask, X circuit size on the curve.
"""

import numpy as np

from circuitjax import intervals

# The sizes of MIB's curve (Mueller et al., 2025), in thousandths of all the parts.
THOUSANDTHS = np.array([1, 2, 5, 10, 20, 50, 100, 200, 500, 1000])
RESAMPLES = 1000


def cpr(faithfulness_X: np.ndarray) -> np.ndarray:
    """The area under the curve [..., sizes], on a linear axis.

    >>> round(float(cpr(np.ones(10))), 6), float(cmd(np.ones(10)))
    (0.999, 0.0)
    """
    return np.trapezoid(faithfulness_X, THOUSANDTHS / 1000)


def cmd(faithfulness_X: np.ndarray) -> np.ndarray:
    """The area between the curve and 1."""
    return cpr(np.abs(1 - faithfulness_X))


def faithfulness(
    values_MB: np.ndarray, empty_B: np.ndarray, full_B: np.ndarray, seed: int
) -> np.ndarray:
    """(circuit - empty) / (full - empty) of the means: [1 + resamples, M].

    The first row is of the examples, and each other one of a bootstrap resample of them. Where all
    examples are alike, as one is, resamples would tell nothing, and there are none.
    """
    is_varied = (values_MB != values_MB[:, :1]).any()
    drawn_IB = intervals.draw_resamples(len(full_B), RESAMPLES if is_varied else 0, seed)
    weights_IB = np.vstack([np.ones(len(full_B)), drawn_IB])
    with np.errstate(divide="ignore", invalid="ignore"):
        return weights_IB @ (values_MB - empty_B).T / (weights_IB @ (full_B - empty_B))[:, None]


def is_above_zero(values_B: np.ndarray, seed: int) -> bool:
    """Whether the 95% interval of the mean lies above 0."""
    sums_I = intervals.draw_resamples(len(values_B), RESAMPLES, seed) @ values_B
    return intervals.percentile_interval(sums_I)[0] > 0


def with_interval(name: str, rows_I: np.ndarray) -> dict[str, float]:
    """A statistic of the examples, and the middle 95% of those of the resamples."""
    ends = intervals.percentile_interval(rows_I) if len(rows_I) > 1 else [np.nan, np.nan]
    return intervals.columns(name, float(rows_I[0]), *ends)
