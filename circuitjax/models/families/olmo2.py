"""OLMo 2."""

import dataclasses

from circuitjax.models.families.family import Settings
from circuitjax.models.families.llama import LLAMA, OUTPUT_NORM_MODULES
from circuitjax.parts.config import Config


def _config(settings: Settings) -> Config:
    return dataclasses.replace(
        LLAMA.config({"rms_norm_eps": 1e-5, **settings}),
        input_norms=False,
        output_norms=True,
        qk_norm="all_heads",
    )


OLMO2 = dataclasses.replace(LLAMA, config=_config, modules=OUTPUT_NORM_MODULES)
