"""Addition: "Compute: 47 + 63 =" is followed by " 110"."""

import random
from collections.abc import Iterator

from circuitjax.errors import InputError
from circuitjax.tasks.pairs import Pair
from circuitjax.tasks.problems import Problems, shuffled_product
from circuitjax.tasks.spans import PREFIX, Marked, Span, slot

MAX_DIGITS = 12

_TRIES = 200


def problems(rng: random.Random, digits: int) -> Problems:
    """Sums of two numbers. The corrupted prompt is another sum, and its answer the wrong one."""
    if digits > MAX_DIGITS:
        raise InputError(f"digits is {digits}; use 1 to {MAX_DIGITS}.")
    numbers = range(10 ** (digits - 1) if digits > 1 else 0, 10**digits)

    def candidates(a: int, b: int) -> Iterator[Pair]:
        for _ in range(_TRIES):
            c, d = rng.choice(numbers), rng.choice(numbers)
            yield Pair.of(_prompt(a, b), _prompt(c, d), f" {a + b}", f" {c + d}")

    pairs = (candidates(a, b) for a, b in shuffled_product(rng, numbers, numbers))
    return Problems(len(numbers) ** 2, enumerate(pairs, 1))


def _prompt(a: int, b: int) -> Marked:
    terms = slot("first", a), Span("plus", " + "), slot("second", b)
    return Marked((Span(PREFIX, "Compute: "), *terms, Span("equals", " =")))
