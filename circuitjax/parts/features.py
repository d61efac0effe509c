"""The features of sparse autoencoders as a kind of part, and what identifies a dictionary."""

import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from circuitjax.errors import InputError
from circuitjax.parts.kinds import Parts

MOST_ENTRIES = 200_000_000

# The name of each site that a dictionary can read, where # is the layer, and the layer's own name
# for it. They are in the order in which a layer computes them.
SITE_FORMS = {
    "resid.#": "resid",
    "a#.z": "z",
    "a#": "attn_out",
    "resid.#.mid": "mid",
    "m#": "mlp",
}
_NAME = re.compile(r"(?P<site>.+)\.(?:f(?P<feature>0|[1-9][0-9]{0,9})|error)")


class DictionaryRecord(NamedTuple):
    """What scores and circuits keep of a dictionary: enough to find it and to recognize it.

    Attributes:
      site: What it encodes, such as `m3` or `resid.8`.
      size: How many features it has.
      digest: A hash of its files.
      centred: Whether the activation's mean over the width is taken away before encoding.
      scale: What the activation is multiplied by before encoding.
      source: Its folder, or its place on the hub.
    """

    site: str
    size: int
    digest: str
    centred: bool
    scale: float
    source: str

    @property
    def identity(self) -> dict[str, Any]:
        """All but where it is kept, as JSON values."""
        return {name: value for name, value in self._asdict().items() if name != "source"}


Records = tuple[DictionaryRecord, ...]


@dataclasses.dataclass(frozen=True)
class Features(Parts):
    """Each dictionary's features (`m3.f120`), then its error (`m3.error`), from the lowest site up.

    Heads and MLPs are no parts here: they always run.
    """

    level = "feature"

    dictionaries: Records = ()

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
    def whole(self) -> "Features":
        return dataclasses.replace(self, places=())

    @property
    def first_layers(self) -> np.ndarray:
        return np.resize(self.each_entry([layer for layer, _ in self.locations]), self.size)

    @property
    def errors(self) -> np.ndarray:
        """The index of each dictionary's error."""
        return self.starts[1:] - 1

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
            part, at, place = name.partition("@")
            match = _NAME.fullmatch(part)
            has_place = place in self.places if self.places else not at
            if not (match and match["site"] in sites and has_place):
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


def locate(site: str, n_layers: int) -> tuple[int, str]:
    """A dictionary's layer, and its site in that layer.

    >>> locate("m3", 12), locate("resid.8", 12), locate("resid.12", 12)
    ((3, 'mlp'), (8, 'resid'), (11, 'out'))
    """
    number = re.search("0|[1-9][0-9]{0,8}", site)
    form = site.replace(number[0], "#", 1) if number else ""
    if not number or form not in SITE_FORMS:
        raise InputError(
            f"A dictionary cannot read {site!r:.60}. Its site is the stream before a layer "
            "(resid.8) or after its attention (resid.8.mid), the output of an MLP (m8) or of "
            "attention (a8), or the heads before their projection (a8.z)."
        )
    if site == f"resid.{n_layers}":
        return n_layers - 1, "out"
    if int(number[0]) >= n_layers:
        raise InputError(f"A model with {n_layers} layers has no site {site}.")
    return int(number[0]), SITE_FORMS[form]


def site_order(site: str, n_layers: int) -> tuple[int, int]:
    """A key that sorts sites in the order in which the model computes them."""
    layer, own = locate(site, n_layers)
    return layer, [*SITE_FORMS.values(), "out"].index(own)


def is_feature(name: str) -> bool:
    """Whether a name, which may have a `*` or a place, is that of features or of an error."""
    return re.search(r"\.(f[0-9*]+|features|error)$", name.partition("@")[0]) is not None


def dictionary_settings(parts: Parts) -> dict[str, Any]:
    """What identifies the parts' dictionaries among a run's settings, if they have any."""
    if not isinstance(parts, Features):
        return {}
    return {"dictionaries": {record.site: record.identity for record in parts.dictionaries}}


def to_text(records: Records) -> str:
    return json.dumps([record._asdict() for record in records])


def records_of(listed: Any) -> Records:
    """The records in a file's JSON."""
    kinds = DictionaryRecord.__annotations__
    is_list = isinstance(listed, list) and listed and all(isinstance(x, dict) for x in listed)
    if not is_list or any({k: type(v) for k, v in x.items()} != kinds for x in listed):
        raise InputError(f"its dictionaries must be a list, each with {', '.join(kinds)}.")
    if min(x["size"] for x in listed) < 1 or len({x["site"] for x in listed}) < len(listed):
        raise InputError("its dictionaries must have different sites, and a size of 1 or more.")
    return tuple(DictionaryRecord(**each) for each in listed)
