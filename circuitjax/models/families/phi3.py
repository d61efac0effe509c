"""Phi-3, the architecture of Phi-3.5-mini and Phi-4 too."""

import dataclasses

from circuitjax.models.families import family, rope
from circuitjax.models.families.family import SLIDING, Layout, Settings, Tensor
from circuitjax.models.families.llama import LLAMA
from circuitjax.parts.config import Config

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def _config(settings: Settings) -> Config:
    family.require(settings, "layer_types", None)
    settings = {**_DEFAULTS, **settings, "attention_bias": False}
    config = LLAMA.config({**settings, **rope.UNSCALED})
    stated = dict(rope.read(settings, "rope_theta", "partial_rotary_factor"))
    if stated["rope_type"] in ("su", "yarn", "longrope"):  # Here all three mean LongRoPE.
        stated["rope_type"] = "longrope"
        # Past this length, transformers rotates even a text's first tokens by other angles.
        config = dataclasses.replace(
            config, max_positions=stated["original_max_position_embeddings"]
        )
    size = int(config.d_head * stated.get("partial_rotary_factor", 1))
    return dataclasses.replace(
        config,
        rotary=rope.rotary(stated, size, ("default", "longrope")),
        windows=family.windows([SLIDING] * config.n_layers, settings.get("sliding_window")),
    )


def _qkv(index: int) -> Layout:
    """The fused projection's outputs are all queries, then all keys, then all values."""

    def layout(array: Tensor, config: Config) -> Tensor:
        keys_at = config.n_heads * config.d_head
        bounds = 0, keys_at, keys_at + config.n_kv_heads * config.d_head, None
        return array[bounds[index] : bounds[index + 1]].T

    return layout


def _half(index: int) -> Layout:
    """The fused projection's outputs are the gate's, then the up projection's."""
    return lambda array, config: array.reshape(2, -1, *array.shape[1:])[index].T


PHI3 = dataclasses.replace(
    LLAMA,
    config=_config,
    modules={
        **LLAMA.modules,
        "q": ("layers.{}.self_attn.qkv_proj", _qkv(0)),
        "k": ("layers.{}.self_attn.qkv_proj", _qkv(1)),
        "v": ("layers.{}.self_attn.qkv_proj", _qkv(2)),
        "gate": ("layers.{}.mlp.gate_up_proj", _half(0)),
        "up": ("layers.{}.mlp.gate_up_proj", _half(1)),
    },
    ported_code=r"(microsoft/[\w.-]+--)?(configuration|modeling)_phi3\.Phi3\w+",
)
