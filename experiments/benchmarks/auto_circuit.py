"""auto-circuit's mask gradients, which are EAP, and its circuits. It runs in its own environment.

Its cache of a common prefix holds one batch's, so it cannot serve pairs whose prefixes differ.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
import transformers
from auto_circuit.data import PromptDataLoader, PromptDataset
from auto_circuit.prune import run_circuits
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.types import PatchType
from auto_circuit.utils.graph_utils import patchable_model
from transformer_lens import HookedTransformer

from . import timing, workload
from .workload import Job

BATCH_SIZE = 8


def edges(job: Job) -> dict[str, Any]:
    """Mean edge scores."""
    model, names = _load(job.model), workload.saved("ioi")["edges"].tolist()
    loader, batch_size = _loader(job)

    def score() -> dict[str, torch.Tensor]:
        model.zero_grad()
        return mask_gradient_prune_scores(model, loader, None, "logit", "avg_diff", mask_val=0.0)

    scores, rates = timing.measure(score, job.count, job.repeats)
    by_name = {_edge_name(edge): edge.prune_score(scores).item() for edge in model.edges}
    # It adds up the batches' means of the negated metric.
    mean = -np.array([by_name[name] for name in names]) * batch_size / job.count
    return {"examples": job.count, **rates, "mean": mean}


def circuits(job: Job) -> dict[str, Any]:
    """The logit difference of each pair under each circuit."""
    model, names = _load(job.model), workload.saved("ioi")["edges"].tolist()
    loader, _ = _loader(job)
    scores_E, sizes = workload.random_circuits(len(names))
    by_name, scores = dict(zip(names, scores_E, strict=True)), model.new_prune_scores()
    for edge in model.edges:
        scores[edge.dest.module_name][edge.patch_idx] = by_name[_edge_name(edge)]
    run = functools.partial(run_circuits, model, loader, sizes, scores, PatchType.TREE_PATCH)
    outputs, rates = timing.measure(run, len(sizes) * job.count, job.repeats)
    logits_MBV = torch.stack([torch.cat(list(batches.values())) for batches in outputs.values()])
    both_MB2 = np.take_along_axis(logits_MBV.numpy(), workload.ioi(job).answers_B2[None], axis=2)
    rows = (both_MB2[..., 0] - both_MB2[..., 1]).T
    return {"examples": job.count, "masks": len(sizes), **rates, "rows": rows}


def _loader(job: Job) -> tuple[Any, int]:
    """Its loader drops an incomplete batch, so the batch size divides the count."""
    pairs, batch_size = workload.ioi(job), math.gcd(job.count, BATCH_SIZE)
    arrays = (pairs.clean_BT, pairs.corrupted_BT, *np.hsplit(pairs.answers_B2, 2))
    dataset = PromptDataset(*map(torch.tensor, arrays))
    return PromptDataLoader(dataset, seq_len=None, diverge_idx=0, batch_size=batch_size), batch_size


def _edge_name(edge: Any) -> str:
    return f"{_name(edge.src.name)}->{_name(edge.dest.name)}"


def _load(name: str) -> Any:
    """The settings of its own `load_tl_model`, with the weights that are already on disk."""
    model = HookedTransformer.from_pretrained(
        "gpt2",
        hf_model=transformers.AutoModelForCausalLM.from_pretrained(name),
        tokenizer=transformers.AutoTokenizer.from_pretrained(name),
        device="cpu",
    )
    for setting in ("use_attn_result", "use_attn_in", "use_split_qkv_input", "use_hook_mlp_in"):
        setattr(model.cfg, setting, True)
    model.eval().requires_grad_(False)
    return patchable_model(model, factorized=True, slice_output="last_seq", separate_qkv=True)


def _name(name: str) -> str:
    """circuitjax's name for `Resid Start`, `Resid End`, `MLP 3`, `A3.0` or `A3.0.V`."""
    if name.startswith("Resid"):
        return "input" if name == "Resid Start" else "logits"
    if name.startswith("MLP"):
        return f"m{name.removeprefix('MLP ')}"
    layer, head, *kind = name.removeprefix("A").split(".")
    return f"a{layer}.h{head}" + (f"<{kind[0].lower()}>" if kind else "")
