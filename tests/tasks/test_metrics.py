"""Metrics over sets of answers and without a wrong answer, and what the audit says of them."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import circuitjax
from circuitjax.api.audit import Auditor
from circuitjax.errors import InputError
from circuitjax.models import families
from circuitjax.tasks import metrics
from circuitjax.tasks.metrics import built_in
from tests import tiny

CASES = Path(__file__).parents[1] / "data/cases"
PROMPTS = {"clean": "ab ", "corrupted": "ac "}
LOGITS = np.random.default_rng(0).normal(size=tiny.VOCAB).astype(np.float32)
LOGPROBS = np.asarray(jax.nn.log_softmax(LOGITS))


@pytest.fixture(scope="module")
def model():
    return tiny.model("gpt2")


def values(task, name):
    """The metric of each example and of one row of padding, with LOGITS at every position."""
    metric, size = metrics.resolve(name, task), len(task.examples) + 1
    metric = metric.fitted(families.read_config(tiny.settings("gpt2")), task)
    targets = metric.targets(task.examples, size, metric.widths(task.examples))
    everywhere = jax.numpy.broadcast_to(LOGITS, (*targets.valid.shape, tiny.VOCAB))
    return metric(lambda tokens: everywhere if tokens is None else LOGITS[tokens], targets)


def margin(logits, correct, incorrect):
    return logits[correct] - logits.max()


def difference(logits, correct, incorrect):
    return logits[correct] - logits[incorrect]


def test_metrics_read_whole_sets(model):
    sets = {"correct_set_idx": [1, 2, 3], "incorrect_set_idx": [3, 4]}
    phrase = {"correct_idx": [[5, 6]], "incorrect_idx": [[5, 7]]}
    task, probs = circuitjax.load_task(model, [PROMPTS | sets, PROMPTS | phrase]), np.exp(LOGPROBS)
    expected = {
        "logit_diff": [LOGITS[1:4].mean() - LOGITS[3:5].mean(), LOGITS[6] - LOGITS[7], 0],
        "prob_diff": [probs[1:3].sum() - probs[4], probs[6] - probs[7], 0],
        "logprob": [np.log(probs[1:4].sum()), LOGPROBS[5:7].sum(), 0],
    }
    for name, each in expected.items():
        np.testing.assert_allclose(values(task, name), each, atol=1e-5)
    with pytest.raises(InputError, match="has sets of answers"):
        values(task, margin)


def test_greater_than_keeps_one_token_for_each_set(model):
    assert not metrics.resolve("logit_diff", circuitjax.load_task(model, "greater_than")).over_sets


def test_only_a_metric_that_reads_a_wrong_answer_asks_for_one(model):
    task = circuitjax.load_task(model, [PROMPTS | {"correct_idx": [[5, 6]]}])
    np.testing.assert_allclose(values(task, "logprob"), [LOGPROBS[5:7].sum(), 0], atol=1e-5)
    for function in margin, jax.jit(margin):
        np.testing.assert_allclose(values(task, function), [LOGITS[5] - LOGITS.max(), 0])
    for name in None, "logit_diff", "prob_diff", difference, jax.jit(difference):
        with pytest.raises(InputError, match=r"needs a wrong answer.*--metric=logprob"):
            values(task, name)


def test_padding_repeats_a_real_example():
    examples, metric = tiny.task(2).examples, built_in("logit_diff")
    targets = metric.targets(examples, 4, metric.widths(examples))
    assert targets.valid[:, 0].tolist() == [True, True, False, False]
    assert all((field[2:] == field[0]).all() for field in targets[1:5])


@pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
def test_accuracy_and_audit_without_a_wrong_answer(model, tmp_path):
    logits = np.asarray(model.transformer(np.array(model.tokenizer.encode("ab "))))[-1]
    top, second, third = np.argsort(-logits)[:3].tolist()
    rows = [PROMPTS | {"correct_set_idx": ids} for ids in ([third, top], [second, third])]
    task = circuitjax.load_task(model, rows)
    outcomes = circuitjax.ablate(model, task, np.ones((1, 10), bool), metric="logprob")
    assert outcomes.top_token.tolist() == outcomes.best_label.tolist() == [[True, False]]
    scores = circuitjax.attribute(model, task, metric="logprob", out=tmp_path)
    np.testing.assert_allclose(scores.clean, outcomes.metric[0], atol=1e-5)
    assert np.isfinite(scores.mean).all() and scores.mean.any()
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert "no wrong answer" in manifest["audit"]["layout"]
    audit = Auditor(model, task, None, None).audit()
    assert audit.top_token_accuracy == manifest["audit"]["top_token_accuracy"] == 0.5
    assert audit.unlikely_ids == manifest["audit"]["unlikely_ids"] == 0
    assert "Layout: pairs" in str(audit) and "best label" not in str(audit)


def test_gpt2_on_sets_and_on_another_tokenizers_ids(gpt2):
    columns = "correct_set:correct_idx,incorrect_set:incorrect_idx"
    task = circuitjax.load_task(gpt2, CASES / "answer_sets_as_idx.csv", columns=columns)
    scores = circuitjax.attribute(gpt2, task, metric="prob_diff")
    np.testing.assert_allclose(scores.clean, [0.1776, 0.4459], atol=1e-4)
    task = circuitjax.load_task(gpt2, CASES / "ids_of_another_tokenizer.csv")
    with pytest.raises(circuitjax.InputError, match="another tokenizer's"):
        circuitjax.attribute(gpt2, task)
