"""Random sets of transcoders, and what they give under plain hooks on a Hugging Face model."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
import safetensors.numpy
import torch

from tests.graph_hooks import _constant_divisor


@dataclasses.dataclass
class Set:
    """JumpReLU transcoders with skip terms, which read the MLP's input after its norm."""

    layers: list[dict[str, torch.Tensor]]  # Each decoder is [features, layers, width].

    @classmethod
    def random(cls, n_layers, width, *, cross, skip, size=12):
        rng, layers = np.random.default_rng(0), []
        shapes = {"w_enc": (width, size), "w_dec": (size, n_layers, width), "b_enc": (size,)}
        shapes |= {"b_dec": (width,), "threshold": (size,)}
        shapes |= {"affine_skip_connection": (width, width)} if skip else {}
        for layer in range(n_layers):
            own = {name: rng.normal(0, 0.2, shape).astype("f4") for name, shape in shapes.items()}
            own["threshold"] += 0.4
            own["w_dec"][:, np.arange(n_layers) != layer] *= cross
            layers.append({name: torch.tensor(x) for name, x in own.items()})
        return cls(layers)

    def save(self, folder, *, cross):
        """In the layouts of Gemma Scope 2."""
        folder.mkdir()
        names = [f"params_layer_{layer}.safetensors" for layer in range(len(self.layers))]
        for layer, own in enumerate(self.layers):
            own = own if cross else own | {"w_dec": own["w_dec"][:, layer].contiguous()}
            safetensors.numpy.save_file(
                {k: x.numpy() for k, x in own.items()}, folder / names[layer]
            )
        kind = "cross_layer_transcoder" if cross else "transcoder_set"
        hooks = "feature_input_hook: mlp.hook_in\nfeature_output_hook: hook_mlp_out"
        (folder / "config.yaml").write_text(f"model_kind: {kind}\n{hooks}\ntranscoders: {names}\n")
        return folder

    def run(self, reference, tokens, mode):
        """A run whose MLPs are `real`, or `cut` or `replaced` under frozen patterns and norms.

        A gradient passes only the skip term of an MLP that is cut, and also the active features of
        one that is replaced.
        """
        run = Run()

        def on_input(_, inputs):
            own, x = self.layers[len(run.before)], inputs[0][0]
            run.before.append(before := x @ own["w_enc"] + own["b_enc"])
            is_active = (before > own["threshold"]) & (torch.arange(len(x)) > 0)[:, None]
            features = before * is_active
            run.features.append(features if mode == "replaced" else features.detach())
            run.skips.append(x @ own.get("affine_skip_connection", torch.zeros(x.shape[1:] * 2)))

        def on_output(_, __, y):
            layer = len(run.errors)
            each = zip(run.features, self.layers, strict=False)
            modelled = sum(f @ own["w_dec"][:, layer] for f, own in each) + run.skips[layer]
            error = (y[0] - modelled - self.layers[layer]["b_dec"]).detach()
            run.errors.append(error * (torch.arange(len(error)) > 0)[:, None])
            run.outputs.append(y if mode == "real" else y.detach() + modelled - modelled.detach())
            return run.outputs[-1]

        modules, softmax = dict(reference.named_modules()), torch.nn.functional.softmax
        with contextlib.ExitStack() as stack:
            if mode != "real":
                frozen = lambda *given, **options: softmax(*given, **options).detach()  # noqa: E731
                stack.enter_context(mock.patch("torch.nn.functional.softmax", frozen))
                for norm in (x for x in modules.values() if type(x).__name__.endswith("Norm")):
                    stack.enter_context(norm.register_forward_hook(_constant_divisor))
            for name in (name for name in modules if name.endswith(".mlp")):
                last = modules.get(name[:-3] + "post_feedforward_layernorm", modules[name])
                stack.enter_context(modules[name].register_forward_pre_hook(on_input))
                stack.enter_context(last.register_forward_hook(on_output))
            table = reference.get_input_embeddings()
            stack.enter_context(table.register_forward_hook(lambda *x: run.embedded.append(x[2])))
            final = reference.base_model(torch.tensor([tokens])).last_hidden_state[0, -1]
        logits = reference.get_output_embeddings().weight @ final
        run.logits = logits - logits.mean()
        return run

    def shares(self, run, value, features=None, errors=None):
        """By name, each node's vector times the gradient of `value` where it is written."""
        places = run.embedded + run.outputs
        at_input, *grads = torch.autograd.grad(value, places, None, True, materialize_grads=True)
        found = {f"input@{at}": x for at, x in enumerate((at_input * run.embedded[0]).sum(-1)[0])}
        for layer, own in enumerate(self.layers):
            error, values = (errors or run.errors)[layer], (features or run.features)[layer]
            found |= {
                f"m{layer}.error@{t}": x for t, x in enumerate((error * grads[layer][0]).sum(1))
            }
            slopes = sum(grads[to][0] @ own["w_dec"][:, to].T for to in range(layer, len(grads)))
            for at, index in values.nonzero().tolist():
                found[f"m{layer}.f{index}@{at}"] = values[at, index] * slopes[at, index]
        return {name: x.item() for name, x in found.items()}


class Run:
    """A list for each layer of what was seen, and the last position's centred logits."""

    def __init__(self):
        self.embedded, self.before, self.features = [], [], []
        self.skips, self.errors, self.outputs, self.logits = [], [], [], None
