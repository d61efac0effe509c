"""A mixture of experts as a layer's MLP: y = sum_e gate_e expert_e(x), over the chosen experts.

Here E is an expert, and X a slot. Each token has a slot for each expert that it runs, which is
labelled with that expert's number. An empty slot's label is the number of experts.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from circuitjax.models import grouped, layers
from circuitjax.models.rules import InSlots

# An edit may force an expert in or out with an infinite logit, which no backward rule can take.
_LEAST_LOGIT = -1e30


def mixture(
    block: Any,
    mlp_in_D: jax.Array,
    site: Callable[[str, jax.Array], jax.Array],
    used: Collection[str],
) -> jax.Array:
    """The sum of the experts' gated outputs. The arguments are those of `block.Mlp`."""
    config, normed_D = block.config, block.mlp_in_norm(mlp_in_D)
    # The router is small, and rounding in it would change routes, so it is never narrow.
    logits_E = layers.einsum("...d,de->...e", normed_D, layers.widen(block.router.weight[...]))
    own_E, is_chosen_E = _gates(block, site("router", checkpoint_name(logits_E, layers.KEPT)))
    if (gates_E := site("gates", own_E)) is own_E:
        labels_X = jax.lax.top_k(is_chosen_E, config.n_chosen)[1]
    else:  # An edit may open any number of gates.
        is_run_E = (is_chosen_E > 0) | (gates_E != 0)
        labels_X = jnp.where(is_run_E, jnp.arange(config.n_experts), config.n_experts)
    labels_X = checkpoint_name(labels_X, layers.KEPT)
    weigh = functools.partial(_gated, apart="experts" in used)
    found = block.step("mlp.routed", weigh, gates_E, _outputs(block, normed_D, labels_X), labels_X)
    return site("experts", found).sum(-2) if "experts" in used else found


def _gates(block: Any, logits_E: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gates, and 1 for each chosen expert. Both are 0 for the others."""
    config, step = block.config, block.step

    def choose(x_E: jax.Array) -> jax.Array:
        largest_X = jax.lax.top_k(jax.lax.stop_gradient(x_E), config.n_chosen)[1]
        return jax.nn.one_hot(largest_X, config.n_experts, dtype=x_E.dtype).sum(-2)

    logits_E = jnp.clip(logits_E, _LEAST_LOGIT, -_LEAST_LOGIT)
    is_chosen_E = step("mlp.choice", choose, logits_E)
    gates_E = step("mlp.probabilities", jax.nn.softmax, logits_E)
    gates_E = step("mlp.chosen.scale", jnp.multiply, gates_E, is_chosen_E)
    if config.rescales_gates:
        factor_1 = step("mlp.reciprocal", jnp.reciprocal, gates_E.sum(-1, keepdims=True))
        gates_E = step("mlp.rescaled.scale", jnp.multiply, gates_E, factor_1)
    return gates_E, jax.lax.stop_gradient(is_chosen_E)


def _outputs(block: Any, normed_D: jax.Array, labels_X: jax.Array) -> jax.Array:
    """The output of each slot's expert before its gate: [..., X, D]."""
    config, n_slots = block.config, labels_X.shape[-1]
    is_whole = block.up.weight.ndim == 4  # See `Transformer.layer`.
    usual = labels_X.size // n_slots * config.n_chosen / config.n_experts
    layer = block.index[...] * is_whole
    groups = grouped.Groups.of(labels_X.ravel(), layer, config.n_experts, usual)
    form = grouped.Form(labels_X.size, block.out.weight.dtype)

    def project(linear: layers.Linear, x: jax.Array, groups: grouped.Groups) -> jax.Array:
        stack_LE = linear.weight[...] if is_whole else linear.weight[...][None]
        rows_N = grouped.product(form, jax.lax.collapse(x, 0, -1), stack_LE, groups)
        return checkpoint_name(rows_N, layers.KEPT).reshape(*labels_X.shape, -1)

    from_tokens = groups.replace(sources=groups.sources // n_slots)
    gate_XF, up_XF = (project(each, normed_D, from_tokens) for each in (block.gate, block.up))
    activation = InSlots(layers.ACTIVATIONS[config.activation])
    gate_XF = block.step("mlp.activation", activation, gate_XF, labels_X)
    hidden_XF = block.step("mlp.gate", InSlots(jnp.multiply), gate_XF, up_XF, labels_X)
    return project(block.down, hidden_XF, groups)


def _gated(
    gates_E: jax.Array, outputs_XD: jax.Array, labels_X: jax.Array, *, apart: bool
) -> jax.Array:
    """Each slot's output times its gate. The result is their sum, or if `apart`, [..., E, D]."""
    gates_XE = jax.nn.one_hot(labels_X, gates_E.shape[-1]) * gates_E[..., None, :]
    if apart:
        return layers.einsum("...xe,...xd->...ed", gates_XE, outputs_XD)
    return (gates_XE.sum(-1, keepdims=True) * outputs_XD).sum(-2)
