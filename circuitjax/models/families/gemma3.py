"""Gemma 3, alone or as the text model of a multimodal checkpoint."""

import dataclasses

from circuitjax.models.families import family, rope
from circuitjax.models.families.family import FULL, SLIDING, Settings
from circuitjax.models.families.gemma2 import GEMMA2
from circuitjax.parts.config import Config

# Multimodal checkpoints state only what differs from these, and from Gemma 2's defaults.
_DEFAULTS = {
    "final_logit_softcapping": None,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "sliding_window_pattern": 6,
    "vocab_size": 262_208,
}


def _text(settings: Settings) -> Config:
    settings = {**_DEFAULTS, **settings}
    kinds = family.layer_kinds(settings, lambda i: (i + 1) % settings["sliding_window_pattern"] > 0)
    config = GEMMA2.config({**settings, **rope.UNSCALED, "layer_types": kinds})
    thetas = {
        FULL: settings.get("rope_theta") or 1_000_000,
        SLIDING: settings.get("rope_local_base_freq") or 10_000,
    }
    return dataclasses.replace(
        config,
        rotary=rope.by_layer(settings, kinds, thetas, config.d_head),
        qk_norm="head",
        attention_cap=None,  # Transformers applies none, whatever the config says.
    )


def _multimodal(settings: Settings) -> Config:
    text = settings.get("text_config") or {}
    family.require(text, "model_type", "gemma3_text")
    family.require_plain_decoder(text)
    # In transformers the outer model owns the head: it decides the tying, and caps no logits.
    tied = bool(settings.get("tie_word_embeddings", True))
    return dataclasses.replace(_text({**text, "model_type": "gemma3"}), tied=tied, logit_cap=None)


GEMMA3_TEXT = dataclasses.replace(GEMMA2, config=_text)
GEMMA3 = dataclasses.replace(
    GEMMA2,
    config=_multimodal,
    other_prefixes=("language_model.model.", "model.language_model.", "language_model."),
    buffers=rf"{GEMMA2.buffers}|(vision_tower|multi_modal_projector)\..*",
)
