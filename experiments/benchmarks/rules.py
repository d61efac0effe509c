"""What a backward rule and scores by span cost, beside plain node scores by EAP."""

import functools
from typing import Any

import numpy as np

from circuitjax.api.attribute import attribute
from circuitjax.models.model import load_model
from circuitjax.tasks.load import load_task

from . import timing, workload

_VARIANTS: dict[str, dict[str, Any]] = {
    "eap": {"method": "eap"},
    "secant": {},
    "relp": {"method": "relp"},
    "attnlrp": {"method": "attnlrp"},
    "gim": {"method": "gim"},
    "by_span": {"method": "eap", "by": "span"},
}


def costs(count: int, repeats: int) -> dict[str, Any]:
    """Each variant's time as a multiple of EAP's."""
    model = load_model(workload.MODEL)
    task = load_task(model, "ioi", num_examples=count)
    score = functools.partial(attribute, model, task, progress=False)
    work = {name: functools.partial(score, **options) for name, options in _VARIANTS.items()}
    np.testing.assert_allclose(work["by_span"]().mean, work["eap"]().mean, atol=2e-4)
    return {"examples": count, **timing.in_turn(work, repeats)}
