"""Llama and SmolLM2. Most other families are written as changes to it."""

from collections.abc import Callable
from typing import Any

from circuitjax.models.families import family, rope
from circuitjax.models.families.family import Family, Settings, as_stored, transposed
from circuitjax.parts.config import Config


def config(settings: Settings, rotation: Callable[[Settings, int], Any] = rope.whole) -> Config:
    """`rotation` gives `Config.rotary`, from the settings and the width of a head."""
    n_heads = settings["num_attention_heads"]
    d_head = settings.get("head_dim") or settings["hidden_size"] // n_heads
    return Config(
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
        rotary=rotation(settings, d_head),
        gated=True,
        qkv_bias=settings.get("attention_bias", False),
        out_bias=settings.get("attention_bias", False),
        # Most of the families that are written as changes to Llama ignore this setting.
        mlp_bias=settings["model_type"] == "llama" and settings["mlp_bias"],
    )


LLAMA = Family(
    config=config,
    prefix="model.",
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

# Where a sublayer's output is normed, `post_attention_layernorm` is attention's output norm.
OUTPUT_NORM_MODULES = {
    **LLAMA.modules,
    "attn_out_norm": ("layers.{}.post_attention_layernorm", as_stored),
    "mlp_in_norm": ("layers.{}.pre_feedforward_layernorm", as_stored),
    "mlp_out_norm": ("layers.{}.post_feedforward_layernorm", as_stored),
}
