"""One forward and one backward pass: every neuron's attribution, and the largest as nodes.

Axes: E is a prompt's chosen neurons, in the order of layer, position and index.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.hardware import sharding
from circuitjax.methods.neuron_graphs import linear
from circuitjax.methods.neuron_graphs.linear import Ends, Frozen, Linearized
from circuitjax.models import layers
from circuitjax.models.block import Block, Causal
from circuitjax.models.layers import Linear
from circuitjax.models.transformer import Transformer, widen_rows
from circuitjax.passes.edits import Gradient
from circuitjax.tasks.tokens import Array

TOP_TOKEN = -1  # As a prompt's target: the token that the model predicts.


class PromptBatch(NamedTuple):
    """A batch, padded on the right."""

    tokens: Array  # [B, T]
    last: Array  # [B]: the position whose next token is explained.
    target: Array  # [B]: that token, or `TOP_TOKEN`.


class Nodes(NamedTuple):
    """A batch's nodes. A neuron beyond its prompt's last position is padding."""

    target: Array  # [B]
    predicted: Array  # [B]
    probability: Array  # [B]
    token_attribution: Array  # [B, T]
    layer: Array  # [B, E]
    position: Array  # [B, E]
    neuron: Array  # [B, E]
    attribution: Array  # [B, E]
    activation: Array  # [B, E + 1]: the last is the target's value.
    from_biases: Array  # [B, E + 1]: the part of each activation that the biases give directly.


class _Recorded(NamedTuple):
    frozen: Frozen
    mlp_in: jax.Array  # [L, B, T, D]
    neurons: jax.Array  # [L, B, T, F]
    raw_mlp: jax.Array  # [L, B, T, D]: the MLP's output before any norm.
    edits: dict[str, tuple[jax.Array, jax.Array]]  # `linear.edit_at` the neurons and the MLP.


@sharding.on_each_replica("prompts", static=("top_n",))
def find_nodes(net: Transformer, prompts: PromptBatch, *, top_n: int) -> tuple[Nodes, Linearized]:
    """The `top_n` neurons of largest absolute attribution, and what their edges need."""
    net, config = layers.with_steps(net, linear.RULE), net.config
    count, length = prompts.tokens.shape
    rows_B, positions_BT = jnp.arange(count), jnp.broadcast_to(jnp.arange(length), (count, length))
    taps = Gradient(jnp.zeros((config.n_layers, count, length, config.d_mlp)))
    run = functools.partial(_run, net, prompts)
    final_BD, pull_back, seen = jax.vjp(run, net.embed(prompts.tokens), taps, has_aux=True)

    logits_BV = net.logits(final_BD)
    predicted_B = logits_BV.argmax(-1)
    target_B = jnp.where(prompts.target == TOP_TOKEN, predicted_B, prompts.target)
    mean_D = net.unembedding.mean(0, dtype=final_BD.dtype)
    centred_BD = widen_rows(net.unembedding, target_B) - mean_D
    value_B, to_final = jax.vjp(lambda x: (net.final_norm(x) * centred_BD).sum(-1), final_BD)
    (logit_reads_BD,) = to_final(jnp.ones_like(value_B))
    input_gradient_BTD, gradients = pull_back(logit_reads_BD)

    attribution_LBTF = seen.neurons * gradients.zeros
    is_real_BT1 = (positions_BT <= prompts.last[:, None])[..., None]
    size_BLTF = jnp.where(is_real_BT1, jnp.abs(attribution_LBTF), -1).swapaxes(0, 1)
    chosen_BE = jax.lax.top_k(size_BLTF.reshape(count, -1), top_n)[1].sort()
    layer_BE, position_BE, neuron_BE = jnp.unravel_index(chosen_BE, size_BLTF.shape[1:])
    places = layer_BE, rows_B[:, None], position_BE
    activation_BE = seen.neurons[*places, neuron_BE]
    each_neuron = jax.vmap(jax.vmap(functools.partial(_neuron_vectors, net.blocks)))
    writes_BED, reads_BED, own_bias_BE = each_neuron(
        layer_BE, neuron_BE, activation_BE, seen.mlp_in[places], seen.raw_mlp[places]
    )

    gain_BE, shift_BE = (x[*places, neuron_BE % x.shape[-1]] for x in seen.edits["neurons"])
    reads_BED, own_bias_BE = gain_BE[..., None] * reads_BED, gain_BE * own_bias_BE + shift_BE
    writes_BED *= seen.edits["mlp"][0][places]

    final_bias_BTD, bias_LBTD = _biases_in_stream(net, prompts.tokens, seen)
    bias_BE = own_bias_BE + (reads_BED * bias_LBTD[places]).sum(-1)
    unbiased_BD = final_BD - final_bias_BTD[rows_B, prompts.last]
    logit_bias_B = value_B - (logit_reads_BD * unbiased_BD).sum(-1)

    embedded_BTD = net.embed_tokens(prompts.tokens)
    nodes = Nodes(
        target_B,
        predicted_B,
        jax.nn.softmax(logits_BV)[rows_B, target_B],
        (embedded_BTD * input_gradient_BTD).sum(-1),
        layer_BE,
        position_BE,
        neuron_BE,
        attribution_LBTF[*places, neuron_BE],
        _joined(activation_BE, value_B[:, None]),
        _joined(bias_BE, logit_bias_B[:, None]),
    )
    sources = Ends(
        _joined(embedded_BTD, writes_BED),
        _joined(jnp.zeros_like(positions_BT), layer_BE + 1),
        _joined(positions_BT, position_BE),
    )
    targets = Ends(
        _joined(reads_BED, logit_reads_BD[:, None]),
        _joined(layer_BE + (0 if config.parallel else 1), jnp.full((count, 1), config.n_layers)),
        _joined(position_BE, prompts.last[:, None]),
    )
    return nodes, Linearized(seen.frozen, sources, targets)


def _run(
    net: Transformer, prompts: PromptBatch, resid_BTD: jax.Array, taps: Gradient
) -> tuple[jax.Array, _Recorded]:
    """The stream at each prompt's last position, and what was recorded on the way."""

    def step(block: Block, resid_BTD: jax.Array, tap: Gradient) -> tuple[jax.Array, _Recorded]:
        record, dtype = (*linear.SITES, "mlp_in", "neurons"), block.activation_dtype
        after_BTD, sites = block.run(
            resid_BTD, Causal(tokens=prompts.tokens), {"neurons": tap}, record
        )
        frozen = linear.frozen_of(block, prompts.tokens, sites)
        raw_mlp_BTD = block.down(sites["neurons"].astype(dtype))  # Compiled only for its norm.
        edits = {site: linear.edit_at(block, prompts.tokens, site) for site in ("neurons", "mlp")}
        return after_BTD, _Recorded(frozen, sites["mlp_in"], sites["neurons"], raw_mlp_BTD, edits)

    resid_BTD, seen = net.scan(step, resid_BTD, taps)
    return resid_BTD[jnp.arange(len(resid_BTD)), prompts.last], seen


