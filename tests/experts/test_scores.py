"""Scores of a mixture of experts, where the two runs choose different experts."""

import dataclasses

import jax
import numpy as np
import pytest
import torch

import circuitjax
from circuitjax import Circuit, Readout, Scores
from circuitjax.api import activity
from circuitjax.methods.gim import Gim
from circuitjax.methods.relp import Relp
from circuitjax.methods.secant import Secant
from circuitjax.models import layers
from circuitjax.models.rules import recorder
from tests import tiny
from tests.experts import plain

TASK = tiny.task(4, lengths=(6, 6))
CLOSE = {"atol": 3e-5, "rtol": 1e-4}
NAMES = [f"m{layer}.e{expert}" for layer in range(2) for expert in range(6)]


def of_experts(scores):
    return scores.per_example[:, [list(scores.names).index(name) for name in NAMES]]


def test_gradient_scores_of_experts_are_those_of_hooks(mixture):
    model, reference = mixture("olmoe")
    expected = []
    for example in TASK.examples:
        metric, clean = plain.logit_diff(reference, example)
        _, other = plain.run(reference, example.corrupted)
        assert ((clean["m1.gates"] > 0) != (other["m1.gates"] > 0)).any()
        for site in "m0.experts", "m1.experts":
            (gradient,) = torch.autograd.grad(metric, clean[site], retain_graph=True)
            expected += ((other[site] - clean[site]) * gradient).sum((0, 2)).tolist()
    scores = circuitjax.attribute(model, TASK, level="expert", method="eap", per_example=True)
    np.testing.assert_allclose(of_experts(scores).ravel(), expected, **CLOSE)


@torch.no_grad()
def test_patching_an_expert_reroutes_the_later_layers_as_hooks_do(mixture):
    model, reference = mixture("qwen3_moe")
    expected = []
    for example in TASK.examples:
        _, other = plain.run(reference, example.corrupted)
        for layer, expert in np.ndindex(2, 6):

            def patch(name, x, layer=layer, expert=expert, other=other):
                if name == f"m{layer}.experts":
                    x[:, expert] = other[name][:, expert]
                return x

            expected.append(plain.logit_diff(reference, example, patch)[0])
    circuits = [Circuit.from_names(model, [name]).complement() for name in NAMES]
    patched = circuitjax.patch(model, TASK, circuits)
    np.testing.assert_allclose(patched.T.ravel(), expected, **CLOSE)
    ablated = circuitjax.ablate(model, TASK, circuits, ablation="counterfactual")
    np.testing.assert_allclose(ablated.metric.T.ravel(), expected, **CLOSE)


@pytest.mark.parametrize("family", ["olmoe", "qwen3_moe"])
def test_the_secant_rules_are_their_formulas_and_conserve(family):
    net = tiny.model(family).transformer
    block, rng = net.layer(1), np.random.default_rng(0)
    block.mlp_in_norm.gain = None
    a_TD, d_TD, grad_TD, step_TD = rng.standard_normal((4, 24, 16), np.float32)
    b_TD = a_TD + 0.7 * step_TD

    @jax.jit
    def backward(block):
        seen = {}
        after_TD = layers.with_steps(block, recorder(seen)).mlp(b_TD)
        ruled = layers.with_steps(block, Secant.rule.against(seen))
        before_TD, back = jax.vjp(ruled.mlp, a_TD)
        return after_TD - before_TD, back(grad_TD)[0]

    change_TD, found_TD = backward(block)
    own = net.blocks.router, net.blocks.gate, net.blocks.up, net.blocks.down
    weights = [np.float64(each.weight[...][1]) for each in own]
    routes = [np.sort((x @ weights[0]).argsort()[:, -2:]) for x in (a_TD, b_TD)]
    assert 4 < (routes[0] != routes[1]).any(1).sum() < 20
    rows = zip(*np.float64([a_TD, b_TD, d_TD]), strict=True)
    expected_TD = [plain.secant_change(net.config, weights, *row) for row in rows]
    np.testing.assert_allclose((found_TD * d_TD).sum(1), (expected_TD * grad_TD).sum(1), **CLOSE)
    conserved_T = (found_TD * (b_TD - a_TD)).sum(1)
    np.testing.assert_allclose(conserved_T, (change_TD * grad_TD).sum(1), **CLOSE)


