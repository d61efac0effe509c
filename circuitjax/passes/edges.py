"""The edge-masked pass, in which each reader has an input of its own."""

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
from circuitjax.models.transformer import Top
from circuitjax.parts.config import Config
from circuitjax.parts.kinds import Edges, Parts
from circuitjax.parts.selection import grouped
from circuitjax.parts.sublayers import sublayers
from circuitjax.passes import links
from circuitjax.passes.masked import Receiver
from circuitjax.passes.nodes import PairPass, Run, Sizes, Streams
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.planner import Planner
from circuitjax.passes.tree import take

# Gathering a source costs half as much as multiplying it, and needs a copy of it.
_SOURCE_SHARES = np.array([0.04, 0.12, 0.25, 1])


class Cuts(NamedTuple):
    """A mask as the pass reads it."""

    edges: jax.Array  # [S, R, cells]: the share that is cut from each edge.
    links: jax.Array | None  # From `links.kept_links`.
    is_fed: jax.Array | None  # [S]: which sources have an edge in. None if none may be skipped.


class EdgePass(PairPass):
    """Reader r sees the stream less sum_s (1 - keep[s, r]) (output_s - replacement_s).

    `Streams.written` is each source's excess [S, B, T, D], its output less its replacement, in the
    model's `activation_dtype`. The stream is summed from those same rounded values, so that a
    reader who loses a source keeps nothing of it. A skipped head's row is left as it was.

    By place, a cut [S, R] gains the axes [B, T]. With links, `other` also has their `shares`.
    """

    parts: Edges = struct.field(pytree_node=False)
    batch_divisor: ClassVar = 4
    runs_on_tree: ClassVar = False

    @classmethod
    def unchanging(
        cls, model: Model, pairs: Pairs | None, parts: Parts, *rest: Any
    ) -> tuple[Any, Any]:  # type: ignore[override]
        """`shared` is [S, R]: each edge's index in a flat mask, or one past the end for no edge."""
        entries_SR = parts.graph.places().astype(np.int32)
        placed = sharding.replicate(sharding.mesh_of(model.transformer), entries_SR)
        return super().unchanging(model, pairs, parts, *rest)[0], placed

    @classmethod
    def memory(cls, planner: Planner, parts: Parts, sizes: Sizes) -> tuple[float, int]:
        config, (prefix, suffix, n_cells, gradient, _) = planner.model.config, sizes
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
        if self.net.top:
            cut_SRP = _toward(self.net.top, self.net.config, cut_SRP)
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
        is_plain = not (self.net.top or self.net.steering)
        return is_alone and is_plain and self.is_paired and self.net.tuning.skips_unfed_nodes

    def begin(self, resid_BTD: jax.Array) -> tuple[jax.Array, jax.Array]:
        dtype = self.net.blocks.activation_dtype
        input_BTD, excess_BTD = _split_off(resid_BTD, self.other["input"], dtype)
        excess_SBTD = jnp.zeros((len(self.shared), *input_BTD.shape), dtype)
        return input_BTD, excess_SBTD.at[0].set(excess_BTD)

    def layer(self, block: Block, excess_SBTD: jax.Array, dense: Cuts, run: Run) -> tuple:
        """Its edits replace the layer's own q, k, v and sum, which the compiler then drops."""
        index, heads = block.index[...], self.net.config.n_heads
        own, n_readers = 1 + index * (heads + 1), 3 * heads + 1
        cut_SRP = jax.lax.dynamic_slice_in_dim(dense.edges, index * n_readers, n_readers, 1)
        cut_SR = self.by_token(cut_SRP, axis=2)
        lost_RBTD, seen = self._lost(index, excess_SBTD, cut_SR, dense.is_fed), dict[str, Any]()
        other = {site: self.other[site][index] for site in ("z", "attn", "mlp")}
        if dense.is_fed is not None:
            is_fed_Q = jax.lax.dynamic_slice_in_dim(dense.is_fed, own, heads + 1)

        def resid(x_BTD: jax.Array) -> jax.Array:
            seen["resid"], inputs = x_BTD, jnp.split(x_BTD - lost_RBTD[:-1], 3)
            seen["qkv"] = block.project_each(*inputs, heads_first=True)
            return x_BTD

        def z(z_BTHK: jax.Array) -> jax.Array:
            if dense.links is not None:
                shares = self.other["shares"][index]
                z_BTHK = links.attend(self.run, block, seen["qkv"], dense.links[index], shares)
            return seen.setdefault("z", z_BTHK)

        def attn(_: jax.Array) -> jax.Array:
            """Writes the heads' excess, and sums them: all of them, and those that the MLP sees."""
            keep_H = 1 - jax.lax.dynamic_slice_in_dim(cut_SR[:, -1], own, heads)
            weights_H2 = jnp.stack([jnp.ones_like(keep_H), keep_H], axis=1)

            def add(first: jax.Array | int, found_HBTD: jax.Array, before: tuple) -> tuple:
                own_H2 = jax.lax.dynamic_slice_in_dim(weights_H2, first, len(found_HBTD))
                after = jax.lax.dynamic_update_slice_in_dim(before[0], found_HBTD, own + first, 0)
                return after, before[1] + _mixed(own_H2, found_HBTD)

            def add_fed(turn: jax.Array, before: tuple) -> tuple:
                head = order_H[turn]
                return add(head, self._head(index, head, seen["resid"], lost_RBTD), before)

            start = excess_SBTD, jnp.broadcast_to(other["attn"], (2, *seen["resid"].shape))
            if dense.is_fed is None:
                end = add(0, _excess(block, seen["z"] - other["z"]), start)
            else:
                order_H = jnp.argsort(~is_fed_Q[:-1])
                end = jax.lax.fori_loop(0, is_fed_Q[:-1].sum(), add_fed, start)
            seen["excess"], seen["sums"] = end
            return seen["sums"][0]

        def mlp_in(x_BTD: jax.Array) -> jax.Array:
            whole_BTD, kept_BTD = block.attn_out_norm(seen["sums"])
            return block.mlp_input(x_BTD - lost_RBTD[-1], kept_BTD - whole_BTD)

        def mlp(x_BTD: jax.Array) -> jax.Array:
            x_BTD, seen["mlp"] = _split_off(x_BTD, other["mlp"], excess_SBTD.dtype)
            return x_BTD

        edits = {each.__name__: each for each in (resid, z, attn, mlp_in, mlp)}
        edits |= {site: lambda _, i=i: seen["qkv"][i] for i, site in enumerate("qkv")}  # type: ignore[misc]
        if dense.is_fed is None:
            resid_BTD = run(edits)
        else:
            resid_BTD = run(edits, functools.partial(self._mlp_if, is_fed_Q[-1], index))
        written = jax.lax.dynamic_update_index_in_dim(seen["excess"], seen["mlp"], own + heads, 0)
        return resid_BTD, written

    def end(self, resid_BTD: jax.Array, excess_SBTD: jax.Array, dense: Cuts) -> jax.Array:
        return resid_BTD - self._lost_to_logits(self.net.config.n_layers, excess_SBTD, dense)

    def read(self, kind: str, state: Streams, dense: Cuts) -> tuple[jax.Array, Any]:
        """The stream is read through the edges into `logits`. See also `_toward`."""
        x_BAX, excess_SBTD = super().read("mlp_in" if kind == "mid" else kind, state, dense)
        if kind in ("resid", "out"):
            lost_BTD = self._lost_to_logits(self.depth + (kind == "out"), excess_SBTD, dense)
            x_BAX -= self.run.at_answers(lost_BTD)
        return x_BAX, excess_SBTD

    def _lost_to_logits(self, index: int, excess_SBTD: jax.Array, dense: Cuts) -> jax.Array:
        cut_S1 = self.by_token(dense.edges[:, -1:], axis=2)
        return self._lost(index, excess_SBTD, cut_S1, dense.is_fed)[0]

    def _mlp_if(self, is_fed: jax.Array, index: jax.Array, x_BTD: jax.Array) -> jax.Array:
        """A layer's MLP, or else its corrupted output. The last layer's runs only at the answers.

        Each view is a branch, so that no weights are copied. With no views, layers share a branch.
        """
        net, run, last = self.net, self.run, self.net.config.n_layers - 1
        blocks = [jax.tree.unflatten(jax.tree.structure(net.blocks), each) for each in self.views]

        def mlp(layer: Any, x_D: jax.Array) -> jax.Array:
            return (blocks[layer] if blocks else net.layer(layer)).mlp(x_D)

        lower = [functools.partial(mlp, layer) for layer in (range(last) if blocks else [index])]
        ways: list[Any] = [lambda _: self.other["mlp"][index], *lower]
        ways.append(lambda x: run.spread(mlp(last, run.at_answers(x))))
        way = jnp.minimum(index + 1, len(lower)) + (index == last)
        return jax.lax.switch(is_fed * way, ways, x_BTD)

    def _head(
        self, index: jax.Array, head: jax.Array, resid_BTD: jax.Array, lost_RBTD: jax.Array
    ) -> jax.Array:
        """One head's excess [1, B, T, D]."""
        config, block = self.net.config, self.net.layer(index).head(head)
        kv_head = head // (config.n_heads // config.n_kv_heads)
        past = jax.tree.map(lambda x_LNGK: take(x_LNGK, kv_head, 2)[:, :, None], self.past)
        own = (resid_BTD - lost_RBTD[head + kind * config.n_heads][None] for kind in range(3))
        raw = block.project_each(*own, heads_first=True)
        z_BT1K = self.replace(past=past).run.attend(block, raw)
        return _excess(block, z_BT1K - take(self.other["z"][index], head, 2)[:, :, None])

    def _lost(
        self,
        index: jax.Array | int,
        excess_SBTD: jax.Array,
        cut_SR: jax.Array,
        is_fed_S: jax.Array | None,
    ) -> jax.Array:
        """What some readers do not see of the layers below `index`: [R, B, T, D]."""
        config, sources_S = self.net.config, jnp.arange(len(cut_SR))
        width = config.n_heads + 1
        linear_S = sources_S <= index * width
        if config.output_norms:
            linear_S &= sources_S % width == 0
        mix = _mixed if is_fed_S is None else _mixed_sparsely
        is_fed_S = jnp.ones_like(linear_S) if is_fed_S is None else is_fed_S
        lost_RBTD = mix(jax.vmap(jnp.multiply)(cut_SR, linear_S & is_fed_S), excess_SBTD)
        if not config.output_norms:
            return lost_RBTD

        def renormed(layer: jax.Array) -> jax.Array:
            """Each reader has the norm of its own mix of a layer's heads, not of their sum."""
            heads_HBTD, cut_HR, is_fed_H = (
                jax.lax.dynamic_slice_in_dim(x, 1 + layer * width, config.n_heads)
                for x in (excess_SBTD, cut_SR, is_fed_S)
            )
            heads_HBTD = jnp.where(is_fed_H[:, None, None, None], heads_HBTD, 0)
            norm, other_BTD = self.net.layer(layer).attn_out_norm, self.other["attn"][layer]
            mixed_RBTD = _mixed(1 - cut_HR, heads_HBTD)
            return norm(other_BTD + mixed_RBTD) - norm(other_BTD + layers.widen(heads_HBTD).sum(0))

        @jax.checkpoint
        def add(layer: jax.Array, lost: jax.Array) -> jax.Array:
            return jax.lax.cond(layer < index, lambda: lost - renormed(layer), lambda: lost)

        return jax.lax.fori_loop(0, config.n_layers, add, lost_RBTD)


