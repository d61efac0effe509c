"""Seeded properties of the masks' packing and of the statistics."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from circuitjax import intervals
from circuitjax.api.evaluation import areas
from circuitjax.memory.edges import MemoryEdges
from circuitjax.passes.tree_sweep import distinct_rows

SEEDED = settings(derandomize=True, deadline=None, max_examples=60, database=None)
NUMBERS = st.integers(-400, 400).map(lambda x: x / 100)


@SEEDED
@given(st.integers(2, 4), st.integers(1, 4), st.data())
def test_a_graph_survives_packing_bit_for_bit(layers, heads, data):
    edges = MemoryEdges(layers, heads)
    keep = data.draw(arrays(bool, (2, edges.size, edges.size)))
    packed = edges.pack(keep)
    np.testing.assert_array_equal(edges.unpack(packed), keep & edges.valid())
    for place, (receiver, sender) in enumerate(np.argwhere(edges.valid())):
        assert (packed[1, place // 8] >> (7 - place % 8)) & 1 == (not keep[1, receiver, sender])
    assert np.bitwise_count(packed).sum() == (~keep & edges.valid()).sum()


@SEEDED
@given(arrays(bool, st.tuples(st.integers(1, 8), st.integers(1, 20))))
def test_distinct_masks_give_back_all_the_masks(masks):
    first, original = distinct_rows(masks)
    np.testing.assert_array_equal(masks[first][original], masks)
    assert len(first) == len(np.unique(masks, axis=0))


@SEEDED
@given(arrays(float, 10, elements=NUMBERS))
def test_cmd_bounds_how_far_cpr_is_from_a_faithful_curves(curve):
    assert abs(areas.cpr(curve) - 0.999) <= areas.cmd(curve) + 1e-9
    assert areas.cmd(curve) == pytest.approx(areas.cmd(2 - curve))


@SEEDED
@given(arrays(float, (3, 6), elements=NUMBERS), NUMBERS, NUMBERS)
def test_faithfulness_ignores_the_metrics_units(values, scale, shift):
    assume(scale and abs(values[1].sum() - values[0].sum()) > 0.1)
    found, moved = (
        areas.faithfulness(x, x[0], x[1], 0)[0] for x in (values, scale * values + shift)
    )
    np.testing.assert_allclose(found[:2], [0, 1], atol=1e-9)
    np.testing.assert_allclose(moved, found, atol=1e-7)


@SEEDED
@given(st.integers(1, 300), st.data())
def test_a_binomial_interval_is_scipys_exact_one(total, data):
    correct = data.draw(st.integers(0, total))
    expected = stats.binomtest(correct, total).proportion_ci()
    assert intervals.binomial_interval(correct, total) == pytest.approx(expected, abs=1e-9)


@SEEDED
@given(arrays(float, st.integers(1, 12), elements=st.sampled_from([-1.0, 0.0, 1.0])))
def test_a_paired_p_value_is_a_probability_that_ignores_the_sign(differences):
    found = intervals.paired_p_value(differences, 0)
    assert 0 < found <= 1 and found == intervals.paired_p_value(-differences, 0)
