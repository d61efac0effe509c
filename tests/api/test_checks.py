"""What `evaluate` runs, and its checks of one circuit, against the NumPy model."""

import dataclasses
import html

import numpy as np
import pytest

import circuitjax
from circuitjax import Circuit, InputError
from circuitjax.passes import sweep
from circuitjax.reports import draw
from circuitjax.tasks.task import Task
from tests import numpy_model, tiny

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
CHECKS = "minimality", "completeness", "stability"


@pytest.fixture(scope="module")
def model():
    return tiny.model("llama")


@pytest.fixture(scope="module")
def task(model):
    """Each pair's correct answer is the one that the clean prompt favours more."""
    pairs = tiny.task(54, lengths=(5, 5))
    edges = len(circuitjax.attribute(model, pairs, level="edge").names)
    empty, full = circuitjax.patch(model, pairs, np.arange(2)[:, None] * np.ones(edges))
    examples = [
        x if is_right else dataclasses.replace(x, correct=x.incorrect, incorrect=x.correct)
        for x, is_right in zip(pairs.examples, full > empty, strict=True)
    ]
    return Task("random", tuple(examples[48:]), tuple(examples[:48]))


@pytest.fixture(scope="module")
def scores(model, task):
    return circuitjax.attribute(model, task, level="edge", per_example=True)


@pytest.fixture(scope="module")
def plain(model, task, scores):
    """Each held-out pair's logit difference under a mask."""
    logits = numpy_model.circuit_logits(model, task.held_out, scores.names)
    answers = np.array([(x.correct[0], x.incorrect[0]) for x in task.held_out])
    return lambda keep: np.take_along_axis(logits(keep.astype(float)), answers, 1) @ [1, -1]


@pytest.fixture(scope="module")
def checked(model, task, scores, tmp_path_factory):
    out = tmp_path_factory.mktemp("checks")
    found = circuitjax.evaluate(model, task, scores, top_n=5, greedy=True, checks=CHECKS, out=out)
    return found, out


def test_accuracies_and_minimality_are_those_of_the_plain_model(checked, plain):
    found, kept = checked[0], checked[0].circuit.kept
    own, masks = found.summary["circuit"], (kept, ~kept, kept | ~kept, kept & ~kept)
    alone, without, full, empty = map(plain, masks)
    assert own["accuracy"] == np.mean(alone > 0) != np.mean(without > 0) == own["accuracy_without"]
    assert own["model_accuracy"] == np.mean(full > 0)
    for name, drop in found.checks[["name", "drop"]].to_numpy():
        less = plain(kept & (found.circuit.names != name))
        assert drop == pytest.approx((alone - less).mean() / (full - empty).mean(), abs=1e-4)
    first = found.circuit.parts.first_layers
    gaps = [
        abs((plain(kept & (first != x)) - plain(~kept | (first != x))).mean())
        for x in {*first[kept]}
    ]
    assert own["incompleteness"] > max(gaps) / (full - empty).mean() - 1e-4 > 0


def test_the_whole_model_is_complete_and_alike_pairs_are_stable(model, task, scores, checked):
    alike = dataclasses.replace(scores, per_example=np.tile(scores.mean, (6, 1)))
    how = {"num_random": 3, "top_n": len(scores.names), "checks": "completeness"}
    assert circuitjax.evaluate(model, task, scores, **how).summary["circuit"]["incompleteness"] == 0
    stable = circuitjax.evaluate(model, task, alike, top_n=5, greedy=True, checks="stability")
    assert (stable.checks["frequency"] == 1).all() and checked[0].checks["frequency"].min() < 1


def test_checks_are_saved_reported_and_refused_by_cause(model, task, scores, checked):
    found, out = checked
    again = circuitjax.evaluate(model, task, scores, top_n=5, greedy=True, checks=CHECKS, out=out)
    np.testing.assert_allclose(again.checks["drop"], found.checks["drop"], rtol=1e-5)
    page = html.unescape(draw.write_report(out).read_text("utf-8"))
    assert all(f"{name.capitalize()}: " in page for name in CHECKS)
    with pytest.raises(InputError, match="needs each pair's scores"):
        circuitjax.evaluate(model, task, Circuit.of(scores), checks="stability")
    with pytest.raises(InputError, match="minimality"):
        circuitjax.evaluate(model, task, scores, checks="minimal")


def test_each_pair_runs_one_random_ranking(checked, plain):
    values = np.load(checked[1] / "values" / "curve.npz")["values"]
    halves = values[20:50].reshape(3, 10, -1)[:, -2]
    assert (np.isfinite(halves).sum(0) == 1).all() and (np.isfinite(halves).sum(1) == 16).all()
    row = checked[0].curve.query("ranking == 'random' and fraction == 0.5")
    assert row["value"].item() == pytest.approx(np.nanmean(halves), abs=1e-6)


def test_a_circuit_with_no_scores_runs_no_curve(model, task, monkeypatch):
    rerun, masks = sweep._rerun, set()
    monkeypatch.setattr(sweep, "_rerun", lambda *x: masks.add(bytes(np.array(x[3]))) or rerun(*x))
    found = circuitjax.evaluate(model, task, Circuit.from_names(model, "input->m0,m0->logits"))
    assert found.curve.empty and np.isnan(found.cpr) and len(masks) <= 6


def test_circuits_combine_and_list_their_nodes(model):
    first = Circuit.from_names(model, ["input->a0.h1<q>", "a0.h1->m1", "m0->logits"])
    second = first.keeping(["m0->logits", "input->a1.h2<v>"])
    assert (first & second).to_frame()["name"].tolist() == ["m0->logits"]
    assert (first | second).size == 4 and (first - second).nodes == ["a0.h1", "m1"]
    assert second.nodes == ["m0", "a1.h2"]
    assert Circuit.from_names(model, "m1.n3@-1,a0.h0").nodes == ["a0.h0", "m1"]
    with pytest.raises(InputError, match="not of the same parts"):
        first & Circuit.from_names(model, "m0")


def test_the_pairs_that_choose_a_size_do_not_change_the_tested_means(model, task, scores):
    def spanned(examples, orders):
        pairs = zip(examples, orders, strict=True)
        return tuple(dataclasses.replace(x, spans=(*order, "END")) for x, order in pairs)

    held_out = spanned(task.held_out[:6], 5 * ["aabb"] + ["bbaa"])
    task = Task("orders", spanned(task.examples, 6 * ["bbaa"]), held_out, spans=("a", "b", "END"))
    searched, given = (
        circuitjax.evaluate(model, task, scores, ablation="span_mean", num_random=0, **how).summary
        for how in ({}, {"top_n": 3})
    )
    assert searched["corrupted"] == pytest.approx(given["corrupted"], abs=1e-6)
