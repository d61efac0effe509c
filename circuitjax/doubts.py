"""Input that is probably wrong. It stops the work, unless the user accepts that kind by name."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

from circuitjax.errors import InputError, note, one_of

# docs/formats.md says what each one is.
DOUBTS = (
    "spacing",
    "answer_index",
    "same_first_token",
    "list",
    "two_layouts",
    "unused_column",
    "foreign_ids",
    "padding",
    "open_thinking",
    "missing_counterfactual",
    "unapplied_adapter",
    "poor_dictionary",
    "scored_pairs",
)

# One name, several with commas, or a list of them.
Accept = str | Iterable[str]

_ACCEPTED: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar("accepted")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class DoubtError(InputError):
    """Input that is probably wrong, and was not accepted. No flag that skips rows hides it."""


def doubt(name: str, message: str) -> None:
    """Stops with a message of the cause and the remedy. If accepted, it is noted for the report."""
    assert name in DOUBTS
    if name not in _ACCEPTED.get(()):
        raise DoubtError(
            f"{message}\nIf this is meant, give --accept={name} (in Python, accept={name!r})."
        )
    note(f"Accepted {name}: {message}")


def accepted_in(notes: Iterable[str]) -> list[str]:
    """The names that these notes say were accepted."""
    text = "\n".join(notes)
    return [name for name in DOUBTS if f"Accepted {name}: " in text]


@contextlib.contextmanager
def accepting(accept: Accept) -> Iterator[None]:
    """Accepts these kinds too, for the work inside."""
    if not isinstance(accept, Iterable):
        raise InputError(f"accept is {accept!r:.60}; give a name, or a list of them.")
    names = accept.replace(",", " ").split() if isinstance(accept, str) else list(accept)
    for name in names:
        one_of("accept", name, DOUBTS)
    token = _ACCEPTED.set(frozenset([*_ACCEPTED.get(()), *names]))
    try:
        yield
    finally:
        _ACCEPTED.reset(token)


def accepts(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Runs a public function under its keyword argument `accept`."""

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        with accepting(keywords.get("accept") or ()):  # type: ignore[arg-type]
            return function(*arguments, **keywords)

    return call
