"""The model with transcoders in place of its MLPs, on one prompt: its features and their scores.

Every replica runs the same prompt, so that they can share its edges among them. Axes: C is a logit
or a sum of logits, and E is a feature at a position.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from circuitjax.hardware import sharding, tuning
from circuitjax.methods.neuron_graphs import linear
from circuitjax.methods.neuron_graphs.linear import Frozen
from circuitjax.methods.neuron_graphs.nodes import TOP_TOKEN, PromptBatch
from circuitjax.models import layers
from circuitjax.models.block import Block, Causal
from circuitjax.models.dictionaries import load, transcoder
from circuitjax.models.dictionaries.transcoder import Transcoder
from circuitjax.models.dictionaries.transcoder_files import StoredTranscoder
from circuitjax.models.model import Model
from circuitjax.models.transformer import Transformer, widen_rows
from circuitjax.passes import transcoding
from circuitjax.tasks.tokens import Array

_MOST_LOGITS, _LOGITS_SHARE = 10, 0.95


class Seen(NamedTuple):
    """One forward pass. Its logits are the likeliest, with any given target first."""

    embedded: Array  # [T, D]
    inputs: Array  # [L, T, D]: what the transcoders read.
    outputs: Array  # [L, T, D]: what the MLPs add.
    scale: Array  # [L, T, 1]: one over the divisor in each of the inputs.
    predicted: Array  # [1]
    logit_ids: Array  # [C]
    probabilities: Array  # [C]
    values: Array  # [C]: each logit minus the mean logit.
    reads: Array  # [C, D]: their gradients at the final stream.


class Replaced(NamedTuple):
    """A prompt in the replacement model.

    Attributes:
      features: For each layer, [T, X]. E counts all their entries in order.
      attribution: [E, 2], to the target and to the logits weighted by their probabilities.
      grads: [L + 1, T, D], the target's gradient at the embedding and at each MLP's output.
    """

    seen: Seen
    frozen: Frozen
    features: list[sparse.csr_array]
    errors: np.ndarray  # [L, T, D]
    attribution: np.ndarray
    grads: np.ndarray


@dataclasses.dataclass(frozen=True)
class Replacement:
    """A model and a set of transcoders, with their weights on the devices.

    Attributes:
      gains: [L, D], the factors of the norm in each layer's input.
      is_centred: Whether that norm takes away the mean.
      skips: [L, D, D], as `linear.skip` takes them, if the set has skip terms.
    """

    net: Transformer
    files: Sequence[StoredTranscoder]
    weights: Sequence[Transcoder]
    gains: np.ndarray
    is_centred: bool
    skips: jax.Array | None = None

    @classmethod
    def of(
        cls, model: Model, net: Transformer, dictionaries: Sequence[load.Dictionary]
    ) -> "Replacement":
        files, norm, config = load.transcoders_in(dictionaries), net.blocks.mlp_in_norm, net.config
        is_normed = norm.gain is not None and files[0].reads != transcoder.STREAM
        gains_LD = np.ones((config.n_layers, config.d_model), np.float32)
        if is_normed and files[0].reads == transcoder.NORMED:
            gains_LD = sharding.fetch(norm.gains())
        weights = load.weights_of(model, dictionaries)
        made = cls(net, files, weights, gains_LD, is_normed and config.norm == "layer")
        if all(each.w_skip is None for each in files):
            return made
        skips_LDD = np.zeros((*gains_LD.shape, config.d_model), np.float32)
        for layer, each in enumerate(files):
            if each.w_skip is not None:
                skips_LDD[layer] = made.at_stream(layer, each.w_skip.T).T
        return dataclasses.replace(made, skips=sharding.replicate(made.mesh, skips_LDD))

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return sharding.mesh_of(self.net)

    def everywhere(self, arrays: Any) -> Any:
        """The same arrays for each replica."""
        return sharding.scatter(self.mesh, [arrays])

    def at_stream(self, layer: int, grad_D: np.ndarray, scale_1: Array = 1) -> np.ndarray:
        """A gradient at what a transcoder reads, as one at the stream."""
        grad_D = np.asarray(grad_D, np.float32) * self.gains[layer] * scale_1
        return grad_D - grad_D.mean(-1, keepdims=True) if self.is_centred else grad_D

    def run(self, prompt: PromptBatch, first: int) -> Replaced:
        """A batch of one prompt, whose features and errors start at the position `first`."""
        found, frozen = _forward(self.net, self.everywhere(prompt), reads=self.files[0].reads)
        seen = sharding.gather(self.mesh, found)[0]
        enough = np.searchsorted(seen.probabilities.cumsum(), _LOGITS_SHARE) + 1
        count = enough if prompt.target[0] == TOP_TOKEN else 1
        by_logit = "logit_ids", "probabilities", "values", "reads"
        seen = seen._replace(**{name: getattr(seen, name)[:count] for name in by_logit})
        used_T = np.isin(range(len(seen.embedded)), range(first, prompt.last[0] + 1))
        features = [
            transcoding.encode(weights, x_TD, used_T)
            for weights, x_TD in zip(self.weights, seen.inputs, strict=True)
        ]
        errors_LTD = transcoding.errors(self.files, features, seen.inputs, seen.outputs)
        errors_LTD[:, ~used_T] = 0
        back = self._backward(seen, frozen, features, int(prompt.last[0]))
        return Replaced(seen, frozen, features, errors_LTD, *back)

    def _backward(
        self, seen: Seen, frozen: Frozen, features: Sequence[sparse.csr_array], last: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """An active feature passes the gradient on to its pre-activation."""
        n_layers, length, width = seen.inputs.shape
        grads_LTCD, found = np.zeros((n_layers + 1, length, 2, width), np.float32), []
        grads_LTCD[-1, last] = seen.reads[0], seen.probabilities @ seen.reads
        for layer in reversed(range(n_layers)):
            stored, own = self.files[layer], features[layer]
            slopes_EC = transcoding.slopes(stored, own, grads_LTCD[layer + 1 :])
            found.append(own.data[:, None] * slopes_EC)
            read_TCD = np.zeros_like(grads_LTCD[0])
            for row, entries in transcoding.by_row(own):
                rows_ED = np.asarray(stored.w_enc[own.indices[entries]], np.float32)
                read_TCD[row] = slopes_EC[entries].T @ rows_ED
            if stored.w_skip is not None:
                read_TCD += grads_LTCD[layer + 1] @ np.asarray(stored.w_skip, np.float32).T
            read_TCD = self.at_stream(layer, read_TCD, seen.scale[layer, :, None])
            grads = self.everywhere((grads_LTCD[layer + 1][None], read_TCD[None]))
            grads_LTCD[layer] = sharding.fetch(_below(self.net, np.int32(layer), frozen, grads))[0]
        return np.concatenate(found[::-1]), grads_LTCD[:, :, 0]

    def ablated_probability(self, prompt: PromptBatch, features_ME3: np.ndarray) -> np.ndarray:
        """[M]: the target's probability in the real model, with each list of features at zero."""
        net, (layer_ME, position_ME, index_ME) = self.net, np.moveaxis(features_ME3, -1, 0)
        tokens_MT = prompt.tokens.repeat(len(features_ME3), axis=0)
        n_layers, width = self.gains.shape
        rows_LMED = np.zeros((n_layers, *layer_ME.shape, width), np.float32)
        for layer, stored in enumerate(self.files):
            rows_WED = stored.decoder_rows(index_ME[layer_ME == layer]).swapaxes(0, 1)
            rows_LMED[layer : layer + len(rows_WED), layer_ME == layer] = rows_WED
        state = _embedded(net, tokens_MT), np.zeros(layer_ME.shape, np.float32)
        for layer, weights in enumerate(self.weights):
            own = layer_ME == layer, position_ME, index_ME, rows_LMED[layer]
            state = _ablated_layer(net, np.int32(layer), weights, tokens_MT, own, *state)
        return sharding.fetch(_probability(net, state[0], prompt))


