"""Files of texts: a table with a column of them, a JSON list of strings, or plain lines."""

import os

from circuitjax.doubts import doubt
from circuitjax.errors import InputError, noting
from circuitjax.tasks.pairs import InvalidPairError, check_characters
from circuitjax.tasks.prompts import Texts
from circuitjax.tasks.tables import cells, headers, layouts, reading

_ROLES = "text", "target"
_TARGET_NAMES = "answer", "correct", "completion", "label"  # What other tables call a target.


def read_texts(
    path: str | os.PathLike[str],
    *,
    columns: str | None = None,
    encoding: str | None = None,
    lines: bool = False,
    count: int | None = None,
    reads_targets: bool = False,
    needs_targets: bool = False,
) -> Texts:
    """The first `count` texts, and any targets. A missing cell is the empty text.

    Args:
      path: The file.
      columns: The columns of the two roles, as in "text:prompt,target:answer".
      encoding: As for `read_rows`.
      lines: As for `read_rows`.
      count: By default, all the texts.
      reads_targets: Whether to read any column of targets.
      needs_targets: Whether to doubt a column that looks like the targets, and is not read.
    """
    named, name = layouts.parse_columns(columns, _ROLES), os.fspath(path)
    text, target = (named.get(role, role) for role in _ROLES)
    with noting() as warnings:
        rows = _rows(name, text, encoding, lines, is_named="text" in named)[:count]
        has_targets = any(target in row.values for row in rows)
        if "target" in named and not has_targets:
            raise InputError(f"{name} has no column {target}, which --columns names.")
        unused = [each for each in _TARGET_NAMES if each != text and each in rows[0].values]
        if unused and needs_targets and not has_targets:
            flag = ",".join(filter(None, [columns, f"target:{unused[0]}"]))
            doubt(
                "unused_column",
                f"The column {unused[0]} of {name} is not used, so the predicted tokens would be "
                f"explained. To explain that column's tokens, give --columns={flag}.",
            )
    return Texts(
        [cells.messages(row.values.get(text)) or text_cell(path, row, text) for row in rows],
        [f"{name}: row {row.number}" for row in rows],
        [text_cell(path, row, target) or None for row in rows]
        if has_targets and reads_targets
        else None,
        warnings,
    )


def text_cell(path: str | os.PathLike[str], row: reading.Row, column: str) -> str:
    """One cell as text, or an error that says where it is."""
    value = row.values.get(column)
    if not isinstance(value, str) and reading.is_blank(value):
        return ""
    try:
        return check_characters(column, cells.text(value, column))
    except InvalidPairError as error:
        raise InputError(f"{os.fspath(path)}: row {row.number}: {error}.") from error


def _rows(
    path: str, column: str, encoding: str | None, lines: bool, is_named: bool
) -> list[reading.Row]:
    try:
        lines_as = None if is_named else column
        rows = reading.read_rows(path, [column], encoding=encoding, lines_as=lines_as, lines=lines)
    except headers.NoColumnError as error:
        if is_named:
            raise
        name = next((each for each in headers.TEXT_NAMES if each in error.found), "COLUMN")
        cause = str(error)
        if name != "COLUMN" and len(error.found) > 1:  # The first line is surely a header.
            cause = cause.removesuffix(f" {headers.LINES_HINT}")
        raise InputError(f"{cause} Name the column of texts with --columns=text:{name}.") from error
    if all(isinstance(row.values.get(column), int) for row in rows):
        raise InputError(
            f"{path}: the column {column} holds numbers, and each would be a text of its own. "
            'Write each text as a string, such as "1 2 3".'
        )
    return rows
