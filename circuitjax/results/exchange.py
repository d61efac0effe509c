"""EAP-IG's graph JSON, and a file of the same style for neurons, experts, features or places.

Scores here have the files' sign, as MIB's evaluator expects it: a helpful part is positive.
"""

import dataclasses
import gzip
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from circuitjax import storage
from circuitjax.errors import InputError
from circuitjax.parts import selection
from circuitjax.parts.dictionaries import records_of
from circuitjax.parts.features import Features
from circuitjax.parts.graph import Graph, Shape
from circuitjax.parts.kinds import UNITS, Edges, Nodes, Parts, Units, parts_of

# Qwen3's 2 million edges take 0.15 GB.
MAX_BYTES = 10**9
MAX_EDGES = 20_000_000

# How the scores were made, so that the circuit is tested in the same way.
_SETTINGS = "method", "metric", "ablation", "edit", "edit_digest"

# No part's entry is shorter. Empty objects would take 25 times their text's size once parsed.
_LEAST_ENTRY_BYTES = 16


class Contents(NamedTuple):
    """A circuit as a file has it. The arrays follow `parts.names`."""

    parts: Parts
    kept: np.ndarray
    importance: np.ndarray
    oriented: bool  # Whether that sign is known. Our files say so, in a key that EAP-IG ignores.
    fingerprints: np.ndarray | None = None  # Of the scored pairs, in another such key.
    settings: Mapping[str, Any] = {}  # Of those, `_SETTINGS` and the task's name are stored.


def read_json(path: Path) -> Contents:
    """Reads a graph, gzipped or not. Parts that it does not list are out, with the score 0."""
    try:
        document = json.loads(_read_bytes(path))
        contents = _contents(document)
        settings = {x: document[x] for x in _SETTINGS if isinstance(document.get(x), str)}
        settings |= {"task": {"task": document["task"]}} if "task" in document else {}
        return contents._replace(fingerprints=_fingerprints(document), settings=settings)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. Save a graph with `to_json`.") from error


def write_json(path: Path, contents: Contents) -> None:
    """Writes every part, kept or not. Of features or by place, only those kept or scored."""
    parts, graph = contents.parts, contents.parts.graph
    document: dict[str, Any] = {"helpful": "positive"} if contents.oriented else {}
    document |= {x: contents.settings[x] for x in _SETTINGS if contents.settings.get(x)}
    if task := contents.settings.get("task"):
        document["task"] = task["task"]
    if contents.fingerprints is not None:
        document["scored_pairs"] = contents.fingerprints.astype("<u8").tobytes().hex()
    document["cfg"] = {
        "n_layers": graph.n_layers,
        "n_heads": graph.n_heads,
        "parallel_attn_mlp": bool(graph.parallel),
    }
    if graph.d_model:
        document["cfg"]["d_model"] = graph.d_model
    if isinstance(parts, Units):
        document["cfg"][parts.counted_by] = parts.sites[parts.mlp_site]
    # With no nodes and edges, EAP-IG cannot misread the first two kinds of file as its own.
    if parts.places or parts.dictionaries:
        document["cfg"] |= {"d_mlp": graph.d_mlp, "n_kv_readers": graph.n_kv_readers}
        document |= {"level": parts.level, "places": parts.places}
        document["between_spans"] = parts.has_links
        if parts.dictionaries:
            document["dictionaries"] = [record._asdict() for record in parts.dictionaries]
        listed_E = contents.kept | (contents.importance != 0)
        document["parts"] = _entries(parts, contents.kept, contents.importance, listed_E)
    elif isinstance(parts, Units):
        document[parts.mlp_site] = _entries(parts, contents.kept, contents.importance)
    else:
        document |= _nodes_and_edges(contents)
    text = json.dumps(document).encode()
    with storage.atomic(path) as file:
        file.write(gzip.compress(text, mtime=0) if path.suffix.lower() == ".gz" else text)


