"""Every memory circuit of a model on one text: outputs, attention and vocabulary."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from circuitjax.errors import InputError
from circuitjax.hardware import sharding, tuning
from circuitjax.memory import forward, layer
from circuitjax.memory.edges import Convention, MemoryEdges
from circuitjax.memory.forward import read_mask
from circuitjax.models import layers
from circuitjax.models.block import Block
from circuitjax.models.model import Model, ModelSource, as_model
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Transformer
from circuitjax.tasks.prompts import Prompt, encode_prompt


@dataclasses.dataclass(frozen=True, eq=False)
class Decomposition:
    """The memory circuits of one text. Made by `decompose`.

    Attributes:
      tokens: The text's token ids.
      outputs: [L, 2H + 5, T, D]. A layer's circuits are its input (0), the heads (1..H), the MLP
        (H + 1), each head through the MLP (H + 2..2H + 1), two compensations and the biases.
        They add up to the layer's output.
      patterns: [L, 2H + 5, T, T], each circuit's attention by (query, key). A circuit with no
        head of its own has the identity.
    """

    model: Model = dataclasses.field(repr=False)
    tokens: Tokens
    outputs: np.ndarray = dataclasses.field(repr=False)
    patterns: np.ndarray = dataclasses.field(repr=False)

    @property
    def senders(self) -> np.ndarray:
        """The outputs of circuits 1..2H+1 in the order of a mask's columns: [sender, T, D]."""
        return self.outputs[:, 1:-3].reshape(-1, *self.outputs.shape[2:])

    def vocabulary(self, layer: int, circuit: int) -> np.ndarray:
        """A circuit's output times the unembedding, C U (the paper's Equation 9): [T, V]."""
        output_TD, net = jnp.asarray(self.outputs[layer, circuit]), self.model.transformer
        return sharding.fetch(layers.weigh("td,vd->tv", output_TD, net.unembedding))


def decompose(
    model: ModelSource,
    text: Prompt,
    keep: ArrayLike | None = None,
    *,
    senders: str = "live",
    mlp_norms: int = 1,
) -> Decomposition:
    """Splits each layer into the 2H + 5 circuits of Chen et al., which sum to its output.

    Args:
      model: From `load_model`, or what it takes.
      text: A string or token ids.
      keep: One mask [receiver, sender], as for `masked_logits`. By default nothing is deleted.
      senders: As for `masked_logits`.
      mlp_norms: As for `masked_logits`.

    >>> from circuitjax.models.model import load_model
    >>> circuits = decompose(load_model("distilbert/distilgpt2"), "New York")
    >>> circuits.outputs.shape, circuits.vocabulary(layer=5, circuit=13).shape
    ((6, 29, 2, 768), (2, 50257))
    """
    model = as_model(model)
    tokens = encode_prompt(model, text)
    keep_RS = read_mask(model, MemoryEdges.of(model.config).valid() if keep is None else keep)
    if keep_RS.ndim != 2:
        raise InputError(f"keep has shape {keep_RS.shape}; decompose takes one mask.")
    convention = Convention(senders, mlp_norms)
    arrays = _decompose(model.transformer, jnp.asarray(tokens), keep_RS, convention)
    return Decomposition(model, tokens, *sharding.fetch(arrays))


@functools.partial(tuning.jit, static_argnames="convention")
def _decompose(
    transformer: Transformer, tokens_T: jax.Array, keep_RS: jax.Array, convention: Convention
) -> tuple[jax.Array, jax.Array]:
    edges = MemoryEdges.of(transformer.config)
    state = forward.trace(transformer, tokens_T, keep_RS, convention)

    def one(block: Block, _: None) -> tuple[None, tuple[jax.Array, jax.Array]]:
        resid_TD, inputs_RTD = forward.layer_inputs(edges, state, keep_RS, block.index[...])
        reading = layer.read(block, inputs_RTD)
        own_1TU = jnp.eye(len(tokens_T), dtype=resid_TD.dtype)[None]
        patterns = [own_1TU, reading.plain.pattern, own_1TU, reading.private.pattern]
        outputs = layer.circuits(block, resid_TD, reading, convention.mlp_norms)
        return None, (outputs, jnp.concatenate(patterns + 3 * [own_1TU]))

    return transformer.scan(one, None)[1]
