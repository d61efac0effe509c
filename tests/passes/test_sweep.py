import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import circuitjax
from circuitjax.hardware import tuning
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Nodes, parts_of
from circuitjax.passes import labels, means, tree_kernels
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.tasks.metrics import Function, built_in
from circuitjax.tasks.task import Example, Task
from tests import oracles, tiny


def guessable_task(reference):
    """Mixed lengths and labels of several tokens. Half of the answers are the model's own."""
    examples = []
    for example in tiny.task(count=5, answer_tokens=(1, 3)).examples:
        if example.row % 2:
            answer = ()
            for _ in range(2):
                answer += (int(oracles.run(reference, example.clean + answer)[0][-1].argmax()),)
            rival = (answer[0], (answer[1] + 1) % 256)
            labels = (rival, answer, (3,), (4, 5, 6))
            example = dataclasses.replace(example, correct=answer, incorrect=rival, labels=labels)
        examples.append(example)
    return Task("guessable", tuple(examples))


@pytest.mark.parametrize(
    ("family", "kind", "level"),
    [
        ("gpt2", "zero", "node"),
        ("gpt2", "mean", "neuron"),
        ("gpt_neox", "mean", "node"),
        ("llama", "counterfactual", "neuron"),
        ("qwen3", "zero", "neuron"),
        ("gemma2", "counterfactual", "node"),
        ("olmo2", "zero", "node"),
    ],
)
@pytest.mark.oracle
def test_sweep_matches_hooks(family, kind, level, tmp_path):
    reference = tiny.hugging_face(family, layers=3)
    model = circuitjax.load_model(tiny.save(reference, tmp_path))
    if family in ("gpt_neox", "llama", "qwen3"):
        model = tiny.retuned(model, tuning.ACCELERATOR)
    task, graph = guessable_task(reference), graph_of(model.config)
    keep = np.random.default_rng(0).random((6, 3, parts_of(graph, level).layer_size)) > 0.3
    keep[0], keep[1, :2], keep[2, 0], keep[3] = True, True, True, keep[4]
    keep[5, 0], keep[5, 1, model.config.n_heads :] = keep[4, 0], False
    keep = keep.reshape(6, -1)
    batch_size = None if kind == "zero" else 3  # Masks folded into one product, or one at a time.
    outcomes = circuitjax.ablate(model, task, keep, ablation=kind, batch_size=batch_size)
    expected = [oracles.ablated(reference, task.examples, mask, kind, level) for mask in keep]
    metric, top_token, best_label = map(np.array, zip(*expected, strict=True))
    np.testing.assert_allclose(outcomes.metric, metric, atol=1e-4)
    np.testing.assert_array_equal(outcomes.top_token, top_token)
    np.testing.assert_array_equal(outcomes.best_label, best_label)
    assert top_token.any() and not top_token.all()


def test_zero_ablation_matches_transformer_lens(gpt2, data):
    sets = json.loads((data / "zero_ablation.json").read_text()).values()
    names = Nodes(graph_of(gpt2.config)).names
    keep = [~np.isin(names, each["components"]) for each in sets]
    task = circuitjax.load_task(gpt2, data / "ioi16.csv", bos="always")
    outcomes = circuitjax.ablate(gpt2, task, keep)
    np.testing.assert_allclose(outcomes.metric, [each["logit_diff"] for each in sets], atol=2e-4)


def test_one_compilation_for_each_length_bucket_whatever_the_masks(monkeypatch):
    monkeypatch.setattr(
        Function, "fitted", lambda metric, *_: metric
    )  # It traces the metric alone.
    model, traces = tiny.model("llama"), []

    def counted(logits, correct, incorrect):
        traces.append(1)
        return logits[correct]

    short, long = tiny.task(7, lengths=(3, 20)), tiny.task(3, lengths=(40, 50))
    task = Task("two buckets", short.examples + long.examples)
    for count in (1, 3, 200):
        keep = np.random.default_rng(count).random((count, 10)) > 0.3
        circuitjax.ablate(model, task, keep, metric=counted, batch_size=4)
    assert len(traces) == 2


@pytest.mark.parametrize(("at_once", "expected"), [(1, [0, 1, 2, 3]), (2, [0, 0, 1, 3])])
def test_equal_masks_and_shared_lower_layers_are_not_run_again(monkeypatch, at_once, expected):
    model = tiny.retuned(tiny.model("llama", 4), host_threads=at_once)
    kernel, starts = tree_kernels.ablate_batch, []

    def spy(*arguments, **options):
        starts.append(int(arguments[5]))
        return kernel(*arguments, **options)

    monkeypatch.setattr(tree_kernels, "ablate_batch", spy)
    keep = np.ones((6, 4, 5), bool)
    keep[[0, 3], 2, 0] = keep[[1, 4], 3, 1] = keep[5, 1, 4] = False
    circuitjax.ablate(model, tiny.task(), keep.reshape(6, -1), batch_size=5)
    assert sorted(starts) == expected


