"""The tokens that top features fire on in a task, and those that they promote."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware import sharding, tuning
from circuitjax.methods.neuron_graphs import promotion
from circuitjax.models import layers, token_text
from circuitjax.models.dictionaries import load
from circuitjax.models.dictionaries.autoencoder import Autoencoder
from circuitjax.models.model import Model
from circuitjax.models.transformer import Transformer
from circuitjax.parts.features import Features
from circuitjax.parts.ranking import largest
from circuitjax.passes.site_reader import read_sites
from circuitjax.results.scores import Scores, example_scores
from circuitjax.tasks.task import Example

DESCRIBED = 30
_FIRST_EXAMPLES = 24


def describe(
    model: Model,
    dictionaries: Sequence[load.Dictionary],
    examples: Sequence[Example],
    scores: Scores,
) -> dict[str, Any]:
    """The fields of `Scores` that describe the features with the largest scores.

    It reads both prompts of the first examples, and of each feature's example of largest score.
    """
    parts, weights = load.features_of(model, dictionaries), load.weights_of(model, dictionaries)
    sizes_E = np.abs(scores.mean) if scores.by_span is None else np.abs(scores.by_span).sum(0)
    sizes_E[np.strings.endswith(scores.names, ".error")] = 0
    top = largest(sizes_E, min(DESCRIBED, int(np.count_nonzero(sizes_E))))
    if not len(top):
        return {}
    chosen = set(range(min(len(examples), _FIRST_EXAMPLES)))
    # Of several processes only the first has each example's scores, and all must read the same.
    if scores.per_example is not None and jax.process_count() == 1:
        chosen |= set(np.abs(example_scores(scores, top)).argmax(0).tolist())
    owners_C, numbers_C = parts.owners(parts.find(scores.names[top]))
    sample = [examples[index] for index in sorted(chosen)]
    peaks_CV = _peaks(model, parts, weights, sample, owners_C, numbers_C)
    tokens_CX = np.argsort(-peaks_CV, axis=1, kind="stable")[:, : promotion.COUNT]
    peaks_CX = np.take_along_axis(peaks_CV, tokens_CX, axis=1)
    files = load.transcoders_in(dictionaries)
    written = [
        files[owner].decoder_rows(number).sum(0)
        if files
        else _written(model.transformer, weights[owner], number, *parts.locations[owner])
        for owner, number in zip(owners_C, numbers_C, strict=True)
    ]
    promoted_CX = promotion.direct_extremes(model, np.stack(sharding.fetch(written)))[:, 0]
    pieces = functools.partial(token_text.alone, model.tokenizer)
    return {
        "described": scores.names[top],
        "fires_on": np.where(peaks_CX > 0, np.array([*map(pieces, tokens_CX.tolist())]), ""),
        "fires_on_activation": peaks_CX,
        "promotes": np.array([*map(pieces, promoted_CX.tolist())]),
    }


def _peaks(
    model: Model,
    parts: Features,
    weights: Sequence[Autoencoder],
    examples: Sequence[Example],
    owners_C: np.ndarray,
    numbers_C: np.ndarray,
) -> np.ndarray:
    """Each feature's largest activation on each token of the vocabulary.

    A first token counts only if the prompts differ there. Its activations are huge in most models.
    """
    texts = [text for each in examples for text in (each.clean, each.corrupted)]
    starts = np.repeat([each.clean[0] == each.corrupted[0] for each in examples], 2)
    peaks_VC = np.zeros((model.config.vocab_size, len(owners_C)), np.float32)
    for rows in read_sites(model.transformer, texts, {site for _, site in parts.inputs}):
        read = np.flatnonzero((rows.texts >= 0) & (rows.positions >= starts[rows.texts]))
        tokens = [texts[rows.texts[row]][rows.positions[row]] for row in read]
        for owner in np.unique(owners_C):
            own_C = np.where(owners_C == owner, numbers_C, 0)
            found_NC = _activations(weights[owner], rows.at(parts.inputs[owner]), own_C)
            np.maximum.at(peaks_VC, tokens, sharding.fetch(found_NC)[read] * (owners_C == owner))
    return peaks_VC.T


@tuning.jit
def _activations(weights: Any, x_ND: jax.Array, numbers_C: jax.Array) -> jax.Array:
    return weights.features(x_ND)[:, numbers_C]


def _written(
    net: Transformer, weights: Autoencoder, number: int, layer: int, site: str
) -> jax.Array:
    """The direction that a feature adds to the stream."""
    row = weights.w_dec[number]
    if site != "z":
        return row
    norm = jax.tree.map(lambda stack: stack[layer], net.blocks.attn_out_norm)
    row_D = jnp.matmul(row, layers.widen(net.blocks.out.weight[...][layer]), precision="highest")
    return norm.share(row_D, row_D)
