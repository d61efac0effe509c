"""Indirect object identification: "When Mary and John went to the park, John gave a book to"."""

import collections
import itertools
import math
import random
import re

from circuitjax.errors import InputError
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.tasks.pairs import Pair, continuation
from circuitjax.tasks.problems import Problems, shuffled_product
from circuitjax.tasks.spans import PREFIX, Marked, Span, slot

COUNTERFACTUALS = ("s2_io_flip", "abc")

_TEMPLATES = (
    "When {first} and {second} went to the {place}, {giver} gave a {thing} to",
    "After {first} and {second} arrived at the {place}, {giver} handed a {thing} to",
    "While {first} and {second} were waiting at the {place}, {giver} passed a {thing} to",
    "As {first} and {second} walked into the {place}, {giver} offered a {thing} to",
    "Before {first} and {second} left the {place}, {giver} gave a {thing} to",
    "Once {first} and {second} had reached the {place}, {giver} handed a {thing} to",
    "Yesterday {first} and {second} met at the {place}. {giver} gave a {thing} to",
    "Later, {first} and {second} stopped at the {place}, and {giver} lent a {thing} to",
)
NAMES = """
    Adam Alan Alex Alice Amy Andrew Anna Anne Ben Bill Bob Brian Carl Charles Chris Claire Dan
    Daniel David Edward Emily Emma Eric Frank George Grace Harry Helen Henry Jack James Jane Jason
    Jean Jim Joe John Joseph Julia Karen Kate Kevin Laura Linda Lisa Lucy Luke Maria Mark Martin
    Mary Matt Michael Mike Nancy Nick Paul Peter Rachel Robert Rose Ruth Ryan Sam Sarah Scott
    Simon Steve Susan Thomas Tim Tom
"""
_PLACES = "store park school office station market library hospital garden beach museum hotel"
_THINGS = "book drink ring key letter ticket ball snack pen bag map gift"


def problems(
    tokenizer: Tokenizer, rng: random.Random, counterfactual: str | None = None, seed: int = 0
) -> Problems:
    """ABBA and BABA in turn. In the corrupted prompt the other person is the giver.

    Under `abc` it has three other names instead. `seed` draws them, so that `rng` gives the same
    clean prompts under both counterfactuals.
    """
    people, is_abc = names(tokenizer), counterfactual == "abc"
    if is_abc and len(people) < 5:
        raise InputError("The counterfactual abc needs five names of one length in tokens.")
    abc_rng = random.Random(f"ioi abc {seed}")
    couples = list(itertools.combinations(people, 2))
    axes = (_TEMPLATES, couples, (1, -1), _PLACES.split(), _THINGS.split())

    def pair(index: int, template: str, couple: tuple[str, str], order: int, *scene: str) -> Pair:
        first, second = couple[::order]
        receiver, giver = (second, first) if index % 2 else (first, second)
        others = [first, second, receiver]
        if is_abc:
            others = abc_rng.sample([name for name in people if name not in couple], 3)
        parts = re.split("{first}|{second}|{giver}", template)
        fixed = [part.format(place=scene[0], thing=scene[1]) for part in parts]
        clean, corrupted = (
            marked(fixed, each, is_io_first=receiver == first)
            for each in ([first, second, giver], others)
        )
        return Pair.of(clean, corrupted, f" {receiver}", f" {giver}", (f" {first}", f" {second}"))

    pairs = ([pair(index, *parts)] for index, parts in enumerate(shuffled_product(rng, *axes)))
    count = math.prod(map(len, axes))
    return Problems(count, enumerate(pairs, 1), counterfactual="abc" if is_abc else None)


def marked(fixed: list[str], people: list[str], *, is_io_first: bool) -> Marked:
    """Three names among four fixed texts, with the spans of Wang et al. (2023)."""
    first, second = ("IO", "S1") if is_io_first else ("S1", "IO")
    spans = (
        *(Span(PREFIX, fixed[0]), slot(first, people[0])),
        *(Span("and", fixed[1]), slot(second, people[1])),
        *(Span("scene", fixed[2]), slot("S2", people[2])),
        Span("action", fixed[3]),
    )
    return Marked(spans, followed="S1")


def names(tokenizer: Tokenizer) -> list[str]:
    """The names of one token or, if those are few, the names of the commonest length."""
    by_length = collections.defaultdict(list)
    for name in NAMES.split():
        by_length[len(continuation(tokenizer, f" {name}"))].append(name)
    return by_length[1] if len(by_length[1]) >= 10 else max(by_length.values(), key=len)
