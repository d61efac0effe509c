"""GPT-2 against the values of EAP-IG, TransformerLens, RelP and Li and Subramani's code."""

import numpy as np
import pytest

import circuitjax
from circuitjax.methods.eap import Eap
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges
from circuitjax.passes.pairs import Pairs
from circuitjax.runs.workspace import Workspace
from tests import tiny


@pytest.fixture(scope="module")
def task(gpt2, data):
    return circuitjax.load_task(gpt2, data / "ioi16.csv", bos="always")


def test_node_scores(gpt2, task, data):
    expected = np.load(data / "node_scores.npz")
    np.testing.assert_array_equal([e.clean for e in task.examples], expected["clean_tokens"])
    scores = circuitjax.attribute(gpt2, task, method="eap")
    np.testing.assert_array_equal(scores.names, expected["component_names"])
    np.testing.assert_allclose(scores.per_example, expected["per_example"], atol=2e-4, rtol=0)
    np.testing.assert_allclose(scores.mean, expected["edge_row_sums"][1:], atol=2e-4, rtol=0)
    assert scores.clean.mean() == pytest.approx(3.3401, abs=2e-4)
    assert scores.corrupted.mean() == pytest.approx(-3.5377, abs=2e-4)


@pytest.mark.parametrize("per_example", [False, True])
def test_edge_scores(gpt2, task, data, per_example, record):
    gpt2 = tiny.retuned(gpt2, record)
    expected = np.load(data / "edge_scores.npz")
    scores = circuitjax.attribute(gpt2, task, level="edge", per_example=per_example, method="eap")
    np.testing.assert_array_equal(scores.names, expected["edge_names"])
    np.testing.assert_array_equal(
        graph_of(gpt2.config).edges, (expected["src_index"], expected["dst_index"])
    )
    np.testing.assert_allclose(scores.mean, expected["eap"], atol=2e-4, rtol=0)
    assert (scores.per_example is not None) == per_example


def test_relp_node_scores(gpt2, data):
    """The authors' code shifts each GELU input by 1e-6, which moves scores by up to 1.3e-4."""
    expected = np.load(data / "backward_rules.npz")
    task = circuitjax.load_task(gpt2, data / "ioi16.csv", bos="always", num_examples=4)
    np.testing.assert_array_equal([e.clean for e in task.examples], expected["clean_tokens"])
    scores = circuitjax.attribute(gpt2, task, method="relp")
    assert np.abs(expected["relp"] - expected["eap"]).sum(1).max() > 1
    np.testing.assert_allclose(scores.per_example, expected["relp"].sum(1), atol=1e-3, rtol=0)


def test_the_authors_component_score(gpt2, task, data):
    expected = np.load(data / "circuit_reuse_scores.npz")["aligned"]
    pairs, edges = Pairs.of(gpt2, task, "logprob"), Edges(graph_of(gpt2.config))
    scores = Eap(gpt2, pairs, edges, circuitjax.Method("eap"), True, None).outgoing_magnitudes(
        Workspace()
    )
    np.testing.assert_allclose(scores.per_example, expected, atol=1e-3, rtol=0)
