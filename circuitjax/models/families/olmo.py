"""OLMo 2 and 3."""

import dataclasses
from typing import Any

from circuitjax.errors import InputError
from circuitjax.models.families import family, llama, rope
from circuitjax.models.families.family import FULL, SLIDING, Settings
from circuitjax.parts.config import Config

_THETA = 500_000


def _olmo2(settings: Settings, **more: Any) -> Config:
    return llama.config(settings, input_norms=False, output_norms=True, qk_norm="all_heads", **more)


def _olmo3(settings: Settings) -> Config:
    return _olmo2(settings, rotary=rope.by_layer(settings), windows=family.windows(settings))


def _check_olmo3(settings: Settings) -> None:
    rope.check_by_layer(settings)
    theta, kinds = settings.get("rope_theta") or _THETA, settings.get("layer_types") or [SLIDING]
    sliding = (settings.get("rope_parameters") or {}).get(SLIDING) or {}
    if theta != _THETA and SLIDING in kinds and "rope_theta" not in sliding:
        raise InputError(
            f"With rope_theta={theta!r}, transformers 4 gives OLMo 3's sliding layers that base, "
            f"and 5 gives them {_THETA}. In a local copy, state theirs in rope_parameters: "
            f'{{"{FULL}": {{}}, "{SLIDING}": {{"rope_theta": {theta!r}}}}}.'
        )


OLMO2 = dataclasses.replace(llama.LLAMA, config=_olmo2, modules=llama.OUTPUT_NORM_MODULES)
OLMO3 = dataclasses.replace(OLMO2, config=_olmo3, check=_check_olmo3)
