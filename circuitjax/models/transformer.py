"""The one transformer of every family: an embedding, a stack of layers and an unembedding."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from circuitjax.hardware.tuning import Tuning, is_tracing
from circuitjax.models import layers
from circuitjax.models.block import Attention, Block, LayerOutputs, Sites, unmarked
from circuitjax.models.layers import Norm
from circuitjax.models.rules import GRADIENT, Steps
from circuitjax.parts.config import Config


class Top(NamedTuple):
    """The site of a layer that a metric reads in place of the logits. Nothing above it is run."""

    layer: int
    site: str


class Transformer(nnx.Module):
    """A decoder-only transformer. It is a pytree: pass it to `jax.jit` as an argument."""

    def __init__(self, config: Config, weights: Mapping[str, jax.Array], tuning: Tuning) -> None:
        """`weights` has the names and shapes of `weight_shapes(config)`."""
        self.config = config
        self.step: Steps = GRADIENT
        self.top: Top | None = nnx.static(None)
        self.steering: Any = nnx.data(None)
        self.embedding = nnx.Param(weights["embedding"])
        self.positions = None if config.rotary else nnx.Param(weights["positions"])
        self.blocks = Block(config, weights, tuning)
        self.final_norm = Norm(
            "final_norm", config, weights["final_norm.weight"], weights.get("final_norm.bias")
        )
        self.head = None if config.tied else nnx.Param(weights["head"])

    @property
    def tuning(self) -> Tuning:
        """How this model's work is cut up and computed on its devices."""
        return self.blocks.tuning

    def retuned(self, tuning: Tuning) -> "Transformer":
        """The same weights, not copied, under another tuning record."""
        net = jax.tree.map(lambda weight: weight, self)
        net.blocks.tuning = tuning
        return net

    def changed(self, top: Top | None, steering: Any) -> "Transformer":
        """The same weights, not copied, which end at `top` and have a user's edits built in."""
        net = jax.tree.map(lambda weight: weight, self)
        net.top, net.steering = nnx.static(top), nnx.data(steering)
        return net

    @property
    def last_layer(self) -> int:
        """The highest layer that a pass runs any of."""
        return self.top.layer if self.top else self.config.n_layers - 1

    def __call__(self, tokens_T: jax.Array) -> jax.Array:
        """Logits [..., T, V] at every position."""
        return self.logits(self.stream(tokens_T))

    def stream(self, tokens_T: jax.Array) -> jax.Array:
        """The stream after the last layer: [..., T, D]."""
        return self.scan(lambda block, resid: (block(resid), None), self.embed(tokens_T))[0]

    def parts(self, tokens_T: jax.Array) -> tuple[jax.Array, LayerOutputs]:
        """The final stream [..., T, D], and the parts [L, ...] that add up to it with `embed`."""
        return self.scan(lambda block, x: (block(x), block.parts(x)), self.embed(tokens_T))

    def record(
        self,
        resid_D: jax.Array,
        attender: Attention,
        sites: Collection[str],
        keep: Callable[[Block, Sites], Any] = lambda _, seen: seen,
    ) -> Any:
        """What `keep` makes of these sites in each layer of a run, stacked as [L, ...]."""

        def step(block: Block, resid_D: jax.Array) -> tuple[jax.Array, Any]:
            resid_D, seen = block.run(resid_D, attender, record=sites)
            return resid_D, keep(block, seen)

        return self.scan(step, resid_D)[1]

    def layer(self, index: int | jax.Array) -> Block:
        """One layer of the stack. The index may be traced.

        The experts' matrices [L, E, in, out] stay whole, so that only those in use are read.
        """

        def own(stack: jax.Array) -> jax.Array:
            is_experts = stack.ndim == 4
            return stack if is_experts else jax.lax.dynamic_index_in_dim(stack, index, 0, False)

        blocks = self.blocks
        if self.embedding.dtype == jnp.bfloat16 and self.tuning.pins_layer_slices:
            # A CPU slices in float32, and XLA would widen the whole stack once, outside the loop.
            blocks, index = jax.lax.optimization_barrier((blocks, jnp.asarray(index)))
        block = jax.tree.map(own, blocks)
        block.steering = nnx.data(self.steering)
        return block

    def views(self) -> list[tuple[np.ndarray, ...]]:
        """The leaves of each layer, which a kernel takes with no copy. Only one CPU has any.

        `layer` copies a layer out of the stack, which for few rows takes much of the time.
        """
        if is_tracing() or isinstance(table := self.embedding[...], jax.core.Tracer):
            return []
        if [device.platform for device in table.devices()] != ["cpu"]:
            return []
        return list(zip(*map(np.asarray, jax.tree.leaves(self.blocks)), strict=True))

    def scan(self, step: Callable[..., tuple], carry: Any, *stacked: Any) -> tuple[Any, Any]:
        """`jax.lax.scan` of `step(layer, carry, *that layer's part of each of stacked)`."""
        inputs = jnp.arange(self.config.n_layers), stacked
        return jax.lax.scan(lambda c, x: step(self.layer(x[0]), c, *x[1]), carry, inputs)

    def embed(self, tokens: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """The stream before the first layer. By default, positions count along the last axis."""
        resid_D = self.embed_tokens(tokens)
        if self.positions is None:
            return resid_D
        if positions is None:
            positions = jnp.arange(tokens.shape[-1])
        return resid_D + widen_rows(self.positions[...], positions)

    def embed_tokens(self, tokens: jax.Array) -> jax.Array:
        """The same without any position embedding."""
        return widen_rows(self.embedding[...], unmarked(tokens)) * self.config.embedding_scale

    @property
    def unembedding(self) -> jax.Array:
        """[V, D]."""
        return (self.embedding if self.head is None else self.head)[...]

    def output(self, final_X: jax.Array, tokens_C: jax.Array | None = None) -> jax.Array:
        """What a metric reads of a pass's result: the site at `top` as it is, or else `logits`."""
        return final_X if self.top else self.logits(final_X, tokens_C)

    def logits(self, resid_D: jax.Array, tokens_C: jax.Array | None = None) -> jax.Array:
        """Final logits [..., V], or only those of the given tokens [..., C]."""
        normed_D = self.final_norm(resid_D)
        if tokens_C is None:
            raw = layers.weigh("...d,vd->...v", normed_D, self.unembedding)
        else:
            # A sum near -100, as GPT-2's are, can be off by 1e-4. Here all tokens share that error.
            rows_CD, normed_1D = widen_rows(self.unembedding, tokens_C), normed_D[..., None, :]
            first_1D = rows_CD[..., :1, :]
            raw = (normed_1D * first_1D).sum(-1) + (normed_1D * (rows_CD - first_1D)).sum(-1)
        return layers.capped(self.step, "logits", raw, self.config.logit_cap)


def widen_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """Rows of a weight table, as activations."""
    return layers.widen(jnp.take(table, rows, axis=0, mode="clip"))
