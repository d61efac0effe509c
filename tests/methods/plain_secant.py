"""Secant scores in NumPy and float64, with each rule as its formula and no backward pass.

The model runs on both prompts, and then becomes the linear model whose steps are the secants. A
part's score is what corrupting it does to that model's metric.
"""

import dataclasses

import numpy as np
from scipy import special

from tests import numpy_model


def slope(f, a, b):
    gap = np.where(np.abs(b - a) < 1e-6, 1e-6, b - a)
    return (f((a + b + gap) / 2) - f((a + b - gap) / 2)) / gap


def logarithmic_mean(a, b):
    """Of the softmaxes of two rows of logits. It is 0 where the logits are -inf."""
    p, q = special.softmax(a, axis=-1), special.softmax(b, axis=-1)
    with np.errstate(all="ignore"):
        return np.where(np.isclose(p, q, rtol=1e-7, atol=0), p, (p - q) / np.log(p / q))


def softmax_change(a, b, d):
    mean = logarithmic_mean(a, b)
    return mean * (d - (mean * d).sum(-1, keepdims=True) / mean.sum(-1, keepdims=True))


class Tape:
    """Records the inputs of a run's steps, or replays the steps as linear maps."""

    def __init__(self):
        self.inputs, self.both = [], None

    def __call__(self, f, change, *inputs):
        if self.both is None:
            self.inputs.append(inputs)
            return f(*inputs)
        a, b = next(self.both)
        return f(*a) + change(*a, *b, *(x - own for x, own in zip(inputs, a, strict=True)))

    def elementwise(self, f, x):
        return self(f, lambda a, b, d: slope(f, a, b) * d, x)

    def norm(self, config, gain, bias, x):
        if gain is None:
            return x

        def change(*given):
            a, b, d = (y - y.mean(-1, keepdims=True) * (config.norm == "layer") for y in given)
            s_a, s_b = (((y**2).mean(-1, keepdims=True) + config.norm_eps) ** -0.5 for y in (a, b))
            middle = (a + b) / 2
            along = 2 * (middle * d).mean(-1, keepdims=True) * (s_a * s_b) ** 2 / (s_a + s_b)
            return (gain + (config.norm == "rms_one_plus")) * ((s_a + s_b) / 2 * d - middle * along)

        return self(lambda y: numpy_model._norm(config, gain, bias, y), change, x)


class Layer(numpy_model.Layer):
    def __init__(self, net, index, tape):
        super().__init__(net, index, None)
        self.tape, self.cap, self.nudge = tape, net.config.attention_cap, 0
        self.config = dataclasses.replace(net.config, attention_cap=None)

    def normed(self, gain, bias, x, whole=None):
        return self.tape.norm(self.config, gain, bias, x)

    def attend(self, head, q, k, v):
        def capped(x):
            return self.cap * np.tanh(x / self.cap) if self.cap else x

        is_seen = np.isfinite(self.logits(q, k))

        def products(q, k):
            return np.where(is_seen, self.logits(q, k), 0)

        def logits(q, k):
            return np.where(is_seen, capped(products(q, k)), -np.inf)

        def change(q_a, k_a, v_a, q_b, k_b, v_b, q_d, k_d, v_d):
            moved = products(q_d, (k_a + k_b) / 2) + products((q_a + q_b) / 2, k_d)
            moved *= slope(capped, products(q_a, k_a), products(q_b, k_b))
            a, b = logits(q_a, k_a), logits(q_b, k_b)
            pattern = (special.softmax(a, axis=1) + special.softmax(b, axis=1)) / 2
            return softmax_change(a, b, moved) @ (v_a + v_b) / 2 + pattern @ v_d

        return self.tape(lambda q, k, v: special.softmax(logits(q, k), axis=1) @ v, change, q, k, v)

    def mlp(self, x):
        def linear(name, y):
            return y @ self.weights[name][0] + self.bias(name)

        def change(g_a, u_a, g_b, u_b, g_d, u_d):
            return (g_d * (u_a + u_b) + (g_a + g_b) * u_d) / 2

        normed, f = self.norm("mlp_in", x), numpy_model._ACTIVATIONS[self.config.activation]
        self.neurons = self.tape.elementwise(
            f, linear("gate" if self.config.gated else "up", normed)
        )
        if self.config.gated:
            self.neurons = self.tape(np.multiply, change, self.neurons, linear("up", normed))
        return linear("down", self.neurons + self.nudge)


class Secants(numpy_model.Model):
    """One pair of prompts, whose answers are one token."""

    def __init__(self, model, example):
        super().__init__(model)
        self.example, self.tape = example, Tape()
        self.layers = [Layer(model.transformer, i, self.tape) for i in range(len(self.layers))]
        partners = list(example.partners or range(len(example.clean)))
        self.corrupted, sources = self.patch_edges(example.corrupted, lambda edge: 0)
        self.other = {name: x[partners] for name, x in sources.items()}
        others = [[x[partners] if x.ndim > 1 else x for x in step] for step in self.tape.inputs]
        other_neurons, self.tape.inputs = [layer.neurons[partners] for layer in self.layers], []
        self.clean = self.patch_edges(example.clean, lambda edge: 0)[0]
        self.neuron_changes = np.subtract(other_neurons, [layer.neurons for layer in self.layers])
        self.both = list(zip(self.tape.inputs, others, strict=True))

    def last_logits(self, stream):
        logits = self.unembedding @ self.tape.norm(self.config, *self.final_norm, stream[-1])
        cap = self.config.logit_cap
        return self.tape.elementwise(lambda x: cap * np.tanh(x / cap), logits) if cap else logits

    def moved_logits(self, share=lambda edge: 0):
        self.tape.both = iter(self.both)
        return self.patch_edges(self.example.clean, share, self.other)[0] - self.clean

    def edges(self, names, here=1):
        """Each edge's change of the logits [E, V], where it is corrupted at `here` [T, 1]."""
        return np.array([self.moved_logits(lambda edge, x=x: here * (edge == x)) for x in names])

    def neurons(self, index):
        """Each of a layer's neurons' change of the logits [F, V]."""
        layer, found = self.layers[index], []
        for one in np.eye(self.config.d_mlp):
            layer.nudge = one * self.neuron_changes[index]
            found.append(self.moved_logits())
        layer.nudge = 0
        return np.array(found)

    def scores(self, moved, metric="logit_diff"):
        """What these changes of the logits [E, V] do to the metric. kl's sign is turned."""
        (right,), (wrong,) = self.example.correct, self.example.incorrect
        mean = logarithmic_mean(self.clean, self.corrupted)
        logprobs = moved - (moved @ mean / mean.sum())[:, None]
        probs = softmax_change(self.clean, self.corrupted, moved)
        return {
            "logit_diff": moved[:, right] - moved[:, wrong],
            "logprob": logprobs[:, right],
            "prob_diff": probs[:, right] - probs[:, wrong],
            "kl": logprobs @ special.softmax(self.clean),
        }[metric]
