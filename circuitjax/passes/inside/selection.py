"""The part of a tensor that a site names.

Its layer, unit and positions are a kernel's arguments, so a loop over them compiles once.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.parts.config import Config
from circuitjax.parts.sites import BY_KEY, Site
from circuitjax.tasks.tokens import Array

# Marks a field of a pytree that is a part of its kernel's cache key.
STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selection:
    """Some of a tensor [B, T, ...] in some layers. A pattern is laid out as [B, T, H, U] here.

    Attributes:
      bounds: [2, B]: the first position in each text, and the one after the last.
      width: The most positions that it takes from one text.
    """

    first_layer: Array
    unit: Array | None
    bounds: Array
    kind: str = dataclasses.field(metadata=STATIC)
    n_layers: int = dataclasses.field(metadata=STATIC)
    width: int = dataclasses.field(metadata=STATIC)
    is_single: bool = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(cls, config: Config, site: Site, bounds_2B: np.ndarray, width: int) -> "Selection":
        layers, unit = site.layers(config), None if site.unit is None else np.int32(site.unit)
        return cls(
            np.int32(layers[0]), unit, bounds_2B, site.kind, len(layers), width, site.is_single
        )

    def has(self, layer: Array) -> jax.Array:
        return (self.first_layer <= layer) & (layer < self.first_layer + self.n_layers)

    def take(self, tensor_BT: jax.Array, offset_B: jax.Array, fill: int | None = None) -> jax.Array:
        """[B, width, ...], from rows that start at the position `offset_B`.

        Places past a text's last chosen one hold `fill`, or else a copy of its last row.
        """
        place = tensor_BT.at[self._index(tensor_BT, offset_B)]
        return place.get(mode="clip") if fill is None else place.get(mode="fill", fill_value=fill)

    def put(self, tensor_BT: jax.Array, offset_B: jax.Array, values_BT: jax.Array) -> jax.Array:
        """The tensor with `values_BT` in the chosen places."""
        return tensor_BT.at[self._index(tensor_BT, offset_B)].set(values_BT, mode="drop")

    def shown(self, x_BT: Array) -> Array:
        """What `take` gave, with the axes that the user sees."""
        return x_BT[:, 0] if self.is_single else self._swap_heads(x_BT)

    def shown_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.shown(np.broadcast_to(0, shape)).shape

    def unshown(self, x: Array) -> Array:
        """The inverse of `shown`."""
        return x[:, None] if self.is_single else self._swap_heads(x)

    def _swap_heads(self, x: Array) -> Array:
        return x.swapaxes(1, 2) if self.kind in BY_KEY and self.unit is None else x

    def _index(self, tensor_BT: jax.Array, offset_B: jax.Array) -> tuple:
        start_B1, stop_B1 = (self.bounds - offset_B)[..., None]
        rows_BT = jnp.maximum(start_B1, 0) + jnp.arange(self.width)
        rows_BT = jnp.where(rows_BT < stop_B1, rows_BT, tensor_BT.shape[1])
        index = jnp.arange(len(tensor_BT))[:, None], rows_BT
        return index if self.unit is None else (*index, self.unit)


def form_of(tree: Any) -> Hashable:
    """What pytrees must share to be stacked."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def stacked(trees: Sequence[Any]) -> Any:
    """Pytrees of one form as one, with a new first axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def width_for(count: int, *, finely: bool = False) -> int:
    """The padded number of positions, or with `finely` of rows. Kernels are compiled for each.

    Up to 16 rows take as long as reading the weights, so small numbers are padded the most.

    >>> [width_for(count) for count in (1, 5, 17, 70, 600)], width_for(600, finely=True)
    ([1, 8, 32, 96, 640], 608)
    """
    if count <= 8:
        return 1 if count == 1 else 8
    step = max(16 if count <= 64 else 32, 1 << (count - 1).bit_length() >> (5 if finely else 3))
    return -(-count // step) * step
