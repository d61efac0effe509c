"""Excel workbooks (.xlsx)."""

import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from circuitjax.errors import InputError
from circuitjax.tasks.tables import headers
from circuitjax.tasks.tables.headers import Request

# It is lower than other files' limit, as openpyxl parses only a few MiB in a second.
MAX_BYTES = 32 * 2**20

_EXCEL_ROWS = 2**20
_PLAIN_FORMATS = ("General", "0", "@")


def records(content: bytes, request: Request, lines: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    """The rows of the one sheet that has a header. With `lines`, each first cell is a text."""
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(
                    f"unpacked, the spreadsheet is over the limit of {MAX_BYTES // 2**20} MiB. "
                    "Save it as CSV."
                )
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
            results, formulas = (
                openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only)
                for data_only in (True, False)
            )
        tops = {sheet.title: _top(sheet) for sheet in results.worksheets}
        title = _sheet_to_read({title: top for title, top in tops.items() if top}, request)
        start, names = _header(tops[title], request, lines)
        place = {"min_row": start + 1, "max_row": _EXCEL_ROWS, "max_col": len(names)}
        formulas[title].reset_dimensions()
        rows = results[title].iter_rows(**place), formulas[title].iter_rows(**place)
        for number, (row, typed) in enumerate(zip(*rows, strict=True), start + 1):
            if all(cell.value is None for cell in typed):
                continue
            record = {
                name: _value(cell, source) if name in request.expected else cell.value
                for name, cell, source in zip(names, row, typed, strict=True)
                if name
            }
            is_header = all(headers.column_name(cell) == name for name, cell in record.items())
            if len(record) == 1 or not is_header:  # Joined tables repeat the header.
                yield number, record
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook raises from zipfile, zlib, XML or openpyxl.
        raise InputError(
            f"this is a zip archive, or a spreadsheet that is damaged or not .xlsx "
            f"({error!s:.100}). Unpack it, or save it as CSV."
        ) from error


def _top(sheet: Any) -> dict[int, list[str]]:
    """The sheet's first rows that are not empty, as text, by their numbers."""
    sheet.reset_dimensions()  # Some programs state a smaller size than the sheet has.
    rows = itertools.islice(sheet.values, headers.TITLE_LINES)
    texts = (["" if cell is None else str(cell) for cell in row] for row in rows)
    return {number: row for number, row in enumerate(texts, 1) if "".join(row).strip()}


def _sheet_to_read(tops: dict[str, dict[int, list[str]]], request: Request) -> str:
    if not tops:
        raise InputError("there are no rows.")
    ranks = {title: max(map(request.rank, top.values())) for title, top in tops.items()}
    best = [title for title in tops if ranks[title] == max(ranks.values())]
    if len(best) > 1 and (request.lines_as or any(ranks[best[0]])):
        raise InputError(
            f"there are several sheets, {headers.quoted(best)}. Save the one to use by itself."
        )
    if others := [title for title in tops if title != best[0]]:
        request.notes.append(f"the sheet {best[0]!r} is read, and not {headers.quoted(others)}.")
    return best[0]


def _header(top: dict[int, list[str]], request: Request, lines: bool) -> tuple[int, list[str]]:
    """The header's row, or 0 if there is none, and the columns' names."""
    is_table = any("".join(row[1:]).strip() for row in top.values())
    if request.lines_as and lines and not is_table:
        return 0, [request.lines_as]
    first = min(top)
    start = first
    if is_table or not request.lines_as:  # A tie with a title goes to the row with more cells.
        start = max(top, key=lambda n: (request.rank(top[n]), sum(map(bool, top[n]))))
    if not request.known(top[start]):
        return 0, [request.column_of_lines(", ".join(filter(None, top[first])), is_table)]
    titles = [", ".join(filter(None, row)) for number, row in top.items() if number < start]
    request.note_title(titles, start)
    return start, headers.column_names(top[start], request.expected, start)


def _value(cell: Any, source: Any) -> Any:
    """The cell's text as typed, or its number. `source` is the same cell, with its formula."""
    from openpyxl.utils.escape import unescape

    is_uncomputed = source.data_type == "f" and cell.value is None and cell.data_type == "n"
    if cell.data_type == "e" or is_uncomputed:
        raise InputError(
            f"the cell {source.coordinate} is a formula with no result: {source.value!r:.60}. Put "
            "an apostrophe before a text that starts with =, + or -, and save it from Excel."
        )
    if isinstance(cell.value, str):
        return unescape(cell.value)
    if type(cell.value) is int and cell.number_format not in _PLAIN_FORMATS:
        return float(cell.value)  # It is shown as 007 or 100%, so it is a number and no text.
    return cell.value
