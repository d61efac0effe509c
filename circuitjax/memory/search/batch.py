"""A batch of texts on the device, and the steps of its search."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware import sharding, threads
from circuitjax.hardware.devices import Hardware
from circuitjax.memory import forward
from circuitjax.memory.edges import MemoryEdges
from circuitjax.memory.search import loops, plan, streamed, trials
from circuitjax.memory.search.criteria import Criterion, Goal
from circuitjax.memory.search.rivals import Vocabulary
from circuitjax.models.block import Block
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Transformer
from circuitjax.passes import batching
from circuitjax.tasks.tokens import bucket, padded


class Batch:
    """Texts that advance together, shared out among the replicas.

    Their masks [B, R, S] stay on the devices, where the steps change them.
    """

    def __init__(
        self,
        transformer: Transformer,
        vocabulary: Vocabulary,
        strategy: plan.Strategy,
        texts: Sequence[Tokens],
    ) -> None:
        self.config, self.strategy, self.texts = transformer.config, strategy, texts
        self.edges = MemoryEdges.of(self.config)
        self._transformer, self._vocabulary = transformer, vocabulary
        self._mesh = sharding.mesh_of(transformer)
        self._each = -(-len(texts) // self._mesh.shape[sharding.REPLICAS])
        self.keep = np.tile(self.edges.valid(), (len(texts), 1, 1))
        length = bucket(max(map(len, texts)))
        self._tokens = self._split(padded(texts, (len(texts), length)))
        self._threads = plan.threads(
            Hardware.of(self._mesh, transformer.tuning), self._each * length, len(texts)
        )
        share = -(-self._each // self._threads)
        self._n_trials = plan.trials(transformer.tuning.search, share, length)
        self._state = _blank(transformer, self._tokens)
        last_B = self._split(np.array([len(text) - 1 for text in texts], np.int32))
        goal, finite_B = _goal(transformer, self._trace(), last_B, strategy.criterion)
        self._texts = loops.Texts(last_B, goal)
        tokens_BC, self.loss_limit, self.finite = self._fetch(*goal, finite_B)
        self.predicted, self.top_logit = tokens_BC[:, 0], np.zeros(len(texts))

    @property
    def keep(self) -> np.ndarray:
        """A copy of the masks on the host. Assigning to it sends new masks to the devices."""
        return np.array(self._fetch(self._keep_BRS)[0])

    @keep.setter
    def keep(self, keep_BRS: np.ndarray) -> None:
        self._keep_BRS = self._split(keep_BRS)
        self._known_layers = 0  # How many of the first layers in `_state` follow these masks.
        self._below: tuple[int, list[tuple[loops.Texts, forward.Trace]]] | None = None

    def prune_receiver(self, receiver: int) -> None:
        """The fast path: decides all edges into a receiver, while later layers have all theirs."""
        index = receiver // self.edges.width
        if self._below is None or self._below[0] != index:
            self._below = None  # Frees the old senders first.
            self._below = index, self._by_thread((self._texts, self._trace(index)))
        self._known_layers = index
        stored, used = self._blocks
        views = trials.Views(stored[index], used[index], used[2:-1], used[-1]) if stored else None

        def prune(share: tuple[tuple[loops.Texts, forward.Trace], jax.Array]) -> jax.Array:
            (texts, state), keep_BRS = share
            return loops.prune_receiver(
                self._transformer,
                views,
                self._vocabulary,
                texts,
                state,
                keep_BRS,
                np.int32(receiver),
                self.strategy.criterion,
                self._n_trials,
            ).block_until_ready()

        shares = list(zip(self._below[1], self._by_thread(self._keep_BRS), strict=True))
        rows = [*threads.overlapped(prune, shares)]
        self._keep_BRS = _with_row(self._keep_BRS, np.int32(receiver), rows)

    def prune_listed(self, chunk_E2: np.ndarray, active_B: np.ndarray) -> None:
        """The general path: tries the candidates of a chunk that each active text still has."""
        self._below = None
        (kept_BE,) = self._fetch(_entries(self._keep_BRS, np.resize(chunk_E2, (plan.CHUNK, 2))))
        kept_BE = kept_BE[:, : len(chunk_E2)] & active_B[:, None]
        if not kept_BE.any():
            return
        listed_BE2 = np.zeros((len(kept_BE), plan.CHUNK, 2), np.int32)
        listed_BE2[:, : len(chunk_E2)] = chunk_E2[np.argsort(~kept_BE, axis=1, kind="stable")]
        self._keep_BRS = loops.prune_listed(
            self._transformer,
            self._texts,
            self._trace(),
            self._keep_BRS,
            self._split(listed_BE2),
            self._split(kept_BE.sum(1)),
            self.strategy.criterion,
            self.strategy.convention,
        )
        self._known_layers = 0

    def verify(self) -> tuple[np.ndarray, np.ndarray]:
        """Each graph's slack and top token [B], under the full masked pass. Sets `top_logit`."""
        self._below = None
        outcome = _outcome(self._transformer, self._trace(), self._texts, self.strategy.criterion)
        slack_B, top_B, self.top_logit = self._fetch(*outcome)
        return slack_B, top_B

    @functools.cached_property
    def _blocks(self) -> tuple[list[Block], list[Block]]:
        """Views of the layers, and the layers in the layout that suits a step's rows."""
        net, rows = self._transformer, self._n_trials * self._tokens.shape[1]
        form = jax.tree.structure(net.blocks)
        stored = [jax.tree.unflatten(form, x) for x in jax.device_put(net.views())]
        if rows < streamed.MANY_ROWS and streamed.copied_bytes(self.config, net.tuning.search):
            # Layer 0 receives nothing, so it needs no copy.
            return stored, [*stored[:1], *map(streamed.copy, stored[1:])]
        return stored, stored

    def _trace(self, stop: int | None = None) -> forward.Trace:
        """The whole masked pass, or with `stop` only the layers below it that are not yet known.

        It takes over the memory of the trace that the last call gave.
        """
        layers = (0, self.config.n_layers) if stop is None else (self._known_layers, stop)
        self._state = _rerun(
            self._transformer, self._state, self._keep_BRS, layers, self.strategy.convention
        )
        return self._state

    def _split(self, x_B: np.ndarray) -> jax.Array:
        """A copy on the devices. The last text is repeated until every replica has as many."""
        places = np.arange(self._each * self._mesh.shape[sharding.REPLICAS])
        return sharding.split(self._mesh, x_B[np.minimum(places, len(x_B) - 1)])

    def _by_thread(self, arrays_B: Any) -> list[Any]:
        """Each host thread's share of the texts' arrays, again with the last text repeated."""
        if self._threads == 1:
            return [arrays_B]
        places = np.arange(batching.round_up(len(self.texts), self._threads))
        shares = np.split(np.minimum(places, len(self.texts) - 1), self._threads)
        return [_take(arrays_B, share) for share in shares]

    def _fetch(self, *arrays: jax.Array) -> list[np.ndarray]:
        return [x_B[: len(self.texts)] for x_B in sharding.fetch(arrays)]


