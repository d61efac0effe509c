"""Backward rules in every family, against finite differences of a NumPy model that follows them."""

import jax
import numpy as np
import pytest

import circuitjax
from circuitjax.hardware import tuning
from circuitjax.methods.relp import Relp
from circuitjax.models import layers
from circuitjax.parts.graph import graph_of
from circuitjax.requests import method as table
from circuitjax.tasks.task import Example, Task
from tests import numpy_model, tiny

EXAMPLE = Example((7, 8, 9, 4, 2), (7, 8, 1, 5, 2), (3,), (6,))
TASK = Task("one", (EXAMPLE,))


def plain_edge_scores(model, names, method):
    rules, step = numpy_model.Rules(method), 1e-7
    other = numpy_model.Model(model).patch_edges(EXAMPLE.corrupted, lambda edge: 0)[1]
    linear = numpy_model.Model(model, rules)
    linear.patch_edges(EXAMPLE.clean, lambda edge: 0)

    def metric(name, moved):
        rules.rewind()
        logits = linear.patch_edges(EXAMPLE.clean, lambda edge: moved * (edge == name), other)[0]
        return logits[3] - logits[6]

    return (np.array([metric(name, step) for name in names]) - metric("", 0)) / step


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiny.CORE)
def test_edges_match_the_plain_rules_and_sum_to_nodes(family):
    model = tiny.retuned(tiny.model(family), tiny.RECORDS[family])
    edges = circuitjax.attribute(model, TASK, level="edge", method="relp")
    expected = plain_edge_scores(model, edges.names, "relp")
    for kind in "qkv":
        assert np.abs(expected[np.strings.endswith(edges.names, f"<{kind}>")]).max() > 0.003
    np.testing.assert_allclose(edges.mean, expected, atol=1e-4)
    nodes = circuitjax.attribute(model, TASK, method="relp")
    sums = np.bincount(graph_of(model.config).edges[0], expected)[1:]
    np.testing.assert_allclose(nodes.mean, sums, atol=1e-4)


@pytest.mark.oracle
@pytest.mark.parametrize(("family", "method"), tiny.families_with("gim", "attnlrp"))
def test_the_rules_of_attention_match_their_plain_definition(family, method):
    record = tuning.ACCELERATOR if method == "gim" else tuning.CPU
    model = tiny.retuned(tiny.model(family), record)
    edges = circuitjax.attribute(model, TASK, level="edge", method=method)
    expected = plain_edge_scores(model, edges.names, method)
    for kind in "qkv":
        assert np.abs(expected[np.strings.endswith(edges.names, f"<{kind}>")]).max() > 3e-4
    np.testing.assert_allclose(edges.mean, expected, atol=2e-5)


def test_no_value_changes_and_the_model_keeps_its_own_gradient():
    model, task = tiny.model("llama"), tiny.task()
    before, relp, after = (
        circuitjax.attribute(model, task, method=m) for m in ("eap", "relp", "eap")
    )
    np.testing.assert_allclose(relp.clean, before.clean, atol=1e-6)
    np.testing.assert_array_equal(after.mean, before.mean)
    assert np.abs(relp.mean - before.mean).max() > 0.01


def test_a_neurons_own_score_is_not_halved():
    model, task = tiny.model("llama"), tiny.task()
    nodes = circuitjax.attribute(model, task, method="relp")
    neurons = circuitjax.attribute(model, task, method="relp", level="neuron")
    sums = neurons.mean.reshape(2, -1)[:, 4:].sum(1)
    np.testing.assert_allclose(sums, [nodes["m0"], nodes["m1"]], atol=1e-5)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "silu"])
def test_the_identity_rules_slope_is_the_activation_over_its_input(activation):
    x = np.array([-3, -0.5, 0.25, 2], np.float32)
    function = layers.ACTIVATIONS[activation]
    slopes = jax.grad(lambda x: Relp.rule("mlp.activation", function, x).sum())
    np.testing.assert_allclose(slopes(x), function(x) / x, atol=1e-6)
    assert slopes(np.zeros(1, np.float32)) == (0 if activation == "relu" else 0.5)


@pytest.mark.parametrize("ablation", ["counterfactual", "zero"])
def test_exact_patching_can_be_compared_with_it(ablation):
    model, task = tiny.model("gpt2"), tiny.task()
    relp, eap = (
        circuitjax.attribute(
            model, task, method=circuitjax.Method("exact", against=m, ablation=ablation)
        )
        for m in ("relp", "eap")
    )
    assert relp.estimate_method == "relp" and np.abs(relp.estimate - eap.estimate).max() > 0.01
    np.testing.assert_array_equal(relp.mean, eap.mean)


def test_kl_is_refused():
    with pytest.raises(circuitjax.InputError, match="relp cannot use the metric kl"):
        circuitjax.attribute(tiny.model("gpt2"), TASK, method="relp", metric="kl")


def test_a_row_without_its_file_never_runs_another_method(monkeypatch):
    monkeypatch.setitem(
        table.METHODS, "atp", table.MethodRow("atp:Atp", "a new method", "its meaning")
    )
    with pytest.raises(ImportError, match="atp"):
        circuitjax.attribute(tiny.model("gpt2"), TASK, method="atp")
