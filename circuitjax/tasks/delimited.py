"""CSV and its relatives, as people and spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from circuitjax.errors import InputError, warn

_DELIMITERS = ",\t;|"
_TITLE_LINES = 100
_NO_DELIMITER = "\0"  # The reader refuses text that holds one.


def records(text: str, expected: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row below the header, with the line on which it starts."""
    text = _without_closing_fence(_plain_line_ends(text))
    start, delimiter = _find_header(text, expected)
    titles = itertools.islice(io.StringIO(text, newline=""), start)
    text = _without_separator_spaces(text[sum(map(len, titles)) :], delimiter)
    # Tab-separated and one-column files are often written with no quoting at all.
    unquoted = delimiter in ("\t", _NO_DELIMITER) and not _is_well_quoted(text, start, delimiter)
    cell = f"[^{delimiter}\r\n]"
    if unquoted and (quoted := re.search(f'(?<!{cell})"{cell}*"(?!{cell})', text)):
        warn(
            f"Not every double quote in the file is paired, so all are kept as text: also those "
            f"of row {start + 1 + text.count(chr(10), 0, quoted.start())}, {quoted[0][:40]}"
        )
    rows = _split(text, start, delimiter, csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL)
    number, header = next(rows)
    names = column_names(header, expected, number)
    header_size, header_names = len("".join(header)), sorted(names)
    lines = io.StringIO(text, newline="").readlines() if len(header) == 1 else []
    for number, cells in rows:
        if len(cells) > len(header) and "".join(cells[len(header) :]).strip():
            raise InputError(
                f"row {number} has {len(cells)} cells, but the header has {len(header)}. Put "
                f"double quotes around text that contains {delimiter!r}."
            )
        content = "".join(cells).lstrip("\ufeff")
        if lines:  # With one column, quotes tell a blank cell from an empty row.
            if content.strip() or lines[number - start - 1].startswith('"'):
                yield number, {names[0]: content}
        elif len(content) == header_size and sorted(map(_column_name, cells)) == header_names:
            names = list(map(_column_name, cells))  # Joined files repeat the header, in any order.
        elif content.strip():
            record = dict(itertools.zip_longest(names, cells, fillvalue=""))
            record.pop("", None)  # Unnamed columns, such as pandas' index.
            yield number, record


def has_header(text: str, expected: Collection[str]) -> bool:
    """Whether a line names an expected column, or the first looks as if it named others."""
    first = text.lstrip().splitlines()[0]
    if re.fullmatch(f'[\\w"{_DELIMITERS}]+', first):
        return True
    try:
        _find_header(_plain_line_ends(text), expected)
    except InputError:
        return False
    return True


def column_names(header: Iterable[Any], expected: Collection[str], number: int) -> list[str]:
    """The header's names in lower case. None of the expected ones may occur twice.

    >>> column_names([" Clean", "Correct idx"], ["clean"], 1)
    ['clean', 'correct_idx']
    """
    names = [_column_name(cell) for cell in header]
    for name in expected:
        if names.count(name) > 1:
            raise InputError(f"row {number} has two columns named {name}. Rename or remove one.")
    return names


def _column_name(cell: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(cell).replace("\ufeff", "").strip().strip('"').lower())


def _plain_line_ends(text: str) -> str:
    """Where all line breaks are of one kind, those inside cells are the editor's too."""
    returns, feeds = text.count("\r"), text.count("\n")
    if not feeds:
        return text.replace("\r", "\n")
    return text.replace("\r\n", "\n") if returns == feeds == text.count("\r\n") else text


def _without_closing_fence(text: str) -> str:
    """A table copied from Markdown. The opening fence is skipped as a title."""
    body, _, last = text.rstrip().rpartition("\n")
    return f"{body}\n" if last.strip() == "```" and text.lstrip().startswith("```") else text


def _find_header(text: str, expected: Collection[str]) -> tuple[int, str]:
    """The count of lines above the header, and the delimiter: what shows most expected names."""
    lines = list(itertools.islice(io.StringIO(text[: 2**20], newline=""), _TITLE_LINES))

    def matches(place: tuple[int, str]) -> int:
        cells = lines[place[0]].split(place[1])
        return len({_column_name(cell) for cell in cells}.intersection(expected))

    def columns(place: tuple[int, str]) -> int:
        """Its delimiters, if every line below has as many. A title may hold a column's name."""
        own, *below = (line.count(place[1]) for line in lines[place[0] :] if line.strip())
        return own if below and min(below) >= own else 0

    places = list(itertools.product(range(len(lines)), _NO_DELIMITER + _DELIMITERS))
    best = max(places, key=lambda place: (matches(place), matches(place) and columns(place)))
    if not matches(best):
        raise InputError(
            f"found no header with any of the columns {', '.join(expected)}. The file starts "
            f"with {text.lstrip()[:100].splitlines()[0]!r}."
        )
    return best


def _without_separator_spaces(text: str, delimiter: str) -> str:
    """If a space follows every delimiter, even in the header, it is not part of the cells.

    >>> _without_separator_spaces('a, b\\n"x, y",  z', ",")
    'a,b\\n"x, y", z'
    """
    mark, quoted = re.escape(delimiter), r'"(?:[^"]|"")*+"'
    separators = re.compile(rf"^{quoted}|{mark}(?P<space> ?)(?P<cell>{quoted})?", re.MULTILINE)
    spaced = False
    for found in separators.finditer(text):
        # Once the header has shown the habit, a quoted or empty cell may do without the space.
        excused = found["cell"] or text[found.end() : found.end() + 1] in f"{delimiter}\r\n"
        if found["space"] == "" and not (spaced and excused):
            return text
        spaced = spaced or bool(found["space"])
    return separators.sub(lambda m: delimiter + (m["cell"] or "") if m["space"] else m[0], text)


def _is_well_quoted(text: str, start: int, delimiter: str) -> bool:
    try:
        if '"' in text:
            for _ in _split(text, start, delimiter, csv.QUOTE_MINIMAL):
                pass
    except InputError:
        return False
    return True


def _split(text: str, start: int, delimiter: str, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row of `text`, which has `start` lines above it in the file."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a cell is over the limit of {csv.field_size_limit():,} characters"
            raise InputError(f"row {number}: {cause}, or its quote is never closed.") from error
        raise InputError(
            f"row {number} has a stray or unclosed double quote. Put quotes around the whole "
            'cell, and write each quote inside it twice: "She said ""yes"" to".'
        ) from error
