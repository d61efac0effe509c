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
from .workload import N_HEADS, N_LAYERS, Workload, device, random_masks

BATCH_SIZE, SWEEP_BATCH_SIZE = (32, 64) if device() == "cpu" else (512, 1024)

# Called with a layer's number and an activation; returns what the model goes on with.
Hook = Callable[[int, torch.Tensor], torch.Tensor]


def load(folder: str) -> torch.nn.Module:
    """GPT-2 without its output layer. `gelu_pytorch_tanh` is its own GELU, as one kernel."""
    model = transformers.GPT2Model.from_pretrained(
        folder, dtype=torch.float32, activation_function="gelu_pytorch_tanh", use_cache=False
    )
    return model.eval().requires_grad_(False).to(device())


def node_scores(model: torch.nn.Module, pairs: Workload, count: int) -> np.ndarray:
    """(corrupted - clean) . gradient for the first pairs: [count, components]."""
    arrays = (pairs.clean_BT, pairs.corrupted_BT, pairs.answers_B2)
    batches = _batches([array[:count] for array in arrays], BATCH_SIZE)
    return torch.cat([_batch_scores(model, *batch) for batch in batches]).cpu().numpy()


@torch.inference_mode()
def zero_ablation(model: torch.nn.Module, pairs: Workload, keep: np.ndarray) -> np.ndarray:
    """The logit difference under each of the masks [masks, components]: [masks, examples]."""
    folds = torch.tensor(~keep, device=device()).split(
        max(1, SWEEP_BATCH_SIZE // len(pairs.clean_BT))
    )
    return torch.cat([_ablated(model, pairs, gone_MC) for gone_MC in folds]).cpu().numpy()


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
    return zip(*(torch.tensor(x, device=device()).split(size) for x in arrays), strict=True)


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


def _ablated(model: torch.nn.Module, pairs: Workload, gone_MC: torch.Tensor) -> torch.Tensor:
    """Some masks as one batch: [masks, examples]."""
    count, gone_MLC = len(gone_MC), gone_MC.unflatten(1, (N_LAYERS, -1))

    def zero(parts: slice) -> Hook:
        def hook(layer: int, x_BTD: torch.Tensor) -> torch.Tensor:
            gone_MP = gone_MLC[:, layer, parts]
            x_MNPK = x_BTD.view(count, -1, gone_MP.shape[1], x_BTD.shape[2] // gone_MP.shape[1])
            x_MNPK.mul_(~gone_MP[:, None, :, None])
            return x_BTD

        return hook

    with _hooked(model, zero(slice(N_HEADS)), zero(slice(N_HEADS, None))):
        parts = [
            _logit_difference(model, tokens_BT.repeat(count, 1), answers_B2.repeat(count, 1))
            for tokens_BT, answers_B2 in _batches(
                [pairs.clean_BT, pairs.answers_B2], SWEEP_BATCH_SIZE
            )
        ]
    return torch.cat([part.view(count, -1) for part in parts], dim=1)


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
