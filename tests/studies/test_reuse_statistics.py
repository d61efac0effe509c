import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from circuitjax import intervals
from circuitjax.parts.graph import Graph
from circuitjax.parts.kinds import Nodes
from circuitjax.studies.reuse import ability, sets
from circuitjax.studies.reuse.circuits import find_circuits, reuse_margins
from circuitjax.studies.reuse.kinds import Kind
from circuitjax.studies.reuse.plan import AblatedSet
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.studies.reuse.structure import structure_tables
from circuitjax.tasks.task import Example, Task

GPT2 = Graph(12, 12, 12, 3072)
seeded = settings(derandomize=True, deadline=None, max_examples=50, database=None)


def tables_of(scores, graph=GPT2, kind="plain", **chosen):
    chosen = ReuseSettings(**chosen).resolved()
    found = find_circuits(Kind(kind, "node", Nodes(graph)), list(scores), scores.get, chosen)
    return found, structure_tables([found], chosen)


@pytest.mark.parametrize(
    ("formula", "column"), [("overlap", "reuse_eq2"), ("size_ratio", "reuse_size_ratio")]
)
def test_reuse_matches_the_reference(data, formula, column):
    authors = np.load(data / "circuit_reuse_scores.npz")
    scores = {name: authors[name] for name in ("aligned", "as_shipped")}
    scores["node_abs"] = np.load(data / "node_scores.npz")["per_example"]
    found, tables = tables_of(scores, thresholds=[50, 75, 90, 100], reuse_formula=formula)
    reuse = tables["reuse"].set_index(["task", "top_k", "threshold"])
    expected = json.loads((data / "reuse_statistics.json").read_text())
    assert len(reuse) == len(expected) == 60
    for case in expected:
        row = reuse.loc[case["scores"], case["K"], case["P"]]
        shared = Nodes(GPT2).names[found.shared(case["K"], case["P"])[case["scores"]]]
        assert shared.tolist() == case["shared"]
        assert row["reuse"] == pytest.approx(case[column], abs=1e-12)
        assert row["reuse_low"] <= row["reuse"] <= row["reuse_high"]
        assert row["circuit_size"] == case["circuit_size"]
        assert row["shared_mlps"] == sum(name.startswith("m") for name in case["shared"])
        assert row["empty"] == (not case["shared"])


