"""OLMo 3."""

import dataclasses

from circuitjax.errors import InputError
from circuitjax.models.families import family, rope
from circuitjax.models.families.family import FULL, SLIDING, Settings
from circuitjax.models.families.olmo2 import OLMO2
from circuitjax.parts.config import Config

_THETA = 500_000


def _config(settings: Settings) -> Config:
    settings = {"max_position_embeddings": 2048, "sliding_window": 4096, **settings}
    kinds = family.layer_kinds(settings, lambda i: i % 4 < 3)
    config, theta = (
        OLMO2.config({**settings, **rope.UNSCALED}),
        settings.get("rope_theta") or _THETA,
    )
    sliding = (settings.get("rope_parameters") or {}).get(SLIDING) or {}
    if theta != _THETA and SLIDING in kinds and "rope_theta" not in sliding:
        raise InputError(
            f"With rope_theta={theta!r}, transformers 4 gives OLMo 3's sliding layers that base, "
            f"and 5 gives them {_THETA}. In a local copy, state theirs in rope_parameters: "
            f'{{"{FULL}": {{}}, "{SLIDING}": {{"rope_theta": {theta!r}}}}}.'
        )
    return dataclasses.replace(
        config,
        rotary=rope.by_layer(settings, kinds, {FULL: theta, SLIDING: _THETA}, config.d_head),
        windows=family.windows(kinds, settings["sliding_window"]),
    )


OLMO3 = dataclasses.replace(OLMO2, config=_config)
