"""Multiple-choice questions: their layout, and their counterfactuals under MIB's names."""

import random
import string
from collections.abc import Iterator, Sequence

from circuitjax.tasks.pairs import InvalidPairError, Pair
from circuitjax.tasks.spans import PREFIX, Marked, Span

DEFAULT = "answerPosition"
COUNTERFACTUALS = (DEFAULT, "symbol", "randomLetter", "answerPosition_randomLetter")
MAX_CHOICES = 13  # `randomLetter` needs as many letters again.

_SHUFFLES = 20


def candidates(
    question: str, choices: Sequence[str], answer: int, counterfactual: str, rng: random.Random
) -> Iterator[Pair]:
    r"""Pairs for one question. The wrong answer is the corrupted prompt's right one.

    >>> pair = next(candidates("Snow?", ["red", "white"], 1, "answerPosition", random.Random(0)))
    >>> pair.corrupted, pair.correct, pair.incorrect
    ('Question: Snow?\nA. white\nB. red\nAnswer:', ' B', ' A')
    """
    count = len(choices)
    if not 2 <= count <= MAX_CHOICES:
        raise InvalidPairError(f"the number of choices is {count}; use 2 to {MAX_CHOICES}")
    if choices.count(choices[answer]) > 1:
        raise InvalidPairError(f"the right choice, {choices[answer]!r:.60}, occurs twice")
    letters = list(string.ascii_uppercase[:count])
    clean, labels = _prompt(question, letters, choices, answer), tuple(f" {c}" for c in letters)
    moves_answer = counterfactual.startswith("answerPosition")
    for order in _orders(count, answer, rng) if moves_answer else [list(range(count))]:
        symbols = letters
        if counterfactual == "symbol":
            symbols = [str(place + 1) for place in range(count)]
        elif counterfactual.endswith("randomLetter"):
            symbols = rng.sample(string.ascii_uppercase[count:], count)
        corrupted = _prompt(question, symbols, [choices[index] for index in order], answer)
        yield Pair.of(clean, corrupted, labels[answer], f" {symbols[order.index(answer)]}", labels)


def _orders(count: int, answer: int, rng: random.Random) -> Iterator[list[int]]:
    """Orders of the choices that move the answer: first swaps of two, and then shuffles."""
    for other in rng.sample([index for index in range(count) if index != answer], count - 1):
        order = list(range(count))
        order[answer], order[other] = other, answer
        yield order
    for _ in range(_SHUFFLES):
        order = rng.sample(range(count), count)
        if order[answer] != answer:
            yield order


def _prompt(question: str, symbols: Sequence[str], choices: Sequence[str], answer: int) -> Marked:
    lines = [(symbol, f". {choice}\n") for symbol, choice in zip(symbols, choices, strict=True)]
    return marked("Question:", f" {question}\n", lines, "Answer:", answer)


def marked(
    prefix: str, question: str, lines: Sequence[tuple[str, str]], cue: str, answer: int
) -> Marked:
    """A question's spans. Each line is a label, and the rest of its choice's line.

    `answer` is the clean prompt's right line. A corrupted prompt's lines take the same names.
    """
    spans = [Span(PREFIX, prefix), Span("question", question)]
    for place, (label, choice) in enumerate(lines):
        role = "correct" if place == answer else f"wrong{place + (place < answer)}"
        spans += [Span(f"{role}_label", label), Span(f"{role}_choice", choice)]
    return Marked((*spans, Span("cue", cue)))
