"""Result files. Each appears whole or not at all, and none is a pickle."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from circuitjax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is completely written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Writes indented UTF-8 JSON."""
    with atomic(path) as file:
        file.write(json.dumps(value, indent=2, ensure_ascii=False).encode() + b"\n")


def write_arrays(path: Path, **arrays: Any) -> None:
    """Writes an `.npz`."""
    with atomic(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads a whole `.npz`."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except Exception as error:  # A damaged archive raises from zipfile, zlib or numpy.
        raise InputError(f"Cannot read {path}: {error}") from error


def write_table(path: Path, table: "pd.DataFrame") -> None:
    """Writes a CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    texts = table.select_dtypes(exclude=["number", "bool"]).columns
    inert = table.copy()
    for name in texts:
        inert[name] = table[name].map(_inert)
    with atomic(path) as file:
        inert.to_csv(file, index=False, lineterminator="\n")


def read_table(path: Path, text_columns: tuple[str, ...] = ()) -> "pd.DataFrame":
    """Reads what `write_table` wrote. The named columns stay text, even "007" or "NA"."""
    import pandas as pd

    try:
        kinds = dict.fromkeys(text_columns, str)
        table = pd.read_csv(path, dtype=kinds, keep_default_na=False, na_values=[""])
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    for name in table.columns.intersection(text_columns):
        table[name] = table[name].fillna("").str.removeprefix("'")
    return table


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r'"))
    return f"'{cell}" if risky else cell
