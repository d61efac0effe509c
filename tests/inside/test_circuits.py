"""`forward` and `generate` under a circuit, and `forward` on a task and its batches."""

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
from tests.methods.test_steering import ANY, TASK, V, general

CORPUS = [[5, 6, 7, 8], [9, 1], [4, 4, 2, 3, 8, 8]]
PROMPTS = [list(e.clean) for e in TASK.examples]


def random_circuit(model, like, share=0.7, **options):
    circuit = Circuit.from_names(model, like, **options)
    return dataclasses.replace(
        circuit, kept=np.random.default_rng(0).random(len(circuit.kept)) < share
    )


def by_position(runs, length):
    """The runs' mean at the first position, and at each later one their mean over those."""
    later = np.concatenate([x[1:] for x in runs]).mean(0)
    return np.stack([np.mean([x[0] for x in runs], 0), *[later] * (length - 1)])


@pytest.mark.oracle
def test_a_steered_node_circuit_with_a_surveys_means_matches_hooks(pair_of):
    model, reference = pair_of("gemma2")
    circuit, found = random_circuit(model, "m0"), circuitjax.survey(model, CORPUS)
    runs = [hook_patching.run(reference, ids) for ids in CORPUS]
    seen = circuitjax.forward(model, TASK, circuit=circuit, ablation=found, edit=ANY, cache="m1@-1")
    for row, e in enumerate(TASK.examples):
        other = {
            name: torch.tensor(
                by_position([x[name][0].detach().numpy() for x in runs], len(e.clean))
            )
            for name in hook_patching.nodes(reference)
        }
        sites = hook_patching.masked(reference, e.clean, circuit.kept, other, general, e.spans)
        np.testing.assert_allclose(seen.logits[row], sites["logits"][0, -1].detach(), atol=2e-4)
        np.testing.assert_allclose(seen["m1@-1"][row], sites["m1"][0, -1].detach(), atol=2e-4)
    wanted = seen.logits[:, 3] - seen.logits[:, 6]
    np.testing.assert_allclose(
        circuitjax.patch(model, TASK, circuit, ablation=found, edit=ANY), wanted, atol=2e-4
    )


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gemma2", "gpt_neox"])
def test_an_edge_circuit_matches_numpy_and_generates_what_it_predicts(family):
    model = tiny.model(family)
    circuit, plain = random_circuit(model, "m0->logits"), numpy_model.Model(model)
    runs, cut = (
        [plain.patch_edges(ids, lambda _: 0)[1] for ids in CORPUS],
        set(circuit.names[~circuit.kept]),
    )

    def logits(ids):
        other = {name: by_position([x[name] for x in runs], len(ids)) for name in runs[0]}
        shift = np.outer(np.arange(len(ids)) >= 2, V)
        return plain.patch_edges(ids, cut.__contains__, other, (0, shift))[0]

    how = {
        "circuit": circuit,
        "ablation": circuitjax.survey(model, CORPUS),
        "edit": {"resid.1@2:": lambda x: x + V},
    }
    found = circuitjax.forward(model, PROMPTS, **how).logits
    np.testing.assert_allclose(found, [*map(logits, PROMPTS)], atol=2e-4)
    for ids, new in zip(
        PROMPTS, circuitjax.generate(model, PROMPTS, 4, return_ids=True, **how), strict=True
    ):
        assert new == [logits(ids + new[:step]).argmax() for step in range(4)]


