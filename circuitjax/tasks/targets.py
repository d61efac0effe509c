"""The token whose logit a user asks about."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from circuitjax.doubts import doubt
from circuitjax.errors import InputError, check_integer
from circuitjax.models.chat import OPEN_THINKING, chat_text, is_thinking
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.tasks.pairs import check_text, continuation
from circuitjax.tasks.prompts import naming

Targets = str | int | Iterable[str | int | None]


def read_targets(
    model: Model,
    name: str,
    target: Targets | None,
    prompts: Sequence[Tokens],
    default: int | None = None,
    *,
    starts_answer: bool = False,
    places: Sequence[str] = (),
) -> np.ndarray:
    """A token id for each prompt, from one text or id for all, or from one for each.

    With a `default`, that stands for None. Where the token `starts_answer` in a chat, the template
    decides whether a space comes before it.
    """
    given: Any = target.tolist() if target is not None and hasattr(target, "tolist") else target
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | Set)
    each = list(given) if is_list else [given] * len(prompts)
    if len(each) != len(prompts):
        raise InputError(
            f"{name} has {len(each)} tokens for {len(prompts)} text(s). Give one token, or a list "
            "with one for each text."
        )
    if starts_answer:
        asked, answered = (chat_text(model, "a", answered=x) for x in (False, True))
        space = " " * (answered == f"{asked} ")
        each = [re.sub(r"^ ?(?=\S)", space, x) if isinstance(x, str) else x for x in each]
    ids = []
    for index, (one, prompt) in enumerate(zip(each, prompts, strict=True)):
        with naming(places, index, len(prompts)):
            is_default = one is None and default is not None
            ids.append(default if is_default else _token(model, name, one, prompt))
    return np.array(ids, np.int32)


def _token(model: Model, name: str, target: object, prompt: Tokens) -> int:
    if isinstance(target, str) and target.isdecimal() and not model.tokenizer.has_text:
        target = int(target)
    if isinstance(target, numbers.Integral):
        return check_integer(name, target, least=0, most=model.config.vocab_size - 1)
    if not isinstance(target, str):
        raise InputError(f"{name} is {target!r:.60}; give a token's text or its id.")
    tokenizer = model.tokenizer
    check_text(tokenizer, name, target)
    if not target:
        raise InputError(f"{name} is empty. Give one token.")
    tokenizer.encode(target)  # A model with no tokenizer says so here.
    tokens = continuation(tokenizer, target)
    text = tokenizer.decode(prompt)
    follows_word = re.match(r"[A-Za-z:,][A-Za-z]", text[-1:] + target)
    hint = ""
    if (follows_word or len(tokens) > 1) and tokenizer.unknown_part(f" {target}") is None:
        spaced = continuation(tokenizer, f" {target}")
        if len(spaced) == 1 and spaced != tokens:
            hint = f" You probably mean {' ' + target!r}, with a space."
    if len(tokens) != 1:
        raise InputError(
            f"{name} must be one token, and {target!r:.60} is {len(tokens)}: "
            f"{tokenizer.pieces(tokens[:8])}.{hint}"
        )
    if hint:
        doubt(
            "spacing", f"{name} is {target!r}, which would continue the prompt's last word.{hint}"
        )
    if re.search(r"\S $", text) and re.match(r" \S", target):
        doubt("spacing", f"{name} is {target!r}, and the prompt ends in a space too. Remove that.")
    if is_thinking(text):
        doubt("open_thinking", f"{name} {OPEN_THINKING}.")
    return tokens[0]
