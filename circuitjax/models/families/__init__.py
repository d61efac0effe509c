"""The supported families. Each is a config mapping and a weight table, and holds no model code."""

import copy
import gc
import re
import sys
from typing import Any

from circuitjax.errors import InputError
from circuitjax.models.families import (
    family,
    gemma,
    gpt2,
    gpt_neox,
    llama,
    mixtures,
    olmo,
    phi3,
    qwen,
)
from circuitjax.parts.config import Config

FAMILIES = {
    "gemma2": gemma.GEMMA2,
    "gemma3": gemma.GEMMA3,
    "gemma3_text": gemma.GEMMA3_TEXT,
    "gpt2": gpt2.GPT2,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": mixtures.MIXTRAL,
    "olmo2": olmo.OLMO2,
    "olmo3": olmo.OLMO3,
    "olmoe": mixtures.OLMOE,
    "phi3": phi3.PHI3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": mixtures.QWEN3_MOE,
    "smollm3": llama.SMOLLM3,
}


def read_config(settings: family.Settings) -> Config:
    """The architecture that a `config.json` describes, in the keys of transformers 4 or 5."""
    name = settings.get("model_type")
    if name is None:
        is_lens = "d_vocab" in settings and "n_ctx" in settings
        fault = "is a TransformerLens config" if is_lens else "has no model_type"
        raise InputError(
            f"config.json {fault}. Only Hugging Face's format is read: convert the model to one "
            f"of {', '.join(FAMILIES)}, and write it with `save_pretrained`."
        )
    if not isinstance(name, str) or name not in FAMILIES:
        raise InputError(
            f"The model family {name!r} is not supported. Choose a model whose model_type is "
            f"one of {', '.join(FAMILIES)}."
        )
    family.require_plain_decoder(settings)
    if _has_own_code(settings, FAMILIES[name]):
        raise InputError(
            "config.json has an auto_map: the model has code of its own, which is not run here. "
            f"If that code computes the same as plain {name}, remove auto_map from a local copy."
        )
    FAMILIES[name].check(settings)
    complete = _completed(settings)
    try:
        config = FAMILIES[name].config(complete)
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"The {name} config has a missing or wrong setting: {error}.") from error
    for size in ("n_layers", "n_heads", "n_kv_heads", "d_model", "d_head", "d_mlp", "vocab_size"):
        value = getattr(config, size)
        if not isinstance(value, int) or value < 1:
            raise InputError(f"The {name} config gives {size} = {value!r}, which is not a size.")
    if config.n_heads % config.n_kv_heads:
        raise InputError(
            f"The {name} config has {config.n_heads} heads, which {config.n_kv_heads} key and "
            "value heads cannot share equally."
        )
    for rotary in filter(None, config.rotaries):
        if rotary.size + rotary.size % 2 > config.d_head:
            raise InputError(
                f"The {name} config rotates {rotary.size} features in pairs, but a head has "
                f"only {config.d_head}."
            )
    return config


def _completed(settings: family.Settings) -> family.Settings:
    """The settings with transformers' defaults, and with `rope_parameters` and `layer_types`."""
    configs = _auto_config()
    try:
        return configs.for_model(**copy.deepcopy(dict(settings))).to_dict()
    except Exception as error:  # Its validators raise kinds of their own.
        cause = " ".join(str(error).split())
        raise InputError(f"The {settings['model_type']} config is not valid: {cause}") from error


def _auto_config() -> Any:
    """Its first import also imports torch, if that is installed. Collecting garbage once after
    that, and not several times during it, saves a third of a second."""
    if pauses := gc.isenabled() and "transformers" not in sys.modules:
        gc.disable()
    try:
        from transformers import AutoConfig
    finally:
        if pauses:
            gc.enable()
            gc.collect()
    return AutoConfig


def _has_own_code(settings: family.Settings, chosen: family.Family) -> bool:
    """Whether `auto_map` names a config or a model that transformers may not have."""
    classes = settings.get("auto_map")
    entries = classes.items() if isinstance(classes, dict) else [(str(classes), classes)]
    return any(
        ("AutoConfig" in key or "AutoModel" in key)
        and not re.fullmatch(chosen.ported_code, str(code))
        for key, code in entries
    )
