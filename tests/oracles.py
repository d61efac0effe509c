"""Slow, plain versions of attribution and ablation: hooks on the Hugging Face model, in float64."""

import contextlib

import numpy as np
import torch

from circuitjax.tasks.tokens import common_length

# For each family: the layers, attention's output projection, the MLP's last projection, and the
# module whose output the MLP adds to the stream.
_LLAMA = ("model.layers", "self_attn.o_proj", "mlp.down_proj", "mlp")
_NORMED = (*_LLAMA[:3], "post_feedforward_layernorm")
_MODULES = {
    "gpt2": ("transformer.h", "attn.c_proj", "mlp.c_proj", "mlp"),
    "gpt_neox": ("gpt_neox.layers", "attention.dense", "mlp.dense_4h_to_h", "mlp"),
    "gemma2": _NORMED,
    "gemma3_text": _NORMED,
    "olmo2": _NORMED,
    "olmo3": _NORMED,
}


def run(reference, tokens, level="node", edit=lambda layer, kind, value: value):
    """Logits [T, V], and the activations by (layer, "z" or "mlp"), each [T, parts, width].

    At the level "stream", they are instead the stream into each layer, by (layer, "resid").
    """
    layers, out, down, mlp = _MODULES.get(reference.config.model_type, _LLAMA)
    seen = {}

    def visit(layer, kind, value, parts):
        split = value[0].reshape(len(tokens), parts, -1)
        seen[layer, kind] = edit(layer, kind, split)
        return seen[layer, kind].reshape(value.shape)

    with contextlib.ExitStack() as hooks:
        for i, block in enumerate(reference.get_submodule(layers)):
            heads = reference.config.num_attention_heads
            if level == "stream":
                hooks.enter_context(
                    block.register_forward_pre_hook(
                        lambda _, args, i=i: (visit(i, "resid", args[0], 1), *args[1:])
                    )
                )
                continue
            hooks.enter_context(
                block.get_submodule(out).register_forward_pre_hook(
                    lambda _, args, i=i, heads=heads: visit(i, "z", args[0], heads)
                )
            )
            if level == "neuron":
                hook = block.get_submodule(down).register_forward_pre_hook(
                    lambda _, args, i=i: visit(i, "mlp", args[0], args[0].shape[-1])
                )
            else:
                hook = block.get_submodule(mlp).register_forward_hook(
                    lambda _, args, output, i=i: visit(i, "mlp", output, 1)
                )
            hooks.enter_context(hook)
        return reference(torch.tensor([tokens])).logits[0], seen


def measure(metric, logits, example):
    """`logits` are those of the prompt followed by the whole correct answer."""
    at_answer = logits[len(example.clean) - 1 :]
    if metric == "logprob":
        return sum(at_answer[i].log_softmax(-1)[token] for i, token in enumerate(example.correct))
    i = common_length(example.correct, example.incorrect)
    if metric == "logit_diff":
        return at_answer[i, example.correct[i]] - at_answer[i, example.incorrect[i]]
    probs = at_answer[i].softmax(-1)
    return probs[list(example.correct_set)].sum() - probs[list(example.incorrect_set)].sum()


def scores(reference, example, level="node", metric="logit_diff"):
    """One example's scores, from whole sequences and the whole vocabulary."""
    _, corrupted = run(reference, example.corrupted + example.correct, level)
    logits, clean = run(reference, example.clean + example.correct, level)
    grads = torch.autograd.grad(measure(metric, logits, example), list(clean.values()))
    each = [((corrupted[k] - clean[k]) * g).sum((0, 2)) for k, g in zip(clean, grads, strict=True)]
    return torch.cat(each).detach().double().numpy()


@torch.no_grad()
def ablated(reference, examples, keep, ablation, level="node"):
    """The logit difference and both accuracies of each example under one mask."""
    heads = reference.config.num_attention_heads
    keep = torch.tensor(keep).reshape(reference.config.num_hidden_layers, -1)
    prompts = [run(reference, example.clean, level)[1] for example in examples]
    firsts = {key: torch.cat([seen[key][:1] for seen in prompts]).mean(0) for key in prompts[0]}
    laters = {key: torch.cat([seen[key][1:] for seen in prompts]).mean(0) for key in prompts[0]}

    def logits_after(example, label):
        corrupted = run(reference, example.corrupted + label, level)[1]

        def edit(layer, kind, value):
            kept = keep[layer, :heads] if kind == "z" else keep[layer, heads:]
            key = layer, kind
            mean = torch.stack([firsts[key], *[laters[key]] * (len(value) - 1)])
            other = {"zero": 0 * value, "mean": mean, "counterfactual": corrupted[key]}
            return torch.where(kept[:, None], value, other[ablation])

        return run(reference, example.clean + label, level, edit)[0]

    def logprob(example, label):
        at_answer = logits_after(example, label)[len(example.clean) - 1 :].log_softmax(-1)
        return sum(at_answer[i, token] for i, token in enumerate(label))

    rows = []
    for example in examples:
        logits = logits_after(example, example.correct)
        top = logits[len(example.clean) - 1 : -1].argmax(-1).tolist() == list(example.correct)
        rivals = set(example.labels or [example.incorrect]) - {example.correct}
        best = all(logprob(example, example.correct) > logprob(example, r) for r in rivals)
        rows.append((float(measure("logit_diff", logits, example)), top, best))
    return [np.array(column) for column in zip(*rows, strict=True)]
