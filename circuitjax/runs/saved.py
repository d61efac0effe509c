"""Results that a resumed run reads back. The first process reads them for all."""

import io
import itertools
import shutil
from pathlib import Path

import numpy as np

from circuitjax import storage
from circuitjax.errors import DamagedError, warn
from circuitjax.hardware import cluster

Arrays = dict[str, np.ndarray]


def read(path: Path, unshared: str = "") -> Arrays | None:
    """A saved `.npz`, or None if its work is yet to be done. A damaged one is set aside.

    Only the first process gets the arrays whose names start with `unshared`.
    """
    found = None
    if storage.is_first_process() and path.exists():
        try:
            found = storage.read_arrays(path)
        except DamagedError as error:
            set_aside(path, str(error))
    own = {name for name in found or () if unshared and name.startswith(unshared)}
    common = shared(found and {name: x for name, x in found.items() if name not in own})
    return found or common


def shared(arrays: Arrays | None) -> Arrays | None:
    """The first process's arrays, in every process."""
    if not cluster.is_shared():
        return arrays
    buffer = io.BytesIO()
    if arrays:
        np.savez(buffer, allow_pickle=False, **storage.without_sparse(arrays))
    data = cluster.first_bytes(buffer.getvalue)
    return storage.with_sparse(dict(np.load(io.BytesIO(data)))) if data else None


def set_aside(path: Path, cause: str) -> None:
    """Renames a damaged file or folder, so that its work is done again."""
    names = (path.with_name(f"{path.name}.damaged{n or ''}") for n in itertools.count())
    path.replace(next(name for name in names if not name.exists()))
    warn(f"{cause.rstrip('.')}. Making it again.")


def remove(path: Path | None) -> None:
    """Removes a file or a folder, if it is there."""
    if path is None or not storage.is_first_process():
        return
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
