"""The state of long work, saved with orbax as numbered steps, which survive a kill."""

import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from circuitjax.errors import InputError

SAVE_EVERY_S = 20.0


class Checkpoints:
    """Keeps the latest of a series of states in a folder. With no folder it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder and folder.resolve()
        self._saved_at = time.monotonic()

    def load(self) -> dict[str, np.ndarray] | None:
        """The latest state, or None if there is none."""
        if self._folder is None or not self._folder.exists():
            return None
        try:
            with self._open() as checkpointer:
                return dict(checkpointer.load()) if checkpointer.latest else None
        except Exception as error:  # orbax and tensorstore raise many kinds for damaged files.
            raise InputError(
                f"Cannot read the saved state in {self._folder}: {error}\n"
                "Remove that folder to do its part of the work again."
            ) from error

    def offer(self, state: Mapping[str, np.ndarray]) -> None:
        """Saves the state if the last one is old enough."""
        if self._folder is None or time.monotonic() - self._saved_at < SAVE_EVERY_S:
            return
        with self._open() as checkpointer:
            checkpointer.save(checkpointer.latest.step + 1 if checkpointer.latest else 0, state)
        self._saved_at = time.monotonic()

    def clear(self) -> None:
        """Removes the states, once the result is stored."""
        if self._folder is not None and self._folder.exists():
            shutil.rmtree(self._folder)

    def _open(self) -> Any:
        from orbax.checkpoint import v1  # Takes two seconds, which short work never pays.

        assert self._folder is not None
        latest = v1.training.preservation_policies.LatestN(1)
        return v1.training.Checkpointer(
            self._folder,
            preservation_policy=latest,  # type: ignore[arg-type]
            cleanup_tmp_directories=True,
        )
