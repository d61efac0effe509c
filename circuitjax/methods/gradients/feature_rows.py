"""Scores of features, from the activations and gradients at their dictionaries' sites.

Each dictionary is one call, so alike ones compile once, and only one is dense at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from scipy import sparse

from circuitjax.hardware import sharding, threads
from circuitjax.methods.gradients.rows import row_size
from circuitjax.models.dictionaries.autoencoder import Autoencoder, Code
from circuitjax.parts.features import Features


class AtSites(NamedTuple):
    """What a kernel gives in place of scores of features."""

    sites: list[tuple[jax.Array, ...]]  # Each dictionary's clean, corrupted and gradient [B, T, D].
    places: jax.Array  # [B, T, P], 1 at each token's place. Without places, P is 1.
    stream: jax.Array | None  # By place, the stream's scores [B, P, L].


def sparse_rows(
    found: AtSites, parts: Features, weights: Sequence[Autoencoder], mesh: Mesh, ahead: int
) -> list[sparse.csr_array]:
    """Each replica's rows, laid out as in `gradients.rows`. `ahead` calls wait on the device."""
    calls = (
        (start, _scores(own, site, found.places))
        for start, own, site in zip(parts.starts, weights, found.sites, strict=False)
    )
    entries = [_entries(x_BPX, at, parts.per_place) for at, x_BPX in threads.queued(calls, ahead)]
    if found.stream is not None:
        entries.append(_entries(sharding.fetch(found.stream), parts.size, parts.graph.n_layers))
    values, *coords = map(np.concatenate, zip(*entries, strict=True))
    rows = sparse.csr_array((values, tuple(coords)), (len(found.places), row_size(parts)))
    size = len(found.places) // mesh.shape[sharding.REPLICAS]
    return [rows[start : start + size] for start in range(0, len(found.places), size)]


def _entries(x_BPX: np.ndarray, start: int, stride: int) -> tuple[np.ndarray, ...]:
    """The values that are not 0, with their rows and columns."""
    examples, places, own = np.unravel_index(np.flatnonzero(x_BPX != 0), x_BPX.shape)
    columns = start + stride * places + own
    return x_BPX[examples, places, own], examples.astype(np.int32), columns.astype(np.int32)


@sharding.on_each_replica("site", "places_BTP")
def _scores(weights: Autoencoder, site: tuple[jax.Array, ...], places_BTP: jax.Array) -> jax.Array:
    """[B, P, X + 1]: (f' - f)(d . g) for each feature, and then (error' - error) . g."""
    clean_BTD, corrupted_BTD, grad_BTD = site
    clean, corrupted = weights.encode(clean_BTD), weights.encode(corrupted_BTD)
    along_BTX = weights.along_features(grad_BTD)

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return (a * b).sum(-1, keepdims=True)

    def by_place(x_BTX: jax.Array) -> jax.Array:
        return jnp.einsum("btp,btx->bpx", places_BTP, x_BTX, precision="highest")

    def decoded(code: Code) -> jax.Array:
        """decode(code) . g, which needs no more products."""
        unscaled_BT1 = dot(code.features, along_BTX) + dot(weights.b_dec, grad_BTD)
        return code.gain * unscaled_BT1 + dot(code.shift, grad_BTD)

    features_BTX = clean.gain * (corrupted.features - clean.features) * along_BTX
    error_BT1 = dot(corrupted_BTD - clean_BTD, grad_BTD) - (decoded(corrupted) - decoded(clean))
    return jnp.concatenate([by_place(features_BTX), by_place(error_BT1)], axis=-1)
