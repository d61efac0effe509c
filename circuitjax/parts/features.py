"""The features of dictionaries as a kind of part, and what identifies a dictionary."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from circuitjax.errors import InputError
from circuitjax.parts.dictionaries import Records
from circuitjax.parts.graph import Graph
from circuitjax.parts.kinds import UNITS, Parts, parts_of
from circuitjax.parts.names import like, split
from circuitjax.parts.sites import locate

MOST_ENTRIES = 200_000_000

_NAME = re.compile(r"(?P<site>.+)\.(?:f(?P<feature>0|[1-9][0-9]{0,9})|error)")


@dataclasses.dataclass(frozen=True)
class Features(Parts):
    """Each dictionary's features (`m3.f120`), then its error (`m3.error`), from the lowest site up.

    Heads and MLPs are no parts here: they always run.
    """

    level = "feature"

    def __post_init__(self) -> None:
        if self.size > MOST_ENTRIES:
            raise InputError(
                f"These dictionaries have {self.size:,} features, counting each place, and the "
                f"limit is {MOST_ENTRIES:,}. Use fewer dictionaries, or fewer places."
            )

    @functools.cached_property
    def locations(self) -> list[tuple[int, str]]:
        """Each dictionary's layer, and its site in that layer."""
        return [locate(each.site, self.graph.n_layers) for each in self.dictionaries]

    @property
    def inputs(self) -> list[tuple[int, str]]:
        """The same for what each one encodes, which for a transcoder is the MLP's input."""
        both = zip(self.locations, self.dictionaries, strict=True)
        return [(layer, record.reads or site) for (layer, site), record in both]

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The index of each dictionary's first feature, and then the number of all parts."""
        return np.cumsum([0, *(each.size + 1 for each in self.dictionaries)])

    @property
    def sites(self) -> dict[str, int]:
        return {site: 1 for _, site in self.locations}

    @property
    def per_place(self) -> int:
        return int(self.starts[-1])

    @property
    def first_layers(self) -> np.ndarray:
        return np.resize(self.each_entry([layer for layer, _ in self.locations]), self.size)

    @property
    def errors(self) -> np.ndarray:
        """The index of each dictionary's error."""
        return self.starts[1:] - 1

    @property
    def is_head(self) -> np.ndarray:
        return np.zeros(self.size, bool)

    @property
    def pools(self) -> np.ndarray:
        return self.each_entry(np.arange(len(self.dictionaries)))

    def like(self, pattern: str) -> np.ndarray:
        """A site stands for its features and its error."""
        of_site_E = self.each_entry(like(pattern, [each.site for each in self.dictionaries]))
        if "*" in pattern:
            return of_site_E | like(pattern, self.names)
        return of_site_E | (np.arange(self.size) == self.indices([pattern]))

    def each_entry(self, by_dictionary: Sequence[Any] | np.ndarray) -> np.ndarray:
        """A value for each dictionary, repeated for each of its parts."""
        return np.repeat(by_dictionary, np.diff(self.starts))

    def owners(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which dictionary each entry is of, and its index in that."""
        within = indices % self.per_place
        which = np.searchsorted(self.starts, within, "right") - 1
        return which, within - self.starts[which]

    def names_at(self, indices: np.ndarray) -> np.ndarray:
        names = []
        for index, which, number in zip(indices, *self.owners(indices), strict=True):
            record = self.dictionaries[which]
            name = f"{record.site}.{'error' if number == record.size else f'f{number}'}"
            names.append(f"{name}@{self.places[index // self.per_place]}" if self.places else name)
        return np.array(names, str)

    def indices(self, names: Iterable[str]) -> np.ndarray:
        """Parses the names, since there may be millions to search among."""
        sites = {record.site: which for which, record in enumerate(self.dictionaries)}

        def index(name: str) -> int:
            part, place, origin = split(name)
            match = _NAME.fullmatch(part)
            has_place = place in self.places if self.places else not place
            if origin or not (match and match["site"] in sites and has_place):
                return -1
            which = sites[match["site"]]
            size = self.dictionaries[which].size
            if match["feature"] and int(match["feature"]) >= size:
                return -1
            before = self.per_place * self.places.index(place) if self.places else 0
            return before + self.starts[which] + int(match["feature"] or size)

        return np.array(list(map(index, names)), int)

    def by_node(self, values_E: np.ndarray) -> np.ndarray:
        raise InputError("Features belong to dictionaries, and have no sums by head or MLP.")

    def suggestion(self, name: str) -> str:
        listed = ", ".join(f"{x.site}.f0 to {x.site}.f{x.size - 1}" for x in self.dictionaries)
        first = self.dictionaries[0].site
        return f" The dictionaries have {listed}, and an error each, such as {first}.error."

    def _whole_names(self) -> np.ndarray:
        names = []
        for record in self.dictionaries:
            names += [f"{record.site}.f{number}" for number in range(record.size)]
            names.append(f"{record.site}.error")
        return np.array(names)


def stored_parts(
    graph: Graph,
    level: str,
    places: tuple[str, ...],
    *,
    count: int,
    has_links: bool,
    dictionaries: Records,
) -> Parts:
    """The parts that a file describes. The `count` of neurons or experts tells an MLP's size."""
    if dictionaries:
        return Features(graph, places, dictionaries=dictionaries)
    if level in UNITS:
        graph = UNITS[level].sized(graph, count // graph.n_layers - graph.n_heads)
    return dataclasses.replace(parts_of(graph, level), places=places, has_links=has_links)


def dictionary_settings(parts: Parts) -> dict[str, Any]:
    """What identifies the parts' dictionaries among a run's settings, if they have any."""
    if not parts.dictionaries:
        return {}
    return {"dictionaries": {record.site: record.identity for record in parts.dictionaries}}
