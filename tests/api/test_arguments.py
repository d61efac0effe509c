"""What Python callers really pass: names for models, circuits for masks, and NumPy's numbers."""

import jax.numpy as jnp
import numpy as np
import pytest

import circuitjax
from circuitjax import Circuit, Method
from circuitjax.cli.main import main
from tests import tiny

pytestmark = pytest.mark.accept("scored_pairs")

TASK = tiny.task(count=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tiny.hugging_face("llama"), tmp_path_factory.mktemp("model"))


def test_a_models_name_serves_as_the_model(folder):
    model = circuitjax.load_model(folder)
    scores = circuitjax.attribute(str(folder), TASK)
    np.testing.assert_array_equal(scores.mean, circuitjax.attribute(model, TASK).mean)
    circuit = Circuit.of(scores).select(top_n=5)
    expected = circuitjax.patch(model, TASK, circuit.kept)
    np.testing.assert_array_equal(circuitjax.patch(folder, TASK, circuit), expected)
    found = circuitjax.ablate(folder, TASK, [circuit.kept], ablation="counterfactual")
    np.testing.assert_allclose(found.metric[0], expected, atol=1e-5)


def test_a_circuit_brings_its_own_kind_of_part():
    model = tiny.model("llama")
    scores = circuitjax.attribute(model, TASK, level="edge", shared_kv=True)
    circuit = Circuit.of(scores).select(top_n=30)
    expected = circuitjax.patch(model, TASK, circuit.kept, shared_kv=True)
    np.testing.assert_array_equal(circuitjax.patch(model, TASK, circuit), expected)
    with pytest.raises(circuitjax.InputError, match="The circuit is for a model with"):
        circuitjax.patch(tiny.model("llama", layers=3), TASK, circuit)


def test_numpys_numbers_can_be_saved(tmp_path):
    model, two = tiny.model("gpt2"), np.int64(2)
    scores = circuitjax.attribute(
        model, TASK, batch_size=two, per_example=np.True_, out=tmp_path / "a"
    )
    options = {"top_n": two, "seed": two, "num_random": two, "sizes": np.array([3])}
    found = circuitjax.evaluate(model, TASK, scores, **options, out=tmp_path / "b")
    assert found.circuit.size == 2
    graphs = circuitjax.prune(model, [np.array([1, 2])], top_n=two, seed=two, out=tmp_path / "c")
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: circuitjax.attribute(None, TASK), "model is a NoneType"),
        (lambda m: circuitjax.attribute(TASK, m), "model is a Task"),
        (lambda m: circuitjax.attribute(m, "ioi"), "task is a str"),
        (lambda m: circuitjax.attribute(m, TASK, batch_size="2"), "batch_size is '2'"),
        (lambda m: circuitjax.attribute(m, TASK, out=3), "3 is not a path"),
        (lambda m: circuitjax.attribute(m, TASK, method=len), "method is <built-in"),
        (lambda m: circuitjax.attribute(m, TASK, metric=["kl"]), "no metric"),
        (lambda m: circuitjax.patch(m, TASK, ["m0"]), "keep is not an array"),
        (lambda m: circuitjax.ablate(m, TASK, [[1], [1, 0]]), "keep is not an array"),
        (lambda m: circuitjax.masked_logits(m, "a", "all"), "keep is not an array"),
        (lambda m: circuitjax.prune(m, "a", top_n="2"), "top_n is '2'"),
        (lambda m: circuitjax.load_model(None), "model is None"),
        (lambda m: circuitjax.study_reuse(m, [TASK], {"seed": 1}), "give a ReuseSettings"),
        (lambda m: circuitjax.study_skills(m, ["induction"], {"seed": 1}), "give a SkillSettings"),
        (lambda m: circuitjax.study_skills(m, 3), "skills is 3"),
        (lambda m: Circuit.of("runs/ioi"), "scores is a str"),
        (lambda m: Method("acdc", threshold="0.1"), "threshold is '0.1'"),
    ],
)
def test_any_other_type_is_refused_by_name(call, cause):
    with pytest.raises(circuitjax.InputError, match=cause):
        call(tiny.model("gpt2"))


@pytest.mark.parametrize("options", [{"method": "eap"}, {"method": "exact"}])
def test_a_metric_need_only_be_finite_on_real_examples(options):
    def log_gap(logits, correct, incorrect):
        return jnp.log(jnp.abs(logits[correct] - logits[incorrect]))

    padded, alone = (
        circuitjax.attribute(tiny.model("gpt2"), TASK, metric=log_gap, batch_size=size, **options)
        for size in (2, 1)
    )
    np.testing.assert_allclose(padded.mean, alone.mean, atol=1e-4)


def test_showing_a_node_among_edges_gives_the_nodes_score(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("circuitjax.reports.draw.ensure_report", lambda folder: None)
    (tmp_path / "p.csv").write_text("clean,corrupted,correct,incorrect\n1a,1b, x, y\n2a,2b, x, y\n")
    flags = f"--model={folder}", f"--data={tmp_path}/p.csv", f"--out={tmp_path}/run"
    main(["attribute", *flags, "--level=edge", "--show=a0.h1,m0->logits"])
    nodes = circuitjax.attribute(
        folder, circuitjax.load_task(circuitjax.load_model(folder), tmp_path / "p.csv")
    )
    assert f"a0.h1  {nodes['a0.h1']:+.4f} (the node's score" in capsys.readouterr().out
