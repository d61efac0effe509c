"""The one reader of users' tables. It tells the format from the content, not the extension."""

import dataclasses
import gzip
import itertools
import json
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from circuitjax.doubts import doubt
from circuitjax.errors import InputError, warn
from circuitjax.tasks.tables import delimited, headers, json_records, spreadsheets
from circuitjax.tasks.tables.headers import Request

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
MAX_CELLS = 15_000_000

_FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet or .xlsx"
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted spreadsheet. Save it as .xlsx or CSV",
    b"version https://git-lfs": "a Git LFS pointer, without the data. Run `git lfs pull`",
}


@dataclasses.dataclass(frozen=True)
class Row:
    """One row of a table.

    Attributes:
      number: The line on which it starts. In a JSON list or in Parquet, its position from 1.
      values: By lower-cased column name. The cells of a CSV are text, exactly as typed.
    """

    number: int
    values: dict[str, Any]


def read_rows(
    path: str | os.PathLike[str],
    expected: Collection[str],
    *,
    encoding: str | None = None,
    lines_as: str | None = None,
    lines: bool = False,
) -> list[Row]:
    """The non-empty rows of a CSV, TSV, JSON, JSON Lines, Parquet or .xlsx file, gzipped or not.

    It warns of the lines that it skips, and of text that is probably not as it was meant.

    Args:
      path: The file.
      expected: Lower-case column names, of which the file must have at least one.
      encoding: That of a text file. By default Unicode.
      lines_as: The column that each line is, in a file of plain lines with no header.
      lines: Whether every line is a `lines_as`, even one that looks like a header or like JSON.

    Raises:
      InputError: The file is missing, damaged, ambiguous, empty or past a limit.
    """
    request = Request(expected, lines_as, Path(path).suffixes)
    try:
        rows = make_rows(_records(_read_bytes(path), request, encoding, lines), expected)
    except InputError as error:
        error.args = (f"{os.fspath(path)}: {error}",)
        raise
    for note in request.notes:
        warn(f"{Path(path).name}: {note}")
    doubt_padded_answer(rows, set(expected) - {lines_as}, Path(path).name)
    return rows


def make_rows(records: Iterable[tuple[int, Any]], expected: Collection[str]) -> list[Row]:
    """Turns (row number, mapping) pairs into rows, and drops the empty ones."""
    rows: list[Row] = []
    columns: dict[tuple[Any, ...], list[str]] = {}
    cells = 0  # Missing cells take no room in a file, and so are counted as the rows are made.
    for count, (number, record) in enumerate(records, 1):
        cells += len(record) if isinstance(record, dict) else 1
        _check_counts(rows=count, cells=cells)
        if record is None:
            continue
        if not isinstance(record, Mapping):
            raise InputError(f"row {number} is {record!r:.60}, which has no column names.")
        keys = tuple(record)
        if keys not in columns:
            columns[keys] = headers.column_names(keys, expected, number)
        # In a table of one column, a blank is a missing value and not an empty row.
        if len(keys) == 1 or not all(map(is_blank, record.values())):
            rows.append(Row(number, dict(zip(columns[keys], record.values(), strict=True))))
    if not rows:
        raise InputError("there are no rows.")
    found = list(dict.fromkeys(itertools.chain.from_iterable(columns.values())))
    if not any(name in expected for name in found):
        raise headers.NoColumnError(
            f"the columns are {', '.join(found):.200}. Expected some of: {', '.join(expected)}.",
            found,
        )
    return rows


def is_blank(value: Any) -> bool:
    """Whether a cell is missing, NaN or only white space."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def doubt_padded_answer(rows: Iterable[Row], known: set[str], title: str) -> None:
    """Doubts the first answer that ends in a space. A prompt may: the space is its answer's.

    A cell that starts with a space is taken for an answer, whatever its column's name.
    """
    for row in rows:
        for name, cell in row.values.items():
            is_padded = (
                isinstance(cell, str) and cell.endswith((" ", "\t", "\xa0")) and cell.strip()
            )
            if is_padded and name in known and (cell[0] == " " or headers.ANSWER.search(name)):
                doubt(
                    "spacing",
                    f"{title}: in row {row.number}, {name} is {cell[-60:]!r}, with a trailing "
                    "space, which would be scored as a token. Remove such spaces.",
                )
                return


def _read_bytes(path: str | os.PathLike[str]) -> bytes:
    """The file's bytes, unpacked if they are gzipped. Reading stops at the size limit."""
    try:
        with Path(path).expanduser().open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            content = stream.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"the gzip data is damaged or cut short ({error}).") from error
    except (OSError, RuntimeError) as error:  # The second is for a path such as ~nobody/pairs.csv.
        raise InputError(f"{getattr(error, 'strerror', error)}.") from error
    _check_size(len(content))
    return content


