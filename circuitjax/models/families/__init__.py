"""The supported families. Each is a config mapping and a weight table, and holds no model code."""

from circuitjax.errors import InputError
from circuitjax.models.config import Config
from circuitjax.models.families import family, gemma2, gpt2, gpt_neox, llama, olmo2, qwen

FAMILIES = {
    "gemma2": gemma2.GEMMA2,
    "gpt2": gpt2.GPT2,
    "gpt_neox": gpt_neox.GPT_NEOX,
    "llama": llama.LLAMA,
    "olmo2": olmo2.OLMO2,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
}


def read_config(settings: family.Settings) -> Config:
    """The architecture that a `config.json` describes, in the keys of transformers 4 or 5."""
    name = settings.get("model_type")
    if name not in FAMILIES:
        raise InputError(
            f"The model family {name!r} is not supported. Choose a model whose model_type is "
            f"one of {', '.join(FAMILIES)}."
        )
    if settings.get("quantization_config"):
        raise InputError("quantization_config is not supported. Use the unquantized checkpoint.")
    try:
        config = FAMILIES[name].config(settings)
    except KeyError as error:
        raise InputError(f"The {name} config lacks the setting {error}.") from error
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"The {name} config has a setting of the wrong kind: {error}.") from error
    for size in ("n_layers", "n_heads", "n_kv_heads", "d_model", "d_head", "d_mlp", "vocab_size"):
        value = getattr(config, size)
        if not isinstance(value, int) or value < 1:
            raise InputError(f"The {name} config gives {size} = {value!r}, which is not a size.")
    return config
