"""Mistral."""

import dataclasses

from circuitjax.models.families import family
from circuitjax.models.families.family import Settings
from circuitjax.models.families.llama import LLAMA
from circuitjax.parts.config import Config

_DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


def _config(settings: Settings) -> Config:
    settings = {**_DEFAULTS, **settings, "attention_bias": False}
    kinds = family.layer_kinds(settings, lambda i: True)  # Ministral 8B lists them.
    return dataclasses.replace(
        LLAMA.config(settings), windows=family.windows(kinds, settings["sliding_window"])
    )


MISTRAL = dataclasses.replace(LLAMA, config=_config)
