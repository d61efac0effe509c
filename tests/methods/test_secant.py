"""Secant scores against their plain definition, and the identities that make them a flow."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import circuitjax
from circuitjax.cli.main import main
from circuitjax.hardware import tuning
from circuitjax.methods.secant import Secant
from circuitjax.models import attention, layers
from circuitjax.models.block import MASKED
from circuitjax.models.rules import recorder
from circuitjax.passes.suffix import SuffixPass
from circuitjax.results import conservation, spot_checks
from circuitjax.tasks.task import Example, Task
from tests import made, tiny
from tests.methods.plain_secant import Secants

SPANS = "a", "a", "b", "c", "END"
PAIR = Example((7, 8, 9, 4, 2), (7, 8, 1, 5, 2), (3,), (6,), spans=SPANS)
TASK = Task("one", (PAIR,), spans=("a", "b", "c", "END"))
UNEQUAL = (
    Example((7, 8, 9, 4, 2), (7, 1, 5, 2), (3,), (6,), partners=(0, 1, 1, 2, 3)),
    Example((7, 9, 4, 2), (7, 8, 1, 5, 2), (3,), (6,), partners=(0, 2, 3, 4)),
)


@functools.cache
def model_of(family):
    return tiny.retuned(tiny.model(family), tiny.RECORDS[family])


def sharp(logits, correct, incorrect):
    return jax.nn.sigmoid(40 * (logits[correct] - logits[incorrect])) + logits.max()


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiny.CORE)
def test_edges_match_the_plain_secants(family):
    edges = circuitjax.attribute(model_of(family), TASK, level="edge")
    plain = Secants(model_of(family), PAIR)
    expected = plain.scores(plain.edges(edges.names))
    for kind in "qkv":
        assert np.abs(expected[np.strings.endswith(edges.names, f"<{kind}>")]).max() > 0.002
    assert edges.method == "secant"
    np.testing.assert_allclose(edges.mean, expected, atol=2e-5)
    assert abs(edges.conservation_error[0]) < 1e-5 < abs(edges.corrupted - edges.clean)[0]


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("family", "metric"), [("gpt2", "kl"), ("gemma2", "logprob"), ("llama", "prob_diff")]
)
def test_heads_and_neurons_match_under_each_metric(family, metric):
    scores = circuitjax.attribute(model_of(family), TASK, level="neuron", metric=metric)
    plain, expected = Secants(model_of(family), PAIR), []
    for layer in range(2):
        for head in range(4):
            source = f"a{layer}.h{head}->"
            expected.append(plain.moved_logits(lambda edge, x=source: edge.startswith(x)))
        expected += list(plain.neurons(layer))
    expected = plain.scores(np.array(expected), metric)
    np.testing.assert_allclose(scores.mean, expected, atol=1e-4 * np.abs(expected).max())
    assert abs(scores.conservation_error[0]) < 1e-4 * abs(scores.corrupted - scores.clean)[0]


@pytest.mark.parametrize("family", ["gpt2", "olmo2"])
def test_aligned_pairs_take_the_corrupted_run_at_the_partners(family):
    task = Task("unequal", UNEQUAL)
    edges = circuitjax.attribute(model_of(family), task, level="edge", per_example=True)
    for example, found in zip(UNEQUAL, edges.per_example, strict=True):
        plain = Secants(model_of(family), example)
        np.testing.assert_allclose(found, plain.scores(plain.edges(edges.names)), atol=2e-5)
    assert np.abs(edges.conservation_error).max() > 0.01


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_edges_by_span_match_and_the_links_share_out_each_readers_score(family):
    edges = circuitjax.attribute(model_of(family), TASK, level="edge", by="span")
    plain, here = Secants(model_of(family), PAIR), np.array(SPANS)[:, None] == "c"
    expected = plain.scores(plain.edges(edges.names, here))
    np.testing.assert_allclose(edges.at("c").mean, expected, atol=2e-5)
    for layer, head, kind in np.ndindex(2, 4, 3):
        into = np.strings.endswith(edges.names, f"->a{layer}.h{head}<{'qkv'[kind]}>")
        links = edges.between_spans[:, :, layer, head, kind].sum(1 if kind else 0)
        np.testing.assert_allclose(links, edges.by_span[:, into].sum(1), atol=2e-5)
    change = (edges.corrupted - edges.clean)[0]
    np.testing.assert_allclose(edges.stream_by_span.sum(0), [change] * 2, atol=2e-5)


def test_the_scores_are_a_flow_under_a_sharp_metric_and_swapping_the_prompts_negates_them():
    examples = tiny.task(count=4, answer_tokens=(1, 3)).examples
    swapped = [dataclasses.replace(x, clean=x.corrupted, corrupted=x.clean) for x in examples]
    task = Task("both", (*examples, *swapped))
    edges = circuitjax.attribute(
        model_of("qwen3"), task, level="edge", metric=sharp, per_example=True
    )
    change, rows = edges.corrupted - edges.clean, edges.per_example
    sources, readers = np.array([name.split("->") for name in edges.names]).T
    nodes = np.array([name.partition("<")[0] for name in readers])
    for end in sources == "input", readers == "logits":
        np.testing.assert_allclose(rows[:, end].sum(1), change, atol=1e-4)
    for node in set(sources) - {"input"}:
        out, into = (rows[:, each == node].sum(1) for each in (sources, nodes))
        np.testing.assert_allclose(out, into, atol=1e-4)
    assert np.abs(change).max() > 0.5
    np.testing.assert_allclose(rows[:4], -rows[4:], atol=1e-4)


def test_sets_of_answers_conserve():
    sets = {"correct_set": (3, 10, 11), "incorrect_set": (6, 12)}
    task = Task("sets", (dataclasses.replace(PAIR, **sets),), settings={"answer_sets": True})
    scores = circuitjax.attribute(model_of("gpt2"), task, metric="logprob")
    assert abs(scores.conservation_error[0]) < 1e-4 * abs(scores.corrupted - scores.clean)[0]


def mapped(name, function, a, b, changes):
    """What the rule's linear map of a step makes of `changes`."""
    seen = {}
    recorder(seen)(name, function, *b)
    step = functools.partial(Secant.rule.against(seen), name, function)
    return np.asarray(jax.jvp(step, tuple(a), tuple(changes))[1])


