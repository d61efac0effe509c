"""`evaluate` tests a circuit on pairs, and by a metric, that do not flatter it."""

import dataclasses
import json
import math
import types

import numpy as np
import pytest

import circuitjax
from circuitjax.api.evaluation import sizes
from circuitjax.results.circuit import Circuit
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")


def row(clean, corrupted):
    return {"clean": f"{clean}.", "corrupted": f"{corrupted}.", "correct": " x", "incorrect": " y"}


ROWS = [row(a, b) for a, b in zip("abcdefgh", "ijklmnop", strict=True)]


@pytest.fixture(scope="module")
def model():
    return tiny.model("gpt2")


def test_scored_pairs_are_refused_on_every_route(model, tmp_path):
    task = circuitjax.load_task(model, ROWS)
    scores = circuitjax.attribute(model, task, out=tmp_path / "scores")
    loaded = circuitjax.Scores.load(tmp_path / "scores")
    other_split = circuitjax.load_task(model, ROWS, num_eval=3)
    for given, tested in (
        (scores, task),
        (Circuit.of(scores).select(top_n=3), task),
        (loaded, other_split),
    ):
        with pytest.raises(circuitjax.InputError, match="--accept=scored_pairs"):
            circuitjax.evaluate(model, tested, given)
    found = circuitjax.evaluate(model, task, scores, accept="scored_pairs", out=tmp_path / "test")
    assert found.summary["held_out"] is False
    assert json.loads((tmp_path / "test/run.json").read_text())["accepted"] == ["scored_pairs"]


def test_a_reversed_pair_and_a_repeated_prompt_are_left_out_and_counted(model):
    held_out = [row("i", "a"), row("b", "z"), row("q", "r"), row("s", "t")]
    task = circuitjax.load_task(model, held_out + ROWS, num_eval=4)
    summary = circuitjax.evaluate(model, task, circuitjax.attribute(model, task), top_n=4).summary
    assert (summary["num_examples"], summary["num_scored_left_out"], summary["held_out"]) == (
        2,
        2,
        True,
    )
    expected = circuitjax.patch(model, circuitjax.load_task(model, held_out[2:]), np.ones(10))
    assert summary["clean"] == pytest.approx(float(expected.mean()), abs=1e-5)


def test_the_metric_and_ablation_are_those_of_the_scores(model):
    task = circuitjax.load_task(model, ROWS, num_eval=3)
    method = circuitjax.Method("exact", ablation="zero")
    scores = circuitjax.attribute(model, task, method=method, metric="logprob")
    found = circuitjax.evaluate(model, task, scores, top_n=3).summary
    asked = circuitjax.evaluate(model, task, scores, top_n=3, metric="logprob", ablation="zero")
    other = dataclasses.replace(task, name="another file")
    assert circuitjax.evaluate(model, other, scores, top_n=3).summary["metric"] == "logprob"
    assert found["metric"] == "logprob" and found["corrupted"] == asked.summary["corrupted"]


def test_a_size_is_chosen_on_the_scored_pairs_alone(model):
    task = circuitjax.load_task(model, ROWS, num_eval=3)
    scores = circuitjax.attribute(model, task, level="edge")
    other = circuitjax.load_task(model, [row("1", "2"), row("3", "4")]).examples
    chosen = [
        circuitjax.evaluate(model, each, scores, num_random=1).circuit
        for each in (task, dataclasses.replace(task, held_out=other))
    ]
    np.testing.assert_array_equal(chosen[0].kept, chosen[1].kept)
    none, own, whole = circuitjax.patch(
        model, task, [chosen[0].keeping([]), chosen[0], chosen[0].keeping("*")]
    ).mean(1)
    assert (own - none) / (whole - none) >= 0.9


def test_the_search_finds_a_size_between_the_coarse_ones(model):
    names = circuitjax.attribute(model, tiny.task(), level="node")

    trials = types.SimpleNamespace(choose=lambda _, mask: float(mask.sum() >= 7))
    assert sizes.smallest_faithful(Circuit.of(names), "absolute", [1, 2], trials) == 7


def test_a_random_circuit_is_connected_and_as_large(model):
    scores = circuitjax.attribute(model, tiny.task(), level="edge")
    circuit = Circuit.of(scores).select(top_n=20, greedy=True).connected()
    kept = sizes.random_like(circuit, np.ones_like(circuit.kept), np.random.default_rng(0))
    assert circuit.size <= kept.sum() < 2 * circuit.size and (kept != circuit.kept).any()
    assert dataclasses.replace(circuit, kept=kept).connected().size == kept.sum()


def test_a_few_scored_parts_give_no_areas(model):
    task = circuitjax.load_task(model, ROWS, num_eval=3)
    method = circuitjax.Method("exact", top_n=5)
    found = circuitjax.evaluate(
        model, task, circuitjax.attribute(model, task, level="edge", method=method)
    )
    assert math.isnan(found.cpr) and found.summary["cpr"] is found.summary["cmd"] is None


def test_each_seed_but_0_gives_a_file_another_split(model):
    def held_out(seed):
        return tuple(
            e.row for e in circuitjax.load_task(model, ROWS, num_eval=3, seed=seed).held_out
        )

    assert held_out(0) == (1, 2, 3) and held_out(1) == held_out(1)
    assert len({*map(held_out, range(4))}) == 4
