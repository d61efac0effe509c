"""From per-example scores to shared sets. Only counts are kept, as neuron scores are large."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from circuitjax import intervals
from circuitjax.studies.reuse import sets
from circuitjax.studies.reuse.kinds import Kind
from circuitjax.studies.reuse.settings import ReuseSettings

_COMPONENTS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class Tally:
    """One task's circuits at one size.

    Attributes:
      counts: How many of them hold each component, [E].
      sizes: How many components each one has, [B]. That is less than `size` if few have a score.
      margins: For each threshold, the half-width of reuse's 95% interval.
    """

    examples: int
    size: int
    counts: np.ndarray
    sizes: np.ndarray
    margins: Mapping[float, float]

    def shared(self, threshold: float) -> np.ndarray:
        """Equation 1: the components in at least `threshold` percent of the circuits, [E]."""
        return self.counts >= sets.circuits_needed(self.examples, threshold)


@dataclasses.dataclass(frozen=True)
class Circuits:
    """One kind of circuit, tallied by task and K.

    Attributes:
      activity: For a sparse kind, by task: in how many examples each component has a score, [E].
    """

    kind: Kind
    tasks: tuple[str, ...]
    tallies: Mapping[tuple[str, float], Tally]
    activity: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def is_possible(self) -> np.ndarray:
        """The components that chance could have chosen, [E]."""
        if not self.activity:
            return np.ones(self.kind.parts.size, bool)
        return np.any(list(self.activity.values()), axis=0)

    def shared(self, top_k: float, threshold: float) -> dict[str, np.ndarray]:
        """Each task's shared set."""
        return {task: self.tallies[task, top_k].shared(threshold) for task in self.tasks}


def find_circuits(
    kind: Kind, tasks: Sequence[str], read_scores: Callable[[str], Any], settings: ReuseSettings
) -> Circuits:
    """Tallies the circuits of `read_scores(task)` [B, E], one task at a time.

    Components are ranked by |score|. A contrastive circuit ranks them by their share of the
    example's total |score|, less their mean share on the other tasks. A component whose score is 0
    is in no circuit: every example would break those ties alike, and so seem to reuse them.
    """
    tallies, activity = {}, {}
    for task in tasks:
        if kind.is_sparse:
            ranking_BE = sparse.csr_array(abs(read_scores(task)))
            ranking_BE.data[kind.is_error[ranking_BE.indices]] = 0
            ranking_BE.eliminate_zeros()
            activity[task] = np.bincount(ranking_BE.indices, minlength=kind.parts.size)
            components = round(ranking_BE.nnz / ranking_BE.shape[0])
        else:
            ranking_BE = np.abs(read_scores(task))
            is_scored_BE, components = ranking_BE > 0, ranking_BE.shape[1]
        if kind.name == "contrastive":
            others = [sets.shares(abs(read_scores(x))).mean(axis=0) for x in tasks if x != task]
            ranking_BE = sets.shares(ranking_BE) - np.mean(others, axis=0)
        for top_k in settings.top_k:
            size = sets.circuit_size(components, top_k)
            if kind.is_sparse:
                circuits_BE = sets.top_sparse_circuits(ranking_BE, size)
            else:
                circuits_BE = sets.top_circuits(ranking_BE, size)
                circuits_BE &= is_scored_BE
            counts_E, sizes_B = circuits_BE.sum(axis=0), circuits_BE.sum(axis=1)
            margins = reuse_margins(circuits_BE, size, settings)
            tallies[task, top_k] = Tally(len(sizes_B), size, counts_E, sizes_B, margins)
    return Circuits(kind, tuple(tasks), tallies, activity)


def reuse_margins(circuits_BE: Any, size: int, settings: ReuseSettings) -> dict[float, float]:
    """The half-width of reuse's interval, by threshold. Each resample has its own shared set."""
    examples, thresholds = circuits_BE.shape[0], settings.thresholds
    needed = [sets.circuits_needed(examples, threshold) for threshold in thresholds]
    near = np.flatnonzero(intervals.can_reach(circuits_BE.sum(axis=0), min(needed), examples))
    # Row 0 is the sample itself.
    weights_IB = np.insert(intervals.resample_counts(examples, settings.seed), 0, 1, axis=0)
    members, uses = np.zeros((2, len(needed), len(weights_IB)))
    for start in range(0, len(near), _COMPONENTS_AT_ONCE):
        chunk = near[start : start + _COMPONENTS_AT_ONCE]
        counts_IE = weights_IB @ circuits_BE[:, chunk].astype(np.float32)
        for index, least in enumerate(needed):
            shared_IE = counts_IE >= least
            members[index] += np.count_nonzero(shared_IE, axis=1)
            uses[index] += np.einsum("ie,ie->i", counts_IE, shared_IE, dtype=float)
    reuse = sets.reuse(members, uses, examples, size, str(settings.reuse_formula))
    margins = (intervals.symmetric_margin(each[0], each[1:]) for each in reuse)
    return dict(zip(thresholds, margins, strict=True))
