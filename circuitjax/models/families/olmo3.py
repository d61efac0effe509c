"""OLMo 3."""

import dataclasses

from circuitjax.errors import InputError
from circuitjax.models.families import family, olmo2, rope
from circuitjax.models.families.family import FULL, SLIDING, Settings
from circuitjax.models.families.olmo2 import OLMO2
from circuitjax.parts.config import Config

_THETA = 500_000


def _config(settings: Settings) -> Config:
    config = olmo2.config(settings, rope.by_layer)
    return dataclasses.replace(config, windows=family.windows(settings))


def _check(settings: Settings) -> None:
    rope.check_by_layer(settings)
    theta, kinds = settings.get("rope_theta") or _THETA, settings.get("layer_types") or [SLIDING]
    sliding = (settings.get("rope_parameters") or {}).get(SLIDING) or {}
    if theta != _THETA and SLIDING in kinds and "rope_theta" not in sliding:
        raise InputError(
            f"With rope_theta={theta!r}, transformers 4 gives OLMo 3's sliding layers that base, "
            f"and 5 gives them {_THETA}. In a local copy, state theirs in rope_parameters: "
            f'{{"{FULL}": {{}}, "{SLIDING}": {{"rope_theta": {theta!r}}}}}.'
        )


OLMO3 = dataclasses.replace(OLMO2, config=_config, check=_check)
