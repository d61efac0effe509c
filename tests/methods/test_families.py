"""Attribution in every family, with all its shortcuts, against computations with none."""

import dataclasses
import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import circuitjax
from circuitjax.hardware import tuning
from circuitjax.methods.gradients import planning
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.reference import patch_edges
from circuitjax.passes.unpadded import Unpadded
from circuitjax.tasks.task import Example, Task
from circuitjax.tasks.tokens import common_length
from tests import numpy_model, oracles, tiny

SHORT = Example((7, 8, 9, 4, 2), (7, 8, 1, 5, 2), (3,), (6,), row=7)
TASK = Task("random", (*tiny.task(count=6, answer_tokens=(1, 3)).examples, SHORT))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(family):
        reference = tiny.hugging_face(family, layers=3)
        model = circuitjax.load_model(tiny.save(reference, tmp_path_factory.mktemp("model")))
        return model, reference.double()

    return load


@functools.cache
def hooked(load, family):
    """Each example's node scores, by PyTorch hooks."""
    return [oracles.scores(load(family)[1], example) for example in TASK.examples]


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiny.CORE)
def test_node_scores_match_hooks_and_finite_differences(family, load):
    model, reference = load(family)
    expected = hooked(load, family)
    scores = circuitjax.attribute(model, TASK, batch_size=4, method="eap")
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(scores.per_example, expected, atol=1e-4)
    np.testing.assert_allclose(scores.mean, np.mean(expected, axis=0), atol=1e-4)
    slopes = node_differences(reference, TASK.examples[0])
    np.testing.assert_allclose(scores.per_example[0], slopes, atol=2e-3 * np.abs(slopes).max())


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def packed(monkeypatch, model, task, **how):
    """Scores from packed suffixes, which would not pay in so small a model."""
    with monkeypatch.context() as patch:
        patch.setattr(planning, "_MOVING_ROWS", 0)
        patch.setattr(Unpadded, "of", spy := mock.Mock(wraps=Unpadded.of))
        scores = circuitjax.attribute(model, task, batch_size=4, per_example=True, **how)
    assert spy.called
    return scores


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gpt2", "olmo2"])
def test_packed_suffixes_match_hooks(family, load, monkeypatch):
    scores = packed(monkeypatch, load(family)[0], TASK, method="eap")
    np.testing.assert_allclose(scores.per_example, hooked(load, family), atol=1e-4)


@pytest.mark.parametrize(
    "how",
    [{"level": "edge"}, {"method": "eap_ig"}, {"method": "eap", "edit": {"m0": unit}}],
    ids=["edges", "eap_ig", "an edit that fails on zeros"],
)
def test_packed_suffixes_give_the_scores_of_padded_ones(how, load, monkeypatch):
    unequal = Example((7, 9, 4, 2), (7, 8, 1, 5, 2), (3,), (6,), partners=(0, 2, 3, 4), row=8)
    model, task = load("llama")[0], Task("mixed", (*TASK.examples[1:], unequal))
    found = packed(monkeypatch, model, task, **how)
    monkeypatch.setattr(planning, "_packed", lambda pairs, bucket, *_: [bucket])
    expected = circuitjax.attribute(model, task, per_example=True, **how)
    np.testing.assert_allclose(found.per_example, expected.per_example, atol=1e-5)


def node_differences(reference, example, step=1e-2):
    corrupted = oracles.run(reference, example.corrupted + example.correct)[1]
    slopes = []
    for site, other in corrupted.items():
        for part in range(other.shape[1]):

            def moved(by, site=site, part=part, other=other):
                def edit(layer, kind, value):
                    if (layer, kind) == site:
                        value = value.clone()
                        value[:, part] += by * (other - value)[:, part]
                    return value

                logits = oracles.run(reference, example.clean + example.correct, edit=edit)[0]
                return oracles.measure("logit_diff", logits, example).item()

            slopes.append((moved(step) - moved(-step)) / (2 * step))
    return slopes


@jax.jit
@jax.grad
def gradient(keep, net, clean, corrupted, at, answers):
    logits = patch_edges(net, clean, corrupted, keep)[at]
    return logits[answers[0]] - logits[answers[1]]


@pytest.fixture(scope="module")
def edge_scores(load):
    """A CPU scores edges by layer, and an accelerator by tiles of tokens."""

    @functools.cache
    def score(family, tile_tokens):
        model = tiny.retuned(load(family)[0], tuning.ACCELERATOR if tile_tokens else tuning.CPU)
        with mock.patch.object(planning, "tile_tokens", lambda model: tile_tokens):
            return circuitjax.attribute(model, TASK, level="edge", per_example=True, method="eap")

    return score


