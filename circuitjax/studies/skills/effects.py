"""The effects of edges and paths, on packed bits. Axes: B sample, E edge, X word of 64 samples."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from circuitjax.memory.edges import MemoryEdges
from circuitjax.studies.skills.records import Records
from circuitjax.studies.skills.settings import SkillSettings

_SAMPLES_AT_ONCE = 512  # A multiple of 64, so that each chunk fills its words.


class Holders(NamedTuple):
    """The samples whose graphs hold some edges or paths: uint64 [..., X] for each role."""

    original: np.ndarray
    background: np.ndarray
    self_: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Samples:
    """Some samples of one skill, and the definition of an effect on them."""

    records: Records
    rows: np.ndarray
    preset: str

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def edges(self) -> MemoryEdges:
        return self.records.edges

    def subset(self, chosen: np.ndarray) -> "Samples":
        """The samples at these places, or where this is true."""
        return dataclasses.replace(self, rows=self.rows[chosen])

    def drawn(self, settings: SkillSettings) -> list[int]:
        """The rows of a random few of them, on which to run the model."""
        order = np.random.default_rng(settings.seed).permutation(self.rows)
        return sorted(order[: settings.num_eval].tolist())

    def needed(self, delta: float) -> int:
        """The least count whose share is above `delta`, in exact arithmetic."""
        return math.floor(Fraction(str(delta)) * len(self)) + 1

    def supported(self, delta: float) -> int:
        """The least count whose exact 95% interval lies above `delta`, and so would recur.

        Thousands of edges are tried, so on few samples many pass `delta` by chance. The authors'
        code takes them all.
        """
        if self.preset == "authors" or not len(self):
            return self.needed(delta)
        from scipy import stats  # It is slow to import.

        return int(stats.binom.ppf(0.975, len(self), delta)) + 1

    @functools.cached_property
    def held(self) -> np.ndarray:
        """How many samples hold each edge in each role: [3, E]."""
        return np.sum([self._count(kept_B3) for kept_B3 in self._kept()], axis=0)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Each single edge's Eff_skill times the number of samples: [E]."""
        chunks = [self._effect(self._count, *kept_B3.swapaxes(0, 1)) for kept_B3 in self._kept()]
        return sum(chunks, np.zeros(self.edges.count, np.int64))

    @property
    def effects(self) -> np.ndarray:
        """Each single edge's Eff_skill: [E]. NaN with no samples."""
        return self.counts / len(self) if len(self) else np.full(self.edges.count, np.nan)

    @functools.cached_property
    def allowed(self) -> np.ndarray:
        """The edges that paths may use: [E]."""
        if self.preset != "authors":
            return np.ones(self.edges.count, bool)
        original_E, _, own_E = self.held.astype(np.float32) / np.float32(len(self))
        tau = 0.6 if self.records.skill[self.rows[0]].startswith("icl") else 0.5
        into_mlp_E = self.edges.ends[0] % self.edges.width == self.edges.n_heads
        return (original_E - own_E > np.float32(tau)) & ~into_mlp_E

    def graph(self, delta: float) -> np.ndarray:
        """The edges whose effect is shown to be above `delta`: bool [E]."""
        return self.allowed & (self.counts >= self.supported(delta))

    def terms(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        """What each sample adds to the chosen edges' effects: float32 [B, edges], in chunks."""
        for kept_B3 in self._kept():
            yield self._effect(np.float32, *_bits(kept_B3, chosen).swapaxes(0, 1))

    def holders(self, chosen: np.ndarray) -> Holders:
        """The samples that hold each of the chosen edges: [edges, X]."""
        bytes_3EX = np.zeros((3, len(chosen), 8 * math.ceil(len(self) / 64)), np.uint8)
        for index, kept_B3 in enumerate(self._kept()):
            packed_3EX = np.packbits(_bits(kept_B3, chosen), axis=0).transpose(1, 2, 0)
            bytes_3EX[..., index * _SAMPLES_AT_ONCE // 8 :][..., : packed_3EX.shape[2]] = packed_3EX
        return Holders(*bytes_3EX.view(np.uint64))

    def extend(self, paths: Holders, edges: Holders) -> Holders:
        """Paths with one more edge. The authors' other two graphs need only the last edge."""
        if self.preset == "authors":
            return edges._replace(original=paths.original & edges.original)
        return Holders(*(a & b for a, b in zip(paths, edges, strict=True)))

    def path_counts(self, paths: Holders) -> np.ndarray:
        """Each path's Eff_skill times the number of samples."""
        return self._effect(population, *paths)

    def _effect(
        self, count: Callable, original: np.ndarray, background: np.ndarray, own: np.ndarray
    ) -> np.ndarray:
        """The `count` of the samples whose original graph alone holds an edge or a path."""
        total = count(original & ~(background | own))
        if self.preset == "authors":  # Their code subtracts twice where both other graphs hold it.
            total -= count(original & background & own)
        return total

    def _kept(self) -> Iterator[np.ndarray]:
        for start in range(0, len(self), _SAMPLES_AT_ONCE):
            yield ~self.records.deleted[self.rows[start : start + _SAMPLES_AT_ONCE]]

    def _count(self, packed_B: np.ndarray) -> np.ndarray:
        bits = np.unpackbits(packed_B, axis=-1, count=self.edges.count)
        return bits.sum(0, dtype=np.uint16).astype(np.int64)


def population(words_X: np.ndarray) -> np.ndarray:
    """The number of set bits along the last axis."""
    return np.bitwise_count(words_X).sum(-1, dtype=np.int32)


def _bits(packed: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """The chosen bits of the last axis, as booleans."""
    return np.take(packed, chosen // 8, axis=-1) & (128 >> chosen % 8).astype(np.uint8) > 0