def _nodes_and_edges(contents: Contents) -> dict[str, Any]:
    """The format has a k and a v reader for each query head."""
    parts, kept_E, importance_E, *_ = contents
    edges = Edges(dataclasses.replace(parts.graph, n_kv_readers=parts.graph.n_heads))
    if isinstance(parts, Edges):
        places_E = parts.graph.places()[edges.graph.edges]
        kept_E, importance_E = kept_E[places_E], (importance_E / np.bincount(places_E))[places_E]
        live = zip(edges.sources, selection.live_nodes(edges.graph, kept_E).tolist(), strict=True)
        nodes = {name: {"in_graph": is_live} for name, is_live in live}
    else:
        nodes = {"input": {"in_graph": True}} | _entries(parts, kept_E, importance_E)
        kept_E = selection.between(edges.graph, np.append(True, kept_E))
        importance_E = np.zeros(edges.size)
    nodes["logits"] = {"in_graph": True}
    return {"nodes": nodes, "edges": _entries(edges, kept_E, importance_E)}


def _entries(
    parts: Parts, kept_E: np.ndarray, importance_E: np.ndarray, listed_E: Any = ...
) -> dict[str, Any]:
    listed = np.arange(parts.size)[listed_E]
    columns = parts.names_at(listed), importance_E[listed], kept_E[listed]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return {name: {"score": score, "in_graph": is_kept} for name, score, is_kept in rows}


def _read_bytes(path: Path) -> bytes:
    too_large = InputError(f"it holds more than the limit of {MAX_BYTES / 1e9:.0f} GB.")
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    with path.open("rb") as file:
        start = file.peek(4)
        if start.startswith(b"PK\x03\x04"):
            raise InputError(
                "it is a zip archive. Save a .pt file with `to_json`, or give an .npz as --scores."
            )
        data = gzip.open(file).read(MAX_BYTES + 1) if start[:2] == b"\x1f\x8b" else file.read()  # noqa: SIM115
    if len(data) > MAX_BYTES:
        raise too_large
    if data.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer, without the graph. Run `git lfs pull`.")
    if data.count(b"{") + data.count(b"[") > 1000 + len(data) // _LEAST_ENTRY_BYTES:
        raise InputError(
            f"it is not a graph: it passes the limit of an object for every {_LEAST_ENTRY_BYTES} "
            "bytes. Save a graph with `to_json`."
        )
    return data


def _contents(document: Any) -> Contents:
    def has(*keys: str) -> bool:
        return isinstance(document, dict) and all(isinstance(document.get(k), dict) for k in keys)

    kinds = [kind for kind in UNITS.values() if has("cfg", kind.mlp_site)]
    if not (has("cfg", "nodes", "edges") or kinds or has("cfg", "parts")):
        raise InputError("it is not a graph of EAP-IG, which has the keys cfg, nodes and edges.")
    graph, oriented = _shape(document["cfg"]).graph, document.get("helpful") == "positive"
    if has("parts") and not has("nodes", "edges"):
        parts = _placed_parts(graph, document)
        return Contents(parts, *_columns(parts, document["parts"]), oriented)
    if not has("nodes", "edges"):
        units = kinds[0](kinds[0].sized(graph, _size(document["cfg"], kinds[0].counted_by)))
        if units.size > MAX_EDGES:
            raise InputError(f"its {units.size:,} {units.level}s pass the limit of {MAX_EDGES:,}.")
        return Contents(units, *_columns(units, document[units.mlp_site]), oriented)
    for name, entry in document["nodes"].items():
        is_kept = isinstance(entry, dict) and entry.get("in_graph")
        if is_kept and not np.all(entry.get("neurons", True)):
            raise InputError(f"{name} keeps only some of its neurons. Use nodes or edges.")
    inner = {n: entry for n, entry in document["nodes"].items() if n not in ("input", "logits")}
    edges = Contents(Edges(graph), *_columns(Edges(graph), document["edges"]), oriented)
    nodes = Contents(Nodes(graph), *_columns(Nodes(graph), inner), oriented)
    if edges.importance.any():
        return edges
    return nodes if nodes.importance.any() or (nodes.kept.any() and not edges.kept.any()) else edges


