"""A transformer in NumPy and float64, one head at a time. It shares no code with `Block`.

It takes only a model's weights and its `Config`. On it stand the plain definitions of the memory
circuits, of edge patching and of the backward rules.
"""

import numpy as np
from scipy import special

_ACTIVATIONS = {
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * special.expit(x),
}


class Rules:
    """Makes the model linear in the way that a method's rules say, around its first run.

    That run's norm divisors, activation ratios and gate factors are held as constants in every
    later one. So a finite difference of the model is its gradient under the rules.
    """

    def __init__(self, method="relp"):
        self.method, self.constants, self.replayed = method, [], None

    def slowed(self, value, factor):
        """The value, which moves `factor` times as far from the first run's as it would."""
        held = self.hold(value)
        return held + factor * (value - held)

    def rewind(self):
        self.replayed = iter(self.constants)

    def hold(self, value):
        if self.replayed is None:
            self.constants.append(value)
            return value
        return next(self.replayed)


def _array(parameter, *index):
    return None if parameter is None else np.asarray(parameter[...], np.float64)[index]


def _norm(config, gain, bias, x, whole=None, rules=None):
    """With `whole`, x's share of the norm of that sum."""
    if gain is None:
        return x
    whole = x if whole is None else whole
    if config.norm == "layer":
        x, whole = x - x.mean(-1, keepdims=True), whole - whole.mean(-1, keepdims=True)
    size = np.sqrt((whole**2).mean(-1, keepdims=True) + config.norm_eps)
    size = rules.hold(size) if rules else size
    gain = gain + 1 if config.norm == "rms_one_plus" else gain
    return x / size * gain + (0 if bias is None else bias)


def _rotate(rotary, x):
    """One head [T, K]. Features i and i + size / 2 are the two parts of a complex number."""
    if rotary is None:
        return x
    half = rotary.size // 2
    frequency = rotary.theta ** (-np.arange(half) / half)
    if rotary.llama3:
        factor, low, high, context = rotary.llama3
        turns = context * frequency / (2 * np.pi)
        frequency = frequency * np.interp(turns, [low, high], [1 / factor, 1])
    frequency = frequency / getattr(rotary, "divisors", 1)
    turns = getattr(rotary, "magnitude", 1) * np.exp(1j * np.outer(np.arange(len(x)), frequency))
    turned = (x[:, :half] + 1j * x[:, half : 2 * half]) * turns
    return np.hstack([turned.real, turned.imag, x[:, 2 * half :]])


