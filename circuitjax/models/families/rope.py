"""The rotary settings of `config.json`."""

import math
from collections.abc import Sequence

import numpy as np

from circuitjax.errors import InputError
from circuitjax.models.families.family import FULL, SLIDING, Settings, head_size, require
from circuitjax.parts.config import Rotary, ScaledRotary

CONTEXT = "original_max_position_embeddings"


def read(settings: Settings, layer_kind: str | None = None) -> Settings:
    """The rotary settings of the model, or of one kind of its layers."""
    rope, longest = settings["rope_parameters"], settings["max_position_embeddings"]
    if layer_kind is None and any(isinstance(value, dict) for value in rope.values()):
        raise InputError(
            "rope_parameters for each type of layer are not supported in a "
            f"{settings['model_type']} model."
        )
    usual = {"max_position_embeddings": longest, CONTEXT: longest}
    usual["partial_rotary_factor"] = settings.get("partial_rotary_factor")
    # As in transformers, this one setting counts for more outside the rotary settings than inside.
    first = {CONTEXT: settings[CONTEXT]} if CONTEXT in settings and not layer_kind else {}
    joined = usual | (rope[layer_kind] if layer_kind else rope) | first
    return {key: value for key, value in joined.items() if value is not None}


def whole(settings: Settings, layer_kind: str | None = None) -> Rotary:
    """The rotation of all of a head's features."""
    require(rope := read(settings, layer_kind), "partial_rotary_factor", 1)
    return rotary(rope, head_size(settings))


def by_layer(settings: Settings) -> tuple[Rotary, ...]:
    """Each layer's rotation, where sliding and full layers have settings of their own."""
    for kind in settings["layer_types"]:
        require({"layer_types": kind}, "layer_types", FULL, SLIDING)
        require(read(settings, kind), "truncate", True)  # Only transformers 4 follows it.
    return tuple(whole(settings, kind) for kind in settings["layer_types"])


def check_by_layer(settings: Settings) -> None:
    """A `Family.check` for those that rotate `by_layer`."""
    if (settings.get("rope_parameters") or {}).keys() - {FULL, SLIDING}:
        raise InputError(
            f"rope_parameters must say which layers they are for in a {settings['model_type']} "
            f'model. In a local copy, nest them: {{"{FULL}": {{...}}, "{SLIDING}": {{...}}}}. '
            "The published models scale only their full layers."
        )
    if "rope_type" not in (settings.get("rope_scaling") or ["rope_type"]):
        raise InputError("rope_scaling must name its kind under the key rope_type.")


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
        return Rotary(size, theta, (*scaling, rope[CONTEXT]))
    for key in ("rope_theta", "factor", "short_factor", "beta_fast", "beta_slow", CONTEXT):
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


def _factor(rope: Settings) -> float:
    """How many times longer the context has become."""
    return rope.get("factor") or rope["max_position_embeddings"] / rope[CONTEXT]


def _yarn(rope: Settings, size: int, theta: float) -> tuple[list[float], float]:
    """YaRN (Peng et al., 2023) leaves fast pairs alone, slows the slow ones, and blends between."""
    factor = _factor(rope)

    def pair_that_turns(times: float) -> float:
        return size * math.log(rope[CONTEXT] / (2 * math.pi * times)) / (2 * math.log(theta))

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
    usual = math.sqrt(1 + math.log(max(_factor(rope), 1)) / math.log(rope[CONTEXT]))
    return rope["short_factor"], float(rope.get("attention_factor", usual))
