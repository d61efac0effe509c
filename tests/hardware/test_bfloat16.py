"""bfloat16 activations and fused attention, on the CPU, against hooks in float64."""

import contextlib
import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest
from scipy import stats

import circuitjax
from circuitjax.cli.main import main
from circuitjax.commands.check import self_check
from circuitjax.hardware import tuning
from circuitjax.models import attention, cudnn_probe
from circuitjax.models.graphs import graph_of
from tests import oracles, tiny
from tests.conftest import SMOLLM

TASK = tiny.task(count=6)
# Heads of width 8, which cuDNN takes.
WIDE = {"gpt2": {"n_embd": 32}, "gemma2": {"head_dim": 8}, "qwen3": {}}


def loaded(family, folder):
    """A model with a GPU's settings, and the same rounded weights in Hugging Face's float64."""
    reference = tiny.hugging_face(family, layers=3, **WIDE.get(family, {"hidden_size": 32}))
    model = circuitjax.load_model(tiny.save(reference.bfloat16(), folder), dtype="bfloat16")
    return tiny.retuned(model, tuning.CUDA), reference.double()


def error(found, expected):
    return np.linalg.norm(np.subtract(found, expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize(("family", "level"), tiny.families_with("node", "edge"))
def test_scores_are_within_twice_the_error_of_hugging_faces_own_bfloat16(
    family, level, tmp_path, cudnn_calls
):
    model, reference = loaded(family, tmp_path)
    expected = [oracles.scores(reference, example) for example in TASK.examples]
    theirs = [oracles.scores(reference.bfloat16(), example) for example in TASK.examples]
    limit, how = 2 * error(theirs, expected), {"level": level, "per_example": True}
    found = circuitjax.attribute(model, TASK, **how).per_example
    if level == "edge":
        wide = circuitjax.attribute(circuitjax.load_model(tmp_path), TASK, **how)
        assert error(found, wide.per_example) < limit
        found = [np.bincount(graph_of(model.config).edges[0], row)[1:] for row in found]
    assert error(found, expected) < limit < 0.1
    assert bool(cudnn_calls) == (family != "gemma2")  # cuDNN has no soft-cap.


@pytest.mark.parametrize(("family", "kind"), [("qwen2", "counterfactual"), ("gpt2", "mean")])
def test_sweeps_and_circuits_are_near_the_hooks(family, kind, tmp_path, cudnn_calls):
    model, reference = loaded(family, tmp_path)
    nodes = np.random.default_rng(0).random((3, 15)) > 0.3
    expected = [oracles.ablated(reference, TASK.examples, keep, kind)[0] for keep in nodes]
    assert error(circuitjax.ablate(model, TASK, nodes, ablation=kind).metric, expected) < 0.05
    assert cudnn_calls
    edges = np.insert(nodes, 0, True, axis=1)[:, graph_of(model.config).edges[0]]
    for keep in nodes, edges:
        assert error(circuitjax.patch(model, TASK, keep, ablation=kind), expected) < 0.05


def test_the_gradient_of_a_circuit_is_near_minus_the_float32_scores(tmp_path, cudnn_calls):
    model, _ = loaded("olmo2", tmp_path)
    expected = circuitjax.attribute(circuitjax.load_model(tmp_path), TASK, level="edge").mean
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


@pytest.mark.parametrize(("n_queries", "n_keys"), [(3, 7), (4, 5), (5, 6), (5, None)])
def test_fused_attention_is_plain_attention_at_odd_lengths(n_queries, n_keys, cudnn_calls):
    rng, length = np.random.default_rng(0), n_keys or n_queries
    q = rng.standard_normal((2, 3, n_queries, 4, 8), np.float32)
    k, v = rng.standard_normal((2, 2, 3, length, 2, 8), np.float32)
    visible = np.tri(n_queries, length, dtype=bool)
    if n_keys:
        visible = (rng.random((3, n_queries, n_keys)) < 0.6) | (np.arange(n_keys) == 1)
    logits = 0.3 * np.einsum("mbthk,mbshk->mbhts", q, k.repeat(2, axis=3))
    weights = np.exp(logits) * visible[..., None, :, :]
    pattern = weights / weights.sum(-1, keepdims=True)
    expected = np.einsum("mbhts,mbshk->mbthk", pattern, v.repeat(2, axis=3))
    found = attention.fused(q, k, v, visible if n_keys else None, 0.3)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    (mask,) = cudnn_calls
    assert mask is None or (mask.any(-1).all() and not np.any(np.array(mask.shape[2:]) % 2))


@pytest.mark.parametrize(
    ("cudnn", "cause"),
    [("right", None), ("absent", "not detected"), ("wrong", "differs from plain")],
)
def test_loading_tries_cudnn_and_does_without_a_faulty_one(cudnn, cause, tmp_path, monkeypatch):
    attend = jax.nn.dot_product_attention

    def by_xla(*arguments, implementation, mask, **options):
        return attend(*arguments, mask=mask if cudnn == "right" else None, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", by_xla)
    if cudnn == "absent":
        refusal = RuntimeError("cuDNN is not detected.")
        monkeypatch.setattr(jax.nn, "dot_product_attention", mock.Mock(side_effect=refusal))
    monkeypatch.setattr(tuning, "for_mesh", lambda mesh: tuning.CUDA)
    cudnn_probe.works.cache_clear()
    jax.clear_caches()
    folder = tiny.save(tiny.hugging_face("qwen3"), tmp_path)
    with pytest.warns(circuitjax.InputWarning, match=cause) if cause else contextlib.nullcontext():
        model = circuitjax.load_model(folder, dtype="bfloat16")
    assert model.transformer.tuning.cudnn_attention == (cause is None)


def test_the_self_check_passes_on_an_accelerators_settings(tmp_path, cudnn_calls):
    checks = list(self_check(loaded("qwen3", tmp_path)[0]))
    assert len(checks) == 7 and [each.name for each in checks if each.failed] == []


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
def test_a_pair_that_does_not_differ_scores_nothing(tmp_path, cudnn_calls):
    """Both runs must round alike, or rounding would pass for a change."""
    model, _ = loaded("gpt2", tmp_path)
    alike = tuple(dataclasses.replace(each, corrupted=each.clean) for each in TASK.examples)
    task = dataclasses.replace(TASK, examples=TASK.examples + alike)
    differing, same = np.split(circuitjax.attribute(model, task).per_example, 2)
    assert np.abs(same).max() < 0.01 * np.abs(differing).max()
