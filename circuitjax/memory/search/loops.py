"""The compiled loops of the greedy search. Each decides a chunk of candidates for a batch."""

from typing import NamedTuple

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


class Texts(NamedTuple):
    """What the loops need to know of a batch."""

    last: jax.Array  # [B]: each text's last position. Pads follow it.
    goal: Goal


class _Walk(NamedTuple):
    """Each text's progress through one receiver's senders."""

    cursor: jax.Array  # [B]: the next sender.
    input: jax.Array  # [B, T, D]: the receiver's input, after the deletions so far.
    keep: jax.Array  # [B, S]
    slack: jax.Array  # [B]: an estimate of the slack now.
    effects: jax.Array  # [B, W]: what each of the next deletions added to it when tried, or NaN.
    anchor: Anchor | None


def last_logits(transformer: Transformer, state: Trace, last_B: jax.Array) -> jax.Array:
    """The logits [B, V] at each text's last position."""
    return transformer.logits(state.resid[jnp.arange(len(last_B)), -1, last_B])


def _guesses(walk: _Walk) -> jax.Array:
    """Which of the next candidates will probably be deleted: [B, W].

    One that was tried before should move the slack as it did then. Any other is expected to go,
    unless the two before it stay.
    """

    def guess(before: tuple, effect_B: jax.Array) -> tuple[tuple, jax.Array]:
        slack_B, second_last_B, last_B = before
        is_new_B, holds_B = jnp.isnan(effect_B), slack_B + effect_B > 0
        goes_B = jnp.where(is_new_B, second_last_B | last_B, holds_B)
        return (jnp.where(holds_B, slack_B + effect_B, slack_B), last_B, goes_B), goes_B

    recent_B2 = walk.cursor[:, None] - jnp.array([2, 1])
    went_B2 = (recent_B2 < 0) | ~jnp.take_along_axis(walk.keep, recent_B2, 1)
    return jax.lax.scan(guess, (walk.slack, *went_B2.T), walk.effects.T)[1].T


@on_each_replica("texts", "state", "keep_BRS", static=["criterion", "n_trials"])
def prune_receiver(
    transformer: Transformer,
    views: trials.Views | None,
    vocabulary: Vocabulary,
    texts: Texts,
    state: Trace,
    keep_BRS: jax.Array,
    receiver: jax.Array,
    criterion: Criterion,
    n_trials: int,
) -> jax.Array:
    """Decides every edge into one receiver, whose edges and all later layers' are still there.

    A step tries a window of candidates for each text, each as if those before it had gone as
    guessed. Decisions stand up to and including the first that goes the other way, so they are
    the sequential ones. Where `n_trials` cannot fill every window, the texts that lag come first.

    Returns the receiver's row of the mask [B, S].
    """
    edges = MemoryEdges.of(transformer.config)
    index, slot = jnp.divmod(receiver, edges.width)
    n_senders = index * edges.width
    resid_BTD, inputs_BRTD = forward.layer_inputs(edges, state, keep_BRS, index)
    final_residual = trials.final_residual(
        transformer, views, resid_BTD, inputs_BRTD, texts.last, index, slot
    )
    window = -(-n_trials // len(texts.last))
    text_B, place_W = jnp.arange(len(texts.last)), jnp.arange(window)

    def step(walk: _Walk) -> _Walk:
        sender_BW = walk.cursor[:, None] + place_W
        guess_BW = _guesses(walk)
        tried = jnp.divmod(jnp.argsort(sender_BW.ravel())[:n_trials], window)  # Texts and places.
        real_BW = jnp.zeros_like(guess_BW).at[tried].set(True) & (sender_BW < n_senders)
        sent_BWTD = state.sent[text_B[:, None], jnp.minimum(sender_BW, n_senders - 1)]
        earlier_BWW = guess_BW[:, None] & (place_W < place_W[:, None])
        if window > 1:
            gone_BWW = (earlier_BWW + jnp.eye(window)).astype(sent_BWTD.dtype)
            sent_BWTD = layers.einsum("bwx,bxtd->bwtd", gone_BWW, sent_BWTD)
        trial_BWTD = walk.input[:, None] - sent_BWTD
        normed_ND = transformer.final_norm(final_residual(trial_BWTD[tried], tried[0]))
        normed_BWD = jnp.full_like(trial_BWTD[:, :, 0], jnp.nan).at[tried].set(normed_ND)

        def standing(surprise_BW: jax.Array) -> jax.Array:
            """The candidates up to and including the first surprise."""
            return real_BW & (place_W <= jnp.where(surprise_BW, place_W, window).min(1)[:, None])

        def undecided(low_BW: jax.Array, high_BW: jax.Array) -> jax.Array:
            surprise_BW = jnp.where(guess_BW, high_BW <= 0, low_BW > 0)
            return standing(surprise_BW) & (low_BW <= 0) & (high_BW > 0)

        low_BW, high_BW, anchor = rivals.decide(
            transformer, vocabulary, criterion, texts.goal, walk.anchor, normed_BWD, undecided
        )
        holds_BW = low_BW > 0
        decided_BW = standing(holds_BW != guess_BW)
        deleted_BW, n_decided_B = decided_BW & holds_BW, decided_BW.sum(1)
        # Column 0 is the slack before the window. A trial's effect is its slack less that of the
        # trial it was built on, and the walk moves to the newest trial that stands as deleted.
        slacks_BW = jnp.hstack([walk.slack[:, None], high_BW])
        before_BW = jnp.where(earlier_BWW, place_W + 1, 0).max(2)
        effects_BW = high_BW - jnp.take_along_axis(slacks_BW, before_BW, 1)
        effects_BW = jnp.where(real_BW, effects_BW, walk.effects)
        newest_B = jnp.where(deleted_BW, place_W + 1, 0).max(1)
        moved_BTD = trial_BWTD[text_B, newest_B - 1]
        gone_at = text_B[:, None], jnp.where(deleted_BW, sender_BW, edges.size)
        return _Walk(
            cursor=walk.cursor + n_decided_B,
            input=jnp.where(newest_B[:, None, None] > 0, moved_BTD, walk.input),
            keep=walk.keep.at[gone_at].set(False, mode="drop"),
            slack=slacks_BW[text_B, newest_B],
            effects=jnp.take_along_axis(effects_BW, n_decided_B[:, None] + place_W, 1, "fill"),
            anchor=anchor,
        )

    unknown_BW = jnp.full((len(text_B), window), jnp.nan, resid_BTD.dtype)
    start = _Walk(
        cursor=0 * text_B,
        input=inputs_BRTD[:, slot],
        keep=keep_BRS[:, receiver],
        slack=unknown_BW[:, 0],
        effects=unknown_BW,
        # No anchor outlives its receiver, so a resumed search rounds as an unbroken one does.
        anchor=rivals.no_anchor(vocabulary, texts.goal),
    )
    end = jax.lax.while_loop(
        lambda walk: max_over_replicas((walk.cursor < n_senders).any()), step, start
    )
    return end.keep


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
        trial = forward.rerun(transformer, state, trial_BRS, (first, edges.n_layers), convention)
        logits_B1V = last_logits(transformer, trial, texts.last)[:, None]
        deleted_B = real_B & (criterion.exact_slack(texts.goal, logits_B1V)[:, 0] > 0)
        choose = jax.vmap(jnp.where)
        return jax.tree.map(lambda new, old: choose(deleted_B, new, old), (trial_BRS, trial), carry)

    return jax.lax.fori_loop(0, max_over_replicas(count_B.max()), step, (keep_BRS, state))[0]
