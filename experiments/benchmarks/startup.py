"""The time from nothing to a tested circuit: the README's command, then `evaluate`."""

import tempfile
from typing import Any

from . import timing
from .workload import MODEL


def tested_circuit() -> dict[str, Any]:
    """Each run has new folders. The first fills the compilation cache, and the second reads it."""
    found: dict[str, Any] = {}
    for state in "cold", "warm":
        with tempfile.TemporaryDirectory() as out:
            flags = f"--model={MODEL}", "--task=ioi", "--level=edge", f"--out={out}/scores"
            scoring_s, _ = timing.command(["attribute", *flags])
            testing_s, peak_gb = timing.command(["evaluate", f"{out}/scores", f"--out={out}/test"])
        found |= {state: {"attribute_s": scoring_s, "evaluate_s": testing_s}, "peak_gb": peak_gb}
    return found
