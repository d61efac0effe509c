"""A user's reads and edits, at the sites of one layer."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from circuitjax.models.dictionaries.autoencoder import Autoencoder
from circuitjax.models.dictionaries.transcoder import STREAM, Transcoder, input_of
from circuitjax.models.layers import Norm
from circuitjax.parts.sites import locate
from circuitjax.passes.inside.edits import Write
from circuitjax.passes.inside.selection import Selection

# The dictionaries that a pass reads or edits, by site.
Autoencoders = Mapping[str, Autoencoder | Transcoder]


@dataclasses.dataclass
class Hooks:
    """Edits and then reads the tensors of one layer.

    Each of `reads` and `writes` is a stack of alike ones, so that hundreds compile as one does.
    `found` has an array [reads, layers, values] for each stack of reads. `pending` [L, B, T, D] is
    what edits of transcoders' features add to each MLP's output, and `norm` is the MLP's own.
    Under a `Constraint`, features change from their values at the `unedited` input [B, T, D], and
    write only to the layers `inside` [L].
    """

    layer: jax.Array
    offset_B: jax.Array
    reads: Sequence[Selection]
    writes: Sequence[Write]
    found: list[jax.Array]
    dictionaries: Autoencoders
    n_layers: int
    pending: jax.Array | None = None
    norm: Norm | None = None
    unedited: jax.Array | None = None
    inside: jax.Array | None = None

    def uses(self, kind: str) -> bool:
        kinds = {each.kind for each in (*self.reads, *(write.where for write in self.writes))}
        kinds |= {*map(self._kind_of, self.dictionaries)}
        return kind in kinds or (kind == "mlp" and self.pending is not None)

    def _kind_of(self, site: str) -> str:
        """The tensor that a dictionary reads."""
        if isinstance(self.dictionaries[site], Transcoder):
            return STREAM
        return "resid" if (own := locate(site, self.n_layers)[1]) == "out" else own

    def edit(self, kind: str, x_BT: jax.Array) -> jax.Array:
        def apply(x_BT: jax.Array, write: Write) -> tuple[jax.Array, None]:
            edit = functools.partial(write, offset_B=self.offset_B)
            return jax.lax.cond(write.where.has(self.layer), edit, lambda x: x, x_BT), None

        for stack in self.writes:
            if stack.where.kind == kind:
                x_BT = jax.lax.scan(apply, x_BT, stack)[0]
        return x_BT

    def read(self, kind: str, x_BT: jax.Array) -> jax.Array:
        def note(read: Selection, found_LX: jax.Array) -> jax.Array:
            slot = jnp.where(read.has(self.layer), self.layer - read.first_layer, read.n_layers)
            value = read.shown(read.take(x_BT, self.offset_B, fill=0))
            return found_LX.at[slot].set(value.ravel(), mode="drop")

        for place, stack in enumerate(self.reads):
            if stack.kind == kind:
                self.found[place] = jax.vmap(note)(stack, self.found[place])
        return x_BT

    def both(self, kind: str, x_BT: jax.Array) -> jax.Array:
        x_BT = self.edit(kind, x_BT)
        if kind == "mlp" and self.pending is not None:
            is_written = self.inside is None or self.inside[self.layer]
            x_BT += is_written * self.pending[self.layer]
        for site in self.dictionaries:
            layer, own = locate(site, self.n_layers)
            if self._kind_of(site) == kind:
                x_BT, self.found, self.pending = jax.lax.cond(
                    self.layer == layer + (own == "out"),
                    functools.partial(self._through_dictionary, site),
                    lambda *same: same,
                    x_BT,
                    self.found,
                    self.pending,
                )
        return self.read(kind, x_BT)

    def _through_dictionary(
        self, site: str, x_BT: jax.Array, found: list[jax.Array], pending_LBTD: jax.Array | None
    ) -> tuple[jax.Array, list[jax.Array], jax.Array | None]:
        """Edits and reads its features and its error, and adds their change to the activation."""
        hooks = dataclasses.replace(self, found=list(found), dictionaries={})
        weights, x_BTD = self.dictionaries[site], jax.lax.collapse(x_BT, 2)
        if isinstance(weights, Transcoder):
            assert self.norm is not None
            before_BTX = weights.features(input_of(self.norm, weights.reads, x_BTD))
            change_BTX = hooks.both(f"{site}.features", before_BTX) - before_BTX
            if self.unedited is not None:
                before_BTX = weights.features(input_of(self.norm, weights.reads, self.unedited))
                change_BTX = hooks.edit(f"{site}.features", before_BTX) - before_BTX
            if pending_LBTD is not None and weights.w_dec is not None:
                written_WBTD, layer = weights.written(change_BTX), locate(site, self.n_layers)[0]
                pending_LBTD = pending_LBTD.at[layer : layer + len(written_WBTD)].add(written_WBTD)
            return x_BT, hooks.found, pending_LBTD
        code, change_BTD = weights.encode(x_BTD), jnp.zeros_like(x_BTD)
        features_BTX = hooks.both(f"{site}.features", code.features)
        if features_BTX is not code.features:
            change_BTD += weights.written(features_BTX - code.features, code)
        if hooks.uses(f"{site}.error"):
            error_BTD = x_BTD - weights.decode(code)
            change_BTD += hooks.both(f"{site}.error", error_BTD) - error_BTD
        return x_BT + change_BTD.reshape(x_BT.shape), hooks.found, pending_LBTD
