"""The edge-masked pass. Each reader has an input of its own, so it has its own layer body."""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike

from circuitjax.hardware import sharding
from circuitjax.models import layers
from circuitjax.models.block import Block
from circuitjax.models.model import Model
from circuitjax.parts.config import Config
from circuitjax.parts.kinds import Edges, Parts
from circuitjax.parts.selection import grouped
from circuitjax.passes import links
from circuitjax.passes.masked import Receiver
from circuitjax.passes.nodes import PairPass, Sizes
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.planner import Planner
from circuitjax.passes.tree import take

# Gathering sources costs a quarter as much as multiplying them, so near the whole it gains nothing.
_SOURCE_SHARES = np.array([0.04, 0.12, 0.25, 0.4, 0.6, 1])


class Streams(NamedTuple):
    """The state of an edge-masked pass.

    `excess` is in the model's `activation_dtype`. The stream is summed from those same rounded
    values, so that a reader who loses a source keeps nothing of it.
    """

    resid: jax.Array  # [L + 1, B, T, D]: the sum of all sources, as they are in this pass.
    excess: jax.Array  # [S, B, T, D]: each source's output less its replacement.


class Cuts(NamedTuple):
    """A mask as the pass reads it."""

    edges: jax.Array  # [S, R, cells]: the share that is cut from each edge.
    links: jax.Array | None  # From `links.kept_links`.
    is_fed: jax.Array | None  # [S]: which sources have an edge in. None if none may be skipped.


