"""The node- and edge-masked passes, against the reference values and passes with no shortcut."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from scipy import special

import circuitjax
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges, parts_of
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.sweep import sweep
from circuitjax.runs.workspace import Workspace
from tests import numpy_model, oracles, tiny

TASK, ROWS = tiny.task(count=4), np.arange(4)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def plain_logits(model, keep_E):
    """[examples, V], by the NumPy model."""
    names = parts_of(graph_of(model.config), "edge").names
    return numpy_model.circuit_logits(model, TASK.examples, names)(keep_E)


def plain_differences(model, keep_E):
    correct, incorrect = np.array([(e.correct[0], e.incorrect[0]) for e in TASK.examples]).T
    logits = plain_logits(model, keep_E)
    return logits[ROWS, correct] - logits[ROWS, incorrect]


def test_circuits_match_eap_ig_on_gpt2(gpt2, data):
    task = circuitjax.load_task(gpt2, data / "ioi16.csv", bos="always")
    expected = json.loads((data / "circuit_metrics.json").read_text())
    masks = np.load(data / "circuit_masks.npz")
    keep = [np.ones(32_491), np.zeros(32_491), *(masks[name] for name in expected["circuits"])]
    rows = [expected["clean"], expected["corrupted"], *expected["circuits"].values()]
    found = circuitjax.patch(gpt2, task, np.stack(keep))
    np.testing.assert_allclose(found, [row["logit_diff"] for row in rows], atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", tiny.CORE)
def test_values_and_gradients_match_the_plain_pass(family, rng):
    model = tiny.model(family, layers=3)
    keep, weights = (
        rng.random(graph_of(model.config).n_edges, np.float32),
        rng.random(4, np.float32),
    )
    found, back = jax.vjp(lambda keep: circuitjax.patch(model, TASK, keep, batch_size=2), keep)
    np.testing.assert_allclose(found, plain_differences(model, keep), atol=1e-4)
    assert np.abs(slopes := back(weights)[0]).max() > 0.01
    for direction in 1e-5 * rng.normal(size=(3, len(keep))):
        up, down = (plain_differences(model, keep + sign * direction) for sign in (1, -1))
        assert slopes @ direction == pytest.approx(weights @ (up - down) / 2, abs=1e-9)


@pytest.mark.parametrize(("level", "shared_kv"), [("edge", False), ("edge", True), ("node", False)])
def test_the_gradient_at_the_full_circuit_is_minus_the_eap_score(level, shared_kv):
    model = tiny.model("qwen3", layers=3)
    graph = graph_of(model.config, shared_kv=shared_kv)
    full = np.ones(
        (graph.n_sources, graph.n_readers) if level == "edge" else parts_of(graph, level).size
    )
    found = jax.grad(lambda keep: circuitjax.patch(model, TASK, keep, shared_kv=shared_kv).mean())(
        full
    )
    scores = circuitjax.attribute(model, TASK, level=level, shared_kv=shared_kv, method="eap").mean
    np.testing.assert_allclose(found[graph.edges] if level == "edge" else found, -scores, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("ablation", ["zero", "mean", "counterfactual"])
@pytest.mark.oracle
def test_removing_nodes_or_all_their_edges_matches_hooks(family, ablation, tmp_path):
    reference = tiny.hugging_face(family)
    model = circuitjax.load_model(tiny.save(reference, tmp_path))
    nodes = np.array([1, 0, 1, 0, 1, 0, 1, 1, 1, 0], bool)
    expected = oracles.ablated(reference.double(), TASK.examples, nodes, ablation)[0]
    for keep in (nodes, np.append(True, nodes)[graph_of(model.config).edges[0]]):
        found = circuitjax.patch(model, TASK, keep, ablation=ablation)
        np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("ablation", ["zero", "mean"])
def test_a_removed_input_loses_its_token_and_keeps_its_position(ablation):
    model = tiny.model("gpt2")
    net, keep = model.transformer, graph_of(model.config).edges[0] > 0
    rows = [np.asarray(net.embedding[...])[list(e.clean)] for e in TASK.examples]
    first, later = np.mean([x[0] for x in rows], 0), np.concatenate([x[1:] for x in rows]).mean(0)
    expected = []
    for e in TASK.examples:
        mean = np.stack([first, *[later] * (len(e.clean) - 1)])
        resid = net.positions[: len(e.clean)] + (mean if ablation == "mean" else 0)
        logits = net.logits(net.layer(1)(net.layer(0)(resid))[-1])
        expected.append(logits[e.correct[0]] - logits[e.incorrect[0]])
    found = jax.jit(lambda keep: circuitjax.patch(model, TASK, keep, ablation=ablation))(keep)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_kl_and_a_sweep_that_restarts_from_upper_layers(rng):
    model = tiny.model("llama", layers=3)
    size = graph_of(model.config).n_edges
    masks = [np.ones(size, bool)]
    for start in (0, size // 2, size - 5, size, size // 8):
        masks.append(np.append(masks[-1][:start], rng.random(size - start) < 0.7))
    patcher = Patcher(
        model,
        Pairs.of(model, TASK, "kl"),
        Edges(graph_of(model.config)),
        "counterfactual",
        batch_size=3,
    )
    found = Workspace().run(sweep("", patcher, masks.__getitem__, len(masks)))["values"]
    probs = special.softmax([np.float64(plain_logits(model, keep)) for keep in masks], axis=-1)
    assert found[1:].min() > 1e-4
    np.testing.assert_allclose(found, special.rel_entr(probs[0], probs).sum(-1), atol=1e-5)


def test_bfloat16_is_near_float32(rng):
    models = [tiny.model("llama", dtype=dtype) for dtype in ("float32", "bfloat16")]
    keep = rng.random(graph_of(models[0].config).n_edges, np.float32)
    wide, narrow = (
        jax.grad(lambda k, m=m: circuitjax.patch(m, TASK, k).sum())(keep) for m in models
    )
    np.testing.assert_allclose(narrow, wide, atol=0.05 * np.abs(wide).max())


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(circuitjax.InputError, match=r"shape \(3, 7\).*\[\.\.\., 11, 27\]"):
        circuitjax.patch(tiny.model("gpt2"), TASK, np.ones((3, 7)))


@pytest.mark.parametrize("ablation", ["counterfactual", "mean"])
def test_ablating_a_nodes_edges_is_ablating_the_node(ablation, rng):
    model, task = tiny.model("llama"), tiny.task(6, answer_tokens=(1, 2))
    likeliest = circuitjax.forward(model, [x.clean for x in task.examples]).logits.argsort()[
        :, ::-1
    ]
    first, second, third, *others = task.examples
    top = likeliest[:, :3].tolist()
    examples = (
        dataclasses.replace(first, correct=(top[0][0],), incorrect=(top[0][1],)),
        dataclasses.replace(second, correct=(top[1][1],), incorrect=(top[1][2],)),
        dataclasses.replace(third, correct_set=(*third.correct[:1], top[2][0]), incorrect_set=(1,)),
        *others,
    )
    task = dataclasses.replace(task, examples=examples)
    nodes = np.vstack([np.ones(10, bool), rng.random((3, 10)) > 0.3])
    edges = np.pad(nodes, ((0, 0), (1, 0)), constant_values=True)[
        :, graph_of(model.config).edges[0]
    ]
    expected, found = (circuitjax.ablate(model, task, x, ablation=ablation) for x in (nodes, edges))
    assert expected.top_token[0, :2].tolist() == [True, False] and expected.best_label[0, :2].all()
    np.testing.assert_allclose(found.metric, expected.metric, atol=1e-4)
    np.testing.assert_array_equal(found.top_token, expected.top_token)
    np.testing.assert_array_equal(found.best_label, expected.best_label)


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2", "qwen3"])
def test_sparse_circuits_whose_nodes_are_skipped_match_the_plain_pass(family, rng, monkeypatch):
    model = tiny.model(family, layers=3)
    keep = rng.random((4, graph_of(model.config).n_edges)) < [[0.02], [0.08], [0.3], [0.9]]
    found = circuitjax.ablate(model, TASK, keep, level="edge", ablation="counterfactual")
    expected = [plain_differences(model, each.astype(float)) for each in keep]
    np.testing.assert_allclose(found.metric, expected, atol=1e-4)
    np.testing.assert_array_equal(found.best_label, np.array(expected) > 0)
    monkeypatch.setattr("circuitjax.passes.verdicts._HELD_FINAL_BYTES", 1)
    apart = circuitjax.ablate(model, TASK, keep, level="edge", ablation="counterfactual")
    np.testing.assert_allclose(apart.metric, expected, atol=1e-4)
    np.testing.assert_array_equal(apart.best_label, found.best_label)
