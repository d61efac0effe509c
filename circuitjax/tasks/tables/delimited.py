"""CSV and its relatives, as people and spreadsheets save them.

The header says how the file is read. No row changes how another is read.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterator

from circuitjax.errors import InputError
from circuitjax.tasks.tables import headers
from circuitjax.tasks.tables.headers import Request, column_name

DELIMITERS = ",\t;|"

_TITLE_CHARACTERS = 2**20
_NO_DELIMITER = "\0"  # For files of one column. It never splits: text with a NUL is refused.
# Lines above a header that say nothing: empty rows, and Excel's "sep=;".
_NO_TITLE = re.compile(r'[\s\ufeff,;|"]*+|"?sep=.?"?\s*', re.IGNORECASE)
_MARKDOWN_RULE = re.compile(r"(?=.*[|+])(?=.*-)[-\s|:+]++")


def records(text: str, request: Request) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row with the line on which it starts."""
    # Line breaks that are like the first one become LF, also inside cells.
    first_break = re.search(r"\r\n?|\n", text)
    table = text.replace(first_break[0], "\n") if first_break else text
    top = io.StringIO(table[:_TITLE_CHARACTERS], newline="").readlines()[: headers.TITLE_LINES]
    if (found := _find_header(top, request)) is None:
        return lines(text, _column_of_lines(top, request))
    start, delimiter = found
    if delimiter == "|" and _MARKDOWN_RULE.fullmatch("".join(top[start + 1 : start + 2])):
        raise InputError(
            "this is a Markdown table, which cannot show whether a text starts with a space. Save "
            "it as CSV."
        )
    titles = [line.strip() for line in top[:start] if not _NO_TITLE.fullmatch(line)]
    request.note_title(titles, start + 1, headers.LINES_HINT if request.lines_as else "")
    if request.lines_as and not titles and f"{delimiter} " in top[start]:  # It may be a sentence.
        header = top[start].strip()[:100]
        request.notes.append(f"{header!r} is taken for the header. {headers.LINES_HINT}")
    rows = _split(table[sum(map(len, top[:start])) :], start + 1, delimiter, request)
    return _rows_below_header(rows, delimiter, request)


