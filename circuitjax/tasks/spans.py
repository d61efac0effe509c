"""A prompt's named spans as text, and the span that each of its tokens falls in."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from circuitjax.choices import BOS, END
from circuitjax.models.tokenizer import Tokenizer, Tokens

PREFIX = "prefix"


class Span(NamedTuple):
    """A named piece of a prompt. A slot is one whose text varies, such as a person's name."""

    name: str
    text: str
    is_slot: bool = False


def slot(name: str, text: object) -> Span:
    """A span whose text varies."""
    return Span(name, str(text), is_slot=True)


@dataclasses.dataclass(frozen=True)
class Marked:
    """A prompt, cut into spans with distinct names.

    Attributes:
      spans: In reading order.
      followed: The name of a span, such as S1, whose next token is a span of its own, S1+1.
      always_has_end: Whether the last token is END even where it is in a slot.
    """

    spans: tuple[Span, ...]
    followed: str | None = None
    always_has_end: bool = True

    @property
    def text(self) -> str:
        """The whole prompt."""
        return "".join(span.text for span in self.spans)


def token_spans(marked: Marked, tokenizer: Tokenizer, text: str, tokens: Tokens) -> tuple[str, ...]:
    """The name of each token's span. `tokens` are those of `text`, after a BOS if one was added.

    A space before a slot belongs to the slot. A token that straddles spans belongs to the first
    slot among them, or else to the first of them. Its own spaces do not count for that.

    >>> from circuitjax.models.tokenizer import byte_tokenizer
    >>> marked = Marked((Span("prefix", "a "), slot("x", "é"), Span("rest", "!?")))
    >>> tokenizer = byte_tokenizer()
    >>> token_spans(marked, tokenizer, "a é!?", tokenizer.encode_prompt("a é!?", "always"))
    ('BOS', 'prefix', 'x', 'x', 'x', 'rest', 'END')
    """
    spans = [span for span in marked.spans if span.text]
    starts = _starts(spans)
    offsets = tokenizer.offsets(text)
    found, index = [Span(BOS, "")] * (len(tokens) - len(offsets)), 0
    for start, end in offsets:
        piece = text[start:end]
        if piece.strip():
            start, end = end - len(piece.lstrip()), start + len(piece.rstrip())
        first = max(index, bisect.bisect_right(starts, start) - 1)
        touched = range(first, bisect.bisect_left(starts, end))
        index = next((each for each in touched if spans[each].is_slot), first)
        found.append(spans[index])

    names = [span.name for span in found]
    if marked.followed in names:
        after = len(names) - names[::-1].index(marked.followed)
        if after < len(names) and not found[after].is_slot:
            names[after] = f"{marked.followed}+1"
    if tokens[0] == tokenizer.bos_id:  # It may be typed in the text.
        names[0] = BOS
    if marked.always_has_end or not found[-1].is_slot:
        names[-1] = END
    return tuple(names)


def _starts(spans: Sequence[Span]) -> list[int]:
    """Where each span starts in the prompt, once each slot has the space before it."""
    starts = [0, *itertools.accumulate(len(span.text) for span in spans[:-1])]
    for index, (before, span) in enumerate(itertools.pairwise(spans), 1):
        if span.is_slot and before.text.endswith(" "):
            starts[index] -= 1
    return starts


def reading_order(prompts: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """All the names, each after the one that it follows in the first prompt that has it.

    >>> reading_order([["a", "a", "c", "END"], ["BOS", "c", "a", "b", "END"]])
    ('BOS', 'a', 'b', 'c', 'END')
    """
    order: list[str] = []
    for names in dict.fromkeys(tuple(dict.fromkeys(prompt)) for prompt in prompts):
        for index, name in enumerate(names):
            if name not in order:
                order.insert(order.index(names[index - 1]) + 1 if index else 0, name)
    return tuple(sorted(order, key=lambda name: (name != BOS, name == END)))
