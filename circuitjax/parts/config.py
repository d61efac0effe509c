"""The architecture of a model, in terms that are the same for every family."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotary position embedding of the first `size` features of each head.

    `llama3` is (factor, low frequency factor, high frequency factor, original context).
    """

    size: int
    theta: float
    llama3: tuple[float, float, float, int] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledRotary(Rotary):
    """Linear, YaRN or LongRoPE scaling.

    Each pair's frequency is divided by its divisor, and the rotated features are multiplied by
    `magnitude`.
    """

    divisors: tuple[float, ...]
    magnitude: float


@dataclasses.dataclass(frozen=True, repr=False)
class Config:
    """Sizes and switches, derived from a checkpoint's `config.json`.

    Its `repr` is part of the digest of edited weights. A keyword-only field is left out of that
    while it has its default, so adding one changes the identity of no stored run.
    """

    family: str
    n_layers: int
    n_heads: int
    n_kv_heads: int
    d_model: int
    d_head: int
    d_mlp: int
    vocab_size: int
    max_positions: int
    activation: Literal["gelu", "gelu_tanh", "relu", "silu"]
    norm: Literal["layer", "rms", "rms_one_plus"]
    norm_eps: float
    tied: bool
    attention_scale: float
    # One for all layers, or each layer's, where None rotates nothing. None: learned positions.
    rotary: Rotary | tuple[Rotary | None, ...] | None = None
    gated: bool = False
    parallel: bool = False  # The MLP reads the block's input, not attention's result.
    input_norms: bool = True
    output_norms: bool = False
    qk_norm: Literal["head", "all_heads"] | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    scale_by_inverse_layer: bool = False
    attention_cap: float | None = None
    logit_cap: float | None = None
    windows: tuple[int | None, ...] = ()  # Each layer's sliding window; empty if none has one.
    _: dataclasses.KW_ONLY
    n_experts: int = 0  # In a mixture of experts, each MLP has this many, of width `d_mlp`.
    n_chosen: int = 0  # How many of them run on each token.
    rescales_gates: bool = False  # The chosen experts' gates are scaled to sum to 1.

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in self._stated)})"

    def as_dict(self) -> dict[str, Any]:
        """What a file records of it."""
        fields = dataclasses.asdict(self)
        return {name: fields[name] for name in self._stated}

    @property
    def _stated(self) -> list[str]:
        """The names of its fields, without the keyword-only ones that have their defaults."""
        fields = dataclasses.fields(self)
        return [f.name for f in fields if not (f.kw_only and getattr(self, f.name) == f.default)]

    @property
    def rotaries(self) -> tuple[Rotary | None, ...]:
        """Each layer's rotation."""
        return self.rotary if isinstance(self.rotary, tuple) else (self.rotary,) * self.n_layers
