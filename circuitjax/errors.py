"""The errors and the warning that report a user's mistake."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """A model, file or setting that cannot be used. The message says why, and what to do."""


class DamagedError(InputError):
    """A stored file that cannot be read whole."""


class InputWarning(UserWarning):
    """Input that can be used, but is probably not what was meant."""


def whole(name: str, value: Any, least: int | None = None) -> int:
    """A user's argument as a whole number, of at least `least`."""
    if not isinstance(value, numbers.Integral):
        raise InputError(f"{name} is {value!r}; use a whole number.")
    if least is not None and int(value) < least:
        raise InputError(f"{name} is {value}; use {least} or more.")
    return int(value)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name, if a known one is near it.

    >>> suggestion("IOl", ["ioi", "boolean"]), suggestion("x", ["ioi"])
    (' Did you mean ioi?', '')
    """
    close = difflib.get_close_matches(str(word).lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
