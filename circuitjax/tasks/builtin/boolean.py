"""Boolean expressions: "Evaluate: true and (false or true) =" is followed by " true"."""

import dataclasses
import itertools
import random
from collections.abc import Iterator

from circuitjax.models.tokenizer import Tokenizer
from circuitjax.tasks.pairs import Pair, continuation
from circuitjax.tasks.problems import Problems
from circuitjax.tasks.spans import PREFIX, Marked, Span, slot

_LABELS = (" false", " true")
_OPERATORS = (2, 6)
_NOT_RATE = 0.2
_COUNT = 1_000_000  # There are far more; this many can be drawn without a long search.


@dataclasses.dataclass(frozen=True)
class _Expression:
    """`template` has a `{}` for each literal. `flipped[i]` is the value with literal i negated."""

    template: str
    literals: tuple[bool, ...]
    value: bool
    flipped: tuple[bool, ...]


def problems(tokenizer: Tokenizer, rng: random.Random) -> Problems:
    """True and false in turn. The corrupted prompt flips one literal that changes the value."""
    words = ["false", "true"]
    if len({len(continuation(tokenizer, label)) for label in _LABELS}) > 1:
        words[1] += " "  # Where words are spelled out, this keeps a flip from changing the length.

    def prompt(expression: _Expression, place: int = 0, *, is_flipped: bool = False) -> Marked:
        """The literal at `place` is the span `literal`."""
        literals = [words[value] for value in expression.literals]
        word, literals[place] = words[expression.literals[place] != is_flipped], "|"
        left, right = expression.template.format(*literals).split("|")
        around = Span("left", f" {left}"), slot("literal", word), Span("right", right)
        return Marked((Span(PREFIX, "Evaluate:"), *around, Span("equals", " =")))

    def pairs() -> Iterator[list[Pair]]:
        seen: set[str] = set()
        for value in itertools.cycle((True, False)):
            while True:
                expression = _draw(rng, rng.randint(*_OPERATORS), top=True)
                flips = [i for i, after in enumerate(expression.flipped) if after != value]
                if expression.value == value and flips and prompt(expression).text not in seen:
                    break
            seen.add(prompt(expression).text)
            rng.shuffle(flips)
            answers = (_LABELS[value], _LABELS[not value], _LABELS[::-1])
            yield [
                Pair.of(prompt(expression, i), prompt(expression, i, is_flipped=True), *answers)
                for i in flips
            ]

    return Problems(_COUNT, enumerate(pairs(), 1))


def _draw(rng: random.Random, operators: int, top: bool = False) -> _Expression:
    """A random expression with this many `and`s and `or`s, bracketed so that none is ambiguous."""
    if operators == 0:
        value = rng.random() < 0.5
        inner = _Expression("{}", (value,), value, (not value,))
    else:
        on_left = rng.randrange(operators)
        left, right = _draw(rng, on_left), _draw(rng, operators - 1 - on_left)
        word, join = ("and", all) if rng.random() < 0.5 else ("or", any)
        text = f"{left.template} {word} {right.template}"
        inner = _Expression(
            text if top else f"({text})",
            left.literals + right.literals,
            join((left.value, right.value)),
            tuple(join((after, right.value)) for after in left.flipped)
            + tuple(join((left.value, after)) for after in right.flipped),
        )
    if top or rng.random() >= _NOT_RATE:
        return inner
    negated = tuple(not after for after in inner.flipped)
    return _Expression(f"not {inner.template}", inner.literals, not inner.value, negated)
