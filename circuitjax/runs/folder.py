"""A run's folder and its manifest, `run.json`."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import io
import json
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import jax

from circuitjax import storage
from circuitjax.errors import CommonError, InputError, OutOfStepError, warn
from circuitjax.hardware import cluster, devices
from circuitjax.runs import migrate, saved
from circuitjax.runs.progress import announce
from circuitjax.runs.workspace import Workspace
from circuitjax.storage import MANIFEST
from circuitjax.tasks.metric_identity import undecisive

if TYPE_CHECKING:
    import pandas as pd

PAGE = "report.html"
FIGURES = "figures"
DRAWN = ".drawn"  # Among the figures: lists those that a report drew, one on each line.
STATE = "state"  # The folder of unfinished work.

_LOCK = ".lock"
# Files that systems and notebooks leave in any folder that they show.
_CLUTTER = re.compile(r"\.DS_Store|\._.*|\.nfs.*|\.ipynb_checkpoints|Thumbs\.db|desktop\.ini")
_WAIT_S = 600
_LIBRARIES = ("circuitjax", "jax", "jaxlib", "flax", "numpy", "tokenizers")


@dataclasses.dataclass(frozen=True)
class Run(Workspace):
    """A folder that no other run is writing, and its manifest. A run in memory has no folder."""

    manifest: dict[str, Any] = dataclasses.field(default_factory=dict)
    _results: list[str] = dataclasses.field(default_factory=list)

    @property
    def path(self) -> Path:
        assert self.folder is not None
        return self.folder

    @property
    def finished(self) -> bool:
        """`is_whole`, as the first process finds it. All processes must ask."""
        return cluster.agreed(self.is_whole)

    def is_whole(self) -> bool:
        """Whether every result was written, and is still there at its full size."""
        return self.manifest["finished"] and all(
            (self.path / name).is_file() and (self.path / name).stat().st_size == size
            for name, size in self.manifest.get("files", {}).items()
        )

    def tidy(self) -> None:
        """Sets aside a finished run's results that were changed."""
        if not (self.manifest["finished"] and storage.is_first_process()):
            return
        for name, size in self.manifest.get("files", {}).items():
            if (path := self.path / name).is_file() and path.stat().st_size != size:
                saved.set_aside(path, f"{path} is not as it was written")

    def record(self, **entries: Any) -> None:
        """Adds entries to the manifest."""
        self.manifest.update(entries)
        if self.folder is not None:
            storage.write_json(self.folder / MANIFEST, self.manifest)

    def mark_unfinished(self) -> None:
        """Comes before the results change. It also removes the report that shows them."""
        self.record(finished=False)
        remove_report(self.path)

    def read_table(self, name: str, text_columns: Sequence[str] = ()) -> "pd.DataFrame":
        """A CSV, as the first process finds it. All processes must ask."""
        content = cluster.first_bytes((self.path / name).read_bytes)
        return storage.read_table(io.BytesIO(content), text_columns)

    def restore_table(self, name: str, table: "pd.DataFrame") -> None:
        """Writes a finished run's lost table again, from a result that is still there."""
        storage.write_table(self.path / name, table)
        if storage.is_first_process():
            self.record(files=self.manifest["files"] | {name: (self.path / name).stat().st_size})

    def result(self, name: str) -> Path:
        """The path to write a result to, while `finishing`."""
        self._results.append(name)
        return self.path / name

    @contextlib.contextmanager
    def finishing(self, **entries: Any) -> Iterator[None]:
        """Surrounds the writing of all results. It then records them as finished."""
        self.mark_unfinished()
        yield
        written = self._results if storage.is_first_process() else ()
        sizes = {name: (self.path / name).stat().st_size for name in written}
        memory = {"peak_gb": devices.peak_memory() / 1e9} | self.manifest.get("memory", {})
        self.record(**entries, memory=memory, files=sizes, finished=True)


