"""Integrated gradients and exact patching."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import special

import circuitjax
from circuitjax import Method
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges
from circuitjax.tasks.tokens import common_length
from tests import numpy_model, oracles, tiny

TASK = tiny.task(count=3, answer_tokens=(1, 2))


def test_eap_ig_matches_the_reference(gpt2, data):
    task = circuitjax.load_task(gpt2, data / "ioi16.csv", bos="always")
    expected = np.load(data / "edge_scores.npz")["eap_ig_inputs_5"]
    found = circuitjax.attribute(gpt2, task, level="edge", method="eap_ig")
    np.testing.assert_allclose(found.mean, expected, atol=2e-4, rtol=0)


def test_exact_patching_matches_the_reference(gpt2, data):
    task = circuitjax.load_task(gpt2, data / "ioi16.csv", bos="always", num_examples=2)
    expected = np.load(data / "node_scores.npz")
    found = circuitjax.attribute(gpt2, task, method=Method("exact", against="eap"))
    np.testing.assert_allclose(
        found.per_example, expected["exact_patching_first2"], atol=2e-4, rtol=0
    )
    means = expected["exact_patching_first2"].mean(0), expected["per_example"][:2].mean(0)
    assert found.agreement()["pearson"] == pytest.approx(np.corrcoef(*means)[0, 1], abs=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "olmo2"])
def test_gradients_over_activations_match_hooks_and_edges_sum_to_nodes(family, record, tmp_path):
    import torch

    reference = tiny.hugging_face(family)
    model, reference = circuitjax.load_model(tiny.save(reference, tmp_path)), reference.double()
    model = tiny.retuned(model, record)

    def by_hooks(e):
        clean, corrupted = (
            oracles.run(reference, x + e.correct)[1] for x in (e.clean, e.corrupted)
        )
        for site in clean:
            change, total = (corrupted[site] - clean[site]).detach(), 0
            for share in (1, 2 / 3, 1 / 3):
                logits, seen = oracles.run(
                    reference,
                    e.clean + e.correct,
                    edit=lambda *at, s=site, by=share * change: at[2] + (by if at[:2] == s else 0),
                )
                total += torch.autograd.grad(oracles.measure("logit_diff", logits, e), seen[site])[
                    0
                ]
            yield from (change * total / 3).sum((0, 2)).tolist()

    method = Method("eap_ig", ig_over="activations", ig_steps=3)
    expected = [list(by_hooks(example)) for example in TASK.examples]
    nodes = circuitjax.attribute(model, TASK, method=method)
    np.testing.assert_allclose(nodes.per_example, expected, atol=1e-4)
    edges = circuitjax.attribute(model, TASK, method=method, level="edge", per_example=True)
    sums = [np.bincount(graph_of(model.config).edges[0], row)[1:] for row in edges.per_example]
    np.testing.assert_allclose(sums, expected, atol=1e-4)


@pytest.mark.parametrize("metric", ["logit_diff", "kl"])
def test_the_inputs_edges_add_up_to_the_whole_effect(metric):
    model = tiny.model("gemma2")
    method = Method("eap_ig", ig_steps=400)
    found = circuitjax.attribute(
        model, TASK, level="edge", method=method, metric=metric, per_example=True
    )
    effect = (found.corrupted - found.clean) * (-1 if metric == "kl" else 1)
    from_input = found.per_example[:, graph_of(model.config).edges[0] == 0].sum(1)
    np.testing.assert_allclose(from_input, effect, atol=0.02 * np.abs(effect).max())


@pytest.mark.parametrize(("ablation", "metric"), [("counterfactual", "kl"), ("zero", "logprob")])
def test_exact_patches_the_edges_that_the_estimate_ranks_first(ablation, metric):
    model, how = tiny.model("llama"), {"level": "edge", "metric": metric}
    method = Method("exact", top_n=12, ablation=ablation)
    found = circuitjax.attribute(model, TASK, method=method, per_example=True, **how)
    names = Edges(graph_of(model.config)).names

    def measure(keep):
        values = circuitjax.patch(model, TASK, keep, ablation=ablation, metric=metric)
        return -values if metric == "kl" else values

    values = measure(np.append(found.names, "none")[:, None] != names)
    np.testing.assert_allclose(found.per_example.T, values[:-1] - values[-1], atol=1e-5)
    if metric == "kl":  # `patch` runs the same pass as `exact`, and the NumPy model does not.
        fed = [x.correct[: common_length(x.correct, x.incorrect)] for x in TASK.examples]
        runs = [
            dataclasses.replace(x, clean=x.clean + more, corrupted=x.corrupted + more)
            for x, more in zip(TASK.examples, fed, strict=True)
        ]
        logits = numpy_model.circuit_logits(model, runs, names)
        full, *cut = (special.softmax(logits(names != name), -1) for name in ("", *found.names))
        np.testing.assert_allclose(
            found.per_example.T, -special.rel_entr(full, cut).sum(-1), atol=1e-5
        )
        estimate = circuitjax.attribute(model, TASK, **how).mean
    else:
        estimate = -np.asarray(jax.grad(lambda keep: measure(keep).mean())(np.ones(len(names))))
    assert set(found.names) == set(names[np.argsort(-np.abs(estimate))[:12]])
    np.testing.assert_allclose(found.estimate, estimate[np.isin(names, found.names)], atol=1e-5)


@pytest.mark.parametrize(
    ("method", "options", "call", "message"),
    [
        ("eap-ig", {}, {}, "use one of secant, eap, eap_ig"),
        ("eap", {"ablation": "zero"}, {}, "ablation is an option of exact, .* not of eap"),
        ("acdc", {"threshold": float("nan")}, {}, "above 0"),
        ("learned", {"sparsity": 95}, {}, "it is a share"),
        ("learned", {"objective": "maximize"}, {"metric": "kl"}, "objective match"),
        ("acdc", {}, {"per_example": True}, "no scores for each example"),
        ("greedy", {}, {"metric": "kl"}, "takes no metric"),
    ],
)
def test_bad_settings(method, options, call, message):
    with pytest.raises(circuitjax.InputError, match=message):
        circuitjax.attribute(tiny.model("gpt2"), TASK, method=Method(method, **options), **call)
