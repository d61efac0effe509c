"""Files of arrays, tables and JSON. Each appears whole or not at all, and none is a pickle."""

import contextlib
import json
import mmap
import os
import re
import struct
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from circuitjax.errors import DamagedError, InputError

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 2
MANIFEST = "run.json"
PARTIAL_SUFFIX = ".partial"

_MAPPED_BYTES = 2**28
_COPIED_BYTES = 2**24
_SPARSE_SUFFIXES = "_values", "_coords", "_shape"


def is_first_process() -> bool:
    """Whether this process writes files: it is the only one, or the first of several."""
    jax = sys.modules.get("jax")  # A program that never imported JAX has joined no others.
    return not (jax and jax.distributed.is_initialized()) or jax.process_index() == 0


def local_path(path: str | os.PathLike[str]) -> Path:
    """A user's path. A URL is refused, since it would be taken for a folder named like `gs:`."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{path!r:.60} is not a path.")
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)):
        raise InputError(
            f"{path} is a URL, and circuitjax reads and writes only local files. Use a local "
            "folder and copy it, or mount the bucket and give the path of the mount."
        )
    return Path(path).expanduser()


def to_json(value: Any, **options: Any) -> str:
    """`json.dumps`, which also takes NumPy's numbers and arrays."""

    def plain(other: Any) -> Any:
        if not isinstance(other, np.generic | np.ndarray):
            raise TypeError(f"A {type(other).__name__} is not a JSON value.")
        return other.tolist()

    return json.dumps(value, default=plain, **options)


def cache_folder() -> Path:
    """The folder for what can be made again: compiled kernels, and the hashes of local weights."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "circuitjax"


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is completely written.

    Of several processes, only the first writes.
    """
    if not is_first_process():
        with Path(os.devnull).open("wb") as nowhere:
            yield nowhere
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Writes indented UTF-8 JSON."""
    with atomic(path) as file:
        text = to_json(value, indent=2, ensure_ascii=False)
        file.write(text.encode(errors="backslashreplace") + b"\n")


def check_version(path: str | Path, version: int) -> None:
    """Refuses what a later circuitjax wrote."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this circuitjax reads up to "
            f"{FORMAT_VERSION}. Upgrade circuitjax."
        )


def write_arrays(path: Path, **arrays: Any) -> None:
    """Writes an `.npz`. An array that is mapped from a file is copied without being loaded."""
    if not is_first_process():
        return
    arrays = without_sparse(arrays)
    with atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in (arrays | {"format_version": FORMAT_VERSION}).items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
                    _copy(array, member)
                else:
                    np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Reads an `.npz`. Large arrays of scores are mapped, and read as they are used."""
    if not path.exists():
        raise InputError(f"Cannot read {path}: there is no such file or folder.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            arrays = {name: _member(path, stored, name) for name in stored}
        version = int(arrays.pop("format_version", FORMAT_VERSION))
    except Exception as error:  # A damaged archive raises from zipfile, zlib or numpy.
        raise DamagedError(f"Cannot read {path}: {error}") from error
    check_version(path, version)
    return with_sparse(arrays)


def without_sparse(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Each SciPy sparse array X becomes `X_values` [entries], `X_coords` and `X_shape`."""
    plain = dict(arrays)
    for name in (name for name, x in arrays.items() if hasattr(x, "tocoo")):
        entries = plain.pop(name).tocoo()
        own = entries.data, np.array(entries.coords, np.int32), entries.shape
        plain |= {name + suffix: x for suffix, x in zip(_SPARSE_SUFFIXES, own, strict=True)}
    return plain


def with_sparse(arrays: dict[str, Any]) -> dict[str, Any]:
    """The inverse of `without_sparse`. A matrix is compressed by rows."""
    for name in [name.removesuffix("_coords") for name in arrays if name.endswith("_coords")]:
        from scipy import sparse

        values, coords, shape = (arrays.pop(name + suffix) for suffix in _SPARSE_SUFFIXES)
        entries = sparse.coo_array((values, tuple(coords)), tuple(shape))
        arrays[name] = entries.tocsr() if entries.ndim == 2 else entries
    return arrays


def unwrapped(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """A file's arrays, with those of no axes as the numbers and strings that they were."""
    return {name: x if x.ndim else x.item() for name, x in arrays.items()}


def _copy(array: np.memmap, target: IO[bytes]) -> None:
    np.lib.format.write_array_header_1_0(target, np.lib.format.header_data_from_array_1_0(array))
    with Path(str(array.filename)).open("rb") as source:
        source.seek(array.offset)
        for start in range(0, array.nbytes, _COPIED_BYTES):
            target.write(source.read(min(_COPIED_BYTES, array.nbytes - start)))


def _member(path: Path, stored: Any, name: str) -> np.ndarray:
    entry = stored.zip.getinfo(f"{name}.npy")
    if not name.startswith("per_example") or entry.compress_type or entry.file_size < _MAPPED_BYTES:
        return stored[name]
    return mapped_member(path, entry)


def mapped_member(path: Path, entry: zipfile.ZipInfo) -> np.memmap:
    """An uncompressed array of an `.npz`, which is read from disk as it is used."""
    with path.open("rb") as file:
        file.seek(entry.header_offset + 26)  # A zip's local header ends with two lengths to skip.
        file.seek(sum(struct.unpack("<HH", file.read(4))), os.SEEK_CUR)
        np.lib.format.read_magic(file)
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if by_column else "C")


def write_table(path: Path, table: "pd.DataFrame") -> None:
    """Writes a CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    texts = table.select_dtypes(exclude=["number", "bool"]).columns
    inert = table.copy()
    for name in texts:
        inert[name] = table[name].map(_inert)
    text = inert.to_csv(index=False, header=[*map(_inert, table.columns)], lineterminator="\r\n")
    # Only the line end's own characters get a cell quoted, so rows end in "\n" only from here on.
    parts = text.split('"')
    parts[::2] = [outside.replace("\r\n", "\n") for outside in parts[::2]]
    text = '"'.join(parts)
    with atomic(path) as file:  # Without the mark, Excel reads other scripts as Windows-1252.
        file.write(text.encode("ascii" if text.isascii() else "utf-8-sig", "backslashreplace"))


def read_table(path: Path | IO[bytes], text_columns: Sequence[str] = ()) -> "pd.DataFrame":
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