@contextlib.contextmanager
def open_run(
    folder: str | os.PathLike[str],
    command: str,
    settings: Mapping[str, Any],
    *,
    wait: bool = False,
    progress: bool = False,
) -> Iterator[Run]:
    """Starts a run, or reopens one with the same settings. Any other folder is left untouched.

    `settings` holds, as JSON values, everything that the stored results depend on. Another run in
    the folder is a reason to refuse, or to `wait` for up to ten minutes.
    """
    folder, settings = storage.local_path(folder).resolve(), json.loads(storage.to_json(settings))
    cluster.check_same(settings, "settings, data or weights")
    with contextlib.ExitStack() as stack:

        def claim() -> dict[str, Any] | None:
            _existing_manifest(folder, command, settings)  # Before even the lock is written.
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(
                    filelock.FileLock(folder / _LOCK).acquire(_WAIT_S if wait else 0)
                )
            except filelock.Timeout as error:
                raise InputError(
                    f"Another run is writing to {folder}. Wait, or change --out.\nIf no job is "
                    f"running there, a killed one left its lock behind: delete {folder / _LOCK}."
                ) from error
            except OSError as error:
                raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
            return _existing_manifest(folder, command, settings)

        run = Run(folder, progress, cluster.agreed(claim) or {})
        if not run.manifest:
            run.record(
                format_version=storage.FORMAT_VERSION,
                command=command,
                finished=False,
                settings=settings,
                versions={name: importlib.metadata.version(name) for name in _LIBRARIES},
                devices=[device.device_kind for device in jax.devices()],
                processes=jax.process_count(),
            )
        announce(f"Only {socket.gethostname()} reads and writes {folder}.", cluster.is_shared())
        for name in filter(settings.get, run.manifest.get("unrecorded", ())):
            warn(f"{folder} is too old to record the setting {name}, so that cannot be compared.")
        run.tidy()
        try:
            yield run
        except InputError as error:
            if cluster.is_shared() and not isinstance(error, CommonError):
                raise OutOfStepError(str(error)) from error
            raise


def read_manifest(folder: str | Path) -> dict[str, Any]:
    """The manifest of a run in a format that this version knows."""
    path = storage.local_path(folder) / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = int(manifest["format_version"])
    except OSError as error:
        raise InputError(f"{folder} is not a run: it has no readable {MANIFEST}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{folder} is not a run, or its {MANIFEST} is damaged, so nothing tells what its files "
            f"were made with. Restore {MANIFEST}, or use another folder."
        ) from error
    storage.check_version(folder, version)
    return migrate.upgraded(manifest)


def remove_report(folder: Path) -> None:
    """Removes a run's page, and the figures that were drawn for it. A user's own stay."""
    listing = folder / FIGURES / DRAWN
    ours = listing.read_text("utf-8").split() if listing.exists() else []
    figures = [path for path in (folder / FIGURES).glob("*.p*") if path.name in ours]
    for path in (folder / PAGE, *figures, listing):
        saved.remove(path)


def digest(value: Any) -> str:
    """A short hash of JSON values, to stand for input data among a run's settings."""
    return hashlib.sha256(storage.to_json(value, sort_keys=True).encode()).hexdigest()[:16]


def _existing_manifest(
    folder: Path, command: str, settings: Mapping[str, Any]
) -> dict[str, Any] | None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder as --out.")
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    names = {name for name in names if not _CLUTTER.fullmatch(name)}
    is_bare = names <= {_LOCK, MANIFEST, MANIFEST + storage.PARTIAL_SUFFIX}
    if MANIFEST not in names:
        if not is_bare:
            raise InputError(f"{folder} holds other files and is not a run. Change --out.")
        return None
    manifest = read_manifest(folder)
    changed = differences(manifest, settings)
    is_other_command = manifest.get("command") != command
    is_empty = is_bare and manifest.get("finished") is False and manifest.get("settings")
    if is_empty and (changed or is_other_command):
        return None  # A run that stopped before it stored anything must not bar the remedy.
    if is_other_command:
        raise InputError(f"{folder} holds a run of {manifest.get('command')}. Change --out.")
    if changed:
        raise InputError(
            f"{folder} holds a run with other settings: {'; '.join(changed[:6])}. "
            "Change --out, or remove that folder."
        )
    return manifest


def differences(manifest: Mapping[str, Any], settings: Mapping[str, Any]) -> list[str]:
    """In words, each setting which shows that a stored run is another one."""
    before = dict(manifest.get("settings", {}))
    if _is_same_path(before.get("model"), settings.get("model")):
        before["model"] = settings["model"]
    ignored = undecisive(manifest), *manifest.get("unrecorded", ())
    return [_describe(*each) for each in changes(before, settings) if each[0] not in ignored]


def _is_same_path(first: Any, second: Any) -> bool:
    """Whether two names differ only as `model`, `model/` and `./model` do."""
    return isinstance(first, str) and isinstance(second, str) and Path(first) == Path(second)


def changes(before: Any, now: Any, name: str = "") -> list[tuple[str, Any, Any]]:
    """Each setting that differs, with its two values."""
    if isinstance(before, dict) and isinstance(now, dict):
        return [
            change
            for key in before | now
            for change in changes(before.get(key), now.get(key), f"{name}.{key}".lstrip("."))
        ]
    return [] if before == now else [(name, before, now)]


def _describe(name: str, before: Any, now: Any) -> str:
    if isinstance(before, dict) or isinstance(now, dict):
        return f"{name} is {'new' if before is None else 'gone'}"
    return f"{name} was {before!r} and is now {now!r}"
