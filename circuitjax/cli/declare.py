"""Declares flags in tables, by hand or from a dataclass's fields, and hands them to absl."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from types import UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin

from absl import flags

from circuitjax.errors import suggestion
from circuitjax.requests.request import Request


class Flag(NamedTuple):
    """One flag, in a table from names to flags.

    Attributes:
      default: Its default, which gives its type. A type, such as `int`, makes the default None.
        A list makes a flag whose values are separated by commas.
      help: Whole sentences for `--help`, which adds the default and any choices that they omit.
      choices: The strings that it accepts. By default it accepts any.
      least: The smallest number that it accepts.
      required: Whether it must be given.
      repeated: Whether it may be given several times, which makes its value a list.
    """

    default: Any
    help: str
    choices: Sequence[str] = ()
    least: float | None = None
    required: bool = False
    repeated: bool = False


def flags_of(request: type[Request], *, without: Collection[str] = ()) -> dict[str, Flag]:
    """A flag for each field of a request, with the field's default, limits and description."""
    table, described = {}, request.described()
    for field in dataclasses.fields(request):  # type: ignore[arg-type]
        if (name := field.name) in without:
            continue
        kinds = (
            get_args(field.type) if get_origin(field.type) in (Union, UnionType) else [field.type]
        )
        kind: Any = kinds[0] if kinds[0] in (bool, int, float, str) else list
        default: Any = None if field.default is dataclasses.MISSING else field.default
        if kind is list:
            default = [str(each) for each in default or ()]
        table[name] = Flag(
            kind if default is None else kind(default),
            described[name].replace("`", ""),
            request.choices.get(name, ()),
            request.least.get(name),
        )
    return table


def definer(table: Mapping[str, Flag]) -> Callable[[flags.FlagValues], None]:
    """A program's `define`: the function that adds the table's flags to absl's `FlagValues`."""

    def define(values: flags.FlagValues) -> None:
        for name, flag in table.items():
            values[name] = _absl_flag(name, flag)
            if flag.required:
                flags.register_validator(name, lambda v: v is not None, "it is required.", values)

    return define


def _absl_flag(name: str, flag: Flag) -> flags.Flag:
    kind, default, about = type(flag.default), flag.default, flag.help
    if isinstance(default, type):
        kind, default = default, None
    if not set(flag.choices) <= set(re.findall(r"\w+", about)):
        about = f"<{'|'.join(flag.choices)}> {about}"
    if kind is bool:
        return flags.BooleanFlag(name, default, about)
    parser: flags.ArgumentParser[Any] = flags.ArgumentParser()
    serializer: flags.ArgumentSerializer[Any] = flags.ArgumentSerializer()
    if flag.choices:
        parser = _ChoiceParser(flag.choices)
    elif kind is list:
        parser, serializer = flags.ListParser(), flags.CsvListSerializer(",")
    elif kind is int:
        parser = flags.IntegerParser(None if flag.least is None else int(flag.least))
    elif kind is float:
        parser = flags.FloatParser(flag.least)
    flag_class = flags.MultiFlag if flag.repeated else flags.Flag
    made: flags.Flag = flag_class(parser, serializer, name, default, about)
    made.help = about  # MultiFlag appends a line of its own.
    return made


class _ChoiceParser(flags.EnumParser):
    """Adds the nearest choice to absl's message about a mistyped one."""

    def parse(self, argument: str) -> str:
        try:
            return super().parse(argument)
        except ValueError as error:
            raise ValueError(f"{error}.{suggestion(argument, self.enum_values)}") from None
