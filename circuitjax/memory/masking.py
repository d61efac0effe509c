"""A text's next token under any graphs of memory circuits."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware.sharding import fetch, on_each_replica
from circuitjax.memory import forward
from circuitjax.memory.edges import Convention, MemoryEdges
from circuitjax.models.model import Model, hardware_of
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Transformer
from circuitjax.tasks.tokens import bucket

_TOKENS_AT_ONCE = 32


def padded_text(model: Model, tokens: Tokens) -> Tokens:
    """Pads at the end, which no real position sees, so that few lengths are compiled."""
    length = min(bucket(len(tokens)), model.config.max_positions)
    return tokens + (0,) * (length - len(tokens))


def last_logits(
    model: Model, tokens: Tokens, graphs: Sequence[np.ndarray], convention: Convention
) -> np.ndarray:
    """The last position's logits [M, V] of one text under each graph [E]."""
    edges, tokens_T = MemoryEdges.of(model.config), np.array(padded_text(model, tokens))
    each = min(max(1, _TOKENS_AT_ONCE // len(tokens_T)), 8, len(graphs))
    size = each * hardware_of(model).replicas
    keep_MRS = np.zeros((-(-len(graphs) // size) * size, edges.size, edges.size), bool)
    keep_MRS[: len(graphs), edges.valid()] = graphs
    chunks = [
        _masked(model.transformer, tokens_T, len(tokens) - 1, chunk, convention)
        for chunk in keep_MRS.reshape(-1, size, edges.size, edges.size)
    ]
    return np.concatenate(fetch(chunks))[: len(graphs)]


def empty_graph_token(model: Model, tokens: Tokens, convention: Convention) -> int:
    """The next token with every edge deleted."""
    empty_E = np.zeros(MemoryEdges.of(model.config).count, bool)
    return int(last_logits(model, tokens, [empty_E], convention).argmax())


@on_each_replica("keep_MRS", static=["convention"])
def _masked(
    net: Transformer, tokens_T: jax.Array, last: int, keep_MRS: jax.Array, convention: Convention
) -> jax.Array:
    state = forward.trace(net, jnp.tile(tokens_T, (len(keep_MRS), 1)), keep_MRS, convention)
    return net.logits(state.resid[:, -1, last])
