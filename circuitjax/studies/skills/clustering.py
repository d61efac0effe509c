"""Bisection clustering: keeps splitting off the samples that do not show a skill's top edges."""

import dataclasses
import math

import numpy as np
from scipy.cluster import vq

from circuitjax.studies.skills.effects import Samples

TOP_SHARE = 0.1
HELD_OUT_SHARE = 0.25

# A split is accepted if the high cluster is this large and leads by this much.
LEAST_SAMPLES = 12
LEAST_GAP = 0.15
MOST_SPLITS = 4

_MOST_FITTED = 4000
MOST_RESAMPLED = 1000


@dataclasses.dataclass(frozen=True)
class Bisection:
    """One split: the clusters' sizes, and their effects [edges] on the edges that it used."""

    sizes: tuple[int, int]  # High, then low.
    effects: tuple[np.ndarray, np.ndarray]
    accepted: bool


@dataclasses.dataclass(frozen=True)
class Clusters:
    """The samples that effects are measured on, and those held out to check them.

    Attributes:
      held_out: All the samples that the clustering never saw.
      held_out_alike: Those of them that its centres assign to the kept cluster.
    """

    kept: Samples
    held_out: Samples
    held_out_alike: Samples
    bisections: tuple[Bisection, ...] = ()


def find_clusters(samples: Samples, cluster: bool, seed: int) -> Clusters:
    """Without `cluster`, or with too few samples to split, keeps all and holds out none."""
    n_held = math.floor(HELD_OUT_SHARE * len(samples))
    if not cluster or len(samples) - n_held <= LEAST_SAMPLES:
        none = samples.subset(np.zeros(0, int))
        return Clusters(samples, none, none)
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(samples))
    pool, held_out = (samples.subset(np.sort(part)) for part in (order[n_held:], order[:n_held]))
    return _bisect(pool, held_out, rng, seed, starts=4)


def reclustered(pool: Samples, seed: int, resample: int) -> Samples:
    """The kept cluster of one bootstrap resample of the samples that were clustered.

    To bound the time, it draws at most `MOST_RESAMPLED`, and 2-means starts once. Both add spread.
    """
    rng = np.random.default_rng([seed, resample])
    drawn = pool.subset(rng.integers(len(pool), size=min(len(pool), MOST_RESAMPLED)))
    return _bisect(drawn, pool.subset(np.zeros(0, int)), rng, resample, starts=1).kept


def _bisect(
    kept: Samples, held_out: Samples, rng: np.random.Generator, seed: int, starts: int
) -> Clusters:
    alike = held_out
    bisections: list[Bisection] = []
    while len(bisections) < MOST_SPLITS:
        top = _top_edges(kept)
        fitted = kept.subset(rng.permutation(len(kept))[:_MOST_FITTED])
        terms_BE = np.concatenate(list(fitted.terms(top)))
        if (terms_BE == terms_BE[0]).all():
            break
        centres_2E = _two_means(terms_BE.astype(float), seed, starts)
        centres_2E = centres_2E[np.argsort(-centres_2E.mean(1))]
        is_high = _is_high(kept, top, centres_2E)
        high, low = kept.subset(is_high), kept.subset(~is_high)
        effects = high.effects[top], low.effects[top]
        accepted = len(high) >= LEAST_SAMPLES and (effects[0] - effects[1]).mean() >= LEAST_GAP
        bisections.append(Bisection((len(high), len(low)), effects, bool(accepted)))
        if not accepted:
            break
        kept, alike = high, alike.subset(_is_high(alike, top, centres_2E))
    return Clusters(kept, held_out, alike, tuple(bisections))


def _top_edges(samples: Samples) -> np.ndarray:
    """The top tenth of the edges with any effect, from shallow to deep."""
    positive = np.flatnonzero(samples.counts > 0)
    ranked = positive[np.argsort(-samples.counts[positive], kind="stable")]
    return np.sort(ranked[: math.ceil(TOP_SHARE * len(ranked))])


def _two_means(terms_BE: np.ndarray, seed: int, starts: int) -> np.ndarray:
    """The two centres that leave the least squared distance, of those that some starts find."""
    rng = np.random.default_rng(seed)
    tried = (vq.kmeans2(terms_BE, 2, minit="++", rng=rng)[0] for _ in range(starts))
    return min(tried, key=lambda centres_2E: np.square(vq.vq(terms_BE, centres_2E)[1]).sum())


def _is_high(samples: Samples, top: np.ndarray, centres_2E: np.ndarray) -> np.ndarray:
    """Which samples are nearer to the first centre, which is the high cluster's."""
    axis_E = centres_2E[0] - centres_2E[1]
    places = [terms_BE @ axis_E for terms_BE in samples.terms(top)]
    return np.concatenate([[], *places]) > centres_2E.mean(0) @ axis_E
