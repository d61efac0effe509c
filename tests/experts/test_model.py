"""Loading a mixture of experts, and the products that skip the experts that are not chosen."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import torch

import circuitjax
from circuitjax import InputError
from circuitjax.api.check import self_check
from circuitjax.hardware import devices, tuning
from circuitjax.methods import eap
from circuitjax.methods.gradients import planning
from circuitjax.methods.gradients.batch import Scoring, basis_of
from circuitjax.methods.secant import Secant
from circuitjax.models import cost, families, grouped, shapes
from circuitjax.models.loading import cards
from circuitjax.models.model import find_model
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Nodes
from circuitjax.passes.pairs import Pairs
from circuitjax.tasks.metrics import built_in
from circuitjax.tasks.task import Example
from tests import tiny

CARD = Path(__file__).parents[2] / "models" / "olmoe-1b-7b.toml"
TOKENS = np.arange(20) * 7
PUBLISHED = {
    "olmoe": "model.layers.1.mlp.experts.3.down_proj.weight",
    "qwen3_moe": "model.layers.1.mlp.experts.3.up_proj.weight",
    "mixtral": "model.layers.1.block_sparse_moe.experts.3.w2.weight",
}


def logits(model):
    return jax.jit(lambda net: net(TOKENS))(model.transformer)


@pytest.mark.parametrize("family", tiny.MIXTURES)
def test_logits_from_the_published_layout_are_hugging_faces(mixture, family):
    model, reference = mixture(family)
    with safetensors.safe_open(model.folder / "model.safetensors", "numpy") as file:
        assert PUBLISHED[family] in set(file.keys())
    expected = reference(torch.tensor(TOKENS[None])).logits[0].detach()
    np.testing.assert_allclose(logits(model), expected, atol=2e-5)


def test_a_device_stacks_the_experts_as_the_host_does(mixture, monkeypatch):
    model, _ = mixture("mixtral")
    monkeypatch.setattr(tuning, "CPU", dataclasses.replace(tuning.CPU, host_stacking_bytes=0))
    leaves = (jax.tree.leaves(x.transformer) for x in (circuitjax.load_model(model.folder), model))
    for found, expected in zip(*leaves, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_saved_model_is_the_same(mixture, tmp_path):
    model, _ = mixture("qwen3_moe")
    model.save(tmp_path / "saved")
    np.testing.assert_array_equal(logits(circuitjax.load_model(tmp_path / "saved")), logits(model))


def test_the_self_check_passes(mixture):
    checks = list(self_check(mixture("qwen3_moe")[0]))
    assert len(checks) == 6 and all(each.error <= each.limit for each in checks), checks


@pytest.mark.parametrize(
    "family, key, value",
    [
        ("olmoe", "clip_qkv", 8.0),
        ("olmoe", "num_experts_per_tok", 7),
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("qwen3_moe", "decoder_sparse_step", 2),
        ("mixtral", "num_experts_per_tok", 0),
    ],
)
def test_a_setting_that_is_not_supported_is_refused_by_name(family, key, value):
    with pytest.raises(InputError, match=key):
        families.read_config(tiny.settings(family, **{key: value}))


def test_arithmetic_counts_the_chosen_experts_and_memory_all_of_them():
    card = cards.read_card(CARD)
    config = families.read_config(card.config)
    dense = dataclasses.replace(config, n_experts=0, d_mlp=8 * 1024)
    assert cost.token_flops(config) == cost.token_flops(dense) + 16 * 2 * 2048 * 64
    assert cost.weight_bytes(config, "bfloat16") == 2 * card.parameters


def test_the_plan_covers_what_the_compiler_needs_which_is_no_copy_of_the_experts():
    hardware = devices.Hardware(80e9, False, tuning.CPU)
    source = find_model(str(CARD), hardware=hardware, config_only=True)
    examples = [Example((i,) * 40, (i + 99,) * 40, (3,), (4,)) for i in range(32)]
    pairs, parts = Pairs(examples, built_in("logit_diff")), Nodes(graph_of(source.config))
    buckets, (fit,) = planning.plan(source, pairs, parts, 32, Secant.rule)
    net = shapes.abstract_transformer(source.config, source.dtype, tuning.CPU)
    scoring = Scoring(pairs.metric, basis_of(parts, Secant.rule, None))
    traced = eap.score_batch.trace(net, next(pairs.batches(buckets))[1], None, scoring=scoring)
    working = traced.lower().compile().memory_analysis().temp_size_in_bytes
    assert working < fit.peak - fit.weights < 1.5 * working


@pytest.mark.parametrize("routing", ["even", "all to one", "none"])
def test_a_grouped_product_and_its_gradients_are_the_plain_ones(routing):
    """Expert 2 is never chosen, and its NaN would spread to any row that it multiplied."""
    rng = np.random.default_rng(0)
    choices = {"even": [0, 1, 3, 4, 5], "all to one": [3], "none": [5]}[routing]
    experts_N, stack = rng.choice(choices, 150), rng.standard_normal((2, 5, 4, 3), np.float32)
    x_N, grad_N = (rng.standard_normal((150, width), np.float32) for width in (4, 3))

    @jax.jit
    def found(experts_N, x_N, stack):
        groups = grouped.Groups.of(experts_N, 1, 5, usual=10)
        y_N, back = jax.vjp(
            lambda *both: grouped.product(grouped.Form(150, jnp.float32), *both, groups), x_N, stack
        )
        return groups.n_tiles.sum(), y_N, *back(grad_N)

    is_own_NE = experts_N[:, None] == np.arange(5)
    expected = (
        np.ceil(is_own_NE.sum(0) / 16).sum(),
        np.einsum("ne,nx,exy->ny", is_own_NE, x_N, stack[1]),
        np.einsum("ne,ny,exy->nx", is_own_NE, grad_N, stack[1]),
        np.einsum("l,ne,nx,ny->lexy", [0, 1], is_own_NE, x_N, grad_N),
    )
    stack[0], stack[1, 2] = np.nan, np.nan
    for ours, theirs in zip(found(experts_N, x_N, stack), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


ON_A_MESH = """
import sys, numpy as np, circuitjax
from tests import tiny
model, task = circuitjax.load_model(sys.argv[1], model_shards=2), tiny.task(6, lengths=(5, 5))
scores = circuitjax.attribute(model, task, level="expert", per_example=True, batch_size=3)
held = model.transformer.blocks.up.weight[...].addressable_shards[0].data.shape
patched = circuitjax.patch(model, task, np.arange(20) % 3 > 0)
np.savez(sys.argv[2], scores=scores.per_example, held=held, patched=patched)
"""


@pytest.mark.slow
def test_two_replicas_of_two_shards_give_the_result_of_one_device(mixture, tmp_path):
    model, task = mixture("qwen3_moe")[0], tiny.task(6, lengths=(5, 5))
    devices = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run(
        [sys.executable, "-c", ON_A_MESH, model.folder, tmp_path / "found.npz"],
        env=os.environ | tiny.QUICK_COMPILES | devices,
        cwd=Path(__file__).parents[2],
        check=True,
        timeout=400,
    )
    found = np.load(tmp_path / "found.npz")
    assert tuple(found["held"]) == (2, 6, 16, 5)
    scores = circuitjax.attribute(model, task, level="expert", per_example=True)
    np.testing.assert_allclose(found["scores"], scores.per_example, atol=2e-5)
    patched = circuitjax.patch(model, task, np.arange(20) % 3 > 0)
    np.testing.assert_allclose(found["patched"], patched, atol=2e-5)