@pytest.mark.accept("poor_dictionary")
@pytest.mark.parametrize(
    "like", ["m0.n1", ["m0->logits@A", "m0->logits@start", "m0->logits@END"], "m0.f1"]
)
def test_every_kind_of_circuit_is_that_of_ablate(like, tmp_path):
    model, options = tiny.model("gpt_neox"), {}
    if like == "m0.f1":
        Sae.random("m0", 16).save(tmp_path)
        options = {"dictionary": tmp_path}
    circuit = random_circuit(model, like, **options)
    # A survey of the task's own prompts has the task's own means.
    means = circuitjax.survey(model, PROMPTS, **options)
    wanted = circuitjax.ablate(model, TASK, circuit, ablation="mean").metric[0]
    logits = circuitjax.forward(model, TASK, circuit=circuit, ablation=means).logits
    np.testing.assert_allclose(logits[:, 3] - logits[:, 6], wanted, atol=2e-4)
    np.testing.assert_allclose(
        circuitjax.ablate(model, TASK, circuit, ablation=means).metric[0], wanted, atol=2e-4
    )


def test_refusals():
    model = tiny.model("gemma2")
    edges = Circuit.from_names(model, "m0->logits")
    for how, message in [
        ({"ablation": "zero"}, "give circuit too"),
        ({"circuit": edges, "ablation": "mean"}, "needs a task's pairs"),
        ({"circuit": edges, "cache": "a0.k"}, "keys and values of its own"),
        ({"circuit": edges, "edit": {"resid.1": 0}}, "may only add a vector"),
        ({"circuit": Circuit.from_names(model, "m0@A")}, "needs named spans"),
        ({"cache": "m0@A"}, "only the spans END and prompt"),
    ]:
        with pytest.raises(InputError, match=message):
            circuitjax.forward(model, PROMPTS, **how)


def test_a_span_is_each_examples_own_tokens():
    model = tiny.model("gpt_neox")
    edit = {"m0@A": lambda x: 2 * x}
    seen = circuitjax.forward(model, TASK, cache=["resid.1@A", "resid.1@END"], edit=edit)
    for row, e in enumerate(TASK.examples):
        start, count = e.spans.index("A"), e.spans.count("A")
        alone = circuitjax.forward(
            model,
            list(e.clean),
            cache="resid.1",
            edit={f"m0@{start}:{start + count}": edit["m0@A"]},
        )
        np.testing.assert_allclose(
            seen["resid.1@A"][row, :count], alone["resid.1"][0, start : start + count], atol=1e-5
        )
        np.testing.assert_allclose(seen["resid.1@END"][row], alone["resid.1"][0, -1], atol=1e-5)
        assert not seen["resid.1@A"][row, count:].any()
    with pytest.raises(InputError, match="may combine positions"):
        circuitjax.forward(model, TASK, edit={"m0@A": lambda x: x.mean(1, keepdims=True)})


def test_a_step_over_a_tasks_batches_compiles_once():
    model, task, traces = tiny.model("gpt_neox"), tiny.task(7, answer_tokens=(1, 2)), []

    def logit_diff(strength, model, batch):
        traces.append(None)
        source = circuitjax.forward(model, batch.corrupted, cache="resid.1@-1")["resid.1@-1"]
        edit = {"resid.1@-1": lambda x: x + strength * (source - x)}
        logits, rows = circuitjax.forward(model, batch.clean, edit=edit).logits, jnp.arange(3)
        values = logits[rows, batch.correct] - logits[rows, batch.incorrect]
        return values.sum(), values

    step = jax.jit(jax.grad(logit_diff, has_aux=True))
    slopes, values = zip(*(step(0.0, model, batch) for batch in task.batches(3)), strict=True)
    assert len(traces) == 1
    wanted = np.resize(circuitjax.patch(model, task, np.ones(10)), 9)
    np.testing.assert_allclose(np.ravel(values), wanted, atol=1e-4)
    first = next(task.batches(3))
    ends = [logit_diff(x, model, first)[0] for x in (-0.01, 0.01)]
    assert float(slopes[0]) == pytest.approx(float(ends[1] - ends[0]) / 0.02, rel=0.02)
    shuffled = np.concatenate([batch.clean.lengths for batch in task.batches(1, seed=1)])
    assert (
        sorted(shuffled) == sorted(lengths := [len(e.clean) for e in task.examples])
        and [*shuffled] != lengths
    )
