"""A checkpoint's tensors to one of our weights, in our layout and dtype and on the devices.

Beside the finished weights, the host holds only a few tensors and one shard of one weight.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding

from circuitjax.hardware import sharding
from circuitjax.models.families.family import Layout
from circuitjax.parts.config import Config

_MAX_THREADS = 4
# A block that is transposed inside the processor's cache. With a width that is a power of two, its
# rows would evict each other.
_BLOCK_ROWS, _BLOCK_COLUMNS = 480, 512
# JAX takes a host array as a CPU's device array, with no copy, if it starts at such an address.
_ALIGNMENT_BYTES = 64


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """One of our weights, as a checkpoint has it.

    Attributes:
      shape: Ours, with the layers leading if it `is_stacked`.
      read: Gives the stored tensor of a layer. A weight that is not stacked has only layer 0.
      layout: Takes that tensor to our layout.
    """

    name: str
    shape: tuple[int, ...]
    is_stacked: bool
    read: Callable[[int], np.ndarray]
    layout: Layout


def on_devices(weight: StoredWeight, config: Config, dtype: np.dtype, mesh: Mesh) -> jax.Array:
    """Sends each layer's tensor as it is stored. The devices transpose, cast and stack it."""
    where = sharding.weight_sharding(mesh, weight.name, weight.shape) if mesh.size > 1 else None
    stack = jnp.zeros(weight.shape, dtype, device=where)
    for layer in range(config.n_layers):
        tensor = weight.read(layer)  # While the devices insert the one before.
        stack.block_until_ready()
        tensor_there = sharding.replicate(mesh, tensor)
        stack = _insert(stack, tensor_there, np.int32(layer), weight.layout, config, where)
    return stack.block_until_ready()


@functools.partial(jax.jit, static_argnames=("layout", "config", "where"), donate_argnames="stack")
def _insert(
    stack: jax.Array,
    tensor: jax.Array,
    layer: jax.Array,
    layout: Layout,
    config: Config,
    where: Sharding | None,
) -> jax.Array:
    ours = layout(tensor, config).astype(stack.dtype)
    stack = jax.lax.dynamic_update_index_in_dim(stack, ours, layer, 0)
    return stack if where is None else jax.lax.with_sharding_constraint(stack, where)


def on_host(weight: StoredWeight, config: Config, dtype: np.dtype, mesh: Mesh) -> jax.Array:
    """Assembles each shard in the host's memory, which is a CPU's own."""

    def assemble(slices: tuple[slice, ...]) -> np.ndarray:
        shard = _aligned_empty(np.broadcast_to(0, weight.shape)[slices].shape, dtype)
        slots, within = (shard, slices[1:]) if weight.is_stacked else (shard[None], slices)
        threads = min(_MAX_THREADS, os.cpu_count() or 1)
        parts = 1 if weight.is_stacked else threads
        whole = None if weight.is_stacked else weight.read(0)  # Merging an adapter takes time.

        def fill(task: int) -> None:
            layer, part = divmod(task, parts)
            source = weight.layout(weight.read(layer) if whole is None else whole, config)[within]
            _copy(*(np.array_split(x, parts)[part] for x in (source, slots[layer])))

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, range(len(slots) * parts)))
        return shard

    return sharding.place_weight(mesh, weight.name, weight.shape, assemble)


def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """`target[...] = source`. NumPy's own copy of a large transposed matrix is ten times slower."""
    if source.ndim == 3:
        for pair in zip(source, target, strict=True):
            _copy(*pair)
        return
    if source.ndim != 2 or source.strides[1] == source.itemsize:
        target[...] = source
        return
    bits = np.dtype(f"u{source.itemsize}")  # NumPy copies its own dtypes faster than bfloat16.
    for row in range(0, len(source), _BLOCK_ROWS):
        for column in range(0, source.shape[1], _BLOCK_COLUMNS):
            block = np.s_[row : row + _BLOCK_ROWS, column : column + _BLOCK_COLUMNS]
            cached = source[block].view(bits).copy(order="K")
            target[block] = np.ascontiguousarray(cached).view(source.dtype)


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[start : start + size].view(dtype).reshape(shape)