def test_the_first_position_has_a_mean_of_its_own_and_padding_has_none():
    examples = Example((1, 3, 7), (1, 4, 7), (9, 9), (8,)), Example((5,), (6,), (9,), (8,))
    model = tiny.model("gpt2")
    pairs = Pairs(examples, built_in("logit_diff")).under("mean")
    found = means.constants(model, pairs, Nodes(graph_of(model.config)), "mean", 2)["mlp"]
    long, short = (circuitjax.forward(model, e.clean, cache="m*")["m*"][:, 0] for e in examples)
    np.testing.assert_allclose(found[:, 0], (long[:, 0] + short[:, 0]) / 2, atol=1e-5)
    np.testing.assert_allclose(found[:, 1], long[:, 1:].mean(1), atol=1e-5)


@pytest.mark.parametrize(
    ("logits", "sets", "right"),
    [
        ([2.0, 1.0, 0.0, 0.0], {}, (True, True)),
        ([1.0, 1.0, 0.0, 0.0], {}, (False, False)),
        ([1.0, 0.0, 1.0, 0.0], {}, (False, True)),
        ([0.0, 1.0, 2.0, 0.0], {"correct_set": (0, 2), "incorrect_set": (1,)}, (True, True)),
        ([1.0, 1.2, 1.0, 0.0], {"correct_set": (0, 2), "incorrect_set": (1,)}, (False, True)),
        ([0.0, 2.0, 1.0, 3.0], {"correct_set": (0, 2), "incorrect_set": (1,)}, (False, False)),
    ],
)
def test_ties_and_token_sets(logits, sets, right):
    asked = labels.LabelBatcher([Example((1,), (2,), (0,), (1,), **sets)], built_in("logit_diff"))
    ((_, batch),) = asked.batches([[0]])
    judged = jax.jit(labels.judge)(jnp.array([logits]), batch)
    assert (bool(judged[0][0]), bool(judged[1][0])) == right


@pytest.mark.parametrize(
    ("keep", "options", "message"),
    [
        (np.ones((1, 7), bool), {}, r"\(1, 7\).*10\] for nodes.*56\] for neurons"),
        (np.full((1, 10), 0.5), {}, "only True"),
        (np.ones((1, 10)), {"ablation": "median"}, "zero, mean, counterfactual"),
    ],
)
def test_bad_arguments_are_named(keep, options, message):
    with pytest.raises(circuitjax.InputError, match=message):
        circuitjax.ablate(tiny.model("llama"), tiny.task(), keep, **options)


def test_a_labels_tokens_take_the_later_tokens_mean_where_no_pair_feeds_an_answer():
    model, spans = tiny.model("gpt2"), ("a", "a", "b", "END")
    pairs = Pairs(
        [Example((1, 3, 7, 2), (1, 4, 7, 2), (9, 5), (8, 5), spans=spans)], built_in("logit_diff")
    )
    nodes = parts_of(graph_of(model.config), "node")
    by_span, whole = (
        means.constants(model, pairs.under(x), nodes, x, 1) for x in ("span_mean", "mean")
    )
    assert np.abs(whole["mlp"][:, 1]).min() > 0
    np.testing.assert_allclose(by_span["mlp"][:, -1], whole["mlp"][:, 1], atol=1e-6)


def test_prepared_batches_are_kept_only_within_their_budget(monkeypatch):
    """Most of a batch's bytes are here the distributions that KL compares with."""
    model = tiny.model("gpt2")
    pairs = Pairs.of(model, tiny.task(12, lengths=(5, 5)), "kl")
    patcher = Patcher(model, pairs, Nodes(graph_of(model.config)), "zero", batch_size=2)
    first, *later = patcher.batches()
    prepared = patcher.prepare_again(*first)
    budget = 2 * sum(x.nbytes for x in jax.tree.leaves((prepared[0].other, prepared[1])))
    monkeypatch.setattr("circuitjax.passes.patcher._RECENT_BYTES", budget)
    for count, batch in enumerate(later[:3], 2):
        patcher.prepare_again(*batch)
        assert (patcher.prepare_again(*first) is prepared) == (count <= 3)
