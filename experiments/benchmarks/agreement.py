"""Checks of the devices' results: against circuitjax's own, and against a CPU's."""

import functools
from typing import Any

import numpy as np

import circuitjax
from circuitjax.api.check import self_check
from circuitjax.memory.edges import MemoryEdges

from . import inputs, workload
from .workload import Job

_TEXTS = [(1, 2), (3, 4), (5, 6), (7, 8)]
_NEAR_TIE_LOGITS = 1e-3


def self_checks(job: Job) -> dict[str, Any]:
    """Those of `circuitjax check` that need no files."""
    checks = list(self_check(inputs.load_model(job), has_files=False))
    found = {check.name: {"error": check.error, "limit": check.limit} for check in checks}
    return {"checks": found, "error": "; ".join(str(x).strip() for x in checks if x.failed)}


def scores(job: Job) -> dict[str, Any]:
    """Per-example node scores or mean edge scores, and whether a second run gives their bytes."""
    score = functools.partial(circuitjax.attribute, *inputs.load(job), progress=False)
    runs = [score(level=job.level) for _ in range(2)]
    first, second = (x.per_example if job.level == "node" else x.mean[None] for x in runs)
    return {"rows": first, "same_bytes": first.tobytes() == second.tobytes()}


def graphs(job: Job) -> dict[str, Any]:
    """Pruned graphs, and whether a second run gives their bytes."""
    model = inputs.load_model(job)
    first, second = (circuitjax.prune(model, _TEXTS, progress=False).mask() for _ in range(2))
    return {"graphs": first, "same_bytes": first.tobytes() == second.tobytes()}


def same_graphs(job: Job, other: str) -> dict[str, Any]:
    """How many graphs equal those of another case. The rest may differ only from a near tie on."""
    model = inputs.load_model(job)
    expected = circuitjax.prune(model, _TEXTS, progress=False).mask()
    pairs = zip(_TEXTS, workload.saved(other)["graphs"], expected, strict=True)
    margins = [_margin(model, *each) for each in pairs if (each[1] != each[2]).any()]
    margin = float(np.max(margins, initial=0))
    found = {"texts": len(_TEXTS), "equal": len(_TEXTS) - len(margins), "margin": margin}
    if margin <= _NEAR_TIE_LOGITS:
        return found
    return found | {"error": f"Graphs first differ from {other} at a logit margin of {margin:.1e}."}


def _margin(
    model: circuitjax.Model, text: tuple[int, ...], found_RS: np.ndarray, expected_RS: np.ndarray
) -> float:
    """How near to a tie the first decision was on which two searches differ. Later decisions
    follow from that one, so only it can tell rounding from a fault."""
    full_RS = MemoryEdges.of(model.config).valid()
    place = np.flatnonzero(found_RS != expected_RS)[0]  # The search takes edges in this order.
    trial = np.concatenate([expected_RS.ravel()[:place], [False], full_RS.ravel()[place + 1 :]])
    masks = np.stack([full_RS, trial.reshape(full_RS.shape)])
    intact_V, trial_V = np.asarray(circuitjax.masked_logits(model, text, masks))
    token = intact_V.argmax()
    return float(abs(trial_V[token] - np.delete(trial_V, token).max()))
