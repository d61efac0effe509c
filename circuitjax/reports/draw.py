"""Draws the report of any run from its files. The module named after its command does the work."""

import importlib
from pathlib import Path

from circuitjax.errors import InputError
from circuitjax.reports.page import PAGE
from circuitjax.runs.folder import read_manifest

_COMMANDS = (
    "attribute",
    "circuit_reuse",
    "compare_methods",
    "evaluate",
    "pretraining_dynamics",
    "prune",
    "reuse",
    "skills",
)


def write_report(folder: str | Path) -> Path:
    """Writes a run's `report.html` and figures, and returns the page's path. Needs no model."""
    folder = Path(folder).expanduser()
    command = read_manifest(folder).get("command")
    if command not in _COMMANDS:
        raise InputError(f"{folder} was made by {command!r}, which has no report.")
    try:
        importlib.import_module(f"circuitjax.reports.{command}").write(folder)
    except InputError as error:
        if read_manifest(folder).get("finished"):
            raise
        raise InputError(
            f"The run in {folder} is not finished. Run its command again to carry on. ({error})"
        ) from error
    return folder / PAGE


def ensure_report(folder: str | Path) -> Path:
    """Draws the report unless it is there, and returns its path."""
    page = Path(folder).expanduser() / PAGE
    return page if page.exists() else write_report(folder)