STEPS = {
    **{name: ("activation", function, 1) for name, function in layers.ACTIVATIONS.items()},
    "cap": ("cap", functools.partial(layers.soft_cap, cap=5.0), 1),
    "square": ("square", jnp.square, 1),
    "divisor": ("divisor", jax.lax.rsqrt, 1),
    "gate": ("gate", jnp.multiply, 2),
    "match": ("match", attention.match_keys, 2),
    "softmax": ("softmax", jax.nn.softmax, 1),
    "logsumexp": ("logsumexp", functools.partial(jax.nn.logsumexp, axis=-1), 1),
    "function": ("function", lambda x: jnp.sin(x).max(-1), 1),
}


@pytest.mark.parametrize("name", STEPS)
def test_each_rule_gives_its_steps_change_and_becomes_the_gradient_as_the_runs_meet(name):
    (kind, function, count), rng = STEPS[name], np.random.default_rng(0)
    shape = (count, 6, 8) if kind == "function" else (count, 3, 2, 8)
    for size in 0.1, 3, 30:
        a, direction, other = rng.standard_normal((3, *shape), np.float32)
        for distance in 0, 1e-7, 1e-5, 1e-3, 1e-2, 0.1, 2:
            ends = size * a, size * (a + np.float32(distance) * direction)
            first, second = np.abs(ends) + 0.01 * size if kind == "divisor" else ends
            before, after = np.asarray(function(*first)), np.asarray(function(*second))
            found = mapped(kind, function, first, second, second - first)
            limit = 1e-5 * (max(np.abs(before).max(), np.abs(after).max()) + size * (size > 1))
            np.testing.assert_allclose(found, after - before, atol=limit)
            if distance < 1e-6:
                expected = jax.jvp(function, tuple(first), tuple(other))[1]
                found = mapped(kind, function, first, second, other)
                np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4 * size)


def test_the_softmaxs_rule_holds_where_entries_underflow_or_are_unseen():
    a = np.array([[0, -300, MASKED, -1], [0, -2e4, MASKED, -200]], np.float32)
    b = np.array([[-300, 0, MASKED, -1], [-1, -3e4, MASKED, -150]], np.float32)
    found = mapped("softmax", jax.nn.softmax, [a], [b], [b - a])
    np.testing.assert_allclose(found, special.softmax(b, 1) - special.softmax(a, 1), atol=1e-6)
    unseen = np.where(a == MASKED, np.float32(1), 0)
    assert not mapped("softmax", jax.nn.softmax, [a], [b], [unseen]).any()


def test_a_run_that_rounding_has_spoiled_stops_with_the_remedy():
    model = tiny.retuned(tiny.model("gpt2", dtype="bfloat16"), tuning.ACCELERATOR)
    pairs = [dataclasses.replace(PAIR, corrupted=(7, 8, i, 5, 2)) for i in range(10, 18)]
    task = Task("eight", tuple(pairs))
    assert np.abs(circuitjax.attribute(model, task).conservation_error).max() < 0.1
    model.transformer.blocks.up.bias[...] += 300  # A token now moves a neuron by under one digit.
    with pytest.raises(circuitjax.InputError, match=r"Rounding has spoiled.*--dtype=float32"):
        circuitjax.attribute(model, task)


