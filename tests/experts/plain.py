"""A mixture of experts with no shortcut: every expert runs on every token."""

import contextlib

import numpy as np
import torch
from scipy import special

from tests.methods.plain_secant import slope, softmax_change


def run(reference, tokens, edit=lambda name, x: x):
    """Hugging Face's logits [T, V] with such MLPs, and the sites that `edit` saw, as edited."""
    config, seen = reference.config, {}

    def site(name, x):
        return seen.setdefault(name, edit(name, x))

    def mixture(name, mlp, x_TD):
        logits_TE = site(f"{name}.router", x_TD @ mlp.gate.weight.T)
        least_T1 = logits_TE.sort().values[:, [-config.num_experts_per_tok]]
        gates_TE = logits_TE.softmax(-1) * (logits_TE >= least_T1)
        if getattr(config, "norm_topk_prob", True):
            gates_TE = gates_TE / gates_TE.sum(-1, keepdim=True)
        gate, up = torch.einsum("td,efd->tef", x_TD, mlp.experts.gate_up_proj).chunk(2, -1)
        outputs = torch.einsum("tef,edf->ted", gate * gate.sigmoid() * up, mlp.experts.down_proj)
        gated_TED = site(f"{name}.gates", gates_TE)[..., None] * outputs
        return site(name, site(f"{name}.experts", gated_TED).sum(1))

    with contextlib.ExitStack() as stack:
        for i, layer in enumerate(reference.model.layers):
            stack.enter_context(
                layer.mlp.register_forward_hook(
                    lambda mlp, inputs, _, i=i: mixture(f"m{i}", mlp, inputs[0][0])[None]
                )
            )
        return reference(torch.tensor([tokens])).logits[0], seen


def logit_diff(reference, example, edit=lambda name, x: x):
    logits_TV, seen = run(reference, example.clean, edit)
    return logits_TV[-1, example.correct[0]] - logits_TV[-1, example.incorrect[0]], seen


def secant_change(config, weights, a, b, d):
    """What the secant rules make of a change `d` in one token's normed stream, between a and b."""
    router, gate, up, down = weights

    def silu(x):
        return x * special.expit(x)

    def output(e, x):
        return (silu(x @ gate[e]) * (x @ up[e])) @ down[e]

    logits, moved = np.array([a, b]) @ router, d @ router
    chosen = (logits >= np.sort(logits)[:, [-config.n_chosen]]).astype(float)
    probabilities, swapped = special.softmax(logits, axis=-1), chosen[1] - chosen[0]
    gates = probabilities * chosen
    d_gates = chosen.mean(0) * softmax_change(*logits, moved)
    if swapped.any():
        share = swapped @ moved / (swapped @ (logits[1] - logits[0]))
        d_gates += probabilities.mean(0) * swapped * share
    if config.rescales_gates:
        sums = gates.sum(1)
        d_gates = d_gates * (1 / sums).mean() - gates.mean(0) * d_gates.sum() / sums.prod()
        gates /= sums[:, None]
    change = np.zeros_like(d)
    for e in np.flatnonzero(chosen.any(0)):
        outputs = [output(e, x) for x, own in zip((a, b), chosen, strict=True) if own[e]]
        change += d_gates[e] * np.mean(outputs, axis=0)
        if len(outputs) == 2:
            first, second = a @ gate[e], b @ gate[e]
            hidden = slope(silu, first, second) * (d @ gate[e]) * ((a + b) / 2 @ up[e])
            hidden += (silu(first) + silu(second)) / 2 * (d @ up[e])
            change += gates[:, e].mean() * hidden @ down[e]
    return change
