"""A request: one frozen dataclass that gives a call its keywords, flags, help and checks."""

import dataclasses
import functools
import inspect
import os
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

from circuitjax.choices import ABLATIONS
from circuitjax.doubts import Accept, accepting
from circuitjax.errors import check_integer, one_of

_Options = ParamSpec("_Options")
_Request = TypeVar("_Request", bound="Call")
_Model = TypeVar("_Model")
_Input = TypeVar("_Input")
_Result = TypeVar("_Result")


class Request:
    """The base of a dataclass whose fields are options, each described under `Attributes:`.

    Attributes:
      choices: For some fields, the texts that they may be.
      least: For some fields, which must be whole numbers, the smallest that they may be, if any.
    """

    choices: ClassVar[Mapping[str, Sequence[str]]] = {}
    least: ClassVar[Mapping[str, int | None]] = {}

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if name == "ablation":
                check_ablation(value)
            if name in self.choices:
                one_of(name, value, self.choices[name])
            if name in self.least:
                object.__setattr__(self, name, check_integer(name, value, self.least[name]))

    @classmethod
    def described(cls) -> dict[str, str]:
        """The description of each field, from its class's docstring or a base's."""
        text = "\n".join(inspect.cleandoc(each.__doc__ or "") for each in reversed(cls.__mro__))
        entries = dict(re.findall(r"^  (\w+): (.*(?:\n    .*)*)", text, re.M))
        names = inspect.signature(cls).parameters
        return {name: " ".join(entries.get(name, "").split()) for name in names}


def check_ablation(ablation: Any) -> None:
    """Refuses what is not an ablation's name, a survey, or a folder, which may hold one."""
    is_path = isinstance(ablation, str | os.PathLike)
    if not (Path(ablation).expanduser().is_dir() if is_path else hasattr(ablation, "constants")):
        one_of("ablation", ablation, (*ABLATIONS, "the folder of a survey"))


def ablation_name(ablation: Any) -> str:
    """What a run's settings call an ablation. A survey is its folder, if it has one."""
    ablation = getattr(ablation, "folder", ablation) or "survey"
    return ablation if ablation in ABLATIONS else str(ablation)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(Request):
    """The options of a public function.

    Attributes:
      accept: The kinds of doubtful input that are meant, by the names that their errors give.
    """

    accept: Accept = ()


def takes(
    request: Callable[_Options, _Request],
) -> Callable[
    [Callable[[_Model, _Input, _Request], _Result]],
    Callable[Concatenate[_Model, _Input, _Options], _Result],
]:
    """Turns a function of a model, an input and a request into one that takes the request's fields.

    Their descriptions join its `Args:`, and the call runs under its `accept`.
    """

    def decorate(function: Callable[[_Model, _Input, _Request], _Result]) -> Any:
        leading = list(inspect.signature(function).parameters.values())[:2]
        options = inspect.signature(request).parameters.values()
        signature = inspect.signature(function).replace(parameters=[*leading, *options])

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> _Result:
            given = signature.bind(*arguments, **keywords).arguments
            model, subject = (given.pop(each.name) for each in leading)
            asked = request(**given)  # type: ignore[call-arg]
            with accepting(asked.accept):
                return function(model, subject, asked)

        described = request.described().items()  # type: ignore[attr-defined]
        indents: dict[str, Any] = {"initial_indent": " " * 2, "subsequent_indent": " " * 4}
        entries = "".join(f"\n{textwrap.fill(f'{n}: {x}', 96, **indents)}" for n, x in described)
        about = inspect.cleandoc(function.__doc__ or "")
        call.__doc__ = re.sub(r"Args:(\n .*)*", lambda found: found[0] + entries, about)
        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate
