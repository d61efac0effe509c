"""The orders in which scored parts are ranked."""

from collections.abc import Callable

import numpy as np

from circuitjax.errors import one_of

RANKINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "absolute": lambda x: -np.abs(x),
    "signed": np.negative,
    "helpful": np.positive,
}


def ranking_keys(scores: np.ndarray, ranking: str) -> np.ndarray:
    """Keys under which the best part is the least."""
    one_of("ranking", ranking, RANKINGS)
    return RANKINGS[ranking](scores)


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest magnitudes. Ties go to the earlier one."""
    return np.argsort(-np.abs(values), kind="stable")[:count]
