"""Circuits by place under `patch`, `ablate`, `evaluate` and `path_patch`, against plain models."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from scipy import special

import circuitjax
from circuitjax import Circuit, InputError, ablate, attribute, evaluate, patch, path_patch
from tests import place_oracles, span_task, tiny
from tests.methods.test_places import PLACES, TASK, both

pytestmark = pytest.mark.accept("scored_pairs")


def by_token(example, keep_PE, places=PLACES):
    here_TP = place_oracles.at_places(example, places, example.correct[:-1]).T
    if "ANSWER" not in places:  # Answer tokens then go with the prompt's last.
        here_TP[len(example.clean) :] = here_TP[len(example.clean) - 1]
    return here_TP @ keep_PE > 0


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("family", "level", "ablation"),
    [
        ("gpt2", "node", "counterfactual"),
        ("gemma2", "neuron", "counterfactual"),
        ("gpt_neox", "node", "span_mean"),
        ("olmo2", "node", "corrupted_span_mean"),
        ("qwen2", "neuron", "corrupted_span_mean"),
    ],
)
def test_masks_by_span_match_hooks(family, level, ablation, tmp_path):
    model, reference = both(family, tmp_path)
    size = 2 * (5 if level == "node" else 28)
    keep = np.random.default_rng(0).random((3, 5, size)) < 0.6
    means = None
    if ablation != "counterfactual":
        means = place_oracles.span_means(reference, TASK.examples, level, "corrupted" in ablation)
    expected = [
        [
            place_oracles.patched(reference, e, by_token(e, each), level, means)
            for e in TASK.examples
        ]
        for each in keep
    ]
    options = {"ablation": ablation, "by": "span", "batch_size": 3}
    np.testing.assert_allclose(patch(model, TASK, keep, **options), expected, atol=2e-4)
    np.testing.assert_allclose(ablate(model, TASK, keep, **options).metric, expected, atol=2e-4)


@pytest.mark.oracle
def test_hand_made_circuits_may_mix_spans_and_positions_from_either_end(tmp_path):
    model, reference = both("llama", tmp_path)
    circuits = [
        Circuit.from_names(model, ["m*", "a0.h1@A", "a0.*@3", "a1.h0@-1", "a1.h3@END"]),
        Circuit.from_names(model, "a*"),
        Circuit.from_names(model, ["m0@B", "a1.*"]),
    ]
    places, keep = [*PLACES[:4], "unused", "3", "-1"], np.zeros((3, 7, 10), bool)
    keep[0, :, [4, 9]] = keep[0, 1, 1] = keep[0, 5, :4] = keep[0, 6, 5] = keep[0, 3, 8] = True
    keep[1, :, :4] = keep[1:, :, 5:9] = keep[2, 2, 4] = True
    expected = [
        [place_oracles.patched(reference, e, by_token(e, x, places), "node") for e in TASK.examples]
        for x in keep
    ]
    found = ablate(model, TASK, circuits, ablation="counterfactual").metric
    np.testing.assert_allclose(found, expected, atol=2e-4)
    np.testing.assert_allclose(patch(model, TASK, circuits[0]), expected[0], atol=2e-4)


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiny.CORE)
def test_a_circuit_of_edges_and_links_matches_the_plain_model(family):
    model, task = tiny.retuned(tiny.model(family), tiny.RECORDS[family]), TASK
    circuit = Circuit.from_names(model, ["*@B->END", "*@ANSWER"], task)
    kept = np.random.default_rng(1).random(len(circuit.kept))
    is_link = np.array(["->" in name.partition("@")[2] for name in circuit.names])
    circuit = dataclasses.replace(circuit, kept=kept < np.where(is_link, 0.25, 0.8))
    names, expected = set(circuit.names[circuit.kept]), []
    for example in task.examples:
        plain = place_oracles.Edges(model, example)
        spans = (*example.spans, *["ANSWER"] * len(plain.fed))

        def share(edge, spans=spans):
            return np.array([[f"{edge}@{span}" not in names] for span in spans])

        def change_z(layer, head, z, qkv, spans=spans, plain=plain):
            (q, k, v), (other_q, other_k, other_v) = qkv, plain.corrupted_qkv[layer.index, head]
            own = special.softmax(layer.logits(q, k), axis=1)
            other = special.softmax(layer.logits(other_q, other_k), axis=1)
            letters = span_task.CORRUPTED_SPANS[plain.example.row]
            other_spans = np.array([*span_task.span_names(letters), *["ANSWER"] * len(plain.fed)])
            for (t, partner), source in itertools.product(enumerate(plain.partners), PLACES):
                link = {f"a{layer.index}.h{head}<{x}>@{source}->{spans[t]}" for x in "qkv"}
                if source != spans[t] and not link & names:
                    z[t] -= (own[t] * (np.array(spans) == source)) @ v
                    z[t] += (other[partner] * (other_spans == source)) @ other_v
            return z

        expected.append(plain.metric(share, change_z))
    np.testing.assert_allclose(patch(model, task, circuit), expected, atol=2e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_unequal_pairs_run_from_the_corrupted_metric_to_the_clean_one(family):
    model = tiny.model(family)
    scores = attribute(model, TASK, level="edge", by="span")
    circuit = Circuit.of(scores)
    np.testing.assert_allclose(patch(model, TASK, circuit), scores.corrupted, atol=1e-4)
    np.testing.assert_allclose(patch(model, TASK, circuit.keeping("*")), scores.clean, atol=1e-4)


@pytest.mark.parametrize("level", ["node", "edge"])
def test_scores_by_place_are_the_gradient_in_the_mask(level):
    model = tiny.model("qwen3")
    scores = attribute(model, TASK, level=level, by="position", method="eap")
    full = np.ones_like(scores.by_span)
    gradient = jax.grad(lambda keep: patch(model, TASK, keep, by="position").mean())(full)
    np.testing.assert_allclose(-gradient, scores.by_span, atol=2e-5)


@pytest.mark.parametrize("ablation", ["counterfactual", "zero"])
def test_one_span_gives_the_circuits_that_have_no_places(ablation):
    model, task = tiny.model("gpt2"), tiny.task()
    examples = [dataclasses.replace(e, spans=("all",) * len(e.clean)) for e in task.examples]
    task = dataclasses.replace(task, examples=tuple(examples))
    curves = [
        evaluate(model, task, attribute(model, task, level="edge", by=by), ablation=ablation).curve
        for by in (None, "span")
    ]
    np.testing.assert_allclose(curves[1]["value"], curves[0]["value"], atol=1e-4)
    assert curves[1]["kept"].tolist() == curves[0]["kept"].tolist()


def test_a_links_mean_is_its_own_share_where_there_is_one_example_and_one_token_a_span():
    model, example = tiny.model("llama"), TASK.examples[3]
    example = dataclasses.replace(example, spans=("first", *example.spans[1:]), partners=())
    task = dataclasses.replace(TASK, examples=(example,))
    circuit = Circuit.of(attribute(model, task, level="edge", by="span"))
    circuit = dataclasses.replace(
        circuit, kept=np.random.default_rng(0).random(len(circuit.kept)) < 0.5
    )
    intact = patch(model, task, dataclasses.replace(circuit, kept=np.ones_like(circuit.kept)))
    counterfactual = patch(model, task, circuit)
    assert abs(counterfactual - intact) > 0.01
    for ablation, expected in ("span_mean", intact), ("corrupted_span_mean", counterfactual):
        np.testing.assert_allclose(
            patch(model, task, circuit, ablation=ablation), expected, atol=1e-4
        )
    with pytest.raises(InputError, match="Use the ablation span_mean"):
        patch(model, task, circuit, ablation="mean")


def test_held_out_prompts_may_be_longer_than_the_scored_ones(tmp_path):
    model = tiny.model("gpt2")
    task = dataclasses.replace(TASK, examples=TASK.examples[3:], held_out=TASK.examples[:2])
    scores = attribute(model, task, level="edge", by="position")
    found = evaluate(model, task, scores, top_n=40, greedy=True, ablation="zero", out=tmp_path)
    held_out = attribute(model, dataclasses.replace(task, examples=task.held_out))
    assert found.summary["clean"] == pytest.approx(held_out.clean.mean(), abs=1e-5)
    assert found.circuit.places == (*scores.spans, "OTHER")
    loaded = Circuit.load(tmp_path / "circuit.json")
    assert loaded.names[loaded.kept].tolist() == found.circuit.names[found.circuit.kept].tolist()


def test_tokens_that_a_scored_circuit_does_not_cover_give_a_warning():
    model = tiny.model("gpt2")
    scores = attribute(model, dataclasses.replace(TASK, examples=TASK.examples[3:]), by="position")
    with pytest.warns(circuitjax.InputWarning, match="in none of the circuit's places"):
        ablate(model, TASK, Circuit.of(scores).keeping("*"))


@pytest.mark.oracle
def test_path_patching_changes_only_what_the_receivers_see():
    model = tiny.model("gemma2")
    plain = [place_oracles.Edges(model, example) for example in TASK.examples]

    def effects(*edges, span=None):
        def effect(each):
            spans = (*each.example.spans, *["ANSWER"] * len(each.fed))
            here_T1 = np.array([[span in (None, own)] for own in spans])
            return each.metric(lambda edge: here_T1 * (edge in edges)) - each.metric()

        return [effect(each) for each in plain]

    found = path_patch(model, TASK, ["a0.h1", "m*", "input@A"], ["a1.h2", "m1"])
    assert found.names.tolist() == ["a0.h1", "m0", "input@A"]
    readers = "a1.h2<q>", "a1.h2<k>", "a1.h2<v>", "m1"
    for column, (sender, span) in enumerate([("a0.h1", None), ("m0", None), ("input", "A")]):
        expected = effects(*(f"{sender}->{reader}" for reader in readers), span=span)
        np.testing.assert_allclose(found.per_example[:, column], expected, atol=1e-4)
    overlapping = path_patch(model, TASK, ["m0@-1", "m0@END", "a0.h1@3"], ["a1.h2", "m1"])
    assert overlapping["m0@-1"] == overlapping["m0@END"] != 0
    method = circuitjax.Method("path", senders="a0.h1, m*", receivers="a1.h2,m1")
    np.testing.assert_allclose(
        attribute(model, TASK, method=method).mean, found.mean[:2], atol=1e-6
    )
    joint = path_patch(model, TASK, "a0.*", "a1.h0<k>@B", together=True)
    expected = effects(*(f"a0.h{head}->a1.h0<k>" for head in range(4)), span="B")
    assert joint["together"] == pytest.approx(np.mean(expected), abs=1e-5) and any(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: path_patch(m, TASK, "m1", "a0.h0"), "No sender has an edge"),
        (lambda m: path_patch(m, TASK, "m0@A", "m1@B"), "the same one"),
        (lambda m: path_patch(m, TASK, "m9", "logits"), "has no node 'm9'"),
        (lambda m: path_patch(m, TASK, "m0.e1", "logits"), "m0.e1 is a part of an MLP"),
        (lambda m: path_patch(m, TASK, "m0", "logit"), "Did you mean logits"),
        (lambda m: patch(m, TASK, Circuit.from_names(m, "m0@ENDE")), "Did you mean END"),
        (lambda m: patch(m, TASK, Circuit.from_names(m, "m0@7")), "the longest has 7 tokens"),
        (lambda m: patch(m, tiny.task(), Circuit.from_names(m, "m0@S2")), "needs named spans"),
        (lambda m: patch(m, TASK, np.ones((4, 10)), by="span"), r"\[\.\.\., 5, 10\] for nodes"),
        (lambda m: ablate(m, TASK, np.ones((1, 5, 10))), "an axis of places"),
        (lambda m: ablate(m, tiny.task(), np.ones((1, 10)), ablation="span_mean"), "named spans"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call(tiny.model("gpt2"))


def test_prompts_of_unequal_length_need_partners():
    example = dataclasses.replace(TASK.examples[1], partners=())
    with pytest.raises(InputError, match="row 2 differ in length"):
        circuitjax.attribute(tiny.model("gpt2"), dataclasses.replace(TASK, examples=(example,)))
