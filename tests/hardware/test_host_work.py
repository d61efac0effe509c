"""What the host does around the kernels: plans, traces, and arrays sent and fetched."""

import collections
import dataclasses
import json

import jax
import numpy as np
import pytest

import circuitjax
from circuitjax import Method
from circuitjax.api.audit import Auditor
from circuitjax.hardware import sharding, threads, tuning
from circuitjax.methods import eap
from circuitjax.methods.gradients import planning
from circuitjax.models import cost
from circuitjax.models.loading import edits
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges
from circuitjax.passes import sweep, tree_kernels
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.runs import checkpoints
from circuitjax.runs.workspace import Workspace
from circuitjax.tasks.task import Task
from tests import oracles, tiny

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")

TASK = tiny.task(8, lengths=(5, 5))


@pytest.fixture
def model(forced):
    return tiny.model("llama", layers=3)


@pytest.fixture
def traces(monkeypatch):
    """Counts, by name, the functions that JAX traces and those that it compiles."""
    counts = collections.Counter()

    def listen(event, duration, fun_name="", **_):
        counts[event.rpartition("/")[2], fun_name] += 1

    monkeypatch.setattr("circuitjax.hardware.tuning.MOST_KERNELS", 10**6)  # Earlier tests count.
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield counts
    jax.monitoring.unregister_event_duration_listener(listen)


def spy(monkeypatch, module, name):
    """Lists the arguments and the result of each call."""
    function, calls = getattr(module, name), []

    def call(*arguments, **options):
        calls.append((arguments, function(*arguments, **options)))
        return calls[-1][1]

    monkeypatch.setattr(module, name, call)
    return calls


def sizes(calls):
    return [leaf.size for _, result in calls for leaf in jax.tree.leaves(result)]


@pytest.mark.parametrize(("record", "buckets"), [(tuning.ACCELERATOR, 1), (tuning.CPU, 2)])
def test_a_fresh_run_plans_once_and_traces_one_kernel_a_bucket(
    record, buckets, traces, tmp_path, monkeypatch
):
    model = tiny.model("llama")
    # Compiling costs as many tokens as it does on GPT-2.
    flops = record.compile_flops * cost.token_flops(model.config) / 170e6
    model = tiny.retuned(model, record, compile_flops=flops)
    edits.note_loaded(model.transformer, model.commit)  # Edited weights would need a checksum.
    short, long = tiny.task(60, lengths=(3, 6)), tiny.task(9, lengths=(90, 99))
    plans = spy(monkeypatch, planning, "plan")
    task = Task("mixed", short.examples + long.examples)
    circuitjax.attribute(model, task, level="edge", batch_size=7, out=tmp_path)
    ((_, plan),) = plans
    assert len(plan.buckets) == traces["jaxpr_trace_duration", "score_batch"] == buckets
    compiled = {name: n for (event, name), n in traces.items() if event.startswith("backend")}
    assert compiled == {"jit(score_batch)": buckets, "jit(_judge)": 1}


@pytest.mark.parametrize("metric", ["logit_diff", "prob_diff"])
def test_the_audit_from_the_scoring_pass_is_that_of_the_hooks(metric, tmp_path, monkeypatch):
    reference = tiny.hugging_face("gemma2")
    model, examples = circuitjax.load_model(tiny.save(reference, tmp_path / "model")), []
    for example in tiny.task(30).examples:
        if example.row % 3 == 0:
            best = int(oracles.run(reference, example.clean)[0][-1].argmax())
            example = dataclasses.replace(example, correct=(best,), incorrect=((best + 1) % 256,))
        examples.append(example)
    task = Task("guessable", (examples[1], *examples[1:]))  # Two equal prompts share a read.
    own_pass = dataclasses.asdict(Auditor(model, task, metric, None).audit())
    monkeypatch.setattr(tree_kernels, "ablate_batch", lambda *_, **__: pytest.fail("A second pass"))
    circuitjax.attribute(model, task, metric=metric, batch_size=8, out=tmp_path / "run")
    found = json.loads((tmp_path / "run/run.json").read_text())["audit"]
    assert found == pytest.approx(own_pass, abs=1e-5)
    sample = [task.examples[place] for place in np.linspace(0, 29, 24).round().astype(int)]
    _, top_token, best_label = oracles.ablated(reference, sample, np.ones(10, bool), "zero")
    assert 0 < found["top_token_accuracy"] == top_token.mean() < 1
    assert found["best_label_accuracy"] == best_label.mean()


