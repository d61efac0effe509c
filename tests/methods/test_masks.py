"""ACDC, the output-preserving search and learned masks, on both graphs, against plain loops."""

import jax
import numpy as np
import pytest
from scipy import special

import circuitjax
from circuitjax import Method
from circuitjax.memory import texts
from circuitjax.memory.edges import MemoryEdges
from circuitjax.methods.acdc import acdc_loop
from circuitjax.methods.estimates import mask_scores
from circuitjax.methods.learned import top_k
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges
from circuitjax.runs import checkpoints
from circuitjax.runs.workspace import Workspace
from circuitjax.tasks.metrics import built_in
from tests import numpy_model, tiny

TASK = tiny.task(count=3, lengths=(5, 5))


def edge_logits(model):
    """A function from a mask of edges to each example's logits, by the NumPy model."""
    return numpy_model.circuit_logits(model, TASK.examples, Edges(graph_of(model.config)).names)


def kl(model_logits, logits):
    return (
        special.rel_entr(special.softmax(model_logits, -1), special.softmax(logits, -1))
        .sum(-1)
        .mean()
    )


def plain_acdc(logits, order, threshold):
    keep, distance = np.ones(len(order), bool), 0
    whole = logits(keep)
    for entry in order:
        keep[entry] = False
        if (new := kl(whole, logits(keep))) - distance < threshold:
            distance = new
        else:
            keep[entry] = True
    return keep


@pytest.mark.parametrize("family", ["gpt_neox", "llama", "olmo2"])
def test_acdc_on_edges(family):
    model = tiny.model(family)
    found = circuitjax.attribute(model, TASK, level="edge", method=Method("acdc", threshold=3e-3))
    order = np.lexsort(graph_of(model.config).edges)[::-1]
    expected = plain_acdc(edge_logits(model), order, 3e-3)
    assert 5 < expected.sum() < len(expected) - 5
    np.testing.assert_array_equal(found.kept, expected)
    np.testing.assert_array_equal(found.mean <= -3e-3, expected)


def test_acdc_on_nodes():
    model = tiny.model("gpt2", layers=3)
    found = circuitjax.attribute(model, TASK, method=Method("acdc", threshold=0.05))
    sources = graph_of(model.config).edges[0]
    of_edges = edge_logits(model)
    logits = lambda keep: of_edges(np.append(True, keep)[sources])  # noqa: E731
    expected = plain_acdc(logits, range(14, -1, -1), 0.05)
    assert 0 < expected.sum() < 15
    np.testing.assert_array_equal(found.kept, expected)


def test_the_greedy_search_keeps_every_examples_token():
    model = tiny.model("llama")
    found = circuitjax.attribute(model, TASK, level="edge", method="greedy")
    keep = np.ones(len(found.kept), bool)
    logits = edge_logits(model)
    tokens = logits(keep).argmax(-1)
    for entry in np.lexsort(graph_of(model.config).edges):
        keep[entry] = False
        keep[entry] = (logits(keep).argmax(-1) != tokens).any()
    assert 5 < keep.sum() < len(keep) - 5
    np.testing.assert_array_equal(found.kept, keep)


@pytest.mark.parametrize("paired", [True, False])
def test_acdc_and_eap_on_the_memory_graph_for_each_text(paired):
    model, examples = tiny.model("gpt2", layers=3), tiny.task(count=2, lengths=(3, 6)).examples
    edges, net = MemoryEdges.of(model.config), model.transformer
    problem = texts.prepare(net, examples, built_in("kl"), paired=paired)
    found = Workspace().run(acdc_loop(*problem, texts.receivers(edges), 1e-3))
    problem = texts.prepare(net, examples, built_in("logit_diff"), paired=paired)
    for e, kept, scores in zip(
        examples, found["keep"], mask_scores(*problem, edges.count, [1]), strict=True
    ):
        other = circuitjax.decompose(model, e.corrupted).senders if paired else None

        def logits(keep_E, e=e, other=other):
            keep = jax.numpy.ones((edges.size, edges.size)).at[edges.ends].set(keep_E)
            return circuitjax.masked_logits(model, e.clean, keep, replacement=other)

        expected = plain_acdc(lambda keep: np.float64(logits(keep)), range(edges.count)[::-1], 1e-3)
        assert 0 < expected.sum() < edges.count
        np.testing.assert_array_equal(kept, expected)
        slope = jax.grad(
            lambda keep, e=e: logits(keep)[e.correct[0]] - logits(keep)[e.incorrect[0]]
        )
        np.testing.assert_allclose(scores, -slope(np.ones(edges.count)), atol=1e-5)


def test_top_k_is_hard_and_its_gradient_keeps_the_size():
    weights = np.array([0.3, -1.0, 2.0, 0.1, -4.0], np.float32)
    np.testing.assert_array_equal(top_k(weights, 2), [1, 0, 1, 0, 0])
    slopes = np.asarray(jax.jacrev(top_k)(weights, 2))
    assert (np.diag(slopes) > 0).all()
    np.testing.assert_allclose(slopes.sum(0), 0, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"sparsity": 0.8}, {"objective": "maximize"}])
def test_learning_improves_on_its_start(options):
    model = tiny.model("llama", seed=1)
    method = Method("learned", train_steps=300, **options)
    start, learned = (
        circuitjax.attribute(model, TASK, level="edge", method=m) for m in ("eap_ig", method)
    )
    ranking = "helpful" if "objective" in options else "absolute"
    sizes = [round(0.2 * len(start.mean))] if "sparsity" in options else [5, 10, 20, 40]
    whole, losses = circuitjax.patch(model, TASK, np.ones(len(start.mean))), []
    for scores in (start, learned):
        masks = [circuitjax.Circuit.of(scores).select(top_n=n, ranking=ranking).kept for n in sizes]
        values = circuitjax.patch(model, TASK, np.stack(masks))
        losses.append(-values.mean() if "objective" in options else np.abs(values - whole).mean())
    assert losses[1] < losses[0] - 0.2 * abs(losses[0])
    if "sparsity" in options:
        np.testing.assert_array_equal(learned.kept, masks[0])


@pytest.mark.parametrize(
    "method", [Method("acdc", threshold=3e-3), Method("learned", train_steps=9)]
)
def test_an_interrupted_run_carries_on_to_the_same_scores(method, record, tmp_path, monkeypatch):
    model = tiny.retuned(tiny.model("llama"), record)
    options = {"level": "edge", "method": method, "batch_size": None if method.is_search else 2}
    expected, offer, offers = (
        circuitjax.attribute(model, TASK, **options),
        checkpoints.Checkpoints.offer,
        [],
    )

    def stop_at_the_fifth(self, state):
        if np.ndim(state().get("done", [])):  # The scores that training starts from.
            return
        offers.append(int(state()["done"]))
        if len(offers) == 5:
            monkeypatch.setattr(checkpoints, "SAVE_EVERY_S", 0)
            offer(self, state)
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.Checkpoints, "offer", stop_at_the_fifth)
    with pytest.raises(KeyboardInterrupt):
        circuitjax.attribute(model, TASK, **options, out=tmp_path)
    np.testing.assert_array_equal(
        circuitjax.attribute(model, TASK, **options, out=tmp_path).mean, expected.mean
    )
    assert offers[:7] == [1, 2, 3, 4, 5, 6, 7]
