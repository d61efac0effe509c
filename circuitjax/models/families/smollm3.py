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
    assert isinstance(config.rotary, Rotary)
    return dataclasses.replace(
        config,
        rotary=tuple(config.rotary if rotates[i] else None for i in layers),
        windows=family.windows(settings),
        mlp_bias=settings["mlp_bias"],
    )


def _check(settings: Settings) -> None:
    rotates, count = settings.get("no_rope_layers"), settings.get("num_hidden_layers", 0)
    if rotates is not None and (len(rotates) < count or not set(rotates) <= {0, 1}):
        raise InputError("no_rope_layers must have a 0 or a 1 for each of num_hidden_layers.")


SMOLLM3 = dataclasses.replace(LLAMA, config=_config, check=_check)
