"""Gemma 2."""

import dataclasses

from circuitjax.models.families import family
from circuitjax.models.families.family import Settings
from circuitjax.models.families.llama import LLAMA, OUTPUT_NORM_MODULES
from circuitjax.parts.config import Config

_DEFAULTS = {
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def _config(settings: Settings) -> Config:
    family.require(settings, "use_bidirectional_attention", None, False)
    settings = {**_DEFAULTS, **settings}
    kinds = family.layer_kinds(settings, lambda i: i % 2 == 0)
    return dataclasses.replace(
        LLAMA.config(settings),
        activation=family.activation(settings, "hidden_activation", "gelu_pytorch_tanh"),
        norm="rms_one_plus",
        output_norms=True,
        embedding_scale=settings["hidden_size"] ** 0.5,
        attention_scale=settings["query_pre_attn_scalar"] ** -0.5,
        attention_cap=settings["attn_logit_softcapping"],
        logit_cap=settings["final_logit_softcapping"],
        windows=family.windows(kinds, settings["sliding_window"]),
    )


GEMMA2 = dataclasses.replace(LLAMA, config=_config, modules=OUTPUT_NORM_MODULES)
