"""A row of a multiple-choice file as candidate pairs."""

import contextlib
import itertools
import math
import random
import string
from collections.abc import Iterator, Sequence

from circuitjax.doubts import doubt
from circuitjax.errors import InputError, warn
from circuitjax.tasks import choices
from circuitjax.tasks.pairs import InvalidPairError, Pair
from circuitjax.tasks.tables import cells
from circuitjax.tasks.tables.layouts import Layout
from circuitjax.tasks.tables.pair_rows import Values
from circuitjax.tasks.tables.reading import Row, is_blank

# An index that is never 0 is doubted if the right choice would so rarely miss the first place.
_UNLIKELY = 0.01


def candidates(values: Values, layout: Layout, counterfactual: str, seed: int) -> Iterator[Pair]:
    """The pairs that the row's question can give, best first."""
    question = cells.text(values.get(layout.columns["question"]), "question")
    if is_blank(question):
        raise InvalidPairError("question is empty")
    options, labels = _options(values, layout)
    role, name = layout.column(values, "answer")
    key, first = values.get(name), 1 if role == "answer_number" else 0
    if role == "answerkey" and isinstance(key, str):
        if key not in labels:
            raise InvalidPairError(f"answerKey is {key!r}, which no choice has as its label")
        key = labels.index(key)
    elif role == "answer" and str(key).strip().upper() in list(string.ascii_uppercase):
        key = string.ascii_uppercase.index(str(key).strip().upper())
    answer = cells.integer(key, name)
    if not 0 <= answer - first < len(options):
        raise InvalidPairError(
            f"{name} is {values[name]}, but it counts from {first} and there are {len(options)} "
            "choices"
        )
    # Seeded by its text, a question gets the same counterfactual wherever it stands in a file.
    rng = random.Random(f"{seed} {question!a}")
    return choices.candidates(question, options, answer - first, counterfactual, rng)


def check_counting(rows: Sequence[Row], layout: Layout, title: str) -> None:
    """Refuses or doubts answers that count from 1 and not from 0, if the rows can tell."""
    answers = []
    for row in rows:
        role, name = layout.column(row.values, "answer")
        is_label = role == "answerkey" and isinstance(row.values.get(name), str)
        is_settled = role == "answer_number" or (role == "answer_index" and role in layout.declared)
        if not is_label and not is_settled:
            with contextlib.suppress(InvalidPairError):
                index = cells.integer(row.values.get(name), name)
                if index == 0:
                    return
                answers.append((row.number, index, len(_options(row.values, layout)[0])))
    # MMLU's own column is known to count from 0, and one row is no sign against that.
    if len(answers) <= (role == "answer"):
        return
    past = [number for number, index, count in answers if index == count]
    remedy = (
        f"Give --columns=answer_number:{name} if it counts from 1, or "
        f"--columns=answer_index:{name} if it counts from 0."
    )
    if len(past) > 1:
        raise InputError(
            f"{name} counts from 0, but it is never 0, and in row {past[0]} it is the number of "
            f"choices. {remedy}"
        )
    message = f"{title}: {name} is read as counting from 0, but it is never 0. {remedy}"
    chance = math.prod(1 - 1 / max(count, 1) for _, _, count in answers)
    if past or chance < _UNLIKELY:
        doubt("answer_index", message)
    else:
        warn(message)


def _options(values: Values, layout: Layout) -> tuple[list[str], list[str]]:
    """The choices' texts, and their labels where, as in ARC's own release, the row has them."""
    if layout.kind == "lettered":
        letters = list(itertools.takewhile(values.__contains__, string.ascii_lowercase))
        while letters and is_blank(values[letters[-1]]):
            letters.pop()
        if blank := [letter for letter in letters if is_blank(values[letter])]:
            raise InvalidPairError(f"the choice {blank[0].upper()} is empty")
        return [cells.text(values[letter], letter.upper()) for letter in letters], []
    cell = values.get(layout.columns["choices"])
    lettered = cells.fields(cell) or {"text": cell}
    options = cells.texts(lettered.get("text"), "choices")
    return options, cells.texts(lettered.get("label", []), "the labels of choices")
