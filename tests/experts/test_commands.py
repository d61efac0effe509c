"""The public functions on a mixture of experts: each is right, or refuses it by name."""

import dataclasses

import numpy as np
import pytest
import torch

import circuitjax
from circuitjax import Circuit, InputError
from tests import tiny
from tests.experts import plain

TEXTS = [tuple(range(5, 250, 20)), (9, 8, 7, 100, 3)]
CLOSE = {"atol": 3e-5, "rtol": 1e-4}
EDITS = {"m0.e1.router": -np.inf, "m0.e2.gate": 0.5, "m1.e4.router": 9, "m1.e4": lambda x: -x}


def edited(name, x):
    """`EDITS`, for `plain.run`."""
    if name == "m0.router":
        x[:, 1] = -torch.inf
    if name == "m0.gates":
        x[:, 2] = 0.5
    if name == "m1.router":
        x[:, 4] = 9
    if name == "m1.experts":
        x[:, 4] *= -1
    return x


@torch.no_grad()
def test_experts_can_be_read_and_forced_in_or_out(mixture):
    model, reference = mixture("qwen3_moe")
    sites = ["m1.router", "m0.gates", "m1.gates", "m1.experts"]
    found = circuitjax.forward(model, TEXTS[0], cache=sites, edit=EDITS)
    logits_TV, seen = plain.run(reference, TEXTS[0], edited)
    assert (seen["m0.gates"] > 0).sum(1).max() == 3
    np.testing.assert_allclose(found.logits[0], logits_TV[-1], **CLOSE)
    for site in sites:
        np.testing.assert_allclose(found[site][0], seen[site], **CLOSE)
    np.testing.assert_array_equal(found["m1.e4.gate"], found["m1.gates"][..., 4])
    forced = circuitjax.forward(model, TEXTS[0], cache=sites, edit={"m0.e1.router": np.inf})
    assert (forced["m0.gates"] == np.eye(6)[1]).all()


@torch.no_grad()
def test_generation_follows_the_edited_routes(mixture):
    model, reference = mixture("qwen3_moe")
    expected = TEXTS[1]
    for _ in range(3):
        expected += (plain.run(reference, expected, edited)[0][-1].argmax().item(),)
    found = circuitjax.generate(model, TEXTS[1], 3, edit=EDITS, return_ids=True)
    assert np.ravel(found).tolist() == list(expected[-3:])


@torch.no_grad()
def test_a_survey_gives_loads_top_examples_and_means_to_ablate_to(mixture):
    model, reference = mixture("olmoe")
    found = circuitjax.survey(model, TEXTS, sites=["m1.gates"])
    seen = [plain.run(reference, text)[1] for text in TEXTS]
    gates = [each["m1.gates"][1:].numpy() for each in seen]
    np.testing.assert_allclose(found.firing["m1.gates"], (np.vstack(gates) > 0).mean(0))
    for expert in range(6):
        largest = sorted((x[:, expert].max() for x in gates if x[:, expert].any()), reverse=True)
        np.testing.assert_allclose(found.top(f"m1.e{expert}")["activation"], largest, **CLOSE)
    assert found.top("m1.e5.gate").equals(found.top("m1.e5"))

    def to_mean(name, x):
        if name == "m0.experts":
            x[0, 3] = torch.stack([each[name][0, 3] for each in seen]).mean(0)
            x[1:, 3] = torch.cat([each[name][1:, 3] for each in seen]).mean(0)
        return x

    circuit = Circuit.from_names(model, ["m0.e3"]).complement()
    ablated = circuitjax.forward(model, TEXTS[0], circuit=circuit, ablation=found)
    expected_V = plain.run(reference, TEXTS[0], to_mean)[0][-1]
    np.testing.assert_allclose(ablated.logits[0], expected_V, **CLOSE)