class EdgePass(PairPass):
    """Reader r sees the stream less sum_s (1 - keep[s, r]) (output_s - replacement_s).

    By place, a cut [S, R] gains the axes [B, T]. With links, `other` also has their `shares`.
    """

    parts: Edges = struct.field(pytree_node=False)
    batch_divisor: ClassVar = 4
    runs_on_tree: ClassVar = False

    @classmethod
    def unchanging(cls, model: Model, pairs: Pairs, parts: Parts, *rest: Any) -> tuple[Any, Any]:  # type: ignore[override]
        """`shared` is [S, R]: each edge's index in a flat mask, or one past the end for no edge."""
        entries_SR = parts.graph.places().astype(np.int32)
        placed = sharding.replicate(sharding.mesh_of(model.transformer), entries_SR)
        return super().unchanging(model, pairs, parts, *rest)[0], placed

    @classmethod
    def memory(cls, planner: Planner, parts: Parts, sizes: Sizes) -> tuple[float, int]:
        config, (prefix, suffix, n_cells, gradient) = planner.model.config, sizes
        states = parts.graph.n_sources + 4.5 * config.n_heads  # A gradient holds about four.
        floats = suffix * config.d_model * int(states * (4 if gradient else 1.5))
        if parts.places:
            floats += 2 * suffix * parts.graph.n_sources * (3 * config.n_heads + 1)
        if parts.has_links:
            d_heads = config.n_heads * config.d_head
            floats += (2 * config.n_layers * suffix + prefix) * (n_cells + 3) * d_heads
        return 4.0 * floats, 2 * n_cells * parts.per_place  # The dense mask has non-edges too.

    @classmethod
    def receivers(cls, parts: Parts, config: Config) -> list[Receiver]:
        graph = parts.graph
        out_of, into = map(grouped, graph.edges)
        # Under a norm across heads, one head's queries and keys rescale all the others'.
        coupled, receivers = config.qk_norm == "all_heads", []
        for entries, nodes in zip(into[:-1], graph.nodes_of_readers, strict=True):
            outgoing = None if coupled else np.concatenate([out_of[node] for node in nodes])
            receivers.append(Receiver((nodes[0] - 1) // (graph.n_heads + 1), entries, outgoing))
        return [*receivers, Receiver(graph.n_layers, into[-1])]

    def dense(self, keep_ME: jax.Array) -> Cuts:
        cut_PE, kept_links = 1 - self.by_cell(keep_ME[0]), None
        if self.parts.has_links and self.places:
            kept_links = links.kept_links(self.parts, self.places, keep_ME[0].astype(cut_PE.dtype))
        cut_SRP = jnp.pad(cut_PE.T, ((0, 1), (0, 0)))[self.shared]
        if keep_ME.dtype != bool or not self._skips_unfed:
            return Cuts(cut_SRP, kept_links, None)
        is_fed_R = ((cut_SRP == 0).any(-1) & (self.shared < cut_PE.shape[1])).any(0)
        is_fed_LR = is_fed_R[:-1].reshape(self.net.config.n_layers, -1)
        heads_LH = is_fed_LR[:, :-1].reshape(len(is_fed_LR), 3, -1).any(1)
        return Cuts(cut_SRP, None, jnp.append(True, jnp.hstack([heads_LH, is_fed_LR[:, -1:]])))

    @property
    def _skips_unfed(self) -> bool:
        """A node with no edge in has its corrupted value, unless it sees something else too."""
        is_alone = self.net.config.qk_norm != "all_heads" and not self.parts.has_links
        is_paired = self.ablation == "counterfactual" and self.batch.alignment is None
        return is_alone and is_paired and self.net.tuning.skips_unfed_nodes

    def start(self) -> Streams:
        resid_LBTD, dtype = self.streams(), self.net.blocks.activation_dtype
        input_BTD, excess_BTD = _split_off(resid_LBTD[0], self.other["input"], dtype)
        excess_SBTD = jnp.zeros((len(self.shared), *input_BTD.shape), dtype)
        return Streams(resid_LBTD.at[0].set(input_BTD), excess_SBTD.at[0].set(excess_BTD))

    def step(self, index: jax.Array, state: Streams, dense: Cuts) -> Streams:
        block, heads = self.net.layer(index), self.net.config.n_heads
        own = 1 + index * (heads + 1)
        n_readers = 3 * heads + 1
        cut_SRP = jax.lax.dynamic_slice_in_dim(dense.edges, index * n_readers, n_readers, 1)
        cut_SR = self.by_token(cut_SRP, axis=2)
        inputs_RBTD, dtype = self._inputs(index, state, cut_SR, dense.is_fed), state.excess.dtype
        if dense.is_fed is None:
            heads_HBTD = self._heads(block, inputs_RBTD[:-1], dense)
        else:
            is_fed_Q = jax.lax.dynamic_slice_in_dim(dense.is_fed, own, heads + 1)
            heads_HBTD = self._fed_heads(index, inputs_RBTD, is_fed_Q[:-1], dense)
        keep_H = 1 - jax.lax.dynamic_slice_in_dim(cut_SR[:, -1], own, heads)
        sums_2BTD = _mixed(jnp.stack([jnp.ones_like(keep_H), keep_H], axis=1), heads_HBTD)
        attn_BTD, seen_BTD = block.attn_out_norm(self.other["attn"][index] + sums_2BTD)
        mlp_in_BTD, other_BTD = block.mlp_input(inputs_RBTD[-1], seen_BTD), self.other["mlp"][index]
        if dense.is_fed is None:
            mlp_BTD = block.mlp(mlp_in_BTD)
        else:  # The layer is sliced anew, so that the weights of a skipped MLP are never read.
            mlp_BTD = jax.lax.cond(
                is_fed_Q[-1], lambda: self.net.layer(index).mlp(mlp_in_BTD), lambda: other_BTD
            )
        mlp_BTD, excess_BTD = _split_off(mlp_BTD, other_BTD, dtype)
        written_QBTD = jnp.concatenate([heads_HBTD, excess_BTD[None]])
        return Streams(
            state.resid.at[index + 1].set(state.resid[index] + attn_BTD + mlp_BTD),
            jax.lax.dynamic_update_slice_in_dim(state.excess, written_QBTD, own, 0),
        )

    def final(self, state: Streams, dense: Cuts) -> jax.Array:
        cut_S1 = self.by_token(dense.edges[:, -1:], axis=2)
        inputs_1BTD = self._inputs(self.net.config.n_layers, state, cut_S1, dense.is_fed)
        return self.run.at_answers(inputs_1BTD[0])

    def _heads(self, block: Block, inputs_RBTD: jax.Array, dense: Cuts) -> jax.Array:
        """The excess of a block's heads [H, B, T, D], from the inputs of their q, k and v."""
        index, qkv = (
            block.index[...],
            block.project_each(*jnp.split(inputs_RBTD, 3), heads_first=True),
        )
        if dense.links is None:
            z_BTHK = self.run.attend(block, qkv)
        else:
            shares = self.other["shares"][index]
            z_BTHK = links.attend(self.run, block, qkv, dense.links[index], shares)
        z_HBTK = jnp.moveaxis(z_BTHK - self.other["z"][index], 2, 0)
        weight_HKD = block.out.weight[...].reshape(len(z_HBTK), z_HBTK.shape[-1], -1)
        return layers.weigh("hbtk,hkd->hbtd", z_HBTK, weight_HKD, block.activation_dtype)

    def _fed_heads(
        self, index: jax.Array, inputs_RBTD: jax.Array, is_fed_H: jax.Array, dense: Cuts
    ) -> jax.Array:
        """The same, one head at a time, with zeros for those that have no edge in."""
        config, order_H = self.net.config, jnp.argsort(~is_fed_H)

        def one(turn: jax.Array, heads_HBTD: jax.Array) -> jax.Array:
            head = order_H[turn]
            kv_head = head // (config.n_heads // config.n_kv_heads)
            past = jax.tree.map(lambda x_LNGK: take(x_LNGK, kv_head, 2)[:, :, None], self.past)
            alone = self.replace(
                past=past, other={"z": take(self.other["z"], head, 3)[..., None, :]}
            )
            own_3BTD = jnp.stack([inputs_RBTD[head + kind * config.n_heads] for kind in range(3)])
            found_1BTD = alone._heads(self.net.layer(index).head(head), own_3BTD, dense)
            return jax.lax.dynamic_update_slice_in_dim(heads_HBTD, found_1BTD, head, 0)

        zeros_HBTD = jnp.zeros_like(inputs_RBTD[: config.n_heads], self.net.blocks.activation_dtype)
        return jax.lax.fori_loop(0, is_fed_H.sum(), one, zeros_HBTD)

    def _inputs(
        self, index: jax.Array | int, state: Streams, cut_SR: jax.Array, is_fed_S: jax.Array | None
    ) -> jax.Array:
        """What some readers see of the layers below `index`: [R, B, T, D]."""
        config, sources_S = self.net.config, jnp.arange(len(cut_SR))
        width = config.n_heads + 1
        linear_S = sources_S <= index * width
        if config.output_norms:
            linear_S &= sources_S % width == 0
        weights_SR = jax.vmap(jnp.multiply)(cut_SR, linear_S)
        if is_fed_S is None:
            lost_RBTD = _mixed(weights_SR, state.excess)
        else:
            is_needed_S = is_fed_S & weights_SR.reshape(len(cut_SR), -1).any(1)
            lost_RBTD = _mixed_from(is_needed_S, weights_SR, state.excess)
        inputs_RBTD = state.resid[index] - lost_RBTD
        if not config.output_norms:
            return inputs_RBTD

        def renormed(layer: jax.Array) -> jax.Array:
            """Each reader has the norm of its own mix of a layer's heads, not of their sum."""
            heads_HBTD, cut_HR = (
                jax.lax.dynamic_slice_in_dim(x, 1 + layer * width, config.n_heads)
                for x in (state.excess, cut_SR)
            )
            norm, other_BTD = self.net.layer(layer).attn_out_norm, self.other["attn"][layer]
            mixed_RBTD = _mixed(1 - cut_HR, heads_HBTD)
            return norm(other_BTD + mixed_RBTD) - norm(other_BTD + layers.widen(heads_HBTD).sum(0))

        @jax.checkpoint
        def add(layer: jax.Array, seen: jax.Array) -> jax.Array:
            return jax.lax.cond(layer < index, lambda: seen + renormed(layer), lambda: seen)

        return jax.lax.fori_loop(0, config.n_layers, add, inputs_RBTD)


def _mixed(weights_SR: jax.Array, sources_SBTD: jax.Array) -> jax.Array:
    """Each reader's weighted sum [R, B, T, D]. The weights may be each token's own."""
    weights = "sr" if weights_SR.ndim == 2 else "srbt"
    return layers.weigh(f"{weights},sbtd->rbtd", weights_SR, sources_SBTD)


def _mixed_from(
    is_needed_S: jax.Array, weights_SR: jax.Array, sources_SBTD: jax.Array
) -> jax.Array:
    """`_mixed`, where the other sources add nothing. A product of the next size up takes these."""
    order_S, count = jnp.argsort(~is_needed_S), len(is_needed_S)
    sizes = np.unique(np.ceil(count * _SOURCE_SHARES).astype(int))

    def of_first(size: int) -> jax.Array:
        if size == count:
            return _mixed(weights_SR, sources_SBTD)
        return _mixed(take(weights_SR, order_S[:size]), take(sources_SBTD, order_S[:size]))

    products = [functools.partial(of_first, size) for size in sizes]
    return jax.lax.switch((sizes < is_needed_S.sum()).sum(), products)


def _split_off(own: jax.Array, other: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """`own` and its excess over `other` in `dtype`. Any rounding of the excess is in both."""
    if jnp.dtype(dtype) == own.dtype:
        return own, own - other
    excess = layers.rounded(own - other, dtype)
    return other + excess, excess.astype(dtype)
