"""Files of plain texts."""

import os
import re
from pathlib import Path

from circuitjax.errors import InputError, warn
from circuitjax.tasks.pairs import InvalidPairError, check_characters
from circuitjax.tasks.tables import cells, decoding, json_records, reading


def read_texts(
    path: str | os.PathLike[str], *, encoding: str | None = None, lines: bool = False
) -> list[tuple[int, str]]:
    """Each row's number and its `text` column, or each line. A missing cell is the empty text."""
    rows = reading.read_rows(path, ["text"], encoding=encoding, lines_as="text", lines=lines)
    return [(row.number, text_cell(path, row, "text")) for row in rows]


def json_strings(path: str | os.PathLike[str], encoding: str | None) -> list[tuple[int, str]]:
    """The numbered texts of a JSON list of strings, or of JSON Lines of strings. Otherwise none.

    Quoted lines may also be plain text or a CSV, so only a file's name makes them JSON Lines.
    """
    notes: list[str] = []
    text = ""
    try:
        if not (file := Path(path).expanduser()).is_file():  # A pipe can be read only once.
            return []
        text = decoding.decode(reading.read_bytes(file), encoding, notes).lstrip("\ufeff")
        if json_records.has_more_values(text, reading.MAX_ROWS):
            return []
        values = list(json_records.values_in(text, notes))
        if len(values) == 1 and isinstance(values[0][1], list):
            values = list(enumerate(values[0][1], 1))
        elif not {".json", ".jsonl", ".ndjson"} & set(map(str.lower, file.suffixes)):
            return []
    except (InputError, OSError, RuntimeError, ValueError) as error:
        if re.match(r"\s*\[\s*\n", text):  # No text is a bracket alone.
            raise InputError(f"{os.fspath(path)}: {error}") from error
        return []  # `read_rows` says what is wrong.
    if not all(isinstance(value, str) for _, value in values):
        return []
    for note in notes:
        warn(f"{file.name}: {note}")
    return values


def text_cell(path: str | os.PathLike[str], row: reading.Row, column: str) -> str:
    """One cell as text, or an error that says where it is."""
    value = row.values.get(column)
    if not isinstance(value, str) and reading.is_blank(value):
        return ""
    try:
        return check_characters(column, cells.text(value, column))
    except InvalidPairError as error:
        raise InputError(f"{os.fspath(path)}: row {row.number}: {error}.") from error
