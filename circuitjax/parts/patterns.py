"""Parts as users type them: with wildcards, with or without a place, and of mixed kinds."""

import dataclasses
import re
from collections.abc import Iterable, Sequence

import numpy as np

from circuitjax.choices import ANSWER, OTHER
from circuitjax.errors import InputError
from circuitjax.parts.features import Features, Records, is_feature
from circuitjax.parts.graph import Graph
from circuitjax.parts.kinds import Edges, Neurons, Nodes, Parts, link_names


def as_list(what: str, names: str | Iterable[str]) -> list[str]:
    """One name or several, without spaces around them, and with positions in their plain form."""
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in listed:
        if not isinstance(name, str):
            raise InputError(f"{what} holds {name!r:.60}; give names as text, such as 'a9.h9'.")
    return [_checked(re.sub(r"\s*(->|@)\s*", r"\1", str(name).strip())) for name in listed]


def parts_named(
    graph: Graph, names: list[str], spans: Sequence[str] = (), dictionaries: Records = ()
) -> Parts:
    """The finest kind among the names, at the places that they name and at all other positions.

    Those are in a task's `spans` if these are given, and otherwise in the one place `OTHER`.
    """
    split = [name.partition("@")[::2] for name in names]
    has_links = any("->" in place for _, place in split)
    has_edges = has_links or any("->" in part for part, _ in split)
    has_neurons = any(".n" in part for part, _ in split)
    if has_edges and has_neurons:
        raise InputError("A circuit holds edges or neurons, and these names have both.")
    named = [each for _, place in split for each in place.split("->") if each and "*" not in each]
    if has_links and any(is_position(place) for place in named):
        raise InputError("A circuit with edges between spans names spans, and not positions.")
    if has_links and not spans:
        raise _needs_spans("an edge between spans")
    is_placed = any(place not in ("", "*") for _, place in split)
    places = (
        tuple(dict.fromkeys([*spans, *named] if spans else [*named, OTHER])) if is_placed else ()
    )
    if dictionaries:
        return Features(graph, places, dictionaries)
    if feature := next(filter(is_feature, names), None):
        raise InputError(
            f"{feature} is a part of a dictionary. Give that with --dictionary (in Python, "
            "dictionary=)."
        )
    if has_edges:
        return Edges(graph, places, has_links)
    return (Neurons if has_neurons else Nodes)(graph, places)


def matching(parts: Parts, names: list[str]) -> np.ndarray:
    """The entries [E] that the names stand for. A name that stands for none is refused.

    `*` is any text, and a part with no place is at every place. Among neurons, an MLP is all of its
    neurons, and among features, a site is its features and its error. Among edges, a node is all
    the edges out of it, and a head with no `<q>`, `<k>` or `<v>` reads through all three. Unless
    some edge between spans is named, all of those are kept.

    >>> nodes = Nodes(Graph(n_layers=2, n_heads=1, n_kv_readers=1, d_mlp=4), ("S2", "END"))
    >>> nodes.names[matching(nodes, ["a*@END", "m1"])].tolist()
    ['m1@S2', 'a0.h0@END', 'a1.h0@END', 'm1@END']
    """
    keep_E, indices = np.zeros(parts.size, bool), parts.indices(names)
    keep_E[indices[indices >= 0]] = True
    patterns = dict.fromkeys(name for name, i in zip(names, indices, strict=True) if i < 0)
    n_places, whole = max(1, len(parts.places)), parts.whole
    within_PE = keep_E[: n_places * parts.per_place].reshape(n_places, -1)
    if names and not any("->" in name.partition("@")[2] for name in names):
        keep_E[within_PE.size :] = True
    for name in patterns:
        part, at, place = name.partition("@")
        if "*" in place and place != "*" and OTHER in parts.places:
            raise _needs_spans(name)
        if "->" in place and isinstance(parts, Edges) and parts.has_links:
            found = _links(parts, part, *place.split("->", 1))
            keep_E[within_PE.size :] |= found
        else:
            at_P = like(place if at else "*", parts.places or [""])
            found = np.outer(at_P, _whole_parts(whole, part))
            within_PE |= found
        if not found.any():
            raise parts.unknown(name)
    return keep_E