def _neuron_vectors(
    blocks: Block,
    layer: jax.Array,
    index: jax.Array,
    activation: jax.Array,
    mlp_in_D: jax.Array,
    raw_mlp_D: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """What one neuron adds to the stream, its gradient there, and its own MLP's biases' part."""

    def column(stack: Linear) -> Linear:
        bias_1 = None if stack.bias is None else stack.bias[...][layer, index, None]
        return Linear(layers.widen(stack.weight[...][layer, :, index, None]), bias_1)

    block = jax.tree.map(lambda stack: stack[layer], blocks)
    block.up, block.gate = column(blocks.up), None if blocks.gate is None else column(blocks.gate)
    value, reads_D = jax.value_and_grad(lambda x_D: block.neurons(x_D)[0])(mlp_in_D)
    written_D = activation * layers.widen(blocks.down.weight[...][layer, index])
    own_bias = value - (reads_D * mlp_in_D).sum()
    return block.mlp_out_norm.share(written_D, raw_mlp_D), reads_D, own_bias


def _biases_in_stream(
    net: Transformer, tokens_BT: jax.Array, seen: _Recorded
) -> tuple[jax.Array, jax.Array]:
    """The part of the stream from biases, positions and edits: at the end, and at each MLP."""

    def step(
        block: Block, bias_BTD: jax.Array, frozen: Frozen, raw_mlp_BTD: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        shifts = {
            s: linear.edit_at(block, tokens_BT, s)[1]
            for s in ("resid", "z", "attn_out", "mid", "out")
        }
        bias_BTD += shifts["resid"]
        attn_BT1D = linear.attend(
            block, frozen, bias_BTD[:, :, None], shifts["z"][:, :, None], biased=True
        )
        attn_BTD = attn_BT1D[:, :, 0] + shifts["attn_out"] + shifts["mid"]
        gain_BTD, shift_BTD = linear.edit_at(block, tokens_BT, "mlp")
        mlp_BTD = gain_BTD * block.mlp_out_norm.share(block.down.offset(), raw_mlp_BTD) + shift_BTD
        return bias_BTD + attn_BTD + mlp_BTD + shifts["out"], block.mlp_input(bias_BTD, attn_BTD)

    positions_BTD = net.embed(tokens_BT) - net.embed_tokens(tokens_BT)
    return net.scan(step, positions_BTD, seen.frozen, seen.raw_mlp)


def _joined(first_BE: jax.Array, second_BE: jax.Array) -> jax.Array:
    return jnp.concatenate([first_BE, second_BE], axis=1)
