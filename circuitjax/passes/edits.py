"""Edits: pure functions at a layer's sites, which replace or move a value, or read its gradient.

An edit is a pytree, so its arrays are a kernel's arguments. Where they lead with the layer axis L,
a pass slices them as it does the weights. An edit that reads a gradient holds zeros, and the
gradient with respect to those zeros is what it reads. It leaves the forward pass as it is, at no
cost.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.ad_checkpoint import checkpoint_name

from circuitjax.models import layers
from circuitjax.models.block import Sites
from circuitjax.models.rules import differentiated_as
from circuitjax.parts.kinds import Parts

# Takes an array [B, T, ...] to the positions that a layer computes.
Positions = Callable[[jax.Array], jax.Array]


class Edit(struct.PyTreeNode):
    """A change to one site. Unless it says otherwise, its arrays are [B, T, ...]."""

    def __call__(self, value: jax.Array, other: jax.Array | None = None) -> jax.Array:
        """What takes the place of `value`. `other` is the site on a corrupted run beside this."""
        raise NotImplementedError

    def at(self, positions: Positions) -> Self:
        """The same edit, for a layer that computes only some positions."""
        return jax.tree.map(positions, self)


class Offset(Edit):
    """Adds an array to the activation."""

    added: jax.Array

    def __call__(self, value: jax.Array, other: jax.Array | None = None) -> jax.Array:
        return value + self.added


class Mask(Edit):
    """Each part carries keep * its own activation + (1 - keep) * its replacement."""

    keep: jax.Array
    replacement: jax.Array

    def __call__(self, value: jax.Array, other: jax.Array | None = None) -> jax.Array:
        if self.keep.dtype == bool:
            return jnp.where(self.keep, value, self.replacement)
        return self.keep * value + (1 - self.keep) * self.replacement


class Gradient(Edit):
    """Reads the whole gradient at the site, in the dtype of `zeros`."""

    zeros: jax.Array

    def __call__(self, value: jax.Array, other: jax.Array | None = None) -> jax.Array:
        return differentiated_as(value, value + self.zeros.astype(value.dtype))


class Gate(Edit):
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


def masks(parts: Parts, keep_Q: jax.Array, replacements: Sites) -> dict[str, Mask]:
    """One layer's edits for a mask of nodes, neurons, experts or the stream.

    The mask's leading axes broadcast against the stream's rows.
    """
    by_site = jnp.split(keep_Q, np.cumsum([*parts.sites.values()])[:-1], axis=-1)
    return {
        site: Mask(keep[..., None] if site in ("z", "experts") else keep, replacements[site])
        for site, keep in zip(parts.sites, by_site, strict=True)
    }