def test_a_long_run_is_audited_before_it_starts(model, tmp_path, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(eap, "score_batch", interrupt)
    for name, compile_flops in ("short", 1e9), ("long", 1):
        with pytest.raises(KeyboardInterrupt):
            tuned = tiny.retuned(model, compile_flops=compile_flops)
            circuitjax.attribute(tuned, TASK, out=tmp_path / name)
        assert ("accuracy is" in capsys.readouterr().err) == (name == "long")


@pytest.mark.parametrize(("count", "ahead"), [(5, 2), (1, 2), (0, 2), (3, 0)])
def test_calls_are_made_ahead_of_the_results_that_are_read(count, ahead):
    made = []
    calls = ((made.append(number) or number, np.array(number)) for number in range(count))
    seen = [(label, int(array), len(made)) for label, array in threads.queued(calls, ahead)]
    assert seen == [(n, n, min(n + 1 + ahead, count)) for n in range(count)]


@pytest.mark.parametrize("level", ["neuron", "edge"])
def test_only_a_batchs_sum_is_fetched(model, level, monkeypatch):
    expected = circuitjax.attribute(model, TASK, level=level, per_example=True)
    calls = spy(monkeypatch, eap, "score_batch")
    found = circuitjax.attribute(model, TASK, level=level, batch_size=3)
    assert [result.scores.shape for _, result in calls] == [(1, len(found.mean))] * 3
    np.testing.assert_allclose(found.mean, expected.per_example.mean(0), atol=1e-5)


def test_a_sweep_sends_each_mask_once_for_all_batches(model, monkeypatch):
    pairs = Pairs.of(model, TASK, None)
    patcher = Patcher(model, pairs, Edges(graph_of(model.config)), "counterfactual", batch_size=3)
    masks = np.random.default_rng(0).random((4, patcher.parts.size)) < 0.8
    sent, passes = spy(monkeypatch, sharding, "replicate"), spy(monkeypatch, sweep, "_rerun")
    found = Workspace().run(sweep.sweep("", patcher, masks.__getitem__, 4))["values"]
    assert (len(passes), sizes(sent).count(patcher.parts.size)) == (12, 4)
    passed = [leaf for arguments, _ in passes for leaf in jax.tree.leaves(arguments[:-1])]
    assert all(isinstance(leaf, jax.Array) for leaf in passed)
    np.testing.assert_allclose(found, circuitjax.patch(model, TASK, masks), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "fetches"),
    # The scores that training starts from, and its result. A search's kept edges, and their rises.
    [(Method("learned", train_steps=12), 2), (Method("acdc", threshold=3e-3), 2)],
    ids=["learned", "acdc"],
)
def test_a_methods_state_is_fetched_only_at_its_end(model, method, fetches, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SAVE_EVERY_S", np.inf)
    fetch, fetched = sharding.fetch, []

    def count(arrays):
        fetched.extend(x.size for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array))
        return fetch(arrays)

    monkeypatch.setattr(sharding, "fetch", count)
    circuitjax.attribute(model, TASK, level="edge", method=method, out=tmp_path)
    assert fetched.count(graph_of(model.config).n_edges) == fetches


def test_the_searchs_masks_cross_only_at_the_ends_of_a_pass(model, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SAVE_EVERY_S", np.inf)
    sent, fetched = spy(monkeypatch, sharding, "split"), spy(monkeypatch, sharding, "fetch")
    graphs = circuitjax.prune(model, [(5, 77), (200, 3)], progress=False, out=tmp_path)
    size = graphs.mask().size  # There are 18 receivers.
    assert sizes(sent).count(size) == 1 and sizes(fetched).count(size) == 3
