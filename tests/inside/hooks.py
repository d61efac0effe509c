"""Whole sites of a Hugging Face model, read and changed by PyTorch's hooks."""

import contextlib
import copy
from unittest import mock

import torch


@contextlib.contextmanager
def hooked(reference, hook, gradients=False):
    """Runs `hook(name, tensor)` at each site, for its replacement. Names are `a0.q`, `m1`, ..."""
    config, base, now = reference.config, reference.base_model, {}
    family, heads, softmax = config.model_type, config.num_attention_heads, torch.softmax
    stack = contextlib.ExitStack()

    def before(module, function):
        handle = module.register_forward_pre_hook(lambda _, x: (function(x[0]), *x[1:]))
        stack.callback(handle.remove)

    def after(module, function):
        stack.callback(module.register_forward_hook(lambda _, x, y: function(y)).remove)

    def add_layer(index, layer):
        a, m = f"a{index}", f"m{index}"
        attention = _first(layer, "attn", "attention", "self_attn")
        out = _first(attention, "c_proj", "dense", "o_proj")
        weight = out.weight if family == "gpt2" else out.weight.T
        width = len(weight) // heads

        def by_head(name):
            return lambda x: hook(name, x.unflatten(-1, (-1, width))).flatten(-2)

        def enter(x):
            now["layer"] = a
            return hook(f"resid.{index}", x)

        def fused(x):
            axis, shape = (-3, (3, heads, width)) if family == "gpt2" else (-2, (heads, 3, width))
            parts = zip("qkv", x.unflatten(-1, shape).unbind(axis), strict=True)
            return torch.stack([hook(f"{a}.{kind}", y) for kind, y in parts], axis).flatten(-3)

        def keep_z(x):
            now["z"] = by_head(f"{a}.z")(x)
            return now["z"]

        def sum_heads(_):
            z, each = now["z"].unflatten(-1, (heads, -1)), weight.unflatten(0, (heads, -1))
            total = hook(f"{a}.h*", torch.einsum("bthk,hkd->bthd", z, each)).sum(2)
            return total if out.bias is None else total + out.bias

        def stacked(x):
            sizes = [width * n for n in (heads, *[config.num_key_value_heads] * 2)]
            parts = zip("qkv", x.split(sizes, -1), strict=True)
            return torch.cat([by_head(f"{a}.{kind}")(y) for kind, y in parts], -1)

        before(layer, enter)
        if family in ("gpt2", "gpt_neox"):
            after(_first(attention, "c_attn", "query_key_value"), fused)
        elif family == "phi3":
            after(attention.qkv_proj, stacked)
        else:
            for kind in "qkv":
                after(getattr(attention, f"{kind}_proj"), by_head(f"{a}.{kind}"))
        before(out, keep_z)
        after(out, sum_heads)
        has_output_norms = hasattr(layer, "post_feedforward_layernorm")
        after(layer.post_attention_layernorm if has_output_norms else out, lambda x: hook(a, x))
        norms = "ln_2", "pre_feedforward_layernorm", "post_attention_layernorm"
        reader = layer.mlp if family in ("olmo2", "olmo3") else _first(layer, *norms)
        before(reader, lambda x: hook(f"{m}.in", x))
        down = _first(layer.mlp, "c_proj", "dense_4h_to_h", "down_proj")
        before(down, lambda x: hook(f"{m}.neurons", x))
        after(_first(layer, "post_feedforward_layernorm", "mlp"), lambda x: hook(m, x))

    def pattern(x, dim, dtype=None):
        is_attention = x.ndim == 4
        return hook(f"{now['layer']}.pattern", softmax(x, dim)) if is_attention else softmax(x, dim)

    with (
        stack,
        torch.set_grad_enabled(gradients),
        mock.patch("torch.nn.functional.softmax", pattern),
    ):
        for index, layer in enumerate(_first(base, "h", "layers")):
            add_layer(index, layer)
        before(final_norm(reference), lambda x: hook(f"resid.{config.num_hidden_layers}", x))
        yield


def run_hooked(reference, ids, change=lambda name, x: None):
    """One text's sites and logits, as arrays. `change(name, tensor)` edits a tensor in place."""
    seen = {}

    def hook(name, x):
        change(name, x := x.clone())
        seen[name] = x[0].numpy().copy()
        return x

    with hooked(reference, hook):
        seen["logits"] = reference(torch.tensor([ids])).logits[0].numpy()
    return seen


def final_norm(reference):
    return _first(reference.base_model, "ln_f", "final_layer_norm", "norm")


def ungrouped(reference):
    """The same function, with a copy of its kv head for each query head."""
    config, state = copy.deepcopy(reference.config), reference.state_dict()
    groups, config.num_key_value_heads = config.num_key_value_heads, config.num_attention_heads
    wide = type(reference)(config).eval()
    for name, weight in wide.state_dict().items():
        if weight.shape != state[name].shape:
            copies = config.num_attention_heads // groups
            state[name] = state[name].unflatten(0, (groups, -1)).repeat_interleave(copies, 0)
            state[name] = state[name].flatten(0, 1)
    wide.load_state_dict(state)
    return wide


def _first(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))
