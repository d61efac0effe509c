"""Scores of edges: each source's change times the gradient at each reader."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.methods.gradients import edge_ends, edges_by_layer, edges_by_tile, links
from circuitjax.methods.gradients.basis import Backward, Basis, Found
from circuitjax.methods.gradients.edge_rows import EdgeScores
from circuitjax.models.block import Sites
from circuitjax.models.transformer import Transformer
from circuitjax.parts.config import Config
from circuitjax.parts.graph import graph_of
from circuitjax.passes.edges import owners
from circuitjax.passes.edits import Edit, Gate, Gradient
from circuitjax.passes.suffix import SuffixPass


class EdgeBasis(Basis):
    """`Found.parts` is dense, [B or 1, S, R] or by place [B, T, S, R]."""

    context, has_tiles = edge_ends.CONTEXT, True

    def zeros(self, run: SuffixPass, resid_BTD: jax.Array) -> Sites:
        config, dtype = run.net.config, run.net.blocks.activation_dtype
        by_token = config.n_layers, *resid_BTD.shape[:2]
        zeros = {"resid": jnp.zeros((*by_token, 1), resid_BTD.dtype)} if self.parts.places else {}
        at_head_width = (*edge_ends.HEAD_INPUTS, *(["z"] if self.parts.has_links else []))
        zeros_LBTHK = jnp.zeros((*by_token, config.n_heads, config.d_head), dtype)
        zeros["mlp_in"] = jnp.zeros((*by_token, config.d_model), dtype)
        return zeros | dict.fromkeys(at_head_width, zeros_LBTHK)

    def edit(self, site: str, zeros: jax.Array, change: jax.Array | None) -> Edit:
        return Gate(zeros, change) if site == "resid" else Gradient(zeros)

    def found(self, back: Backward) -> Found:
        """By place, each token is scored as if it were an example."""
        runs = back.clean, back.corrupted
        sites = (
            tuple({site: run.sites[site] for site in self.context} for run in runs),
            {site: back.changes[site] for site in self.parts.sites},
            {site: back.grads[site] for site in (*edge_ends.HEAD_INPUTS, "mlp_in")},
        )
        ends = back.input_change, back.final_grad
        edge_scores: Callable[..., jax.Array] = edges_by_layer.edge_scores
        if self.tile_tokens:
            edge_scores = functools.partial(edges_by_tile.edge_scores, tile_tokens=self.tile_tokens)
        net = back.run.net
        if not self.parts.places:
            return Found(
                _into_top(net, edge_scores(net, self.rule, *sites, *ends, summed=self.summed))
            )

        def apart(x_BT: jax.Array) -> jax.Array:
            return jax.lax.collapse(x_BT, 0, 2)[:, None]

        sites, ends = jax.tree.map(jax.vmap(apart), sites), jax.tree.map(apart, ends)
        scores_NSR = _into_top(net, edge_scores(net, self.rule, *sites, *ends, summed=False))
        scores_BTSR = scores_NSR.reshape(*back.final_grad.shape[:2], *scores_NSR.shape[1:])
        return Found(scores_BTSR, None, self._stream(back), back.grads.get("z"))

    def row_maker(self) -> EdgeScores:
        return EdgeScores.of(self.parts.graph)

    def rows(self, run: SuffixPass, found: Found, runs: tuple[Sites, Sites], maker: Any) -> Any:
        scores = jax.vmap(maker)(found.parts) if self.parts.places else maker(found.parts)
        rows = super().rows(run, found._replace(parts=scores), runs, None)
        if found.z_grad is None:
            return rows
        between = links.link_scores(run, self.rule, *runs, found.z_grad, len(self.parts.places))
        between = between.sum(0, keepdims=True) if self.summed else between
        return jnp.hstack([rows, between.reshape(len(rows), -1)])

    def movers(self, numbers: Mapping[str, np.ndarray]) -> Any:
        return np.append(0, super().movers(numbers))[:, None]

    def token_flops(self, config: Config) -> float:
        head_outputs = config.n_layers * config.n_heads * config.d_head
        return 2.0 * config.d_model * (graph_of(config).n_edges + head_outputs)

    def numbers(self, config: Config, prefix: int, suffix: int) -> tuple[float, float]:
        graph, tokens, runs = self.parts.graph, config.n_layers * suffix, 1 + self.rule.conserves
        d_model, d_heads = config.d_model, config.n_heads * config.d_head
        d_kv = config.n_kv_heads * config.d_head
        narrow, wide = super().numbers(config, prefix, suffix)
        # The sites at which norms are linearised, the gradients, and the dense scores.
        narrow += tokens * (runs * d_kv + 3 * d_heads + d_model)
        wide += tokens * runs * (d_heads + d_kv + d_model)
        dense = graph.n_sources * (graph.n_layers * (3 * graph.n_heads + 1) + 1)
        wide += 2 * dense * (1 + suffix * bool(self.parts.places))
        if self.tile_tokens is None:
            wide += suffix * d_model * (graph.n_sources + 9 * config.n_heads)
        if self.parts.has_links:
            narrow += tokens * (2 * d_heads + 2 * d_kv)
            wide += 12 * config.n_heads * suffix * (prefix + suffix)
        return narrow, wide


def _into_top(net: Transformer, scores_BSR: jax.Array) -> jax.Array:
    """The scores, where `logits` stands for the site that a metric reads.

    The stream has edges from the sources below it. A site inside a node has one from that node,
    which carries all that enters the node.
    """
    if (top := net.top) is None:
        return scores_BSR
    heads, sources_S = net.config.n_heads, np.arange(scores_BSR.shape[1])
    below, first = 1 + top.layer * (heads + 1), top.layer * (3 * heads + 1)
    writing = below + {"mid": heads, "out": heads + 1}.get(top.site, 0)
    feeding_R = below + np.append(np.zeros(3 * heads, int), 0 if net.config.parallel else heads)
    layer_BSR = scores_BSR[..., first : first + 3 * heads + 1]
    entering_BR = layer_BSR.sum(1, where=sources_S[:, None] < feeding_R)
    nodes_R = owners(top, net.config)
    last_BS = jnp.where(sources_S < writing, scores_BSR[..., -1], 0)
    return scores_BSR.at[..., -1].set(last_BS.at[:, nodes_R].add(entering_BR * (nodes_R > 0)))
