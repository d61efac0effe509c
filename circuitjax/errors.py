"""The errors and the warning that report a user's mistake."""

import contextlib
import contextvars
import difflib
import numbers
import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

_NOTES: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)


class InputError(ValueError):
    """A model, file or setting that cannot be used. The message says why, and what to do."""


class DamagedError(InputError):
    """A stored file that cannot be read whole."""


class CommonError(InputError):
    """An error that all processes of a run raise at the same step."""


class OutOfStepError(InputError):
    """An error in one process of a run, after which the others may still be at work."""


class InputWarning(UserWarning):
    """Something about the input or the result that a user should know. The result is right."""


class Caution(InputWarning):
    """A reason to doubt a study's findings. Its command prints it beside them instead."""


def warn(message: str, kind: type[InputWarning] = InputWarning) -> None:
    """Gives an `InputWarning`. Inside `noting`, the message is also added to its list."""
    note(message)
    warnings.warn(message, kind, stacklevel=2)


def note(message: str) -> None:
    """Adds a message to the list of the innermost `noting`, if there is one."""
    if (notes := _NOTES.get()) is not None and message not in notes:
        notes.append(message)


@contextlib.contextmanager
def noting() -> Iterator[list[str]]:
    """Collects the warnings of some work, for its report."""
    notes: list[str] = []
    token = _NOTES.set(notes)
    try:
        yield notes
    finally:
        _NOTES.reset(token)


def one_of(name: str, value: Any, allowed: Collection[Any]) -> None:
    """Refuses a user's argument that is not among those allowed."""
    if value not in list(allowed):
        names = list(map(str, allowed))
        raise InputError(
            f"{name} is {value!r}; use one of {', '.join(names)}.{suggestion(value, names)}"
        )


def check_integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """A user's argument as an int. Refuses anything but a whole number within the limits."""
    try:
        value = operator.index(value)
    except TypeError:
        raise InputError(f"{name} is {value!r}; use a whole number.") from None
    if least is not None and value < least:
        raise InputError(f"{name} is {value}; use {least} or more.")
    if most is not None and value > most:
        raise InputError(f"{name} is {value:,}, and the limit is {most:,}.")
    return value


def check_number(name: str, value: Any) -> float:
    """A user's argument as a float."""
    if not isinstance(value, numbers.Real):
        raise InputError(f"{name} is {value!r}; use a number.")
    return float(value)


def read_array(name: str, value: Any, convert: Callable[[Any], Any]) -> Any:
    """A user's argument as an array, made by NumPy's or JAX's `asarray`."""
    try:
        return convert(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name, if a known one is near it.

    >>> suggestion("IOl", ["ioi", "boolean"]), suggestion("x", ["ioi"])
    (' Did you mean ioi?', '')
    """
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]}?" if close else ""
