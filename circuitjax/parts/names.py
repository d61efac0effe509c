"""The one parser of names, such as `a9.h9@END`, `m0->a3.h0<v>@-1` or `a9.h9<v>@IO->END`.

A name is a part, and then after an `@` its place: a span, a position, or a range of positions.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from circuitjax.choices import ANSWER, OTHER
from circuitjax.errors import InputError

_RANGE = re.compile(r"(-?[0-9]{1,9})?:(-?[0-9]{1,9})?")


class Name(NamedTuple):
    """A name in its pieces. Those that it lacks are empty.

    Attributes:
      part: A site, a node, a neuron, a feature or an edge.
      place: Where the part is. For an edge between two spans, it is where the edge arrives.
      origin: The span that such an edge comes from.
    """

    part: str
    place: str = ""
    origin: str = ""

    def __str__(self) -> str:
        route = f"{self.origin}->{self.place}" if self.origin else self.place
        return f"{self.part}@{route}" if route else self.part

    @property
    def is_edge(self) -> bool:
        """Whether it is an edge, within one place or between two spans."""
        return "->" in self.part or bool(self.origin)

    @property
    def is_feature(self) -> bool:
        """Whether it is a dictionary's feature, all of its features, or its error."""
        return re.search(r"\.(f[0-9*]+|features|error)$", self.part) is not None

    @property
    def is_inside_mlp(self) -> bool:
        """Whether it is a piece of an MLP, such as a neuron or an expert."""
        return re.match(r"m[0-9*]+\.", self.part) is not None


def split(name: str) -> Name:
    """The pieces of a name that circuitjax wrote."""
    part, _, route = name.partition("@")
    origin, _, place = route.rpartition("->")
    return Name(part, place, origin)


def parse(typed: object) -> Name:
    """The pieces of a name that a user typed, in the spelling that circuitjax writes.

    >>> str(parse(" m0 -> a1.h0.q @ +2"))
    'm0->a1.h0<q>@2'
    """
    if not isinstance(typed, str):
        raise InputError(f"{typed!r:.60} is not a name, such as 'a9.h9' or 'resid.0'.")
    text = re.sub(r"\s*(->|@)\s*", r"\1", typed.strip())
    part, place, origin = split(text)
    if "@" in text and not place:
        raise InputError(f"{text} needs a span or a position after the @.")
    place = str(int(place)) if re.fullmatch(r"[+-]?[0-9]{1,9}", place) else place
    return Name(re.sub(r"\.([qkv])$", r"<\1>", part), place, origin)


def parse_all(typed: str | Iterable[str]) -> list[Name]:
    """`parse` for several names, in a list or in one text with commas between them."""
    listed = typed.split(",") if isinstance(typed, str) else typed
    return [*map(parse, listed)] if isinstance(listed, Iterable) else [parse(listed)]


def ends_of(edge: str) -> tuple[str, str, str]:
    """An edge's source, its target and which input of that it enters. A node has only the first.

    >>> ends_of("m0->a3.h0<v>"), ends_of("m0")
    (('m0', 'a3.h0', 'v'), ('m0', '', ''))
    """
    source, _, reader = edge.partition("->")
    target, _, kind = reader.rstrip(">").partition("<")
    return source, target, kind


def is_position(place: str) -> bool:
    """Whether a place is one position, from the start or, if negative, from the end."""
    return re.fullmatch(r"-?[0-9]{1,9}", place) is not None


def is_span(place: str) -> bool:
    """Whether a place is a name, and neither a position nor a range."""
    return not (is_position(place) or _RANGE.fullmatch(place))


def positions(place: str, length: int, more: int = 0) -> range:
    """The positions that a position or a range covers, in a prompt of `length` tokens.

    A negative number counts from the prompt's end, though `more` tokens may follow the prompt.

    >>> positions("-1", 5), positions("2:", 5, more=3), positions("7", 5)
    (range(4, 5), range(2, 8), range(7, 5))
    """

    def counted(number: str) -> int:
        return int(number) + length * (int(number) < 0)

    first, colon, last = place.partition(":")
    start = counted(first or "0")
    stop = start + 1
    if colon:
        stop = counted(last) if last else length + more
    return range(max(start, 0), min(stop, length + more))


def covered(place: str, length: int, more: int = 0, spans: Sequence[str] = ()) -> Sequence[int]:
    """`positions`, also for a span, given the span of each token. `prompt` is all its tokens."""
    if not is_span(place):
        return positions(place, length, more)
    if place == "prompt" and place not in spans:
        return range(length)
    return [position for position, span in enumerate(spans) if span == place]


def may_overlap(places: Sequence[str]) -> bool:
    """Whether two places can cover one token, as a span and a position can."""

    def kind(place: str) -> object:
        if is_position(place):
            return place.startswith("-")
        return "span" if is_span(place) else place

    return len({kind(place) for place in places if place not in (ANSWER, OTHER)}) > 1


def like(pattern: str, names: Iterable[str]) -> np.ndarray:
    """Which names fit a pattern, in which `*` is any text."""
    if "*" not in pattern:
        return np.asarray(names) == pattern
    matches = re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL).fullmatch
    return np.array([matches(name) is not None for name in names], bool)


class Placed(NamedTuple):
    """A part's score at a place. An edge between two spans also has the span that it comes from."""

    part: str
    place: str
    score: float
    origin: str | None = None

    @property
    def name(self) -> str:
        return str(Name(self.part, self.place, self.origin or ""))
