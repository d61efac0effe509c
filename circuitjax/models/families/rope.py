"""The rotary settings of `config.json`, in the keys of transformers 4 or 5."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from circuitjax.errors import InputError
from circuitjax.models.families.family import FULL, SLIDING, Settings, require
from circuitjax.parts.config import Rotary, ScaledRotary

# Hides the rotary settings from the family that another is built on, so that it can read its own.
UNSCALED = dict.fromkeys(("rope_scaling", "rope_parameters", "partial_rotary_factor"))

_CONTEXT = "original_max_position_embeddings"


def read(settings: Settings, theta_key: str, share_key: str) -> Settings:
    """The rotary settings under transformers 5's keys. Version 4 wrote them under the two given."""
    rope = dict(settings.get("rope_scaling") or settings.get("rope_parameters") or {})
    if any(isinstance(value, dict) for value in rope.values()):
        raise InputError(
            "rope_parameters for each type of layer are not supported in a "
            f"{settings['model_type']} model."
        )
    rope.setdefault("rope_type", rope.get("type", "default"))
    older = {
        "rope_theta": settings.get(theta_key),
        "partial_rotary_factor": settings.get(share_key),
        "max_position_embeddings": settings.get("max_position_embeddings"),
        _CONTEXT: settings.get("max_position_embeddings"),
    }
    # As in transformers, this one setting counts for more outside the rotary settings than inside.
    first = {_CONTEXT: settings[_CONTEXT]} if _CONTEXT in settings else {}
    return {key: value for key, value in (older | rope | first).items() if value is not None}


def rotary(
    rope: Settings, size: int, kinds: Sequence[str] = ("default", "linear", "llama3", "yarn")
) -> Rotary:
    """The rotation of `size` features that `read` describes, if it is one of these kinds."""
    require(rope, "rope_type", *kinds)
    kind, theta = rope["rope_type"], float(rope.get("rope_theta", 10_000))
    if kind == "default":
        return Rotary(size, theta)
    if kind == "llama3":
        scaling = rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"]
        return Rotary(size, theta, (*scaling, rope[_CONTEXT]))
    for key in ("rope_theta", "factor", "short_factor", "beta_fast", "beta_slow", _CONTEXT):
        if not np.all(np.greater(rope.get(key, 1), 0)):
            raise InputError(f"The rotary setting {key}={rope[key]!r} must be above 0.")
    pairs = math.ceil(size / 2)
    if kind == "linear":
        divisors, magnitude = [rope["factor"]] * pairs, 1.0
    elif kind == "yarn":
        divisors, magnitude = _yarn(rope, size, theta)
    else:
        divisors, magnitude = _longrope(rope, pairs)
    return ScaledRotary(size, theta, divisors=tuple(map(float, divisors)), magnitude=magnitude)


def by_layer(
    settings: Settings, kinds: Sequence[str], thetas: Mapping[str, float], size: int
) -> tuple[Rotary, ...]:
    """Each layer's rotation, where sliding and full layers have settings of their own.

    `thetas` has the base of each kind of layer, unless `rope_parameters` gives another.
    Transformers 4's `rope_scaling` is for the full layers alone. A file that versions of
    transformers read differently is refused.
    """
    given, scaling = settings.get("rope_parameters") or {}, settings.get("rope_scaling") or {}
    if given.keys() - {FULL, SLIDING}:
        raise InputError(
            f"rope_parameters must say which layers they are for in a {settings['model_type']} "
            f'model. In a local copy, nest them: {{"{FULL}": {{...}}, "{SLIDING}": {{...}}}}. '
            "The published models scale only their full layers."
        )
    if scaling and "rope_type" not in scaling:
        raise InputError("rope_scaling must name its kind under the key rope_type.")
    shared = ("model_type", "max_position_embeddings", "partial_rotary_factor")
    rotaries = {}
    for kind, theta in thetas.items():
        own = {**(given.get(kind) or {}), **(scaling if kind == FULL else {})}
        flat = {key: settings.get(key) for key in shared} | {"rope_parameters": own, "base": theta}
        rope = read(flat, "base", "partial_rotary_factor")
        require(rope, "partial_rotary_factor", 1)
        require(rope, "truncate", True)  # Here transformers 4 follows it, and 5 does not.
        rotaries[kind] = rotary(rope, size)
    return tuple(rotaries[kind] for kind in kinds)


def _factor(rope: Settings) -> float:
    """How many times longer the context has become."""
    return rope.get("factor") or rope["max_position_embeddings"] / rope[_CONTEXT]


def _yarn(rope: Settings, size: int, theta: float) -> tuple[list[float], float]:
    """YaRN (Peng et al., 2023) leaves fast pairs alone, slows the slow ones, and blends between."""
    factor = _factor(rope)

    def pair_that_turns(times: float) -> float:
        return size * math.log(rope[_CONTEXT] / (2 * math.pi * times)) / (2 * math.log(theta))

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low = pair_that_turns(rope.get("beta_fast", 32))
    high = pair_that_turns(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    slowed = np.clip((np.arange(math.ceil(size / 2)) - low) / (high - low or 0.001), 0, 1)
    usual = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        usual = magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"])
    return (1 / (1 - slowed + slowed / factor)).tolist(), float(rope.get("attention_factor", usual))


def _longrope(rope: Settings, pairs: int) -> tuple[list[float], float]:
    """LongRoPE (Ding et al., 2024) within the original context. Longer texts use other factors."""
    if len(rope["short_factor"]) != pairs:
        raise InputError(f"short_factor must have {pairs} entries, one for each rotated pair.")
    usual = math.sqrt(1 + math.log(max(_factor(rope), 1)) / math.log(rope[_CONTEXT]))
    return rope["short_factor"], float(rope.get("attention_factor", usual))