class Layer:
    def __init__(self, net, index, rules):
        self.rules = rules
        self.config, self.index, self.weights, self.norms = net.config, index, {}, {}
        for name in ("q", "k", "v", "out", "up", "gate", "down"):
            if (linear := getattr(net.blocks, name)) is not None:
                weight, bias = _array(linear.weight, index), _array(linear.bias, index)
                self.weights[name] = weight, np.zeros(weight.shape[1]) if bias is None else bias
        for name in ("attn_in", "attn_out", "mlp_in", "mlp_out", "q", "k"):
            norm = getattr(net.blocks, f"{name}_norm")
            self.norms[name] = _array(norm.gain, index), _array(norm.bias, index)

    def norm(self, name, x, whole=None):
        return self.normed(*self.norms[name], x, whole)

    def normed(self, gain, bias, x, whole=None):
        return _norm(self.config, gain, bias, x, whole, self.rules)

    def bias(self, name):
        return self.weights[name][1]

    def logits(self, q, k):
        """One head's attention logits [T, T], from q and k before their rotation."""
        config = self.config
        rotary = config.rotary[self.index] if isinstance(config.rotary, tuple) else config.rotary
        logits = _rotate(rotary, q) @ _rotate(rotary, k).T * config.attention_scale
        if config.scale_by_inverse_layer:
            logits /= self.index + 1
        if config.attention_cap:
            logits = config.attention_cap * np.tanh(logits / config.attention_cap)
        window = config.windows[self.index] if config.windows else None
        return np.where(np.tri(len(q)) - np.tri(len(q), k=-(window or len(q))), logits, -np.inf)

    def attend(self, head, q, k, v):
        """One head's z [T, K]."""
        rules = self.rules if self.rules and self.rules.method != "relp" else None
        if rules:
            q, k, v = rules.slowed(q, 1 / 4), rules.slowed(k, 1 / 4), rules.slowed(v, 1 / 2)
        pattern = special.softmax(self.logits(q, k), axis=1)
        if rules and rules.method == "gim":
            soft = special.softmax(self.logits(q, k) / 2, axis=1)
            pattern = rules.hold(pattern) + 2 * (soft - rules.hold(soft))
        return pattern @ v

    def heads(self, q_inputs, k_inputs, v_inputs):
        """Each head's output [H, T, D] on inputs of its own, with no output bias or norm."""
        outputs = []
        each = map(self._project, "qkv", (q_inputs, k_inputs, v_inputs))
        for head, (q, k, v) in enumerate(zip(*each, strict=True)):
            z = self.attend(head, q, k, v)
            outputs.append(z @ self.weights["out"][0][self._columns(head)])
        return np.array(outputs)

    def mlp(self, x, biased=True):
        """The MLP after its input norm, and before any output norm."""

        def linear(name, y):
            return y @ self.weights[name][0] + (self.bias(name) if biased else 0)

        def activation(y):
            value = _ACTIVATIONS[self.config.activation](y)
            is_linear = self.rules and self.rules.method != "gim"
            return self.rules.hold(value / y) * y if is_linear else value

        normed = self.norm("mlp_in", x)
        if not self.config.gated:
            return linear("down", activation(linear("up", normed)))
        gate, up = activation(linear("gate", normed)), linear("up", normed)
        if self.rules:
            return linear("down", (self.rules.hold(gate) * up + gate * self.rules.hold(up)) / 2)
        return linear("down", gate * up)

    def _columns(self, head):
        return slice(head * self.config.d_head, (head + 1) * self.config.d_head)

    def _project(self, name, inputs):
        """q, k or v for each query head [H, T, K], after any norm on it."""
        config, (weight, bias) = self.config, self.weights[name]
        group = 1 if name == "q" else config.n_heads // config.n_kv_heads
        columns = [self._columns(head // group) for head in range(config.n_heads)]
        pairs = zip(inputs, columns, strict=True)
        raw = [self.norm("attn_in", x) @ weight[:, own] + bias[own] for x, own in pairs]
        if name == "v" or config.qk_norm is None:
            return raw
        if config.qk_norm == "head":
            return [self.norm(name, each) for each in raw]
        gain = np.concatenate([self.norms[name][0][own] for own in columns])
        return np.hsplit(self.normed(gain, None, np.hstack(raw)), config.n_heads)


class Model:
    def __init__(self, model, rules=None):
        net, self.config, self.rules = model.transformer, model.config, rules
        self.layers = [Layer(net, index, rules) for index in range(self.config.n_layers)]
        self.embedding, self.positions = _array(net.embedding), _array(net.positions)
        self.unembedding = self.embedding if self.config.tied else _array(net.head)
        self.final_norm = _array(net.final_norm.gain), _array(net.final_norm.bias)

    def embed(self, tokens):
        rows = self.embedding[list(tokens)] * self.config.embedding_scale
        return rows if self.positions is None else rows + self.positions[: len(tokens)]

    def last_logits(self, stream):
        logits, cap = (
            self.unembedding @ _norm(self.config, *self.final_norm, stream[-1], rules=self.rules),
            self.config.logit_cap,
        )
        return cap * np.tanh(logits / cap) if cap else logits

    def memory_circuits(self, tokens, keep, senders="live", mlp_norms=1):
        """Every circuit [L, 2H + 5, T, D] and the last logits, by the table in the manual."""
        heads, stream, sent, found = self.config.n_heads, self.embed(tokens), [], []
        for layer in self.layers:
            inputs = [
                stream - sum(each for s, each in enumerate(sent) if not keep[receiver, s])
                for receiver in range(len(sent), len(sent) + 2 * heads + 1)
            ]
            circuits = _layer_circuits(layer, stream, inputs, mlp_norms)
            found.append(circuits)
            sent += found[0 if senders == "layer0" else -1][1:-3]
            stream = sum(circuits)
        return np.array(found), self.last_logits(stream)

    def patch_edges(self, tokens, share, other=None, shifts=(), top=None):
        """The last logits, and every source's output by name.

        `share(edge)` is how much of an edge, such as "m0->a1.h2<q>", carries the source's output
        in `other`: a number, or one for each position [T, 1].
        A reader sees any output norm on its own mix of a layer's heads. `shifts` has what is added
        to the stream before each layer. With `top`, the logits' edges lead to the stream after that
        many layers of heads and of MLPs, which is given in place of the logits.
        """
        sources, heads = {"input": self.embed(tokens)}, range(self.config.n_heads)

        def read(reader, layers_with_heads, layers_with_mlps):
            def seen(source):
                moved = share(f"{source}->{reader}")
                own = sources[source]
                is_moved = isinstance(moved, np.ndarray) or moved
                return own + moved * (other[source] - own) if is_moved else own

            stream = seen("input") + sum(seen(f"m{index}") for index in range(layers_with_mlps))
            stream = stream + sum(shifts[: layers_with_mlps + 1])
            for layer in self.layers[:layers_with_heads]:
                total = sum(seen(f"a{layer.index}.h{head}") for head in heads) + layer.bias("out")
                stream = stream + layer.norm("attn_out", total)
            return stream

        for i, layer in enumerate(self.layers):
            inputs = [[read(f"a{i}.h{head}<{kind}>", i, i) for head in heads] for kind in "qkv"]
            sources |= {f"a{i}.h{head}": x for head, x in enumerate(layer.heads(*inputs))}
            mlp_input = read(f"m{i}", i if self.config.parallel else i + 1, i)
            sources[f"m{i}"] = layer.norm("mlp_out", layer.mlp(mlp_input))
        if top:
            return read("logits", *top), sources
        return self.last_logits(read("logits", len(self.layers), len(self.layers))), sources


def _layer_circuits(layer, stream, inputs, mlp_norms):
    count = layer.config.n_heads
    plain_inputs, mlp_input, private_inputs = inputs[:count], inputs[count], inputs[count + 1 :]

    def shares(own_inputs):
        """Each head's share and the output bias's share of what a set of heads adds."""
        outputs = [*layer.heads(*[own_inputs] * 3), np.zeros_like(stream) + layer.bias("out")]
        return [layer.norm("attn_out", each, sum(outputs)) for each in outputs]

    def m(x):
        return layer.norm("mlp_out", layer.mlp(x, biased=False))

    (*plain, attention_bias), private = shares(plain_inputs), shares(private_inputs)
    own = m(layer.norm("attn_in", mlp_input) if mlp_norms == 2 else mlp_input)
    if layer.config.parallel:
        through, joint, real = [0 * stream] * count, 0 * stream, layer.mlp(mlp_input)
    else:
        through, joint = [m(each) for each in private[:-1]], m(sum(private))
        real = layer.mlp(mlp_input + sum(private))
    mlp_bias = layer.norm("mlp_out", np.zeros_like(stream) + layer.bias("down"), real)
    compensations = joint - sum(through), layer.norm("mlp_out", real) - mlp_bias - own - joint
    return [stream, *plain, own, *through, *compensations, attention_bias + mlp_bias]


def circuit_logits(model, examples, names):
    """A function from a mask over the named edges to each example's last logits."""
    plain = Model(model)
    others = [plain.patch_edges(example.corrupted, lambda edge: 0)[1] for example in examples]

    def logits(keep):
        moved = dict(zip(names, 1 - np.asarray(keep, float), strict=True))
        runs = zip(examples, others, strict=True)
        return np.array([plain.patch_edges(x.clean, moved.get, other)[0] for x, other in runs])

    return logits
