"""The architecture of a model, in terms that are the same for every family."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotary position embedding of the first `size` features of each head.

    `llama3` is (factor, low frequency factor, high frequency factor, original context).
    """

    size: int
    theta: float
    llama3: tuple[float, float, float, int] | None = None


@dataclasses.dataclass(frozen=True)
class Config:
    """Sizes and switches, derived from a checkpoint's `config.json`."""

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
    rotary: Rotary | None = None  # None: learned positions.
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
