"""Plain versions of scores and ablations by place."""

import numpy as np
import torch
from scipy import special

from tests import numpy_model, oracles


def partners(example, fed):
    own = example.partners or range(len(example.clean))
    return [*own, *range(len(example.corrupted), len(example.corrupted) + len(fed))]


def at_places(example, places, fed):
    """Whether each position of the prompt and of the `fed` tokens is in each place: [P, T]."""
    count = len(example.clean)
    names = [{example.spans[t], str(t), str(t - count)} for t in range(count)]
    return np.array([[p in each for each in names + [{"ANSWER"}] * len(fed)] for p in places])


def corrupted_at_partners(reference, example, level, fed):
    seen = oracles.run(reference, example.corrupted + fed, level)[1]
    return {key: value[partners(example, fed)].detach() for key, value in seen.items()}


def scores(reference, example, places, level):
    """[P, parts]."""
    fed = example.correct
    corrupted = corrupted_at_partners(reference, example, level, fed)
    logits, clean = oracles.run(reference, example.clean + fed, level)
    grads = torch.autograd.grad(oracles.measure("logit_diff", logits, example), [*clean.values()])
    each = [((corrupted[k] - clean[k]) * g).sum(2) for k, g in zip(clean, grads, strict=True)]
    return at_places(example, places, fed) @ torch.cat(each, 1).detach().double().numpy()


@torch.no_grad()
def span_means(reference, examples, level, corrupted):
    """By site, then by span."""
    rows = {}
    for example in examples:
        fed = example.correct[:-1]
        seen = oracles.run(reference, example.clean + fed, level)[1]
        seen = corrupted_at_partners(reference, example, level, fed) if corrupted else seen
        for key, values in seen.items():
            for span, value in zip(
                (0, *example.spans[1:], *["ANSWER"] * len(fed)), values, strict=True
            ):
                rows.setdefault(key, {}).setdefault(span, []).append(value)
    return {k: {s: torch.stack(x).mean(0) for s, x in spans.items()} for k, spans in rows.items()}


@torch.no_grad()
def patched(reference, example, keep_TE, level, means=None):
    """The logit difference when each position keeps its own parts. `keep_TE` covers the answer."""
    fed = example.correct[:-1]
    other = corrupted_at_partners(reference, example, level, fed)
    if means:
        spans = (0, *example.spans[1:], *["ANSWER"] * len(fed))
        other = {key: torch.stack([means[key][span] for span in spans]) for key in other}
    sizes = [value.shape[1] for value in other.values()]
    kept = dict(zip(other, torch.tensor(keep_TE).split(sizes, 1), strict=True))

    def edit(layer, kind, value):
        return torch.where(kept[layer, kind][..., None], value, other[layer, kind])

    logits = oracles.run(reference, example.clean + fed, level, edit)[0]
    return float(oracles.measure("logit_diff", logits, example))


class Edges:
    """One example in the NumPy model, whose heads record their q, k and v and can be changed."""

    def __init__(self, model, example):
        self.model, self.example, fed = numpy_model.Model(model), example, example.correct[:-1]
        self.tokens, self.partners, self.fed = example.clean + fed, partners(example, fed), fed
        self.corrupted_qkv, sources = self._record(example.corrupted + fed)
        self.other = {name: output[self.partners] for name, output in sources.items()}
        self.qkv = self._record(self.tokens)[0]

    def metric(self, share=lambda edge: 0, change_z=lambda layer, head, z, qkv: z):
        logits = self._run(self.tokens, share, change_z)[0]
        return logits[self.example.correct[-1]] - logits[self.example.incorrect[-1]]

    def edge_score(self, name, here_T, step=1e-5):
        def moved(size):
            return self.metric(lambda edge: size * here_T[:, None] * (edge == name))

        return (moved(step) - moved(-step)) / (2 * step)

    def link_score(self, index, head, kind, sources_T, destinations_T, step=1e-5):
        """By brute force: a new softmax for each query and key, and the slope along its change."""
        layer, (q, k, v) = self.model.layers[index], self.qkv[index, head]
        other_q, other_k, other_v = (x[self.partners] for x in self.corrupted_qkv[index, head])
        logits = layer.logits(q, k)
        new_logits = layer.logits(other_q, k) if kind == "q" else layer.logits(q, other_k)
        change = np.zeros_like(v)
        for t, s in np.argwhere(np.outer(destinations_T, sources_T)):
            row, values = logits[t].copy(), v.copy()
            if kind == "v":
                values[s] = other_v[s]
            else:
                row[s] = new_logits[t, s]
            change[t] += special.softmax(row) @ values - special.softmax(logits[t]) @ v

        def moved(size):
            def change_z(layer, own, z, _):
                return z + size * change * ((layer.index, own) == (index, head))

            return self.metric(change_z=change_z)

        return (moved(step) - moved(-step)) / (2 * step)

    def _record(self, tokens):
        seen = {}

        def record(layer, head, z, qkv):
            seen[layer.index, head] = qkv
            return z

        sources = self._run(tokens, lambda edge: 0, record)[1]
        return seen, sources

    def _run(self, tokens, share, change_z):
        for layer in self.model.layers:
            layer.attend = lambda head, *qkv, layer=layer: change_z(
                layer, head, numpy_model.Layer.attend(layer, head, *qkv), qkv
            )
        return self.model.patch_edges(tokens, share, getattr(self, "other", None))