# By layer, and by tiles: in turn, those of parts of an example and those of two or more examples.
_TILES = dict(zip(tiny.CORE, itertools.cycle([4, 25])))
EDGE_CASES = [
    (family, _TILES[family] if is_tiled else None)
    for family, is_tiled in tiny.families_with(False, True)
]


@pytest.mark.parametrize(("family", "tile_tokens"), EDGE_CASES)
def test_edge_scores_are_the_mask_gradient_and_sum_to_node_scores(
    family, tile_tokens, load, edge_scores
):
    model, edges = load(family)[0], edge_scores(family, tile_tokens)
    graph = graph_of(model.config)
    for example, scores in zip(TASK.examples, edges.per_example, strict=True):
        i = common_length(example.correct, example.incorrect)
        runs = [np.resize(x + example.correct, 12) for x in (example.clean, example.corrupted)]
        answers = np.array([example.correct[i], example.incorrect[i]])
        full = jnp.ones((graph.n_sources, graph.n_readers))
        expected = gradient(full, model.transformer, *runs, len(example.clean) - 1 + i, answers)
        np.testing.assert_allclose(scores, -np.asarray(expected)[graph.edges], atol=1e-4)

    sums = [np.bincount(graph.edges[0], scores)[1:] for scores in edges.per_example]
    np.testing.assert_allclose(sums, hooked(load, family), atol=1e-4)


@functools.cache
def finite_differences(load, family):
    """The score of each edge for the pair `SHORT`."""
    model, step = load(family)[0], 1e-7
    plain = numpy_model.Model(model)
    other = plain.patch_edges(SHORT.corrupted, lambda edge: 0)[1]

    def metric(name, moved):
        logits = plain.patch_edges(SHORT.clean, lambda edge: moved * (edge == name), other)[0]
        return logits[3] - logits[6]

    names = Edges(graph_of(model.config)).names.tolist()
    return (np.array([metric(name, step) for name in names]) - metric("", 0)) / step


@pytest.mark.oracle
@pytest.mark.parametrize(("family", "tile_tokens"), EDGE_CASES)
def test_each_edge_is_a_finite_difference_of_the_numpy_model(
    family, tile_tokens, load, edge_scores
):
    """The hooks vouch only for a source's sum. This holds its split among q, k, v and the rest."""
    scores, expected = edge_scores(family, tile_tokens), finite_differences(load, family)
    for kind in "qkv":
        assert np.abs(expected[np.strings.endswith(scores.names, f"<{kind}>")]).max() > 0.003
    np.testing.assert_allclose(scores.per_example[-1], expected, atol=1e-4)


@pytest.mark.parametrize("tile_tokens", [3, 20])
def test_tiles_that_do_not_divide_the_batch_count_each_token_once(load, tile_tokens, monkeypatch):
    model, task = load("llama")[0], tiny.task(count=5, lengths=(7, 7), seed=1)
    assert max(Pairs.of(model, task, None).suffix_lengths) == 7
    expected = circuitjax.attribute(model, task, level="edge", per_example=True)
    monkeypatch.setattr(planning, "tile_tokens", lambda model: tile_tokens)
    each, summed = (circuitjax.attribute(model, task, level="edge", per_example=p) for p in (1, 0))
    np.testing.assert_allclose(each.per_example, expected.per_example, atol=1e-5)
    np.testing.assert_allclose(summed.mean, expected.mean, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize(("level", "metric"), [("neuron", "logprob"), ("node", "prob_diff")])
def test_other_levels_and_metrics_match_hooks(family, level, metric, load):
    model, reference = load(family)
    sets = {"correct_set": tuple(range(100)), "incorrect_set": tuple(range(100, 130))}
    examples = tuple(dataclasses.replace(example, **sets) for example in TASK.examples)
    task = dataclasses.replace(TASK, examples=examples)
    expected = np.array([oracles.scores(reference, e, level, metric) for e in examples])
    scores = circuitjax.attribute(
        model, task, level=level, metric=metric, per_example=True, method="eap"
    )
    np.testing.assert_allclose(scores.per_example, expected, atol=1e-4 * np.abs(expected).max())
    for prompt, found in (("clean", scores.clean), ("corrupted", scores.corrupted)):
        logits = [oracles.run(reference, getattr(e, prompt) + e.correct)[0] for e in examples]
        values = [
            oracles.measure(metric, *each).item() for each in zip(logits, examples, strict=True)
        ]
        np.testing.assert_allclose(found, values, atol=1e-4)
