"""The baseline: batched PyTorch hooks on the Hugging Face model, written for speed.

The weights are frozen, GELU and attention are fused kernels, heads are scored at head width, and
only the two answers' logits at the last position are computed.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from . import timing
from .workload import Workload, device, random_masks

BATCH_SIZE, SWEEP_BATCH_SIZE = (32, 64) if device() == "cpu" else (512, 1024)
_IG_STEPS = 5

# Called with a layer's number and an activation; returns what the model goes on with.
Hook = Callable[[int, torch.Tensor], torch.Tensor]
Batch = tuple[torch.Tensor, ...]


def load(folder: str, dtype: str = "float32", place: str | None = None) -> torch.nn.Module:
    """A GPT-2 or Llama model. `gelu_pytorch_tanh` is GPT-2's own GELU, as one kernel."""
    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder, use_cache=False)
    if config.model_type == "gpt2":
        config.activation_function = "gelu_pytorch_tanh"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=getattr(torch, dtype), attn_implementation="sdpa"
    )
    return model.eval().requires_grad_(False).to(place or device())


def node_scores(
    model: torch.nn.Module,
    pairs: Workload,
    count: int,
    batch_size: int = BATCH_SIZE,
    method: str = "eap",
) -> np.ndarray:
    """The scores of the first pairs by `eap` or by five-step `eap_ig`: [count, components]."""
    arrays = (pairs.clean_BT, pairs.corrupted_BT, pairs.answers_B2)
    batches = _batches(model, [array[:count] for array in arrays], batch_size)
    score = {"eap": _batch_scores, "eap_ig": _integrated_scores}[method]
    return torch.cat([score(model, *batch) for batch in batches]).float().cpu().numpy()


@torch.inference_mode()
def zero_ablation(
    model: torch.nn.Module, pairs: Workload, keep: np.ndarray, batch_size: int = SWEEP_BATCH_SIZE
) -> np.ndarray:
    """The logit difference under each of the masks [masks, components]: [masks, examples]."""
    together = max(1, batch_size // len(pairs.clean_BT))
    folds = torch.tensor(~keep, device=model.device).split(together)
    batches = list(_batches(model, [pairs.clean_BT, pairs.answers_B2], batch_size))
    return torch.cat([_ablated(model, batches, gone_MC) for gone_MC in folds]).float().cpu().numpy()


@torch.inference_mode()
def patched_nodes(model: torch.nn.Module, pairs: Workload, count: int) -> np.ndarray:
    """The change in the logit difference when each node alone is corrupted: [count, components]."""
    n_heads, arrays = model.config.num_attention_heads, (pairs.clean_BT, pairs.corrupted_BT)
    size = model.config.num_hidden_layers * (n_heads + 1)
    gone_MC = torch.eye(size + 1, device=model.device, dtype=torch.bool)[:, 1:]  # The first: none.
    found = []
    for clean_BT, corrupted_BT, answers_B2 in _batches(
        model, [x[:count] for x in (*arrays, pairs.answers_B2)], SWEEP_BATCH_SIZE
    ):
        seen: list[torch.Tensor] = []

        def record(_: int, activation: torch.Tensor, seen: list = seen) -> torch.Tensor:
            seen.append(activation)
            return activation

        with _hooked(model, record, record):
            model.base_model(corrupted_BT)
        folds = gone_MC.split(max(1, SWEEP_BATCH_SIZE // len(clean_BT)))
        metric_MB = torch.cat([_ablated(model, [(clean_BT, answers_B2)], x, seen) for x in folds])
        found.append((metric_MB[1:] - metric_MB[0]).T)
    return torch.cat(found).float().cpu().numpy()


def exact(count: int, repeats: int) -> dict[str, Any]:
    """Times exact patching of every node."""
    work = Workload.read(count)
    model = load(work.folder)
    keep = random_masks(SWEEP_BATCH_SIZE // count)
    effects, rates = timing.measure(
        lambda: patched_nodes(model, work, count),
        lambda: zero_ablation(model, work, keep),  # A batch of the same shape.
        count,
        repeats,
    )
    return {"examples": count, **rates, "rows": effects}


def nodes(count: int, repeats: int, pairs: str = "ioi", method: str = "eap") -> dict[str, Any]:
    """Times per-example node scores."""
    work = Workload.read(count, pairs)
    model = load(work.folder)
    scores, rates = timing.measure(
        lambda: node_scores(model, work, count, method=method),
        lambda: node_scores(model, work, BATCH_SIZE, method=method),
        count,
        repeats,
    )
    return {"examples": count, **rates, "rows": scores}


def sweep(count: int, repeats: int, masks: int) -> dict[str, Any]:
    """Times zero ablation."""
    pairs = Workload.read(count)
    model = load(pairs.folder)
    keep = random_masks(masks)
    metric, rates = timing.measure(
        lambda: zero_ablation(model, pairs, keep),
        lambda: zero_ablation(model, pairs, keep[:1]),
        masks * count,
        repeats,
    )
    return {"examples": count, "masks": masks, **rates, "rows": metric}


def precise_sweep(count: int, masks: int) -> dict[str, Any]:
    """The same in float64, untimed. Both tools are held to it."""
    pairs = Workload.read(count)
    return {"rows": zero_ablation(load(pairs.folder, "float64"), pairs, random_masks(masks))}


def _batches(model: torch.nn.Module, arrays: list[np.ndarray], size: int) -> Iterator[Batch]:
    return zip(*(torch.tensor(x, device=model.device).split(size) for x in arrays), strict=True)


def _batch_scores(
    model: torch.nn.Module,
    clean_BT: torch.Tensor,
    corrupted_BT: torch.Tensor,
    answers_B2: torch.Tensor,
) -> torch.Tensor:
    with torch.no_grad():
        _, corrupted = _recorded(model, corrupted_BT, answers_B2)
    metric_B, clean = _recorded(model, clean_BT, answers_B2)
    return _products(model, corrupted, clean, torch.autograd.grad(metric_B.sum(), clean))


def _integrated_scores(
    model: torch.nn.Module,
    clean_BT: torch.Tensor,
    corrupted_BT: torch.Tensor,
    answers_B2: torch.Tensor,
) -> torch.Tensor:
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
    model: torch.nn.Module, input_BT: torch.Tensor, answers_B2: torch.Tensor
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The logit difference, and each layer's heads and then its MLP."""
    seen: list[torch.Tensor] = []

    def record(_: int, activation: torch.Tensor) -> torch.Tensor:
        seen.append(activation.requires_grad_())  # The backward pass ends at the first of them.
        return activation

    with _hooked(model, record, record):
        return _logit_difference(model, input_BT, answers_B2), seen


@torch.no_grad()
def _products(model: torch.nn.Module, *by_site: Sequence[torch.Tensor]) -> torch.Tensor:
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
    gone_MC: torch.Tensor,
    others: Sequence[torch.Tensor] = (),
) -> torch.Tensor:
    """Some masks as one batch: [masks, examples].

    Removed parts are zero, or else are taken from `others`: each layer's heads, then its MLP.
    """
    count, n_heads = len(gone_MC), model.config.num_attention_heads
    gone_MLC = gone_MC.unflatten(1, (-1, n_heads + 1))

    def remove(parts: slice, is_mlp: bool) -> Hook:
        def hook(layer: int, x_BTD: torch.Tensor) -> torch.Tensor:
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


def _logit_difference(
    model: torch.nn.Module, input_BT: torch.Tensor, answers_B2: torch.Tensor
) -> torch.Tensor:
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
