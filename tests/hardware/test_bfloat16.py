"""bfloat16 activations on the CPU, against hooks in float64."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

import circuitjax
from circuitjax.api.check import self_check
from circuitjax.cli.main import main
from circuitjax.hardware import tuning
from circuitjax.parts.graph import graph_of
from tests import oracles, tiny
from tests.conftest import SMOLLM

TASK = tiny.task(count=6)
WIDE = {"gpt2": {"n_embd": 32}, "gemma2": {"head_dim": 8}, "qwen3": {}}


def loaded(family, folder):
    """A model with a GPU's settings, and the same rounded weights in Hugging Face's float64."""
    reference = tiny.hugging_face(family, layers=3, **WIDE.get(family, {"hidden_size": 32}))
    model = circuitjax.load_model(tiny.save(reference.bfloat16(), folder), dtype="bfloat16")
    return tiny.retuned(model, tuning.ACCELERATOR), reference.double()


def error(found, expected):
    return np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("family", "level"), list(zip(tiny.CORE, ["node", "edge"] * 3, strict=True))
)
def test_scores_are_within_twice_the_error_of_hugging_faces_own_bfloat16(family, level, tmp_path):
    model, reference = loaded(family, tmp_path)
    expected = [oracles.scores(reference, example) for example in TASK.examples]
    theirs = [oracles.scores(reference.bfloat16(), example) for example in TASK.examples]
    limit, how = 2 * error(theirs, expected), {"level": level, "method": "eap", "per_example": True}
    found = circuitjax.attribute(model, TASK, **how).per_example
    if level == "edge":
        wide = circuitjax.attribute(circuitjax.load_model(tmp_path), TASK, **how)
        assert error(found, wide.per_example) < limit
        found = [np.bincount(graph_of(model.config).edges[0], row)[1:] for row in found]
    assert error(found, expected) < limit < 0.1


@pytest.mark.parametrize(("family", "kind"), [("qwen2", "counterfactual"), ("gpt2", "mean")])
def test_sweeps_and_circuits_are_near_the_hooks(family, kind, tmp_path):
    model, reference = loaded(family, tmp_path)
    nodes = np.random.default_rng(0).random((3, 15)) > 0.3
    expected = [oracles.ablated(reference, TASK.examples, keep, kind)[0] for keep in nodes]
    assert error(circuitjax.ablate(model, TASK, nodes, ablation=kind).metric, expected) < 0.05
    edges = np.insert(nodes, 0, True, axis=1)[:, graph_of(model.config).edges[0]]
    for keep in nodes, edges:
        assert error(circuitjax.patch(model, TASK, keep, ablation=kind), expected) < 0.05


def test_the_gradient_of_a_circuit_is_near_minus_the_float32_scores(tmp_path):
    model, _ = loaded("olmo2", tmp_path)
    wide = circuitjax.load_model(tmp_path)
    expected = circuitjax.attribute(wide, TASK, level="edge", method="eap").mean
    found = jax.grad(lambda keep: circuitjax.patch(model, TASK, keep).mean())(
        np.ones_like(expected)
    )
    assert error(found, -expected) < 0.05


@pytest.mark.oracle
def test_a_reader_who_loses_every_source_keeps_nothing_of_their_rounding():
    """Its norm would magnify any remainder, to logits as large as the model's own."""
    model = tiny.retuned(tiny.model("qwen3", dtype="bfloat16"), tuning.ACCELERATOR)
    keep = np.arange(2)[:, None] * np.ones(graph_of(model.config).n_edges)
    empty, full = circuitjax.patch(model, TASK, keep, ablation="zero")
    assert np.abs(empty).max() < 0.01 * np.abs(full).max()


@pytest.mark.parametrize("method", ["secant", "eap"])
def test_huge_attention_logits_keep_their_differences(method):
    """A bias on the keys adds the same to each of a query's logits. Pythia's are about 100,000."""
    model = tiny.retuned(tiny.model("gpt2", dtype="bfloat16"), tuning.ACCELERATOR)
    expected = circuitjax.attribute(model, TASK, method=method).per_example
    model.transformer.blocks.k.bias[...] *= 4096
    assert error(circuitjax.attribute(model, TASK, method=method).per_example, expected) < 0.02


def test_the_self_check_passes_on_an_accelerators_settings(tmp_path):
    checks = list(self_check(loaded("qwen3", tmp_path)[0]))
    assert len(checks) == 6 and [each.name for each in checks if each.failed] == []


def test_smollm2_keeps_the_ranking_of_float32(tmp_path, monkeypatch):
    wide = circuitjax.load_model(SMOLLM)
    task = circuitjax.load_task(wide, "ioi", num_examples=16)
    expected = circuitjax.attribute(wide, task, level="edge", progress=False)
    monkeypatch.setenv(tuning.VARIABLE, "accelerator")
    monkeypatch.setattr("circuitjax.reports.draw.ensure_report", lambda folder: None)
    flags = f"--model={SMOLLM} --task=ioi --level=edge --dtype=bfloat16 --num_examples=16"
    main(["attribute", *flags.split(), f"--out={tmp_path}"])
    edges = circuitjax.Scores.load(tmp_path)
    nodes = circuitjax.attribute(circuitjax.load_model(SMOLLM, dtype="bfloat16"), task)
    expected_nodes = np.bincount(graph_of(wide.config).edges[0], expected.mean)[1:]
    assert 0.99 < stats.spearmanr(edges.mean, expected.mean).statistic < 1
    assert 0.99 < stats.spearmanr(nodes.mean, expected_nodes).statistic < 1


@pytest.mark.oracle
def test_a_pair_that_does_not_differ_scores_nothing(tmp_path):
    """Both runs must round alike, or rounding would pass for a change."""
    model, _ = loaded("gpt2", tmp_path)
    alike = tuple(dataclasses.replace(each, corrupted=each.clean) for each in TASK.examples)
    task = dataclasses.replace(TASK, examples=TASK.examples + alike)
    differing, same = np.split(circuitjax.attribute(model, task).per_example, 2)
    assert np.abs(same).max() < 0.01 * np.abs(differing).max()
