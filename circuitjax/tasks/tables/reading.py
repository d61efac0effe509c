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
from circuitjax.tasks.tables import delimited, headers, json_records, spaces, spreadsheets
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
        records = _records(read_bytes(Path(path)), request, encoding, lines)
        rows = make_rows(_within_cell_limit(records), expected)
    except InputError as error:
        error.args = (f"{os.fspath(path)}: {error}",)
        raise
    for note in request.notes:
        warn(f"{Path(path).name}: {note}")
    doubt_padded_answer(rows, set(expected) - {lines_as}, Path(path).name)
    return rows


def make_rows(records: Iterable[tuple[int, Any]], expected: Collection[str]) -> list[Row]:
    """Turns (row number, mapping) pairs into rows, and drops the empty ones."""
    records = list(itertools.islice(records, MAX_ROWS + 1))
    _check_count(len(records))
    rows: list[Row] = []
    columns: dict[tuple[Any, ...], list[str]] = {}
    for number, record in records:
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


def read_bytes(path: Path) -> bytes:
    """The file's bytes, unpacked if they are gzipped. Reading stops at the size limit."""
    try:
        path = path.expanduser()
        _check_size(path.stat().st_size)
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            content = stream.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"the gzip data is damaged or cut short ({error}).") from error
    except OSError as error:
        raise InputError(f"{error.strerror or error}.") from error
    except RuntimeError as error:  # A path such as ~nobody/pairs.csv.
        raise InputError(str(error)) from error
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
    _check_cells(max(text.count("\n"), text.count("\r")))
    if lines and request.lines_as:
        return delimited.lines(text, request.lines_as)
    if text.lstrip().startswith("```"):
        raise InputError("it starts with Markdown's code fence. Remove the lines of backticks.")
    is_json = json_records.is_json(text, request)
    # Cells are counted before they are made, which could take minutes and all the memory.
    if not is_json:
        _check_cells(sum(map(text.count, delimited.DELIMITERS)))
    elif json_records.has_more_values(text, MAX_CELLS):
        _check_cells(MAX_CELLS + 1)
    return _text_records(text, request, is_json)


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
    if is_utf8 and "utf" not in chosen.lower():
        notes.append(f"the file is valid UTF-8, but is read as {encoding}. Is --encoding meant?")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _text_records(text: str, request: Request, is_json: bool) -> Iterator[tuple[int, Any]]:
    try:
        yield from (json_records if is_json else delimited).records(text, request)
    except InputError as error:
        if request.lines_as:
            error.args = (f"{error} {headers.LINES_HINT}",)
        raise


def _within_cell_limit(records: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Missing cells take no room in a file, and so are counted as the rows are made."""
    count = 0
    for number, record in records:
        count += len(record) if isinstance(record, dict) else 1
        _check_cells(count)
        yield number, record


def doubt_padded_answer(rows: Iterable[Row], known: set[str], title: str) -> None:
    """Doubts the first answer that ends in a space."""
    for row in rows:
        if name := spaces.padded_answer(row.values, known):
            doubt(
                "spacing",
                f"{title}: in row {row.number}, {name} is {row.values[name][-60:]!r}, with a "
                "trailing space, which would be scored as a token. Remove such spaces.",
            )
            return


def _parquet_records(content: bytes) -> Iterator[tuple[int, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        _check_count(file.metadata.num_rows)
        groups = [*map(file.metadata.row_group, range(file.num_row_groups))]
        _check_cells(sum(g.column(i).num_values for g in groups for i in range(g.num_columns)))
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


def _check_cells(count: int) -> None:
    if count > MAX_CELLS:
        raise InputError(
            f"there are more cells than the limit of {MAX_CELLS:,}. Use a part, of at most "
            f"{MAX_ROWS:,} rows."
        )


def _check_count(count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"there are more rows than the limit of {MAX_ROWS:,}. Use a part.")
