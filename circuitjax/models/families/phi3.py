"""Phi-3, the architecture of Phi-3.5-mini and Phi-4 too."""

import dataclasses

from circuitjax.models.families import family, llama, rope
from circuitjax.models.families.family import Layout, Settings, Tensor
from circuitjax.models.families.llama import LLAMA
from circuitjax.parts.config import Config


def _config(settings: Settings) -> Config:
    family.require(settings, "layer_types", None)
    stated = rope.read(settings)
    size = int(family.head_size(settings) * stated.get("partial_rotary_factor", 1))
    # Past LongRoPE's original context, transformers rotates even the first tokens by other angles.
    is_long = stated["rope_type"] == "longrope"
    return llama.config(
        {**settings, "attention_bias": False},
        max_positions=stated[rope.CONTEXT] if is_long else settings["max_position_embeddings"],
        rotary=rope.rotary(stated, size, ("default", "longrope")),
        windows=family.windows(settings),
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
