"""Tells weights that were changed in memory from a checkpoint's own, for a run's identity."""

import hashlib
import math
import weakref

import jax
import jax.numpy as jnp

from circuitjax.hardware import sharding
from circuitjax.models.transformer import Transformer

# Arrays cannot change, so a weight is as it was loaded exactly if it is still that array.
_LOADED: weakref.WeakValueDictionary[tuple, jax.Array] = weakref.WeakValueDictionary()


def note_loaded(net: Transformer, commit: str) -> None:
    """Remembers that these weights are the commit's own. It keeps none of them alive."""
    _LOADED.update(_keyed(net, commit))


def is_as_loaded(net: Transformer, commit: str) -> bool:
    """Whether these weights are the commit's own."""
    return all(key in _LOADED for key in _keyed(net, commit))


def digest(net: Transformer) -> str:
    """A digest of the architecture and every weight."""
    checksums = [each.tolist() for each in sharding.fetch(_checksums(net))]
    return hashlib.sha256(repr((net.config, checksums)).encode()).hexdigest()[:16]


def _keyed(net: Transformer, commit: str) -> dict[tuple, jax.Array]:
    weights = enumerate(jax.tree.leaves(net))
    return {(commit, net.config, place, id(weight)): weight for place, weight in weights}


@jax.jit
def _checksums(net: Transformer) -> list[jax.Array]:
    """Sums of mixed bits and indices. Integer sums are the same under any sharding."""

    def checksum(weight: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(weight.astype(jnp.float32), jnp.uint32)
        index = jnp.zeros_like(bits)
        for axis in range(bits.ndim):
            stride = jnp.uint32(math.prod(bits.shape[axis + 1 :]) % 2**32)
            index += stride * jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis)
        mixed = bits ^ (index * jnp.uint32(0x9E3779B1))
        for multiplier in 0x85EBCA6B, 0xC2B2AE35:  # MurmurHash3's constants.
            mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(multiplier)
        return (mixed ^ (mixed >> 16)).sum()

    return [checksum(weight) for weight in jax.tree.leaves(net)]
