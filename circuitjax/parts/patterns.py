"""Parts as users type them: with wildcards, with or without a place, and of mixed kinds."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from circuitjax.choices import OTHER
from circuitjax.errors import InputError
from circuitjax.parts.dictionaries import Records
from circuitjax.parts.features import Features
from circuitjax.parts.graph import Graph
from circuitjax.parts.kinds import UNITS, Edges, Nodes, Parts, link_names
from circuitjax.parts.names import Name, is_span, like


def parts_named(
    graph: Graph, names: list[Name], spans: Sequence[str] = (), dictionaries: Records = ()
) -> Parts:
    """The finest kind among the names, at the places that they name and at all other positions.

    Those are in a task's `spans` if these are given, and otherwise in the one place `OTHER`.
    """
    for name in (x for x in names if x.origin and x.origin == x.place and "*" not in x.place):
        raise _stays(name)
    has_links, has_edges = any(x.origin for x in names), any(x.is_edge for x in names)
    units = [x for x in UNITS.values() if any(_has_unit(name, x.mlp.letter) for name in names)]
    if has_edges and units:
        raise InputError(f"A circuit holds edges or {units[0].level}s, and these names have both.")
    named = [each for x in names for each in (x.origin, x.place) if each and "*" not in each]
    if has_links and not all(map(is_span, named)):
        raise InputError("A circuit with edges between spans names spans, and not positions.")
    if has_links and not spans:
        raise _needs_spans("an edge between spans")
    is_placed = any(name.origin or name.place not in ("", "*") for name in names)
    places = (
        tuple(dict.fromkeys([*spans, *named] if spans else [*named, OTHER])) if is_placed else ()
    )
    if dictionaries:
        return Features(graph, places, dictionaries=dictionaries)
    if feature := next((name for name in names if name.is_feature), None):
        raise InputError(
            f"{feature} is a part of a dictionary. Give that with --dictionary (in Python, "
            "dictionary=)."
        )
    if has_edges:
        return Edges(graph, places, has_links)
    return (units[0] if units else Nodes)(graph, places)


def matching(parts: Parts, names: list[Name]) -> np.ndarray:
    """The entries [E] that the names stand for. A name that stands for none is refused.

    `*` is any text, and a part with no place is at every place. Among neurons, an MLP is all of its
    neurons, and among features, a site is its features and its error. Among edges, a node is all
    the edges out of it, and a head with no `<q>`, `<k>` or `<v>` reads through all three. Unless
    some edge between spans is named, all of those are kept.

    >>> nodes = Nodes(Graph(n_layers=2, n_heads=1, n_kv_readers=1, d_mlp=4), ("S2", "END"))
    >>> nodes.names[matching(nodes, [Name("a*", "END"), Name("m1")])].tolist()
    ['m1@S2', 'a0.h0@END', 'a1.h0@END', 'm1@END']
    """
    if isinstance(parts, Edges) and not all(name.is_edge for name in names):
        names = [*names, Name("input")]  # A circuit of nodes always has the input.
    keep_E, indices = np.zeros(parts.size, bool), parts.indices(map(str, names))
    keep_E[indices[indices >= 0]] = True
    patterns = dict.fromkeys(name for name, i in zip(names, indices, strict=True) if i < 0)
    n_places, whole = max(1, len(parts.places)), parts.whole
    within_PE = keep_E[: n_places * parts.per_place].reshape(n_places, -1)
    if names and not any(name.origin for name in names):
        keep_E[within_PE.size :] = True
    for name in patterns:
        part, place, origin = name
        if origin and origin == place and "*" not in place:
            raise _stays(name)
        if "*" in origin + place and place != "*" and OTHER in parts.places:
            raise _needs_spans(str(name))
        if origin and isinstance(parts, Edges) and parts.has_links:
            found = _links(parts, part, origin, place)
            keep_E[within_PE.size :] |= found
        else:
            at_P = like(place or "*", parts.places or [""]) & (not origin)
            found = np.outer(at_P, whole.like(part))
            within_PE |= found
        if not found.any():
            raise parts.unknown(str(name))
    return keep_E


def shares_kv(names: list[Name]) -> bool:
    """Whether some name has the reader of a whole kv head, such as `a3.kv0<k>`."""
    return any(".kv" in name.part for name in names)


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


def _has_unit(name: Name, letter: str) -> bool:
    return f".{letter}" in name.part and not name.is_feature


def _stays(name: Name) -> InputError:
    return InputError(f"{name} stays within one span, and attention there is always kept.")


def _needs_spans(what: str) -> InputError:
    return InputError(
        f"What {what} stands for depends on all of a task's spans. Give the task, as in "
        "Circuit.from_names(model, names, task). It must have named spans."
    )


def _links(parts: Edges, pattern: str, source: str, destination: str) -> np.ndarray:
    names, (sources, destinations) = link_names(parts.graph), parts.span_pairs.T
    on_route = like(source, parts.places)[sources] & like(destination, parts.places)[destinations]
    of_head = like(pattern, names) | like(pattern, np.strings.partition(names, "<")[0])
    return np.outer(on_route, of_head).ravel()