@sharding.on_each_replica("prompt", static=("reads",))
def _forward(net: Transformer, prompt: PromptBatch, *, reads: str) -> tuple[Seen, Frozen]:
    def step(block: Block, resid_BTD: jax.Array) -> tuple[jax.Array, tuple]:
        record, norm = (*linear.SITES, "mlp_in", "mlp"), block.mlp_in_norm
        after_BTD, sites = block.run(resid_BTD, Causal(tokens=prompt.tokens), record=record)
        scale_BT1 = norm.scale(sites["mlp_in"])
        if norm.gain is None or reads == transcoder.STREAM:
            scale_BT1 = jnp.ones_like(scale_BT1)
        frozen = linear.frozen_of(block, prompt.tokens, sites)._replace(skip_scale=scale_BT1)
        read_BTD = transcoder.input_of(norm, reads, sites["mlp_in"])
        return after_BTD, (frozen, read_BTD[0], sites["mlp"][0], scale_BT1[0])

    resid_BTD, (frozen, *by_layer) = net.scan(step, net.embed(prompt.tokens))
    final_D = resid_BTD[0, prompt.last[0]]
    probabilities_V = jax.nn.softmax(net.logits(final_D))
    top_C = jax.lax.top_k(probabilities_V, min(_MOST_LOGITS, len(probabilities_V)))[1]
    ids_C = top_C.at[:1].set(jnp.where(prompt.target == TOP_TOKEN, top_C[:1], prompt.target))
    centred_CD = widen_rows(net.unembedding, ids_C) - net.unembedding.mean(0, dtype=final_D.dtype)
    norm = layers.with_steps(net.final_norm, linear.RULE)
    value = jax.value_and_grad(lambda x_D, row_D: (norm(x_D) * row_D).sum())
    logits = ids_C, probabilities_V[ids_C], *jax.vmap(functools.partial(value, final_D))(centred_CD)
    return Seen._make([net.embed_tokens(prompt.tokens)[0], *by_layer, top_C[:1], *logits]), frozen


