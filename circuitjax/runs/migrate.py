"""Brings what an earlier release stored up to date, as it is read. No other file knows of those.

Format 1 was written by 814adfa and, with more fields, by 6c20f17.
"""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from circuitjax import storage
from circuitjax.doubts import DOUBTS
from circuitjax.hardware import cluster
from circuitjax.runs import saved

if TYPE_CHECKING:
    import pandas as pd

# Format 1 left these out at these values, from a task's settings, a run's, and a study's analysis.
_CHAT = {"chat": False, "prefill": ""}
_TASK = _CHAT | {"answer_sets": False, "split": "examples", "align": "refuse", "shuffled": False}
_ANALYSIS = {"dictionary": None, "by": None, "unrelated_control": False}
# Likewise from a grid's request, which is stored only as a digest.
_GRID = _CHAT | _ANALYSIS | {"align": "refuse", "senders": "*", "receivers": "logits"}
_GRID |= dict.fromkeys(("spot_check", "columns", "encoding", "preset"))
# A run that lacks one of these may have had any value.
_UNRECORDED = "edited_weights", "metric_program", "metric_reads"


def upgraded(manifest: dict[str, Any]) -> dict[str, Any]:
    """A run's manifest in today's format. `unrecorded` lists the settings that it cannot tell."""
    settings, command = manifest.get("settings"), manifest.get("command")
    if manifest["format_version"] > 1 or not isinstance(settings, dict):
        return manifest
    for task in settings.get("task"), *settings.get("tasks", {}).values():
        if isinstance(task, dict) and "source" in task:
            task.update(_TASK | task)
    if command == "prune":
        settings.update(_CHAT | settings)
    if settings.get("method") == "learned":
        settings.setdefault("against", "eap_ig")
    if command == "reuse" and "analysis" in manifest:
        manifest["analysis"] = _ANALYSIS | manifest["analysis"]
    if command == "attribute" and manifest.get("finished"):  # It scored any doubtful input.
        manifest.setdefault("accepted", [name for name in DOUBTS if name != "scored_pairs"])
    if "audit" in manifest:
        manifest.setdefault("example_prompts", [manifest["audit"]["first"]])
    unrecorded = [name for name in _UNRECORDED if name not in settings]
    return manifest | {"format_version": storage.FORMAT_VERSION, "unrecorded": unrecorded}


def upgraded_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """An evaluation's `summary.json`, without its version."""
    if summary.pop("format_version", 1) == 1:
        is_better = summary["metric"] == "kl" or summary["clean"] > summary["corrupted"]
        summary.setdefault("beats_empty", is_better)
        summary["circuit"].setdefault("follows_scores", True)
    return summary


def upgraded_table(name: str, table: "pd.DataFrame") -> "pd.DataFrame":
    """A study's table, with the columns that 814adfa did not write."""
    if name == "accuracy" and "chance_used" not in table:
        return table.assign(chance_used=table["chance"])
    if name == "reuse" and "num_circuits" not in table:  # Nothing is known to have been short.
        return table.assign(num_circuits=np.nan, num_short=0)
    if name == "skills" and "num_reclustered" not in table:
        return table.assign(num_reclustered=0)
    if name == "edges" and "skill" in table and "name" not in table:
        ends = table[["sender_layer", "sender_circuit", "receiver_layer", "receiver_circuit"]]
        return table.assign(name=["L{}C{}->L{}C{}".format(*row) for row in ends.to_numpy()])
    return table


def grid_request(request: Any) -> Any:
    """A grid's request as format 1 took its digest."""
    if isinstance(request, Mapping):
        if request.get("preset") and request.get("method", "") is None:
            request = {**request, "method": "eap"}
        return {name: x for name, x in request.items() if (name, x) not in _GRID.items()}
    return [*map(grid_request, request)] if isinstance(request, list | tuple) else request


def orbax_state(folder: Path) -> saved.Arrays | None:
    """A loop's state as 814adfa saved it, as orbax's numbered steps, if there is one."""
    if not (storage.is_first_process() and any(folder.glob("[0-9]*"))):
        return None
    from orbax.checkpoint import v1  # Takes two seconds.

    def load() -> Mapping[str, Any]:
        context = v1.Context()
        if cluster.is_shared():  # Or orbax would wait for the other processes.
            context.multiprocessing.active_processes = {0}
        with context, v1.training.Checkpointer(folder.resolve()) as checkpointer:
            return checkpointer.load() if checkpointer.latest else {}

    logger = logging.getLogger("absl")
    was_disabled, logger.disabled = logger.disabled, True  # orbax logs the errors that it raises.
    try:
        with ThreadPoolExecutor(1) as thread:  # Ctrl-C cannot stop orbax cleanly part-way.
            state = thread.submit(load).result()
        return {name: np.array(array) for name, array in state.items()} or None
    except Exception as error:  # orbax and tensorstore raise many kinds for damaged files.
        cause = str(error).partition("\n")[0].partition(" [source locations")[0][:300]
        saved.set_aside(folder, f"Cannot read {folder}: {cause or repr(error)}")
        return None
    finally:
        logger.disabled = was_disabled
