"""Induction: "Today Anna Baker met Tom Hughes. Then Anna" must go on with " Baker"."""

import itertools
import math
import random

from circuitjax.models.tokenizer import Tokenizer
from circuitjax.tasks.builtin import ioi
from circuitjax.tasks.pairs import Pair, continuation
from circuitjax.tasks.problems import Problems, shuffled_product
from circuitjax.tasks.spans import PREFIX, Marked, Span, slot

_TEMPLATES = (
    "Today {} met {}. Then {}",
    "Yesterday {} called {}, and {}",
    "Both {} and {} came, but {}",
    "When {} saw {}, {}",
)
_SURNAMES = """
    Baker Bell Brooks Burns Carter Cole Cook Cooper Cox Fisher Ford Foster Fox Gray Green Hall Hill
    Hughes Hunt King Lane Long Mills Moore Page Parker Porter Price Reed Stone Turner Ward Wells
    West Wood Young
"""


def problems(tokenizer: Tokenizer, rng: random.Random) -> Problems:
    """A B ... A, where A is a given name and B a surname. The corruption replaces the first A.

    The wrong answer is the other person's surname. The repeated person is first and second in turn.
    """
    names = ioi.names(tokenizer)
    surnames = [name for name in _SURNAMES.split() if len(continuation(tokenizer, f" {name}")) == 1]
    surnames = surnames if len(surnames) >= 10 else _SURNAMES.split()
    axes = _TEMPLATES, [*itertools.permutations(names, 2)], [*itertools.permutations(surnames, 2)]

    def pair(index: int, template: str, given: tuple[str, str], family: tuple[str, str]) -> Pair:
        stranger = rng.choice([name for name in names if name not in given])

        def prompt(first_mention: str) -> Marked:
            repeated = slot("A1", first_mention), slot("B", f" {family[0]}")
            other = slot("other_A", given[1]), slot("other_B", f" {family[1]}")
            first, second = (other, repeated) if index % 2 else (repeated, other)
            start, verb, then, _ = template.split("{}")
            people = *first, Span("verb", verb), *second
            return Marked((Span(PREFIX, start), *people, Span("then", then), slot("A2", given[0])))

        right, wrong = (f" {name}" for name in family)
        return Pair.of(prompt(given[0]), prompt(stranger), right, wrong, (right, wrong))

    pairs = ([pair(index, *parts)] for index, parts in enumerate(shuffled_product(rng, *axes)))
    return Problems(math.prod(map(len, axes)), enumerate(pairs, 1))
