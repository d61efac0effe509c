"""Draws the report of any run from its files."""

import pkgutil
from pathlib import Path

from circuitjax import storage
from circuitjax.errors import InputError
from circuitjax.runs.folder import PAGE, read_manifest

# The function that draws each command's report. Only the one that is needed is imported.
_WRITERS = {
    "attribute": "attribution.attribute:write",
    "attribution_grid": "experiments:write_attributions",
    "circuit_reuse": "experiments:write_models",
    "compare_methods": "experiments:write_methods",
    "compare_runs": "compare_runs:write",
    "evaluate": "evaluate:write",
    "explain": "prompt_graphs.explain:write",
    "pretraining_dynamics": "experiments:write_checkpoints",
    "prune": "memory.prune:write",
    "reuse": "reuse.sections:write",
    "skills": "memory.skills:write",
    "survey": "survey:write",
}


def write_report(folder: str | Path, survey: str | Path | None = None) -> Path:
    """Writes a run's `report.html` and figures, and returns the page's path. Needs no model.

    The folder of a `survey` gives the page's neurons and features their top examples.
    """
    folder = Path(folder).expanduser()
    command = read_manifest(folder).get("command")
    if not isinstance(command, str) or command not in _WRITERS:
        raise InputError(f"{folder} was made by {command!r}, which has no report.")
    if survey and command not in ("attribute", "evaluate", "explain"):
        raise InputError(f"The page of {command} has no circuit of neurons. Leave out --survey.")
    more = [Path(survey).expanduser()] if survey else []
    try:
        pkgutil.resolve_name(f"circuitjax.reports.{_WRITERS[command]}")(folder, *more)
    except InputError as error:
        if read_manifest(folder).get("finished"):
            raise
        raise InputError(
            f"The run in {folder} is not finished. Run its command again to carry on. ({error})"
        ) from error
    return folder / PAGE


def ensure_report(folder: str | Path) -> Path:
    """Draws the report unless it is there and complete, and returns its path."""
    page = Path(folder).expanduser() / PAGE
    try:
        is_complete = page.read_bytes().rstrip().endswith(b"</html>")
    except FileNotFoundError:  # Another command that is drawing it may remove it at any time.
        is_complete = False
    return page if is_complete or not storage.is_first_process() else write_report(folder)
