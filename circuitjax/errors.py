"""The errors and the warning that report a user's mistake."""

import numbers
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
