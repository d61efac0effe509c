"""Circuits and shared sets, as boolean masks. Axes: B example, E component.

Equation numbers are those of Li and Subramani, "How Much Do Circuits Tell Us?".
"""

import hashlib
import math
from fractions import Fraction

import numpy as np
from scipy import sparse


def circuit_size(components: int, top_k: float) -> int:
    """k = max(1, floor(N K / 100)), in exact arithmetic.

    >>> circuit_size(156, 10), circuit_size(156, 0.1)
    (15, 1)
    """
    return max(1, math.floor(components * Fraction(str(top_k)) / 100))


def circuits_needed(examples: int, threshold: float) -> int:
    """ceil(P n / 100), in exact arithmetic: how many circuits hold a shared component.

    >>> circuits_needed(100, 7), math.ceil(0.07 * 100)
    (7, 8)
    """
    return math.ceil(examples * Fraction(str(threshold)) / 100)


def top_circuits(ranking_BE: np.ndarray, size: int) -> np.ndarray:
    """Each example's `size` highest components, [B, E]. Ties go to the earlier one.

    >>> top_circuits(np.array([[1.0, 3.0, 1.0, 0.0]]), 2).astype(int)
    array([[1, 1, 0, 0]])
    """
    circuits_BE = np.empty(ranking_BE.shape, bool)
    for circuit_E, ranking_E in zip(circuits_BE, ranking_BE, strict=True):  # No [B, E] copies.
        cut = np.partition(ranking_E, -size)[-size]
        np.greater(ranking_E, cut, out=circuit_E)
        circuit_E[np.flatnonzero(ranking_E == cut)[: size - np.count_nonzero(circuit_E)]] = True
    return circuits_BE


def top_sparse_circuits(ranking_BE: sparse.csr_array, size: int) -> sparse.csr_array:
    """The same, among only the entries that a sparse ranking holds."""
    circuits_BE = ranking_BE.sorted_indices()
    for row in np.split(circuits_BE.data, circuits_BE.indptr[1:-1]):
        row[np.argsort(-row, kind="stable")[size:]] = 0
    circuits_BE.eliminate_zeros()
    return circuits_BE.astype(bool)


def reuse(
    members: np.ndarray | int, uses: np.ndarray | int, examples: int, size: int, formula: str
) -> np.ndarray:
    """The reuse of a shared set whose `members` occur `uses` times in all the circuits.

    `overlap` is Equation 2, the mean of |S & C_i| / k. `size_ratio` is min(|S|, k) / k.

    >>> float(reuse(2, 7, examples=4, size=5, formula="overlap"))
    0.35
    """
    if formula == "overlap":
        return np.asarray(uses) / (examples * size)
    return np.minimum(members, size) / size


def shares(magnitudes_BE: np.ndarray) -> np.ndarray:
    """Scales each example's scores to sum to 1, so that different metrics are comparable."""
    total_B1 = magnitudes_BE.sum(axis=1, keepdims=True)
    return magnitudes_BE / np.where(total_B1 > 0, total_B1, 1)


def jaccard(first_E: np.ndarray, second_E: np.ndarray) -> float:
    """|A & B| / |A | B|, or NaN for two empty sets."""
    union = np.count_nonzero(first_E | second_E)
    return np.count_nonzero(first_E & second_E) / union if union else math.nan


def partition(task_E: np.ndarray, other_E: np.ndarray) -> dict[str, np.ndarray]:
    """Splits two tasks' sets into three disjoint groups."""
    return {
        "core": task_E & other_E,
        "task_only": task_E & ~other_E,
        "other_only": other_E & ~task_E,
    }


def chance_overlap(*pools: tuple[int, int, int]) -> np.ndarray:
    """The distribution of |A & B| for random sets with fixed counts in each pool.

    A pool is (components, members of A, members of B). Its overlap is hypergeometric, and the
    pools' overlaps add.

    >>> chance_overlap((2, 1, 1), (3, 3, 1))
    array([0. , 0.5, 0.5])
    """
    from scipy import stats  # It is slow to import.

    total = np.ones(1)
    for pool, first, second in pools:
        both = np.arange(min(first, second) + 1)
        total = np.convolve(total, stats.hypergeom.pmf(both, pool, first, second) if pool else [1])
    return total


def chance_jaccard(*pools: tuple[int, int, int]) -> float:
    """The expected Jaccard overlap under `chance_overlap`, or NaN for two empty sets."""
    sizes = sum(first + second for _, first, second in pools)
    chances = chance_overlap(*pools)
    both = np.arange(len(chances))
    return float(chances @ (both / (sizes - both))) if sizes else math.nan


def draw_control(
    members_E: np.ndarray,
    pools_E: np.ndarray,
    seed: int,
    draw: int,
    activity_E: np.ndarray | None = None,
) -> np.ndarray:
    """A random set with as many of each pool as the given one, and the fewest of its members.

    A feature that never fires would be a control that cannot matter. So with `activity_E`, the draw
    is among the others that are active as often as a member, or else the most often active ones.

    The result depends on the arguments alone, so equal sets get equal controls in any process.

    >>> members, is_mlp = np.array([1, 0, 1, 1, 0], bool), np.array([0, 0, 1, 1, 1], bool)
    >>> control = draw_control(members, is_mlp, seed=0, draw=0)
    >>> int(control.sum()), int((control & members).sum())
    (3, 1)
    """
    identity = int.from_bytes(hashlib.sha256(np.packbits(members_E).tobytes()).digest()[:8])
    rng = np.random.default_rng([seed, draw, identity])
    control_E = np.zeros_like(members_E)
    for pool in np.unique(pools_E):
        kind_E = pools_E == pool
        inside, outside = np.flatnonzero(kind_E & members_E), np.flatnonzero(kind_E & ~members_E)
        if activity_E is not None and len(inside):
            as_often = np.count_nonzero(activity_E[outside] >= activity_E[inside].min())
            by_activity = np.argsort(-activity_E[outside], kind="stable")
            count = min(max(as_often, 2 * len(inside)), np.count_nonzero(activity_E[outside]))
            outside = outside[by_activity[:count]]
        fresh = min(len(inside), len(outside))
        control_E[rng.choice(outside, fresh, replace=False)] = True
        control_E[rng.choice(inside, len(inside) - fresh, replace=False)] = True
    return control_E