def _fingerprints(document: dict[str, Any]) -> np.ndarray | None:
    if (digits := document.get("scored_pairs")) is None:
        return None
    try:
        return np.frombuffer(bytes.fromhex(digits), "<u8").reshape(-1, 2)
    except (TypeError, ValueError) as error:
        raise InputError("its scored_pairs are not as circuitjax wrote them.") from error


def _placed_parts(graph: Graph, document: dict[str, Any]) -> Parts:
    cfg, level, places = document["cfg"], document.get("level"), document.get("places", [])
    is_text = isinstance(places, list) and all(isinstance(place, str) for place in places)
    if not (is_text and len(set(places)) == len(places) and (places or level == Features.level)):
        raise InputError("its places must be a list of different names.")
    if level == Features.level:
        features = Features(
            graph, tuple(places), dictionaries=records_of(document.get("dictionaries"))
        )
        _ = features.locations  # Refuses a site that this shape lacks.
        return features
    if graph.n_heads % (n_kv_readers := _size(cfg, "n_kv_readers")):
        raise InputError("its cfg has an n_kv_readers that does not divide n_heads.")
    graph = dataclasses.replace(graph, n_kv_readers=n_kv_readers)
    if kind := UNITS.get(str(level)):
        graph = kind.sized(graph, _size(cfg, kind.counted_by))
    parts = dataclasses.replace(parts_of(graph, str(level)), places=tuple(places))
    has_links = isinstance(parts, Edges) and bool(document.get("between_spans"))
    links = 3 * graph.n_layers * graph.n_heads * len(places) ** 2 if has_links else 0
    if parts.size + links > MAX_EDGES:
        raise InputError(f"its parts at {len(places):,} places pass the limit of {MAX_EDGES:,}.")
    return Edges(graph, parts.places, has_links=True) if has_links else parts


def _size(cfg: dict[str, Any], name: str) -> int:
    if type(cfg.get(name)) is not int or cfg[name] < 1:
        raise InputError(f"its cfg has {name} = {cfg.get(name)!r}, and needs a whole number.")
    return cfg[name]


def _shape(cfg: dict[str, Any]) -> Shape:
    """Files from before 2025 do not give the model's width, which is then 0."""
    layers, heads = _size(cfg, "n_layers"), _size(cfg, "n_heads")
    d_model = 0 if cfg.get("d_model") is None else _size(cfg, "d_model")
    if layers**2 * (heads + 1) * (3 * heads + 1) > 2 * MAX_EDGES:
        raise InputError(f"{layers} layers of {heads} heads pass the limit of {MAX_EDGES:,} edges.")
    return Shape(layers, heads, heads, d_model, bool(cfg.get("parallel_attn_mlp")))


def _columns(parts: Parts, entries: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Whether each part is in the graph, and its score. NaN or null is no score."""
    kept, importance = np.zeros(parts.size, bool), np.zeros(parts.size)
    # No part has a longer name, and an array of names is as wide as the longest.
    longest = 100 + 2 * max(map(len, parts.places), default=0)
    indices = parts.indices(name[:longest] for name in entries)
    for index, (name, entry) in zip(indices, entries.items(), strict=True):
        if index < 0 and parts.places:
            raise parts.unknown(name)
        if index < 0:
            shape, close = parts.graph.shape, parts.suggestion(name)
            raise InputError(f"a model with {shape} has no {parts.level} {name!r}.{close}")
        if not isinstance(entry, dict):  # Old files give a node only as true or false.
            entry = {"in_graph": entry}
        flag, score = entry.get("in_graph"), 0 if entry.get("score") is None else entry["score"]
        if flag not in (True, False) or type(score) not in (int, float) or abs(score) > 1e38:
            raise InputError(f"{name} needs in_graph to be true or false, and a finite score.")
        kept[index], importance[index] = flag, score
    return kept, np.nan_to_num(importance)
