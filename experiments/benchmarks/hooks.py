"""The baseline: batched PyTorch hooks on the Hugging Face model, written for speed.

The weights are frozen, GELU and attention are fused kernels, heads are scored at head width, and
only the two answers' logits at the last position are computed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from .workload import Tokens, device

_IG_STEPS = 5

# Called with a layer's number and an activation; returns what the model goes on with.
Hook = Callable[[int, Tensor], Tensor]
Batch = tuple[Tensor, ...]


def load(folder: str, dtype: str = "float32") -> torch.nn.Module:
    """A GPT-2 or Llama model. `gelu_pytorch_tanh` is GPT-2's own GELU, as one kernel."""
    if device() == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("This PyTorch cannot use the GPU. Install a CUDA build of torch.")
    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    if config.model_type == "gpt2":
        config.activation_function = "gelu_pytorch_tanh"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=getattr(torch, dtype), attn_implementation="sdpa"
    )
    return model.eval().requires_grad_(False).to(device())


def node_scores(model: torch.nn.Module, method: str, pairs: Tokens, batch_size: int) -> np.ndarray:
    """The scores by `eap`, five-step `eap_ig` or `exact` patching: [examples, components]."""
    exact = functools.partial(_patched, batch_size=batch_size)
    score: Any = {"eap": _batch_scores, "eap_ig": _integrated_scores, "exact": exact}[method]
    batches = _batches(model, pairs, batch_size)
    return torch.cat([score(model, *batch) for batch in batches]).float().cpu().numpy()


