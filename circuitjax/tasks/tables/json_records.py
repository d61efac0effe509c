"""JSON tables: a list of objects, one object after another, or pandas' layouts."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from circuitjax.errors import InputError
from circuitjax.tasks.tables import headers
from circuitjax.tasks.tables.headers import Request

DELIMITERS = ",:[{"  # One of them stands before each key and each value.

_GAP = re.compile(r"[\s,\ufeff]*+")  # What may stand between values.
# A table that starts with comments is still JSON, and so is refused as that.
_START = re.compile(r"""(?:[\s,]++|(?:#|//)[^\r\n]*+)*+(\{\s*["'}]|\[\s*[{\["\]]|\[\s*\n\s*[/#])""")


def is_json(text: str, request: Request) -> bool:
    """Whether the text starts as a JSON table does. A title such as "[draft]" does not.

    Quoted lines may also be plain text or a CSV, so only a file's name makes them JSON Lines.
    """
    is_named = {".json", ".jsonl", ".ndjson"}.intersection(map(str.lower, request.suffixes))
    are_strings = bool(request.lines_as and is_named) and text.lstrip().startswith('"')
    return are_strings or _START.match(text) is not None


def records(text: str, request: Request) -> Iterator[tuple[int, Any]]:
    """Each record with its row number: its line, or its position if the file is one table."""
    values = _values(text if "\n" in text else text.replace("\r", "\n"))
    first, second = next(values), next(values, None)
    rows: Iterable[tuple[int, Any]] = [first]
    if second is not None:
        rows = itertools.chain([first, second], values)
    elif not isinstance(first[1], str) and (table := _table(first[1], request)) is not None:
        rows = enumerate(table, 1)
    for number, row in rows:
        yield number, {request.lines_as: row} if request.lines_as and isinstance(row, str) else row


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """The top-level values, each with its first line."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_conflicts)
    line, start, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = "JSON has no comments" if text.startswith(("#", "//"), error.pos) else error.msg
            place = f"line {error.lineno}, column {error.colno}"
            raise InputError(f"row {line} is not valid JSON: {cause} ({place}).") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"row {line} cannot be read as JSON: {error}.") from error
        yield line, value


def _without_conflicts(items: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in items:
        if key in values and values[key] != value:
            raise ValueError(f"an object has two values for {key!r}")
        values[key] = value
    return values


def _table(value: Any, request: Request) -> Iterable[Any] | None:
    """The records of a file's only value, or None if that value is itself one record.

    `pandas.read_json` would turn whole numbers into floats in a column with a missing cell.
    """
    if isinstance(value, list):
        return value
    columns, data = value.get("columns"), value.get("data")
    if _is_list_of(columns, str) and _is_list_of(data, list):
        return (dict(zip(columns, cells, strict=False)) for cells in data)
    parts, own = list(value.values()), request.rank(value)
    # {"prompts": [record]}. Other entries may describe the file, even under a column's name.
    lists = [key for key in value if _is_list_of(value[key], dict) and not request.known([key])]
    tables = [key for key in lists if not any(own) or request.rank(value[key][0]) > own]
    if len(tables) > 1:
        raise InputError(
            f"there are several lists of rows, {headers.quoted(tables)}. Save the one to use by "
            "itself."
        )
    if tables:
        return value[tables[0]]
    if not any(own):
        return parts if all(isinstance(part, dict) for part in parts) else None  # {index: record}
    if all(isinstance(part, dict) for part in parts):  # {column: {index: cell}}
        indices = dict.fromkeys(index for part in parts for index in part)
        return ({name: part.get(index) for name, part in value.items()} for index in indices)
    if all(isinstance(part, list) for part in parts):  # {column: [cell]}
        if len(set(map(len, parts))) > 1:
            raise InputError("the columns have different lengths.")
        return (dict(zip(value, cells, strict=True)) for cells in zip(*parts, strict=True))
    return None


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)
