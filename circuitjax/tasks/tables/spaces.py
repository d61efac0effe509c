"""Spaces in a table that its author probably did not mean."""

import re
from collections.abc import Mapping
from typing import Any

_ANSWER = re.compile(r"(correct|answer|label|target)s?$")


def is_spaced_out(record: Mapping[str, str], known: set[str]) -> bool:
    """Whether a space starts every cell but the first, in a column of prompts too.

    >>> is_spaced_out({"id": "1", "text": " Go to"}, {"text"})
    True
    >>> is_spaced_out({"text": "Go to", "answer": " Rome"}, {"text", "answer"})
    False
    """
    first, *others = [name for name, cell in record.items() if cell] or [""]
    return (
        all(record[name].startswith(" ") for name in others)
        and any(name in known and not _ANSWER.search(name) for name in others)
        and not record[first].startswith(" ")
    )


def padded_answer(record: Mapping[str, Any], known: set[str]) -> str | None:
    """The first column whose answer ends with a space. A prompt may: the space is its answer's.

    A cell that starts with a space is taken for an answer, whatever its column's name.
    """
    for name, cell in record.items():
        is_padded = isinstance(cell, str) and cell.endswith((" ", "\t", "\xa0")) and cell.strip()
        if is_padded and name in known and (cell.startswith(" ") or _ANSWER.search(name)):
            return name
    return None
