"""Which tokens share a mean."""

import numpy as np

from circuitjax.tasks.groups import Groups
from circuitjax.tasks.task import Example


def test_each_order_of_spans_has_its_own_means_unless_it_is_rare():
    orders = ["PPAB"] * 4 + ["PPBA"] * 4 + ["APPB"]
    examples = [Example((1,) * 4, (2,) * 4, (3,), (4,), spans=tuple(order)) for order in orders]
    values = np.array([[1000, 0, 1, 2]] * 4 + [[1000, 0, 5, 7]] * 4 + [[1000, 0, 0, 8]])
    groups = Groups.of("span_mean", examples)
    own = np.array([groups.of_tokens(example, 4) for example in examples])
    sums, counts = (np.bincount(own.ravel(), x, groups.size) for x in (values.ravel(), None))
    means = (groups.pooled(sums) / np.maximum(groups.pooled(counts), 1))[own]
    np.testing.assert_array_equal(means[:8], values[:8])
    assert means[8].tolist() == [1000, 0, 0, (4 * 2 + 4 * 5 + 8) / 9]
