"""The drawn circuit, checked on its figure: what is joined to what, and what crosses what."""

import dataclasses
import itertools

import numpy as np
import pytest

from circuitjax import Circuit, InputError, InputWarning
from circuitjax.figures.backbone import label
from circuitjax.parts.graph import Shape
from circuitjax.parts.kinds import Edges, Neurons, Nodes
from tests import made
from tests.reports.drawn import assert_clear, assert_joined, drawn, ends

SHAPE = Shape(n_layers=6, n_heads=4, n_kv_readers=4, d_model=8, parallel=False)


def random_scores(parts, seed=0):
    mean = np.random.default_rng(seed).standard_cauchy(parts.size)
    return made.scores(parts.level, parts.names, mean, shape=parts.graph.shape)


@pytest.mark.parametrize("n_kv_readers", [4, 2])
@pytest.mark.parametrize("seed", range(3))
def test_edges_join_the_input_to_the_logits_and_pass_behind_no_box(n_kv_readers, seed):
    scores = random_scores(Edges(SHAPE._replace(n_kv_readers=n_kv_readers).graph), seed)
    figure = scores.plot("circuit")
    assert_clear(figure)
    assert_joined(figure)
    names = ends(figure)
    assert all(name.partition("<")[0] == "->".join(pair) for name, pair in names.items())
    assert 30 <= sum(name in scores for name in names) <= 40 and set(scores.top(3)) <= set(names)
    labels = [text.get_text() for text in figure.axes[0].texts]
    for kind in "qkv":
        assert labels.count(kind) == len({n.split("->")[1] for n in names if f"<{kind}>" in n})
    assert "Helps the task" in [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.mark.parametrize("kind", [Nodes, Neurons])
def test_other_parts_hang_on_the_residual_stream(kind):
    scores = random_scores(kind(dataclasses.replace(SHAPE.graph, d_mlp=9)))
    boxes, lines = drawn(scores.plot("circuit"))
    assert set(boxes) == {"input", "logits", *scores.top(20)} and len(lines) == 1 + 2 * 20
    assert not any(box.count_contains(points) for box in boxes.values() for _, points in lines)


def test_a_circuit_draws_and_lists_only_what_it_keeps():
    circuit = Circuit.of(random_scores(Edges(SHAPE.graph)))
    path = ["input->m0", "m0->a3.h1<k>", "a3.h1->logits"]
    kept = circuit.keeping([*path, "m1->m2"])
    with pytest.warns(InputWarning, match="1 are on no path"):
        assert sorted(name for name, _ in drawn(kept.plot())[1]) == sorted(path)
    assert sorted(kept.to_frame()["name"]) == sorted([*path, "m1->m2"])
    with pytest.raises(InputError, match="keeps nothing"):
        circuit.plot()
    with pytest.raises(InputError, match="No edge is on a path"):
        circuit.keeping(["m1->m2"]).plot()


def test_a_circuit_without_known_signs_claims_none():
    circuit = (
        Circuit.of(random_scores(Edges(SHAPE.graph))).select(top_n=40, greedy=True).connected()
    )
    for changes in {"oriented": False}, {"scores": -abs(circuit.scores)}:
        legend = dataclasses.replace(circuit, **changes).plot().legends[0]
        assert [text.get_text() for text in legend.get_texts() if "task" in text.get_text()] == []


def test_a_whole_model_without_scores_still_reaches_the_logits():
    shape = SHAPE._replace(n_layers=12, n_heads=12, n_kv_readers=12)
    size = Edges(shape.graph).size
    assert (
        "logits"
        in drawn(Circuit(Edges(shape.graph), np.ones(size, bool), np.zeros(size)).plot())[0]
    )


def test_a_parallel_block_is_one_row_and_a_crowded_row_is_cut():
    parts = Neurons(dataclasses.replace(SHAPE.graph, d_mlp=30, parallel=True))
    scores = dataclasses.replace(random_scores(parts), mean=-1 / np.arange(1, parts.size + 1))
    boxes, _ = drawn(scores.plot("circuit"))
    assert boxes["a0.h0"].y0 == boxes["m0.n0"].y0 == boxes["12 more"].y0


@pytest.mark.parametrize("n_kv_readers", [4, 2])
@pytest.mark.parametrize("places", [("IO", "S2", "END"), ("-3", "-2", "-1")])
@pytest.mark.parametrize("seed", range(2))
def test_edges_by_place_are_joined_and_never_lead_to_an_earlier_place(n_kv_readers, places, seed):
    shape = SHAPE._replace(n_kv_readers=n_kv_readers)
    parts = Edges(shape.graph, places, has_links="END" in places)
    names, scores = parts.names, np.random.default_rng(seed).standard_cauchy(parts.size)
    is_last = np.strings.endswith(names, f"@{places[-1]}")
    kept = (np.strings.find(names, "->logits") < 0) | is_last
    for early, late in itertools.combinations(places, 2):
        kept &= ~np.strings.endswith(names, f"@{late}->{early}")
    circuit = Circuit(parts, kept, scores).connected()
    figure = circuit.plot()
    assert_clear(figure)
    assert_joined(figure)
    lines = ends(figure)
    scored = set(lines) & set(names[circuit.kept])
    assert 40 <= len(scored) <= 60 and not (set(lines) - scored) & set(names)
    steps = set()
    for name, (source, target) in lines.items():
        first, last = (places.index((box or target).partition("@")[2]) for box in (source, target))
        steps.add(np.sign(last - first))
        if name in scored and "->" in name.partition("@")[0]:  # An edge within one place.
            assert name.partition("<")[0].partition("@")[0] == f"{label(source)}->{label(target)}"
            assert name.partition("@")[2] == places[first] == places[last]
    assert steps == {0, 1}


def test_keys_that_only_their_own_place_reads_need_no_box():
    parts = Edges(SHAPE.graph, ("-2", "-1"))
    empty = Circuit(parts, np.zeros(parts.size, bool), np.zeros(parts.size))
    path = ["input->a0.h0<k>@-1", "input->a0.h0<v>@-2", "a0.h0->logits@-1"]
    assert set(ends(empty.keeping(path).plot()).values()) == {
        ("input@-1", "a0.h0@-1"),
        ("input@-2", "a0.h0<v>@-2"),
        ("a0.h0<v>@-2", "a0.h0@-1"),
        ("a0.h0@-1", "logits@-1"),
    }


def test_edges_at_places_that_may_be_one_token_are_drawn_whole():
    parts = Edges(SHAPE.graph, ("END", "-1"))
    empty = Circuit(parts, np.zeros(parts.size, bool), np.zeros(parts.size))
    figure = empty.keeping(["input->m0@END", "m0->logits@-1"]).plot()
    assert set(ends(figure)) == {"input->m0", "m0->logits"}


@pytest.mark.parametrize(("last", "logits"), [("END", ["END"]), ("OTHER", ["IO", "S2", "OTHER"])])
def test_nodes_by_place_hang_on_their_places_streams(last, logits):
    parts = Nodes(SHAPE.graph, ("IO", "S2", last))
    scores = np.random.default_rng(0).standard_cauchy(parts.size)
    circuit = Circuit(parts, np.ones(parts.size, bool), scores)
    figure = (circuit := circuit.select(top_n=25)).plot()
    assert_clear(figure)
    ends_of_streams = [f"input@{x}" for x in parts.places] + [f"logits@{x}" for x in logits]
    assert set(drawn(figure)[0]) == {*circuit.names[circuit.kept], *ends_of_streams}
