"""Single prompts, with no counterfactual, as checked token ids."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import jax

from circuitjax.choices import BOS_MODES
from circuitjax.doubts import doubt
from circuitjax.errors import InputError, one_of
from circuitjax.models.chat import Chat, Messages, chat_bos, chat_text, check_chat
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens, is_conversation
from circuitjax.tasks.pairs import check_text
from circuitjax.tasks.tables import cells

Prompt = str | Sequence[int] | Messages
Prompts = Prompt | Iterable[Prompt]


@dataclasses.dataclass(frozen=True)
class Texts:
    """Prompts as a file or the command line gave them.

    Attributes:
      places: Where each is from, for an error about it.
      targets: Each one's token to explain, if the file has a column of them.
      warnings: What was noted as the file was read.
    """

    prompts: Sequence[Prompt]
    places: Sequence[str] = ()
    targets: Sequence[str | None] | None = None
    warnings: Sequence[str] = ()


@contextlib.contextmanager
def naming(places: Sequence[str], index: int, count: int) -> Iterator[None]:
    """Starts an error about one of `count` texts with where it is."""
    try:
        yield
    except InputError as error:
        if not places and count == 1:
            raise
        place = places[index] if places else f"Text {index + 1} of {count:,}"
        raise InputError(f"{place}: {error}") from error


def encode_prompts(
    model: Model,
    texts: Prompts | Texts,
    *,
    bos: str = "auto",
    chat: Chat = False,
    prefill: str = "",
) -> list[Tokens]:
    """The token ids of one prompt or of several. An error names the first bad one, from 1.

    Args:
      model: Its tokenizer, vocabulary and context are used, and its weights are not read.
      texts: A text, a list of token ids, or a sequence of either. Ids are taken as they are.
      bos: "auto" starts a text as the tokenizer or the chat template does; or "always", "never".
      chat: As in `forward`.
      prefill: With `chat`, the start of the model's answer.
    """
    one_of("bos", bos, BOS_MODES)
    check_chat(model, chat, prefill)
    given, encoded = texts if isinstance(texts, Texts) else Texts(_as_list(texts)), []
    for index, prompt in enumerate(given.prompts):
        with naming(given.places, index, len(given.prompts)):
            encoded.append(encode_prompt(model, prompt, bos=bos, chat=chat, prefill=prefill))
    are_ids = given is not texts and not (
        chat or any(isinstance(each, str) for each in given.prompts)
    )
    if are_ids and (padding := model.tokenizer.padding_in(encoded)):
        doubt("padding", f"Some of these {padding}.")
    return encoded


def encode_prompt(
    model: Model,
    prompt: Prompt,
    *,
    bos: str = "auto",
    chat: Chat = False,
    prefill: str = "",
    any_length: bool = False,
) -> Tokens:
    """The same for one prompt, for a caller that has run `check_chat` and numbers its own rows."""
    if is_conversation(prompt) and not chat:
        raise InputError(
            "A list of messages needs the chat template. Give --chat (in Python, chat=True)."
        )
    if isinstance(prompt, str) and not model.tokenizer.has_text and prompt.lstrip()[:1] == "[":
        prompt = cells.token_ids(prompt, "the text")
    if isinstance(prompt, str) or is_conversation(prompt):
        tokens: Sequence[Any] = _encode(model, prompt, bos, chat, prefill)
    elif chat:
        raise InputError(f"chat puts text in a template, and {prompt!r:.60} is not text.")
    else:
        tokens = _listed(prompt)
    config = model.config
    if not tokens:
        raise InputError("The text is empty.")
    if len(tokens) > config.max_positions and not any_length:
        raise InputError(
            f"The text has {len(tokens):,} tokens{' in its chat template' if chat else ''}, past "
            f"the model's context of {config.max_positions:,}. Shorten it."
        )
    for token in tokens:
        if not isinstance(token, numbers.Integral) or not 0 <= int(token) < config.vocab_size:
            raise InputError(f"{token!r:.60} is not a token id from 0 to {config.vocab_size - 1}.")
    return tuple(map(int, tokens))


def _encode(model: Model, text: Any, bos: str, chat: Chat, prefill: str) -> Tokens:
    if is_conversation(text):
        return _encode(model, chat_text(model, text, prefill, chat=chat), chat_bos(bos), False, "")
    if not text:
        raise InputError("The text is empty.")
    check_text(model.tokenizer, "The text", text)
    check_text(model.tokenizer, "The prefill", prefill)
    if not model.tokenizer.encode(text):  # Some tokenizers skip spaces, and only a BOS is left.
        raise InputError(f"The text {text!r:.60} is empty to this model: it has no tokens.")
    if chat:
        text, bos = chat_text(model, text, prefill, chat=chat), chat_bos(bos)
    return model.tokenizer.encode_prompt(text, bos)


def _as_list(texts: Any) -> list[Any]:
    if isinstance(texts, str) or is_conversation(texts):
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
