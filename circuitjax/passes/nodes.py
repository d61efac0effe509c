"""The pass under a mask over nodes or neurons, and what it shares with the edge-masked pass."""

import jax
import jax.numpy as jnp
from flax import struct

from circuitjax.models.block import Sites
from circuitjax.parts.kinds import Parts
from circuitjax.passes import taps
from circuitjax.passes.masked import Masked
from circuitjax.passes.pairs import PairBatch
from circuitjax.passes.suffix import SuffixPass
from circuitjax.passes.tree import KeysAndValues
from circuitjax.tasks.places import Places


class PairPass(Masked):
    """A masked pass over a batch's suffixes.

    Attributes:
      other: What removed parts carry, by site: [L, B, T, ...], and `input` [B, T, D]. B and T are
        1 where all positions have the same.
      places: Where positions are, if the parts are at places.
    """

    batch: PairBatch
    past: KeysAndValues | None
    other: Sites
    parts: Parts = struct.field(pytree_node=False)
    places: Places | None = struct.field(pytree_node=False)

    @property
    def run(self) -> SuffixPass:
        return SuffixPass(self.net, self.batch, self.past)

    def by_cell(self, keep_E: jax.Array) -> jax.Array:
        """The mask of the parts within each cell [cells, E]. Without places there is one cell."""
        keep_E = keep_E.astype(self.other["input"].dtype)
        if self.places is None:
            return keep_E[None]
        keep_PE = keep_E[: len(self.places.names) * self.parts.per_place]
        return self.places.by_cell(keep_PE.reshape(-1, self.parts.per_place), jnp)

    def by_token(self, x_P: jax.Array, axis: int = 0) -> jax.Array:
        """An array's axis of cells becomes [B, T]. Without places, the axis is dropped."""
        cells = 0 if self.places is None else self.batch.in_suffix(self.batch.places)
        return jnp.take(x_P, cells, axis, mode="clip")

    def streams(self) -> jax.Array:
        """Room for each layer's input and the last one's output: [L + 1, B, T, D]."""
        resid_BTD = self.run.embed(self.batch.clean)
        return jnp.repeat(resid_BTD[None], self.net.config.n_layers + 1, axis=0)


class NodePass(PairPass):
    """A mask over heads, and over MLPs or their neurons. The input is always kept."""

    def dense(self, keep_ME: jax.Array) -> jax.Array:
        return self.by_cell(keep_ME[0]).reshape(-1, self.net.config.n_layers, self.parts.layer_size)

    def start(self) -> jax.Array:
        return self.streams()

    def step(self, index: jax.Array, state: jax.Array, dense: jax.Array) -> jax.Array:
        other = {site: self.other[site][index] for site in self.parts.sites}
        edits = taps.replacing(self.parts, self.by_token(dense[:, index]), other)
        return state.at[index + 1].set(self.net.layer(index).run(state[index], self.run, edits)[0])

    def final(self, state: jax.Array, dense: jax.Array) -> jax.Array:
        return self.run.at_answers(state[-1])
