"""Pairs whose prompts are a user's messages, in the model's own chat template."""

import dataclasses
import re
from typing import Any

from circuitjax.choices import END
from circuitjax.errors import InputError
from circuitjax.models.chat import OPEN_THINKING, chat_text, check_chat, is_thinking
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import is_conversation
from circuitjax.tasks.pairs import AnswerSet, InvalidPairError, Pair, check_text
from circuitjax.tasks.spans import Marked, Span

_PLACEHOLDER = "\ue000"  # A character for private use, which no template holds.


@dataclasses.dataclass(frozen=True)
class Chat:
    """A model's chat template, and the start of its answer. Made by `Chat.of`."""

    model: Model
    prefill: str
    chat: Any = True  # Any messages that come before each prompt.

    @classmethod
    def of(cls, model: Model, chat: Any, prefill: str) -> "Chat | None":
        """None without `chat`. Refuses a model with no template, and a prefill it cannot read."""
        check_chat(model, chat, prefill)
        if not chat:
            return None
        check_text(model.tokenizer, "prefill", prefill)
        return cls(model, prefill, chat)

    def text(self, message: Any, prefill: str | None = None) -> str:
        """The whole prompt, up to the answer. A row may have a `prefill` of its own."""
        prefill = self.prefill if prefill is None else prefill
        return chat_text(self.model, message, prefill, answered=True, chat=self.chat)

    @property
    def starts_line(self) -> bool:
        """Whether an answer starts the model's message or a line of it, with no space before it."""
        return _starts_line(self.prefill)

    def pair(self, pair: Pair) -> Pair:
        """The pair with both prompts in the template, and its answers and spans to match."""
        if not all(isinstance(x, str) or is_conversation(x) for x in (pair.clean, pair.corrupted)):
            raise InvalidPairError("--chat puts text in a template, and a prompt is token ids")
        marks = pair.clean_spans, pair.corrupted_spans
        prefills = [*map(_filled, pair.prefills or (self.prefill,) * 2, marks)]
        pair, prefills = _with_answers_begun(pair, prefills)
        clean, corrupted = texts = [*map(self.text, (pair.clean, pair.corrupted), prefills)]
        spans, doubts = [*map(self._spans, marks, texts, prefills)], dict(pair.doubts)
        if pair.clean_spans and not spans[0]:
            doubts["chat spans"] = "the chat template changes the text, so it has no spans"
        if is_thinking(clean):
            doubts["open thinking"] = f"the answer {OPEN_THINKING}"
        first = pair.correct.members[0] if isinstance(pair.correct, AnswerSet) else pair.correct
        if _starts_line(prefills[0]) and isinstance(first, tuple) and self._is_spaced(first):
            if clean.endswith(" "):  # The answer's token holds the template's space.
                clean, corrupted = clean[:-1], corrupted[:-1]
            else:
                doubts["chat ids"] = (
                    "the answer is token ids that start with a space, but the model's answer "
                    "starts with none. Give the answers as text, or give a --prefill"
                )
        return dataclasses.replace(
            pair,
            clean=clean,
            corrupted=corrupted,
            correct=_answer(pair.correct, prefills[0]),
            incorrect=_answer(pair.incorrect, prefills[0]),
            labels=tuple(_answer(each, prefills[0]) for each in pair.labels),
            doubts=doubts,
        ).marked(*spans)

    def _is_spaced(self, tokens: tuple[int, ...]) -> bool:
        is_known = 0 <= tokens[0] < self.model.config.vocab_size
        return is_known and self.model.tokenizer.decode(tokens[:1]).startswith(" ")

    def _spans(self, message: Marked | None, text: str, prefill: str) -> Marked | None:
        """The spans of the whole `text`. A template may trim the message, but not change it."""
        if message is None:
            return None
        before, found, after = self.text(_PLACEHOLDER, prefill).partition(_PLACEHOLDER)
        if not found:
            raise InputError(f"The chat template of {self.model.name} leaves out the message.")
        body = text.removeprefix(before).removesuffix(after)
        if before + body + after != text or body not in message.text:
            return None
        end = after.removesuffix(prefill)
        own = Span("chat_start", before), Span("chat_end", end), Span("prefill", after[len(end) :])
        if taken := {span.name for span in message.spans} & {END, *(span.name for span in own)}:
            raise InvalidPairError(f"--chat names a span {min(taken)} itself. Rename that slot")
        spans, start = [], message.text.index(body)
        for span in message.spans:
            kept = span.text[max(0, start) : max(0, start + len(body))]
            spans.append(span._replace(text=kept))
            start -= len(span.text)
        return dataclasses.replace(message, spans=(own[0], *spans, *own[1:]))


def _with_answers_begun(pair: Pair, prefills: list[str]) -> tuple[Pair, list[str]]:
    """A conversation's last message, if it is the model's, starts the prefill."""
    for side, name in enumerate(("clean", "corrupted")):
        if is_conversation(turns := getattr(pair, name)) and turns[-1].get("role") == "assistant":
            prefills[side] = f"{turns[-1].get('content')}{prefills[side]}"
            pair = dataclasses.replace(pair, **{name: turns[:-1]})
    return pair, prefills


def _starts_line(prefill: str) -> bool:
    return not prefill or prefill.endswith("\n")


def _answer(answer: Any, prefill: str) -> Any:
    if isinstance(answer, AnswerSet):
        return AnswerSet(tuple(_answer(each, prefill) for each in answer.members))
    if isinstance(answer, str) and _starts_line(prefill):
        return answer.removeprefix(" ") or answer
    return answer


def _filled(prefill: str, message: Marked | None) -> str:
    """The prefill with the message's slots filled in. Other braces stay as they are."""
    slots = {span.name: span.text for span in (message.spans if message else ()) if span.is_slot}
    return re.sub(r"\{([^{}]+)\}", lambda found: slots.get(found[1].strip(), found[0]), prefill)
