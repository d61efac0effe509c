"""The model's output as a function of one receiver's input, when no later layer has lost an edge.

Layers below the receiver are then constant, and those above are ordinary blocks. N counts the
trials of a step, each of which belongs to one text.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.memory import layer
from circuitjax.models import layers
from circuitjax.models.block import Block, Causal, Function
from circuitjax.models.layers import Linear
from circuitjax.models.transformer import Transformer

# A function of the trials' inputs [N, T, D] and their texts [N].
OfTrials = Callable[[jax.Array, jax.Array], jax.Array]


class Views(NamedTuple):
    """The layers that a receiver's trials run through, each apart from the stack."""

    stored: Block  # The receiver's layer, in the model's layout. The others may be transposed.
    own: Block  # The same layer, for its MLP.
    middle: Sequence[Block]  # Layers 2..L-2.
    top: Block


def final_residual(
    transformer: Transformer,
    views: Views | None,
    resid_BTD: jax.Array,
    inputs_BRTD: jax.Array,
    last_B: jax.Array,
    index: jax.Array,
    slot: jax.Array,
) -> OfTrials:
    """Maps inputs [N, T, D] of receiver `slot` of layer `index` to the readout's [N, D].

    All that does not depend on that input is computed here, once.
    """
    config = transformer.config
    if views is None:
        block = own = transformer.layer(index)
        top = transformer.layer(config.n_layers - 1)
    else:
        block, own, _, top = views
    is_plain, is_mlp = slot < config.n_heads, slot == config.n_heads
    reading = layer.read(block, inputs_BRTD)
    mlp_BTD = layer.whole_mlp(block, reading.mlp_resid, reading.private.total)
    constants = resid_BTD, reading.plain.total, reading.private.total, reading.mlp_resid, mlp_BTD
    first = jnp.where(is_plain, 0, config.n_heads + 1)
    heads_BHTD = jax.lax.dynamic_slice_in_dim(inputs_BRTD, first, config.n_heads, axis=1)
    values_BTHK = jnp.where(is_plain, reading.plain.values, reading.private.values)
    heads_total = _heads_total(block, heads_BHTD, values_BTHK, jnp.maximum(slot - first, 0))

    def run(trial_NTD: jax.Array, text_N: jax.Array) -> jax.Array:
        def through_layer(rows: Function) -> jax.Array:
            """The receiver's layer, at the positions that `rows` picks."""
            resid, plain, private, mlp_resid, mlp = (rows(x_BTD[text_N]) for x_BTD in constants)
            total = rows(total_NTD)

            def through_mlp() -> jax.Array:
                mlp_input = jnp.where(is_mlp, rows(trial_NTD), mlp_resid)
                new_mlp = layer.whole_mlp(own, mlp_input, jnp.where(is_mlp, private, total))
                return resid + block.attn_out_norm(plain) + new_mlp

            return jax.lax.cond(
                is_plain, lambda: resid + block.attn_out_norm(total) + mlp, through_mlp
            )

        def at_last(x_NTD: jax.Array) -> jax.Array:
            return x_NTD[jnp.arange(len(text_N)), last_B[text_N]][:, None]

        def from_below() -> jax.Array:
            x_NTD = _between(transformer, views, index, through_layer(lambda x: x))
            return top.run(x_NTD, Causal(at_last, last_B[text_N, None]))[0]

        total_NTD, is_top = heads_total(trial_NTD, text_N), index == config.n_layers - 1
        return jax.lax.cond(is_top, lambda: through_layer(at_last), from_below)[:, 0]

    return run


def _heads_total(
    block: Block, inputs_BHTD: jax.Array, values_BTHK: jax.Array, head: jax.Array
) -> OfTrials:
    """The total of a set of heads, as a function of one head's input."""
    config = block.config
    chosen_H1 = (jnp.arange(config.n_heads) == head)[:, None]

    def columns(x: jax.Array) -> jax.Array:
        return jnp.take(block.ungroup(block.split(x)), head, axis=-2)

    projections = block.q, block.k, block.v
    project = Linear(
        jnp.concatenate([columns(linear.weight[...]) for linear in projections], axis=-1),
        jnp.concatenate([columns(linear.offset()) for linear in projections]),
    )

    def raw(input_TD: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, k, v = jnp.split(block.split(project(block.attn_in_norm(input_TD))), 3, axis=-2)
        return q, k, v

    if config.qk_norm == "all_heads":  # One head's q and k rescale every other's.
        before = layer.project(block, inputs_BHTD)

        def coupled(input_NTD: jax.Array, text_N: jax.Array) -> jax.Array:
            qkv = jax.tree.map(
                lambda new, old: jnp.where(chosen_H1, new, old[text_N]), raw(input_NTD), before
            )
            return layer.attend(block, qkv).total

        return coupled

    others_BTD = block.out(block.merge(jnp.where(chosen_H1, 0, values_BTHK)))
    out_KD = jax.lax.dynamic_slice_in_dim(
        block.out.weight[...], head * config.d_head, config.d_head
    )

    def alone(input_NTD: jax.Array, text_N: jax.Array) -> jax.Array:
        z_NTK = block.merge(layer.mix(block, raw(input_NTD))[1])
        return others_BTD[text_N] + layers.weigh("ntk,kd->ntd", z_NTK, out_KD)

    return alone


def _between(
    transformer: Transformer, views: Views | None, index: jax.Array, x_TD: jax.Array
) -> jax.Array:
    """The ordinary blocks above layer `index` and below the last."""
    if views is None:
        last = transformer.config.n_layers - 1
        return jax.lax.fori_loop(index + 1, last, lambda i, x: transformer.layer(i)(x), x_TD)
    for block in views.middle:
        x_TD = jax.lax.cond(block.index[...] > index, _apply, lambda _, x: x, block, x_TD)
    return x_TD


def _apply(block: Block, x_TD: jax.Array) -> jax.Array:
    return block(x_TD)
