"""circuitjax's evaluation of edge circuits, and its plain forward pass."""

from typing import Any

import jax
import numpy as np

from circuitjax.models.model import load_model
from circuitjax.models.transformer import Transformer
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.sweep import sweep
from circuitjax.runs.workspace import Workspace

from . import timing, workload

PLAIN_BATCH = 64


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


def plain_forward(count: int, repeats: int) -> dict[str, Any]:
    """Whole clean prompts through the unmodified model, with only the two answers' logits."""
    net, pairs = load_model(workload.MODEL).transformer, workload.Workload.read(count)

    @jax.jit
    def logits(net: Transformer, tokens_BT: jax.Array, answers_B2: jax.Array) -> jax.Array:
        return net.logits(net.stream(tokens_BT)[:, -1], answers_B2)

    def run() -> list[np.ndarray]:
        batches = [slice(start, start + PLAIN_BATCH) for start in range(0, count, PLAIN_BATCH)]
        return [np.asarray(logits(net, pairs.clean_BT[at], pairs.answers_B2[at])) for at in batches]

    return {"examples": count, **timing.measure_compiled(run, run, count, repeats)[1]}
