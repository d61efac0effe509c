"""Samples as token ids, and the choice of those that the model gets right."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware import sharding, tuning
from circuitjax.memory.edges import PRESETS, Convention
from circuitjax.memory.masking import empty_graph_token
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Transformer
from circuitjax.passes import batching
from circuitjax.tasks.tokens import padded

_BATCH = 16


class Sample(NamedTuple):
    """A sample's three texts."""

    original: Tokens
    background: Tokens
    self_: Tokens


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A sample before the model has seen it.

    Attributes:
      answer: The right next token; None if any will do.
      labels: The tokens that fit the task's pattern, right or wrong; None if it has none.
      group: Groups get equal shares of the samples, as far as they can fill them.
    """

    sample: Sample
    answer: int | None = None
    labels: frozenset[int] | None = None
    group: str = ""

    def error(self, token: int) -> str | None:
        """The kind of error that predicting `token` is, or None if it is right."""
        if self.answer in (None, token):
            return None
        if self.labels is None:
            return "wrong token"
        return "wrong label" if token in self.labels else "not a label"


@dataclasses.dataclass(frozen=True)
class Selection:
    """The right samples, each wrong one's kind of error and original, and the number tried.

    Attributes:
      weak: How many right ones keep their token with every edge deleted, whether used or dropped.
    """

    right: list[Sample]
    wrong: list[tuple[str, Tokens]]
    tried: int
    weak: int = 0


def select(
    model: Model,
    candidates: Sequence[Candidate],
    num_right: int,
    num_wrong: int,
    convention: Convention = PRESETS["paper"],
    drop_weak: bool = False,
) -> Selection:
    """Tries candidates in order, until each group could fill its share or none is left."""
    groups: dict[str, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(candidate.group, []).append(candidate)
    right: list[Sample] = []
    wrong: dict[str, list[Tokens]] = collections.defaultdict(list)
    tried = weak = 0
    turns = collections.deque(_judged(model, group) for group in groups.values())
    while turns and len(right) < num_right:
        stream = turns.popleft()
        for candidate, token in stream:
            tried, sample = tried + 1, candidate.sample
            if kind := candidate.error(token):
                wrong[kind].append(sample.original)
                continue
            is_weak = empty_graph_token(model, sample.original, convention) == token
            weak += is_weak
            if not (is_weak and drop_weak):
                right.append(sample)
                turns.append(stream)
                break
    errors = [(kind, text) for kind, texts in sorted(wrong.items()) for text in texts[:num_wrong]]
    return Selection(right, errors, tried, weak)


def best_two(model: Model, texts: Sequence[Tokens]) -> np.ndarray:
    """The model's two likeliest next tokens [texts, 2]."""
    found = []
    for chunk in batching.chunks(texts, _BATCH):
        length = batching.round_up(max(map(len, chunk)), 16)
        last_B = padded([[len(text) - 1 for text in chunk]], (1, _BATCH))[0]
        top_B2 = _best_two(model.transformer, padded(chunk, (_BATCH, length)), last_B)
        found.append(sharding.fetch(top_B2)[: len(chunk)])
    return np.concatenate(found)


def _judged(model: Model, candidates: Sequence[Candidate]) -> Iterator[tuple[Candidate, int]]:
    """Each candidate with the model's next token."""
    for chunk in batching.chunks(candidates, _BATCH):
        tokens = best_two(model, [candidate.sample.original for candidate in chunk])[:, 0].tolist()
        yield from zip(chunk, tokens, strict=True)


@tuning.jit
def _best_two(net: Transformer, tokens_BT: jax.Array, last_B: jax.Array) -> jax.Array:
    resid_BTD = net.stream(tokens_BT)
    return jax.lax.top_k(net.logits(resid_BTD[jnp.arange(len(last_B)), last_B]), 2)[1]