@torch.inference_mode()
def zero_ablation(
    model: torch.nn.Module, keep: np.ndarray, pairs: Tokens, batch_size: int
) -> np.ndarray:
    """The logit difference under each of the masks [masks, components]: [masks, examples]."""
    together = max(1, batch_size // len(pairs.clean_BT))
    folds = torch.tensor(~keep, device=model.device).split(together)
    batches = list(_batches(model, [pairs.clean_BT, pairs.answers_B2], batch_size))
    return torch.cat([_ablated(model, batches, gone_MC) for gone_MC in folds]).float().cpu().numpy()


def _batches(model: torch.nn.Module, arrays: Sequence[np.ndarray], size: int) -> Iterator[Batch]:
    return zip(*(torch.tensor(x, device=model.device).split(size) for x in arrays), strict=True)


@torch.inference_mode()
def _patched(
    model: torch.nn.Module,
    clean_BT: Tensor,
    corrupted_BT: Tensor,
    answers_B2: Tensor,
    batch_size: int,
) -> Tensor:
    """The change in the logit difference when each node alone is corrupted."""
    size = model.config.num_hidden_layers * (model.config.num_attention_heads + 1)
    gone_MC = torch.eye(size + 1, device=model.device, dtype=torch.bool)[:, 1:]  # The first: none.
    _, seen = _recorded(model, corrupted_BT, answers_B2)
    folds = gone_MC.split(max(1, batch_size // len(clean_BT)))
    metric_MB = torch.cat([_ablated(model, [(clean_BT, answers_B2)], x, seen) for x in folds])
    return (metric_MB[1:] - metric_MB[0]).T


def _batch_scores(
    model: torch.nn.Module, clean_BT: Tensor, corrupted_BT: Tensor, answers_B2: Tensor
) -> Tensor:
    with torch.no_grad():
        _, corrupted = _recorded(model, corrupted_BT, answers_B2)
    metric_B, clean = _recorded(model, clean_BT, answers_B2)
    return _products(model, corrupted, clean, torch.autograd.grad(metric_B.sum(), clean))


def _integrated_scores(
    model: torch.nn.Module, clean_BT: Tensor, corrupted_BT: Tensor, answers_B2: Tensor
) -> Tensor:
    """The first step is the corrupted run, so that needs no pass of its own."""
    with torch.no_grad():
        _, clean = _recorded(model, clean_BT, answers_B2)
    start_BTD, end_BTD = map(model.get_input_embeddings(), (corrupted_BT, clean_BT))
    for step in range(_IG_STEPS):
        metric_B, seen = _recorded(model, start_BTD.lerp(end_BTD, step / _IG_STEPS), answers_B2)
        gradients = torch.autograd.grad(metric_B.sum() / _IG_STEPS, seen)
        if step == 0:
            corrupted, total = seen, [each.clone() for each in gradients]
        else:
            torch._foreach_add_(total, gradients)
    return _products(model, corrupted, clean, total)


def _recorded(
    model: torch.nn.Module, input_BT: Tensor, answers_B2: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The logit difference, and each layer's heads and then its MLP."""
    seen: list[Tensor] = []

    def record(_: int, activation: Tensor) -> Tensor:
        seen.append(activation.requires_grad_())  # The backward pass ends at the first of them.
        return activation

    with _hooked(model, record, record):
        return _logit_difference(model, input_BT, answers_B2), seen


@torch.no_grad()
def _products(model: torch.nn.Module, *by_site: Sequence[Tensor]) -> Tensor:
    """(corrupted - clean) . gradient, from those three lists."""
    widths = (model.config.num_attention_heads, 1) * model.config.num_hidden_layers
    scores = [
        after.sub_(before).mul_(gradient).sum(1).unflatten(1, (width, -1)).sum(2)
        for after, before, gradient, width in zip(*by_site, widths, strict=True)
    ]
    return torch.cat(scores, dim=1)


def _ablated(
    model: torch.nn.Module,
    batches: list[Batch],
    gone_MC: Tensor,
    others: Sequence[Tensor] = (),
) -> Tensor:
    """Some masks as one batch: [masks, examples].

    Removed parts are zero, or else are taken from `others`: each layer's heads, then its MLP.
    """
    count, n_heads = len(gone_MC), model.config.num_attention_heads
    gone_MLC = gone_MC.unflatten(1, (-1, n_heads + 1))

    def remove(parts: slice, is_mlp: bool) -> Hook:
        def hook(layer: int, x_BTD: Tensor) -> Tensor:
            gone_MP = gone_MLC[:, layer, parts]
            x_MNPK = x_BTD.view(count, -1, gone_MP.shape[1], x_BTD.shape[2] // gone_MP.shape[1])
            if not others:
                x_MNPK.mul_(~gone_MP[:, None, :, None])
                return x_BTD
            other_NPK = others[2 * layer + is_mlp].view(x_MNPK.shape[1:])
            for mask, part in gone_MP.nonzero().tolist():
                x_MNPK[mask, :, part] = other_NPK[:, part]
            return x_BTD

        return hook

    with _hooked(model, remove(slice(n_heads), False), remove(slice(n_heads, None), True)):
        parts = [
            _logit_difference(model, tokens_BT.repeat(count, 1), answers_B2.repeat(count, 1))
            for tokens_BT, answers_B2 in batches
        ]
    return torch.cat([part.view(count, -1) for part in parts], dim=1)


def _logit_difference(model: torch.nn.Module, input_BT: Tensor, answers_B2: Tensor) -> Tensor:
    """The input is tokens, or their embeddings."""
    correct_BD, incorrect_BD = model.lm_head.weight[answers_B2].unbind(1)
    given = {"inputs_embeds" if input_BT.is_floating_point() else "input_ids": input_BT}
    final_BD = model.base_model(**given).last_hidden_state[:, -1]
    return (final_BD * (correct_BD - incorrect_BD)).sum(1)


@contextlib.contextmanager
def _hooked(model: torch.nn.Module, on_heads: Hook, on_mlp: Hook) -> Iterator[None]:
    """Hooks the heads before their output projection, and the MLPs after theirs."""
    with contextlib.ExitStack() as stack:
        is_gpt2 = model.config.model_type == "gpt2"
        for layer, block in enumerate(model.base_model.h if is_gpt2 else model.base_model.layers):
            projection = block.attn.c_proj if is_gpt2 else block.self_attn.o_proj
            heads = projection.register_forward_pre_hook(
                lambda _, inputs, layer=layer: on_heads(layer, inputs[0])
            )
            mlp = block.mlp.register_forward_hook(
                lambda _, __, output, layer=layer: on_mlp(layer, output)
            )
            stack.enter_context(heads)
            stack.enter_context(mlp)
        yield
