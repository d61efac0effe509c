"""TransformerLens's `attribution_patch`. It runs in the peer's own environment.

It scores (clean - corrupt) . gradient on the corrupt run, so with the two prompts swapped it gives
circuitjax's score. It keeps positions apart; they are summed here, after the timing.
"""

import collections
from typing import Any

import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import attribution_patching

from . import timing
from .workload import MODEL, Workload

_NAMES = {
    "embed": "input",
    "attn_head_out": "a{layer}.h{head}",
    "mlp_out": "m{layer}",
    "q_input": "a{layer}.h{head}<q>",
    "k_input": "a{layer}.h{head}<k>",
    "v_input": "a{layer}.h{head}<v>",
    "mlp_in": "m{layer}",
    "logits": "logits",
}


def nodes(count: int, repeats: int) -> dict[str, Any]:
    """Mean node scores."""
    pairs = Workload.read(count)
    results, values = _measure(pairs, "node", repeats)
    totals: dict[str, float] = collections.defaultdict(float)
    for result in results:
        for node, score in result.node_scores.items():
            totals[_name(node)] += score
    return values | {"mean": _mean(totals, pairs.nodes, count)}


def edges(count: int, repeats: int) -> dict[str, Any]:
    """Mean edge scores."""
    pairs = Workload.read(count)
    results, values = _measure(pairs, "edge", repeats)
    totals: dict[str, float] = collections.defaultdict(float)
    for result in results:
        for (source, reader), score in result.edge_scores.items():
            totals[f"{_name(source)}->{_name(reader)}"] += score
    return values | {"mean": _mean(totals, pairs.edges, count)}


def _measure(pairs: Workload, granularity: str, repeats: int) -> tuple[list[Any], dict[str, Any]]:
    model = TransformerBridge.boot_transformers(MODEL, device="cpu", dtype=torch.float32).eval()
    config = attribution_patching.EdgeAttributionConfig(granularity=granularity)
    count = len(pairs.clean_BT)

    def score(index: int) -> Any:
        # Its metric is not told which pair it reads, and it loops over a batch's pairs anyway.
        correct, incorrect = pairs.answers_B2[index]
        return attribution_patching.attribution_patch(
            model,
            clean=torch.tensor(pairs.corrupted_BT[index : index + 1]),
            corrupt=torch.tensor(pairs.clean_BT[index : index + 1]),
            metric_fn=lambda logits: logits[0, -1, correct] - logits[0, -1, incorrect],
            config=config,
        )

    results, rates = timing.measure(
        lambda: [score(index) for index in range(count)], lambda: score(0), count, repeats
    )
    return results, {"examples": count, **rates}


def _name(node: Any) -> str:
    return _NAMES[node.kind].format(layer=node.layer, head=node.head)


def _mean(totals: dict[str, float], names: list[str], count: int) -> np.ndarray:
    """In the order of `names`. A score that the peer lacks is NaN, which fails the comparison."""
    return np.array([totals.get(name, np.nan) for name in names]) / count
