"""What results show in a notebook: a figure, a table and a short repr."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.patches import PathPatch

import circuitjax
from circuitjax import Circuit, Graphs, InputError
from circuitjax.figures.display import HELPS
from circuitjax.figures.skill_figures import memory_graph
from tests import tiny
from tests.reports import drawn

pytestmark = [
    pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning"),
    pytest.mark.accept("scored_pairs"),
]

RELEASED = Path(__file__).parents[1] / "data/releases/814adfa/finished"


def texts(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    return [text.get_text() for text in figure.axes[0].texts]


def test_scores_and_their_circuits():
    model, task = tiny.model("llama"), tiny.task()
    scores = circuitjax.attribute(model, task, by="position")
    best = next(iter(scores.top(1)))
    assert best in repr(scores) and len(repr(scores)) < 120
    np.testing.assert_array_equal(
        scores.plot().axes[0].images[0].get_array(), scores.stream_by_span.T
    )
    np.testing.assert_array_equal(
        scores.plot("heads").axes[0].images[0].get_array().ravel(), scores.mean
    )
    assert scores.plot("bars").axes[0].get_yticklabels()[0].get_text() == best
    assert "@" in scores.by_place().plot().axes[0].get_yticklabels()[0].get_text()
    with pytest.raises(InputError, match="no places"):
        scores.at(-1).plot("places")
    by_place = Circuit.of(scores).select(top_n=1)
    assert by_place.to_frame()["name"][0].partition("@")[0] in texts(by_place.plot())
    for names in ["a0.h1@-1", "m1"], ["input->m0@-1", "m0->logits@-1"], ["a0.h1", "m1.n3"]:
        assert names[0].rpartition(">")[2].partition("@")[0] in texts(
            Circuit.from_names(model, names).plot()
        )


def test_an_evaluation_plots_its_curve():
    model, task = tiny.model("llama"), tiny.task()
    scores = circuitjax.attribute(model, task)
    unable = circuitjax.evaluate(model, task, scores)
    assert "no finding" in repr(unable)
    with pytest.raises(InputError, match="no better than the empty circuit"):
        unable.plot()
    found = circuitjax.evaluate(model, task, scores, top_n=3, metric="kl")
    curve = found.to_frame().query("ranking == 'absolute' and requested > 0")
    np.testing.assert_array_equal(found.plot().axes[0].lines[0].get_ydata(), curve["faithfulness"])
    assert [0.9, 0.9] in [list(line.get_ydata()) for line in found.plot().axes[0].lines]
    assert f"3 nodes has faithfulness {found.summary['circuit']['faithfulness']:.3f}" in repr(found)
    with pytest.raises(InputError, match="no scores"):
        circuitjax.evaluate(model, task, Circuit.from_names(model, ["m*"]), metric="kl").plot()


def test_a_pruned_graph_draws_the_edges_on_the_most_paths():
    graphs = Graphs.load(RELEASED / "prune")
    edges = graphs.edges(index := int(graphs.edges_kept.argmax()))
    names = {name for name, _ in drawn.drawn(graphs.plot(index))[1]}
    assert len(names) == min(30, len(edges)) and names <= set(edges["name"])
    ends = [("m0", 0, "m1", 1), ("a0.h0", 0, "m1", 1), ("m1", 1, "m2", 2), ("m0", 0, "m2", 2)]
    edges = pd.DataFrame(ends, columns=["sender", "sender_layer", "receiver", "receiver_layer"])
    # The paths are the four edges, and the two ways through m1.
    paths = {arc.name: 6 * arc.score for arc in memory_graph("", edges).edges}
    assert paths == pytest.approx({"m1->m2": 3, "m0->m1": 2, "a0.h0->m1": 2, "m0->m2": 1})


def test_a_prompt_graph_names_its_largest_neurons():
    found = circuitjax.explain(tiny.model("llama"), ["a $b$ c", "x"], top_n=30)
    graph, table = found[0], found[0].to_frame()
    largest = table["name"][graph.is_later_neuron[table.index]][:5]
    neurons = [text for text in texts(found.plot(top_n=5)) if ".n" in text]
    assert neurons == [name.partition("@")[0] for name in largest]
    assert "logit" in texts(found.plot(1)) and len(found.to_frame()) == 2
    figure, names, weights = found.plot(), graph.names.tolist(), graph.matrix()
    drawn.assert_clear(figure)
    drawn.assert_joined(figure)
    signs = {
        (line.get_gid(), to_hex(line.get_edgecolor()) == HELPS)
        for line in figure.axes[0].patches
        if isinstance(line, PathPatch) and line.get_gid().count(".n") == 2
    }
    for name, is_blue in signs:
        source, target = map(names.index, name.split("->"))
        assert (weights[target, source] > 0) == is_blue
    assert len(signs) > 5
