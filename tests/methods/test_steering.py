"""Edits that are built into the model, under scores, patches and prompt graphs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import circuitjax
from circuitjax import Circuit, InputError
from tests import hook_patching, numpy_model, tiny
from tests.features.plain import Sae
from tests.methods.test_readouts import TASK as UNANSWERED

TASK = dataclasses.replace(
    UNANSWERED,
    examples=tuple(
        dataclasses.replace(e, correct=(3,), incorrect=(6,)) for e in UNANSWERED.examples
    ),
)
V = np.cos(np.arange(16, dtype=np.float32))
UNIT = V / np.linalg.norm(V)

# What edges allow.
ADDITIVE = {
    "resid.1@1:": lambda x: x + V,
    "a0.h1": 0,
    "m0.n3@A": lambda x: 3 * x + 1,
    "m1@-1": lambda x: x / 2,
}
ANY = ADDITIVE | {"resid.*": lambda x: x - (x @ UNIT)[..., None] * UNIT, "a1.h0.q@-3:": jnp.tanh}


def additive(name, x, spans):
    x = x.clone()
    if name == "resid.1":
        x[:, 1:] += torch.tensor(V)
    if name == "a0.h*":
        x[:, :, 1] = 0
    if name == "m0.neurons":
        at = [t for t, span in enumerate(spans) if span == "A"]
        x[:, at, 3] = 3 * x[:, at, 3] + 1
    if name == "m1":
        x[:, -1] /= 2
    return x


def general(name, x, spans):
    x, unit = additive(name, x, spans), torch.tensor(UNIT)
    if name.startswith("resid."):
        x = x - (x @ unit)[..., None] * unit
    if name == "a1.q":
        x[:, -3:, 0] = x[:, -3:, 0].clone().tanh()
    return x


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gemma2", "gpt_neox"])
def test_nodes_match_hooks(pair_of, family):
    (model, reference), measure = pair_of(family), hook_patching.logit_diff
    edit = ANY | {"a0.h1": lambda x: x * V}

    def change(name, x, spans):
        gains = torch.tensor(np.stack([1 + 0 * V, V, 1 + 0 * V, 1 + 0 * V]))
        return x * gains if name == "a0.h*" else general(name, x, spans)

    found = circuitjax.attribute(model, TASK, edit=edit, method="eap")
    wanted = [hook_patching.eap(reference, e, measure, change)[0] for e in TASK.examples]
    np.testing.assert_allclose(found.per_example, wanted, atol=2e-4)
    secant = circuitjax.attribute(model, TASK, edit=edit)
    np.testing.assert_allclose(secant.conservation_error, 0, atol=1e-4)
    keep = np.arange(10) % 3 > 0
    wanted = [hook_patching.patched(reference, e, keep, measure, change) for e in TASK.examples]
    found = circuitjax.ablate(model, TASK, keep, edit=edit, ablation="counterfactual")
    np.testing.assert_allclose(found.metric[0], wanted, atol=2e-4)


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gemma2", "gpt_neox"])
def test_edges_sum_to_the_hooks_nodes_and_are_the_slopes_of_patches(pair_of, family):
    model, reference = pair_of(family)
    model = tiny.retuned(model, tiny.RECORDS[family])
    edges = circuitjax.attribute(model, TASK, edit=ADDITIVE, level="edge", method="eap")
    wanted = [
        hook_patching.eap(reference, e, hook_patching.logit_diff, additive)[0]
        for e in TASK.examples
    ]
    np.testing.assert_allclose(
        edges.parts.by_node(edges.mean).ravel(), np.mean(wanted, 0), atol=2e-4
    )
    slopes = jax.grad(lambda keep: circuitjax.patch(model, TASK, keep, edit=ADDITIVE).mean())
    np.testing.assert_allclose(-slopes(jnp.ones(len(edges.names))), edges.mean, atol=1e-4)


@pytest.mark.oracle
def test_a_steered_edge_circuit_matches_numpy():
    model, shifts = tiny.model("gemma2"), (0, V)
    circuit, plain = Circuit.from_names(model, "input->logits"), numpy_model.Model(model)
    kept = np.random.default_rng(0).random(len(circuit.kept)) < 0.7
    cut, wanted = set(circuit.names[~kept]), []
    for e in TASK.examples:
        other = plain.patch_edges(e.corrupted, lambda _: 0, shifts=shifts)[1]
        logits = plain.patch_edges(e.clean, cut.__contains__, other, shifts)[0]
        wanted.append(logits[3] - logits[6])
    circuit = dataclasses.replace(circuit, kept=kept)
    found = circuitjax.patch(model, TASK, circuit, edit={"resid.1": lambda x: x + V})
    np.testing.assert_allclose(found, wanted, atol=2e-4)


def test_evaluate_takes_the_scores_edit_and_a_folder_knows_it(tmp_path):
    model, edit = tiny.model("gpt_neox"), {"resid.1": lambda x: x + V}
    task = dataclasses.replace(tiny.task(4), held_out=tiny.task(4, seed=1).examples)
    scores = circuitjax.attribute(model, task, edit=edit, out=tmp_path)
    found = circuitjax.evaluate(model, task, scores, top_n=4, num_random=0)
    tested = dataclasses.replace(task, examples=task.held_out)
    assert found.summary["clean"] == pytest.approx(
        circuitjax.patch(model, tested, np.ones(10), edit=edit).mean().item(), abs=1e-5
    )
    with pytest.raises(InputError, match=r"made with an edit of resid\.1\. Give it"):
        circuitjax.evaluate(model, task, circuitjax.Scores.load(tmp_path))
    scores.save(tmp_path / "alone.npz")
    found.circuit.save(tmp_path / "circuit.json")
    for given in (
        circuitjax.Scores.load(tmp_path / "alone.npz"),
        Circuit.load(tmp_path / "circuit.json"),
    ):
        with pytest.raises(InputError, match="made with an edit"):
            circuitjax.evaluate(model, task, given)
    with pytest.warns(circuitjax.InputWarning, match="made with another edit"):
        circuitjax.evaluate(
            model, task, scores, top_n=4, num_random=0, edit={"resid.1": lambda x: x + 2 * V}
        )
    with pytest.raises(InputError, match="other settings: edit_digest"):
        circuitjax.attribute(model, task, edit={"resid.1": lambda x: x + 2 * V}, out=tmp_path)


@pytest.mark.accept("poor_dictionary")
def test_a_features_edit_is_that_of_forward(tmp_path):
    model, folder = tiny.model("gpt_neox"), tmp_path
    for site in "m0", "resid.1":
        Sae.random(site, 16).save(folder / site)
    edit = {"m0.f1@1:": 2.0, "resid.1.error": lambda x: x / 2}
    logits = circuitjax.forward(model, TASK, edit=edit, dictionary=folder).logits
    scores = circuitjax.attribute(model, TASK, edit=edit, dictionary=folder)
    np.testing.assert_allclose(scores.clean, logits[:, 3] - logits[:, 6], atol=1e-4)
    np.testing.assert_allclose(scores.conservation_error, 0, atol=1e-4)


@pytest.mark.parametrize("family", ["gemma2", "gpt_neox"])
def test_a_prompts_graph_is_that_of_the_same_change_to_the_weights(family):
    model, ids = tiny.model(family), [7, 8, 9, 4]
    net = jax.tree.map(lambda x: x, model.transformer)
    blocks, width = net.blocks, model.config.d_head
    blocks.out.weight[...] = blocks.out.weight[...].at[1, :width].multiply(0.5)
    blocks.up.weight[...] = blocks.up.weight[...].at[0, :, 3].set(0)
    blocks.down.weight[...] = blocks.down.weight[...].at[0, 3].set(0)
    edit = {"a1.h0": lambda x: x / 2, "m0.n3": 0}
    if not model.config.output_norms:
        blocks.down.bias[...] = blocks.down.bias[...].at[0].add(V)
        edit["resid.1"] = lambda x: x + V
    wanted = circuitjax.explain(dataclasses.replace(model, transformer=net), ids, top_n=20)[0]
    found = circuitjax.explain(model, ids, top_n=20, edit=edit)[0]
    for name, x in vars(wanted).items():
        if np.asarray(x).dtype.kind == "f":
            np.testing.assert_allclose(getattr(found, name), x, atol=1e-4, err_msg=name)
        else:
            np.testing.assert_array_equal(getattr(found, name), x, err_msg=name)


@pytest.mark.parametrize(
    "edit, level, message",
    [
        ({"resid.1": lambda x: x - x.mean(1, keepdims=True)}, "node", "the same to every token"),
        ({"resid.1": lambda x: x / x.shape[1]}, "node", "the same to every token"),
        ({"resid.1@-1": lambda x: x.at[0].set(0)}, "node", "the same to every token"),
        ({"a1.h0.pattern": 0}, "node", "only in `forward`"),
        ({"m0@7": 0}, "node", "no token of a prompt of"),
        ({"resid.1": lambda x: 2 * x}, "edge", "may only add a vector"),
        ({"resid.1": V}, "edge", "may only add a vector"),
        ({"a1.h0.q": 0}, "edge", "cannot be edited"),
    ],
)
def test_refusals(edit, level, message):
    with pytest.raises(InputError, match=message):
        circuitjax.attribute(tiny.model("gpt_neox"), TASK, edit=edit, level=level)