def test_composition_and_overlap_match_plain_sets():
    rng = np.random.default_rng(0)
    common = rng.lognormal(0, 2, 156)
    scores = {t: common * rng.lognormal(0, 1, 156) * rng.normal(1, 0.2, (9, 156)) for t in "ab"}
    _, tables = tables_of(scores, top_k=[20], thresholds=[100])
    circuits = {t: [set(np.argsort(-abs(row))[:31]) for row in scores[t]] for t in "ab"}
    a, b = (set.intersection(*circuits[t]) for t in "ab")
    assert tables["overlap"]["jaccard"].tolist() == [len(a & b) / len(a | b)] * 2
    assert tables["decomposition"]["size"].tolist()[:3] == [len(a & b), len(a - b), len(b - a)]
    members = [i for circuit in circuits["a"] for i in circuit]
    mlps = sum(i % 13 == 12 for i in members)
    assert tables["composition"]["mlp_share"][0] == pytest.approx(mlps / len(members))
    lower_half = sum(i // 13 <= 5 for i in members)
    assert tables["layers"]["cumulative"][5] == pytest.approx(lower_half / len(members))
    listed = tables["members"].query("task == 'a'")["component"]
    assert listed.tolist() == Nodes(GPT2).names[sorted(a)].tolist()


def test_contrast_ignores_what_all_tasks_use_and_the_scale_of_their_metrics():
    scores = {"a": np.array([[9.0, 2, 0, 0]] * 3), "b": 1000 * np.array([[9.0, 0, 2, 0]] * 3)}
    found, _ = tables_of(scores, Graph(1, 3, 3, 1), "contrastive", top_k=[25])
    shared = found.shared(25, 100)
    assert [np.flatnonzero(shared[task]).tolist() for task in "ab"] == [[1], [2]]


@seeded
@given(arrays(float, (4, 12), elements=st.sampled_from([-1.0, 0, 1, 2])), st.integers(1, 12))
def test_top_circuits_are_a_stable_sort(ranking, size):
    for circuit, row in zip(sets.top_circuits(ranking, size), ranking, strict=True):
        assert set(np.flatnonzero(circuit)) == set(np.argsort(-row, kind="stable")[:size])


@seeded
@given(arrays(bool, 21), arrays(bool, 21), st.integers(0, 5))
def test_a_control_has_the_same_counts_and_the_fewest_members(members, is_mlp, draw):
    control = sets.draw_control(members, is_mlp, 0, draw)
    for kind in (is_mlp, ~is_mlp):
        count = (members & kind).sum()
        assert (control & kind).sum() == count
        assert (control & kind & members).sum() == max(0, 2 * count - kind.sum())


@seeded
@given(arrays(bool, st.integers(1, 40)))
def test_masks_survive_packing(ablated):
    np.testing.assert_array_equal(AblatedSet.of(ablated, "node").keep(len(ablated)), ~ablated)


def test_controls_differ_by_draw_and_not_by_process():
    code = (
        "import numpy as np; from circuitjax.studies.reuse.sets import draw_control;"
        "i = np.arange(156); print([np.flatnonzero(draw_control(i % 9 == 3, i % 13 == 12, 0, d))"
        ".tolist() for d in range(2)]); import sys; assert 'jax' not in sys.modules"
    )
    there = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    i = np.arange(156)
    here = [np.flatnonzero(sets.draw_control(i % 9 == 3, i % 13 == 12, 0, d)) for d in range(2)]
    assert there == [draw.tolist() for draw in here]
    assert there[0] != there[1]


def test_chance_jaccard_matches_enumeration():
    def draws(heads, mlps):
        of_kinds = itertools.combinations(range(5), heads), itertools.combinations("xyz", mlps)
        return [{*first, *second} for first, second in itertools.product(*of_kinds)]

    pairs = list(itertools.product(draws(2, 2), draws(1, 2)))
    expected = np.mean([len(a & b) / len(a | b) for a, b in pairs])
    assert sets.chance_jaccard((5, 2, 1), (3, 2, 2)) == pytest.approx(expected)
    assert sets.chance_jaccard((8, 4, 3)) < expected
    assert sets.chance_jaccard((450_000, 45_000, 45_000)) == pytest.approx(0.1 / 1.9, rel=1e-3)
    assert np.isnan(sets.chance_jaccard((8, 0, 0)))


def test_chance_overlap_is_hypergeometric():
    expected = stats.hypergeom.pmf(np.arange(10), 12, 9, 10)
    np.testing.assert_allclose(sets.chance_overlap((12, 9, 10)), expected, rtol=1e-12)


def test_reuse_margins_match_resampling_the_circuits():
    rng = np.random.default_rng(0)
    circuits = sets.top_circuits(np.linspace(0, 8, 60) + rng.normal(0, 0.6, (50, 60)), 15)

    def reuse(sample):
        return (sample & (sample.sum(axis=0) >= 45)).sum(axis=1).mean() / 15

    counts = intervals.resample_counts(50, 0).astype(int)
    errors = [abs(reuse(circuits.repeat(each, axis=0)) - reuse(circuits)) for each in counts]
    margin = reuse_margins(circuits, 15, ReuseSettings(thresholds=[90]).resolved())[90]
    assert margin == pytest.approx(np.quantile(errors, 0.95)) and margin > 0


def test_intervals_and_the_paired_test_agree_with_scipy():
    differences = np.array([1.0] * 11 + [-1.0] * 4 + [0.0] * 35)
    exact = stats.binomtest(11, 15)
    assert intervals.paired_p_value(differences, 0) == pytest.approx(exact.pvalue, abs=0.025)
    assert intervals.binomial_interval(11, 15) == pytest.approx(tuple(exact.proportion_ci()))
    theirs = stats.bootstrap([differences], np.mean, method="percentile", random_state=0)
    ours = intervals.percentile_interval(intervals.resampled_means(differences, 0))
    assert ours == pytest.approx(tuple(theirs.confidence_interval), abs=0.021)


def test_an_interval_includes_the_spread_between_controls():
    low, high = intervals.percentile_interval(
        intervals.resampled_means(np.repeat([[0.0], [1.0]], 50, 1), 0)
    )
    assert (low, high) == (0, 1)


@pytest.mark.parametrize(
    ("labels", "top_token", "best_label", "accuracy", "can_do"),
    [
        (4, 12, 12, "top_token", False),  # Guesses a letter.
        (4, 0, 24, "top_token", False),  # Knows, but writes something else first.
        (4, 0, 24, "best_label", True),
        (4, 20, 24, "top_token", True),
        (0, 20, 20, "top_token", False),  # Tosses a coin between two names.
        (0, 12, 38, "top_token", True),  # An open answer is far above chance at 30%.
        (0, 1, 38, "top_token", False),
    ],
)
def test_each_accuracy_is_held_to_its_own_chance(labels, top_token, best_label, accuracy, can_do):
    choices = tuple((i,) for i in range(labels))
    examples = tuple(Example((0,), (1,), (i % (labels or 40),), (99,), choices) for i in range(40))
    right = {"top_token": np.arange(40) < top_token, "best_label": np.arange(40) < best_label}
    rows = ability.ability_rows(Task("t", examples, examples), right, accuracy)
    assert [row["chance"] for row in rows] == ([0.25, 0.25] if labels else [1 / 40, 0.5])
    assert [row["can_do"] for row in rows] == [can_do] * 2
