"""Circuits built from names, and selection and files by place."""

import dataclasses
import json

import numpy as np
import pytest

import circuitjax
from circuitjax import Circuit, InputError
from tests import span_task, tiny

MODEL, TASK = tiny.model("llama"), span_task.task()


def kept(circuit):
    return set(circuit.names[circuit.kept].tolist())


@pytest.mark.parametrize(
    ("names", "level", "expected"),
    [
        (["a1.h2", " m* "], "node", {"a1.h2", "m0", "m1"}),
        ("a*.h0@END", "node", {"a0.h0@END", "a1.h0@END"}),
        (["m0", "m1@+04"], "node", {"m0@4", "m0@OTHER", "m1@4"}),
        (["a0.h1", "m1.n2*"], "neuron", {"a0.h1", "m1.n2", *(f"m1.n2{i}" for i in range(4))}),
        (["m0", "m1.n3"], "neuron", {"m1.n3", *(f"m0.n{i}" for i in range(24))}),
        ("m0 -> a1.h3", "edge", {f"m0->a1.h3<{kind}>" for kind in "qkv"}),
        ("m*->logits@-1", "edge", {"m0->logits@-1", "m1->logits@-1"}),
        ("m0->a1.kv1<k>", "edge", {"m0->a1.kv1<k>"}),
        ([], "node", set()),
    ],
)
def test_names_and_wildcards(names, level, expected):
    circuit = Circuit.from_names(MODEL, names)
    assert (circuit.level, kept(circuit)) == (level, expected)
    assert kept(circuit.keeping(expected)) == expected


def test_with_a_task_names_may_depend_on_all_its_spans():
    assert kept(Circuit.from_names(MODEL, "m0@s*", TASK)) == {"m0@start"}
    circuit = Circuit.from_names(MODEL, "a1.h0@A->B", TASK)
    assert circuit.places == TASK.spans
    assert kept(circuit) == {f"a1.h0<{kind}>@A->B" for kind in "qkv"}
    assert circuit.keeping("*").kept.all()


def test_places_that_may_be_one_token_do_not_cut_a_path():
    path = ["input->m0@END", "m0->logits@-1"]
    assert kept(Circuit.from_names(MODEL, [*path, "m1->logits@-1"]).connected()) == set(path)


def test_among_edges_a_node_is_its_outgoing_edges_and_brings_the_input():
    found = kept(Circuit.from_names(MODEL, ["m1", "a0.h0->m1"]))
    from_input = {name for name in Circuit.from_names(MODEL, "*->*").names if "input" in name}
    assert found == {"m1->logits", "a0.h0->m1"} | from_input


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("L1H2", "Did you mean a1.h2"),
        ("a7.*@END", "has no node 'a7"),
        ("m1->m0", "has no edge"),
        (["m0.n1", "m0->m1"], "edges or neurons"),
        ("a0.h0<v>@1->2", "spans, and not positions"),
        ("a0.h0<v>@A->B", "Give the task"),
        (["m0@A*", "m1@A"], "Give the task"),
        ("a0.h0<v>@A->A", "always kept"),
        ("m0@", "needs a span or a position"),
        ([3], "is not a name"),
    ],
)
def test_a_name_that_stands_for_nothing_is_refused(names, message):
    with pytest.raises(InputError, match=message):
        Circuit.from_names(MODEL, names)


def test_a_path_crosses_places_only_through_a_heads_keys_and_values():
    rest = ["a0.h1->logits@END"]
    for reader, count in ("q", 0), ("k", 2), ("v", 2):
        circuit = Circuit.from_names(MODEL, [f"input->a0.h1<{reader}>@A", *rest])
        assert circuit.connected().size == count
    assert Circuit.from_names(MODEL, ["input->m0@A", "m0->logits@END"]).connected().size == 0
    path = ["input->a0.h1<v>@A", "a0.h1<v>@A->END", *rest]
    others = ["input->a0.h1<v>@B", "a0.h1<k>@A->END", "a0.h2<v>@A->END"]
    assert kept(Circuit.from_names(MODEL, path + others, TASK).connected()) == set(path)


def test_greedy_selection_follows_a_link_back_to_its_source_span():
    order = ["input->a0.h1<v>@B", "input->a0.h1<v>@A", "a0.h1<v>@A->END", "a0.h1->logits@END"]
    circuit = Circuit.from_names(MODEL, order, TASK)
    scores = np.array([order.index(name) - 5 if name in order else 0 for name in circuit.names])
    assert kept(dataclasses.replace(circuit, scores=scores).select(top_n=3, greedy=True)) == set(
        order[1:]
    )


@pytest.mark.parametrize(
    "names", [['m0@a "b"', "a1.h1@-1"], ["m1.n3@END"], ["m0->a1.kv0<v>@A", "a1.h0<k>@A->B"]]
)
def test_files_keep_the_places(names, tmp_path):
    circuit = Circuit.from_names(MODEL, names, TASK)
    circuit = dataclasses.replace(circuit, scores=np.arange(len(circuit.kept)) % 3 - 1.0)
    circuit.save(tmp_path / "circuit.json")
    loaded = Circuit.load(tmp_path / "circuit.json")
    assert (loaded.level, loaded.places, loaded.shape) == (
        circuit.level,
        circuit.places,
        circuit.shape,
    )
    assert kept(loaded) == set(names) and loaded.scores.tolist() == circuit.scores.tolist()
    circuit.save(tmp_path / "circuit.dot")
    node, place = names[0].partition("->")[0].partition("@")[0], names[0].partition("@")[2]
    assert json.dumps(f"{node}@{place}") in (tmp_path / "circuit.dot").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"places": "END"}, "list of different names"),
        ({"places": ["A"]}, "no place 'END'"),
        ({"level": "layer"}, "level"),
        ({"level": "feature"}, "its dictionaries must be a list"),
        ({"level": "edge", "between_spans": True, "places": [*map(str, range(9999))]}, "limit"),
    ],
)
def test_a_damaged_file_is_refused(change, message, tmp_path):
    Circuit.from_names(MODEL, "m0@END").save(path := tmp_path / "circuit.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        Circuit.load(path)


def test_circuits_scores_and_forward_read_the_same_names():
    task, both = tiny.task(lengths=(5, 5)), ("m0->a1.h0<q>", "m0 -> a1.h0.q")
    assert len({Circuit.from_names(MODEL, name).kept.argmax() for name in both}) == 1
    scores = circuitjax.attribute(MODEL, task, by="position")
    assert scores["m0@END"] == scores["m0@-1"] != 0

    def without(*names):
        return circuitjax.ablate(MODEL, task, Circuit.from_names(MODEL, names).complement()).metric

    ranged = without("m0@1:3", "m1@END")
    np.testing.assert_array_equal(ranged, without("m0@1", "m0@2", "m1@-1"))
    edit = {"m0@1:3": 0, "m1@END": 0}
    seen = circuitjax.forward(MODEL, [x.clean for x in task.examples], edit=edit, cache="a1.h0<q>")
    logits = zip(seen.logits, task.examples, strict=True)
    expected = [row[x.correct[0]] - row[x.incorrect[0]] for row, x in logits]
    np.testing.assert_allclose(ranged[0], expected, atol=1e-5)
    assert seen["a1.h0.q"].shape == (5, 5, MODEL.config.d_head)
    seen = circuitjax.forward(MODEL, "a", cache="m1.n*", edit={"m1.n2*": 0})
    assert np.flatnonzero(seen["m1.n*"] == 0).tolist() == [2, 20, 21, 22, 23]
    np.testing.assert_array_equal(seen["m1.n2*"], np.zeros((5, 1, 1)))
