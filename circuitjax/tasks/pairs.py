"""Prompt pairs as text, and the checks and tokens of single texts."""

import dataclasses
from typing import Any

from circuitjax.errors import InputError
from circuitjax.models.tokenizer import Tokenizer, Tokens
from circuitjax.tasks.spans import Marked

MAX_CHARACTERS = 100_000

Answer = str | Tokens
Warnings = dict[str, str]  # For each kind of probable mistake in a pair, a message about it.


class InvalidPairError(InputError):
    """One pair cannot be used. The message is a clause, to follow the row's number."""


@dataclasses.dataclass(frozen=True)
class AnswerSet:
    """Answers that all count as right, or all as wrong."""

    members: tuple[Answer, ...]


@dataclasses.dataclass(frozen=True)
class Pair:
    """An `Example` before tokenizing. Each text may instead be token ids, taken as they are.

    A prompt may also be a list of chat messages, and an answer is None if there is none.
    `doubts` are warnings about its row's cells.
    `clean_spans` and `corrupted_spans` are the same prompts cut into named spans, where known.
    `prefills` start the chat model's answer to each prompt, if the row has its own.
    """

    clean: str | tuple[Any, ...]
    corrupted: str | tuple[Any, ...]
    correct: Answer | AnswerSet | None
    incorrect: Answer | AnswerSet | None
    labels: tuple[Answer, ...] = ()
    correct_set: Tokens = ()
    incorrect_set: Tokens = ()
    doubts: Warnings = dataclasses.field(default_factory=dict, compare=False)
    clean_spans: Marked | None = None
    corrupted_spans: Marked | None = None
    prefills: tuple[str, ...] = ()

    @classmethod
    def of(cls, clean: Marked, corrupted: Marked, *answers: Any) -> "Pair":
        """The pair of two prompts with named spans. `answers` are the fields from `correct` on."""
        return cls(clean.text, corrupted.text, *answers).marked(clean, corrupted)

    def marked(self, clean: Marked | None, corrupted: Marked | None) -> "Pair":
        """The same pair, with its prompts' spans."""
        return dataclasses.replace(self, clean_spans=clean, corrupted_spans=corrupted)


def continuation(tokenizer: Tokenizer, text: str) -> Tokens:
    """The tokens of `text` in mid-sentence. Alone, SentencePiece would put a space before it."""
    try:
        anchor, whole = spelled(tokenizer, "\n"), spelled(tokenizer, f"\n{text}")
    except InvalidPairError:  # A toy model's vocabulary may have no line break.
        return spelled(tokenizer, text)
    return whole[len(anchor) :] if whole[: len(anchor)] == anchor else spelled(tokenizer, text)


def spelled(tokenizer: Tokenizer, text: str) -> Tokens:
    """The tokens of `text` alone. Refuses a text on which the tokenizer fails."""
    try:
        return tokenizer.encode(text)
    except Exception as error:  # `tokenizers` raises a bare Exception for an unknown word.
        raise unknown_error(tokenizer, text, text) from error


def check_has_text(tokenizer: Tokenizer) -> None:
    """Refuses text for a model that came with no tokenizer."""
    if not tokenizer.has_text:
        raise InputError(
            "This model has no tokenizer, so it takes no text. Give each prompt as a list of token "
            "ids, such as [6, 1, 7], and the answers as correct_idx and incorrect_idx."
        )


def unknown_error(tokenizer: Tokenizer, text: str, answer: str | None) -> InvalidPairError:
    """The error about a text that the tokenizer cannot write. It names the answer, or the word."""
    if answer is not None:
        return InvalidPairError(f'the answer "{answer:.60}" is not in the vocabulary of this model')
    for word in text.split():
        try:
            tokenizer.encode(word)
            tokenizer.check_known(word)
        except Exception:  # As in `spelled`.
            return InvalidPairError(f'the word "{word:.60}" is not in the vocabulary of this model')
    return InvalidPairError(f"the tokenizer of this model cannot write all of {text!r:.60}")


def check_text(tokenizer: Tokenizer, name: str, text: str) -> None:
    """Refuses a text that is in no row, such as a prefill, if the model cannot read it as typed."""
    try:
        tokenizer.check_known(check_characters(name, text))
    except InvalidPairError as error:
        raise InputError(f"{error}.") from error


def check_characters(name: str, text: str) -> str:
    """Returns the text, or refuses it if it is too long or is not valid Unicode."""
    if len(text) > MAX_CHARACTERS:
        raise InvalidPairError(f"{name} is over the limit of {MAX_CHARACTERS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidPairError(f"{name} holds half of a Unicode character") from error
    return text
