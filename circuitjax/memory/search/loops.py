"""The compiled loops of the greedy search. Each decides a chunk of candidates for a batch."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.hardware.sharding import max_over_replicas, on_each_replica
from circuitjax.memory import forward
from circuitjax.memory.edges import Convention, MemoryEdges
from circuitjax.memory.forward import Trace
from circuitjax.memory.search import rivals, trials
from circuitjax.memory.search.criteria import Criterion, Goal
from circuitjax.memory.search.rivals import Anchor, Vocabulary
from circuitjax.models import layers
from circuitjax.models.transformer import Transformer

# Where few texts need all their logits, the product has this many rows.
_FEW_ROWS = 8


class Texts(NamedTuple):
    """What the loops need to know of a batch."""

    last: jax.Array  # [B]: each text's last position. Pads follow it.
    goal: Goal


class _Walk(NamedTuple):
    """Each text's progress through one receiver's senders."""

    cursor: jax.Array  # [B]: the next sender.
    input: jax.Array  # [B, T, D]: the receiver's input, after the deletions so far.
    keep: jax.Array  # [B, S]
    anchor: Anchor | None
    steps: jax.Array
    full_products: jax.Array


def last_logits(transformer: Transformer, state: Trace, last_B: jax.Array) -> jax.Array:
    """The logits [B, V] at each text's last position."""
    return transformer.logits(state.resid[jnp.arange(len(last_B)), -1, last_B])


