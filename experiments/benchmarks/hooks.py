"""The baseline: batched PyTorch hooks on the Hugging Face model, written for speed.

The weights are frozen, GELU and attention are fused kernels, heads are scored at head width, and
only the two answers' logits at the last position are computed.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

from . import timing
from .workload import N_HEADS, N_LAYERS, Workload, random_masks, torch_device

BATCH_SIZE = 32 if torch_device() == "cpu" else 512
SWEEP_BATCH_SIZE = 64

# Called with a layer's number and an activation; returns what the model goes on with.
Hook = Callable[[int, torch.Tensor], torch.Tensor]


def load(folder: str) -> torch.nn.Module:
    """GPT-2 without its output layer. `gelu_pytorch_tanh` is its own GELU, as one kernel."""
    model = transformers.GPT2Model.from_pretrained(
        folder, dtype=torch.float32, activation_function="gelu_pytorch_tanh", use_cache=False
    )
    return model.eval().requires_grad_(False).to(torch_device())


def node_scores(model: torch.nn.Module, pairs: Workload, count: int) -> np.ndarray:
    """(corrupted - clean) . gradient for the first pairs: [count, components]."""
    arrays = (pairs.clean_BT, pairs.corrupted_BT, pairs.answers_B2)
    batches = _batches([array[:count] for array in arrays], BATCH_SIZE)
    return torch.cat([_batch_scores(model, *batch) for batch in batches]).cpu().numpy()


@torch.inference_mode()
def zero_ablation(model: torch.nn.Module, pairs: Workload, keep: np.ndarray) -> np.ndarray:
    """The logit difference under each of the masks [masks, components]: [masks, examples]."""
    return torch.stack([_ablated(model, pairs, mask) for mask in keep]).cpu().numpy()


def nodes(count: int, repeats: int, pairs: str = "ioi") -> dict[str, Any]:
    """Times per-example node scores."""
    work = Workload.read(count, pairs)
    model = load(work.folder)
    scores, rates = timing.measure(
        lambda: node_scores(model, work, count),
        lambda: node_scores(model, work, BATCH_SIZE),
        count,
        repeats,
    )
    return {"examples": count, **rates, "rows": scores}


def sweep(count: int, repeats: int, masks: int, first_layer: int = 0) -> dict[str, Any]:
    """Times zero ablation."""
    pairs = Workload.read(count)
    model = load(pairs.folder)
    keep = random_masks(masks, first_layer)
    metric, rates = timing.measure(
        lambda: zero_ablation(model, pairs, keep),
        lambda: zero_ablation(model, pairs, keep[:1]),
        masks * count,
        repeats,
    )
    return {"examples": count, "masks": masks, **rates, "rows": metric}


def _batches(arrays: list[np.ndarray], size: int) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(torch.tensor(x, device=torch_device()).split(size) for x in arrays), strict=True)


def _batch_scores(
    model: torch.nn.Module,
    clean_BT: torch.Tensor,
    corrupted_BT: torch.Tensor,
    answers_B2: torch.Tensor,
) -> torch.Tensor:
    seen: list[torch.Tensor] = []  # Each layer's heads, then its MLP.

    def record(_: int, activation: torch.Tensor) -> torch.Tensor:
        seen.append(activation.requires_grad_())  # The backward pass ends at the first of them.
        return activation

    with _hooked(model, record, record):
        with torch.no_grad():
            model(corrupted_BT)
        metric_B = _logit_difference(model, clean_BT, answers_B2)
    corrupted, clean = seen[: 2 * N_LAYERS], seen[2 * N_LAYERS :]
    gradients = torch.autograd.grad(metric_B.sum(), clean)
    with torch.no_grad():
        parts = zip(corrupted, clean, gradients, (N_HEADS, 1) * N_LAYERS, strict=True)
        scores = [
            after.sub_(before).mul_(gradient).sum(1).unflatten(1, (width, -1)).sum(2)
            for after, before, gradient, width in parts
        ]
    return torch.cat(scores, dim=1)


def _ablated(model: torch.nn.Module, pairs: Workload, keep: np.ndarray) -> torch.Tensor:
    by_layer = keep.reshape(N_LAYERS, N_HEADS + 1)

    def zero_heads(layer: int, heads_BTD: torch.Tensor) -> torch.Tensor:
        for head in np.flatnonzero(~by_layer[layer, :N_HEADS]):
            heads_BTD.unflatten(2, (N_HEADS, -1))[:, :, head] = 0
        return heads_BTD

    def zero_mlp(layer: int, output_BTD: torch.Tensor) -> torch.Tensor:
        return output_BTD if by_layer[layer, N_HEADS] else output_BTD.zero_()

    batches = _batches([pairs.clean_BT, pairs.answers_B2], SWEEP_BATCH_SIZE)
    with _hooked(model, zero_heads, zero_mlp):
        return torch.cat([_logit_difference(model, *batch) for batch in batches])


def _logit_difference(
    model: torch.nn.Module, tokens_BT: torch.Tensor, answers_B2: torch.Tensor
) -> torch.Tensor:
    correct_BD, incorrect_BD = model.wte(answers_B2).unbind(1)
    return (model(tokens_BT).last_hidden_state[:, -1] * (correct_BD - incorrect_BD)).sum(1)


@contextlib.contextmanager
def _hooked(model: torch.nn.Module, on_heads: Hook, on_mlp: Hook) -> Iterator[None]:
    """Hooks the heads before their output projection, and the MLPs after theirs."""
    with contextlib.ExitStack() as stack:
        for layer, block in enumerate(model.h):
            heads = block.attn.c_proj.register_forward_pre_hook(
                lambda _, inputs, layer=layer: on_heads(layer, inputs[0])
            )
            mlp = block.mlp.register_forward_hook(
                lambda _, __, output, layer=layer: on_mlp(layer, output)
            )
            stack.enter_context(heads)
            stack.enter_context(mlp)
        yield
