"""A graph's test in the real model: its most helpful neurons are zeroed, and then random ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware import sharding
from circuitjax.methods.neuron_graphs.nodes import PromptBatch
from circuitjax.models.block import Block, Causal
from circuitjax.models.transformer import Transformer
from circuitjax.results.attribution_graph import neuron_names

NO_NEURON = -1  # As a layer, it pads a list of neurons.


def matched_random(
    neurons_E3: np.ndarray, among: int | np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """As many other units at each layer and position. Rows are (layer, position, index).

    They are drawn `among` that many neurons, or among those rows. Only where too few others are
    left does it take some of those given.
    """
    drawn_E3 = neurons_E3.copy()
    for place in np.unique(neurons_E3[:, :2], axis=0):
        here_E = (neurons_E3[:, :2] == place).all(1)
        units_F = (
            np.arange(among) if isinstance(among, int) else among[(among[:, :2] == place).all(1), 2]
        )
        order_F = np.argsort(rng.random(len(units_F)) + np.isin(units_F, neurons_E3[here_E, 2]))
        drawn_E3[here_E, 2] = units_F[order_F[: here_E.sum()]]
    return drawn_E3


def results(units_ME3: np.ndarray, probability_M: np.ndarray, letter: str) -> dict[str, Any]:
    """A graph's fields about its test. The letter is `n` for neurons and `f` for features."""
    top_E3, random_E3 = units_ME3[:, units_ME3[0, :, 0] != NO_NEURON]
    return {
        "ablated": neuron_names(top_E3, letter),
        "ablated_probability": float(probability_M[0]),
        "random": neuron_names(random_E3, letter),
        "random_probability": float(probability_M[1]),
    }


@sharding.on_each_replica("prompts", "neurons_BME3")
def ablated_probability(
    net: Transformer, prompts: PromptBatch, neurons_BME3: jax.Array
) -> jax.Array:
    """[B, M]: the target's probability with each of M lists of neurons set to zero."""
    count, lists, _, _ = neurons_BME3.shape
    tokens_BT, last_B, target_B = (jnp.repeat(x, lists, axis=0) for x in prompts)
    layer_BE, position_BE, index_BE = jnp.unstack(jax.lax.collapse(neurons_BME3, 0, 2), axis=-1)
    rows_B = jnp.arange(len(tokens_BT))

    def step(block: Block, resid_BTD: jax.Array) -> tuple[jax.Array, None]:
        here_BE = jnp.where(layer_BE == block.index[...], index_BE, net.config.d_mlp)

        def zero(neurons_BTF: jax.Array) -> jax.Array:
            return neurons_BTF.at[rows_B[:, None], position_BE, here_BE].set(0, mode="drop")

        return block.run(resid_BTD, Causal(tokens=tokens_BT), {"neurons": zero})[0], None

    resid_BTD, _ = net.scan(step, net.embed(tokens_BT))
    return target_probability(net, resid_BTD, last_B, target_B).reshape(count, lists)


def target_probability(
    net: Transformer, resid_BTD: jax.Array, last_B: jax.Array, target_B: jax.Array
) -> jax.Array:
    """[B], from the final stream at each prompt's last position."""
    rows_B = jnp.arange(len(resid_BTD))
    return jax.nn.softmax(net.logits(resid_BTD[rows_B, last_B]))[rows_B, target_B]
