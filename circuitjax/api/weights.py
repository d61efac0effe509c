"""What each head's weights do, with no prompt: its QK and OV circuits (Elhage et al., 2021)."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from circuitjax.errors import InputError, one_of
from circuitjax.hardware import sharding, tuning
from circuitjax.methods.gradients.edge_ends import projection
from circuitjax.models import layers
from circuitjax.models.model import ModelSource, as_model
from circuitjax.models.transformer import Transformer
from circuitjax.parts.sites import parse_site

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# For each kind of composition, the factor that reads the stream, and the other one of its circuit.
_READS = {"q": "qk", "k": "kq", "v": "vo"}


@dataclasses.dataclass(frozen=True, eq=False)
class HeadWeights:
    """Made by `head_weights`. Below, x is a row of the stream, divided by its norm's divisor."""

    _net: Transformer = dataclasses.field(repr=False)

    def ov(self, head: str) -> np.ndarray:
        """[D, D]: a head that attends only to x writes `x @ ov`, apart from biases.

        Under layer norms, that leaves out the output's mean over the width, which nothing reads.
        """
        return self._circuit(head, "vo")

    def qk(self, head: str) -> np.ndarray:
        """[D, D]: a head's attention logit is `x_query @ qk @ x_key`, apart from biases.

        With rotary positions, that holds where the query and the key are at one position.
        """
        return self._circuit(head, "qk")

    def composition(self, kind: str) -> pd.DataFrame:
        """How much of each head's output (a row) each later head (a column) reads, from 0 to 1.

        That is |W R| / (|W| |R|) in Frobenius norms, where W is the writer's OV circuit. R is the
        reader's QK circuit for the `kind` "q", its transpose for "k", and its OV circuit for "v".
        It is NaN unless the writer is in an earlier layer.
        """
        one_of("kind", kind, _READS)
        config = self._net.config
        shape = config.n_layers, config.n_heads
        scores_LHLH = sharding.fetch(_composition(self._net, kind))
        names = pd.Index([f"a{layer}.h{head}" for layer, head in np.ndindex(shape)])
        scores = scores_LHLH.reshape(len(names), -1).T
        return pd.DataFrame(scores.copy(), names.rename("writer"), names.rename("reader"))

    def plot(self, kind: str = "k") -> "Figure":
        """A matplotlib figure of `composition(kind)`."""
        from circuitjax.figures import readings as figures

        return figures.composition(self.composition(kind), kind, self._net.config.n_heads)

    def _circuit(self, head: str, factors: str) -> np.ndarray:
        site = parse_site(self._net.config, head)
        if site.kind != "heads" or site.layer is None or site.unit is None or site.place != ":":
            raise InputError(f"{head} is not one head, such as a0.h1.")
        return sharding.fetch(_product(self._net, site.layer, site.unit, factors))


def head_weights(model: ModelSource) -> HeadWeights:
    """Each head's QK and OV circuits, and how heads compose. Each is computed when it is asked for.

    The gains of all norms around attention are folded in, and so is a layer norm's centring. Their
    divisors depend on the prompt, and are left out.

    Args:
      model: What `load_model` takes or returns.

    >>> head_weights("distilbert/distilgpt2").composition("k")["a3.h10"].idxmax()
    'a2.h11'
    """
    return HeadWeights(as_model(model).transformer)


def _factor(net: Transformer, layer: jax.Array, name: str) -> jax.Array:
    """A layer's q, k, v or o weights, with norms folded in: [H, D, K]."""
    block, config = jax.tree.map(layers.widen, net.layer(layer)), net.config
    if name == "o":
        weight_XD, norm = block.attn_in_norm.centre(block.out.weight[...]), block.attn_out_norm
        return block.split((weight_XD * (1 if norm.gain is None else norm.gains())).T).swapaxes(
            0, 1
        )
    weight_DGK = projection(block, name).weight.swapaxes(0, 1)
    if name != "v" and config.qk_norm:
        weight_DGK *= block.split(getattr(block, f"{name}_norm").gains())
    if name != "v":  # Some kinds of rotary scaling lengthen what they rotate.
        weight_DGK = layers.rotate(config, layer, weight_DGK, jnp.zeros(len(weight_DGK)))
    if name == "q":
        weight_DGK *= config.attention_scale / (layer + 1 if config.scale_by_inverse_layer else 1)
    return block.ungroup(weight_DGK).swapaxes(0, 1)


@functools.partial(tuning.jit, static_argnames="factors")
def _product(net: Transformer, layer: jax.Array, head: jax.Array, factors: str) -> jax.Array:
    return layers.einsum("xk,yk->xy", *(_factor(net, layer, name)[head] for name in factors))


def _narrowed(net: Transformer, layer: jax.Array, factors: str) -> jax.Array:
    """[H, D, K] of norm 1. A product with it has the norm of one with that side of the circuit."""
    own_HDK, other_HDK = (_factor(net, layer, name) for name in factors)
    found_HDK = layers.einsum("hdk,hxk->hdx", own_HDK, jnp.linalg.qr(other_HDK, "r"))
    return found_HDK / jnp.linalg.norm(found_HDK, axis=(1, 2), keepdims=True)


@functools.partial(tuning.jit, static_argnames="kind")
def _composition(net: Transformer, kind: str) -> jax.Array:
    """[reader's layer, reader, writer's layer, writer], for two layers at a time."""
    layers_L, heads = jnp.arange(net.config.n_layers), net.config.n_heads
    writers_LHDK = jax.lax.map(lambda layer: _narrowed(net, layer, "ov"), layers_L)

    def of_readers(layer: jax.Array) -> jax.Array:
        readers_HDK = _narrowed(net, layer, _READS[kind])

        def add(earlier: jax.Array, scores_HLH: jax.Array) -> jax.Array:
            products = layers.einsum("rdx,wdy->rwxy", readers_HDK, writers_LHDK[earlier])
            return scores_HLH.at[:, earlier].set(jnp.linalg.norm(products, axis=(2, 3)))

        return jax.lax.fori_loop(0, layer, add, jnp.full((heads, len(layers_L), heads), jnp.nan))

    return jax.lax.map(of_readers, layers_L)