@pytest.mark.parametrize("method", [Relp, Gim])
def test_relevance_rules_share_a_gradient_between_a_gate_and_its_expert(method):
    block, rng = tiny.model("olmoe").transformer.layer(1), np.random.default_rng(0)
    block.mlp_in_norm.gain = None
    x_TD, grad_TD = rng.standard_normal((2, 8, 16), np.float32)
    router, gate, up, down = (
        torch.tensor(np.array(x.weight[...][1] if x.weight.ndim == 4 else x.weight[...]))
        for x in (block.router, block.gate, block.up, block.down)
    )
    x = torch.tensor(x_TD, requires_grad=True)
    shares, pre = (x @ router).softmax(-1), x @ gate
    gates = shares * (shares >= shares.sort().values[:, [-2]])
    hidden = pre * (pre.sigmoid().detach() if method is Relp else pre.sigmoid()) * (x @ up)
    outputs = (hidden + hidden.detach()) / 2 @ down
    (gates.T[..., None] * outputs / 2).sum(0).backward(torch.tensor(grad_TD))
    backward = jax.jit(lambda ruled: jax.vjp(ruled.mlp, x_TD)[1](grad_TD)[0])
    np.testing.assert_allclose(backward(layers.with_steps(block, method.rule)), x.grad, **CLOSE)


def test_experts_and_edges_sum_to_their_block_and_the_run_conserves(mixture, tmp_path):
    model, reference = mixture("qwen3_moe")
    nodes, units, edges = (
        circuitjax.attribute(model, TASK, level=x, per_example=True, out=tmp_path / x)
        for x in ("node", "expert", "edge")
    )
    np.testing.assert_allclose(nodes.conservation_error, 0, atol=3e-5)
    blocks = nodes.per_example[:, [4, 9]]
    np.testing.assert_allclose(of_experts(units).reshape(-1, 2, 6).sum(2), blocks, **CLOSE)
    for found in np.strings.startswith(edges.names, "m0->"), np.strings.endswith(edges.names, "m0"):
        np.testing.assert_allclose(edges.per_example[:, found].sum(1), blocks[:, 0], **CLOSE)
    assert Scores.load(tmp_path / "expert").names.tolist() == units.names.tolist()
    shown = activity.of_prompt(model, "", TASK.examples[0].clean, ["m1.e2"])
    gates_TE = plain.run(reference, TASK.examples[0].clean)[1]["m1.gates"].detach()
    np.testing.assert_allclose(shown["activations"]["m1.e2"], gates_TE[:, 2], atol=1e-3)


def test_it_conserves_with_edited_routes_a_readout_and_pairs_that_share_runs(mixture):
    swapped = (dataclasses.replace(x, clean=x.corrupted, corrupted=x.clean) for x in TASK.examples)
    task = dataclasses.replace(TASK, examples=(*TASK.examples, *swapped))
    edit = {"m0.e1.gate": 0.5, "m0.e2.router": -1e9, "m0.e3": lambda x: 2 * x}
    metric = Readout("m1.gates@-1", lambda x: x @ np.arange(6.0))
    scores = circuitjax.attribute(mixture("olmoe")[0], task, metric=metric, edit=edit)
    assert np.abs(scores.clean - scores.corrupted).min() > 1e-3
    assert np.abs(scores.per_example).max(1).min() > 1e-3
    np.testing.assert_allclose(scores.conservation_error, 0, atol=3e-5)
    np.testing.assert_allclose(scores.per_example[:4], -scores.per_example[4:], **CLOSE)
