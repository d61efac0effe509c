"""Python callers get the warnings that the command line gives, and a plan is made once."""

import dataclasses
import warnings

import pytest

import circuitjax
from circuitjax.passes.pairs import Pairs
from tests import tiny


def warnings_of(function, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*arguments, **options)
    return " ".join(str(each.message) for each in caught)


def rows(*words):
    return [
        {"clean": f"{word} a", "corrupted": f"{word} b", "correct": " x", "incorrect": " y"}
        for word in words
    ]


def test_attribute_audits_the_task_with_or_without_a_folder(tmp_path):
    model, task = tiny.model("gpt2"), tiny.task(count=6, seed=1)
    in_memory = warnings_of(circuitjax.attribute, model, task)
    assert "33% of 6 sampled examples right, which is not shown to be above" in in_memory
    assert in_memory == warnings_of(circuitjax.attribute, model, task, out=tmp_path)


@pytest.mark.parametrize("is_saved", [False, True])
def test_evaluate_knows_how_its_scores_were_made(is_saved, tmp_path):
    model = tiny.model("gpt2")
    task, other = (circuitjax.load_task(model, rows(*words)) for words in ("ABC", "STU"))
    held_out = circuitjax.load_task(model, rows(*"ABC"), num_eval=1)

    def said(scored, evaluated, model=model, **options):
        out = tmp_path / str(len(scored.held_out)) if is_saved else None
        scores = circuitjax.attribute(tiny.model("gpt2"), scored, out=out)
        scores = circuitjax.Scores.load(out) if out else scores
        return warnings_of(circuitjax.evaluate, model, evaluated, scores, num_random=0, **options)

    assert "scores" not in said(task, other) + said(held_out, held_out)
    assert "other weights" in said(task, other, tiny.model("gpt2", seed=1))
    assert "--ablation=counterfactual" in said(task, other, ablation="zero")


def test_other_pairs_of_the_same_task_do_not_flatter():
    model = tiny.model("gpt2")
    task = circuitjax.load_task(model, rows(*"ABCD"))
    scores = circuitjax.attribute(model, dataclasses.replace(task, examples=task.examples[:2]))
    for rest in dataclasses.replace(task, examples=task.examples[2:]), tiny.task(count=3):
        assert "scores" not in warnings_of(circuitjax.evaluate, model, rest, scores, num_random=0)


def test_a_task_whose_own_metric_is_kl_is_audited():
    task = dataclasses.replace(tiny.task(count=2), metric="kl")
    assert circuitjax.attribute(tiny.model("gpt2"), task, method="eap_ig").metric == "kl"


def test_each_command_plans_its_batches_once(tmp_path, monkeypatch):
    model, task, plan, plans = tiny.model("gpt2"), tiny.task(), Pairs.plan, []
    monkeypatch.setattr(Pairs, "plan", lambda *a, **k: plans.append(1) or plan(*a, **k))
    scores = circuitjax.attribute(model, task, out=tmp_path / "scores")
    assert len(plans) == 1
    circuitjax.evaluate(model, task, scores, top_n=3, out=tmp_path / "test", accept="scored_pairs")
    assert len(plans) == 2
