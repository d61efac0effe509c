"""SmolLM3."""

import dataclasses

from circuitjax.errors import InputError
from circuitjax.models.families import family
from circuitjax.models.families.family import Settings
from circuitjax.models.families.llama import LLAMA
from circuitjax.parts.config import Config, Rotary

_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "no_rope_layer_interval": 4,
    "num_key_value_heads": 4,
    "rope_theta": 2_000_000,
    "tie_word_embeddings": True,
}


def _config(settings: Settings) -> Config:
    settings = {**_DEFAULTS, **settings}
    config, layers = LLAMA.config(settings), range(settings["num_hidden_layers"])
    rotates = settings.get("no_rope_layers")  # Despite the name, 1 means that the layer rotates.
    if rotates is None:
        rotates = [(i + 1) % settings["no_rope_layer_interval"] > 0 for i in layers]
    if len(rotates) < len(layers) or not set(rotates) <= {0, 1}:
        raise InputError("no_rope_layers must have a 0 or a 1 for each of num_hidden_layers.")
    may_slide = bool(settings.get("use_sliding_window"))
    kinds = family.layer_kinds(settings, lambda i: may_slide and not rotates[i])
    assert isinstance(config.rotary, Rotary)
    return dataclasses.replace(
        config,
        rotary=tuple(config.rotary if rotates[i] else None for i in layers),
        windows=family.windows(kinds, settings.get("sliding_window")),
        mlp_bias=settings.get("mlp_bias", False),
    )


SMOLLM3 = dataclasses.replace(LLAMA, config=_config)
