import itertools

import numpy as np
import pytest

from circuitjax.passes import batching, packing


@pytest.mark.parametrize("seed", range(10))
def test_rows_are_the_distinct_prefixes(seed):
    rng = np.random.default_rng(seed)
    sequences = [tuple(rng.integers(0, 3, rng.integers(0, 6)).tolist()) for _ in range(12)]
    prefixes = {each[:end] for each in sequences for end in range(1, len(each) + 1)}
    assert packing.count_rows(sequences) == len(prefixes)
    packed = packing.pack(sequences, (len(prefixes), 14, 5))
    for sequence, rows in zip(sequences, packed.rows, strict=False):
        assert tuple(packed.tokens[rows[: len(sequence)]]) == sequence
        assert packed.positions[rows[: len(sequence)]].tolist() == list(range(len(sequence)))
    assert packed.rows.ravel()[packed.cells].tolist() == list(range(len(prefixes)))


@pytest.mark.parametrize("seed", range(10))
def test_buckets_cost_no_more_than_any_other_split(seed):
    lengths = np.random.default_rng(seed).integers(1, 9, 30)
    buckets = batching.length_buckets(lengths, 12)
    assert sorted(itertools.chain(*buckets)) == list(range(30))
    costs = []
    for cuts in itertools.product([False, True], repeat=7):
        tops = np.flatnonzero([*cuts, True]) + 1
        sizes = tops[np.searchsorted(tops, lengths)]
        costs.append(sum(lengths[sizes == s].max() * (sizes == s).sum() + 12 for s in set(sizes)))
    assert sum(lengths[bucket].max() * len(bucket) + 12 for bucket in buckets) == min(costs)


@pytest.mark.parametrize("seed", range(10))
def test_level_batches_are_even_in_both_sizes(seed):
    sizes = np.random.default_rng(seed).integers(1, 100, (203, 2))
    batches = batching.level_batches(dict(enumerate(sizes.tolist())), 10)
    assert sorted(itertools.chain(*batches)) == list(range(203))
    assert sorted(map(len, batches)) == [20] * 7 + [21] * 3
    means = np.array([sizes[batch].mean(0) for batch in batches])
    assert (means.max(0) < 1.08 * sizes.mean(0)).all()
