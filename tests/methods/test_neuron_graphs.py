import collections
import dataclasses

import numpy as np
import pytest

import circuitjax
from circuitjax.api.explain import explain
from circuitjax.hardware import tuning
from circuitjax.methods.neuron_graphs import ablation, edges, promotion
from tests import tiny

pytestmark = [
    pytest.mark.oracle,
    pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning"),
]

TEXTS = [[5, 200, 31, 7, 99, 140], [17, 3, 250, 8], [42]]
EVERY_NEURON = 10**6


def loaded(family, folder):
    pytest.importorskip("torch")
    reference = tiny.hugging_face(family, layers=3)
    return reference, circuitjax.load_model(tiny.save(reference, folder))


@pytest.fixture(params=["up", "down"])
def direction(request, monkeypatch):
    monkeypatch.setattr(edges, "is_upward_cheaper", lambda *_: request.param == "up")


def assert_equals_hooks(graph, reference, top_n):
    from tests import graph_hooks

    prompt = reference, graph.token_ids.tolist(), graph.target_id
    value, expected = graph_hooks.attributions(*prompt)
    assert graph.target_value == pytest.approx(value, abs=1e-4)
    neurons = graph.names[graph.neuron >= 0].tolist()
    sizes = sorted(abs(x) for name, x in expected.items() if name.startswith("m"))[-top_n:]
    np.testing.assert_allclose(sorted(abs(expected[name]) for name in neurons), sizes, atol=1e-5)
    sources = np.flatnonzero(np.isin(graph.names, [*expected]))
    wanted = [expected[name] for name in graph.names[sources]]
    np.testing.assert_allclose(graph.attribution[sources], wanted, rtol=0, atol=1e-4)

    targets, matrix = np.flatnonzero(graph.layer >= 0), graph.matrix()
    rows = graph_hooks.edges(*prompt, graph.names[targets])
    from_rest = 0
    for target, (activation, weights) in zip(targets, rows, strict=True):
        assert graph.activation[target] == pytest.approx(activation, abs=1e-4)
        weights["rest"] = sum(weights[name] for name in weights.keys() - set(graph.names))
        wanted = [weights[name] for name in graph.names[:-1]]
        np.testing.assert_allclose(matrix[target, :-1], wanted, rtol=0, atol=1e-4)
        if weights["rest"]:
            from_rest += weights["rest"] * expected.get(graph.names[target], value) / activation
    # The graph has these two as remainders, and the hooks sum them from their parts.
    found = dict(zip(graph.names, graph.attribution, strict=True))
    assert (found["bias"], found["rest"]) == pytest.approx((expected["bias"], from_rest), abs=1e-4)

    for zeroed, found in [
        ((), graph.probability),
        (graph.ablated, graph.ablated_probability),
        (graph.random, graph.random_probability),
    ]:
        assert found == pytest.approx(graph_hooks.probability(*prompt, zeroed), rel=1e-4)


@pytest.mark.parametrize("family", tiny.CORE)
def test_the_whole_graph_is_conserved_and_equals_hooks(family, tmp_path):
    reference, model = loaded(family, tmp_path)
    (graph,) = explain(model, TEXTS[:1], top_n=EVERY_NEURON, progress=False)
    assert (graph.neuron >= 0).sum() == 3 * 6 * model.config.d_mlp
    matrix, is_rest = graph.matrix().astype(float), graph.names == "rest"
    matrix[:, is_rest] = 0  # It is a remainder, with which any weights would add up.
    is_target = graph.layer >= 0
    np.testing.assert_allclose(matrix.sum(1)[is_target], graph.activation[is_target], atol=1e-4)
    gradient = graph.attribution / graph.activation
    np.testing.assert_allclose((gradient @ matrix)[:-1], graph.attribution[:-1], atol=1e-4)
    if family in ("qwen3", "olmo2"):  # They have no biases.
        assert graph.attribution[:6].sum() == pytest.approx(graph.target_value, abs=1e-4)
    assert_equals_hooks(graph, reference, EVERY_NEURON)


@pytest.mark.parametrize("family", ["gpt_neox", "gemma2"])
def test_edges_from_either_end_equal_hooks_in_a_mixed_batch(family, record, direction, tmp_path):
    reference, model = loaded(family, tmp_path)
    model, how = tiny.retuned(model, record), {"top_n": 90, "num_ablated": 4, "progress": False}
    graphs = explain(model, TEXTS, target=[None, 9, None], **how)
    assert graphs[1].target_id == 9
    for graph in graphs:
        assert_equals_hooks(graph, reference, 90)