@sharding.on_each_replica("frozen", "grads")
def _below(net: Transformer, layer: jax.Array, frozen: Frozen, grads: tuple) -> jax.Array:
    """The gradient [B, T, C, D] below a layer, from those above it and at its MLP's input."""
    (above, at_mlp), own = grads, jax.tree.map(lambda x_L: x_L[layer], frozen)
    at_attention = above if net.config.parallel else above + at_mlp
    attend = functools.partial(linear.attend, net.layer(layer), own, biased=False)
    return above + at_mlp + jax.vjp(attend, above)[1](at_attention)[0]


_embedded = tuning.jit(Transformer.embed)


@tuning.jit
def _ablated_layer(
    net: Transformer,
    layer: jax.Array,
    weights: Transcoder,
    tokens_MT: jax.Array,
    ablated: tuple[jax.Array, ...],
    resid_MTD: jax.Array,
    values_ME: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The stream after a layer, and the value that each feature so far had before its ablation."""
    (is_here_ME, position_ME, index_ME, rows_MED), block = ablated, net.layer(layer)
    after_MTD, sites = block.run(resid_MTD, Causal(tokens=tokens_MT), record=("mlp_in",))
    places = jnp.arange(len(tokens_MT))[:, None], position_ME
    read_MED = transcoder.input_of(block.mlp_in_norm, weights.reads, sites["mlp_in"][places])
    values_ME = jnp.where(is_here_ME, weights.one_feature(read_MED, index_ME), values_ME)
    return after_MTD.at[places].add(-values_ME[..., None] * rows_MED), values_ME


@tuning.jit
def _probability(net: Transformer, resid_MTD: jax.Array, prompt: PromptBatch) -> jax.Array:
    return jax.nn.softmax(net.logits(resid_MTD[:, prompt.last[0]]))[:, prompt.target[0]]
