"""circuitjax's ablation sweeps. A rate counts (mask, example) pairs."""

from typing import Any

from circuitjax.api.ablate import ablate
from circuitjax.models.model import load_model

from . import counts, timing, workload

WARM_UP_MASKS = 2  # Compiled shapes do not depend on the number of masks.


def sweep(count: int, repeats: int, masks: int) -> dict[str, Any]:
    """Zero ablation under that many distinct masks."""
    model = load_model(workload.MODEL)
    task, keep = workload.load_pairs(model, count), workload.random_masks(masks)
    outcomes, rates = timing.measure_compiled(
        lambda: ablate(model, task, keep, progress=False),
        lambda: ablate(model, task, keep[:WARM_UP_MASKS], progress=False),
        masks * count,
        repeats,
    )
    needs = counts.sweep(model, task, keep).values(masks * count, rates["pass_s"])
    return {"examples": count, "masks": masks, **rates, **needs, "rows": outcomes.metric}