def shares_kv(names: list[str]) -> bool:
    """Whether some name has the reader of a whole kv head, such as `a3.kv0<k>`."""
    return any(".kv" in name.partition("@")[0] for name in names)


def may_overlap(places: Sequence[str]) -> bool:
    """Whether the places mix spans, positions from the start and positions from the end."""
    named = (place for place in places if place not in (ANSWER, OTHER))
    return len({place.startswith("-") if is_position(place) else None for place in named}) > 1


def is_position(place: str) -> bool:
    return re.fullmatch(r"-?[0-9]+", place) is not None


def readers_like(graph: Graph, pattern: str) -> np.ndarray:
    """The readers [R] that a name stands for."""
    heads = [reader.partition("<")[0] for reader in graph.readers]
    return like(pattern, graph.readers) | like(pattern, heads)


def with_input(parts: Parts, names: list[str]) -> list[str]:
    """A circuit of nodes always has the input, so one of edges that names a node gets it too."""
    has_nodes = any("->" not in name for name in names)
    return [*names, "input"] if isinstance(parts, Edges) and has_nodes else names


def at_more_places(parts: Parts, values_E: np.ndarray, place: str) -> np.ndarray:
    """The entries' values, with zeros for those at one more place."""
    more = dataclasses.replace(parts, places=(*parts.places, place))
    widened_E, count = np.zeros(more.size, values_E.dtype), len(parts.places)
    within = count * parts.per_place
    widened_E[:within] = values_E[:within]
    if isinstance(more, Edges) and more.has_links:
        links = widened_E[within + parts.per_place :].reshape(len(more.span_pairs), -1)
        links[(more.span_pairs < count).all(1)] = values_E[within:].reshape(-1, links.shape[1])
    return widened_E


def _checked(name: str) -> str:
    _, at, place = name.partition("@")
    source, arrow, destination = place.partition("->")
    if at and not place:
        raise InputError(f"{name} needs a span or a position after the @.")
    if arrow and source == destination and "*" not in source:
        raise InputError(f"{name} stays within one span, and attention there is always kept.")
    return re.sub(r"@[+-]?\d+$", lambda position: f"@{int(position[0][1:])}", name)


def _needs_spans(what: str) -> InputError:
    return InputError(
        f"What {what} stands for depends on all of a task's spans. Give the task, as in "
        "Circuit.from_names(model, names, task). It must have named spans."
    )


def _whole_parts(parts: Parts, pattern: str) -> np.ndarray:
    if isinstance(parts, Edges):
        source, arrow, reader = pattern.partition("->")
        sources_E, readers_E = parts.graph.edges
        into_R = readers_like(parts.graph, reader if arrow else "*")
        return like(source, parts.sources)[sources_E] & into_R[readers_E]
    if isinstance(parts, Features):
        of_site_E = parts.each_entry(like(pattern, [each.site for each in parts.dictionaries]))
        if "*" in pattern:
            return of_site_E | like(pattern, parts.names)
        return of_site_E | (np.arange(parts.size) == parts.indices([pattern]))
    names = parts.names
    return like(pattern, names) | like(pattern, np.strings.partition(names, ".n")[0])


def _links(parts: Edges, pattern: str, source: str, destination: str) -> np.ndarray:
    names, (sources, destinations) = link_names(parts.graph), parts.span_pairs.T
    on_route = like(source, parts.places)[sources] & like(destination, parts.places)[destinations]
    of_head = like(pattern, names) | like(pattern, np.strings.partition(names, "<")[0])
    return np.outer(on_route, of_head).ravel()


def like(pattern: str, names: Iterable[str]) -> np.ndarray:
    if "*" not in pattern:
        return np.asarray(names) == pattern
    matches = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL).fullmatch
    return np.array([matches(name) is not None for name in names], bool)
