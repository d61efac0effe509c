"""Builds the candidate samples of the built-in skills from rows of text."""

import collections
import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence

from circuitjax.doubts import doubt
from circuitjax.errors import InputError
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokenizer, Tokens
from circuitjax.studies.skills.defaults import Rows
from circuitjax.studies.skills.samples import Candidate, Sample, best_two
from circuitjax.tasks.pairs import continuation

_INDUCTION_TOKENS = 30
# A short list of examples gives each one several sets of demonstrations.
_ENOUGH, _MOST_DRAWS = 400, 4


def previous_token(rows: Rows, tokenizer: Tokenizer) -> Iterator[Candidate]:
    """Two tokens, against each of them alone.

    They are adjacent tokens that make exactly one word or two, or a row that is two tokens long.
    Only such a row can have an `answer`. The others have no wrong output.
    """
    for row in rows:
        tokens = tokenizer.encode(row["text"])
        pieces = [" ", *tokenizer.pieces(tokens), " "]
        answer = continuation(tokenizer, row.get("answer", "")) if len(tokens) == 2 else ()
        for index in range(len(tokens) - 1):
            before, first, second, after = pieces[index : index + 4]
            whole = _apart(before, first) and _apart(second, after)
            words = re.fullmatch(r" ?\w+", first) and re.fullmatch(r"[ ']?\w+", second)
            if len(tokens) == 2 or (whole and words):
                pair = tokens[index : index + 2]
                group = "two words" if second.startswith(" ") else "one word"
                sample = Sample(pair, pair[:1], pair[1:])
                yield Candidate(sample, answer[0] if answer else None, group=group)


def _apart(left: str, right: str) -> bool:
    return not (left[-1:].isalnum() and right[:1].isalnum())


def induction(rows: Rows, tokenizer: Tokenizer) -> Iterator[Candidate]:
    """Texts of the form `... A B ... A`, where the answer is B: one from each chunk of 30 tokens.

    It is a short row that ends on a repeat, or else the chunk up to its first repeated word. The
    background is filled in later, as it needs the model.
    """
    for row in rows:
        tokens = tokenizer.encode(row["text"])
        for start in range(0, len(tokens), _INDUCTION_TOKENS):
            chunk = tokens[start : start + _INDUCTION_TOKENS]
            pieces = tokenizer.pieces(chunk)
            ends = [end for end, piece in enumerate(pieces, 1) if piece.strip().isalnum()]
            for end in [len(tokens), *ends] if chunk == tokens else ends:
                if (first := _first_mention(chunk[:end])) is not None:
                    sample = Sample(chunk[:end], chunk[: end - 1], chunk[end - 1 : end])
                    yield Candidate(sample, chunk[first + 1])
                    break


def induction_backgrounds(model: Model, originals: Sequence[Tokens], form: str) -> list[Tokens]:
    """Each text without the pattern, in one of the paper's four ways (its Appendix E.3)."""
    places = []
    for text in originals:
        first = _first_mention(text)
        if first is None:
            raise InputError(f"{model.tokenizer.decode(text)!r} is not of the form A B ... A.")
        places.append({"drop_first": first, "replace_answer": first + 1}.get(form, len(text) - 1))
    pairs = list(zip(originals, places, strict=True))
    if form.startswith("drop"):
        return [text[:at] + text[at + 1 :] for text, at in pairs]
    best = best_two(model, [text[:at] for text, at in pairs]).tolist()
    return [
        (*text[:at], top if top != text[at] else second, *text[at + 1 :])
        for (text, at), (top, second) in zip(pairs, best, strict=True)
    ]


def _first_mention(text: Tokens) -> int | None:
    """Where the last token last came before, followed by another token."""
    earlier = reversed(range(len(text) - 2))
    return next((i for i in earlier if text[i] == text[-1] != text[i + 1]), None)


def icl(
    rows: Rows,
    tokenizer: Tokenizer,
    cue: str,
    whole_cue: bool,
    seed: int,
    starts_line: bool = False,
) -> Iterator[Candidate]:
    """In-context learning: two demonstrations and a question.

    The rows are whole prompts (`text`, `question`, `answer`), or labelled examples.
    A labelled example gets two others with different labels as its demonstrations, and `cue`
    after each question that does not end in a colon. The self text is the closing cue, or without
    `whole_cue` its last token. `starts_line` is as for `first_token`.
    """
    examples = [_example(row, cue) for row in rows]
    by_label: dict[str, list[str]] = {}
    for question, answer in examples:
        by_label.setdefault(answer, []).append(question)
    firsts = {answer: first_token(tokenizer, answer, starts_line) for answer in by_label}
    labels, counts = frozenset(firsts.values()), collections.Counter(firsts.values())
    shared = [answer for answer, token in firsts.items() if counts[token] > 1]
    if 2 * len(shared) > len(firsts):  # Among many free answers, a few always share a token.
        doubt(
            "same_first_token",
            f"Answers such as {shared[0]!r} start with the same token as another, and only the "
            "first token is judged, so a wrong label counts as right. Give labels that differ.",
        )
    rng = random.Random(seed)
    draws = min(_MOST_DRAWS, math.ceil(_ENOUGH / len(rows)))
    for row, (question, answer) in draws * list(zip(rows, examples, strict=True)):
        text = row.get("text", "").rstrip()
        if text != question and text.endswith(question):
            original = tokenizer.encode(text)
        elif shown := _demonstrations(by_label, question, rng):
            original = tokenizer.encode(shown + question)
        else:
            continue
        closing = re.search(r" ?\w*:?$", question)
        own = _tail(tokenizer, original, closing[0]) if closing and whole_cue else original[-1:]
        sample = Sample(original, _tail(tokenizer, original, question), own)
        yield Candidate(sample, firsts[answer], labels)


def first_token(tokenizer: Tokenizer, answer: str, starts_line: bool) -> int:
    """An answer's first token. One that starts a line, as in a chat, has no space before it."""
    text = (answer.removeprefix(" ") or answer) if starts_line else answer
    return continuation(tokenizer, text)[0]


def _example(row: Mapping[str, str], cue: str) -> tuple[str, str]:
    question, answer = row.get("question") or row["text"], row["answer"].rstrip()
    if not answer:
        raise InputError(f"the answer to {question!r:.60} is blank.")
    question, whole_prompt = question.rstrip(), bool(row.get("question") and row.get("text"))
    if not (question.endswith(":") or whole_prompt):
        question += cue
    return question, answer if answer[0].isspace() else f" {answer}"


def _demonstrations(by_label: Mapping[str, list[str]], question: str, rng: random.Random) -> str:
    if len(by_label) < 2:
        raise InputError("demonstrations need at least two different answers.")
    for _ in range(20):
        shown = {label: rng.choice(by_label[label]) for label in rng.sample(list(by_label), 2)}
        if question not in shown.values():
            return "".join(f"{text}{label}\n" for label, text in shown.items())
    return ""


def _tail(tokenizer: Tokenizer, tokens: Tokens, ending: str) -> Tokens:
    """The fewest last tokens that cover `ending`."""
    tails = (tokens[start:] for start in reversed(range(len(tokens))))
    return next((tail for tail in tails if tokenizer.decode(tail).endswith(ending)), tokens)
