"""A folder is taken for a run's own only if the metric and the weights are really the same."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import circuitjax
from circuitjax.models import families
from circuitjax.models.loading import edits
from circuitjax.runs.folder import open_run
from circuitjax.tasks.metric_identity import metric_settings
from circuitjax.tasks.metrics import resolve
from tests import tiny

TASK = tiny.task(count=2)


def scaled(logits, correct, incorrect, factor):
    return (factor * logits)[correct] - logits[incorrect]


def nested(weights):
    inner = jax.jit(lambda logits: logits @ weights)
    return lambda logits, correct, incorrect: inner(logits)


def one_changed(index):
    return np.where(np.arange(5000) == index, 1 + 2e-7, 1).astype(np.float32)


@pytest.mark.parametrize(
    "make",
    [
        lambda k: functools.partial(scaled, factor=float(k)),
        lambda k: functools.partial(scaled, factor=one_changed(2000 + k)),
        lambda k: nested(jnp.asarray(one_changed(2000 + k))),
        lambda k: lambda logits, c, i: (jax.lax.stop_gradient if k else lambda x: x)(logits[c]),
        lambda k: lambda logits, *answers: logits[answers[k]],
    ],
    ids=["number", "array", "array inside jit", "gradient alone", "other answer"],
)
def test_a_metric_is_known_by_what_it_computes(make):
    config = families.read_config(tiny.settings("gpt2", vocab_size=5000))
    metrics = (resolve(make(k), TASK).fitted(config, TASK) for k in (0, 0, 1))
    first, again, other = (metric_settings(metric, 5000) for metric in metrics)
    assert first == again != other


def test_a_second_metric_in_one_folder_is_refused(tmp_path):
    model = tiny.model("gpt2")
    up, same, down = (functools.partial(scaled, factor=k) for k in (1.0, 1.0, -1.0))
    scores = circuitjax.attribute(model, TASK, metric=up, out=tmp_path)
    again = circuitjax.attribute(model, TASK, metric=same, out=tmp_path)
    np.testing.assert_array_equal(again.mean, scores.mean)
    with pytest.raises(circuitjax.InputError, match="metric_program was"):
        circuitjax.attribute(model, TASK, metric=down, out=tmp_path)


@pytest.mark.parametrize("setting", ["metric_program", "edited_weights"])
def test_a_folder_of_the_first_release_is_opened_with_a_warning(tmp_path, setting):
    with open_run(tmp_path, "attribute", {"metric_code": "a"}) as run:
        run.record(finished=True, format_version=1)
    now = open_run(tmp_path, "attribute", {"metric_code": "a", setting: "b"})
    with pytest.warns(circuitjax.InputWarning, match="too old to record"), now as run:
        assert run.finished
    with pytest.raises(circuitjax.InputError, match="metric_code was"):
        open_run(tmp_path, "attribute", {"metric_code": "c", setting: "b"}).__enter__()


def test_weights_edited_in_memory_are_another_model(tmp_path):
    folder = tiny.save(tiny.hugging_face("llama"), tmp_path / "model")
    model, out = circuitjax.load_model(folder), tmp_path / "run"
    circuitjax.attribute(folder, TASK, out=out)
    assert json.loads((out / "run.json").read_text())["settings"]["edited_weights"] is None
    circuitjax.attribute(model, TASK, out=out)
    halved = jax.tree.map(lambda x: x / 2 if x.ndim == 3 else x, model.transformer)
    with pytest.raises(circuitjax.InputError, match="edited_weights was None"):
        circuitjax.attribute(dataclasses.replace(model, transformer=halved), TASK, out=out)
    weight = model.transformer.blocks.down.weight
    weight[...] = weight[...].at[1, 2, 3].set(0)
    with pytest.raises(circuitjax.InputError, match="edited_weights was None"):
        circuitjax.attribute(model, TASK, out=out)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_checksum_tells_edits_apart_and_equal_weights_alike(dtype):
    def digest(edit):
        net = jax.tree.map(
            lambda x: edit(x) if x.ndim == 3 else x, tiny.model("gpt2", dtype=dtype).transformer
        )
        return edits.digest(net)

    changes = [jnp.array, jnp.negative, lambda x: x[::-1], lambda x: x.at[0, 0, 0].set(0)]
    assert digest(lambda x: x) == digest(jnp.array) and len({*map(digest, changes)}) == 4