@torch.no_grad()
def test_direct_attribution_splits_a_block_among_its_experts(mixture):
    model, reference = mixture("olmoe")
    nodes, units = (
        circuitjax.direct_logit_attribution(model, TEXTS[0], 3, 6, level=level)
        for level in ("node", "expert")
    )
    np.testing.assert_allclose(nodes.values.sum(1), nodes.total, **CLOSE)
    head, written = reference.lm_head.weight, plain.run(reference, TEXTS[0])[1]["m0.experts"][-1]
    unscaled = (written * reference.model.norm.weight @ (head[3] - head[6])).numpy()
    found = [units[f"m0.e{expert}"][0] for expert in range(6)]
    np.testing.assert_allclose(found, unscaled / unscaled.sum() * nodes["m0"], **CLOSE)


@pytest.mark.parametrize("names", [["a0.h1", "m1.e5"], ["m0", "m1.e5@-1"]])
def test_a_circuit_of_experts_is_saved_and_read(tmp_path, names):
    circuit = Circuit.from_names(tiny.model("olmoe"), names)
    circuit.save(tmp_path / "circuit.json")
    again = Circuit.load(tmp_path / "circuit.json")
    assert again.level == "expert" and list(again.names) == list(circuit.names)
    assert again.kept.sum() == (2 if "a0.h1" in names else 13)


@pytest.mark.slow
def test_the_reuse_study_compares_circuits_of_experts(mixture, tmp_path):
    model, held_out = mixture("qwen3_moe")[0], tiny.task(4, 9, lengths=(6, 6)).examples
    tasks = [
        dataclasses.replace(tiny.task(4, seed, lengths=(6, 6)), name=name, held_out=held_out)
        for seed, name in enumerate("ab")
    ]
    how = {"top_k": [50], "thresholds": [50], "num_controls": 2, "unrelated_control": False}
    settings = circuitjax.ReuseSettings(level="expert", **how)
    tables = circuitjax.study_reuse(model, tasks, settings, out=tmp_path, progress=False)
    scores = circuitjax.attribute(model, tasks[0], level="expert", per_example=True)
    is_top = (-np.abs(scores.per_example)).argsort(1).argsort(1) < 10
    shared = Circuit.from_names(model, scores.names[is_top.mean(0) >= 0.5])
    held = dataclasses.replace(tasks[0], examples=held_out)
    expected = circuitjax.ablate(model, held, shared.complement()).metric.mean()
    rows = tables["ablations"].query("circuits == 'expert' and task == 'a' and on == 'a'")
    np.testing.assert_allclose(rows.set_index("group").loc["shared", "metric"], expected, **CLOSE)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: circuitjax.attribute(m, tiny.task(), level="neuron"),
        lambda m: circuitjax.forward(m, "ab", cache="m0.n1"),
        lambda m: circuitjax.forward(m, "ab", edit={"m0.pre": 0}),
        lambda m: circuitjax.survey(m, ["ab"], sites=["m*.neurons"]),
        lambda m: circuitjax.direct_logit_attribution(m, "ab", level="neuron"),
        lambda m: Circuit.from_names(m, ["m0.n1"]),
        lambda m: circuitjax.explain(m, "ab"),
        lambda m: circuitjax.prune(m, "ab"),
        lambda m: circuitjax.decompose(m, "ab"),
        lambda m: circuitjax.masked_logits(m, "ab", np.ones((18, 18))),
        lambda m: circuitjax.study_skills(m, ["induction"]),
    ],
)
def test_what_needs_dense_mlps_is_refused(call):
    with pytest.raises(InputError, match="needs dense MLPs, and this model is a mixture"):
        call(tiny.model("olmoe"))


@pytest.mark.parametrize(
    "call",
    [
        lambda m: circuitjax.attribute(m, tiny.task(), level="expert"),
        lambda m: circuitjax.forward(m, "ab", cache="m0.gates"),
        lambda m: Circuit.from_names(m, ["m0.e1"]),
    ],
)
def test_a_dense_model_has_no_experts(call):
    with pytest.raises(InputError, match="needs a mixture of experts"):
        call(tiny.model("llama"))
