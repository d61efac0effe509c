"""Scores of transcoders' features, which read one site and write another, or several."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from circuitjax.hardware import sharding
from circuitjax.methods.gradients.basis import Found
from circuitjax.methods.gradients.feature_basis import AtSites, Entries, FeatureBasis
from circuitjax.models.block import Sites
from circuitjax.models.dictionaries import load
from circuitjax.models.dictionaries.transcoder import STREAM, input_of
from circuitjax.passes import transcoding
from circuitjax.passes.suffix import SuffixPass


class TranscoderBasis(FeatureBasis):
    """A feature scores (f' - f) times its decoder rows' products with the MLPs' gradients.

    An error scores (error' - error) . g. What a skip term adds belongs to no part.
    """

    context = (STREAM,)

    def rows(self, run: SuffixPass, found: Found, runs: tuple[Sites, Sites], maker: Any) -> AtSites:
        """Each transcoder's sites end with what it reads in both runs."""
        at_mlps, sites = super().rows(run, found, runs, maker), []
        for own, (layer, reads) in zip(at_mlps.sites, self.parts.inputs, strict=True):
            norm = run.net.layer(layer).mlp_in_norm
            sites.append((*own, *(input_of(norm, reads, each[STREAM][layer]) for each in runs)))
        return at_mlps._replace(sites=sites)

    def entries(self, found: AtSites, weights: Sequence[Any], ahead: int) -> list[Entries]:
        parts, files = self.parts, load.stored_transcoders(self.parts.dictionaries)
        places_BTP, by_layer = sharding.fetch((found.places, found.sites))
        *outputs, grads_LND, clean_LND, corrupted_LND = (
            np.reshape(each, (len(files), -1, each[0].shape[-1]))
            for each in zip(*by_layer, strict=True)
        )
        places_NP = places_BTP.reshape(-1, places_BTP.shape[-1])
        used_N = places_NP.any(-1) & grads_LND.any((0, 2))
        changes = [
            transcoding.encode(own, after_ND, used_N) - transcoding.encode(own, before_ND, used_N)
            for own, before_ND, after_ND in zip(weights, clean_LND, corrupted_LND, strict=True)
        ]
        moved = corrupted_LND - clean_LND, outputs[1] - outputs[0]
        errors_LN = (transcoding.errors(files, changes, *moved, biased=False) * grads_LND).sum(-1)
        entries, used = list[Entries](), np.flatnonzero(used_N)
        for layer, (stored, change) in enumerate(zip(files, changes, strict=True)):
            slopes_E = transcoding.slopes(stored, change, grads_LND[layer:, :, None])[:, 0]
            values = np.r_[change.data * slopes_E, errors_LN[layer, used]]
            rows = np.r_[change.tocoo().row, used]
            own = np.r_[
                parts.starts[layer] + change.indices, np.full(len(used), parts.errors[layer])
            ]
            columns = own + parts.per_place * places_NP.argmax(-1)[rows]
            entries.append((values, *np.array([rows // places_BTP.shape[1], columns], np.int32)))
        return entries
