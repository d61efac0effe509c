"""Pure functions at a layer's sites, which replace or move an activation, or read its gradient.

A tap is such a function that is also a pytree. Its arrays lead with the layer axis L, and a pass
slices them as it does the weights. A tap that reads a gradient holds zeros, and the gradient with
respect to those zeros is what it reads. It leaves the forward pass as it is, at no cost. A tap is
also given the site on the corrupted run, if that runs beside this one.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.ad_checkpoint import checkpoint_name

from circuitjax.models import layers
from circuitjax.models.block import Edit, Sites
from circuitjax.models.rules import differentiated_as
from circuitjax.parts.kinds import Parts

# Takes an array [B, T, ...] to the positions that a layer computes.
Positions = Callable[[jax.Array], jax.Array]


class Offset(struct.PyTreeNode):
    """Adds an array to the activation."""

    added: jax.Array  # [B, T, ...]

    def at(self, positions: Positions) -> Self:
        return self.replace(added=positions(self.added))

    def __call__(self, value: jax.Array, other: jax.Array | None = None) -> jax.Array:
        return value + self.added


class Gradient(struct.PyTreeNode):
    """Reads the whole gradient at the site, in the dtype of `zeros`."""

    zeros: jax.Array  # [B, T, ...]

    def at(self, positions: Positions) -> Self:
        return self.replace(zeros=positions(self.zeros))

    def __call__(self, value: jax.Array, other: jax.Array | None = None) -> jax.Array:
        return differentiated_as(value, value + self.zeros.astype(value.dtype))


class Gate(struct.PyTreeNode):
    """Reads change . gradient for each example and part, so that no gradient array is stored."""

    zeros: jax.Array  # [B, parts], or [B, T, parts] to read each position apart.
    # [B, T, ...], whose last axes are the parts and each one's width. By default, other - value.
    change: jax.Array | None = None

    def at(self, positions: Positions) -> Self:
        zeros = self.zeros if self.zeros.ndim == 2 else positions(self.zeros)
        return self.replace(zeros=zeros, change=jax.tree.map(positions, self.change))

    def __call__(self, value: jax.Array, other: jax.Array | None = None) -> jax.Array:
        if (change := self.change) is None:
            assert other is not None
            change = checkpoint_name(jax.lax.stop_gradient(other - value), layers.KEPT)
        change_BTQK = change.reshape(*change.shape[:2], self.zeros.shape[-1], -1)
        zeros_BTQ = self.zeros[:, None] if self.zeros.ndim == 2 else self.zeros
        moved_BTQK = zeros_BTQ[..., None] * change_BTQK
        return differentiated_as(value, value + moved_BTQK.reshape(value.shape))


Tap = Offset | Gradient | Gate


def replacing(parts: Parts, keep_Q: jax.Array, replacements: Sites) -> dict[str, Edit]:
    """Edits that mix one layer's nodes, neurons or stream with their replacements.

    A part carries keep * its own activation + (1 - keep) * its replacement. The mask's leading axes
    broadcast against the stream's rows.
    """

    def mix(keep: jax.Array, other: jax.Array) -> Edit:
        if keep.dtype == bool:
            return lambda own: jnp.where(keep, own, other)
        return lambda own: keep * own + (1 - keep) * other

    by_site = jnp.split(keep_Q, np.cumsum([*parts.sites.values()])[:-1], axis=-1)
    return {
        site: mix(keep[..., None] if site == "z" else keep, replacements[site])
        for site, keep in zip(parts.sites, by_site, strict=True)
    }
