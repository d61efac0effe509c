import dataclasses
import json
import re

import numpy as np
import pytest

from circuitjax.errors import InputError
from circuitjax.results import attribution_graph, influence, neuronpedia
from circuitjax.results.influence import Thresholds

LAYERS = 4


def random_graph(seed, length=4, count=40, layers=LAYERS):
    """Weights with heavy tails. It has the neurons whose ids circuit-tracer's errors would take."""
    rng = np.random.default_rng(seed)
    drawn = rng.integers(0, (layers, length, 50), (count, 3))
    neurons = np.unique(
        np.r_[drawn, [(0, t, i) for t in range(length) for i in range(layers)]], axis=0
    )
    positions = np.r_[:length, neurons[:, 1]], np.r_[neurons[:, 1], length - 1]
    weights = rng.standard_cauchy((len(neurons) + 1, length + len(neurons))).astype(np.float32)
    fields = dict.fromkeys(("probability", "ablated_probability", "random_probability"), 0.25)
    return attribution_graph.assemble(
        neurons,
        activation_R=rng.normal(3, 1, len(weights)).astype(np.float32),
        attribution_S=rng.normal(size=weights.shape[1]),
        weights_RS=weights * (positions[0] <= positions[1][:, None]),
        from_biases_R=rng.normal(size=len(weights)),
        n_layers=layers,
        text="a b a b"[: 2 * length],
        token_ids=np.array([7, 9, 7, 9][:length]),
        tokens=np.array(["a", " b", " a", " b"][:length]),
        target_id=11,
        target_text=" c",
        predicted_text=" c",
        ablated=np.array([]),
        random=np.array([]),
        **fields,
    )


def plainly_pruned(graph, node_threshold, edge_threshold):
    """By powers of the matrix, with edges as a dict of names."""
    names, merged = graph.names.tolist(), {}
    first = {name for name in names if re.fullmatch(r"m.*@0", name)}
    for s, t, weight in zip(
        graph.names[graph.source], graph.names[graph.target], graph.weight, strict=True
    ):
        if t not in first:
            edge = "input@0" if s in first else s, t
            merged[edge] = merged.get(edge, 0) + float(weight)

    def flows(edges):
        matrix = np.zeros((len(names), len(names)))
        for (s, t), weight in edges.items():
            matrix[names.index(t), names.index(s)] = abs(weight)
        matrix /= np.maximum(matrix.sum(1, keepdims=True), 1e-10)
        return matrix, sum(np.linalg.matrix_power(matrix, n)[-1] for n in range(1, LAYERS + 2))

    def best(scores, threshold):
        kept, total = set(), sum(scores.values())
        for key in sorted(scores, key=scores.get, reverse=True):
            if sum(scores[each] for each in kept) < threshold * total:
                kept.add(key)
        return kept

    fixed = {name for name in names if not name.startswith("m")}
    nodes = fixed | best(dict(zip(names, flows(merged)[1], strict=True)), node_threshold)
    among = {edge: weight for edge, weight in merged.items() if set(edge) <= nodes}
    matrix, reach = flows(among)
    reach[-1] = 1
    scores = {
        (s, t): matrix[names.index(t), names.index(s)] * reach[names.index(t)] for s, t in among
    }
    edges = best(scores, edge_threshold)
    for _ in names:
        nodes = fixed | ({s for s, _ in edges} & {t for _, t in edges})
        edges = {edge for edge in edges if set(edge) <= nodes}
    return nodes, {edge: merged[edge] for edge in edges}


