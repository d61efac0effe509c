"""Scores of features, from the activations and gradients at their dictionaries' sites.

Each dictionary is one call, so alike ones compile once, and only one is dense at a time.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from scipy import sparse

from circuitjax.hardware import sharding, threads
from circuitjax.hardware.devices import Hardware
from circuitjax.methods.gradients.basis import Backward, Basis, Found
from circuitjax.methods.gradients.rows import row_size
from circuitjax.models import layers
from circuitjax.models.block import Sites
from circuitjax.models.dictionaries.autoencoder import Autoencoder, Code
from circuitjax.parts.config import Config
from circuitjax.parts.features import Features
from circuitjax.parts.sites import token_shape
from circuitjax.passes.edits import Edit, Gradient
from circuitjax.passes.suffix import SuffixPass

Entries = tuple[np.ndarray, ...]  # Values, their examples and their columns.


class AtSites(NamedTuple):
    """What a kernel gives in place of scores of features."""

    sites: list[tuple[jax.Array, ...]]  # Each dictionary's clean, corrupted and gradient [B, T, D].
    places: jax.Array  # [B, T, P], 1 at each token's place. Without places, P is 1.
    stream: jax.Array | None  # By place, the stream's scores [B, P, L].


class FeatureBasis(Basis):
    """The gradient passes each site as if it had no dictionary. `Found.parts` lists it for each."""

    parts: Features
    is_sparse = True

    def zeros(self, run: SuffixPass, resid_BTD: jax.Array) -> Sites:
        config = run.net.config
        by_token = config.n_layers, *resid_BTD.shape[:2]
        shapes = {site: (*by_token, *token_shape(config, site)) for site in self.changed_sites}
        return {site: jnp.zeros(shape, resid_BTD.dtype) for site, shape in shapes.items()}

    def edit(self, site: str, zeros: jax.Array, change: jax.Array | None) -> Edit:
        return Gradient(zeros)

    def found(self, back: Backward) -> Found:
        grads, stream_BTL = back.grads, None
        if self.parts.places:
            stream_BTL = jnp.moveaxis((back.changes["resid"] * grads["resid"]).sum(-1), 0, -1)
        return Found([grads[site][layer] for layer, site in self.parts.locations], None, stream_BTL)

    def rows(self, run: SuffixPass, found: Found, runs: tuple[Sites, Sites], maker: Any) -> AtSites:
        batch, (clean, corrupted) = run.batch, runs
        sites = [
            tuple(
                layers.widen(jax.lax.collapse(x_BT, 2))
                for x_BT in (clean[site][layer], corrupted[site][layer], grad_BT)
            )
            for (layer, site), grad_BT in zip(self.parts.locations, found.parts, strict=True)
        ]
        if not self.parts.places:
            return AtSites(sites, jnp.ones((*batch.clean.shape, 1)), None)
        places_BTP = jax.nn.one_hot(batch.in_suffix(batch.places), len(self.parts.places))
        stream_BPL = jnp.einsum("btp,btl->bpl", places_BTP, found.stream, precision="highest")
        return AtSites(sites, places_BTP, stream_BPL)

    def sparse_rows(
        self, found: AtSites, weights: Sequence[Any], mesh: Mesh, ahead: int
    ) -> list[sparse.csr_array]:
        """`ahead` calls wait on the device."""
        parts, count = self.parts, len(found.places)
        entries = self.entries(found, weights, ahead)
        if found.stream is not None:
            entries.append(_entries(sharding.fetch(found.stream), parts.size, parts.graph.n_layers))
        values, *coords = map(np.concatenate, zip(*entries, strict=True))
        rows = sparse.csr_array((values, tuple(coords)), (count, row_size(parts)))
        size = count // mesh.shape[sharding.REPLICAS]
        return [rows[start : start + size] for start in range(0, count, size)]

    def entries(self, found: AtSites, weights: Sequence[Any], ahead: int) -> list[Entries]:
        """Each dictionary's scores that are not 0."""
        calls = (
            (start, _scores(own, site, found.places))
            for start, own, site in zip(self.parts.starts, weights, found.sites, strict=False)
        )
        return [_entries(x, at, self.parts.per_place) for at, x in threads.queued(calls, ahead)]

    def movers(self, numbers: Mapping[str, np.ndarray]) -> Any:
        return [numbers[site][layer] for layer, site in self.parts.locations]

    def batches_at_once(self, hardware: Hardware) -> int:
        """A dictionary's products fill the cores, so a second batch would only take memory."""
        return 1

    def numbers(self, config: Config, prefix: int, suffix: int) -> tuple[float, float]:
        """Each site's two runs and gradient, and one dictionary's work."""
        parts, stream = self.parts, config.n_layers * suffix * config.d_model
        work = (4 * suffix + 3 * len(parts.places)) * max(x.size for x in parts.dictionaries)
        return 0, 6 * stream * (len(parts.sites) + bool(parts.places)) + work


def _entries(x_BPX: np.ndarray, start: int, stride: int) -> Entries:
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
