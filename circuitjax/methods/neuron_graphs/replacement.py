"""The model with transcoders in place of its MLPs, on a batch of prompts.

Every replica runs the same batch, so that they can share each prompt's edges among them. Axes: C is
a logit or a sum of logits, E is a feature at a position, and N is all the prompts' positions.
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
from circuitjax.methods.neuron_graphs import ablation, linear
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
    """One prompt's forward pass. Its logits are the likeliest, with any given target first."""

    embedded: Array  # [T, D]
    inputs: Array  # [L, T, D]: what the transcoders read.
    outputs: Array  # [L, T, D]: what the MLPs add.
    scale: Array  # [L, T, 1]: one over the divisor in each of the inputs.
    predicted: Array  # The likeliest token.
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

    def run(self, prompts: PromptBatch, first_B: Sequence[int]) -> list[Replaced]:
        """Each prompt's features and errors start at its position in `first_B`."""
        found, frozen = _forward(self.net, self.everywhere(prompts), reads=self.files[0].reads)
        whole, (count, length) = sharding.gather(self.mesh, found)[0], prompts.tokens.shape
        seen = [_of_prompt(whole, row, target) for row, target in enumerate(prompts.target)]
        inputs_LND, outputs_LND, scale_LN1 = (
            np.hstack(x_BLT) for x_BLT in (whole.inputs, whole.outputs, whole.scale)
        )
        at_T = np.arange(length)
        used_N = ((at_T >= np.c_[first_B]) & (at_T <= prompts.last[:, None])).ravel()
        features = [
            transcoding.encode(weights, x_ND, used_N)
            for weights, x_ND in zip(self.weights, inputs_LND, strict=True)
        ]
        errors_LND = transcoding.errors(self.files, features, inputs_LND, outputs_LND)
        errors_LND[:, ~used_N] = 0
        top_NCD = np.zeros((count * length, 2, inputs_LND.shape[-1]), np.float32)
        top_NCD[length * np.arange(count) + prompts.last] = [
            (each.reads[0], each.probabilities @ each.reads) for each in seen
        ]
        attributions, grads_LND = self._backward(top_NCD, scale_LN1, frozen, features)

        def own(row: int) -> Replaced:
            start, stop = row * length, (row + 1) * length
            pairs = zip(attributions, (x.indptr for x in features), strict=True)
            return Replaced(
                seen[row],
                # A long prompt runs alone, and a copy of its patterns would be large.
                _frozen_of(self.net, frozen, np.int32(row)) if count > 1 else frozen,
                [x_NX[start:stop] for x_NX in features],
                errors_LND[:, start:stop],
                np.concatenate([x_EC[at[start] : at[stop]] for x_EC, at in pairs]),
                grads_LND[:, start:stop],
            )

        return [*map(own, range(count))]

    def _backward(
        self,
        top_NCD: np.ndarray,
        scale_LN1: np.ndarray,
        frozen: Frozen,
        features: Sequence[sparse.csr_array],
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """An active feature passes the gradient on to its pre-activation."""
        grads_LNCD, found = np.repeat(top_NCD[None], len(features) + 1, axis=0), []
        by_prompt = -1, frozen.pattern.shape[-1], *top_NCD.shape[1:]
        for layer in reversed(range(len(features))):
            stored, own, above_NCD = self.files[layer], features[layer], grads_LNCD[layer + 1]
            slopes_EC = transcoding.slopes(stored, own, grads_LNCD[layer + 1 :])
            found.append(own.data[:, None] * slopes_EC)
            read_NCD = np.zeros_like(above_NCD)
            for row, entries in transcoding.by_row(own):
                rows_ED = np.asarray(stored.w_enc[own.indices[entries]], np.float32)
                read_NCD[row] = slopes_EC[entries].T @ rows_ED
            if stored.w_skip is not None:
                read_NCD += above_NCD @ np.asarray(stored.w_skip, np.float32).T
            read_NCD = self.at_stream(layer, read_NCD, scale_LN1[layer, :, None])
            grads = self.everywhere((above_NCD.reshape(by_prompt), read_NCD.reshape(by_prompt)))
            below_BTCD = _below(self.net, np.int32(layer), frozen, grads)
            grads_LNCD[layer] = np.concatenate(sharding.gather(self.mesh, below_BTCD)[0])
        return found[::-1], grads_LNCD[:, :, 0]

    def ablated_probability(self, prompts: PromptBatch, features_BME3: np.ndarray) -> np.ndarray:
        """[B, M]: the target's probability in the real model, with each list of features at 0."""
        net, (count, lists) = self.net, features_BME3.shape[:2]
        layer_ME, position_ME, index_ME = np.moveaxis(np.concatenate(features_BME3), -1, 0)
        tokens_MT, *ends = (x_B.repeat(lists, axis=0) for x_B in prompts)
        n_layers, width = self.gains.shape
        rows_LMED = np.zeros((n_layers, *layer_ME.shape, width), np.float32)
        for layer, stored in enumerate(self.files):
            rows_WED = stored.decoder_rows(index_ME[layer_ME == layer]).swapaxes(0, 1)
            rows_LMED[layer : layer + len(rows_WED), layer_ME == layer] = rows_WED
        state = _embedded(net, tokens_MT), np.zeros(layer_ME.shape, np.float32)
        for layer, weights in enumerate(self.weights):
            own = layer_ME == layer, position_ME, index_ME, rows_LMED[layer]
            state = _ablated_layer(net, np.int32(layer), weights, tokens_MT, own, *state)
        return sharding.fetch(_probability(net, state[0], *ends)).reshape(count, lists)


def _of_prompt(whole: Seen, row: int, target: int) -> Seen:
    """One prompt of a batch, with only the logits that are in its graph."""
    seen = Seen._make(x_B[row] for x_B in whole)
    enough = np.searchsorted(seen.probabilities.cumsum(), _LOGITS_SHARE) + 1
    count = enough if target == TOP_TOKEN else 1
    by_logit = "logit_ids", "probabilities", "values", "reads"
    return seen._replace(**{name: getattr(seen, name)[:count] for name in by_logit})


@sharding.on_each_replica("prompts", static=("reads",))
def _forward(net: Transformer, prompts: PromptBatch, *, reads: str) -> tuple[Seen, Frozen]:
    """Every array of `Seen` has a leading axis B."""

    def step(block: Block, resid_BTD: jax.Array) -> tuple[jax.Array, tuple]:
        record, norm = (*linear.SITES, "mlp_in", "mlp"), block.mlp_in_norm
        after_BTD, sites = block.run(resid_BTD, Causal(tokens=prompts.tokens), record=record)
        scale_BT1 = norm.scale(sites["mlp_in"])
        if norm.gain is None or reads == transcoder.STREAM:
            scale_BT1 = jnp.ones_like(scale_BT1)
        frozen = linear.frozen_of(block, prompts.tokens, sites)._replace(skip_scale=scale_BT1)
        read_BTD = transcoder.input_of(norm, reads, sites["mlp_in"])
        return after_BTD, (frozen, read_BTD, sites["mlp"], scale_BT1)

    def logits(final_D: jax.Array, target: jax.Array) -> tuple[jax.Array, ...]:
        probabilities_V = jax.nn.softmax(net.logits(final_D))
        top_C = jax.lax.top_k(probabilities_V, min(_MOST_LOGITS, len(probabilities_V)))[1]
        ids_C = top_C.at[0].set(jnp.where(target == TOP_TOKEN, top_C[0], target))
        mean_D = net.unembedding.mean(0, dtype=final_D.dtype)
        norm = layers.with_steps(net.final_norm, linear.RULE)
        value = jax.value_and_grad(lambda x_D, row_D: (norm(x_D) * row_D).sum())
        centred_CD = widen_rows(net.unembedding, ids_C) - mean_D
        found = jax.vmap(functools.partial(value, final_D))(centred_CD)
        return top_C[0], ids_C, probabilities_V[ids_C], *found

    resid_BTD, (frozen, *by_layer) = net.scan(step, net.embed(prompts.tokens))
    by_logit = jax.vmap(logits)(resid_BTD[jnp.arange(len(resid_BTD)), prompts.last], prompts.target)
    by_layer = [x_LB.swapaxes(0, 1) for x_LB in by_layer]
    return Seen._make([net.embed_tokens(prompts.tokens), *by_layer, *by_logit]), frozen


@sharding.on_each_replica("frozen")
def _frozen_of(net: Transformer, frozen: Frozen, row: jax.Array) -> Frozen:
    return jax.tree.map(lambda x_LB: x_LB[:, row, None], frozen)


@sharding.on_each_replica("frozen", "grads")
def _below(net: Transformer, layer: jax.Array, frozen: Frozen, grads: tuple) -> jax.Array:
    """The gradient [B, T, C, D] below a layer, from those above it and at its MLP's input."""
    (above, at_mlp), own = grads, jax.tree.map(lambda x_L: x_L[layer], frozen)
    at_attention = above if net.config.parallel else above + at_mlp
    attend = functools.partial(linear.attend, net.layer(layer), own, biased=False)
    return above + at_mlp + jax.vjp(attend, above)[1](at_attention)[0]


_embedded = tuning.jit(Transformer.embed)
_probability = tuning.jit(ablation.target_probability)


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