_blank = sharding.on_each_replica("tokens_T")(forward.blank)
_rerun = sharding.on_each_replica("before", "keep_RS", static=["convention"], donate=["before"])(
    forward.rerun
)


@functools.partial(jax.jit, donate_argnames="keep_BRS")
def _with_row(keep_BRS: jax.Array, receiver: jax.Array, rows_BS: Sequence[jax.Array]) -> jax.Array:
    return keep_BRS.at[:, receiver].set(jnp.concatenate(rows_BS)[: len(keep_BRS)])


@jax.jit
def _entries(keep_BRS: jax.Array, listed_E2: jax.Array) -> jax.Array:
    return keep_BRS[:, listed_E2[:, 0], listed_E2[:, 1]]


@jax.jit
def _take(arrays_B: Any, places: jax.Array) -> Any:
    return jax.tree.map(lambda x_B: x_B[places], arrays_B)


@sharding.on_each_replica("state", "last_B", static=["criterion"])
def _goal(
    transformer: Transformer, state: forward.Trace, last_B: jax.Array, criterion: Criterion
) -> tuple[Goal, jax.Array]:
    logits_BV = loops.last_logits(transformer, state, last_B)
    return criterion.goal(logits_BV), jnp.isfinite(logits_BV).all(-1)


@sharding.on_each_replica("state", "texts", static=["criterion"])
def _outcome(
    transformer: Transformer, state: forward.Trace, texts: loops.Texts, criterion: Criterion
) -> tuple[jax.Array, jax.Array, jax.Array]:
    logits_BV = loops.last_logits(transformer, state, texts.last)
    slack_B = criterion.exact_slack(texts.goal, logits_BV[:, None])[:, 0]
    return slack_B, logits_BV.argmax(-1), logits_BV.max(-1)