@pytest.mark.parametrize("thresholds", [(0.8, 0.98), (0.95, 0.6), (0.3, 0.9)])
@pytest.mark.parametrize("seed", range(3))
def test_pruning_equals_the_plain_definition(seed, thresholds):
    graph = random_graph(seed)
    pruned = influence.prune(graph, Thresholds(*thresholds))
    nodes, edges = plainly_pruned(graph, *thresholds)
    assert set(graph.names[pruned.nodes]) == nodes and len(nodes) < len(graph.names)
    ends = zip(graph.names[pruned.source], graph.names[pruned.target], strict=True)
    assert dict(zip(ends, pruned.weight, strict=True)) == pytest.approx(edges, rel=1e-4)
    sources = (nodes - {"bias", "rest"}) | {n for n in graph.names if n.endswith("@0")}
    direct = graph.matrix()[-1, np.isin(graph.names, [*sources])].sum()
    assert pruned.share == pytest.approx(direct / graph.target_value, abs=1e-4)
    assert sum(influence.shares(graph).values()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("value", [0, 1.5, np.nan, "0.8"])
def test_a_threshold_is_a_share(value):
    with pytest.raises(InputError, match="edge_threshold is"):
        Thresholds(0.8, value)


def exported(graph, model="org/Tiny", thresholds=(1, 1)):
    limits = Thresholds(*thresholds)
    value = neuronpedia.export(graph, influence.prune(graph, limits), limits, model)
    return json.loads(json.dumps(value, allow_nan=False))


def test_the_export_follows_neuronpedias_format():
    graph = random_graph(0)
    value = exported(graph)
    assert value.keys() == {"metadata", "qParams", "nodes", "links"}
    metadata, nodes = value["metadata"], {node["node_id"]: node for node in value["nodes"]}
    assert (metadata["schema_version"], metadata["scan"]) == (1, "tiny")
    assert (metadata["prompt"], metadata["prompt_tokens"]) == (graph.text, graph.tokens.tolist())
    assert re.fullmatch("[a-z0-9-]+", metadata["slug"])
    assert (
        len(nodes)
        == len(value["nodes"])
        == len(graph.names) - (~graph.is_later_neuron & (graph.neuron >= 0)).sum()
    )
    # The viewer also tells nodes apart by these three.
    assert len({(n["layer"], n["feature"], n["ctx_idx"]) for n in nodes.values()}) == len(nodes)

    def fields(node_id):
        keys = "feature_type", "layer", "feature", "ctx_idx", "jsNodeId"
        return tuple(nodes[node_id][key] for key in keys)

    assert fields("E_7_2") == ("embedding", "E", 2, 2, "E_7-2")
    assert fields("0_3_3") == ("cross layer transcoder", "0", 9, 3, "0_3-0")
    assert fields("5_11_3") == ("logit", "5", 11, 3, "L_11-3")
    logit = nodes["5_11_3"]
    assert logit["clerp"] == 'Output " c" (p=0.250)'
    assert (logit["token_prob"], logit["is_target_logit"]) == (0.25, True)
    errors = [n for n in nodes.values() if n["feature_type"] == "mlp reconstruction error"]
    assert [node["feature"] for node in errors] == [-1, -1]
    for node in nodes.values():
        assert isinstance(node["clerp"], str) and 0 <= node["ctx_idx"] < 4
        if node["feature_type"] == "cross layer transcoder":  # Decoded as the viewer does.
            diagonal = int(((8 * node["feature"] + 1) ** 0.5 - 1) / 2)
            index = node["feature"] - diagonal * (diagonal + 1) // 2
            assert node["node_id"] == f"{diagonal - index}_{index}_{node['ctx_idx']}"

    links = {(link["source"], link["target"]): link["weight"] for link in value["links"]}
    assert {end for link in links for end in link} <= nodes.keys()
    row, column = (graph.names.tolist().index(name) for name in ("logit", "m0.n3@3"))
    assert links["0_3_3", "5_11_3"] == graph.matrix()[row, column]
    # Influence is cumulative: the most influential node has the smallest, and the least has 1.
    pruned = influence.prune(graph, Thresholds(0.8, 1))
    kept = exported(graph, thresholds=(0.8, 1))["nodes"]
    shares = sorted(n["influence"] for n in kept if n["feature_type"] == "cross layer transcoder")
    assert 0 < shares[0] <= shares[-2] < 0.8 and len(kept) == len(pruned.nodes) < len(nodes)
    assert max(node["influence"] or 0 for node in nodes.values()) == pytest.approx(1)


def test_the_export_avoids_the_viewers_traps():
    flat = dataclasses.replace(random_graph(0, layers=1), target_text='"(p=x)')
    *others, logit = exported(flat, "google/gemma-2-2b")["nodes"]
    assert max(int(node["layer"]) for node in others if node["layer"] != "E") > 0
    assert float(logit["clerp"].split("(p=")[1].split(")")[0]) == 0.25
    for model in "google/gemma-2-2b", "Qwen/Qwen3-4B":
        assert exported(flat, model)["metadata"]["scan"] not in ("gemma-2-2b", "qwen3-4b")
