"""Selecting circuits, and exchanging them with other tools."""

import dataclasses
import gzip
import json

import numpy as np
import pytest

from circuitjax import Circuit, InputError
from circuitjax.api.evaluation.faithfulness import Asked
from circuitjax.parts.graph import Shape
from circuitjax.parts.kinds import parts_of
from tests import made, tiny

GPT2 = Shape(12, 12, 12, 768, False)
SMALL = Shape(2, 4, 4, 16, False)
GROUPED = SMALL._replace(n_kv_readers=2)


def scored(shape=SMALL, level="edge"):
    names = parts_of(shape.graph, level).names
    return Circuit.of(
        made.scores(level, names, np.random.default_rng(0).normal(size=len(names)), shape=shape)
    )


def kept(circuit):
    return set(circuit.names[circuit.kept])


@pytest.mark.parametrize("method", ["eap", "eap_ig_inputs_5"])
@pytest.mark.parametrize("size", [200, 1000])
def test_top_n_without_dangling_nodes_matches_eap_ig(data, method, size):
    saved = np.load(data / "edge_scores.npz")
    circuit = Circuit.of(made.scores("edge", saved["edge_names"], saved[method], shape=GPT2))
    expected = np.load(data / "circuit_masks.npz")[f"{method}_top{size}"]
    np.testing.assert_array_equal(circuit.select(top_n=size).connected().kept, expected)


def test_threshold_and_rankings():
    names = np.array(["input->m0", "m0->logits", "m1->logits"])
    circuit = Circuit.of(made.scores("edge", names, np.array([-2.0, 3.0, -1.0]), shape=SMALL))
    assert kept(circuit.select(threshold=2)) == {"input->m0", "m0->logits"}
    assert kept(circuit.select(threshold=1, ranking="helpful")) == {"input->m0", "m1->logits"}
    assert circuit.select(top_n=1).connected().size == 0
    with pytest.raises(InputError, match="size of a score"):
        circuit.select(threshold=-1, ranking="helpful")


def test_a_list_of_nodes_is_a_circuit_of_nodes(tmp_path):
    cfg = {"n_layers": 2, "n_heads": 4, "d_model": 16}
    nodes = {"a1.h1": {"in_graph": True}, "m0": True}
    (tmp_path / "graph.json").write_text(json.dumps({"cfg": cfg, "nodes": nodes, "edges": {}}))
    circuit = Circuit.load(tmp_path / "graph.json")
    assert (circuit.level, kept(circuit), circuit.oriented) == ("node", {"a1.h1", "m0"}, False)


@pytest.mark.parametrize("shape", [SMALL, GROUPED])
def test_greedy_takes_the_best_edge_into_a_node_that_is_reached(shape):
    circuit, chosen, reached = scored(shape), set(), {"logits"}
    ranked = circuit.names[np.argsort(-np.abs(circuit.scores))]
    for _ in range(40):
        name = next(
            n for n in ranked if n not in chosen and n.split(">")[1].split("<")[0] in reached
        )
        source = name.split("->")[0]
        chosen.add(name)
        reached |= {source, f"{source[:3]}kv{int(source[-1]) // 2}" if ".h" in source else source}
    assert kept(circuit.select(top_n=40, greedy=True)) == chosen


@pytest.mark.parametrize("level", ["node", "edge"])
@pytest.mark.parametrize("name", ["graph.json", "graph.json.gz"])
def test_json_round_trip(level, name, tmp_path):
    circuit = scored(level=level).select(threshold=0.5).connected()
    circuit.save(tmp_path / name)
    again = Circuit.load(tmp_path / name)
    assert (again.level, again.shape, kept(again)) == (level, SMALL, kept(circuit))
    assert again.oriented
    np.testing.assert_array_equal(again.scores, circuit.scores)


def test_files_have_mibs_sign_and_a_reader_for_each_query_head(tmp_path):
    names = np.array(["input->a0.kv1<v>", "a0.h3->logits"])
    circuit = Circuit.of(made.scores("edge", names, np.array([-4.0, 1.0]), shape=GROUPED)).select(
        top_n=2
    )
    circuit.save(tmp_path / "graph.json")
    saved = json.loads((tmp_path / "graph.json").read_text())
    assert {name: edge["score"] for name, edge in saved["edges"].items() if edge["in_graph"]} == {
        "input->a0.h2<v>": 2,
        "input->a0.h3<v>": 2,
        "a0.h3->logits": -1,
    }
    assert [n for n, node in saved["nodes"].items() if node["in_graph"]] == [
        "input",
        "a0.h3",
        "logits",
    ]
    circuit.save(tmp_path / "graph.dot")
    lines = [line.split(" [")[0] for line in (tmp_path / "graph.dot").read_text().splitlines()]
    assert lines[3:] == [
        '  "input" -> "a0.h2"',
        '  "input" -> "a0.h3"',
        '  "a0.h3" -> "logits"',
        "}",
    ]


def test_eap_igs_own_file_is_written_back_as_it_was(reference_data, tmp_path):
    path = reference_data / "tasks" / "ioi-eap-ig.json.gz"
    circuit = Circuit.load(path)
    assert (circuit.shape, circuit.size) == (GPT2, 756)
    circuit.save(tmp_path / "graph.json")
    assert json.loads((tmp_path / "graph.json").read_text()) == json.load(gzip.open(path))  # noqa: SIM115


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor(encoding, tmp_path):
    circuit, path = scored().select(top_n=9), tmp_path / "graph.json"
    circuit.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert kept(Circuit.load(path)) == kept(circuit)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"edges"', '"links"', "keys cfg, nodes and edges"),
        ('"n_layers": 2', '"n_layers": 1', "1 layers of 4 heads, width 16 has no edge 'input->a1"),
        ('"n_layers": 2', '"n_layers": 9000', "limit of 20,000,000 edges"),
        ('"n_heads": 4', '"n_heads": "4"', "n_heads = '4'"),
        ('"score": ', '"score": Infinity, "old": ', "finite score"),
        ('"in_graph": true', '"in_graph": true, "neurons": [true, false]', "some of its neurons"),
        ("}}}", "", "is not JSON"),
        ('{"helpful"', "PK\x03\x04", r"\.pt file"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(old, new, message, tmp_path):
    path = tmp_path / "graph.json"
    dataclasses.replace(scored(), kept=np.ones(SMALL.graph.n_edges, bool)).save(path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"graph.json.*{message}"):
        Circuit.load(path)


def test_a_graph_from_before_2025_has_no_width_and_nulls(data, tmp_path):
    circuit = Circuit.load(data / "cases/graph_before_2025.json")
    assert (kept(circuit), len(circuit.kept)) == ({"input->m0", "m0->logits"}, 1084)
    assert np.count_nonzero(circuit.scores) == 2
    circuit.save(tmp_path / "graph.json")
    assert kept(Circuit.load(tmp_path / "graph.json")) == kept(circuit)
    request = Asked(circuit)
    assert request.checked_parts(tiny.model("gpt_neox", layers=6).config).size == 1084
    with pytest.raises(InputError, match="is for a model with 6 layers"):
        request.checked_parts(tiny.model("gpt_neox").config)


def test_a_pointer_or_a_heap_of_objects_is_not_a_graph(data, tmp_path):
    with pytest.raises(InputError, match=r"Git LFS pointer.*git lfs pull"):
        Circuit.load(data / "cases/graph_lfs_pointer.json")
    (tmp_path / "heap.json.gz").write_bytes(gzip.compress(b"[" + b"{}," * 10**5))
    with pytest.raises(InputError, match="passes the limit"):
        Circuit.load(tmp_path / "heap.json.gz")
