"""The tokens whose logits a neuron raises and lowers directly, with no later layer in between."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware import sharding, tuning
from circuitjax.models import layers
from circuitjax.models.dictionaries.transcoder_files import StoredTranscoder
from circuitjax.models.model import Model
from circuitjax.models.transformer import Transformer
from circuitjax.passes.batching import chunks

COUNT = 5
NEURONS_AT_ONCE = 256


def extreme_tokens(model: Model, neurons_E2: np.ndarray) -> np.ndarray:
    """[E, 2, COUNT]: the ids that each (layer, index) raises and lowers most, when positive."""
    net, found = model.transformer, [np.zeros((0, 2, COUNT), np.int32)]
    for start in range(0, len(neurons_E2), NEURONS_AT_ONCE):
        part_E2 = neurons_E2[start : start + NEURONS_AT_ONCE].astype(np.int32)
        placed = sharding.split(sharding.mesh_of(net), np.resize(part_E2, (NEURONS_AT_ONCE, 2)))
        found.append(direct_extremes(model, _written(net, placed))[: len(part_E2)])
    return np.concatenate(found)


def feature_extremes(
    model: Model, files: Sequence[StoredTranscoder], features_E2: np.ndarray
) -> np.ndarray:
    """The same for transcoders' features, through all the layers that each writes to."""
    found = [np.zeros((0, 2, COUNT), np.int32)]
    for part_E2 in chunks(features_E2.tolist(), NEURONS_AT_ONCE):
        written_ED = np.stack([files[layer].decoder_rows(index).sum(0) for layer, index in part_E2])
        padded_ED = np.resize(written_ED, (NEURONS_AT_ONCE, written_ED.shape[1]))
        found.append(direct_extremes(model, padded_ED)[: len(part_E2)])
    return np.concatenate(found)


def direct_extremes(model: Model, written_ED: jax.Array | np.ndarray) -> np.ndarray:
    """The same for any directions that are added to the stream."""
    # Some checkpoints pad their vocabulary with rows that no token has.
    known = min(model.config.vocab_size, model.tokenizer.backend.get_vocab_size())
    return sharding.fetch(_extremes(model.transformer, written_ED, known))


@tuning.jit
def _written(net: Transformer, neurons_E2: jax.Array) -> jax.Array:
    def written(layer: jax.Array, index: jax.Array) -> jax.Array:
        norm = jax.tree.map(lambda stack: stack[layer], net.blocks.mlp_out_norm)
        row_D = layers.widen(net.blocks.down.weight[...][layer, index])
        return norm.share(row_D, row_D)  # A norm's divisor changes no token's rank.

    return jax.vmap(written)(*neurons_E2.T)


@functools.partial(tuning.jit, static_argnames="known")
def _extremes(net: Transformer, written_ED: jax.Array, known: int) -> jax.Array:
    normed_ED = net.final_norm.share(written_ED, written_ED)
    logits_EV = layers.weigh("ed,vd->ev", normed_ED, net.unembedding)[:, :known]
    return jnp.stack([jax.lax.top_k(x_EV, COUNT)[1] for x_EV in (logits_EV, -logits_EV)], axis=1)
