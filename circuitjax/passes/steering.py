"""A user's edits as a part of the model, so that every pass, method and circuit sees them.

Such an edit does the same to each token that it covers. Which tokens those are is marked on the
token ids, so a pass may pack its rows in any way, and only tokens that are edited alike share one.
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from circuitjax.errors import InputError
from circuitjax.models.block import MARK, Attention, Block
from circuitjax.models.dictionaries import load
from circuitjax.models.dictionaries.autoencoder import Autoencoder
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.parts import names
from circuitjax.parts.sites import AT_EVERY_KEY, Site
from circuitjax.parts.sublayers import layer_sites
from circuitjax.passes.edits import Edit
from circuitjax.passes.inside.edits import Edits, UserFunction, parsed_edits
from circuitjax.passes.inside.selection import Selection
from circuitjax.passes.inside.traced import Traced
from circuitjax.tasks.tokens import Array

# A token's first two marks are its branch. Each of the others says that one place covers it.
_FIRST_BIT, _MOST_PLACES = MARK + 2, 9

_STREAM = "resid", "attn_out", "mid", "out"
_WITHIN_NODES = "z", "neurons", "router", "gates", "experts", "mlp"


class TokenEdit(Edit):
    """A user's function of one token's activation, or of one of its heads, neurons or features.

    Attributes:
      layers: The first layer that it is in, and the one after the last.
      marks: The bit of the tokens that it covers, or 0 for all tokens.
      form: As `Traced.form` gives it.
      dictionary: For an edit of `features` or an `error`, which `kind` then names.
    """

    function: Traced
    layers: Array
    unit: Array | None
    marks: Array
    dictionary: Autoencoder | None
    site: str = struct.field(pytree_node=False)
    kind: str = struct.field(pytree_node=False)
    form: str = struct.field(pytree_node=False)

    def __call__(self, value: jax.Array, other: jax.Array | None = None) -> jax.Array:
        """From rows [N, ...]."""
        if (weights := self.dictionary) is None:
            return self._of_units(value)
        x_ND = jax.lax.collapse(value, 1)
        code = weights.encode(x_ND)
        if self.kind == "features":
            change_ND = weights.written(self._of_units(code.features) - code.features, code)
        else:
            change_ND = self._of_units(error_ND := x_ND - weights.decode(code)) - error_ND
        return value + change_ND.reshape(value.shape)

    def _of_units(self, x_N: jax.Array) -> jax.Array:
        def one(x: jax.Array) -> jax.Array:
            shown = x.astype(jnp.float32).reshape(self.function.shape)
            return self.function(shown).reshape(x.shape).astype(x_N.dtype)

        if self.unit is None:
            return jax.vmap(one)(x_N)
        return x_N.at[:, self.unit].set(jax.vmap(one)(x_N[:, self.unit]))


class Layers(struct.PyTreeNode):
    """The edits as a kernel's argument. `Block.run` gives it every site."""

    edits: tuple[TokenEdit, ...]

    @property
    def sites(self) -> set[str]:
        return {edit.site for edit in self.edits}

    def __call__(self, block: Block, attender: Attention, site: str, value: jax.Array) -> jax.Array:
        tokens_1 = attender.tokens[..., None]
        tokens = (tokens_1 if site in AT_EVERY_KEY else attender.query_rows(tokens_1))[..., 0]
        for number, edit in enumerate(self.edits):
            if edit.site == site:
                value = _applied(edit, f"{site}.{number}.edit", block, tokens, value)
        return value


def _applied(
    edit: TokenEdit, name: str, block: Block, tokens: jax.Array, value: jax.Array
) -> jax.Array:
    def on_rows(x: jax.Array) -> jax.Array:
        return edit(jax.lax.collapse(x, 0, tokens.ndim)).reshape(x.shape)

    def in_its_layers(x: jax.Array) -> jax.Array:
        is_here = (edit.layers[0] <= block.index[...]) & (block.index[...] < edit.layers[1])
        return jax.lax.cond(is_here, on_rows, lambda x: x, x)

    if edit.kind.startswith("head_"):
        value = block.ungroup(value)
    new = block.step(name, in_its_layers, value) if edit.form == "any" else in_its_layers(value)
    is_covered = tokens & edit.marks == edit.marks
    return jnp.where(
        is_covered.reshape(*tokens.shape, *[1] * (value.ndim - tokens.ndim)), new, value
    )


