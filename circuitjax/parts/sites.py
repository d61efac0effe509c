"""The sites of a model: the tensors that can be read or edited, their names and their shapes."""

import difflib
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from circuitjax.choices import END
from circuitjax.errors import InputError
from circuitjax.parts import names
from circuitjax.parts.config import Config
from circuitjax.parts.dictionaries import Records
from circuitjax.parts.sublayers import Mixture, Mlp, layer_sites, require_mlp

SHARED = "k", "v", "k_rot"  # The tensors of a kv head, which query heads may share.
AT_EVERY_KEY = "resid", "k", "v"  # A layer has these also at rows whose output is not needed.
BY_KEY = "pattern", "attn_logits"  # Those with a value for each query and key.
# Each form of name, and the tensor that it is a part of. The first # is a layer, and the second a
# head, a neuron or an expert.
_FORMS = {
    "resid.#": "resid",
    "resid.#.mid": "mid",
    "a#": "attn_out",
    "a#.h#": "heads",
    **{f"a#.{kind}": kind for kind in ("q", "q_rot", *SHARED, "pattern", "z")},
    **{f"a#.h#.{kind}": kind for kind in ("q", "q_rot", "pattern", "z")},
    **{f"a#.h#.{kind}": f"head_{kind}" for kind in SHARED},
    **{f"a#.kv#.{kind}": kind for kind in SHARED},
    **dict.fromkeys(("a#.logits", "a#.h#.logits"), "attn_logits"),
    "m#": "mlp",
    "m#.in": "mlp_in",
    "m#.n#": "neurons",
    "m#.neurons": "neurons",
    **dict.fromkeys(("m#.pre", "m#.n#.pre"), "pre"),
    **dict.fromkeys(("m#.router", "m#.e#.router"), "router"),
    **dict.fromkeys(("m#.gates", "m#.e#.gate"), "gates"),
    **dict.fromkeys(("m#.experts", "m#.e#"), "experts"),
    "logits": "logits",
}
# The tensors that only one kind of MLP has.
_INSIDE = {"neurons": Mlp, "pre": Mlp, "router": Mixture, "gates": Mixture, "experts": Mixture}
_NUMBER = re.compile(r"[0-9]{1,9}|\*")
# The sites that a dictionary can read, in the order in which a layer computes them.
DICTIONARY_SITES = ("resid", "z", "attn_out", "mid", "mlp")


def token_shape(config: Config, kind: str, n_keys: int = 1) -> tuple[int, ...]:
    """The shape of a site's tensor at one position of one text."""
    shapes = layer_sites(config, n_keys)
    shapes |= dict.fromkeys(("q_rot", *(f"head_{each}" for each in SHARED)), shapes["q"])
    shapes |= {"k_rot": shapes["k"], "attn_logits": shapes["pattern"], "pre": (config.d_mlp,)}
    shapes |= {"logits": (config.vocab_size,)}
    return shapes.get(kind, (config.d_model,))


