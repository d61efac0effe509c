"""A search's settings, the order of its candidates, its batches and its cost."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from circuitjax.hardware.devices import Hardware, MemoryEstimate
from circuitjax.hardware.tuning import SearchTuning
from circuitjax.memory.edges import Convention, MemoryEdges
from circuitjax.memory.search import streamed
from circuitjax.memory.search.criteria import Criterion
from circuitjax.models import cost
from circuitjax.parts.config import Config
from circuitjax.parts.sublayers import sublayers
from circuitjax.tasks.tokens import bucket

# The candidates that one call of the general loop decides.
CHUNK = 256


@dataclasses.dataclass(frozen=True)
class Strategy:
    """Everything that defines a text's graph. `prune` describes the fields."""

    convention: Convention = dataclasses.field(default_factory=Convention)
    criterion: Criterion = dataclasses.field(default_factory=Criterion)
    order: str = "breadth1"
    repeat: bool = False
    seed: int = 0

    @property
    def is_upward(self) -> bool:
        """Whether the first pass finishes each layer before the next one up: the fast path."""
        return self.order in ("breadth1", "breadth2")

    def settings(self) -> dict[str, Any]:
        """The strategy as JSON values, under the names of `prune`'s arguments."""
        return dataclasses.asdict(self.convention) | {
            "criterion": self.criterion.kind,
            "top_n": self.criterion.top_n,
            "loss_bound": self.criterion.loss_bound,
            "order": self.order,
            "repeat": self.repeat,
            "seed": self.seed,
        }

    def receivers(self, edges: MemoryEdges) -> np.ndarray:
        """The receivers, in a breadth-first order."""
        by_layer = np.arange(edges.width, edges.size).reshape(-1, edges.width)
        if self.order == "breadth2":
            return by_layer[:, ::-1].ravel()
        if self.order == "breadth3":
            return by_layer.ravel()[::-1]
        if self.order == "breadth4":
            return np.random.default_rng(self.seed).permutation(by_layer.ravel())
        return by_layer.ravel()

    def candidates(self, edges: MemoryEdges) -> np.ndarray:
        """Every (receiver, sender) in order: [E, 2]."""
        if self.order == "depth":
            return np.argwhere(edges.valid().T)[:, ::-1]
        receivers = self.receivers(edges)
        place, sender = np.nonzero(edges.valid()[receivers])
        return np.stack([receivers[place], sender], axis=1)


def chunks(candidates_E2: np.ndarray, fast: bool) -> list[np.ndarray]:
    """The candidates of each compiled call: on the fast path, one receiver's."""
    if fast:
        return np.split(candidates_E2, np.flatnonzero(np.diff(candidates_E2[:, 0])) + 1)
    return np.split(candidates_E2, range(CHUNK, len(candidates_E2), CHUNK))


def fit(config: Config, hardware: Hardware, padded: int, size: int | None) -> MemoryEstimate:
    """The texts of one length that a replica takes. Refuses what would not fit."""
    token_bytes = 4 * MemoryEdges.of(config).size * config.d_model
    tuned = hardware.tuning.search
    max_rows = min(tuned.max_rows, tuned.max_sender_bytes // token_bytes)
    layers = cost.layer_bytes(config, hardware.shards) * 3
    table = 4 * config.vocab_size * config.d_model / hardware.shards
    # The vocabulary is prepared, and its temporary arrays freed, before any layer is copied.
    extra = max(2 * table, streamed.copied_bytes(config, tuned))
    wanted = MemoryEstimate(
        f"texts of {padded} tokens",
        min(tuned.max_texts, max_rows // padded),
        cost.weight_bytes(config, "float32", hardware.shards),
        layers + table + extra,
        padded * (2 * token_bytes + 16 * config.n_heads * (config.d_mlp + padded))
        + 16 * config.vocab_size,
    )
    return hardware.fit(wanted, size)


def batches(
    config: Config, hardware: Hardware, lengths: Sequence[int], size: int | None = None
) -> list[list[int]]:
    """The indices of texts that advance together, longest first."""

    @functools.cache
    def most(padded: int) -> int:
        share = fit(config, hardware, padded, size and min(size, len(lengths))).batch
        return size or share * hardware.replicas

    groups: list[list[int]] = []
    padded = 0
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        count = len(groups[-1]) if groups else 0
        is_free = (count // hardware.replicas + 1) * padded <= hardware.tuning.search.free_rows
        if groups and (bucket(lengths[index]) == padded or is_free) and count < most(padded):
            groups[-1].append(index)
        else:
            groups.append([index])
            padded = bucket(lengths[index])
            most(padded)
    return groups


def threads(hardware: Hardware, rows: int, texts: int) -> int:
    """How many host threads share a batch's texts. A CPU's cores wait less on separate loops."""
    is_large = rows >= 2 * hardware.tuning.search.free_rows
    return min(hardware.host_threads, texts) if is_large else 1


def trials(tuned: SearchTuning, texts: int, length: int) -> int:
    """How many candidates a step tries in all, for that many texts of one length."""
    return min(max(tuned.free_rows // length, texts), texts * tuned.max_window)


def candidate_flops(config: Config, receivers: np.ndarray, length: int, fast: bool) -> np.ndarray:
    """The arithmetic with weights for one candidate into each of `receivers`, on one text."""
    edges = MemoryEdges.of(config)
    index, slot = np.divmod(receivers, edges.width)
    above = config.n_layers - 1 - index
    head = 2.0 * config.d_model * config.d_head  # One projection of one head.
    q_and_out, k_and_v = 2 * config.n_heads * head, 2 * config.n_kv_heads * head
    mlp = sublayers(config)[1].flops
    if not fast:
        inputs = 2.0 * edges.width * edges.size * config.d_model
        senders = q_and_out + mlp * (1 if config.parallel else config.n_heads + 1)
        layers = (above + 1) * (inputs + 4 * q_and_out + mlp) + above * senders
        return length * layers + 2.0 * config.d_model * config.vocab_size
    has_head, has_mlp = slot != config.n_heads, slot >= config.n_heads
    own = np.where(has_head, 4 * head * length, 0)
    own += np.where(has_mlp, mlp * np.where(above, length, 1), 0)
    between = np.maximum(above - 1, 0) * length * (q_and_out + k_and_v + mlp)
    last = np.where(above, length * k_and_v + q_and_out + mlp, 0)
    return own + between + last


def pass_flops(config: Config, strategy: Strategy, lengths: Sequence[int]) -> float:
    """The arithmetic that a first pass needs for texts of these lengths, with nothing wasted."""
    edges = MemoryEdges.of(config)
    receivers = strategy.receivers(edges)
    senders = receivers // edges.width * edges.width
    return sum(
        float(count * senders @ candidate_flops(config, receivers, length, strategy.is_upward))
        for length, count in zip(*np.unique(lengths, return_counts=True), strict=True)
    )


def shares(config: Config, parts: Sequence[np.ndarray], length: int, fast: bool) -> np.ndarray:
    """The share of a pass's work that is done after each of its chunks."""
    floor = cost.token_flops(config) / config.n_layers  # A step's own cost: about a layer's.
    work = [(candidate_flops(config, part[:, 0], length, fast) + floor).sum() for part in parts]
    return np.cumsum(work) / sum(work)
