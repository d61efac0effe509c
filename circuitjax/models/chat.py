"""A user's message, or a whole conversation, in the model's own chat template."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from circuitjax.choices import BOS_MODES
from circuitjax.errors import InputError, one_of
from circuitjax.models.loading.tokenizer_files import TokenizerFiles, chat_template
from circuitjax.models.model import Model, settings_folders, tokenizer_files_of
from circuitjax.models.tokenizer import is_conversation

OPEN_THINKING = (
    "would be read as a token of the model's reasoning, since the prompt ends inside a "
    "thinking block. Close the block, with a --prefill that starts with </think>"
)
_ROLES = "system", "user", "assistant", "tool"
_ANSWER = "\ue001"  # A character for private use, which no template holds.


Messages = Sequence[Mapping[str, Any]]
# Whether texts are put in the template, or the messages that come before each text there.
Chat = bool | Messages


def chat_text(
    model: Model,
    message: str | Messages,
    prefill: str = "",
    *,
    answered: bool = False,
    chat: Chat = True,
) -> str:
    """A user's message as the model reads it, then the start of its answer, up to `prefill`'s end.

    With a prefill, or if an answer is to follow directly, that is the template's own rendering of
    an answer. Otherwise it is the template's prompt for generating, which may open a thinking
    block. Encode it under `chat_bos(bos)`, for the ids of transformers' `apply_chat_template`.
    """
    files, template = _find(model)
    turns = _checked(
        [{"role": "user", "content": message}] if isinstance(message, str) else message
    )
    if turns[-1]["role"] == "assistant":  # The answer has begun.
        prefill, answered = turns.pop()["content"] + prefill, True
    turns, answered = [*_earlier(chat), *turns], answered or bool(prefill)
    turns += [{"role": "assistant", "content": prefill + _ANSWER}] if answered else []
    try:
        text = _renderer(files).apply_chat_template(
            turns, chat_template=template, add_generation_prompt=not answered, tokenize=False
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise InputError(f"The chat template of {model.name} failed: {error}") from error
    if answered and _ANSWER not in text:
        raise InputError(f"The chat template of {model.name} leaves out the model's answer.")
    return text.rpartition(_ANSWER)[0] if answered else text


def is_thinking(prompt: str) -> bool:
    """Whether a prompt ends inside a block of reasoning."""
    return prompt.rfind("<think>") > prompt.rfind("</think>")


def chat_bos(bos: str) -> str:
    """The `bos` for a templated text. A template writes its own BOS, so "auto" adds none."""
    one_of("bos", bos, BOS_MODES)
    return "never" if bos == "auto" else bos


def check_chat(model: Model, chat: Chat, prefill: str) -> None:
    """Refuses a prefill without chat, and chat for a model that has no template."""
    if not isinstance(prefill, str):
        raise InputError(f"prefill is {prefill!r:.60}; give the text that starts the answer.")
    if chat:
        _find(model)
        _earlier(chat)
    elif prefill:
        raise InputError(
            "prefill starts the answer of a chat model, so it needs chat. Turn chat on, or put "
            "the prefill at the end of the prompt."
        )


def _earlier(chat: Chat) -> list[dict[str, Any]]:
    return _checked(chat) if isinstance(chat, Sequence | Mapping) else []


def _checked(messages: Any) -> list[dict[str, Any]]:
    for each in messages if is_conversation(messages) else [None]:
        if not (
            isinstance(each, Mapping)
            and all(isinstance(each.get(x), str) for x in ("role", "content"))
        ):
            raise InputError(
                f"{each or messages!r:.80} is not a message in a list. Write each as in "
                '[{"role": "system", "content": "Be brief."}].'
            )
        if each["role"] not in _ROLES:  # Some templates would leave it out without a word.
            raise InputError(
                f"A message has the role {each['role']!r:.40}. Use {', '.join(_ROLES)}."
            )
    return [*map(dict, messages)]


def _find(model: Model) -> tuple[TokenizerFiles, str]:
    """The tokenizer's files and the template. An adapter's own template comes before its base's."""
    files = tokenizer_files_of(model)
    template = next(filter(None, map(chat_template, settings_folders(model))), None)
    if files is None or template is None:
        raise InputError(
            f"{model.name} has no chat template: there is none in its chat_template.jinja or "
            "tokenizer_config.json. Leave out chat, or use a chat model, such as an Instruct one."
        )
    return files, template


@functools.lru_cache(maxsize=4)
def _renderer(files: TokenizerFiles) -> Any:
    """transformers knows the special tokens that a template names, and runs it in a sandbox."""
    return files.read()
