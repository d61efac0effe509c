"""A pruned attribution graph as the JSON that Neuronpedia's graph viewer reads."""

import hashlib
import re
from pathlib import PurePath
from typing import Any

from circuitjax.figures.display import shared_name
from circuitjax.parts.names import split
from circuitjax.results.attribution_graph import BIAS, REST, AttributionGraph, FeatureGraph
from circuitjax.results.influence import Pruned, Thresholds

# Under these ids, the viewer shows a transcoder's dashboard for any feature.
_TRANSCODER_SCANS = "gemma-2-2b", "gemma-3-4b-it", "gemma-3-27b-it", "qwen3-1.7b", "qwen3-4b"
# Its ids that are not the last part of a hub id in lower case, from its np_model_to_hf.json.
_SCANS = {
    "gpt2": "gpt2-small",
    **{f"gemma-3-{size}-pt": f"gemma-3-{size}" for size in ("1b", "4b", "12b", "27b")},
    **{f"qwen2.5-{size}-instruct": f"qwen2.5-{size}-it" for size in ("1.5b", "7b")},
    "llama-3.1-8b": "llama3.1-8b",
    "llama-3.1-8b-instruct": "llama3.1-8b-it",
    "llama-3.3-70b-instruct": "llama3.3-70b-it",
}
_LABELS = {BIAS: "Biases", REST: "{}s outside the graph"}


def scan_of(model: str) -> str:
    """Neuronpedia's id for a hub id or a folder, which is mostly its last part in lower case.

    >>> scan_of("openai-community/gpt2"), scan_of("google/gemma-2-2b")
    ('gpt2-small', 'gemma-2-2b-neurons')
    """
    name = PurePath(model).name.lower() or "model"
    if name in _TRANSCODER_SCANS:
        return f"{name}-neurons"
    return _SCANS.get(name, name)


def scan_of_set(source: str) -> str:
    """The id of a set of transcoders, from its place on the hub or its folder.

    >>> scan_of_set("lab/sets/small/16k@v1"), scan_of_set("/data/mine")
    ('lab/sets//small/16k@v1', 'mine')
    """
    is_local = PurePath(source).is_absolute()
    return PurePath(source).name if is_local else re.sub(r"^[^/]+/[^/]+/", r"\g<0>/", source)


def export(
    graph: AttributionGraph,
    pruned: Pruned,
    thresholds: Thresholds,
    model: str,
    transcoders: str | None = None,
) -> dict[str, Any]:
    """The file's JSON value. `transcoders` is the source of the set that a graph is over."""
    nodes = {
        index: _node(graph, index, influence)
        for index, influence in zip(pruned.nodes.tolist(), pruned.cumulative.tolist(), strict=True)
    }
    ids = {index: node["node_id"] for index, node in nodes.items()}
    edges = zip(pruned.source.tolist(), pruned.target.tolist(), pruned.weight.tolist(), strict=True)
    words = re.findall("[a-z0-9]+", graph.text.lower())[-4:]
    identity = repr((model, graph.token_ids.tolist(), graph.target_id)).encode()
    about = f"MLP neurons of {shared_name(model)}. The first position is one node."
    if transcoders:
        identity += transcoders.encode()
        about = f"Features of the transcoders {scan_of_set(transcoders)} in {shared_name(model)}."
    return {
        "metadata": {
            "slug": "-".join([*(w[:12] for w in words), hashlib.sha256(identity).hexdigest()[:8]]),
            "scan": scan_of_set(transcoders) if transcoders else scan_of(model),
            "prompt": graph.text,
            "prompt_tokens": graph.tokens.tolist(),
            "schema_version": 1,
            "node_threshold": thresholds.node_threshold,
            "pruning_settings": vars(thresholds),
            "info": {
                "description": about,
                "generator": {"name": "circuitjax"},
            },
        },
        "qParams": {"pinnedIds": [], "supernodes": [], "linkType": "both"},
        "nodes": list(nodes.values()),
        "links": [{"source": ids[s], "target": ids[t], "weight": w} for s, t, w in edges],
    }


def _node(graph: AttributionGraph, index: int, influence: float) -> dict[str, Any]:
    name, depth = str(graph.names[index]), int(graph.layer[-1])
    layer, at, neuron = (int(x[index]) for x in (graph.layer, graph.position, graph.neuron))
    more: dict[str, Any] = {"influence": influence}
    if (rank := index - graph.logit) >= 0:
        token, text, chance = graph.target_id, graph.target_text, graph.probability
        if isinstance(graph, FeatureGraph):
            logits = graph.logit_ids, graph.logit_texts, graph.logit_probabilities
            token, text, chance = (each[rank].item() for each in logits)
        ids, kind = (f"{depth + 1}_{token}_{at}", f"L_{token}-{at}"), "logit"
        # The viewer parses the label, so the token must not seem to start its probability.
        text = text.replace("(p=", "(p =")
        place, label = (str(depth + 1), token), f'Output "{text}" (p={chance:.3f})'
        more = {"influence": None, "token_prob": chance, "is_target_logit": rank == 0}
    elif name in _LABELS:
        # `rest` has the top layer, since the viewer needs a node above layer 0 besides the logit.
        layer, at = (max(1, depth - 1) if name == REST else 0), len(graph.tokens) - 1
        ids, kind = (f"{name}_{layer}_{at}", f"{name}_{at}-0"), "mlp reconstruction error"
        place, label = (str(layer), -1), _LABELS[name].format(graph.unit.title())
    elif neuron < 0 <= layer:  # circuit-tracer's id for an error can also be that of a feature.
        ids, kind = (f"error_{layer}_{at}", f"{layer}_{at}-0"), "mlp reconstruction error"
        place, label = (str(layer), -1), ""
    elif neuron < 0:
        token = int(graph.token_ids[at])
        ids, kind, place, label = (f"E_{token}_{at}", f"E_{token}-{at}"), "embedding", ("E", at), ""
    else:
        ids, kind = (f"{layer}_{neuron}_{at}", f"{layer}_{neuron}-0"), "cross layer transcoder"
        place = str(layer), (layer + neuron) * (layer + neuron + 1) // 2 + neuron
        # With no label, the viewer shows a published feature's own description.
        label = "" if isinstance(graph, FeatureGraph) else split(name).part
        more["activation"] = float(graph.activation[index])
    required = {"node_id": ids[0], "jsNodeId": ids[1], "layer": place[0], "feature": place[1]}
    return required | {"ctx_idx": at, "feature_type": kind, "clerp": label, **more}
