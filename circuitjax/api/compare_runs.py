"""Runs side by side: how two rankings overlap, agree and differ. It needs no model."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from circuitjax.api.compare_curves import curve_tables
from circuitjax.choices import OTHER
from circuitjax.errors import InputError, noting, warn
from circuitjax.figures.display import shared_name
from circuitjax.memory.edges import MemoryEdges
from circuitjax.memory.graphs import Graphs
from circuitjax.parts.kinds import Nodes, at_places
from circuitjax.parts.ranking import largest
from circuitjax.requests.method import is_signed
from circuitjax.results.circuit import Circuit
from circuitjax.results.place_scores import nodes_by_place, place_word
from circuitjax.results.scores import Scores, by_node, scored_parts
from circuitjax.runs import folder
from circuitjax.runs import tables as stored

# In the column `by` of `agreement`: a run has places, and whole parts were compared.
WHOLE = "whole part"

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
    signed: bool = True
    nodes: "Ranking | None" = None  # Summed by node, to compare with a run of another level.
    places: frozenset[str] = frozenset()
    by_place: "Callable[[], Ranking] | None" = None  # It is large, so it is made only if needed.
    is_sparse: bool = False  # Whether the parts that it leaves out have the value 0.
    metric: str = ""  # What the values are changes in, if that is known.


def compare_runs(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    out: str | os.PathLike[str],
    more: Sequence[str | os.PathLike[str]] = (),
) -> dict[str, pd.DataFrame]:
    """Writes and returns `agreement`, `overlap`, `differences`, `largest` and `settings`.

    Runs of `evaluate` also give `circuits` and `curves`. They give only those if there are `more`
    than two, or if their parts cannot be matched, as those of two architectures cannot.
    """
    runs = [first, second, *more]
    folders = [Path(each).expanduser() for each in runs]
    manifests = [folder.read_manifest(each) for each in folders]
    for path, manifest in zip(folders, manifests, strict=True):
        if not manifest.get("finished"):
            raise InputError(
                f"The run in {path} is not finished. Run its command again to carry on."
            )
    names = [shared_name(str(each)) for each in runs]
    if len({*names}) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    has_curves = bool(more) or all(each.get("command") == "evaluate" for each in manifests)
    with noting() as notes:
        tables = curve_tables(folders, manifests, names) if has_curves else {}
        try:
            tables |= {} if more else _ranking_tables(folders, manifests)
        except InputError as error:
            if not has_curves:
                raise
            warn(f"Only the curves are compared. {error}")
    for name, manifest in zip(names, manifests, strict=True):
        notes += [f"{name}: {warning}" for warning in manifest.get("warnings", ())]
    examples = list(dict.fromkeys(x for m in manifests for x in m.get("example_prompts", ())))
    keys = ["first", "second", *(f"run_{number}" for number in range(3, len(runs) + 1))]
    compared = {key: str(each.resolve()) for key, each in zip(keys, folders, strict=True)}
    with (
        folder.open_run(Path(out), "compare_runs", compared) as run,
        run.finishing(runs=names, warnings=notes, example_prompts=examples),
    ):
        stored.write_tables(run, tables)
    return tables


def _ranking_tables(folders: list[Path], manifests: list[dict[str, Any]]) -> stored.Tables:
    ours, theirs = (dict(_rankings(*each)) for each in zip(folders, manifests, strict=True))
    if len(ours) == len(theirs) == 1:
        label = " vs ".join(dict.fromkeys([*ours, *theirs]))
        ours, theirs = ({label: next(iter(each.values()))} for each in (ours, theirs))
    if not (shared := [name for name in ours if name in theirs]):
        raise InputError(f"The runs share no task or skill: {[*ours]} and {[*theirs]}.")
    parts = [_compare_at_places(name, ours[name], theirs[name]) for name in shared]
    tables = {name: pd.concat([part[name] for part in parts]) for name in parts[0]}
    changes = folder.changes(*(each["settings"] | each.get("analysis", {}) for each in manifests))
    shown = {"model": shared_name}
    rows = [(name, *(shown.get(name, str)(str(x)) for x in pair)) for name, *pair in changes]
    tables["settings"] = pd.DataFrame(rows, columns=["setting", "first", "second"])
    return tables


def _rankings(path: Path, manifest: dict[str, Any]) -> Iterator[tuple[str, Ranking]]:
    command = manifest.get("command")
    if command == "attribute":
        yield manifest["task"], _of_folder(path)
    elif command == "evaluate":
        circuit = Circuit.load(path / "circuit.json")
        metric = manifest["settings"]["metric"]
        yield manifest["task"], _of_circuit(circuit, manifest["method"])._replace(metric=metric)
    elif command == "reuse":
        for task in manifest["analysis"]["tasks"]:
            yield task, _of_folder(path / task)
    elif command == "prune":
        graphs = Graphs.load(path)
        edges = MemoryEdges(graphs.n_layers, graphs.n_heads)
        share_E = sum(edges.kept(row).astype(int) for row in graphs.deleted) / len(graphs)
        values = pd.Series(share_E, _memory_names(edges))
        yield "texts", Ranking(values, values.index[values > 0.5], "memory edge", _sizes(edges))
    elif command == "skills":
        edges = MemoryEdges(*(manifest["conventions"][name] for name in ("n_layers", "n_heads")))
        tables = stored.read_tables(path)
        listed = tables.get("edges", pd.DataFrame(columns=["skill", "effect", *_ENDS]))
        for skill in tables["skills"]["skill"]:
            own = listed[listed["skill"] == skill]
            names = pd.Index([_EDGE.format(*row) for row in own[_ENDS].to_numpy()], dtype=str)
            values = pd.Series(own["effect"].to_numpy(float), names)
            yield skill, Ranking(values, names, "skill edge", _sizes(edges), is_sparse=True)
    else:
        raise InputError(f"{path} is a run of {command}. Compare the runs in its folder instead.")


def _of_folder(path: Path) -> Ranking:
    scores = Scores.load(path)
    return _of_scores(scores)._replace(metric=scores.metric or "")


def _of_features(scores: Scores) -> Ranking:
    """Only features with a score are listed: the others would all agree, and never fire."""
    assert scores.dictionaries is not None
    listed = ", ".join(
        f"{x.site} ({x.digest}, {x.centred}, {x.scale:g})" for x in scores.dictionaries
    )
    kept = None if scores.kept is None else pd.Index(scores.names[scores.kept])

    def ranking(flat: Scores) -> Ranking:
        values = pd.Series(flat.mean, flat.names, float)
        model = f"the dictionaries (hash, centred, scale) {listed}"
        return Ranking(
            values[values != 0], kept, flat.level, model, is_sparse=scores.estimate is None
        )

    if scores.spans is None:
        return ranking(scores)
    places = frozenset(scores.spans.tolist()) - {OTHER}
    return ranking(scores)._replace(places=places, by_place=lambda: ranking(scores.by_place()))


def _of_scores(scores: Scores) -> Ranking:
    if scores.dictionaries:
        return _of_features(scores)
    assert scores.shape is not None
    model, values = str(scores.shape._replace(n_kv_readers=scores.shape.n_heads)), scores.mean
    nodes = pd.Series(by_node(scores).ravel(), Nodes(scores.shape.graph).names)
    kept = None if scores.kept is None else pd.Index(scores.names[scores.kept])
    shares_kv = scores.shape.n_kv_readers != scores.shape.n_heads
    kind = f"shared-kv {scores.level}" if shares_kv else scores.level
    signed = is_signed(scores.method)
    is_whole = len(values) == scored_parts(scores).size
    own = Ranking(pd.Series(values, scores.names, float), kept, kind, model, signed)
    coarse = Ranking(nodes, None, "node", model, signed) if is_whole else None
    own = own._replace(nodes=own if scores.level == Nodes.level else coarse)
    if (spans := scores.spans) is None:
        return own

    def by_place() -> Ranking:
        flat = scores.by_place()
        placed = Ranking(pd.Series(flat.mean, flat.names, float), None, kind, model, signed)
        if own.nodes is None:
            return placed
        summed = pd.Series(
            nodes_by_place(scores).ravel(), at_places(np.array(nodes.index, str), spans)
        )
        return placed._replace(nodes=Ranking(summed.dropna(), None, "node", model, signed))

    return own._replace(places=frozenset(spans.tolist()) - {OTHER}, by_place=by_place)


def _of_circuit(circuit: Circuit, method: str) -> Ranking:
    """By place, a whole part has the sum of its scores, and is kept if it is kept anywhere."""
    parts = circuit.parts.whole
    count = max(1, len(circuit.places)) * parts.size  # Edges between spans come after these.
    scores_PE, kept_PE = (x[:count].reshape(-1, parts.size) for x in (circuit.scores, circuit.kept))
    whole = Scores(circuit.level, parts.names, scores_PE.sum(0), method=method, parts=parts)
    whole = whole.with_details(kept=kept_PE.max(0))
    if not circuit.places:
        return _of_scores(whole)
    placed = dataclasses.replace(parts, places=circuit.places)
    own = _of_scores(dataclasses.replace(whole, parts=placed).with_details(by_span=scores_PE))

    def by_place() -> Ranking:
        assert own.by_place is not None
        if circuit.dictionaries:
            kept = circuit.parts.names_at(np.flatnonzero(circuit.kept))
            return own.by_place()._replace(kept=pd.Index(kept))
        values = pd.Series(circuit.scores, circuit.names)
        return own.by_place()._replace(values=values, kept=values.index[circuit.kept])

    return own._replace(by_place=by_place)


def _memory_names(edges: MemoryEdges) -> list[str]:
    (to_layer, of_layer), (to_slot, of_slot) = np.divmod(edges.ends, edges.width)
    return list(map(_EDGE.format, of_layer, of_slot + 1, to_layer, to_slot + 1))


def _sizes(edges: MemoryEdges) -> str:
    return f"{edges.n_layers} layers of {edges.n_heads} heads"


def _compare_at_places(task: str, first: Ranking, second: Ranking) -> dict[str, pd.DataFrame]:
    """Compares by place if both runs have the same places, and otherwise whole parts."""
    by_rank = len({first.metric, second.metric} - {""}) > 1
    if by_rank:
        warn(f"The scores are of {first.metric} and {second.metric}, so only ranks are compared.")
    by = WHOLE if first.by_place or second.by_place else None
    if first.by_place and second.by_place and first.places == second.places:
        by, first, second = place_word(first.places), first.by_place(), second.by_place()
    elif by:
        warn(
            "The runs do not have the same places, so whole parts are compared. A circuit by place "
            "gives each part the sum of its scores, and keeps it if it keeps it at any place."
        )
    tables = _compare(task, *_comparable(first, second), by_rank=by_rank)
    if by:
        tables["agreement"].insert(2, "by", by)
    return tables


def _comparable(first: Ranking, second: Ranking) -> tuple[Ranking, Ranking]:
    if first.kind != second.kind:
        if first.nodes is None or second.nodes is None:
            raise InputError(
                f"One run has {first.kind}s and the other {second.kind}s. Edges and neurons can "
                "be compared with nodes only if all of them were scored, and features cannot."
            )
        warn(f"One run has {first.kind}s and the other {second.kind}s, so nodes are compared.")
        first, second = first.nodes, second.nodes
    if first.model != second.model:
        raise InputError(f"One run's model has {first.model}, and the other's {second.model}.")
    if first.signed != second.signed:
        warn("One method tells only how much a part matters, so the scores' sizes are compared.")
        first, second = (each._replace(values=each.values.abs()) for each in (first, second))
    return first, second


def _compare(
    task: str, first: Ranking, second: Ranking, *, by_rank: bool
) -> dict[str, pd.DataFrame]:
    """A skill edge or a feature that one run lacks is 0 there. Other parts must be in both."""
    join = "outer" if first.is_sparse and second.is_sparse else "inner"
    both = pd.concat({"first": first.values, "second": second.values}, axis=1, join=join).fillna(0)
    if join == "inner" and both.empty:
        raise InputError(f"The runs scored no {first.kind} in common.")
    own = first.values, second.values
    if unscored := [name for name in ("first", "second") if not both[name].any()]:
        warn(f"{task}: every score of the {' and the '.join(unscored)} run is 0.")
    if len(both) < (count := max(map(len, own))):
        warn(f"Only {len(both):,} {first.kind}s were scored in both runs.")
    # Each part is ranked in its own run, whatever the other one scored.
    ranks = [each.abs().rank(method="first", ascending=False).reindex(both.index) for each in own]
    # A run that scored only some parts may have picked them by the other run's method. Its whole
    # list would then overlap by construction, so the sizes stop short of it.
    sizes = _SIZES[min(np.count_nonzero(each) - (len(each) < count) for each in own) >= _SIZES]
    shared = np.searchsorted(np.sort(np.maximum(*ranks)), sizes, side="right")
    overlap = {"top_n": sizes, "shared": shared / sizes, "chance": sizes / max(count, 1)}
    difference = (both["second"] - both["first"]) * (np.nan if by_rank else 1)
    both = both.assign(difference=difference, first_rank=ranks[0], second_rank=ranks[1])
    size = 1 / np.fmin(*ranks) if by_rank else both[["first", "second"]].abs().max(axis=1)
    top = both.iloc[largest(size.to_numpy(), _LISTED)]
    same_sign = (np.sign(top["first"]) == np.sign(top["second"])).mean()
    agreement = {
        "kind": first.kind,
        "parts": len(both),
        "pearson": np.nan if by_rank else _correlation(both, "pearson"),
        "spearman": _correlation(both, "spearman"),
        "largest": len(top),
        "spearman_of_largest": _correlation(top, "spearman"),
        "same_sign_of_largest": np.nan if unscored else same_sign,
    }
    if first.kept is not None and second.kept is not None:
        agreement |= {"first_kept": len(first.kept), "second_kept": len(second.kept)}
        agreement["both_kept"] = len(first.kept.intersection(second.kept))
    among = top if by_rank else both
    gaps = (top["second_rank"] - top["first_rank"]).fillna(0) if by_rank else both["difference"]
    differing = among.iloc[largest(gaps.to_numpy(), _LISTED)]
    tables = {
        "agreement": pd.DataFrame([agreement]),
        "overlap": pd.DataFrame(overlap),
        "differences": differing.rename_axis("name").reset_index(),
        "largest": top.rename_axis("name").reset_index(),
    }
    return {name: table.assign(task=task)[["task", *table]] for name, table in tables.items()}


def _correlation(both: pd.DataFrame, kind: str) -> float:
    """NaN for fewer than three parts, as any two lie on a line."""
    return both[["first", "second"]].corr(kind, min_periods=3).iloc[0, 1]