def test_few_pairs_and_pairs_that_change_nothing_are_not_stopped():
    ones = np.ones(8)
    conservation.check(ones[:7], ones[:7], ones[:7], "")
    conservation.check(1e-6 * ones, 5 * ones, (5 + 1e-6) * ones, "")
    with pytest.raises(circuitjax.InputError, match="by 60% of that change"):
        conservation.check(0.6 * ones, ones, 0 * ones, "")


@pytest.mark.parametrize(
    ("row", "line"),
    [("ab{},cd{}, x, y", "a test of the rounding, is"), ("ab{},c{}, x, y", "do not conserve")],
)
def test_the_command_stores_the_error_and_prints_a_line(row, line, tmp_path, capsys, monkeypatch):
    monkeypatch.undo()  # The report needs the audit.
    rows = ["clean,corrupted,correct,incorrect", *(row.format(i, i) for i in range(9))]
    (tmp_path / "pairs.csv").write_text("\n".join(rows))
    folder = tiny.save(tiny.hugging_face("gpt2"), tmp_path / "model")
    flags = f"--model={folder} --data={tmp_path}/pairs.csv --align=end --out={tmp_path}/run"
    main(["attribute", *flags.split()])
    assert line in capsys.readouterr().out and line in (tmp_path / "run/report.html").read_text()
    assert np.load(tmp_path / "run/scores.npz")["conservation_error"].shape == (9,)


def test_a_spot_check_judges_shares_by_rank():
    names, exact = np.array([f"a0.h{i}" for i in range(6)]), np.array([-3, -2, -1, 0.5, 1, 2])
    checked = {"checked": names, "checked_exact": exact, "checked_is_top": np.ones(6, bool)}
    scaled = made.scores("node", names, 5 * exact, method="secant", **checked)
    assert spot_checks.concern(scaled, by_rank=True) is None
    assert "6 of 6" in spot_checks.concern(scaled, by_rank=False)
    assert "rank correlation of secant's scores with those effects is 1.00" in spot_checks.finding(
        scaled, by_rank=True
    )
    swapped = dataclasses.replace(scaled, mean=exact[[5, 1, 2, 3, 4, 0]])
    assert "2 of 6" in spot_checks.concern(swapped, by_rank=True)


@pytest.mark.parametrize(
    ("name", "ablation", "expected"),
    [
        ("exact", "counterfactual", "secant"),
        ("learned", "counterfactual", "secant"),
        ("exact", "zero", "eap"),
        ("learned", "mean", "eap_ig"),
    ],
)
def test_other_methods_start_from_secants_where_there_is_a_corrupted_run(name, ablation, expected):
    assert circuitjax.Method(name, ablation=ablation).settings()["against"] == expected
    with pytest.raises(circuitjax.InputError, match="needs a corrupted run"):
        circuitjax.Method(name, ablation="zero", against="secant")


def test_a_reuse_study_uses_secants_unless_a_preset_repeats_the_paper():
    presets = None, "paper", "authors"
    methods = [circuitjax.ReuseSettings(preset=each).resolved().method for each in presets]
    assert methods == ["secant", "eap", "eap"]


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_prompt_that_pairs_share_is_run_once(family, monkeypatch):
    prompts = [(7, 8, first, 4, 2) for first in range(10, 16)]
    ends = (0, 1), (1, 0), (2, 3), (3, 4), (4, 5), (1, 5)
    pairs = [Example(prompts[a], prompts[b], (3 + a,), (20,), spans=SPANS) for a, b in ends]
    task, model = Task("chains", tuple(pairs * 2), spans=TASK.spans), model_of(family)
    with monkeypatch.context() as patch:
        patch.delattr(SuffixPass, "corrupted")
        edges = circuitjax.attribute(model, task, level="edge", per_example=True)
        nodes = circuitjax.attribute(model, task, by="span")
    for index in 0, 4:
        plain = Secants(model, pairs[index])
        expected = plain.scores(plain.edges(edges.names))
        np.testing.assert_allclose(edges.per_example[index], expected, atol=2e-5)
    apart = circuitjax.attribute(model, task, by="span", batch_size=2)
    np.testing.assert_allclose(nodes.per_example_by_span, apart.per_example_by_span, atol=2e-5)
    np.testing.assert_allclose(nodes.corrupted, apart.corrupted, atol=1e-5)
