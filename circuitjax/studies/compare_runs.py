"""Two runs side by side: how their rankings overlap, agree and differ. It needs no model."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from circuitjax.circuit import Circuit
from circuitjax.errors import InputError
from circuitjax.memory.edges import Edges
from circuitjax.memory.graphs import Graphs
from circuitjax.runs import folder
from circuitjax.runs import tables as stored
from circuitjax.scores import Scores, by_node, largest

_SIZES = np.outer(10 ** np.arange(7), [1, 2, 5]).ravel()
_LISTED = 200
_ENDS = ["sender_layer", "sender_circuit", "receiver_layer", "receiver_circuit"]
_EDGE = "[{}, {}]->[{}, {}]"


class Ranking(NamedTuple):
    """Values by the name of a part, the circuit if one was chosen, and what the parts are."""

    values: pd.Series
    kept: pd.Index | None
    kind: str
    model: str = ""
    nodes: "Ranking | None" = None  # The same at node level, to meet a run of another level.


def compare_runs(
    first: str | os.PathLike[str], second: str | os.PathLike[str], out: str | os.PathLike[str]
) -> dict[str, pd.DataFrame]:
    """Writes and returns `agreement`, `overlap`, `differences`, `largest` and `settings`."""
    folders = [Path(each).expanduser() for each in (first, second)]
    manifests = [folder.read_manifest(each) for each in folders]
    ours, theirs = (dict(_rankings(*each)) for each in zip(folders, manifests, strict=True))
    if len(ours) == len(theirs) == 1:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    if not (shared := [name for name in ours if name in theirs]):
        raise InputError(f"The runs share no task or skill: {[*ours]} and {[*theirs]}.")
    parts = [_compare(name, *_alike(ours[name], theirs[name])) for name in shared]
    tables = {name: pd.concat([part[name] for part in parts]) for name in parts[0]}
    changes = folder.changes(*(each["settings"] | each.get("analysis", {}) for each in manifests))
    rows = [(name, str(a), str(b)) for name, a, b in changes]
    tables["settings"] = pd.DataFrame(rows, columns=["setting", "first", "second"])
    with folder.open_run(Path(out), "compare_runs", {}) as run:
        stored.write_tables(run, tables, runs=[str(first), str(second)])
    return tables


def _rankings(path: Path, manifest: dict[str, Any]) -> Iterator[tuple[str, Ranking]]:
    command = manifest.get("command")
    if not manifest.get("finished"):
        raise InputError(f"The run in {path} is not finished. Run its command again to carry on.")
    if command == "attribute":
        yield manifest["task"], _of_scores(Scores.load(path))
    elif command == "evaluate":
        found = Circuit.load(path / "circuit.json")
        scores = Scores(found.level, found.names, found.scores, shape=found.shape, kept=found.kept)
        yield manifest["task"], _of_scores(scores)
    elif command == "reuse":
        for task in manifest["analysis"]["tasks"]:
            yield task, _of_scores(Scores.load(path / task))
    elif command == "prune":
        graphs = Graphs.load(path)
        edges = Edges(graphs.n_layers, graphs.n_heads)
        share_E = sum(edges.kept(row).astype(int) for row in graphs.deleted) / len(graphs)
        values = pd.Series(share_E, _memory_names(edges))
        yield "texts", Ranking(values, values.index[values > 0.5], "memory edge", _sizes(edges))
    elif command == "skills":
        edges = Edges(*(manifest["conventions"][name] for name in ("n_layers", "n_heads")))
        tables = stored.read_tables(path)
        listed = tables.get("edges", pd.DataFrame(columns=["skill", "effect", *_ENDS]))
        for skill in tables["skills"]["skill"]:
            own = listed[listed["skill"] == skill]
            names = pd.Index([_EDGE.format(*row) for row in own[_ENDS].to_numpy()], dtype=str)
            values = pd.Series(own["effect"].to_numpy(float), names)
            yield skill, Ranking(values, names, "skill edge", _sizes(edges))
    else:
        raise InputError(f"{path} is a run of {command}. Compare the runs in its folder instead.")


def _of_scores(scores: Scores) -> Ranking:
    assert scores.shape is not None
    model, values = str(scores.shape._replace(n_kv_readers=scores.shape.n_heads)), scores.mean
    nodes = pd.Series(by_node(scores).ravel(), scores.shape.graph.names("node"))
    kept = None if scores.kept is None else pd.Index(scores.names[scores.kept])
    kind = scores.level + " with shared kv" * (scores.shape.n_kv_readers != scores.shape.n_heads)
    coarse = Ranking(nodes, None, "node", model)
    return Ranking(pd.Series(values, scores.names, float), kept, kind, model, coarse)


def _memory_names(edges: Edges) -> list[str]:
    (to_layer, of_layer), (to_slot, of_slot) = np.divmod(edges.ends, edges.width)
    return list(map(_EDGE.format, of_layer, of_slot + 1, to_layer, to_slot + 1))


def _sizes(edges: Edges) -> str:
    return f"{edges.n_layers} layers of {edges.n_heads} heads"


def _alike(first: Ranking, second: Ranking) -> tuple[Ranking, Ranking]:
    if first.kind != second.kind:
        if first.nodes is None or second.nodes is None:
            raise InputError(f"One run has {first.kind}s and the other {second.kind}s.")
        first, second = first.nodes, second.nodes
    if first.model != second.model:
        raise InputError(f"One run's model has {first.model}, and the other's {second.model}.")
    return first, second


def _compare(task: str, first: Ranking, second: Ranking) -> dict[str, pd.DataFrame]:
    """A skill edge that one run lacks has no effect there. Other parts must be in both."""
    join = "outer" if first.kind == "skill edge" else "inner"
    both = pd.concat({"first": first.values, "second": second.values}, axis=1, join=join).fillna(0)
    ranks = both.abs().rank(method="first", ascending=False).astype(int).add_suffix("_rank")
    worse = np.sort(ranks.max(axis=1).to_numpy())
    sizes = _SIZES[(both != 0).sum().min() >= _SIZES]
    shared = np.searchsorted(worse, sizes, side="right")
    overlap = {"top_n": sizes, "shared": shared / sizes, "chance": sizes / max(len(both), 1)}
    both = both.assign(difference=both["second"] - both["first"]).join(ranks)
    top = both.iloc[largest(both[["first", "second"]].abs().max(axis=1).to_numpy(), _LISTED)]
    agreement = {
        "kind": first.kind,
        "parts": len(both),
        "pearson": _correlation(both, "pearson"),
        "spearman": _correlation(both, "spearman"),
        "largest": len(top),
        "spearman_of_largest": _correlation(top, "spearman"),
        "same_sign_of_largest": (np.sign(top["first"]) == np.sign(top["second"])).mean(),
    }
    if first.kept is not None and second.kept is not None:
        agreement |= {"first_kept": len(first.kept), "second_kept": len(second.kept)}
        agreement["both_kept"] = len(first.kept.intersection(second.kept))
    differing = both.iloc[largest(both["difference"].abs().to_numpy(), _LISTED)]
    tables = {
        "agreement": pd.DataFrame([agreement]),
        "overlap": pd.DataFrame(overlap),
        "differences": differing.rename_axis("name").reset_index(),
        "largest": top.rename_axis("name").reset_index(),
    }
    return {name: table.assign(task=task)[["task", *table]] for name, table in tables.items()}


def _correlation(both: pd.DataFrame, kind: str) -> float:
    return both[["first", "second"]].corr(kind).iloc[0, 1]