@on_each_replica("texts", "state", "keep_BRS", static=["criterion", "window"])
def prune_receiver(
    transformer: Transformer,
    copies: trials.Copies | None,
    vocabulary: Vocabulary,
    texts: Texts,
    state: Trace,
    keep_BRS: jax.Array,
    receiver: jax.Array,
    criterion: Criterion,
    window: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Decides every edge into one receiver, whose edges and all later layers' are still there.

    A step tries a window of candidates for each text, each as if those before it had gone as
    guessed. Decisions stand up to and including the first that goes the other way, so they are
    the sequential ones. The guess is deletion, except after two edges in a row were kept.

    Returns the receiver's row of the mask [B, S], and the steps and full products made [1].
    """
    edges = MemoryEdges.of(transformer.config)
    index, slot = jnp.divmod(receiver, edges.width)
    n_senders = index * edges.width
    resid_BTD, inputs_BRTD = forward.layer_inputs(edges, state, keep_BRS, index)
    final_residual = trials.final_residual(
        transformer, copies, resid_BTD, inputs_BRTD, texts.last, index, slot
    )
    text_B, place_W = jnp.arange(len(texts.last)), jnp.arange(window)

    def step(walk: _Walk) -> _Walk:
        sender_BW = walk.cursor[:, None] + place_W
        real_BW = sender_BW < n_senders
        before_B2 = jnp.maximum(walk.cursor[:, None] - jnp.array([1, 2]), 0)
        recent_B2 = walk.keep[text_B[:, None], before_B2]
        guess_B1 = (~recent_B2.all(1) | (walk.cursor < 2))[:, None]
        sent_BWTD = state.sent[text_B[:, None], jnp.minimum(sender_BW, n_senders - 1)]
        if window > 1:
            gone_BWW = jnp.where(guess_B1[..., None], jnp.tri(window), jnp.eye(window))
            sent_BWTD = layers.einsum("bwx,bxtd->bwtd", gone_BWW.astype(sent_BWTD.dtype), sent_BWTD)
        trial_BWTD = walk.input[:, None] - sent_BWTD
        normed_BWD = transformer.final_norm(final_residual(trial_BWTD))

        def standing(surprise_BW: jax.Array) -> jax.Array:
            """The candidates up to and including the first surprise."""
            return real_BW & (place_W <= jnp.where(surprise_BW, place_W, window).min(1)[:, None])

        def newest(deleted_BW: jax.Array) -> jax.Array:
            return jnp.where(deleted_BW, place_W, 0).max(1)

        def in_full(holds_BW: jax.Array, own: Any = slice(None)) -> tuple[jax.Array, Any]:
            """Exact decisions and new anchors, for the texts that `own` picks."""
            goal = jax.tree.map(lambda x_B: x_B[own], texts.goal)
            slack_BW, logits_BWV = rivals.full_product(
                transformer, vocabulary, criterion, goal, normed_BWD[own]
            )
            holds_BW = holds_BW.at[own].set(slack_BW > 0)
            if walk.anchor is None:
                return holds_BW, None
            at = jnp.arange(len(slack_BW)), newest(holds_BW & standing(holds_BW != guess_B1))[own]
            new = rivals.anchor_at(vocabulary, criterion, goal, normed_BWD[own][at], logits_BWV[at])
            return holds_BW, jax.tree.map(lambda x_B, x: x_B.at[own].set(x), walk.anchor, new)

        if walk.anchor is None:
            unsure, (holds_BW, anchor) = jnp.array(True), in_full(real_BW)
        else:
            low_BW, high_BW = rivals.slack_range(
                transformer, vocabulary, criterion, texts.goal, walk.anchor, normed_BWD
            )
            holds_BW, fails_BW = low_BW > 0, high_BW <= 0
            open_BW = standing(jnp.where(guess_B1, fails_BW, holds_BW)) & ~holds_BW & ~fails_BW
            # No anchor outlives its receiver, so a resumed search rounds as an unbroken one does.
            open_B = open_BW.any(1) | (walk.steps == 0)
            count, few = max_over_replicas(open_B.sum()), max(1, _FEW_ROWS // window)
            # Spare rows renew the anchors whose bounds are nearest to failing.
            near_B = jnp.where(real_BW & holds_BW, low_BW, jnp.inf).min(1)
            chosen = jnp.argsort(jnp.where(open_B, -jnp.inf, near_B))[:few]
            ways: list[Any] = [
                lambda holds_BW: (holds_BW, walk.anchor),
                functools.partial(in_full, own=chosen),
            ]
            ways += [in_full] if few < len(text_B) else []
            unsure = count > 0
            holds_BW, anchor = jax.lax.switch(1 * unsure + (count > few), ways, holds_BW)

        decided_BW = standing(holds_BW != guess_B1)
        deleted_BW = decided_BW & holds_BW
        moved_BTD = trial_BWTD[text_B, newest(deleted_BW)]
        gone_at = text_B[:, None], jnp.where(deleted_BW, sender_BW, edges.size)
        return _Walk(
            cursor=walk.cursor + decided_BW.sum(1),
            input=jnp.where(deleted_BW.any(1)[:, None, None], moved_BTD, walk.input),
            keep=walk.keep.at[gone_at].set(False, mode="drop"),
            anchor=anchor,
            steps=walk.steps + 1,
            full_products=walk.full_products + unsure,
        )

    anchor, zero = rivals.no_anchor(vocabulary, texts.goal), jnp.zeros((), int)
    start = _Walk(0 * text_B, inputs_BRTD[:, slot], keep_BRS[:, receiver], anchor, zero, zero)
    end = jax.lax.while_loop(
        lambda walk: max_over_replicas((walk.cursor < n_senders).any()), step, start
    )
    return end.keep, end.steps[None], end.full_products[None]


@on_each_replica(
    "texts", "state", "keep_BRS", "listed_BE2", "count_B", static=["criterion", "convention"]
)
def prune_listed(
    transformer: Transformer,
    texts: Texts,
    state: Trace,
    keep_BRS: jax.Array,
    listed_BE2: jax.Array,
    count_B: jax.Array,
    criterion: Criterion,
    convention: Convention,
) -> jax.Array:
    """Decides the first `count_B` of each text's (receiver, sender) pairs, in any graph.

    Each candidate runs the masked pass from its receiver's layer up. Returns the new masks.
    """
    edges = MemoryEdges.of(transformer.config)
    text_B = jnp.arange(len(count_B))

    def step(i: jax.Array, carry: tuple[jax.Array, Trace]) -> tuple[jax.Array, Trace]:
        keep_BRS, state = carry
        real_B, (receiver_B, sender_B) = i < count_B, listed_BE2[:, i].T
        first = -max_over_replicas(-jnp.where(real_B, receiver_B, edges.size).min()) // edges.width
        trial_BRS = keep_BRS.at[text_B, receiver_B, sender_B].set(False)
        trial = forward.rerun(transformer, state, trial_BRS, first, convention)
        logits_B1V = last_logits(transformer, trial, texts.last)[:, None]
        deleted_B = real_B & (criterion.exact_slack(texts.goal, logits_B1V)[:, 0] > 0)
        choose = jax.vmap(jnp.where)
        return jax.tree.map(lambda new, old: choose(deleted_B, new, old), (trial_BRS, trial), carry)

    return jax.lax.fori_loop(0, max_over_replicas(count_B.max()), step, (keep_BRS, state))[0]
