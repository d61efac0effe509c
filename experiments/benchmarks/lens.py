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

from . import timing, workload
from .workload import Job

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


def scores(job: Job) -> dict[str, Any]:
    """Mean scores of nodes or edges. One that the peer lacks is NaN, which fails the comparison."""
    model = TransformerBridge.boot_transformers(job.model, device="cpu", dtype=torch.float32).eval()
    config = attribution_patching.EdgeAttributionConfig(granularity=job.level)
    pairs = workload.ioi(job)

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

    indices = range(job.count)
    results, rates = timing.measure(lambda: list(map(score, indices)), job.count, job.repeats)
    totals: dict[str, float] = collections.defaultdict(float)
    for result in results:
        if job.level == "node":
            for node, value in result.node_scores.items():
                totals[_name(node)] += value
        else:
            for (source, reader), value in result.edge_scores.items():
                totals[f"{_name(source)}->{_name(reader)}"] += value
    names = workload.saved("ioi")[f"{job.level}s"].tolist()
    mean = np.array([totals.get(name, np.nan) for name in names]) / job.count
    return {"examples": job.count, **rates, "mean": mean}


def _name(node: Any) -> str:
    return _NAMES[node.kind].format(layer=node.layer, head=node.head)
