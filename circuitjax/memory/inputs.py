"""A user's texts and masks, checked."""

import numbers
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from circuitjax.errors import InputError, read_array
from circuitjax.memory.edges import MemoryEdges
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.tasks.pairs import InvalidPairError, check_characters
from circuitjax.tasks.tables import cells

Text = str | Sequence[int]


def read_text(model: Model, text: Text, bos: str = "auto") -> Tokens:
    """The checked token ids of a text. Ids are taken as they are, with no BOS added."""
    config = model.config
    is_array = isinstance(text, np.ndarray | jax.Array) and text.ndim > 0
    if not (is_array or isinstance(text, Sequence)) or isinstance(text, bytes | bytearray):
        raise InputError(f"The text is {text!r:.60}, and not a string or token ids.")
    if len(text) == 0:
        raise InputError("The text is empty.")
    if isinstance(text, str) and not model.tokenizer.has_text and text.lstrip().startswith("["):
        try:
            ids = list(cells.token_ids(text, "the text"))
        except InvalidPairError as error:
            raise InputError(f"{error}.") from error
    elif isinstance(text, str):
        try:
            check_characters("The text", text)
        except InvalidPairError as error:
            raise InputError(f"{error}.") from error
        ids = list(model.tokenizer.encode_prompt(text, bos))
        model.tokenizer.check_known(text)
    else:
        ids = text.tolist() if isinstance(text, np.ndarray | jax.Array) else list(text)
    if not 0 < len(ids) <= config.max_positions:
        raise InputError(
            f"The text has {len(ids):,} tokens, and the model takes 1 to {config.max_positions:,}."
        )
    for token in ids:
        if not (isinstance(token, numbers.Integral) and 0 <= token < config.vocab_size):
            raise InputError(f"{token!r} is not a token id from 0 to {config.vocab_size - 1}.")
    return tuple(map(int, ids))


def read_each(
    model: Model, numbered: Iterable[tuple[int, Text]], bos: str, noun: str = "Text"
) -> list[Tokens]:
    """`read_text` of each, with an error that gives the number of the first bad one."""
    tokens = []
    for number, text in numbered:
        try:
            tokens.append(read_text(model, text, bos))
        except InputError as error:
            raise InputError(f"{noun} {number}: {error}") from error
    return tokens


def read_mask(model: Model, keep: ArrayLike) -> jax.Array:
    """A mask or a stack of masks, with its shape checked."""
    keep_RS, side = read_array("keep", keep, jnp.asarray), MemoryEdges.of(model.config).size
    if keep_RS.shape[-2:] != (side, side):
        raise InputError(f"keep has shape {keep_RS.shape}; this model's masks are {(side, side)}.")
    return keep_RS
