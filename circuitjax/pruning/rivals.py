"""Exact decisions that seldom need the whole unembedding.

A full product at one normed residual, the anchor, names the best few rival tokens. Near it, the
rivals' logits are computed, and every other logit is bounded: with the unembedding centred and
whitened, token v's logit moves by c_v . y, where y is the whitened step from the anchor. The
first few coordinates are multiplied out, and Cauchy-Schwarz bounds the rest by |c_v| |y|.

W is a window of candidates, C the rivals and P the exact coordinates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.models import layers
from circuitjax.models.transformer import Transformer
from circuitjax.pruning.criteria import Criterion, Goal, in_goal

RIVALS = 128
EXACT_DIRECTIONS = 15

# The bound is widened by this share, and by this many logits, to cover its own rounding.
_ROUNDING = 1e-3


class Vocabulary(NamedTuple):
    """The unembedding, prepared once for a model."""

    mean: jax.Array  # [D]: the mean row, which moves all logits alike.
    centred: jax.Array  # [V, D]
    whiten: jax.Array  # [D, D]: from a step to y, dominant directions first.
    reach: jax.Array  # [V, P + 1]: each token's exact coordinates, then the norm of its others.


class Anchor(NamedTuple):
    """The last full product of each text."""

    normed: jax.Array  # [B, D]
    rows: jax.Array  # [B, n + C, D]: the centred rows of the goal's tokens, then of the rivals.
    rest: jax.Array  # [V, B]: a ceiling on all other tokens' centred logits; -inf for those.


@jax.jit
def prepare(transformer: Transformer) -> Vocabulary:
    """Centres and whitens the unembedding."""
    mean_D = transformer.unembedding.mean(0)
    centred_VD = transformer.unembedding - mean_D
    variances_D, axes_DD = jnp.linalg.eigh(layers.einsum("vd,ve->de", centred_VD, centred_VD))
    # Any positive scales give a true bound. The floor keeps flat directions from magnifying error.
    scales_D = jnp.sqrt(jnp.maximum(variances_D, 1e-6 * variances_D[-1] + 1e-30))[::-1]
    axes_DD = axes_DD[:, ::-1]
    white_VD = layers.einsum("vd,de->ve", centred_VD, axes_DD / scales_D)
    return Vocabulary(mean_D, centred_VD, axes_DD * scales_D, _shorten(white_VD))


def no_anchor(transformer: Transformer, goal: Goal) -> Anchor:
    """A stand-in of the right shapes, which the first full product replaces."""
    vocab_size, width = transformer.unembedding.shape
    count, top_n = goal.tokens.shape
    shapes = (count, width), (count, min(top_n + RIVALS, vocab_size), width), (vocab_size, count)
    return Anchor(*(jnp.zeros(shape, transformer.unembedding.dtype) for shape in shapes))


def slack_range(
    transformer: Transformer,
    vocabulary: Vocabulary,
    criterion: Criterion,
    goal: Goal,
    anchor: Anchor,
    normed_BWD: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """A lower and an upper bound [B, W] on the slack."""
    near_BWC = layers.einsum("bwd,bcd->bwc", normed_BWD, anchor.rows)
    near_BWC = _final(transformer, vocabulary, normed_BWD[:, :, None], near_BWC)
    own_BWn, rivals_BWC = jnp.split(near_BWC, [criterion.top_n], axis=-1)
    step_BWD = layers.einsum("bwd,de->bwe", normed_BWD - anchor.normed[:, None], vocabulary.whiten)
    step_BWP = _shorten(step_BWD).at[..., -1].multiply(1 + _ROUNDING)
    ceiling_VBW = anchor.rest[..., None] + layers.weigh_left(vocabulary.reach, step_BWP)
    ceiling_VBW = _final(transformer, vocabulary, normed_BWD, ceiling_VBW)
    least_BW = criterion.pool(rivals_BWC)
    most_BW = criterion.pool(jnp.stack([least_BW, criterion.pool(ceiling_VBW, 0)]), 0)
    return criterion.slack(goal, own_BWn, most_BW), criterion.slack(goal, own_BWn, least_BW)


def full_product(
    transformer: Transformer,
    vocabulary: Vocabulary,
    criterion: Criterion,
    goal: Goal,
    normed_BWD: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The slack [B, W], and the centred logits [B, W, V] for `anchor_at`."""
    centred_BWV = jnp.moveaxis(layers.weigh_left(vocabulary.centred, normed_BWD), 0, -1)
    logits_BWV = _final(transformer, vocabulary, normed_BWD[:, :, None], centred_BWV)
    return criterion.exact_slack(goal, logits_BWV), centred_BWV


def anchor_at(
    transformer: Transformer,
    vocabulary: Vocabulary,
    goal: Goal,
    normed_BD: jax.Array,
    centred_BV: jax.Array,
) -> Anchor:
    """An anchor, from one full product for each text."""
    count, vocab_size = centred_BV.shape
    others_BV = jnp.where(in_goal(goal, vocab_size), -jnp.inf, centred_BV)
    rivals_BC = jax.lax.top_k(others_BV, min(RIVALS, vocab_size - goal.tokens.shape[1]))[1]
    rows_BCD = transformer.unembedding[jnp.concatenate([goal.tokens, rivals_BC], axis=1)]
    rest_BV = others_BV.at[jnp.arange(count)[:, None], rivals_BC].set(-jnp.inf)
    return Anchor(normed_BD, rows_BCD - vocabulary.mean, rest_BV.T + _ROUNDING)


def _shorten(white_D: jax.Array) -> jax.Array:
    """The first P coordinates, then the norm of the others."""
    exact, others = jnp.split(white_D, [min(EXACT_DIRECTIONS, white_D.shape[-1] // 2)], axis=-1)
    return jnp.concatenate([exact, jnp.linalg.norm(others, axis=-1, keepdims=True)], axis=-1)


def _final(
    transformer: Transformer, vocabulary: Vocabulary, normed_D: jax.Array, centred: jax.Array
) -> jax.Array:
    """The model's logits, up to a shift that no criterion sees. Only a soft-cap needs the mean."""
    cap = transformer.config.logit_cap
    if cap is None:
        return centred
    raw = centred + (normed_D * vocabulary.mean).sum(-1)
    return jnp.where(jnp.isneginf(centred), centred, layers.soft_cap(raw, cap))
