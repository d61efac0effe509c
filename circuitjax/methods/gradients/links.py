"""Scores of a head's q, k and v edges between spans (Haklay et al., 2025).

For a query at t and a key at s, with A the pattern and G[t, s] = (dm/dz_t) . v_s:

    value:  A[t, s] (dm/dz_t) . (v'_s - v_s)
    key:    the change in sum_u A[t, u] G[t, u] when the one logit [t, s] takes the corrupted key
    query:  the same, when that logit takes the corrupted query

The softmax is recomputed exactly, which is AtP*'s correction (Kramar et al., 2024). A rule that
conserves the change needs no correction: there each of these is a share of the head's score.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from circuitjax.methods.gradients.edge_ends import HEAD_INPUTS
from circuitjax.models import attention, layers
from circuitjax.models.block import MASKED, Block, Qkv, Sites
from circuitjax.models.rules import Rule, recorder
from circuitjax.passes.suffix import SuffixPass


def link_scores(
    run: SuffixPass,
    rule: Rule,
    clean: Sites,
    corrupted: Sites,
    z_grad_LBTHK: jax.Array,
    n_spans: int,
) -> jax.Array:
    """[B, source span, destination span, L, H, 3], from both runs' raw q, k and v."""
    sources_BUX = jax.nn.one_hot(run.batch.places, n_spans)
    destinations_BTY = run.batch.in_suffix(sources_BUX)

    def step(block: Block, _: None, own: tuple, other: tuple, grad_BTHK: jax.Array) -> tuple:
        own, other = jax.tree.map(layers.widen, (own, other))
        own, *positions = run.finished(block, own)
        other = run.finished(block, other)[0]
        by_pair = functools.partial(_shares, rule) if rule.conserves else _effects
        scores_ZBHTU = jnp.stack(by_pair(block, own, other, positions, grad_BTHK))
        operands = scores_ZBHTU, sources_BUX, destinations_BTY
        return None, jnp.einsum("zbhtu,bux,bty->bxyhz", *operands, precision="highest")

    own, other = (tuple(sites[site] for site in HEAD_INPUTS) for sites in (clean, corrupted))
    return jnp.moveaxis(run.net.scan(step, None, own, other, z_grad_LBTHK)[1], 0, 3)


def _effects(
    block: Block, own: Qkv, other: Qkv, positions: Sequence[jax.Array], grad_BTHK: jax.Array
) -> list[jax.Array]:
    """The query's, the key's and the value's score [B, H, T, U], by the formulas above."""
    (q, k, v), (other_q, other_k, other_v) = own, other
    logits_BHTU = block.attention_logits(q, k, *positions)
    worth_BHTU, other_worth_BHTU = (attention.match_keys(grad_BTHK, x) for x in (v, other_v))
    rest_BHTU, rest_worth_BHTU = _without_each_key(logits_BHTU, worth_BHTU)
    pattern_BHTU = jax.nn.sigmoid(logits_BHTU - rest_BHTU)

    def effect(q: jax.Array, k: jax.Array) -> jax.Array:
        new_BHTU = jax.nn.sigmoid(block.attention_logits(q, k, *positions) - rest_BHTU)
        return (new_BHTU - pattern_BHTU) * (worth_BHTU - rest_worth_BHTU)

    return [effect(other_q, k), effect(q, other_k), pattern_BHTU * (other_worth_BHTU - worth_BHTU)]


def _shares(
    rule: Rule,
    block: Block,
    own: Qkv,
    other: Qkv,
    positions: Sequence[jax.Array],
    grad_BTHK: jax.Array,
) -> list[jax.Array]:
    """The same three, as change . gradient under the rule at each pair of positions."""
    seen: dict[str, tuple[jax.Array, ...]] = {}
    other_BHTU = layers.with_steps(block, recorder(seen)).pattern(*other[:2], *positions)
    block = layers.with_steps(block, rule.against(seen))
    q_change, k_change, v_change = (layers.widen(b) - a for a, b in zip(own, other, strict=True))
    logits_BHTU, moved = jax.linearize(
        lambda q, k: block.attention_logits(q, k, *positions), *own[:2]
    )
    pattern_BHTU, back = jax.vjp(block.softmax, logits_BHTU)
    (logits_grad_BHTU,) = back(attention.match_keys(grad_BTHK, own[2] + v_change / 2))
    return [
        logits_grad_BHTU * moved(q_change, jnp.zeros_like(k_change)),
        logits_grad_BHTU * moved(jnp.zeros_like(q_change), k_change),
        (pattern_BHTU + other_BHTU) / 2 * attention.match_keys(grad_BTHK, v_change),
    ]


def _without_each_key(logits_U: jax.Array, worth_U: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each key, the other keys' log-sum-exp, and their attention-weighted mean worth.

    Taking a key's share from the whole row loses all digits when that share is near 1. Only the top
    key's can be, so its row is summed again without it.
    """
    is_top_U = jnp.arange(logits_U.shape[-1]) == logits_U.argmax(-1, keepdims=True)

    def totals(logits_U: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean_1 = (jax.nn.softmax(logits_U) * worth_U).sum(-1, keepdims=True)
        return jax.nn.logsumexp(logits_U, -1, keepdims=True), mean_1

    total_1, mean_1 = totals(logits_U)
    below_top_1, mean_below_top_1 = totals(jnp.where(is_top_U, MASKED, logits_U))
    share_U = jnp.where(is_top_U, 0, jnp.exp(logits_U - total_1))
    return (
        jnp.where(is_top_U, below_top_1, total_1 + jnp.log1p(-share_U)),
        jnp.where(is_top_U, mean_below_top_1, (mean_1 - share_U * worth_U) / (1 - share_U)),
    )