class Site(NamedTuple):
    """A parsed name.

    Attributes:
      kind: The tensor that it is a part of. A dictionary's are `m3.features` and `m3.error`.
      layer: None for every layer. The final stream and the logits are at `n_layers`.
      unit: A head, a kv head, a neuron, an expert or a feature. None for all, or if it has none.
      place: What follows the `@`: a position, a range, a span or "prompt". With no `@`, it is ":".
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
        return names.is_position(self.place)

    def in_layer(self, config: Config) -> tuple[int, str]:
        """Its layer, and its tensor there. The final stream is the last layer's `out`."""
        assert self.layer is not None
        if self.kind.endswith((".features", ".error")):
            return locate(self.kind.rpartition(".")[0], config.n_layers)
        if self.layer == config.n_layers:
            return self.layer - 1, "out"
        return self.layer, self.kind

    def layers(self, config: Config) -> range:
        if self.layer is None:
            return range(config.n_layers + (self.kind == "resid"))
        return range(self.layer, self.layer + 1)

    def token_shape(self, config: Config, n_keys: int) -> tuple[int, ...]:
        """Its shape at one position of one text."""
        shape = (self.width,) if self.width else token_shape(config, self.kind, n_keys)
        return shape if self.unit is None else shape[1:]

    def bounds(self, name: str, lengths: Sequence[int], more: int = 0) -> np.ndarray:
        """Its first position in each text, and the one after its last: [2, texts].

        A negative position counts from the prompt's end, though `more` tokens may follow it.
        """
        covered = [names.covered(self.place, length, more) for length in lengths]
        for text in (text for text, each in enumerate(covered) if not each):
            which = "the text" if len(lengths) == 1 else f"text {text + 1} of {len(lengths):,}"
            raise InputError(
                f"{name} names no position of {which}, whose positions are 0 to "
                f"{lengths[text] + more - 1:,}. Its prompt's last is -1."
            )
        return np.array([(each[0], each[-1] + 1) for each in covered], np.int32).T


def parse_site(
    config: Config, name: str, dictionaries: Records = (), spans: Sequence[str] = ()
) -> Site:
    """A name as a site of this model. An unknown one is refused, with the nearest known ones."""
    parsed = names.parse(name)
    place = "-1" if parsed.place == END else parsed.place or ":"
    if parsed.origin or (names.is_span(place) and place not in ("prompt", *spans)):
        known = f"the task's spans are {', '.join(spans)}"
        raise InputError(
            f"{name!r:.60} has no position after its @, and "
            f"{known if spans else 'these prompts have only the spans END and prompt'}. Write @4 "
            "(from 0), @-1 (the last), or a range such as @2:5 or @1:."
        )
    part = re.sub(r"<(.)>$", r".\1", parsed.part).replace("resid.final", f"resid.{config.n_layers}")
    if parsed.is_feature:
        return _dictionary_site(config, part, place, dictionaries)
    part = "resid.0" if part == "input" else re.sub(r"\.out(put)?$", "", part)
    if (form := _form(part)) not in _FORMS:
        raise InputError(
            f"There is no site {name!r:.60}. The nearest are {_nearest(config, parsed, part)}."
        )
    if (kind := _FORMS[form]) in _INSIDE:
        require_mlp(_INSIDE[kind], config.n_experts, f"The site {name}")
    numbers = [None if each == "*" else int(each) for each in _NUMBER.findall(part)]
    for number, (count, noun) in zip(numbers, _limits(config, form), strict=False):
        if number is not None and number >= count:
            raise InputError(
                f"There is no site {name!r}: this model's {noun} are 0 to {count - 1}. The nearest "
                f"is {parsed._replace(part=_filled(config, form, part))}."
            )
    if kind == "mid" and config.parallel:
        raise InputError(f"There is no site {name!r}: this model's MLPs run beside its attention.")
    if config.n_kv_heads == config.n_heads:
        kind = kind.removeprefix("head_")
    layer, unit, *_ = *(numbers or [config.n_layers]), None
    return Site(kind, layer, unit, place)


def expanded(config: Config, name: str, dictionaries: Records = ()) -> list[str]:
    """The name, or if a `*` stands for some of a number's digits, as in `m1*`, those that fit."""
    parsed = names.parse(name)
    if not (digits := re.search(r"[0-9*]*([0-9]\*|\*[0-9])[0-9*]*", parsed.part)):
        return [name]
    sizes = config.n_layers + 1, config.n_heads, config.d_mlp, config.n_experts
    found, numbers = [], np.arange(max(*sizes, *(x.size for x in dictionaries))).astype(str)
    for number in numbers[names.like(digits[0], numbers)]:
        filled = parsed._replace(part=parsed.part.replace(digits[0], number, 1))
        try:
            more = expanded(config, str(filled), dictionaries)
            parse_site(config, more[0], dictionaries)
        except InputError:  # The numbers rise, so the model has none of the later ones either.
            break
        found += more
    return found or [name]


