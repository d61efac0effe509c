"""The `summary.json` of a run of `evaluate`."""

import json
from pathlib import Path
from typing import Any

from circuitjax.errors import InputError
from circuitjax.runs import migrate


def read_summary(folder: Path) -> dict[str, Any]:
    """The summary, as this version writes it."""
    try:
        return migrate.upgraded_summary(json.loads((folder / "summary.json").read_bytes()))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {folder / 'summary.json'}: {error}") from error
