"""Exact decisions that seldom need the whole unembedding.

A full product at one normed residual, the anchor, names the best few rival tokens. Near it, the
rivals' logits are computed, and every other logit is bounded: with the unembedding centred and
whitened, token v's logit moves by c_v . y, where y is the whitened step from the anchor. The
first few coordinates are multiplied out, and Cauchy-Schwarz bounds the rest by |c_v| |y|. Tokens
whose coordinates are alike share one such bound, from the box that holds them.

In an accelerator's large batches, some text needs the full product at nearly every step. There the
bound is left out.

Here C counts rivals, F the texts of one full product, X a token's coordinates, Y the groups and
Z the tokens in a group.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware import sharding, tuning
from circuitjax.memory.search import streamed
from circuitjax.memory.search.criteria import Criterion, Goal, in_goal
from circuitjax.models import layers
from circuitjax.models.transformer import Transformer

RIVALS = 128
EXACT_DIRECTIONS = 15
GROUP_SIZE = 16

# The texts whose anchors one full product renews. It takes about as long for fewer.
_FEW_TEXTS = 8

# The bound is widened by this share, and by this many logits, to cover its own rounding.
_ROUNDING = 1e-3
_SAMPLED_TOKENS, _TOKENS_AT_ONCE = 16_384, 1024


class Bound(NamedTuple):
    """What bounds the logits near an anchor."""

    whiten: jax.Array  # [D, D]: from a step to y, dominant directions first.
    groups: jax.Array  # [Y, Z]: all tokens, and padding from V up.
    boxes: jax.Array  # [2 X, Y]: the most, then the least, of each group's coordinates.


class Vocabulary(NamedTuple):
    """The unembedding, prepared once for a model."""

    mean: jax.Array  # [D]: the mean row, which moves all logits alike.
    centred: jax.Array  # [V, D]
    bound: Bound | None


class Anchor(NamedTuple):
    """The last full product of each text."""

    normed: jax.Array  # [B, D]
    rows: jax.Array  # [B, n + C, D]: the centred rows of the goal's tokens, then of the rivals.
    rest: jax.Array  # [B, Y]: the pool of each group's other tokens.


def prepare(transformer: Transformer) -> Vocabulary:
    """Centres the unembedding. For a search that bounds the logits, it whitens and groups it."""
    mean_D, centred_VD = _centre(transformer.unembedding)
    if not transformer.tuning.search.bounds_logits:
        return Vocabulary(mean_D, centred_VD, None)
    # Any axes and positive scales give a true bound, so a sample of the tokens is enough. The floor
    # keeps flat directions from magnifying error.
    sample_VD = sharding.fetch(centred_VD)[:: -(-len(centred_VD) // _SAMPLED_TOKENS)]
    variances_D, axes_DD = (x[..., ::-1] for x in np.linalg.eigh(sample_VD.T @ sample_VD))
    scales_D = np.sqrt(np.maximum(variances_D, 1e-6 * variances_D[0] + 1e-30))
    tokens_VX, usual_X = sharding.fetch(_coordinates(centred_VD, axes_DD, scales_D))
    groups_YZ = _group(tokens_VX * usual_X)
    members_YZX = tokens_VX[groups_YZ % len(tokens_VX)]
    boxes_XY = np.hstack([members_YZX.max(1), members_YZX.min(1)]).T
    bound = Bound(*jax.device_put((axes_DD * scales_D, groups_YZ, boxes_XY)))
    return Vocabulary(mean_D, centred_VD, bound)


@jax.jit
def _centre(unembedding_VD: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean_D = unembedding_VD.mean(0)
    return mean_D, unembedding_VD - mean_D


@tuning.jit
def _coordinates(centred_VD: jax.Array, axes_DD: jax.Array, scales_D: jax.Array) -> tuple:
    """Each token's coordinates, and the sizes of a random step's."""
    whiten_DD = axes_DD / scales_D

    def of_token(row_D: jax.Array) -> jax.Array:
        return _shorten(layers.einsum("d,dx->x", row_D, whiten_DD))

    return jax.lax.map(of_token, centred_VD, batch_size=_TOKENS_AT_ONCE), _shorten(scales_D)


def _group(points_VX: np.ndarray) -> np.ndarray:
    """The leaves [Y, Z] of a k-d tree: each group is halved along its widest axis."""
    depth = ((len(points_VX) - 1) // GROUP_SIZE).bit_length()
    groups_YZ = np.arange(-(-len(points_VX) >> depth) << depth)[None]
    points_VX = points_VX[groups_YZ[0] % len(points_VX)]
    for _ in range(depth):
        widest_G1 = points_VX[groups_YZ].var(1).argmax(1, keepdims=True)
        order_YZ = points_VX[groups_YZ, widest_G1].argsort(1, kind="stable")
        groups_YZ = np.take_along_axis(groups_YZ, order_YZ, 1).reshape(2 * len(groups_YZ), -1)
    return groups_YZ.astype(np.int32)


def no_anchor(vocabulary: Vocabulary, goal: Goal) -> Anchor | None:
    """An anchor that decides nothing, until a full product replaces it. None with no bound."""
    if vocabulary.bound is None:
        return None
    vocab_size, width = vocabulary.centred.shape
    count, top_n = goal.tokens.shape
    shapes = (width,), (min(top_n + RIVALS, vocab_size), width), (len(vocabulary.bound.groups),)
    return Anchor(*(jnp.full((count, *x), jnp.nan, vocabulary.centred.dtype) for x in shapes))


def decide(
    transformer: Transformer,
    vocabulary: Vocabulary,
    criterion: Criterion,
    goal: Goal,
    anchor: Anchor | None,
    normed_BWD: jax.Array,
    undecided: Callable[[jax.Array, jax.Array], jax.Array],
) -> tuple[jax.Array, jax.Array, Anchor | None]:
    """Narrows the bounds on the slack [B, W] until `undecided(low, high)` names no trial.

    Returns both bounds, and the anchor after any full products that this took.
    """
    known = transformer, vocabulary, criterion
    if anchor is None:
        centred_BWV = layers.einsum("bwd,vd->bwv", normed_BWD, vocabulary.centred)
        logits_BWV = _final(transformer, vocabulary, normed_BWD, centred_BWV)
        slack_BW = criterion.exact_slack(goal, logits_BWV)
        return slack_BW, slack_BW, None

    def narrowed(state: tuple) -> tuple:
        low_BW, high_BW, anchor = state
        new_low_BW, new_high_BW = slack_range(*known, goal, anchor, normed_BWD)
        low_BW, high_BW = jnp.fmax(low_BW, new_low_BW), jnp.fmin(high_BW, new_high_BW)
        return low_BW, jnp.maximum(low_BW, high_BW), anchor  # Rounding could make the bounds cross.

    def anchored(state: tuple) -> tuple:
        """Moves some texts' anchors to their first undecided trials, which that decides."""
        low_BW, high_BW, anchor = state
        # Spare rows renew the anchors whose bounds are nearest to failing.
        urgency_BW = jnp.where(low_BW > 0, -low_BW, -jnp.inf)
        urgency_BW = jnp.where(undecided(low_BW, high_BW), jnp.inf, urgency_BW)
        texts_F = jnp.argsort(-urgency_BW.max(1))[: max(_FEW_TEXTS, len(low_BW) // 4)]
        at = texts_F, urgency_BW.argmax(1)[texts_F]
        own = jax.tree.map(lambda x_B: x_B[texts_F], goal)
        new, slack_F = anchor_at(*known, own, normed_BWD[at])
        moved_F = jnp.where(urgency_BW[at] > -jnp.inf, texts_F, len(low_BW))
        anchor = jax.tree.map(lambda x_B, x_F: x_B.at[moved_F].set(x_F, mode="drop"), anchor, new)
        low_BW, high_BW = (x_BW.at[at].set(slack_F) for x_BW in (low_BW, high_BW))
        state = low_BW, high_BW, anchor
        return narrowed(state) if low_BW.shape[1] > 1 else state

    endless_BW = jnp.full(normed_BWD.shape[:2], jnp.inf, normed_BWD.dtype)
    start = narrowed((-endless_BW, endless_BW, anchor))
    return jax.lax.while_loop(
        lambda state: sharding.max_over_replicas(undecided(*state[:2]).any()), anchored, start
    )


def slack_range(
    transformer: Transformer,
    vocabulary: Vocabulary,
    criterion: Criterion,
    goal: Goal,
    anchor: Anchor,
    normed_BWD: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """A lower and an upper bound [B, W] on the slack."""
    assert vocabulary.bound is not None
    centred_BWC = streamed.product(anchor.rows, normed_BWD)
    near_BWC = _final(transformer, vocabulary, normed_BWD, centred_BWC)
    own_BWC, rivals_BWC = jnp.split(near_BWC, [criterion.top_n], axis=-1)
    moved_BWD = normed_BWD - anchor.normed[:, None]
    step_BWD = layers.einsum("bwd,dx->bwx", moved_BWD, vocabulary.bound.whiten)
    step_BWX = _shorten(step_BWD).at[..., -1].multiply(1 + _ROUNDING)
    signed_BWX = jnp.concatenate([jnp.maximum(step_BWX, 0), jnp.minimum(step_BWX, 0)], axis=-1)
    rise_BWY = layers.einsum("bwx,xy->bwy", signed_BWX, vocabulary.bound.boxes) + _ROUNDING
    if transformer.config.logit_cap is not None:
        # A capped logit rises no faster than the raw one, but it may fall more slowly.
        rise_BWY = jnp.maximum(rise_BWY + (moved_BWD * vocabulary.mean).sum(-1, keepdims=True), 0)
    others_BW = criterion.pool(anchor.rest[:, None] + rise_BWY)
    least_BW = criterion.pool(rivals_BWC)
    most_BW = criterion.pool(jnp.stack([least_BW, others_BW], axis=-1))
    return criterion.slack(goal, own_BWC, most_BW), criterion.slack(goal, own_BWC, least_BW)


def anchor_at(
    transformer: Transformer,
    vocabulary: Vocabulary,
    criterion: Criterion,
    goal: Goal,
    normed_BD: jax.Array,
) -> tuple[Anchor, jax.Array]:
    """An anchor and the exact slack there [B], from one full product."""
    assert vocabulary.bound is not None
    centred_BV = streamed.product(vocabulary.centred, normed_BD)
    logits_BV = _final(transformer, vocabulary, normed_BD, centred_BV)
    count, vocab_size = logits_BV.shape
    others_BV = jnp.where(in_goal(goal, vocab_size), -jnp.inf, logits_BV)
    rivals_BC = jax.lax.top_k(others_BV, min(RIVALS, vocab_size - goal.tokens.shape[1]))[1]
    rows_BCD = vocabulary.centred[jnp.concatenate([goal.tokens, rivals_BC], axis=1)]
    rest_BV = others_BV.at[jnp.arange(count)[:, None], rivals_BC].set(-jnp.inf)
    rest_BYZ = jnp.take(rest_BV, vocabulary.bound.groups, axis=1, fill_value=-jnp.inf)
    slack_B = criterion.exact_slack(goal, logits_BV[:, None])[:, 0]
    return Anchor(normed_BD, rows_BCD, criterion.pool(rest_BYZ)), slack_B


def _shorten(white_D: jax.Array) -> jax.Array:
    """The first few coordinates, then the norm of the others."""
    exact, others = jnp.split(white_D, [min(EXACT_DIRECTIONS, white_D.shape[-1] // 2)], axis=-1)
    return jnp.concatenate([exact, jnp.linalg.norm(others, axis=-1, keepdims=True)], axis=-1)


def _final(
    transformer: Transformer, vocabulary: Vocabulary, normed_D: jax.Array, centred: jax.Array
) -> jax.Array:
    """The model's logits, up to a shift that no criterion sees. Only a soft-cap needs the mean."""
    cap = transformer.config.logit_cap
    if cap is None:
        return centred
    return layers.soft_cap(centred + (normed_D * vocabulary.mean).sum(-1, keepdims=True), cap)
