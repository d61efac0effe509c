"""Mistral."""

import dataclasses

from circuitjax.models.families import family
from circuitjax.models.families.family import Settings
from circuitjax.models.families.llama import LLAMA
from circuitjax.parts.config import Config


def _config(settings: Settings) -> Config:
    config = LLAMA.config({**settings, "attention_bias": False})
    return dataclasses.replace(config, windows=family.windows(settings))


MISTRAL = dataclasses.replace(LLAMA, config=_config)
