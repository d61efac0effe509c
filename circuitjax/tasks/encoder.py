"""How a pair of prompts and its answers become tokens, and the checks on them."""

import dataclasses
import unicodedata
from collections.abc import Callable, Iterable, Mapping

from circuitjax.models.tokenizer import Tokenizer, Tokens
from circuitjax.tasks import alignment
from circuitjax.tasks.pairs import (
    Answer,
    AnswerSet,
    InvalidPairError,
    Pair,
    Warnings,
    check_characters,
    check_has_text,
    continuation,
    unknown_error,
)
from circuitjax.tasks.spans import Marked, token_spans
from circuitjax.tasks.task import Example
from circuitjax.tasks.tokens import common_length

_SHOWN_TOKENS = 24
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Tokenizes and checks pairs for one model.

    `needs_one_length` refuses prompts of unequal length whatever `align` is. Generators use it, so
    that their pairs do not depend on the alignment. `in_chat` puts a pair in a chat template.
    """

    tokenizer: Tokenizer
    bos: str
    max_positions: int
    vocab_size: int
    align: str = "refuse"
    needs_one_length: bool = False
    in_chat: Callable[[Pair], Pair] | None = None

    def first_valid(self, candidates: Iterable[Pair], row: int) -> tuple[Example, Warnings]:
        """Encodes the first usable candidate. If there is none, raises the first one's error."""
        faults = []
        for pair in candidates:
            try:
                return self.encode(pair, row)
            except InvalidPairError as fault:
                faults.append(fault)
        raise faults[0]

    def encode(self, pair: Pair, row: int) -> tuple[Example, Warnings]:
        """The pair's tokens, and warnings about what looks unintended in it."""
        for name in "clean", "corrupted", "correct", "incorrect":
            for text in () if (given := getattr(pair, name)) is None else _members(given) or ("",):
                _check_text(name, text)
        if self.in_chat:
            pair = self.in_chat(pair)
        elif any(isinstance(prompt[0], Mapping) for prompt in (pair.clean, pair.corrupted)):
            raise InvalidPairError("a prompt is a list of messages, which needs --chat")
        right, wrong = _members(pair.correct), _members(pair.incorrect)
        # A final space belongs to the answer: most tokenizers join it to the next word.
        space = " " if any(isinstance(answer, str) for answer in right + wrong) else ""
        clean, corrupted = (self._prompt(each, space) for each in (pair.clean, pair.corrupted))
        self._check_prompts(clean, corrupted)

        warnings = dict(pair.doubts)
        answers = {
            answer: self._answer(pair.clean, space, clean, answer, warnings)
            for answer in dict.fromkeys((*right, *wrong, *pair.labels))
        }
        ids = [each for each in (pair.clean, pair.corrupted) if not isinstance(each, str)]
        if padding := ids and self.tokenizer.padding_in(ids):
            warnings["padding"] = f"the {padding}"
        if pair.prefills and not self.in_chat:
            warnings["unused prefill"] = "the column prefill is read only with --chat"
        correct, incorrect = (answers[each[0]] if each else () for each in (right, wrong))
        sets = pair.correct_set, pair.incorrect_set
        fed: Tokens = ()
        if isinstance(pair.correct, AnswerSet) or isinstance(pair.incorrect, AnswerSet):
            fed, firsts = self._parting([answers[x] for x in right + wrong], bool(wrong), warnings)
            sets = _distinct(firsts[: len(right)]), _distinct(firsts[len(right) :])
            correct, incorrect = self._one_of_each(*sets)
        labels = tuple(answers[label] for label in pair.labels)
        spans = self._spans(pair.clean_spans, pair.clean, space, clean)
        partners = self._partners(pair, space, clean, corrupted, spans)
        if fed:  # It joins the prompts, and their last span.
            partners += tuple(range(len(corrupted), len(corrupted) + len(fed))) if partners else ()
            clean, corrupted, spans = clean + fed, corrupted + fed, spans + spans[-1:] * len(fed)
        example = Example(clean, corrupted, correct, incorrect, labels, *sets, row, spans, partners)
        self._check_answers(example)
        return example, warnings

    def _spans(
        self, marked: Marked | None, typed: str | Tokens, space: str, tokens: Tokens
    ) -> tuple[str, ...]:
        if marked is None or not isinstance(typed, str):
            return ()
        return token_spans(marked, self.tokenizer, typed.removesuffix(space), tokens)

    def _partners(
        self, pair: Pair, space: str, clean: Tokens, corrupted: Tokens, spans: tuple[str, ...]
    ) -> tuple[int, ...]:
        if self.align != "spans":
            partners = alignment.by_end(clean, corrupted)
        else:
            others = self._spans(pair.corrupted_spans, pair.corrupted, space, corrupted)
            if not spans or not others:
                raise InvalidPairError(
                    "the spans of its two prompts are not known, and --align=spans needs them"
                )
            if spans[-1] != others[-1]:
                raise InvalidPairError(
                    f"clean ends in the span {spans[-1]} and corrupted in {others[-1]}, but their "
                    "last tokens must be matched. End both in the same span, or use --align=end"
                )
            partners = alignment.by_spans(spans, others)
        return () if partners == tuple(range(len(corrupted))) else partners

    def _prompt(self, prompt: str | Tokens, space: str) -> Tokens:
        if isinstance(prompt, str):
            return self._encode(prompt.removesuffix(space))
        self._check_ids(prompt)
        start = self.tokenizer.bos_id
        if self.bos == "always" and start is not None and prompt[0] != start:
            return (start, *prompt)
        return prompt

    def _encode(self, text: str, answer: str | None = None) -> Tokens:
        """A prompt's tokens. If it ends in an `answer`, that is what an error names."""
        check_has_text(self.tokenizer)
        try:
            tokens = self.tokenizer.encode_prompt(text, self.bos)
        except Exception as error:  # `tokenizers` raises a bare Exception for an unknown word.
            raise unknown_error(self.tokenizer, text, answer) from error
        if self.tokenizer.unknown_part(text):
            raise unknown_error(self.tokenizer, text, answer)
        return tokens

    def _answer(
        self, typed: str | Tokens, space: str, tokens: Tokens, answer: Answer, warnings: Warnings
    ) -> Tokens:
        """The answer's tokens after a prompt, whose `tokens` leave out a final `space`."""
        if not isinstance(answer, str):
            self._check_ids(answer)
            ends_with_space = isinstance(typed, str) and typed.endswith(" ")
            if ends_with_space and self.tokenizer.decode(answer).startswith(" "):
                warnings.setdefault("spaces", self._doubled_space(answer))
            return answer
        if not isinstance(typed, str):
            self._encode(answer, answer)
            return _not_empty(continuation(self.tokenizer, answer), answer)
        prompt = typed.removesuffix(space)
        text = typed[len(prompt) :] + answer
        whole = self._encode(prompt + text, answer)
        merges = whole[: len(tokens)] != tokens or len(whole) == len(tokens)
        found = continuation(self.tokenizer, text) if merges else whole[len(tokens) :]
        if merges and self.tokenizer.unknown_id in found:
            self._encode(text, answer)
        if _lacks_space(prompt, text) and (intended := self._after_space(text)):
            warnings.setdefault(
                "no space",
                f'the answer "{text}" has no space before it, so its tokens are '
                f'{self._show(found)}. If it starts a word, write " {text}", which is {intended}',
            )
        elif typed.endswith(" ") and answer.startswith(" "):
            warnings.setdefault("spaces", self._doubled_space(found))
        elif merges:
            warnings.setdefault(
                "merges",
                f"prompt and answer together end in {self._show(whole[len(tokens) - 1 :])}, but "
                f"are scored apart, as {self._show(tokens[-1:])} then {self._show(found)}",
            )
        return _not_empty(found, answer)

    def _after_space(self, text: str) -> str | None:
        """The tokens of `text` after a space, for a message. A toy model may have no space."""
        try:
            return self._show(continuation(self.tokenizer, f" {text}"))
        except InvalidPairError:
            return None

    def _parting(
        self, members: list[Tokens], has_wrong: bool, warnings: Warnings
    ) -> tuple[Tokens, Tokens]:
        """The tokens that all the sets' answers start with, and the one at which each is read."""
        least, most = min(members), max(members)
        count = min(common_length(least, most), min(map(len, members)) - 1)
        count *= has_wrong and least < most  # Only a comparison cancels what is shared.
        by_token: dict[int, Tokens] = {}
        for member in members:
            if (other := by_token.setdefault(member[count], member)) != member:
                warnings.setdefault(
                    "same start",
                    f"a set is read at one token, and there {self._show(other)} and "
                    f"{self._show(member)} are the same. Use answers that start differently",
                )
            elif len(member) > count + 1:
                if not self.tokenizer.decode(member[count : count + 1]).strip():
                    raise InvalidPairError(
                        f"a set counts each answer by its first token, and that of "
                        f"{self._show(member)} is a space. End the prompts with it, and give "
                        "token ids"
                    )
                warnings.setdefault(
                    "long member",
                    f"the answer {self._show(member)} is in a set, so only its token "
                    f"{self._show(member[count : count + 1])} counts",
                )
        return least[:count], tuple(member[count] for member in members)

    def _one_of_each(self, right: Tokens, wrong: Tokens) -> tuple[Tokens, Tokens]:
        """A member to stand for each set. The sets may overlap, as some of EAP-IG's do."""
        if set(right) == set(wrong):
            raise InvalidPairError(f"correct and incorrect are the same set, {self._show(right)}")
        only_right = tuple(token for token in right if token not in wrong)
        only_wrong = tuple(token for token in wrong if token not in right)
        return (only_right or right)[:1], (only_wrong or wrong)[:1]

    def _doubled_space(self, answer: Tokens) -> str:
        return (
            f"the prompt ends with a space and the answer starts with one: {self._show(answer)}. "
            "You probably mean only the answer's"
        )

    def _check_prompts(self, clean: Tokens, corrupted: Tokens) -> None:
        if not clean or not corrupted:
            raise InvalidPairError(f"{'corrupted' if clean else 'clean'} gives no tokens")
        if len(clean) != len(corrupted) and (self.align == "refuse" or self.needs_one_length):
            remedy = ". To match their positions, give --align=end or --align=spans"
            start = max(0, common_length(clean, corrupted) - _SHOWN_TOKENS // 2)
            raise InvalidPairError(
                f"clean has {len(clean)} tokens and corrupted has {len(corrupted)}, but they must "
                f"be equally long: {self._show(clean, start)} against "
                f"{self._show(corrupted, start)}{'' if self.needs_one_length else remedy}"
            )
        if clean == corrupted:
            raise InvalidPairError("clean and corrupted are the same, so every score would be 0")

    def _check_answers(self, example: Example) -> None:
        short, long = sorted((example.correct, example.incorrect), key=len)
        if long and short == long:
            raise InvalidPairError(f"correct and incorrect are the same, {self._show(short)}")
        if short and long[: len(short)] == short:
            raise InvalidPairError(
                f"the answer {self._show(long)} starts with the whole of the other, "
                f"{self._show(short)}, so no token tells them apart. End both with a full stop"
            )
        prompt = max(len(example.clean), len(example.corrupted))
        length = prompt + max(map(len, (long, *example.labels)))
        if length > self.max_positions:
            raise InvalidPairError(
                f"prompt and answer have {length:,} tokens, past the model's context of "
                f"{self.max_positions:,}"
            )
        self._check_ids(sum(example.labels, example.clean + example.corrupted + short + long))

    def _check_ids(self, tokens: Tokens) -> None:
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocab_size:
                raise InvalidPairError(
                    f"the token id {token} is outside this model's vocabulary "
                    f"(0 to {self.vocab_size - 1})"
                )

    def _show(self, tokens: Tokens, start: int = 0) -> str:
        end = start + _SHOWN_TOKENS
        shown = tokens[start:end]
        pieces = str(self.tokenizer.pieces(shown) if self.tokenizer.has_text else list(shown))
        before = "..." if start > 0 else ""
        after = "..." if end < len(tokens) else ""
        return before + pieces + after


def _distinct(tokens: Tokens) -> Tokens:
    return tuple(dict.fromkeys(tokens))


def _not_empty(tokens: Tokens, answer: str) -> Tokens:
    if not tokens:
        raise InvalidPairError(f"the answer {answer!r:.60} gives no tokens")
    return tokens


def _members(answer: Answer | AnswerSet | None) -> tuple[Answer, ...]:
    if isinstance(answer, AnswerSet):
        return answer.members
    return () if answer is None else (answer,)


def _check_text(name: str, text: Answer) -> None:
    is_prompt = name in ("clean", "corrupted")  # An answer may be a line break.
    if not text or (is_prompt and not str(text).strip()):
        raise InvalidPairError(f"{name} is empty")
    if isinstance(text, str):
        check_characters(name, text)


def _lacks_space(prompt: str, answer: str) -> bool:
    """Whether a new word follows the prompt directly.

    >>> _lacks_space("The sky is", "blue"), _lacks_space("the year 17", "32")
    (True, False)
    """
    first, last = answer[0], prompt[-1]
    if not first.isalnum() or not (last.isalnum() or last in ".,:;!?=)"):
        return False
    if last == "=" and not prompt.endswith(" ="):  # As in "12+34=".
        return False
    if first.isdigit() and prompt.rstrip(".,:")[-1:].isdigit():
        return False
    return not any(unicodedata.name(c, "").startswith(_UNSPACED_SCRIPTS) for c in (first, last))
