"""From a dictionary's files to its weights on the devices."""

from typing import Any

import numpy as np
from jax.sharding import Mesh

from circuitjax.errors import InputError
from circuitjax.hardware import sharding
from circuitjax.models.dictionaries import formats
from circuitjax.models.dictionaries.autoencoder import Autoencoder
from circuitjax.models.dictionaries.transcoder import Transcoder
from circuitjax.models.dictionaries.transcoder_files import StoredTranscoder
from circuitjax.parts.dictionaries import DictionaryRecord


def transcoder(stored: StoredTranscoder, mesh: Mesh) -> Transcoder:
    """The encoder keeps a narrow dtype on the devices, and its products are float32."""

    def read(part: tuple[slice, ...]) -> np.ndarray:
        shard = np.array(stored.w_enc[part], order="C")
        if not (np.isfinite(shard).all() and np.isfinite(stored.b_enc).all()):
            raise InputError(f"its encoder of {stored.site} holds NaN or infinity.")
        return shard

    w_enc = sharding.place_weight(mesh, "encoder", stored.w_enc.shape, read)
    vectors = [np.array(x, np.float32) for x in (stored.b_enc, stored.threshold)]
    b_enc, threshold = sharding.replicate(mesh, vectors)
    return Transcoder(w_enc, b_enc, threshold, k=stored.k, reads=stored.reads)


def autoencoder(stored: formats.Stored, record: DictionaryRecord, mesh: Mesh) -> Autoencoder:
    """Every device gets a whole copy."""
    arrays: dict[str, Any] = stored.arrays()
    if stored.has_unit_decoder:
        norms_X = np.linalg.norm(arrays["w_dec"], axis=1)
        arrays["w_enc"] *= norms_X
        arrays["b_enc"] *= norms_X
        arrays["w_dec"] /= np.where(norms_X > 0, norms_X, 1)[:, None]
    if stored.architecture == "gated":
        arrays["b_enc"] = arrays.pop("b_gate")
        arrays["magnitude"] = np.exp(arrays.pop("r_mag")), arrays.pop("b_mag")
    arrays["input_bias"] = arrays["b_dec"] * np.float32(stored.subtracts_bias)
    arrays["scale"] = np.array(record.scale, np.float32)
    options: dict[str, Any] = {"normalization": stored.normalization, "centred": record.centred}
    return sharding.replicate(mesh, Autoencoder(**arrays, k=stored.k, **options))
