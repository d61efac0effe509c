"""Llama, SmolLM and Mistral. Most other families are written as changes to Llama too."""

import dataclasses
from typing import Any

from circuitjax.errors import InputError
from circuitjax.models.families import family, rope
from circuitjax.models.families.family import Family, Settings, as_stored, transposed
from circuitjax.parts.config import Config


def config(settings: Settings, **changes: Any) -> Config:
    """Llama's architecture, with other values for some of its fields."""
    n_heads, d_head = settings["num_attention_heads"], family.head_size(settings)
    usual = Config(
        family=settings["model_type"],
        n_layers=settings["num_hidden_layers"],
        n_heads=n_heads,
        n_kv_heads=settings.get("num_key_value_heads") or n_heads,
        d_model=settings["hidden_size"],
        d_head=d_head,
        d_mlp=settings["intermediate_size"],
        vocab_size=settings["vocab_size"],
        max_positions=settings["max_position_embeddings"],
        activation=family.activation(settings, "hidden_act"),
        norm="rms",
        norm_eps=settings["rms_norm_eps"],
        tied=settings["tie_word_embeddings"],
        attention_scale=d_head**-0.5,
        rotary=None if "rotary" in changes else rope.whole(settings),
        gated=True,
        qkv_bias=settings.get("attention_bias", False),
        out_bias=settings.get("attention_bias", False),
    )
    return dataclasses.replace(usual, **changes)


def _mistral(settings: Settings) -> Config:
    return config(settings, qkv_bias=False, out_bias=False, windows=family.windows(settings))


def _smollm3(settings: Settings) -> Config:
    rotates = settings["no_rope_layers"]  # Despite the name, 1 means that the layer rotates.
    layers, rotation = range(settings["num_hidden_layers"]), rope.whole(settings)
    return config(
        settings,
        rotary=tuple(rotation if rotates[layer] else None for layer in layers),
        windows=family.windows(settings),
        mlp_bias=settings["mlp_bias"],
    )


def _check_smollm3(settings: Settings) -> None:
    rotates, count = settings.get("no_rope_layers"), settings.get("num_hidden_layers", 0)
    if rotates is not None and (len(rotates) < count or not set(rotates) <= {0, 1}):
        raise InputError("no_rope_layers must have a 0 or a 1 for each of num_hidden_layers.")


LLAMA = Family(
    config=lambda settings: config(settings, mlp_bias=settings["mlp_bias"]),
    prefixes=("model.",),
    modules={
        "embedding": ("embed_tokens", as_stored),
        "attn_in_norm": ("layers.{}.input_layernorm", as_stored),
        "q": ("layers.{}.self_attn.q_proj", transposed),
        "k": ("layers.{}.self_attn.k_proj", transposed),
        "v": ("layers.{}.self_attn.v_proj", transposed),
        "q_norm": ("layers.{}.self_attn.q_norm", as_stored),
        "k_norm": ("layers.{}.self_attn.k_norm", as_stored),
        "out": ("layers.{}.self_attn.o_proj", transposed),
        "mlp_in_norm": ("layers.{}.post_attention_layernorm", as_stored),
        "gate": ("layers.{}.mlp.gate_proj", transposed),
        "up": ("layers.{}.mlp.up_proj", transposed),
        "down": ("layers.{}.mlp.down_proj", transposed),
        "final_norm": ("norm", as_stored),
        "head": ("lm_head", as_stored),
    },
)
MISTRAL = dataclasses.replace(LLAMA, config=_mistral)
SMOLLM3 = dataclasses.replace(LLAMA, config=_smollm3, check=_check_smollm3)

# Where a sublayer's output is normed, `post_attention_layernorm` is attention's output norm.
OUTPUT_NORM_MODULES = {
    **LLAMA.modules,
    "attn_out_norm": ("layers.{}.post_attention_layernorm", as_stored),
    "mlp_in_norm": ("layers.{}.pre_feedforward_layernorm", as_stored),
    "mlp_out_norm": ("layers.{}.post_feedforward_layernorm", as_stored),
}
