"""The baseline for attribution graphs: hooks and autograd on a GPT-2 or Llama, written for speed.

One forward pass serves all of a batch's targets. Those of a layer go backward together, through
the layers below it only. No MLP, query or key is multiplied on the way, and sources and targets
meet the stream as single rows of their weights. It does no pruning, and has no node for biases.

Axes: E is a prompt's neurons in the order of layers, and X and Y are those of one layer, padded.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from . import graph_work


@dataclasses.dataclass
class _Seen:
    """What a forward pass records of each layer's MLP."""

    normed: list[Tensor] = dataclasses.field(default_factory=list)
    slope: list[Tensor] = dataclasses.field(default_factory=list)  # f(x) / x of its activation.
    gate: list[Tensor] = dataclasses.field(default_factory=list)  # f(x).
    up: list[Tensor] = dataclasses.field(default_factory=list)  # Only where it is gated.
    neurons: list[Tensor] = dataclasses.field(default_factory=list)
    output: list[Tensor] = dataclasses.field(default_factory=list)


def graphs(model: torch.nn.Module, tokens_BT: np.ndarray, size: int) -> list[graph_work.Graph]:
    """A graph for each row, whose last token is its target, in batches of `size`."""
    mean_D = model.lm_head.weight.mean(0)
    found: list[graph_work.Graph] = []
    for batch_BT in torch.tensor(tokens_BT, device=model.device).split(size):
        arrays = _batch(model, batch_BT[:, :-1], model.lm_head.weight[batch_BT[:, -1]] - mean_D)
        found += map(graph_work.Graph, *(x.detach().cpu().numpy() for x in arrays))
    return found


def _batch(model: torch.nn.Module, tokens_BT: Tensor, centred_BD: Tensor) -> tuple[Tensor, ...]:
    embedded_BTD = model.get_input_embeddings()(tokens_BT).requires_grad_()
    with _linear(model, cut=False) as seen:
        final_BD = model.base_model(inputs_embeds=embedded_BTD).last_hidden_state[:, -1]
    gradients = torch.autograd.grad((final_BD * centred_BD).sum(), seen.neurons)
    neurons_BLTF = torch.stack(seen.neurons, 1).detach().float()
    scores_BLTF = neurons_BLTF * torch.stack(gradients, 1)
    chosen_BE = scores_BLTF.flatten(1).abs().topk(graph_work.TOP_N).indices.sort().values
    activation_BE, score_BE = (
        x.flatten(1).gather(1, chosen_BE) for x in (neurons_BLTF, scores_BLTF)
    )
    neurons_BE3 = torch.stack(torch.unravel_index(chosen_BE, scores_BLTF.shape[1:]), 2)
    _ablate(model, tokens_BT, final_BD, neurons_BE3, score_BE)
    weights_BRS = _edges(model, embedded_BTD, centred_BD, neurons_BE3, activation_BE)
    return neurons_BE3, activation_BE, score_BE, weights_BRS


def _edges(
    model: torch.nn.Module,
    embedded_BTD: Tensor,
    centred_BD: Tensor,
    neurons_BE3: Tensor,
    activation_BE: Tensor,
) -> Tensor:
    with _linear(model, cut=True) as seen:
        final_BTD = model.base_model(inputs_embeds=embedded_BTD).last_hidden_state
    (count, length, _), top_n, place = embedded_BTD.shape, neurons_BE3.shape[1], model.device
    rows_B1 = torch.arange(count, device=place)[:, None]
    steps_T = torch.arange(length, device=place)
    # Each group is the places in the matrix, the positions and the vectors of one layer's nodes.
    sources = [(steps_T.expand(count, -1), steps_T.expand(count, -1), embedded_BTD.detach())]
    targets = []
    for layer, mlp in enumerate(_mlps(model)):
        first_B1, end_B1 = ((neurons_BE3[..., 0] < x).sum(1, True) for x in (layer, layer + 1))
        slots_BX = first_B1 + torch.arange(max(1, int((end_B1 - first_B1).max())), device=place)
        real_BX = slots_BX.clamp(max=top_n - 1)
        slots_BX = torch.where(slots_BX < end_B1, slots_BX, top_n + 1)  # A row and column to spare.
        _, at_BX, index_BX = neurons_BE3[rows_B1, real_BX].unbind(2)
        slope_BX1 = seen.slope[layer][rows_B1, at_BX, index_BX, None]
        if seen.up:
            gate, up = (
                x[layer].detach()[rows_B1, at_BX, index_BX, None] for x in (seen.gate, seen.up)
            )
            reads_BXD = slope_BX1 * up * mlp.gate_proj.weight[index_BX]
            reads_BXD = (reads_BXD + gate * mlp.up_proj.weight[index_BX]) / 2
            down_BXD = mlp.down_proj.weight.T[index_BX]
        else:
            reads_BXD = slope_BX1 * mlp.c_fc.weight.T[index_BX]
            down_BXD = mlp.c_proj.weight[index_BX]
        writes_BXD = activation_BE[rows_B1, real_BX, None].to(model.dtype) * down_BXD
        sources.append((length + slots_BX, at_BX, writes_BXD))
        targets.append((slots_BX, at_BX, reads_BXD))
    targets.append((0 * rows_B1 + top_n, 0 * rows_B1 + length - 1, centred_BD[:, None]))

    weights_BRS = torch.zeros(count, top_n + 2, length + top_n + 2, device=place)
    for layer, (read_BTD, (slots_BX, at_BX, reads_BXD)) in enumerate(
        zip([*seen.normed, final_BTD], targets, strict=True)
    ):
        seeds_XBTD = ((at_BX[..., None] == steps_T)[..., None] * reads_BXD[:, :, None]).swapaxes(
            0, 1
        )
        inputs = [embedded_BTD, *seen.output[:layer]]
        gradients = torch.autograd.grad(
            read_BTD, inputs, seeds_XBTD.contiguous(), retain_graph=True, is_grads_batched=True
        )
        for gradient_XBTD, (columns_BY, at_BY, writes_BYD) in zip(gradients, sources, strict=False):
            products_BYTX = torch.einsum("xbtd,byd->bytx", gradient_XBTD, writes_BYD)
            found_BYX = products_BYTX.take_along_dim(at_BY[..., None, None], 2)[:, :, 0]
            places = rows_B1[..., None], slots_BX[:, None], columns_BY[..., None]
            weights_BRS[places] = found_BYX.float()
    return weights_BRS[:, :-1, :-2]


