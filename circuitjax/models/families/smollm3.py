"""SmolLM3."""

import dataclasses

from circuitjax.errors import InputError
from circuitjax.models.families import family
from circuitjax.models.families.family import Settings
from circuitjax.models.families.llama import LLAMA
from circuitjax.parts.config import Config, Rotary


def _config(settings: Settings) -> Config:
    config, layers = LLAMA.config(settings), range(settings["num_hidden_layers"])
    rotates = settings["no_rope_layers"]  # Despite the name, 1 means that the layer rotates.
    if len(rotates) < len(layers) or not set(rotates) <= {0, 1}:
        raise InputError("no_rope_layers must have a 0 or a 1 for each of num_hidden_layers.")
    assert isinstance(config.rotary, Rotary)
    return dataclasses.replace(
        config,
        rotary=tuple(config.rotary if rotates[i] else None for i in layers),
        windows=family.windows(settings),
        mlp_bias=settings["mlp_bias"],
    )


SMOLLM3 = dataclasses.replace(LLAMA, config=_config)
