"""Transcoders on rows of tokens. The devices encode, and the host decodes the active features.

So a set's decoders stay on disk. Axes: X is a layer's features, E is those that are active in some
row, and W is the layers that they write to.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from circuitjax.hardware import sharding, tuning
from circuitjax.models.dictionaries.transcoder import Transcoder
from circuitjax.models.dictionaries.transcoder_files import StoredTranscoder

_ROWS_AT_ONCE = 256

_features = tuning.jit(Transcoder.features)


def encode(weights: Transcoder, x_ND: np.ndarray, used_N: np.ndarray) -> sparse.csr_array:
    """The features [N, X], of which a row that is not used has none."""
    parts = []
    for start in range(0, len(x_ND), _ROWS_AT_ONCE):
        own = slice(start, start + _ROWS_AT_ONCE)
        features_NX = sharding.fetch(_features(weights, x_ND[own]))
        active = np.divmod(
            np.flatnonzero((features_NX != 0) & used_N[own, None]), len(weights.b_enc)
        )
        parts.append(sparse.csr_array((features_NX[active], active), features_NX.shape))
    return sparse.vstack(parts, "csr")


def by_row(features: sparse.csr_array) -> Iterator[tuple[int, slice]]:
    """Each row that has active features, and where they are among the E entries."""
    bounds = enumerate(itertools.pairwise(features.indptr.tolist()))
    return ((row, slice(start, stop)) for row, (start, stop) in bounds if start < stop)


def decode(files: Sequence[StoredTranscoder], features: Sequence[sparse.csr_array]) -> np.ndarray:
    """What all layers' features add to each MLP's output: [L, N, D]."""
    written_LND = np.zeros((len(files), features[0].shape[0], len(files[0].b_dec)), np.float32)
    for layer, (stored, own) in enumerate(zip(files, features, strict=True)):
        for row, entries in by_row(own):
            rows_EWD = stored.decoder_rows(own.indices[entries])
            written_WD = own.data[entries] @ rows_EWD.swapaxes(0, 1)
            written_LND[layer : layer + len(written_WD), row] += written_WD
    return written_LND


def errors(
    files: Sequence[StoredTranscoder],
    features: Sequence[sparse.csr_array],
    inputs_LND: np.ndarray,
    outputs_LND: np.ndarray,
    *,
    biased: bool = True,
) -> np.ndarray:
    """The MLPs' outputs less their reconstructions: [L, N, D]. A change in them has no bias."""
    errors_LND = outputs_LND - decode(files, features)
    for stored, error_ND, x_ND in zip(files, errors_LND, inputs_LND, strict=True):
        if biased:
            error_ND -= np.asarray(stored.b_dec, np.float32)
        if stored.w_skip is not None:
            error_ND -= x_ND @ np.asarray(stored.w_skip, np.float32)
    return errors_LND


def slopes(
    stored: StoredTranscoder, features: sparse.csr_array, grads_LNCD: np.ndarray
) -> np.ndarray:
    """[E, C]: each active feature's gradient, from C gradients at the MLPs from its layer up."""
    slopes_EC = np.zeros((features.nnz, grads_LNCD.shape[2]), np.float32)
    for row, entries in by_row(features):
        rows_WED = stored.decoder_rows(features.indices[entries]).swapaxes(0, 1)
        slopes_EC[entries] = (rows_WED @ grads_LNCD[: len(rows_WED), row].mT).sum(0)
    return slopes_EC
