"""Algorithm 1 as the paper writes it: the whole masked pass for every candidate."""

import itertools

import numpy as np
import scipy.special


def slack(before, after, criterion="top", top_n=1, loss_bound=None):
    """Positive while the logits `after` keep what the criterion asks of `before`."""
    before, after = np.asarray(before, float), np.asarray(after, float)
    top = np.argsort(-before)[:top_n]
    if criterion == "top":
        return -np.diff([*after[top], np.delete(after, top).max()]).max()
    old, new = (-scipy.special.log_softmax(logits)[top[0]] for logits in (before, after))
    return (old + loss_bound if criterion == "loss_increase" else old * loss_bound) - new


def candidates(config, order, seed=0):
    width, layers = 2 * config.n_heads + 1, range(config.n_layers)
    nodes = list(itertools.product(layers, range(width)))
    receivers = nodes[width:]
    if order == "breadth2":
        receivers.sort(key=lambda node: (node[0], -node[1]))
    elif order == "breadth3":
        receivers.reverse()
    elif order == "breadth4":
        receivers = [receivers[i] for i in np.random.default_rng(seed).permutation(len(receivers))]
    pairs = itertools.product(receivers, nodes)
    if order == "depth":
        pairs = ((receiver, sender) for sender in nodes for receiver in receivers)
    return [(r[0] * width + r[1], s[0] * width + s[1]) for r, s in pairs if s[0] < r[0]]


def search(model, logits, on_tie, order="breadth1", repeat=False, **criterion):
    """The mask, where `logits` maps a mask to the logits.

    A decision within float32 rounding of a tie goes as in the mask `on_tie`.
    """
    edges = candidates(model.config, order)
    size = model.config.n_layers * (2 * model.config.n_heads + 1)
    keep = np.zeros((size, size), bool)
    keep[tuple(np.transpose(edges))] = True
    before = logits(keep)
    while True:
        count = keep.sum()
        for edge in [edge for edge in edges if keep[edge]]:
            keep[edge] = False
            after = logits(keep.copy())
            margin = slack(before, after, **criterion)
            keep[edge] = margin <= 0 if abs(margin) > 1e-5 else on_tie[edge]
        if not repeat or keep.sum() == count:
            return keep
