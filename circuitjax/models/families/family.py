"""What a family supplies, and the readers of `config.json` that several share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from circuitjax.errors import InputError
from circuitjax.parts.config import Config

Settings = Mapping[str, Any]

# NumPy's array or JAX's: a layout runs on the host or on a device, so it uses only their methods.
Tensor = Any
Layout = Callable[[Tensor, Config], Tensor]

FULL, SLIDING = "full_attention", "sliding_attention"

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def as_stored(array: Tensor, config: Config) -> Tensor:
    """Leaves a weight as it is stored: embeddings, norms and GPT-2's projections."""
    return array


def transposed(array: Tensor, config: Config) -> Tensor:
    """Turns a PyTorch linear layer's weight, [out, in], into [in, out], or each of a stack."""
    return array.swapaxes(-1, -2) if array.ndim > 1 else array


@dataclasses.dataclass(frozen=True)
class Family:
    """How to read one family's checkpoints.

    Attributes:
      config: Maps the contents of `config.json`, as transformers completes them, to a `Config`.
      modules: For each of our modules, its name in the checkpoint (`{}` is the layer, and a second
        one an expert) and the function that takes its weight or bias to our layout.
      prefixes: What a checkpoint's names may start with, in the order to try.
      buffers: A pattern for stored tensors that are not weights of the language model.
      ported_code: A pattern for the entries of `auto_map` whose code became transformers' own.
      check: Refuses a file, as it was written, that versions of transformers read differently.
    """

    config: Callable[[Settings], Config]
    modules: Mapping[str, tuple[str, Layout]]
    prefixes: tuple[str, ...]
    buffers: str = r".*rotary_emb\.inv_freq"
    ported_code: str = ""
    check: Callable[[Settings], None] = lambda settings: None

    @property
    def prefix(self) -> str:
        """The one of its prefixes that a plain checkpoint has."""
        return self.prefixes[-1]


def require(settings: Settings, key: str, *allowed: object) -> None:
    """Refuses a setting that is present with a value other than those allowed."""
    if key in settings and settings[key] not in allowed:
        raise InputError(
            f"The setting {key}={settings[key]!r} is not supported; "
            f"it must be {' or '.join(map(repr, allowed))}."
        )


def require_plain_decoder(settings: Settings) -> None:
    """Refuses the settings that change a model of any family."""
    if settings.get("quantization_config"):
        raise InputError("quantization_config is not supported. Use the unquantized checkpoint.")
    require(settings, "is_causal", True)
    require(settings, "per_layer_config", None, {})
    require(settings, "transformers_weights", None)


def head_size(settings: Settings) -> int:
    """The width of a head."""
    return settings.get("head_dim") or settings["hidden_size"] // settings["num_attention_heads"]


def activation(settings: Settings, key: str) -> Any:
    """Our name for the activation function under `key`."""
    require(settings, key, *_ACTIVATIONS)
    return _ACTIVATIONS[settings[key]]


def windows(settings: Settings) -> tuple[int | None, ...]:
    """Each layer's window, or nothing if no layer has one. With no `layer_types`, all slide."""
    window = settings.get("sliding_window")
    kinds = settings.get("layer_types") or [SLIDING] * settings["num_hidden_layers"]
    for kind in kinds:
        require({"layer_types": kind}, "layer_types", FULL, SLIDING)
    if not window or SLIDING not in kinds:
        return ()
    if window < 1:
        raise InputError(f"The setting sliding_window={window!r} must be a number of tokens.")
    return tuple(window if kind == SLIDING else None for kind in kinds)
