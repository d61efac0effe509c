"""The pass under a mask over nodes or neurons, and what it shares with the edge-masked pass."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from circuitjax.models.block import Block, Sites
from circuitjax.models.dictionaries.load import Dictionary
from circuitjax.models.model import Model
from circuitjax.parts.config import Config
from circuitjax.parts.kinds import Parts
from circuitjax.passes import means
from circuitjax.passes.edits import masks
from circuitjax.passes.loop import State
from circuitjax.passes.masked import Masked, Receiver
from circuitjax.passes.pairs import PairBatch, Pairs
from circuitjax.passes.planner import Planner
from circuitjax.passes.suffix import SuffixPass
from circuitjax.passes.tree import KeysAndValues
from circuitjax.tasks.places import Places


class Sizes(NamedTuple):
    """What a batch's memory depends on: its tokens, its cells, and whether it is differentiated.

    Its replacements are held twice where pairs are aligned, or a metric reads a layer's site.
    """

    prefix: int
    suffix: int
    n_cells: int
    gradient: bool
    copies: int = 2


class Streams(NamedTuple):
    """The state of a masked pass."""

    resid: jax.Array  # [L + 1, B, T, D]: each layer's input, and the last one's output.
    written: Any  # What else this kind of part keeps of the layers below.


# Runs one layer with some edits, and any stand-in for its MLP.
Run = Callable[..., jax.Array]


class PairPass(Masked):
    """A masked pass over a batch's suffixes.

    A kind of part defines `dense` and `layer`. The passes over plain texts call those too.

    Attributes:
      other: What removed parts carry, by site: [L, B, T, ...], and `input` [B, T, D]. B and T are
        1 where all positions have the same.
      places: Where positions are, if the parts are at places.
      shared: What `unchanging` gave for every batch.
      is_paired: Whether `other` is the corrupted run, position by position.
      views: Each layer's weights from `Transformer.views`, or none.
      batch_divisor: A batch has this many times fewer tokens than would fill a device.
      runs_on_tree: Whether its masks are edits at sites, which a whole prefix tree can run too.
    """

    batch: PairBatch
    past: KeysAndValues | None
    other: Sites
    parts: Parts = struct.field(pytree_node=False)
    places: Places | None = struct.field(pytree_node=False)
    shared: Any = None
    is_paired: bool = struct.field(pytree_node=False, default=False)
    views: Sequence[tuple[jax.Array, ...]] = ()
    batch_divisor: ClassVar = 2
    runs_on_tree: ClassVar = True

    @classmethod
    def unchanging(
        cls,
        model: Model,
        pairs: Pairs | None,
        parts: Parts,
        ablation: Any,
        dictionaries: Sequence[Dictionary],
        batch_size: int,
    ) -> tuple[State | None, Any]:
        """The zeros or means at the parts' sites, if the ablation has any, and `shared`."""
        if ablation == "counterfactual":
            return None, None
        return means.constants(model, pairs, parts, ablation, batch_size), None

    @classmethod
    def memory(cls, planner: Planner, parts: Parts, sizes: Sizes) -> tuple[float, int]:
        """The bytes that this kind adds to an example, and the numbers of a mask as it reads it."""
        wide = sizes.copies * planner.recorded(sizes.suffix, {parts.mlp_site} - {"mlp"})
        return wide, sizes.n_cells * parts.per_place

    @classmethod
    def receivers(cls, parts: Parts, config: Config) -> list[Receiver]:
        """A mask's entries by where they lead, from the first layer to the logits."""
        by_layer = np.arange(parts.size).reshape(config.n_layers, -1)
        return [Receiver(layer, entries) for layer, entries in enumerate(by_layer)]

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

    def begin(self, resid_BTD: jax.Array) -> tuple[jax.Array, Any]:
        """From the embedding, the first layer's input and `Streams.written`."""
        return resid_BTD, None

    def layer(self, block: Block, written: Any, dense: Any, run: Run) -> tuple[jax.Array, Any]:
        """What `run` gives with this layer's edits, and `written` after the layer."""
        raise NotImplementedError

    def end(self, resid_BTD: jax.Array, written: Any, dense: Any) -> jax.Array:
        """The last stream, as the logits read it."""
        return resid_BTD

    def start(self) -> Streams:
        resid_BTD, written = self.begin(self.run.embed(self.batch.clean))
        return Streams(jnp.repeat(resid_BTD[None], self.depth + 1, axis=0), written)

    def step(self, index: jax.Array, state: Streams, dense: Any) -> Streams:
        block = self.net.layer(index)

        def run(edits: Any, mlp: Any = None) -> jax.Array:
            return block.run(state.resid[index], self.run, edits, mlp=mlp)[0]

        resid_BTD, written = self.layer(block, state.written, dense, run)
        return Streams(state.resid.at[index + 1].set(resid_BTD), written)

    def final(self, state: Streams, dense: Any) -> jax.Array:
        if self.net.top is None:
            return self.run.at_answers(self.end(state.resid[-1], state.written, dense))
        return self.read(self.net.top.site, state, dense)[0]

    def read(self, kind: str, state: Streams, dense: Any) -> tuple[jax.Array, Any]:
        """A site of the last layer at the answers, and `written` after that layer."""
        block = self.net.layer(self.depth)

        def run(edits: Any, mlp: Any = None) -> jax.Array:
            return self.run.read(kind, block, state.resid[-1], edits, mlp=mlp)[0]

        return self.layer(block, state.written, dense, run)


class NodePass(PairPass):
    """A mask over heads, and over MLPs or their neurons. The input is always kept."""

    def dense(self, keep_ME: jax.Array) -> jax.Array:
        return self.by_cell(keep_ME[0]).reshape(-1, self.net.config.n_layers, self.parts.layer_size)

    def layer(self, block: Block, written: None, dense: jax.Array, run: Run) -> tuple:
        other = {site: self.other[site][block.index[...]] for site in self.parts.sites}
        return run(masks(self.parts, self.by_token(dense[:, block.index[...]]), other)), None
