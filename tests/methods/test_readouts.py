"""Metrics on any site, and on both whole answers."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import circuitjax
from circuitjax import Circuit, InputError, Method, Readout
from circuitjax.tasks.task import Example, Task
from tests import hook_patching, numpy_model, span_task, tiny

SPANS = ("start", "A", "END")
TASK = Task(
    "unanswered",
    (
        Example(
            (7, 8, 9, 4, 2), (7, 8, 1, 4, 2), (), (), spans=("start", "start", "A", "A", "END")
        ),
        Example(
            (7, 8, 5, 6, 3, 2), (7, 8, 5, 9, 3, 2), (), (), spans=("start",) * 4 + ("A", "END")
        ),
        Example((7, 3, 9, 2), (7, 4, 9, 2), (), (), spans=("start", "A", "A", "END")),
    ),
    spans=SPANS,
)


def wavy(x):
    """A function of any array, in JAX or PyTorch, in which each number counts differently."""
    lib, flat = torch if isinstance(x, torch.Tensor) else jnp, x.reshape(-1)
    return lib.sin(flat * lib.cos(1.0 * lib.arange(len(flat)))).sum()


def at_span(example):
    return [t for t, span in enumerate(example.spans) if span == "A"]


# Each site, and the same among the hooks' sites.
SITES = {
    "resid.1@-1": lambda s, e: s["resid.1"][0, -1],
    "resid.final@A": lambda s, e: s["resid.2"][0, at_span(e)],
    "m1.n5@-2": lambda s, e: s["m1.neurons"][0, -2, 5],
    "a1.h2.pattern@-1": lambda s, e: s["a1.pattern"][0, 2, -1],
    "a1.k@1:": lambda s, e: s["a1.k"][0, 1:],
    "a0.h1@END": lambda s, e: s["a0.h*"][0, -1, 1],
    "logits@-1": lambda s, e: s["logits"][0, -1],
}
CASES = [
    *zip(("gemma2", "gpt_neox", "gpt2", "gemma2", "olmo3", "gpt_neox", "gpt2"), SITES, strict=True)
]


@pytest.mark.oracle
@pytest.mark.parametrize("family, site", CASES)
def test_scores_and_patches_match_hooks(pair_of, family, site):
    (model, reference), readout = pair_of(family), Readout(site, wavy)

    def measure(sites, example):
        return wavy(SITES[site](sites, example))

    found = circuitjax.attribute(model, TASK, metric=readout, method="eap")
    wanted, clean, corrupted = zip(
        *(hook_patching.eap(reference, e, measure) for e in TASK.examples), strict=True
    )
    np.testing.assert_allclose(found.per_example, wanted, atol=2e-4, rtol=1e-3)
    np.testing.assert_allclose([found.clean, found.corrupted], [clean, corrupted], atol=2e-4)
    keep = np.arange(10) % 3 > 0
    values = circuitjax.ablate(model, TASK, keep, metric=readout, ablation="counterfactual")
    wanted = [hook_patching.patched(reference, e, keep, measure) for e in TASK.examples]
    np.testing.assert_allclose(values.metric[0], wanted, atol=2e-4)
    assert np.isnan(values.best_label).all()


@pytest.mark.parametrize(
    "family, site",
    [("gemma2", "resid.1.mid@A"), ("gpt_neox", "m1.n5.pre@-1"), ("gemma2", "a1.h2.logits@-1")],
)
def test_edges_flow_into_the_site(family, site):
    model, readout = tiny.retuned(tiny.model(family), tiny.RECORDS[family]), Readout(site, wavy)
    scores = circuitjax.attribute(model, TASK, metric=readout, level="edge")
    change = (scores.corrupted - scores.clean).mean()
    for ends in (
        np.strings.startswith(scores.names, "input->"),
        np.strings.endswith(scores.names, "->logits"),
    ):
        assert scores.mean[ends].sum() == pytest.approx(change, abs=1e-4)
    assert scores["m1->logits"] == 0 or site.startswith("m1")
    eap = circuitjax.attribute(model, TASK, metric=readout, level="edge", method="eap")
    slopes = jax.grad(lambda keep: circuitjax.patch(model, TASK, keep, metric=readout).mean())
    np.testing.assert_allclose(-slopes(jnp.ones(len(eap.names))), eap.mean, atol=1e-4, rtol=1e-3)


@pytest.mark.oracle
@pytest.mark.parametrize("site, top", [("resid.1@-1", (1, 1)), ("resid.1.mid@-1", (2, 1))])
def test_an_edge_circuit_matches_numpy(site, top):
    model = tiny.model("gemma2")
    circuit, plain = Circuit.from_names(model, "input->logits"), numpy_model.Model(model)
    kept = np.random.default_rng(0).random(len(circuit.kept)) < 0.7
    cut = set(circuit.names[~kept])
    wanted = [
        wavy(
            plain.patch_edges(
                e.clean, cut.__contains__, plain.patch_edges(e.corrupted, lambda _: 0)[1], top=top
            )[0][-1]
        )
        for e in TASK.examples
    ]
    found = circuitjax.patch(
        model, TASK, dataclasses.replace(circuit, kept=kept), metric=Readout(site, wavy)
    )
    np.testing.assert_allclose(found, wanted, atol=2e-4)


def test_layers_above_the_site_are_not_run():
    model = tiny.model("gpt_neox", layers=3)
    net = jax.tree.map(lambda x: x, model.transformer)
    net.blocks.v.weight[...] = net.blocks.v.weight[...].at[2].set(jnp.nan)
    broken, readout = dataclasses.replace(model, transformer=net), Readout("resid.1@-1", wavy)
    scores = circuitjax.attribute(broken, TASK, metric=readout, level="edge")
    assert scores["a0.h1->logits"] and not scores["m1->logits"]
    held = dataclasses.replace(TASK, held_out=tiny.task(4).examples)
    found = circuitjax.evaluate(broken, held, scores, top_n=12, num_random=0)
    assert (
        np.isfinite(found.summary["circuit"]["metric"])
        and "accuracy" not in found.summary["circuit"]
    )


def test_a_readout_is_a_receiver_and_a_direct_target():
    model, direction = tiny.model("gpt_neox"), jnp.cos(jnp.arange(16.0))
    readout, ids = Readout("resid.1@-1", lambda x: x @ direction + 2), TASK.examples[0].clean
    direct = circuitjax.direct_logit_attribution(model, ids, readout)
    seen = circuitjax.forward(model, ids, cache=["a0.h1@-1", "m0@-1", "m1.n5.pre@-1"])
    assert direct.names[-3:] == ("a0.bias", "m0", "rest")
    for name in "a0.h1", "m0":
        np.testing.assert_allclose(direct[name], seen[f"{name}@-1"] @ direction, atol=1e-5)
    np.testing.assert_allclose(direct["rest"], 2, atol=1e-5)

    # With its norm held, a pre-activation is linear in the stream, so only biases are left.
    both = circuitjax.direct_logit_attribution(model, [ids, ids[:2]], Readout("m1.n5.pre@-1"))
    assert both.total[0] == pytest.approx(seen["m1.n5.pre@-1"][0].item(), abs=1e-5)
    assert both["rest"][0] == pytest.approx(both["rest"][1], abs=1e-5)

    paths = circuitjax.path_patch(model, TASK, "a0.h1", readout)
    other = circuitjax.forward(model, TASK.examples[0].corrupted, cache="a0.h1@-1")["a0.h1@-1"]
    assert paths.per_example[0, 0] == pytest.approx(
        ((other - seen["a0.h1@-1"]) @ direction)[0].item(), abs=1e-4
    )


def test_the_audit_reads_a_corrupted_prompt_at_the_partners(tmp_path):
    model, readout = tiny.model("gpt_neox"), Readout("resid.1@A", wavy)
    task = span_task.task()
    scores = circuitjax.attribute(model, task, metric=readout)
    circuitjax.attribute(model, task, metric=readout, method="exact", out=tmp_path)
    audit = json.loads((tmp_path / "run.json").read_text())["audit"]
    assert [audit["clean"], audit["corrupted"]] == pytest.approx(
        [scores.clean.mean(), scores.corrupted.mean()], abs=1e-4
    )


def test_a_function_is_read_anew_in_each_call():
    model, scale = tiny.model("gpt_neox"), [1.0]
    readout = Readout("resid.1@-1", lambda x: scale[0] * x[0])
    first = circuitjax.patch(model, TASK, np.ones(10), metric=readout)
    scale[0] = 3.0
    np.testing.assert_allclose(
        circuitjax.patch(model, TASK, np.ones(10), metric=readout), 3 * first, rtol=1e-5
    )


@pytest.mark.parametrize(
    "metric, message",
    [
        (None, "needs an answer, and the task unanswered has no column correct"),
        (Readout("resid.1@-1"), r"must take an array of shape \(16,\)"),
        (Readout("resid.*@-1", wavy), "reads one layer"),
        (Readout("resid.1@B", wavy), "the task's spans are start, A, END"),
        (Readout("resid.1@5", wavy), "names no token of the prompt"),
    ],
)
def test_refusals(metric, message):
    with pytest.raises(InputError, match=message):
        circuitjax.attribute(tiny.model("gpt_neox"), TASK, metric=metric)


def test_rows_need_no_answers():
    model = tiny.model("gpt_neox")
    (pair,) = circuitjax.load_task(model, [{"clean": "ab", "corrupted": "cb", "id": 1}]).examples
    assert pair.correct == pair.incorrect == ()
    task = circuitjax.load_task(model, [{"template": "{x}b.", "x": "a", "corrupted_x": "c"}])
    assert "x" in task.spans and task.examples[0].clean[:2] == pair.clean
    with pytest.raises(InputError, match="Rename corect"):
        circuitjax.load_task(model, [{"clean": "ab", "corrupted": "cb", "corect": "d"}])


ANSWERS = [((3, 4, 5), (3, 6, 7, 8)), ((9,), (1, 2)), ((4, 4, 4), (5,))]


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_logprob_diff_compares_whole_answers(pair_of, family):
    model, reference = pair_of(family)
    examples = [
        dataclasses.replace(e, correct=a, incorrect=b)
        for e, (a, b) in zip(TASK.examples, ANSWERS, strict=True)
    ]
    task = Task("whole", tuple(examples))

    def whole(example, answer):
        def measure(sites, _):
            logprobs = sites["logits"][0, len(example.clean) - 1 :].log_softmax(-1)
            return sum(logprobs[i, token] for i, token in enumerate(answer))

        fed = Example(example.clean + answer, example.corrupted + answer, (), ())
        return np.hstack(hook_patching.eap(reference, fed, measure))

    wanted = [whole(e, e.correct) - whole(e, e.incorrect) for e in examples]
    found = circuitjax.attribute(model, task, metric="logprob_diff", method=Method("eap"))
    np.testing.assert_allclose(
        np.column_stack([found.per_example, found.clean, found.corrupted]), wanted, atol=3e-4
    )
    secant = circuitjax.attribute(model, task, metric="logprob_diff", level="edge")
    np.testing.assert_allclose(secant.conservation_error, 0, atol=1e-4)
    empty = circuitjax.ablate(
        model, task, np.zeros(len(secant.names)), metric="logprob_diff", ablation="counterfactual"
    )
    np.testing.assert_allclose(empty.metric[0], found.corrupted, atol=3e-4)
