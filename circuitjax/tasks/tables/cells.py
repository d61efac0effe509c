"""A row's cells as text, numbers or lists, whichever format they were saved in."""

import ast
import json
import numbers
import re
from collections.abc import Mapping
from typing import Any

from circuitjax.models.tokenizer import Tokens, is_conversation
from circuitjax.tasks.pairs import InvalidPairError
from circuitjax.tasks.tables.reading import is_blank


def text(value: Any, name: str) -> str:
    """The cell as text. A Boolean or a decimal number is refused, as its spelling is lost."""
    if isinstance(value, str):
        return value
    if is_blank(value):
        raise InvalidPairError(f"{name} is empty")
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return str(value)
    raise InvalidPairError(f"{name} is {value!r:.60}, which is not text. Save it as a string")


def integer(value: Any, name: str) -> int:
    """A whole number, also as "7" or as the 7.0 that pandas writes beside a missing value."""
    if is_blank(value):
        raise InvalidPairError(f"{name} is empty")
    # "7.000" is refused: in much of the world it means 7000.
    if whole := re.fullmatch(r"\s*([+-]?\d{1,18})([.,]00?)?\s*", str(value)):
        return int(whole[1])
    raise InvalidPairError(f"{name} is {value!r:.60}, which is not a plain whole number")


def token_ids(value: Any, name: str) -> Tokens:
    """One id, a list of them, or a batch of one such list."""
    value = _nested(value)
    value = _nested(value[0]) if is_batch(value) else value
    return tuple(integer(each, name) for each in (value if isinstance(value, list) else [value]))


def is_batch(value: Any) -> bool:
    """Whether it is like [[7, 8]], which a tokenizer gives for a batch of one text."""
    value = _nested(value)
    return isinstance(value, list) and len(value) == 1 and isinstance(_nested(value[0]), list)


def texts(value: Any, name: str) -> list[str]:
    """A list of texts."""
    value = _nested(value)
    if not isinstance(value, list):
        raise InvalidPairError(f'{name} is {value!r:.60}, not a list such as ["red", "blue"]')
    return [text(each, f"an entry of {name}") for each in value]


def messages(value: Any) -> Any:
    """The cell as a tuple of chat messages, or None if it is not a list of objects with a role."""
    value = _nested(value) if not isinstance(value, str) or "role" in value else None
    return tuple(value) if is_conversation(value) else None


def fields(value: Any) -> dict[str, Any] | None:
    """An object's entries by lower-cased key, or None if the cell is not an object."""
    value = _nested(value)
    return {str(k).lower(): v for k, v in value.items()} if isinstance(value, Mapping) else None


def _nested(value: Any) -> Any:
    """Parses a list or an object, which a CSV holds as JSON or as a Python literal (pandas)."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        # NumPy prints ['a' 'b'], which Python would read as the single text "ab".
        is_numpy = re.search(r"""['"]\s+['"]""", value)
        for parse in (json.loads,) if is_numpy else (json.loads, ast.literal_eval):
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value