def _records(
    content: bytes, request: Request, encoding: str | None, lines: bool
) -> Iterator[tuple[int, Any]]:
    if content.startswith(b"PAR1\x15"):  # The fifth byte tells it from a title such as "PAR1".
        return _parquet_records(content)
    if content.startswith(b"PK\x03\x04"):
        return spreadsheets.records(content, request, lines)
    for start, kind in _OTHER_FORMATS.items():
        if content.startswith(start):
            raise InputError(f"this is {kind}.")
    text = _decode(content, encoding, request.notes)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"row {line} has a NUL byte, which is not text. Give a file in {_FORMATS}."
        )
    if not text or text.isspace():
        raise InputError("the file is empty.")
    _check_counts(cells=max(text.count("\n"), text.count("\r")))
    if lines and request.lines_as:
        return delimited.lines(text, request.lines_as)
    return _text_records(text, request)


def _text_records(text: str, request: Request) -> Iterator[tuple[int, Any]]:
    if text.lstrip().startswith("```"):
        raise InputError("it starts with Markdown's code fence. Remove the lines of backticks.")
    reader = json_records if json_records.is_json(text, request) else delimited
    # Cells are counted before they are made, which could take minutes and all the memory.
    _check_counts(cells=sum(map(text.count, reader.DELIMITERS)))
    try:
        yield from reader.records(text, request)
    except InputError as error:
        if request.lines_as:
            error.args = (f"{error} {headers.LINES_HINT}",)
        raise


def _decode(content: bytes, encoding: str | None, notes: list[str]) -> str:
    """The text in `encoding`, which by default is the Unicode one that its first bytes show."""
    chosen = encoding or json.detect_encoding(content)
    try:
        text = content.decode(chosen)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"row {line} is not valid text in {chosen}; save it as UTF-8, or give its encoding, "
            "such as --encoding=cp1252 for Windows in Western Europe and the Americas."
        ) from error
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"the encoding {encoding!r} is unknown. Use a name such as utf-8, cp1250 or shift_jis."
        ) from error
    is_utf8 = (
        encoding and not content.isascii() and "\ufffd" not in content.decode(errors="replace")
    )
    if "\xa0" in text:  # Text from a web page often has them, and they cannot be seen.
        line = text.count("\n", 0, text.index("\xa0")) + 1
        notes.append(f"row {line} has a no-break space (U+00A0), whose tokens are not a space's.")
    if is_utf8 and "utf" not in chosen.lower():
        notes.append(f"the file is valid UTF-8, but is read as {encoding}. Is --encoding meant?")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _parquet_records(content: bytes) -> Iterator[tuple[int, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        groups = [*map(file.metadata.row_group, range(file.num_row_groups))]
        cells = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
        _check_counts(rows=file.metadata.num_rows, cells=cells)
        _check_size(sum(group.total_byte_size for group in groups))
        records, size = [], 0
        for batch in file.iter_batches(batch_size=1024):
            size += batch.nbytes  # Repeated values are stored once, so the metadata may say less.
            _check_size(size)
            records += batch.to_pylist()
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"the Parquet data is damaged or cut short ({error}).") from error
    return enumerate(records, 1)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"the data is over the limit of {MAX_BYTES // 2**20} MiB. Use a part.")


def _check_counts(*, cells: int, rows: int = 0) -> None:
    if rows > MAX_ROWS or cells > MAX_CELLS:
        what, limit = ("rows", MAX_ROWS) if rows > MAX_ROWS else ("cells", MAX_CELLS)
        raise InputError(f"there are more {what} than the limit of {limit:,}. Use a part.")
