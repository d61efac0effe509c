"""What the formats share about a table's header and the title above it."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from circuitjax.errors import InputError

TITLE_LINES = 100
LINES_HINT = "If every line is a text, give --lines."

# Other commands know these columns, so a file of texts that starts with one has a header.
TEXT_NAMES = ("prompt", "sentence", "question", "clean")
ANSWER = re.compile(r"(correct|answer|label|target)s?$")  # The names of columns of answers.
_QUOTED_LINES = 5


class NoColumnError(InputError):
    """A file has none of the expected columns. `found` has the words that it starts with."""

    def __init__(self, message: str, found: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.found = found


@dataclasses.dataclass(frozen=True)
class Request:
    """What is wanted of one file, and what its user must be told about how it was read.

    Attributes:
      expected: As for `read_rows`.
      lines_as: As for `read_rows`.
      suffixes: Those of the file's name.
      notes: Whole sentences, which become warnings once the file is read.
    """

    expected: Collection[str]
    lines_as: str | None = None
    suffixes: Sequence[str] = ()
    notes: list[str] = dataclasses.field(default_factory=list)

    def known(self, cells: Iterable[Any]) -> set[str]:
        """The expected column names among these cells."""
        return set(map(column_name, cells)).intersection(self.expected)

    def rank(self, cells: Iterable[Any]) -> tuple[int, int]:
        """How well the cells serve as a header. Single letters are also data, and count least."""
        names = self.known(cells)
        return sum(len(name) > 1 for name in names), len(names)

    def note_title(self, lines: Sequence[str], header_row: int, hint: str = "") -> None:
        """Quotes the lines that are skipped above a header."""
        if lines:
            note = f"row {header_row} is taken for the header, so these lines above it are skipped"
            self.notes.append(f"{note}: {quoted(lines)}. {hint}".rstrip())

    def column_of_lines(self, first_line: str, is_table: bool) -> str:
        """The column that each line is, in a file with no header. Refuses one that needs it."""
        if not self.lines_as or is_table or column_name(first_line) in TEXT_NAMES:
            raise NoColumnError(
                f"found no header with any of the columns {', '.join(self.expected)}. The file "
                f"starts with {first_line[:100]!r}.",
                re.findall(r"\w+", first_line[:100].lower()),
            )
        self.notes.append(
            f"the file does not start with a header that has the column {self.lines_as}, so each "
            f"line is read as one, from {first_line[:60]!r} on."
        )
        return self.lines_as


def column_names(header: Iterable[Any], expected: Collection[str], number: int) -> list[str]:
    """The header's names in lower case. None of the expected ones may occur twice.

    >>> column_names([" Clean", "Correct idx"], ["clean"], 1)
    ['clean', 'correct_idx']
    """
    names = [column_name(cell) for cell in header]
    if "template" in names and "clean" not in names:  # Any column may be that of a slot.
        expected = [*expected, *filter(None, names)] if "correct" in names else expected
    for name in expected if len(set(names)) < len(names) else ():
        if names.count(name) > 1:
            raise InputError(f"row {number} has two columns named {name}. Rename or remove one.")
    return names


def column_name(cell: Any) -> str:
    """A header's cell in lower case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", str(cell).replace("\ufeff", "").strip().strip('"').lower())


def quoted(lines: Sequence[str]) -> str:
    """The first few lines in quotes, for a message.

    >>> quoted("abcdefg")
    "'a', 'b', 'c', 'd', 'e' and 2 more"
    """
    shown = ", ".join(repr(line[:100]) for line in lines[:_QUOTED_LINES])
    rest = len(lines) - _QUOTED_LINES
    return f"{shown} and {rest:,} more" if rest > 0 else shown