def test_nodes_that_share_a_span_in_a_long_prompt_equal_hooks(direction, tmp_path):
    reference, model = loaded("qwen2", tmp_path)
    tokens = np.random.default_rng(0).integers(0, 256, 150).tolist()
    for graph in explain(model, [tokens, tokens[:141]], top_n=10, progress=False):
        assert_equals_hooks(graph, reference, 10)


def test_the_end_that_takes_fewer_rows_is_carried():
    def ends(length):  # A hundred neurons at the last position, half way up twelve layers.
        index = np.arange(length + 100)
        layers, rows = np.r_[[12] * length, [6] * 100], np.r_[length:0:-1, [1] * 100]
        sources = edges.Carried(index, layers, rows, length)
        targets = edges.Carried(index[:100], layers[length:], np.full(100, length), length)
        return [sources], [targets]

    assert edges.is_upward_cheaper(*ends(10)) and not edges.is_upward_cheaper(*ends(1000))


@pytest.mark.parametrize(
    ("family", "record"), [("gpt2", tuning.CPU), ("gemma2", tuning.ACCELERATOR)]
)
def test_bfloat16_is_near_float32(family, record, direction):
    text, top_n = TEXTS[0], 60
    narrow, wide = tiny.retuned(tiny.model(family, dtype="bfloat16"), record), tiny.model(family)
    (exact,) = explain(wide, [text], top_n=top_n, progress=False)
    (graph,) = explain(narrow, [text], target=exact.target_id, top_n=top_n, progress=False)
    names, *places = np.intersect1d(graph.names, exact.names, return_indices=True)
    assert len(names) >= len(exact.names) - top_n / 4
    ours, theirs = (each[names != "rest"] for each in places)
    for found, expected in [
        (graph.attribution[ours], exact.attribution[theirs]),
        (graph.matrix()[np.ix_(ours, ours)], exact.matrix()[np.ix_(theirs, theirs)]),
    ]:
        assert 0 < np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def test_random_neurons_match_the_ablated_ones_in_number_and_place():
    (graph,) = explain(tiny.model("gpt2"), TEXTS[:1], top_n=60, num_ablated=12, progress=False)

    def places(names):
        return collections.Counter((name[:2], name.partition("@")[2]) for name in names)

    assert graph.ablated.tolist() == graph.top(12) and len(set(graph.random)) == 12
    assert places(graph.random) == places(graph.ablated) and not {*graph.random} & {*graph.ablated}
    assert not any(name.endswith("@0") for name in graph.ablated)
    crowded = np.array([[0, 1, 0], [0, 1, 2], [0, 1, 3]])
    drawn = set(ablation.matched_random(crowded, 5, np.random.default_rng(0))[:, 2])
    assert len(drawn) == 3 and {1, 4} < drawn


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_promoted_tokens_are_the_extremes_of_the_neurons_logits(family, tmp_path):
    reference, model = loaded(family, tmp_path)
    weights = {name: x.numpy() for name, x in reference.state_dict().items()}
    if family == "gpt2":
        row = weights["transformer.h.1.mlp.c_proj.weight"][7]
        row = (row - row.mean()) * weights["transformer.ln_f.weight"]
    else:
        row = weights["model.layers.1.mlp.down_proj.weight"][:, 7]
        row = row * (1 + weights["model.layers.1.post_feedforward_layernorm.weight"])
        row = row * (1 + weights["model.norm.weight"])
    order = np.argsort(weights["lm_head.weight"][:257] @ row)  # The last rows are no token's.
    found = promotion.extreme_tokens(model, np.array([[0, 0], [1, 7]]))[1]
    np.testing.assert_array_equal(found, [order[::-1][:5], order[:5]])


def test_weights_that_are_not_finite_are_refused():
    model = tiny.model("gpt2")
    net = model.transformer.retuned(tuning.CPU)
    net.blocks.up.weight[...] = net.blocks.up.weight[...].at[0, 0, 0].set(np.nan)
    with pytest.raises(circuitjax.InputError, match="not finite"):
        explain(dataclasses.replace(model, transformer=net), TEXTS[:1], top_n=60, progress=False)