@torch.no_grad()
def _ablate(
    model: torch.nn.Module,
    tokens_BT: Tensor,
    final_BD: Tensor,
    neurons_BE3: Tensor,
    score_BE: Tensor,
) -> Tensor:
    """The probabilities as they are, without the most helpful neurons, and without random ones."""
    top_BE = (score_BE * (neurons_BE3[..., 1] > 0)).topk(graph_work.NUM_ABLATED).indices
    layer_BE, at_BE, index_BE = (
        neurons_BE3.take_along_dim(top_BE[..., None], 1).repeat(2, 1, 1).unbind(2)
    )
    rows_B1 = torch.arange(len(layer_BE), device=model.device)[:, None]
    downs = [getattr(mlp, "down_proj", None) or mlp.c_proj for mlp in _mlps(model)]
    width = downs[0].weight.numel() // final_BD.shape[1]
    index_BE[len(tokens_BT) :].random_(width)

    def zero(layer: int, _: Any, inputs: tuple[Tensor]) -> None:
        inputs[0][rows_B1, at_BE, index_BE] *= layer_BE != layer

    with contextlib.ExitStack() as stack:
        for layer, down in enumerate(downs):
            stack.enter_context(down.register_forward_pre_hook(functools.partial(zero, layer)))
        ablated_BD = model.base_model(tokens_BT.repeat(2, 1)).last_hidden_state[:, -1]
    return model.lm_head(torch.cat([final_BD, ablated_BD])).float().softmax(1)


def _mlps(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for name, module in model.named_modules() if name.endswith(".mlp")]


@contextlib.contextmanager
def _linear(model: torch.nn.Module, *, cut: bool) -> Iterator[_Seen]:
    """Sets the backward rules. With `cut`, no gradient passes through an MLP."""
    seen = _Seen()

    def activated(_: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen.slope.append((output / inputs[0]).detach().nan_to_num_(0.5))
        seen.gate.append(inputs[0] * seen.slope[-1])
        return seen.gate[-1]

    def neurons(_: Any, inputs: tuple[Tensor]) -> Tensor:
        seen.neurons.append((inputs[0] + inputs[0].detach()) / 2 if seen.up else inputs[0])
        return seen.neurons[-1]

    def written(_: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        seen.normed.append(inputs[0])
        seen.output.append(output.detach().requires_grad_() if cut else output)
        return seen.output[-1]

    after = {
        (".mlp.act", ".mlp.act_fn"): activated,
        (".mlp.up_proj",): lambda _, __, output: seen.up.append(output),
        (".mlp",): written,
    }
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, model.config, "_attn_implementation", "sdpa")
        model.config._attn_implementation = "constant_pattern"
        for name, module in model.named_modules():
            for endings, hook in after.items():
                if name.endswith(endings):
                    stack.enter_context(module.register_forward_hook(hook))
            if name.endswith((".mlp.c_proj", ".mlp.down_proj")):
                stack.enter_context(module.register_forward_pre_hook(neurons))
            is_norm = type(module).__name__.endswith("Norm")
            if is_norm or name.endswith(".c_attn"):
                module.forward = functools.partial(_norm if is_norm else _values_only, module)
                stack.callback(delattr, module, "forward")
        yield seen


def _norm(norm: torch.nn.Module, x_D: Tensor) -> Tensor:
    """With a constant divisor."""
    is_centred = isinstance(norm, torch.nn.LayerNorm)
    x_D = x_D - x_D.mean(-1, keepdim=True) if is_centred else x_D
    variance = x_D.detach().float().square().mean(-1, keepdim=True)
    scale = (variance + (norm.eps if is_centred else norm.variance_epsilon)).rsqrt()
    y_D = x_D * (scale * norm.weight).to(x_D.dtype)
    return y_D + norm.bias if is_centred else y_D


def _values_only(joined: torch.nn.Module, x_D: Tensor) -> Tensor:
    """GPT-2's one product for q, k and v, whose gradient would multiply two thirds of zeros."""
    edge = 2 * x_D.shape[-1]
    parts = x_D.detach() @ joined.weight[:, :edge], x_D @ joined.weight[:, edge:]
    return torch.cat(parts, -1) + joined.bias


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, _: Any, **options: Any) -> tuple:
    """Causal attention [B, H, T, K] with a constant pattern."""
    if (copies := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
    logits_BHTU = q.detach() @ k.detach().mT * options["scaling"]
    logits_BHTU += torch.full_like(logits_BHTU, -torch.inf).triu(1)
    return (logits_BHTU.softmax(-1) @ v).swapaxes(1, 2), None


transformers.AttentionInterface.register("constant_pattern", _attend)