def lines(text: str, column: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each line that is not blank, as typed."""
    numbered = enumerate(io.StringIO(text, newline=None), 1)
    return ((number, {column: line.rstrip("\n")}) for number, line in numbered if line.strip())


def _column_of_lines(top: list[str], request: Request) -> str:
    """The column that each line is, in a file that starts with these lines and has no header."""
    first, second, *_ = [*filter(None, map(str.strip, top)), "", ""]
    # Words between delimiters, with no spaces, are the header of a table without our columns.
    names = re.fullmatch(rf'[\w"]*+([{DELIMITERS}])[\w"{DELIMITERS}]++', first)
    column = request.column_of_lines(first, is_table=bool(names and names[1] in second))
    if rows := [number for number, line in enumerate(top, 1) if column_name(line) == column]:
        request.notes[-1] += f" If row {rows[0]} is the header, remove the lines above it."
    return column


def _rows_below_header(
    rows: Iterator[tuple[int, list[str]]], delimiter: str, request: Request
) -> Iterator[tuple[int, dict[str, str]]]:
    """The non-empty rows, with the names that the first row gives their cells."""
    number, header = next(rows)
    names = headers.column_names(header, request.expected, number)
    header_size, header_names = len("".join(header)), sorted(names)
    known, has_spaces = request.known(header), False
    for number, cells in rows:
        if "".join(cells[len(header) :]).strip():
            raise InputError(
                f"row {number} has {len(cells)} cells, but the header has {len(header)}. Put "
                f"double quotes around text that contains {delimiter!r}."
            )
        content = "".join(cells).lstrip("\ufeff")
        if len(header) == 1:  # A blank cell in quotes is a missing value, and not an empty row.
            yield number, {names[0]: content}
        elif len(content) == header_size and sorted(map(column_name, cells)) == header_names:
            names = list(map(column_name, cells))  # Joined files repeat the header, in any order.
        elif content.strip():
            record = dict(itertools.zip_longest(names, cells, fillvalue=""))
            if not has_spaces and (has_spaces := _is_spaced_out(record, known)):
                request.notes.append(
                    f"in row {number}, a space starts every cell but the first, and is kept as "
                    f"text: {headers.quoted(cells)}. Remove the spaces that are not meant."
                )
            record.pop("", None)  # Unnamed columns, such as pandas' index.
            yield number, record


def _is_spaced_out(record: dict[str, str], known: set[str]) -> bool:
    """Whether a space starts every cell but the first, in a column of prompts too."""
    first, *others = [name for name, cell in record.items() if cell] or [""]
    return (
        all(record[name].startswith(" ") for name in others)
        and any(name in known and not headers.ANSWER.search(name) for name in others)
        and not record[first].startswith(" ")
    )


def _find_header(top: list[str], request: Request) -> tuple[int, str] | None:
    """The index of the line, and the delimiter, that show the most expected column names."""
    scores = {}
    for start, delimiter in itertools.product(range(len(top)), _NO_DELIMITER + DELIMITERS):
        if not any(rank := request.rank(top[start].split(delimiter))):
            continue
        own, *below = (line.count(delimiter) for line in top[start:] if line.strip())
        is_one_column = not (own and any(below))
        if request.lines_as and is_one_column and _has_texts(top[:start]):
            continue  # Among plain lines, a later one is a text whatever it says.
        # A title may hold a column's name too. So a tie goes to the line with the most
        # delimiters, provided that every line below it has as many.
        scores[start, delimiter] = rank, own if below and min(below) >= own else 0
    return max(scores, key=scores.__getitem__, default=None)


def _has_texts(above: list[str]) -> bool:
    """Whether lines may be texts. Comments are not, nor is a title above a CSV's empty row."""
    if above and above[-1].strip() == '""':
        return False
    return not all(line.startswith("#") or _NO_TITLE.fullmatch(line) for line in above)


def _split(
    text: str, number: int, delimiter: str, request: Request
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that is not a blank line, with its line, counted from `number`.

    Tab-separated and one-column files often hold quotes as text. There, a row whose quotes do not
    enclose cells is read as typed.
    """
    mark, quoted = re.escape(delimiter), r'"(?:[^"]++|"")*+"'
    cell = rf'(?:{quoted}|(?!")[^{mark}\r\n]*+)'
    # In a spaced row, a space follows every delimiter, except before a quoted or an empty cell.
    spaced_row = re.compile(rf"{cell}(?:{mark}(?: {cell}|{quoted})?)*+(?:\r\n?|\n|\Z)")
    separator_space = re.compile(rf"(\A{quoted})|({mark}) ?({quoted})?")
    is_spaced = re.match(rf"{cell}{mark} ", text) and spaced_row.match(text)
    file = io.StringIO(text, newline="")
    reader = csv.reader(file, delimiter=delimiter, strict=True)
    first: dict[str, int] = {}  # The first row of each kind.
    while (start := file.tell()) < len(text):
        try:
            if is_spaced and (row := spaced_row.match(text, start)):
                file.seek(row.end())
                cells = next(csv.reader([separator_space.sub(r"\1\2\3", row[0])], reader.dialect))
            else:
                if is_spaced:
                    first.setdefault("unspaced", number)
                cells = next(reader)
        except csv.Error as error:
            if delimiter not in ("\t", _NO_DELIMITER):
                raise InputError(_fault(error, number)) from error
            file.seek(start)
            cells = file.readline().rstrip("\r\n").split(delimiter)
            first.setdefault("as typed", number)
        typed = text[start : file.tell()]
        if '"' in typed and typed.count('"') > "".join(cells).count('"'):
            first.setdefault("quoted", number)
        if typed.lstrip("\ufeff").strip():
            yield number, cells
        number += typed.count("\n") + typed.count("\r") - typed.count("\r\n")
    if "unspaced" in first:
        request.notes.append(
            f"a space follows every {delimiter!r} of the header, so it is dropped in rows that are "
            f"typed alike. Row {first['unspaced']} is not, and keeps its spaces. Type all alike."
        )
    if "as typed" in first and "quoted" in first:
        request.notes.append(
            f"the double quotes of row {first['as typed']} enclose no cell and are kept as text, "
            f"but those of row {first['quoted']} are dropped. To keep a quote, write it twice "
            "inside a quoted cell."
        )


def _fault(error: csv.Error, number: int) -> str:
    if "field limit" in str(error):
        cause = f"a cell is over the limit of {csv.field_size_limit():,} characters"
        return f"row {number}: {cause}, or its quote is never closed."
    return (
        f"row {number} has a misplaced or unclosed double quote. Put quotes around the whole "
        'cell, and write each quote inside it twice: "She said ""yes"" to".'
    )
