"""A pair, its spans and its partners as text, so that a user can check them."""

import itertools

from circuitjax.models.tokenizer import Tokenizer, Tokens
from circuitjax.tasks.task import Example, Task

_PROMPT_CHARACTERS, _SPAN_CHARACTERS = 400, 30
_MOST_LINES = 30


def clean_prompt(tokenizer: Tokenizer, example: Example, most: int = 80) -> str:
    """The last `most` characters of the clean prompt, and its answers.

    They are decoded from the tokens, which shows up ids that were meant for another tokenizer.
    """

    def answer(tokens: Tokens, members: Tokens) -> str:
        if len(members) < 2:
            return quoted(tokenizer, tokens)
        shown = ", ".join(quoted(tokenizer, (member,)) for member in members[:3])
        return f"{{{shown}{', ...' if len(members) > 3 else ''}}}"

    wrong = f", not {answer(example.incorrect, example.incorrect_set)}" if example.incorrect else ""
    right = answer(example.correct, example.correct_set)
    prompt = quoted(tokenizer, example.clean, most)
    return f"{prompt} -> {right}{wrong}" if example.correct else prompt


def pair(tokenizer: Tokenizer, example: Example) -> str:
    """Both prompts, each on a line, for the top of a report."""
    return (
        f"Clean: {clean_prompt(tokenizer, example, _PROMPT_CHARACTERS)}\n"
        f"Corrupted: {quoted(tokenizer, example.corrupted, _PROMPT_CHARACTERS)}"
    )


def quoted(tokenizer: Tokenizer, tokens: Tokens, most: int = _PROMPT_CHARACTERS) -> str:
    """The last `most` characters of some tokens' text, in quotes."""
    text = tokenizer.decode(tokens) if tokenizer.has_text else str(list(tokens))
    return repr(text if len(text) <= most else f"...{text[3 - most :]}")


def spans(tokenizer: Tokenizer, example: Example) -> str:
    """Each span's name and text. Empty if the pair has none."""
    shown, start = [], 0
    for name, run in itertools.groupby(example.spans):
        end = start + len(list(run))
        text, start = tokenizer.decode(example.clean[start:end]), end
        text = text if len(text) <= _SPAN_CHARACTERS else f"{text[: _SPAN_CHARACTERS - 3]}..."
        shown.append(f"{name}={text!r}")
    return ", ".join(shown)


def alignment(tokenizer: Tokenizer, task: Task) -> str:
    """The partner of each clean token, in the first pair that has partners. Empty if none has."""
    aligned = [example for example in task.examples if example.partners]
    if not aligned:
        return ""
    example = aligned[0]
    clean, corrupted = _shown(tokenizer, example.clean), _shown(tokenizer, example.corrupted)
    # Of a long prompt, what comes before the first difference is left out first.
    differs = (t for t, u in enumerate(example.partners) if clean[t] != corrupted[u])
    start = max(0, min(next(differs, 0) - 2, len(clean) - _MOST_LINES))
    positions = range(start, min(len(clean), start + _MOST_LINES))
    width = max(len(clean[t]) for t in positions)
    lines = [f"{clean[t]:<{width}} <- {corrupted[example.partners[t]]}" for t in positions]
    if start:
        lines.insert(0, f"... {start:,} tokens that are the same in both prompts")
    if rest := len(clean) - positions.stop:
        lines.append(f"... and {rest:,} more tokens")
    if unused := [text for u, text in enumerate(corrupted) if u not in example.partners]:
        more = ", ..." if len(unused) > _MOST_LINES else ""
        lines.append(f"Patched in nowhere: {', '.join(unused[:_MOST_LINES])}{more}")
    title = (
        f"Alignment: in {len(aligned):,} of {len(task.examples):,} pairs, tokens are patched from "
        f"other positions. Row {example.row} (clean <- corrupted):"
    )
    return "\n  ".join([title, *lines])


def _shown(tokenizer: Tokenizer, tokens: Tokens) -> list[str]:
    return [f"{position} {piece!r}" for position, piece in enumerate(tokenizer.pieces(tokens))]
