"""The latest state of a loop, as one file of plain arrays that a kill leaves whole."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from circuitjax import storage
from circuitjax.errors import InputError
from circuitjax.hardware import cluster, sharding
from circuitjax.runs import migrate, saved

SAVE_EVERY_S = float(os.environ.get("CIRCUITJAX_SAVE_EVERY_S", "20"))

_FILE = "latest.npz"


class Checkpoints:
    """Keeps the latest of a series of states in a folder. With no folder it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._saved_at = folder, time.monotonic()

    def load(self) -> saved.Arrays | None:
        """The latest state, or None if there is none. All processes must call this."""
        if self._folder is None:
            return None
        return saved.read(self._folder / _FILE) or saved.shared(migrate.orbax_state(self._folder))

    def offer(self, make_state: Callable[[], Mapping[str, Any]]) -> None:
        """Saves the state if the last one is old enough. Until then it stays on the devices.

        All processes must call this. The first one's clock decides.
        """
        is_due = time.monotonic() - self._saved_at >= SAVE_EVERY_S
        if self._folder is None or not cluster.agreed(lambda: is_due):
            return
        try:
            storage.write_arrays(self._folder / _FILE, **sharding.fetch(make_state()))
        except OSError as error:
            raise InputError(
                f"Cannot save in {self._folder}: {error.strerror}.\n"
                "Fix that, and the same command carries on from what was saved before."
            ) from error
        self._saved_at = time.monotonic()
