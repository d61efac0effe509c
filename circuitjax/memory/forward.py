"""The masked forward pass over memory circuits: a mask in, logits out."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from circuitjax.errors import InputError, read_array
from circuitjax.hardware import tuning
from circuitjax.memory import layer
from circuitjax.memory.edges import Convention, MemoryEdges
from circuitjax.models.model import Model, ModelSource, as_model
from circuitjax.models.transformer import Transformer
from circuitjax.tasks.prompts import Prompt, encode_prompt

# A stack of masks is evaluated in groups of about this many tokens, which bounds its memory.
_GROUP_TOKENS = 128


class Trace(NamedTuple):
    """What a masked pass leaves behind: enough to run it again from any layer."""

    resid: jax.Array  # [..., L + 1, T, D]: each layer's input, then the last one's output.
    sent: jax.Array  # [..., S, T, D]: what deleting an edge from each sender subtracts.


def masked_logits(
    model: ModelSource,
    text: Prompt,
    keep: ArrayLike,
    *,
    senders: str = "live",
    mlp_norms: int = 1,
    replacement: ArrayLike | None = None,
) -> jax.Array:
    """The logits at a text's last position, with some edges between memory circuits deleted.

    Receiver r reads X - sum_s (1 - keep[r, s]) (C_s - replacement_s), where X is the residual
    stream and C_s the output of sender s. The result is differentiable in `keep`.

    Args:
      model: From `load_model`, or what it takes.
      text: A string or token ids.
      keep: [..., receiver, sender], one mask or a stack, with 1 for a kept edge. Circuit i of
        layer l has index (2H + 1) l + i - 1. Only senders in earlier layers count.
      senders: `"live"` or `"layer0"`, which subtracts layer 0's circuit in place of the sender.
      mlp_norms: 2 applies attention's norm too in the MLP circuit, as the paper's code does.
      replacement: [sender, T, D], what deleted edges carry; zero by default. Another text's
        `Decomposition.senders` fits.

    Returns:
      [..., V].

    >>> from circuitjax.models.model import load_model
    >>> model = load_model("distilbert/distilgpt2")
    >>> masked_logits(model, "New York", jnp.ones((3, 150, 150))).shape
    (3, 50257)
    """
    model = as_model(model)
    tokens_T = jnp.asarray(encode_prompt(model, text))
    keep_RS = read_mask(model, keep)
    side = keep_RS.shape[-1]
    if replacement is not None:
        replacement = jnp.asarray(replacement)
        expected = (side, len(tokens_T), model.config.d_model)
        if replacement.shape != expected:
            raise InputError(f"replacement has shape {replacement.shape}; expected {expected}.")
    convention, keep_MRS = Convention(senders, mlp_norms), keep_RS.reshape(-1, side, side)
    logits_MV = _stack_logits(model.transformer, tokens_T, keep_MRS, replacement, convention)
    return logits_MV.reshape(*keep_RS.shape[:-2], model.config.vocab_size)


@functools.partial(tuning.jit, static_argnames="convention")
def trace(
    transformer: Transformer,
    tokens_T: jax.Array,
    keep_RS: jax.Array,
    convention: Convention,
    replacement_STD: jax.Array | None = None,
) -> Trace:
    """The whole masked pass. Tokens [..., T] and masks [..., R, S] have the same leading axes."""
    start, span = blank(transformer, tokens_T), (0, transformer.config.n_layers)
    return rerun(transformer, start, keep_RS, span, convention, replacement_STD)


def blank(transformer: Transformer, tokens_T: jax.Array) -> Trace:
    """The state before the first layer."""
    edges = MemoryEdges.of(transformer.config)
    resid_TD = transformer.embed(tokens_T)
    *batch, length, width = resid_TD.shape
    return Trace(
        jnp.repeat(resid_TD[..., None, :, :], edges.n_layers + 1, axis=-3),
        jnp.zeros((*batch, edges.size, length, width), resid_TD.dtype),
    )


def rerun(
    transformer: Transformer,
    before: Trace,
    keep_RS: jax.Array,
    span: tuple[ArrayLike, ArrayLike],
    convention: Convention,
    replacement_STD: jax.Array | None = None,
) -> Trace:
    """Runs the layers in `range(*span)`, under a mask that is `before`'s in all below them."""
    one_layer = functools.partial(step, transformer, keep_RS, convention, replacement_STD)
    return jax.lax.fori_loop(*span, one_layer, before)


def step(
    transformer: Transformer,
    keep_RS: jax.Array,
    convention: Convention,
    replacement_STD: jax.Array | None,
    index: jax.Array,
    state: Trace,
) -> Trace:
    """The state after the layer `index`."""
    edges = MemoryEdges.of(transformer.config)
    block, row = transformer.layer(index), index * edges.width
    resid_TD, inputs_RTD = layer_inputs(edges, state, keep_RS, index)
    reading = layer.read(block, inputs_RTD)

    def send() -> jax.Array:
        sent_RTD = layer.senders(block, reading, convention.mlp_norms)
        if replacement_STD is not None:
            sent_RTD -= jax.lax.dynamic_slice_in_dim(replacement_STD, row, edges.width, -3)
        return sent_RTD

    # Senders cost H + 1 more MLPs, so they are made only where something can subtract them.
    needed = index < (edges.n_layers - 1 if convention.senders == "live" else 1)
    sent_RTD = jax.lax.cond(needed, send, lambda: state.sent[..., : edges.width, :, :])
    out_TD = layer.output(block, resid_TD, reading)
    return Trace(
        jax.lax.dynamic_update_index_in_dim(state.resid, out_TD, index + 1, -3),
        jax.lax.dynamic_update_slice_in_dim(state.sent, sent_RTD, row, -3),
    )


def layer_inputs(
    edges: MemoryEdges, state: Trace, keep_RS: jax.Array, index: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A layer's stream [..., T, D], and its receivers' inputs [..., 2H + 1, T, D]."""
    row = index * edges.width
    resid_TD = jax.lax.dynamic_index_in_dim(state.resid, index, -3, keepdims=False)
    rows_RS = jax.lax.dynamic_slice_in_dim(keep_RS, row, edges.width, -2).astype(resid_TD.dtype)
    deleted_RS = jnp.where(jnp.arange(edges.size) < row, 1 - rows_RS, 0)
    return resid_TD, layer.receiver_inputs(resid_TD, deleted_RS, state.sent)


@functools.partial(tuning.jit, static_argnames="convention")
def _stack_logits(
    transformer: Transformer,
    tokens_T: jax.Array,
    keep_MRS: jax.Array,
    replacement_STD: jax.Array | None,
    convention: Convention,
) -> jax.Array:
    def one(keep_RS: jax.Array) -> jax.Array:
        state = trace(transformer, tokens_T, keep_RS, convention, replacement_STD)
        return transformer.logits(state.resid[-1, -1])

    return jax.lax.map(one, keep_MRS, batch_size=max(1, _GROUP_TOKENS // len(tokens_T)))


def read_mask(model: Model, keep: ArrayLike) -> jax.Array:
    """A mask or a stack of masks, with its shape checked."""
    keep_RS, side = read_array("keep", keep, jnp.asarray), MemoryEdges.of(model.config).size
    if keep_RS.shape[-2:] != (side, side):
        raise InputError(f"keep has shape {keep_RS.shape}; this model's masks are {(side, side)}.")
    return keep_RS
