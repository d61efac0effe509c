"""circuitjax's ablation sweeps. A rate counts (mask, example) pairs."""

from typing import Any

import numpy as np

from circuitjax.api.ablate import ablate
from circuitjax.models.model import load_model

from . import counts, timing, workload

WARM_UP_MASKS = 2  # Compiled shapes do not depend on the number of masks.


def sweep(
    count: int, repeats: int, masks: int, copies: int = 1, first_layer: int = 0, pairs: str = "ioi"
) -> dict[str, Any]:
    """Zero ablation under `masks` distinct masks, each given `copies` times."""
    model = load_model(workload.MODEL)
    task = workload.load_pairs(model, count, pairs)
    keep = np.tile(workload.random_masks(masks, first_layer), (copies, 1))
    outcomes, rates = timing.measure_compiled(
        lambda: ablate(model, task, keep, progress=False),
        lambda: ablate(model, task, keep[:WARM_UP_MASKS], progress=False),
        len(keep) * count,
        repeats,
    )
    values = {"examples": count, "masks": len(keep), "distinct_masks": masks, **rates}
    values |= counts.sweep(model, task, keep[:masks]).values(masks * count, rates["pass_s"])
    return values | {"rows": outcomes.metric[-masks:]}