class Steering(NamedTuple):
    """A user's `edit`, checked. It is false if there is none.

    Attributes:
      layers: What the transformer holds.
      names: The name of each of its edits.
      places: The place that each of a token's marks stands for.
    """

    layers: Layers | None = None
    names: tuple[str, ...] = ()
    places: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.layers is not None

    @classmethod
    def of(
        cls,
        model: Model,
        edit: "Edits | Steering | None",
        spans: Sequence[str] = (),
        dictionaries: Sequence[load.Dictionary] = (),
    ) -> "Steering":
        if isinstance(edit, Steering):  # As scores hold it, whatever its functions read by now.
            return edit
        records = load.features_of(model, dictionaries).dictionaries
        parsed = parsed_edits(model.config, edit, records, spans)
        places = tuple(dict.fromkeys(site.place for _, site, _ in parsed if site.place != ":"))
        if len(places) > _MOST_PLACES:
            raise InputError(
                f"edit names {len(places)} places after an @, and the limit here is "
                f"{_MOST_PLACES}. Join some in a range, such as @2:5."
            )
        found = [
            (name, each)
            for name, site, given in parsed
            for each in _token_edits(model, name, site, given, places, dictionaries)
        ]
        layers = Layers(tuple(each for _, each in found)) if found else None
        return cls(layers, tuple(name for name, _ in found), places)

    @property
    def has_copies(self) -> bool:
        """Whether it edits one query head's copy of shared keys or values."""
        return any(
            edit.kind.startswith("head_") for edit in (self.layers.edits if self.layers else ())
        )

    def marked(self, tokens: Tokens, length: int, spans: Sequence[str] = ()) -> Tokens:
        """The tokens with their marks. The first `length` are the prompt's."""
        marked = list(tokens)
        for bit, place in enumerate(self.places, _FIRST_BIT):
            for position in names.covered(place, length, len(tokens) - length, spans):
                marked[position] |= 1 << bit
        return tuple(marked)

    def check_places(self, prompts: Sequence[tuple[int, Sequence[str]]], more: int = 0) -> None:
        """Refuses a place that some prompt lacks. Each is given by its length and its spans."""
        for place in self.places:
            for length, spans in set(prompts):
                if not names.covered(place, length, more, spans):
                    raise InputError(
                        f"An edit is at @{place}, which is no token of a prompt of {length} tokens."
                    )

    def check_additive(self, what: str, *, scales_only: bool = False) -> None:
        """Refuses an edit after which a reader no longer sees a sum of the nodes' outputs."""
        for name, edit in zip(self.names, self.layers.edits if self.layers else (), strict=True):
            if edit.site not in _STREAM + _WITHIN_NODES:
                raise InputError(
                    f"With {what}, {name} cannot be edited. Edit a head's z (a9.h9.z), an MLP or "
                    "its neurons, or add to the stream."
                )
            if edit.site in _STREAM and edit.form != "shift":
                raise InputError(
                    f"With {what}, an edit of the stream may only add a vector, and that of {name} "
                    "does more. The stream would no longer be the sum of what the nodes write."
                )
            if scales_only and edit.form == "any":
                raise InputError(
                    f"With {what}, an edit may only set, scale or shift each number, and that of "
                    f"{name} does more."
                )

    def settings(self) -> dict[str, Any]:
        """What identifies it among a run's settings."""
        if self.layers is None:
            return {}
        digest = hashlib.sha256(str([x.function.program.jaxpr for x in self.layers.edits]).encode())
        for numbers in jax.tree.leaves(self.layers):
            digest.update(np.asarray(numbers).tobytes())
        return {
            "edit": ", ".join(dict.fromkeys(self.names)),
            "edit_digest": digest.hexdigest()[:16],
        }


def edits_features(edit: Any) -> bool:
    """Whether a user's `edit` needs dictionaries."""
    return isinstance(edit, Mapping) and any(names.parse(name).is_feature for name in edit)


def _token_edits(
    model: Model,
    name: str,
    site: Site,
    given: Any,
    places: tuple[str, ...],
    dictionaries: Sequence[load.Dictionary],
) -> list[TokenEdit]:
    config, layers = model.config, site.layers(model.config)
    owner, _, kind = site.kind.rpartition(".")
    own = site._replace(layer=layers[0]).in_layer(config)[1].removeprefix("head_")
    if own not in layer_sites(config) or own == "pattern" or kind == "logits":
        raise InputError(
            f"{name} can be edited only in `forward` and `generate`, with no circuit. Here, edit "
            "the stream, a head, its q, k, v or z, an MLP, a neuron or a feature."
        )
    where = Selection.of(config, site, np.zeros((2, 1), np.int32), 1)
    function = UserFunction(name, given, where, 1).for_one_token(site.token_shape(config, 1))
    if function is None:
        raise InputError(
            f"The edit of {name} is built into the model here, so it must do the same to every "
            "token of every text, as x + v and 0 * x do. Choose its positions with @."
        )
    used = [each for each in dictionaries if each.site == owner]
    load.refuse_transcoders(load.features_of(model, used).dictionaries, "edits that are built in")
    edit = TokenEdit(
        function,
        np.array([layers[0], layers[-1] + 1], np.int32) - (own == "out"),
        where.unit,
        np.int32(1 << _FIRST_BIT + places.index(site.place) if site.place in places else 0),
        load.weights_of(model, used)[0] if used else None,
        own,
        kind,
        "any" if used else function.form(),
    )
    if own == "resid" and layers[-1] == config.n_layers:  # `resid.*` has the final stream too.
        last = np.array([config.n_layers - 1, config.n_layers], np.int32)
        return [edit, edit.replace(site="out", layers=last)]
    if own == "heads" and (factor := function.factor()) is not None:  # That is the same for z.
        at_z = dataclasses.replace(where, kind="z"), site._replace(kind="z").token_shape(config, 1)
        scaled = UserFunction(name, lambda z: factor * z, at_z[0], 1).trace((1, *at_z[1]))
        return [edit.replace(function=scaled, site="z", kind="z", form="scale")]
    return [edit]
