"""Patching and attribution of nodes by hooks on the Hugging Face model, under any edit and metric.

An edit is `change(name, tensor, spans)`, which gives a site's new tensor. A metric is
`measure(sites, example)`, where the sites are those of `hooks.hooked`, and `logits`.
"""

import numpy as np
import torch

from tests.inside.hooks import hooked


def unchanged(name, x, spans):
    return x


def nodes(reference):
    layers = range(reference.config.num_hidden_layers)
    return [name for layer in layers for name in (f"a{layer}.z", f"m{layer}")]


def run(reference, tokens, change=unchanged, spans=(), replace=lambda name, x: x):
    seen = {}

    def hook(name, x):
        seen[name] = replace(name, change(name, x, spans))
        return seen[name]

    with hooked(reference, hook, gradients=True):
        seen["logits"] = reference(torch.tensor([tokens])).logits
    return seen


def logit_diff(sites, example):
    return sites["logits"][0, -1, example.correct[0]] - sites["logits"][0, -1, example.incorrect[0]]


def eap(reference, example, measure, change=unchanged):
    """Each head's and MLP's score, and the metric on the two prompts."""
    own, other = (
        run(reference, x, change, example.spans) for x in (example.clean, example.corrupted)
    )
    names, value = nodes(reference), measure(own, example)
    grads = torch.autograd.grad(value, [own[x] for x in names], materialize_grads=True)
    products = [
        ((other[x] - own[x]) * g)[0].sum((0, -1)) for x, g in zip(names, grads, strict=True)
    ]
    return torch.hstack(products).detach().numpy(), value.item(), measure(other, example).item()


def masked(reference, tokens, keep, other, change=unchanged, spans=()):
    """The sites of a run in which the nodes that are not kept carry `other`."""
    by_layer = torch.tensor(np.array(keep)).reshape(reference.config.num_hidden_layers, -1)
    kept = dict(
        zip(
            nodes(reference),
            (x for row in by_layer for x in (row[:-1, None], row[-1])),
            strict=True,
        )
    )

    def replace(name, x):
        return torch.where(kept[name], x, other[name]) if name in kept else x

    return run(reference, tokens, change, spans, replace)


def patched(reference, example, keep, measure, change=unchanged):
    other = run(reference, example.corrupted, change, example.spans)
    return measure(
        masked(reference, example.clean, keep, other, change, example.spans), example
    ).item()