def _toward(top: Top, config: Config, cut_SRP: jax.Array) -> jax.Array:
    """The cuts, where `logits` stands for a site of the layer at `top`.

    The stream after attention takes the place of the MLP's input. A site inside a head or an MLP
    is reached by that node's edge into `logits`, so cutting that cuts every edge into the node.
    """
    nodes_R, first = owners(top, config), top.layer * (3 * config.n_heads + 1)
    if top.site == "mid":
        return cut_SRP.at[:, first + 3 * config.n_heads].set(cut_SRP[:, -1])
    readers_R = first + np.flatnonzero(nodes_R)
    kept_SRP = (1 - cut_SRP[:, readers_R]) * (1 - cut_SRP[nodes_R[nodes_R > 0], -1])
    return cut_SRP.at[:, readers_R].set(1 - kept_SRP)


def owners(top: Top, config: Config) -> np.ndarray:
    """For each reader of that layer, its node if the site lies inside it, and otherwise 0."""
    heads, first = config.n_heads, 1 + top.layer * (config.n_heads + 1)
    nodes_R = first + np.append(np.tile(np.arange(heads), 3), heads)
    is_mlps = top.site in ("pre", *sublayers(config)[1].sites(1))
    return (
        nodes_R
        * ((nodes_R == first + heads) == is_mlps)
        * (top.site not in ("resid", "mid", "out"))
    )


def _excess(block: Block, z_BTHK: jax.Array) -> jax.Array:
    """From the heads' z less its replacement, their excess [H, B, T, D]."""
    z_HBTK = jnp.moveaxis(z_BTHK, 2, 0)
    weight_HKD = block.out.weight[...].reshape(len(z_HBTK), z_HBTK.shape[-1], -1)
    return layers.weigh("hbtk,hkd->hbtd", z_HBTK, weight_HKD, block.activation_dtype)


def _mixed(weights_SR: jax.Array, sources_SBTD: jax.Array) -> jax.Array:
    """Each reader's weighted sum [R, B, T, D]. The weights may be each token's own."""
    weights = "sr" if weights_SR.ndim == 2 else "srbt"
    return layers.weigh(f"{weights},sbtd->rbtd", weights_SR, sources_SBTD)


def _mixed_sparsely(weights_SR: jax.Array, sources_SBTD: jax.Array) -> jax.Array:
    """`_mixed` by a product of the least size that takes all the sources that have a weight."""
    is_needed_S = weights_SR.reshape(len(weights_SR), -1).any(1)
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
