"""Gemma 2, and Gemma 3 alone or as the text model of a multimodal checkpoint."""

import dataclasses
from typing import Any

from circuitjax.models.families import family, llama, rope
from circuitjax.models.families.family import Settings
from circuitjax.parts.config import Config


def _gemma2(settings: Settings, **changes: Any) -> Config:
    family.require(settings, "use_bidirectional_attention", None, False)
    own = {
        "activation": family.activation(settings, "hidden_activation"),
        "norm": "rms_one_plus",
        "output_norms": True,
        "embedding_scale": settings["hidden_size"] ** 0.5,
        "attention_scale": settings["query_pre_attn_scalar"] ** -0.5,
        "attention_cap": settings["attn_logit_softcapping"],
        "logit_cap": settings["final_logit_softcapping"],
        "windows": family.windows(settings),
    }
    return llama.config({**settings, "hidden_act": "silu"}, **own | changes)


def _gemma3(settings: Settings) -> Config:
    # Transformers caps no attention logits, whatever the config says.
    return _gemma2(settings, rotary=rope.by_layer(settings), qk_norm="head", attention_cap=None)


def _multimodal(settings: Settings) -> Config:
    config = _gemma3({**settings["text_config"], "model_type": "gemma3"})
    # In transformers the outer model owns the head: it decides the tying, and caps no logits.
    return dataclasses.replace(config, tied=bool(settings["tie_word_embeddings"]), logit_cap=None)


def _check_multimodal(settings: Settings) -> None:
    text = settings.get("text_config") or {}
    family.require(text, "model_type", "gemma3_text")
    family.require_plain_decoder(text)
    rope.check_by_layer({**text, "model_type": "gemma3"})


GEMMA2 = dataclasses.replace(llama.LLAMA, config=_gemma2, modules=llama.OUTPUT_NORM_MODULES)
GEMMA3_TEXT = dataclasses.replace(GEMMA2, config=_gemma3, check=rope.check_by_layer)
GEMMA3 = dataclasses.replace(
    GEMMA2,
    config=_multimodal,
    check=_check_multimodal,
    prefixes=("language_model.model.", "model.language_model.", "language_model.", "model."),
    buffers=rf"{GEMMA2.buffers}|(vision_tower|multi_modal_projector)\..*",
)
