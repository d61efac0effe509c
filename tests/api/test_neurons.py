"""Neurons work wherever nodes do."""

import dataclasses

import jax
import numpy as np
import pytest

import circuitjax
from circuitjax import Circuit, Method, Scores
from circuitjax.cli.main import main
from tests import oracles, tiny

pytestmark = pytest.mark.accept("scored_pairs")

TASK = tiny.task(count=4)


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("ablation", ["zero", "mean", "counterfactual"])
def test_patching_neurons_matches_hooks(family, ablation, tmp_path):
    reference = tiny.hugging_face(family)
    model = circuitjax.load_model(tiny.save(reference, tmp_path))
    keep = np.random.default_rng(0).random(2 * (4 + model.config.d_mlp)) > 0.3
    expected = oracles.ablated(reference.double(), TASK.examples, keep, ablation, "neuron")[0]
    found = circuitjax.patch(model, TASK, keep, ablation=ablation)
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_the_gradient_at_the_full_circuit_is_minus_the_eap_score():
    model = tiny.model("llama")
    scores = circuitjax.attribute(model, TASK, level="neuron", method="eap").mean
    found = jax.grad(lambda keep: circuitjax.patch(model, TASK, keep).mean())(np.ones(56))
    np.testing.assert_allclose(found, -scores, atol=1e-5)


def test_a_level_tells_neurons_from_as_many_edges():
    model = tiny.model("llama", layers=1, intermediate_size=19)  # 23 of each.
    keep = np.random.default_rng(0).random(23) > 0.3
    default, edges, neurons = (
        circuitjax.patch(model, TASK, keep, ablation="zero", level=level)
        for level in (None, "edge", "neuron")
    )
    np.testing.assert_array_equal(default, edges)
    np.testing.assert_allclose(neurons, circuitjax.ablate(model, TASK, [keep]).metric[0], atol=1e-5)
    assert np.abs(neurons - edges).max() > 0.01


def test_a_circuit_of_neurons_is_selected_evaluated_saved_and_loaded(tmp_path):
    model = tiny.model("llama")
    scores = circuitjax.attribute(model, TASK, level="neuron")
    # On this example the model beats the empty circuit, as a report's finding needs.
    task = dataclasses.replace(TASK, examples=TASK.examples[:1])
    found = circuitjax.evaluate(model, task, scores, top_n=20, out=tmp_path / "run")
    circuit = found.circuit
    assert set(circuit.names[circuit.kept]) == set(scores.top(20))
    expected = circuitjax.ablate(
        model, task, [circuit.kept], ablation="counterfactual"
    ).metric.mean()
    assert found.summary["circuit"]["metric"] == pytest.approx(expected, abs=1e-5)
    loaded = Circuit.load(tmp_path / "run/circuit.json")
    assert (loaded.level, loaded.shape) == ("neuron", circuit.shape)
    np.testing.assert_array_equal(loaded.kept, circuit.kept)
    np.testing.assert_array_equal(loaded.scores, circuit.scores)
    main(["report", str(tmp_path / "run")])
    assert "20 of 56 neurons" in (tmp_path / "run/report.html").read_text()
    with pytest.raises(circuitjax.InputError, match=r"no neuron 'm0.n24'. Did you mean m0\.n"):
        circuit.keeping(["m0.n24"])
    with pytest.raises(
        circuitjax.InputError, match="56 parts at the level neuron; this one has 58"
    ):
        circuitjax.evaluate(tiny.model("llama", intermediate_size=25), TASK, loaded)


def test_exact_scores_of_a_few_neurons_keep_their_places(tmp_path):
    model, exact = tiny.model("llama"), Method("exact", top_n=6)
    circuitjax.attribute(model, TASK, level="neuron", method=exact, out=tmp_path)
    main(["report", str(tmp_path)])
    circuit = Circuit.of(Scores.load(tmp_path))
    (places,) = circuit.scores.nonzero()
    keep = np.arange(56) != np.append(-1, places)[:, None]
    metric = circuitjax.ablate(model, TASK, keep, ablation="counterfactual").metric.mean(1)
    assert len(places) == 6
    np.testing.assert_allclose(circuit.scores[places], metric[1:] - metric[0], atol=1e-5)


@pytest.mark.parametrize(
    "method", ["acdc", "greedy", Method("learned", train_steps=5, sparsity=0.5)]
)
def test_the_other_methods_choose_a_circuit_of_neurons(method):
    circuit = Circuit.of(
        circuitjax.attribute(tiny.model("llama"), TASK, level="neuron", method=method)
    )
    assert circuit.level == "neuron" and 0 < circuit.size < 56
