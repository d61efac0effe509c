"""The search of ACDC and of greedy pruning, on any graph: try to remove each entry of a mask."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.errors import InputError
from circuitjax.hardware import sharding, tuning
from circuitjax.passes.loop import Loop, State, Step
from circuitjax.passes.masked import BatchMetric, Masked, Receiver
from circuitjax.tasks.metrics import Logits

# The most candidates that one compiled call decides.
_CHUNK = 64


class RemovalTest(Protocol):
    """A pytree that decides which removals stand, for each of M circuits."""

    @property
    def metric(self) -> BatchMetric: ...

    def cost(self, logits: Logits) -> jax.Array: ...

    def allows(self, new_M: jax.Array, old_M: jax.Array) -> jax.Array: ...


class Removals(NamedTuple):
    """A search's result so far."""

    keep: Any  # [M, E]
    rise: Any  # [M, E]: how much the cost rose when each entry was tried.
    cost: Any  # [M]: the cost of each circuit.


def removal_loop(masked: Masked, rule: RemovalTest, receivers: Sequence[Receiver]) -> Loop:
    """Tries the receivers' entries in order. Its state has the fields of `Removals`."""
    chunks = [
        (r, r.entries[i : i + _CHUNK]) for r in receivers for i in range(0, len(r.entries), _CHUNK)
    ]
    n_layers, size = masked.net.config.n_layers, sum(len(each.entries) for each in receivers)
    work = np.cumsum([0, *(len(entries) * (n_layers - r.layer + 0.5) for r, entries in chunks)])

    def step_after(found: Removals, done: int) -> Step:
        return Step(work[done], lambda: found._asdict() | {"done": np.array(done)})

    def steps(saved: State | None) -> Iterator[Step]:
        keep_ME = np.ones((len(rule.metric.weights), size), bool)
        state, cost_M = _begin(masked, rule, keep_ME)
        if not np.isfinite(cost_M := sharding.fetch(cost_M)).all():
            raise InputError("The unmodified model's metric is not finite on these examples.")
        found, done = Removals(keep_ME, np.zeros(keep_ME.shape, cost_M.dtype), np.array(cost_M)), 0
        if saved:
            found, done = Removals(*(saved[name] for name in Removals._fields)), int(saved["done"])
        # The result stays on the devices. The host follows only which entries are kept.
        keep_ME, found = found.keep.copy(), sharding.replicate(sharding.mesh_of(masked.net), found)
        yield step_after(found, done)
        stale = 0  # The lowest layer at which `state` may not follow the present mask.
        for number, (receiver, entries) in enumerate(chunks[done:], done + 1):
            listed, stale = np.resize(entries, _CHUNK), int(min(stale, receiver.layer))
            if receiver.outgoing is not None and not keep_ME[:, receiver.outgoing].any():
                found, keep_ME[:, entries] = _drop(found, listed), False
            else:
                state, found, kept_ME = _decide(
                    masked, rule, state, found, listed, len(entries), stale, int(receiver.layer)
                )
                keep_ME[:, listed], stale = sharding.fetch(kept_ME), receiver.layer
            yield step_after(found, number)

    return Loop("search", "search", work[-1], None, steps)


@tuning.jit
def top_tokens(masked: Masked, keep_ME: jax.Array) -> jax.Array:
    """Each example's likeliest token [B] at its first answer position."""
    return masked(keep_ME)(None)[:, 0].argmax(-1)


@jax.jit
def _drop(found: Removals, entries: jax.Array) -> Removals:
    return found._replace(keep=found.keep.at[:, entries].set(False))


@tuning.jit
def _begin(masked: Masked, rule: RemovalTest, keep_ME: jax.Array) -> tuple[Any, jax.Array]:
    state, final_BAD = masked.rerun(masked.start(), keep_ME, jnp.array(0))
    return state, rule.cost(masked.logits(final_BAD))


@functools.partial(tuning.jit, donate_argnames="state")
def _decide(
    masked: Masked,
    rule: RemovalTest,
    state: Any,
    found: Removals,
    entries: jax.Array,
    count: jax.Array,
    first: jax.Array,
    layer: jax.Array,
) -> tuple[Any, Removals, jax.Array]:
    """Tries the first `count` entries. Returns the state, the result and which entries are kept.

    A trial spoils the state only from their layer up.
    """

    def step(i: jax.Array, carry: tuple[Any, Removals]) -> tuple[Any, Removals]:
        state, (keep_ME, rise_ME, old_M) = carry
        trial_ME = keep_ME.at[:, entries[i]].set(False)
        changed = jnp.where(i == 0, first, layer), jnp.where(i == 0, -1, entries[i])
        state, start = masked.skip_ahead(state, trial_ME, *changed)
        state, final_BAD = masked.rerun(state, trial_ME, start)
        new_M = rule.cost(masked.logits(final_BAD))
        gone_M = rule.allows(new_M, old_M)
        return state, Removals(
            keep_ME.at[:, entries[i]].set(~gone_M),
            rise_ME.at[:, entries[i]].set(new_M - old_M),
            jnp.where(gone_M, new_M, old_M),
        )

    state, found = jax.lax.fori_loop(0, count, step, (state, found))
    return state, found, found.keep[:, entries]
