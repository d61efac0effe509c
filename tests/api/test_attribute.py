"""Inputs that other tools got wrong, and the arguments of `attribute`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import circuitjax
from circuitjax.hardware import devices
from circuitjax.methods import eap
from circuitjax.models import cost
from circuitjax.parts.graph import graph_of
from circuitjax.passes.pairs import Pairs
from circuitjax.tasks.metrics import built_in
from circuitjax.tasks.task import Example, Task
from tests import oracles, tiny

TASK = tiny.task()


@pytest.fixture(scope="module")
def llama():
    return tiny.model("llama")


def pair(clean, corrupted, correct=" a", incorrect=" b"):
    return {"clean": clean, "corrupted": corrupted, "correct": correct, "incorrect": incorrect}


def test_answers_with_a_common_first_token_are_compared_where_they_part(llama):
    whole = pair("I love", "I left", " New York", " New Jersey")
    fed = pair("I love New ", "I left New ", "York", "Jersey")
    tokens = {name: llama.tokenizer.encode(text) for name, text in fed.items()}
    scores = circuitjax.attribute(llama, circuitjax.load_task(llama, [whole]))
    expected = circuitjax.attribute(llama, Task("fed", (Example(**tokens),)))
    assert abs(scores.clean[0]) > 1e-3
    np.testing.assert_allclose(scores.per_example, expected.per_example, atol=1e-6)


def test_an_example_scores_the_same_alone_and_among_longer_ones(llama):
    short = pair("Red fox", "Red box")
    longer = [
        pair("A long prompt, with more", "B long prompt, with more"),
        pair("Red f. x", "Red f. y"),
    ]
    alone = circuitjax.attribute(llama, circuitjax.load_task(llama, [short]))
    among = circuitjax.attribute(llama, circuitjax.load_task(llama, [longer[0], short, longer[1]]))
    np.testing.assert_allclose(among.per_example[1], alone.per_example[0], atol=1e-5)


def test_several_buckets_keep_the_input_order(llama, monkeypatch):
    task = tiny.task(6, lengths=(2, 12), seed=3)
    together = circuitjax.attribute(llama, task)
    llama = tiny.retuned(llama, compile_flops=12 * cost.token_flops(llama.config))
    kernel, shapes = eap.score_batch, set()

    def spy(net, batch, *others, **options):
        shapes.add(batch.clean.shape)
        return kernel(net, batch, *others, **options)

    monkeypatch.setattr(eap, "score_batch", spy)
    apart = circuitjax.attribute(llama, task)
    assert len(shapes) > 1
    np.testing.assert_allclose(apart.per_example, together.per_example, atol=1e-5)


def test_only_a_long_run_trims_its_last_layer_and_its_scores_are_the_same(llama, monkeypatch):
    task, kernel, trimmed = tiny.task(6, lengths=(9, 9), answer_tokens=(1, 2)), eap.score_batch, []

    def spy(*arguments, scoring):
        trimmed.append(scoring.trims)
        return kernel(*arguments, scoring=scoring)

    monkeypatch.setattr(eap, "score_batch", spy)
    short = circuitjax.attribute(llama, task, level="edge")
    long = circuitjax.attribute(tiny.retuned(llama, compile_flops=1), task, level="edge")
    assert not trimmed[0] and trimmed[-1]
    np.testing.assert_allclose(long.mean, short.mean, atol=1e-5)


def test_a_few_long_prefixes_get_a_bucket_of_their_own():
    starts = [(index,) * (60 if index == 3 else 2 + index % 2) for index in range(20)]
    pairs = Pairs([Example((*s, 1), (*s, 2), (3,), (4,)) for s in starts], built_in("logit_diff"))
    assert len(pairs.plan(50, lambda *_: 8)) == 1
    long, short = pairs.plan(50, lambda *_: 8, prefix_cost=0.1)
    assert long.batches == [[3]] and short.prefix == 3
    assert sorted(index for batch in short.batches for index in batch) == [0, 1, 2, *range(4, 20)]


def test_one_layer_and_pairs_that_differ_at_the_first_token(tmp_path):
    reference = tiny.hugging_face("qwen2", layers=1)
    model = circuitjax.load_model(tiny.save(reference, tmp_path))
    examples = Example((1, 2, 3), (4, 2, 3), (5,), (6,)), Example((1,), (2,), (5,), (6,))
    scores = circuitjax.attribute(model, Task("first", examples), method="eap")
    expected = [oracles.scores(reference, example) for example in examples]
    np.testing.assert_allclose(scores.per_example, expected, atol=1e-4)


def test_a_kv_heads_edge_is_the_sum_of_its_query_heads(llama):
    each = circuitjax.attribute(llama, TASK, level="edge").top(10**6)
    shared = circuitjax.attribute(llama, TASK, level="edge", shared_kv=True).top(10**6)
    assert len(shared) == graph_of(llama.config, shared_kv=True).n_edges < len(each)
    for name, score in shared.items():
        members = [name]
        if ".kv" in name:
            first = 2 * int(name.split(".kv")[1][0])
            members = [name.replace(f".kv{first // 2}", f".h{head}") for head in (first, first + 1)]
        assert score == pytest.approx(sum(each[member] for member in members), abs=1e-6)


def test_olmo_does_not_notice_the_scale_of_its_output_projection():
    model, scaled = (tiny.model("olmo2", rms_norm_eps=1e-12) for _ in range(2))
    scaled.transformer.blocks.out.weight[...] *= 10
    before, after = (circuitjax.attribute(m, TASK, level="edge") for m in (model, scaled))
    assert np.abs(before.mean).max() > 0.01
    np.testing.assert_allclose(after.mean, before.mean, atol=1e-5)
    np.testing.assert_allclose(after.clean, before.clean, atol=1e-5)


@pytest.mark.parametrize("level", ["node", "edge"])
def test_sums_do_not_stall_in_bfloat16(llama, level):
    """In bfloat16 itself, a sum of 1,000 equal terms stops at 256 of them."""
    task = Task("alike", TASK.examples[:2] * 500)
    wide = circuitjax.attribute(
        llama, dataclasses.replace(task, examples=TASK.examples[:2]), level=level
    )
    narrow = circuitjax.attribute(tiny.model("llama", dtype="bfloat16"), task, level=level)
    np.testing.assert_allclose(narrow.mean, wide.mean, atol=0.05 * np.abs(wide.mean).max())


def test_a_call_leaves_nothing_behind(llama):
    other = Task(
        "other",
        tuple(dataclasses.replace(e, correct=(9,), incorrect=(8,)) for e in TASK.examples),
    )
    first, second, third = (circuitjax.attribute(llama, task) for task in (TASK, other, TASK))
    np.testing.assert_array_equal(first.per_example, third.per_example)
    assert not np.allclose(first.per_example, second.per_example)


def test_a_long_prompt_in_the_last_batch_is_refused_before_the_first(llama, monkeypatch):
    task = Task("late", tiny.task(29).examples + tiny.task(1, lengths=(250, 250)).examples)
    monkeypatch.setattr(devices, "total_memory", lambda: 2_000_000)
    monkeypatch.setattr(devices, "_PROCESS_BYTES", 0)
    monkeypatch.setattr(eap, "score_batch", lambda *_, **__: pytest.fail("A batch was run"))
    with pytest.raises(circuitjax.InputError, match=r"tokens needs about .* shorter prompts"):
        circuitjax.attribute(llama, task, batch_size=1)


def test_a_batch_size_that_does_not_fit_names_one_that_does(llama, monkeypatch):
    monkeypatch.setattr(devices, "total_memory", lambda: 2_000_000)
    monkeypatch.setattr(devices, "_PROCESS_BYTES", 0)
    with pytest.raises(circuitjax.InputError, match=r"A batch_size of \d+ would fit"):
        circuitjax.attribute(llama, tiny.task(500), batch_size=500)


def test_scores_too_many_to_keep_are_refused_before_the_first_batch(llama, monkeypatch):
    monkeypatch.setattr(devices, "total_memory", lambda: 10**10)
    monkeypatch.setattr(devices, "host_memory", lambda: 1000)
    with pytest.raises(circuitjax.InputError, match="for each of 5 examples needs"):
        circuitjax.attribute(llama, TASK, level="edge", per_example=True)


def test_a_tasks_name_is_not_a_task(llama):
    with pytest.raises(circuitjax.InputError, match="load_task"):
        circuitjax.attribute(llama, "ioi")


def test_a_users_metric(llama):
    def doubled(logits, correct, incorrect):
        return 2 * (logits[correct] - logits[incorrect])

    scores = circuitjax.attribute(llama, TASK, metric=doubled)
    expected = 2 * circuitjax.attribute(llama, TASK).per_example
    np.testing.assert_allclose(scores.per_example, expected, atol=1e-5)
    assert scores.metric == "function doubled"


def test_a_metric_without_a_gradient_is_named(llama):
    with pytest.warns(circuitjax.InputWarning, match="Every score is 0"):
        circuitjax.attribute(llama, TASK, metric=lambda x, a, b: jax.lax.stop_gradient(x[a]))


def test_values_that_are_not_finite_name_their_row(llama):
    def broken(logits, correct, incorrect):
        return logits[correct] * jnp.where(correct == TASK.examples[2].correct[0], jnp.nan, 1)

    with pytest.raises(circuitjax.InputError, match=r"not finite in rows \[3\]"):
        circuitjax.attribute(llama, TASK, metric=broken)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "kl", "method": "eap"}, "a distance from that run is least"),
        ({"metric": "logits"}, "no metric 'logits'"),
        ({"metric": lambda logits, correct, incorrect: logits}, "one number"),
        ({"metric": lambda logits, correct, incorrect: logits.argmax()}, "a float"),
        ({"metric": lambda logits, correct, incorrect: np.asarray(logits)[0]}, "only JAX"),
        ({"level": "head"}, "node, edge, neuron"),
        ({"batch_size": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_named(llama, options, message):
    with pytest.raises(circuitjax.InputError, match=message):
        circuitjax.attribute(llama, TASK, **options)
