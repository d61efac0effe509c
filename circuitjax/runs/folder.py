"""A run's folder and its manifest, `run.json`."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import jax

from circuitjax.errors import InputError
from circuitjax.runs import files

FORMAT_VERSION = 1
MANIFEST = "run.json"

_LOCK = ".lock"
_LIBRARIES = ("circuitjax", "jax", "jaxlib", "flax", "numpy", "tokenizers")


@dataclasses.dataclass
class Run:
    """A folder that this process alone is writing."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def finished(self) -> bool:
        """Whether every result was written."""
        return self.manifest["finished"]

    def record(self, **entries: Any) -> None:
        """Adds entries to the manifest. `finished=True` comes after the last result."""
        self.manifest |= entries
        files.write_json(self.folder / MANIFEST, self.manifest)


@contextlib.contextmanager
def open_run(folder: str | Path, command: str, settings: Mapping[str, Any]) -> Iterator[Run]:
    """Starts a run, or reopens one with the same settings. Any other folder is left untouched.

    `settings` holds, as JSON values, everything that the stored results depend on.
    """
    folder = Path(folder).expanduser().resolve()
    settings = json.loads(json.dumps(settings))
    _existing_manifest(folder, command, settings)  # Before anything is written, even the lock.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"Another run is writing to {folder}. Wait, or change --out.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    with lock:
        manifest = _existing_manifest(folder, command, settings)
        run = Run(folder, manifest or {})
        if manifest is None:
            run.record(
                format_version=FORMAT_VERSION,
                command=command,
                finished=False,
                settings=settings,
                versions={name: importlib.metadata.version(name) for name in _LIBRARIES},
                devices=[device.device_kind for device in jax.devices()],
            )
        yield run


def read_manifest(folder: str | Path) -> dict[str, Any]:
    """The manifest of a run in a format that this version knows."""
    path = Path(folder).expanduser() / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        newer = manifest["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is not a run: it has no readable {MANIFEST}.") from error
    if newer:
        raise InputError(
            f"{folder} has format version {manifest['format_version']}, and this circuitjax reads "
            f"up to {FORMAT_VERSION}. Upgrade circuitjax."
        )
    return manifest


def digest(value: Any) -> str:
    """A short hash of JSON values, to stand for input data among a run's settings."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _existing_manifest(
    folder: Path, command: str, settings: Mapping[str, Any]
) -> dict[str, Any] | None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder as --out.")
    if not (folder / MANIFEST).exists():
        ours = {_LOCK, MANIFEST + files.PARTIAL_SUFFIX}
        if folder.exists() and any(path.name not in ours for path in folder.iterdir()):
            raise InputError(f"{folder} holds other files and is not a run. Change --out.")
        return None
    manifest = read_manifest(folder)
    before = {"command": manifest.get("command"), **manifest.get("settings", {})}
    changes = _changes(before, {"command": command, **settings})
    is_bare = all(path.name in (_LOCK, MANIFEST) for path in folder.iterdir())
    if changes and is_bare and manifest.get("finished") is False:
        return None  # A run that stopped before it stored anything must not bar the remedy.
    if changes:
        raise InputError(
            f"{folder} holds a run with other settings: {'; '.join(changes[:6])}. "
            "Change --out, or remove that folder."
        )
    return manifest


def _changes(before: Any, now: Any, name: str = "") -> list[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        return [
            change
            for key in before | now
            for change in _changes(before.get(key), now.get(key), f"{name}.{key}".lstrip("."))
        ]
    if isinstance(before, dict) or isinstance(now, dict):
        return [f"{name} is {'new' if before is None else 'gone'}"]
    return [] if before == now else [f"{name} was {before!r} and is now {now!r}"]
