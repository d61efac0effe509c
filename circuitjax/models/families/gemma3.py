"""Gemma 3, alone or as the text model of a multimodal checkpoint."""

import dataclasses

from circuitjax.models.families import family, gemma2, rope
from circuitjax.models.families.family import Settings
from circuitjax.models.families.gemma2 import GEMMA2
from circuitjax.parts.config import Config


def _text(settings: Settings) -> Config:
    config = gemma2.config(settings, rope.by_layer)
    # Transformers caps no attention logits, whatever the config says.
    return dataclasses.replace(config, qk_norm="head", attention_cap=None)


def _multimodal(settings: Settings) -> Config:
    config = _text({**settings["text_config"], "model_type": "gemma3"})
    # In transformers the outer model owns the head: it decides the tying, and caps no logits.
    return dataclasses.replace(config, tied=bool(settings["tie_word_embeddings"]), logit_cap=None)


def _check_multimodal(settings: Settings) -> None:
    text = settings.get("text_config") or {}
    family.require(text, "model_type", "gemma3_text")
    family.require_plain_decoder(text)
    rope.check_by_layer({**text, "model_type": "gemma3"})


GEMMA3_TEXT = dataclasses.replace(GEMMA2, config=_text, check=rope.check_by_layer)
GEMMA3 = dataclasses.replace(
    GEMMA2,
    config=_multimodal,
    check=_check_multimodal,
    other_prefixes=("language_model.model.", "model.language_model.", "language_model."),
    buffers=rf"{GEMMA2.buffers}|(vision_tower|multi_modal_projector)\..*",
)
