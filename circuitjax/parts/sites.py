"""The names of the places that a user can read or edit, such as `a9.h9.pattern@-1`."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circuitjax.errors import InputError
from circuitjax.models.dictionaries.load import site_width
from circuitjax.parts.config import Config
from circuitjax.parts.features import Records, is_feature, locate

# Each form of name, and the tensor that it is a part of. The first # is a layer, and the second a
# head or a neuron.
_FORMS = {
    "resid.#": "resid",
    "resid.#.mid": "mid",
    "a#": "attn",
    "a#.h#": "heads",
    **{f"a#.{kind}": kind for kind in ("q", "k", "v", "pattern", "z")},
    **{f"a#.h#.{kind}": kind for kind in ("q", "pattern", "z")},
    **{f"a#.h#.{kind}": f"head_{kind}" for kind in "kv"},
    **{f"a#.kv#.{kind}": kind for kind in "kv"},
    "m#": "mlp",
    "m#.in": "mlp_in",
    "m#.n#": "neurons",
    "m#.neurons": "neurons",
    "logits": "logits",
}
_NUMBER = re.compile(r"[0-9]{1,9}|\*")
_PLACE = re.compile(r"(-?[0-9]{1,9})|(-?[0-9]{1,9})?:(-?[0-9]{1,9})?|prompt")


class Site(NamedTuple):
    """A parsed name.

    Attributes:
      kind: The tensor that it is a part of. A dictionary's are `m3.features` and `m3.error`.
      layer: None for every layer. The final stream and the logits are at `n_layers`.
      unit: A head, a kv head, a neuron or a feature. None for all of them, or if it has none.
      place: What follows the `@`: a position, a range or "prompt". With no `@`, it is ":".
      width: The size of a dictionary's tensor at one position.
    """

    kind: str
    layer: int | None
    unit: int | None
    place: str
    width: int | None = None

    @property
    def is_single(self) -> bool:
        """Whether it is at one position, and so has no axis of positions."""
        return ":" not in self.place and self.place != "prompt"

    def layers(self, config: Config) -> range:
        if self.layer is None:
            return range(config.n_layers + (self.kind == "resid"))
        return range(self.layer, self.layer + 1)

    def token_shape(self, config: Config, n_keys: int) -> tuple[int, ...]:
        """Its shape at one position of one text."""
        heads, width = config.n_heads, config.d_head
        shapes = {
            **dict.fromkeys(("q", "z", "head_k", "head_v"), (heads, width)),
            **dict.fromkeys("kv", (config.n_kv_heads, width)),
            "pattern": (heads, n_keys),
            "heads": (heads, config.d_model),
            "neurons": (config.d_mlp,),
            "logits": (config.vocab_size,),
        }
        shape = shapes.get(self.kind, (self.width or config.d_model,))
        return shape if self.unit is None else shape[1:]

    def bounds(self, name: str, lengths: Sequence[int], more: int = 0) -> np.ndarray:
        """Its first position in each text, and the one after its last: [2, texts].

        A negative position counts from the prompt's end, though `more` tokens may follow it.
        """
        lengths_B = np.array(lengths)
        ends_B = lengths_B + more

        def position(text: str) -> np.ndarray:
            return int(text) + lengths_B * (int(text) < 0)

        if self.is_single:
            start_B = position(self.place)
            stop_B = start_B + 1
        else:
            first, _, last = self.place.partition(":")
            start_B = position("0" if first in ("", "prompt") else first)
            stop_B = lengths_B if first == "prompt" else position(last) if last else ends_B
        start_B, stop_B = np.maximum(start_B, 0), np.minimum(stop_B, ends_B)
        for text in np.flatnonzero(stop_B <= start_B):
            which = "the text" if len(lengths) == 1 else f"text {text + 1} of {len(lengths):,}"
            raise InputError(
                f"{name} names no position of {which}, whose positions are 0 to "
                f"{ends_B[text] - 1:,}. Its prompt's last is -1."
            )
        return np.stack([start_B, stop_B]).astype(np.int32)


def parse_site(config: Config, name: str, dictionaries: Records = ()) -> Site:
    """A name as a site of this model. An unknown one is refused, with the nearest known ones."""
    if not isinstance(name, str):
        raise InputError(f"{name!r:.60} is not the name of a site, such as 'resid.0' or 'a0.h1'.")
    part, at, place = name.partition("@")
    if at and not _PLACE.fullmatch(place):
        raise InputError(
            f"{name!r:.60} has no position after its @. Write @4 (from 0), @-1 (the last), a range "
            "such as @2:5 or @1:, or @prompt."
        )
    if is_feature(part):
        return _dictionary_site(config, part, place or ":", dictionaries)
    part = re.sub(r"\.out(put)?$", "", part)
    part = {"input": "resid.0", "resid.final": f"resid.{config.n_layers}"}.get(part, part)
    form = "" if "#" in part else _NUMBER.sub("#", part)
    if form not in _FORMS:
        raise InputError(
            f"There is no site {name!r:.60}. The nearest are {_nearest(config, name)}."
        )
    numbers = [None if each == "*" else int(each) for each in _NUMBER.findall(part)]
    for number, (count, noun) in zip(numbers, _limits(config, form), strict=False):
        if number is not None and number >= count:
            raise InputError(
                f"There is no site {name!r}: this model's {noun} are 0 to {count - 1}. The nearest "
                f"is {_filled(config, form, part)}{at}{place}."
            )
    kind = _FORMS[form]
    if kind == "mid" and config.parallel:
        raise InputError(f"There is no site {name!r}: this model's MLPs run beside its attention.")
    if config.n_kv_heads == config.n_heads:
        kind = kind.removeprefix("head_")
    layer, unit, *_ = *(numbers or [config.n_layers]), None
    return Site(kind, layer, unit, place or ":")


def _dictionary_site(config: Config, part: str, place: str, dictionaries: Records) -> Site:
    site, _, own = part.replace("resid.final", f"resid.{config.n_layers}").rpartition(".")
    record = next((each for each in dictionaries if each.site == site), None)
    if "*" in site:
        raise InputError(f"{part:.60} needs one site, such as m3: dictionaries may differ in size.")
    if record is None:
        listed = ", ".join(each.site for each in dictionaries)
        raise InputError(
            f"{part:.60} needs a dictionary of {site:.60}. "
            + (f"Those given are of {listed}." if listed else "Give one as `dictionary`.")
        )
    layer = locate(site, config.n_layers)[0] + (site == f"resid.{config.n_layers}")
    if own == "error":
        return Site(f"{site}.error", layer, None, place, site_width(config, site))
    is_all = own in ("f*", "features")
    if not (is_all or (own[1:].isdecimal() and len(own) < 12 and int(own[1:]) < record.size)):
        raise InputError(
            f"There is no site {part!r:.60}: the features of {site} are f0 to f{record.size - 1}."
        )
    return Site(f"{site}.features", layer, None if is_all else int(own[1:]), place, record.size)


def _limits(config: Config, form: str) -> list[tuple[int, str]]:
    """How many values each # of a form has, and what they number."""
    if form == "resid.#":
        return [(config.n_layers + 1, "streams")]
    units = {
        "m#.n#": (config.d_mlp, "neurons"),
        **dict.fromkeys(("a#.kv#.k", "a#.kv#.v"), (config.n_kv_heads, "kv heads")),
    }
    return [(config.n_layers, "layers"), units.get(form, (config.n_heads, "heads"))]


def _filled(config: Config, form: str, typed: str) -> str:
    """A form with the numbers that the user typed, or the nearest that the model has."""
    numbers = [*_NUMBER.findall(typed), "0", "0"]
    for number, (count, _) in zip(numbers, _limits(config, form), strict=False):
        form = form.replace("#", number if number == "*" else str(min(int(number), count - 1)), 1)
    return form


def _nearest(config: Config, name: str) -> str:
    part, at, place = name[:60].lower().partition("@")
    # Other tools' words, as in TransformerLens's "blocks.8.hook_resid_pre".
    for word, ours in ("mlp", "m"), ("attn", "a"), ("head", "h"), ("blocks|layers|hook_", ""):
        part = re.sub(word, ours, part)
    known = [*(_filled(config, form, part) for form in _FORMS), "resid.final"]
    return ", ".join(each + at + place for each in difflib.get_close_matches(part, known, 3, 0))
