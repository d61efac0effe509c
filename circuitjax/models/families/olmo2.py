"""OLMo 2."""

import dataclasses
from collections.abc import Callable
from typing import Any

from circuitjax.models.families import llama, rope
from circuitjax.models.families.family import Settings
from circuitjax.models.families.llama import LLAMA, OUTPUT_NORM_MODULES
from circuitjax.parts.config import Config


def config(settings: Settings, rotation: Callable[[Settings, int], Any] = rope.whole) -> Config:
    return dataclasses.replace(
        llama.config(settings, rotation),
        input_norms=False,
        output_norms=True,
        qk_norm="all_heads",
    )


OLMO2 = dataclasses.replace(LLAMA, config=config, modules=OUTPUT_NORM_MODULES)
