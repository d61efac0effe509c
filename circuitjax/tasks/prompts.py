"""Single prompts, with no counterfactual, as checked token ids."""

import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import jax

from circuitjax.choices import BOS_MODES
from circuitjax.doubts import doubt
from circuitjax.errors import InputError, one_of
from circuitjax.models.chat import chat_bos, chat_text, check_chat
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.tasks.pairs import InvalidPairError, check_characters

Prompt = str | Sequence[int]
Prompts = Prompt | Iterable[Prompt]


def encode_prompts(
    model: Model, texts: Prompts, *, bos: str = "auto", chat: bool = False, prefill: str = ""
) -> list[Tokens]:
    """The token ids of one prompt or of several. An error names the first bad one, from 1.

    Args:
      model: Its tokenizer, vocabulary and context are used, and its weights are not read.
      texts: A text, a list of token ids, or a sequence of either. Ids are taken as they are.
      bos: "auto" starts a text as the tokenizer or the chat template does; or "always", "never".
      chat: Whether each text is a user's message, to be put in the model's chat template.
      prefill: With `chat`, the start of the model's answer.
    """
    one_of("bos", bos, BOS_MODES)
    check_chat(model, chat, prefill)
    prompts, encoded = _as_list(texts), []
    for number, prompt in enumerate(prompts, 1):
        try:
            encoded.append(encode_prompt(model, prompt, bos=bos, chat=chat, prefill=prefill))
        except InputError as error:
            if len(prompts) == 1:
                raise
            raise InputError(f"Text {number} of {len(prompts):,}: {error}") from error
    if not any(isinstance(prompt, str) for prompt in prompts):
        _doubt_padding(model, encoded)
    return encoded


def encode_prompt(
    model: Model, prompt: Prompt, *, bos: str = "auto", chat: bool = False, prefill: str = ""
) -> Tokens:
    """The same for one prompt, for a caller that has run `check_chat` and numbers its own rows."""
    if isinstance(prompt, Mapping) and "role" in prompt:
        raise InputError(
            "A list of chat messages is not a text. For one user's message, give its text with "
            "chat=True. For a system prompt or several turns, give templated text, without chat."
        )
    if isinstance(prompt, str):
        tokens: Sequence[Any] = _encode(model, prompt, bos, chat, prefill)
    elif chat:
        raise InputError(f"chat puts text in a template, and {prompt!r:.60} is not text.")
    else:
        tokens = _listed(prompt)
    config = model.config
    if not tokens:
        raise InputError("The text is empty.")
    if len(tokens) > config.max_positions:
        raise InputError(
            f"The text has {len(tokens):,} tokens{' in its chat template' if chat else ''}, past "
            f"the model's context of {config.max_positions:,}. Shorten it."
        )
    for token in tokens:
        if not isinstance(token, numbers.Integral) or not 0 <= int(token) < config.vocab_size:
            raise InputError(f"{token!r:.60} is not a token id from 0 to {config.vocab_size - 1}.")
    return tuple(map(int, tokens))


def _doubt_padding(model: Model, rows: Sequence[Tokens]) -> None:
    """A padded batch has rows of one length, of which only some have a pad at an end."""
    special = model.tokenizer.backend.get_added_tokens_decoder()
    for end in (0, -1) if len(set(map(len, rows))) == 1 else ():
        for token in sorted({row[end] for row in rows} & special.keys()):
            runs = {_count_at_start(row[::-1] if end else row, token) for row in rows}
            if len(runs) > 1 and special[token].special:
                doubt(
                    "padding",
                    f"Some of these token ids {'end' if end else 'start'} in "
                    f"{special[token].content}, which looks like padding and would be run as "
                    "text. Give the texts, or their ids with no padding.",
                )


def _count_at_start(row: Tokens, token: int) -> int:
    return next((place for place, each in enumerate(row) if each != token), len(row))


def _encode(model: Model, text: str, bos: str, chat: bool, prefill: str) -> Tokens:
    if not text:
        raise InputError("The text is empty.")
    for name, typed in ("The text", text), ("The prefill", prefill):
        try:
            check_characters(name, typed)
        except InvalidPairError as error:
            raise InputError(f"{error}.") from error
        model.tokenizer.check_known(typed)
    if not model.tokenizer.encode(text):  # Some tokenizers skip spaces, and only a BOS is left.
        raise InputError(f"The text {text!r:.60} is empty to this model: it has no tokens.")
    if chat:
        text, bos = chat_text(model, text, prefill), chat_bos(bos)
    return model.tokenizer.encode_prompt(text, bos)


def _as_list(texts: Any) -> list[Any]:
    if isinstance(texts, str):
        return [texts]
    if isinstance(texts, Mapping) and "input_ids" in texts:
        raise InputError("texts is a tokenizer's output. Give the texts themselves.")
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise InputError(
            f'texts is a {type(texts).__name__}. Give its column of texts, as in frame["text"].'
        )
    listed = _listed(texts)
    if not listed:
        raise InputError("There are no texts: the list is empty.")
    return [listed] if isinstance(listed[0], numbers.Integral) else listed


def _listed(values: Any) -> list[Any]:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        raise InputError("Token ids cannot be traced. Give the texts from outside jit and vmap.")
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Iterable) or isinstance(listed, bytes | bytearray | Mapping | Set):
        raise InputError(f"{values!r:.60} is not a text, token ids or a list of them.")
    return list(listed)
