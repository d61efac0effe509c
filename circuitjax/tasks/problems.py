"""Numbered problems: the form in which generators and files both supply their pairs."""

import dataclasses
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from circuitjax.tasks.pairs import Pair


@dataclasses.dataclass(frozen=True)
class Problems:
    """Problems in the order in which to use them.

    Attributes:
      count: How many there are at most.
      numbered: Each problem's row number and its candidate pairs, of which the first that suits
        the tokenizer is used. Iterating over a faulty row's pairs raises `InvalidPairError`.
      metric: The metric that suits them.
      counterfactual: The kind of corruption, where there is a choice.
      has_spans: False if no pair names its spans.
      answers_are_ids: Whether any answer is given as token ids.
    """

    count: int
    numbered: Iterable[tuple[int, Iterable[Pair]]]
    metric: str = "logit_diff"
    counterfactual: str | None = None
    has_spans: bool = True
    answers_are_ids: bool = False


def shuffled_product(rng: random.Random, *axes: Sequence[Any]) -> Iterator[list[Any]]:
    """Every combination once, in random order, without ever listing them all.

    >>> sorted(shuffled_product(random.Random(0), "ab", [1, 2]))
    [['a', 1], ['a', 2], ['b', 1], ['b', 2]]
    """
    total = math.prod(map(len, axes))
    moved: dict[int, int] = {}  # A Fisher-Yates shuffle that stores only the entries it moved.
    for done in range(total):
        pick = rng.randrange(done, total)
        index = moved.get(pick, pick)
        moved[pick] = moved.get(done, done)
        combination = []
        for axis in axes:
            index, place = divmod(index, len(axis))
            combination.append(axis[place])
        yield combination