def locate(site: str, n_layers: int) -> tuple[int, str]:
    """A dictionary's layer, and its site in that layer.

    >>> locate("m3", 12), locate("resid.8", 12), locate("resid.12", 12)
    ((3, 'mlp'), (8, 'resid'), (11, 'out'))
    """
    kind, numbers = _FORMS.get(_form(site)), re.findall(r"0|[1-9][0-9]*", site)
    if kind not in DICTIONARY_SITES or len(numbers) != 1 or "*" in site:
        raise InputError(
            f"A dictionary cannot read {site!r:.60}. Its site is the stream before a layer "
            "(resid.8) or after its attention (resid.8.mid), the output of an MLP (m8) or of "
            "attention (a8), or the heads before their projection (a8.z)."
        )
    if site == f"resid.{n_layers}":
        return n_layers - 1, "out"
    if int(numbers[0]) >= n_layers:
        raise InputError(f"A model with {n_layers} layers has no site {site}.")
    return int(numbers[0]), kind


def dictionary_sites(n_layers: int) -> list[str]:
    """Every site that a dictionary could read."""
    forms = [x for x, kind in _FORMS.items() if kind in DICTIONARY_SITES and x.count("#") == 1]
    inner = [form.replace("#", str(layer)) for layer in range(n_layers) for form in forms]
    return [*inner, f"resid.{n_layers}"]


def site_order(site: str, n_layers: int) -> tuple[int, int]:
    """A key that sorts dictionaries' sites in the order in which the model computes them."""
    layer, kind = locate(site, n_layers)
    return layer, (*DICTIONARY_SITES, "out").index(kind)


def site_width(config: Config, site: str) -> int:
    """How many numbers a dictionary's site has at one position."""
    return math.prod(token_shape(config, locate(site, config.n_layers)[1]))


def _form(part: str) -> str:
    return "" if "#" in part else _NUMBER.sub("#", part)


def _dictionary_site(config: Config, part: str, place: str, dictionaries: Records) -> Site:
    site, _, own = part.rpartition(".")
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
    if own == "error" and record.reads:
        raise InputError(
            f"{part} is a transcoder's error, which only `explain` and `attribute` have."
        )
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
        **dict.fromkeys(("m#.n#", "m#.n#.pre"), (config.d_mlp, "neurons")),
        **{f"m#.e#{x}": (config.n_experts, "experts") for x in ("", ".router", ".gate")},
        **{f"a#.kv#.{kind}": (config.n_kv_heads, "kv heads") for kind in SHARED},
    }
    return [(config.n_layers, "layers"), units.get(form, (config.n_heads, "heads"))]


def _filled(config: Config, form: str, typed: str) -> str:
    """A form with the numbers that the user typed, or the nearest that the model has."""
    numbers = [*_NUMBER.findall(typed), "0", "0"]
    for number, (count, _) in zip(numbers, _limits(config, form), strict=False):
        form = form.replace("#", number if number == "*" else str(min(int(number), count - 1)), 1)
    return form


def _nearest(config: Config, name: names.Name, part: str) -> str:
    part = part[:60].lower()
    # Other tools' words, as in TransformerLens's "blocks.8.hook_resid_pre".
    for word, ours in ("mlp", "m"), ("attn", "a"), ("head", "h"), ("blocks|layers|hook_|_pre", ""):
        part = re.sub(word, ours, part)
    absent = Mlp if config.n_experts else Mixture
    forms = (form for form, kind in _FORMS.items() if _INSIDE.get(kind) is not absent)
    known = [*(_filled(config, form, part) for form in forms), "resid.final"]
    return ", ".join(
        str(name._replace(part=x)) for x in difflib.get_close_matches(part, known, 3, 0)
    )
