"""circuitjax's evaluation of edge circuits."""

from typing import Any

from circuitjax.models.model import load_model
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.sweep import sweep
from circuitjax.runs.workspace import Workspace

from . import timing, workload


def circuits(count: int, repeats: int) -> dict[str, Any]:
    """(mask, example) pairs a second, with the clean and the corrupted run included."""
    model = load_model(workload.MODEL)
    pairs = Pairs.of(model, workload.load_pairs(model, count), None)
    patcher = Patcher(model, pairs, Edges(graph_of(model.config)), "counterfactual")
    scores_E, sizes = workload.random_circuits(patcher.parts.size)
    masks = [scores_E > patcher.parts.size - size for size in sizes]
    values_MB, rates = timing.measure_compiled(
        lambda: Workspace().run(sweep("", patcher, masks.__getitem__, len(masks)))["values"],
        lambda: Workspace().run(sweep("", patcher, masks.__getitem__, 1)),
        len(masks) * count,
        repeats,
    )
    return {"examples": count, "masks": len(masks), **rates, "rows": values_MB.T}
