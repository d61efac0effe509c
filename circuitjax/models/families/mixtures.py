"""OLMoE, Qwen3-MoE and Mixtral: Llama with a mixture of experts as each layer's MLP."""

import dataclasses
from collections.abc import Callable
from typing import Any

from circuitjax.errors import InputError
from circuitjax.models.families import family, llama
from circuitjax.models.families.family import Family, Settings, transposed
from circuitjax.parts.config import Config


def _config(settings: Settings, **changes: Any) -> Config:
    count = settings.get("num_local_experts", settings.get("num_experts"))
    chosen = settings["num_experts_per_tok"]
    if not 1 <= chosen <= count:
        raise InputError(f"The setting num_experts_per_tok={chosen} must be from 1 to {count}.")
    family.require(settings, "layer_types", None)
    return llama.config(settings, n_experts=count, n_chosen=chosen, **changes)


def _olmoe(settings: Settings) -> Config:
    family.require(settings, "clip_qkv", None)
    family.require(settings, "sliding_window", None)
    return _config(settings, qk_norm="all_heads", rescales_gates=settings["norm_topk_prob"])


def _qwen3(settings: Settings) -> Config:
    family.require(settings, "mlp_only_layers", [])  # Every layer must have the same shape.
    family.require(settings, "decoder_sparse_step", 1)
    return _config(
        settings,
        d_mlp=settings["moe_intermediate_size"],
        qk_norm="head",
        windows=family.windows(settings),
        rescales_gates=settings["norm_topk_prob"],
    )


def _mixtral(settings: Settings) -> Config:
    unbiased = {**settings, "attention_bias": False}
    return _config(unbiased, windows=family.windows(settings), rescales_gates=True)


def _family(config: Callable[[Settings], Config], mlp: str, *matrices: str) -> Family:
    """`mlp` is the block's name, and `matrices` are those of an expert's gate, up and down."""
    names = {"router": "gate"}
    names |= zip(("gate", "up", "down"), (f"experts.{{}}.{x}" for x in matrices), strict=True)
    own = {ours: (f"layers.{{}}.{mlp}.{theirs}", transposed) for ours, theirs in names.items()}
    return dataclasses.replace(llama.LLAMA, config=config, modules={**llama.LLAMA.modules, **own})


OLMOE = _family(_olmoe, "mlp", "gate_proj", "up_proj", "down_proj")
QWEN3_MOE = _family(_qwen3, "mlp", "gate_proj", "up_proj", "down_proj")
MIXTRAL = _family(_mixtral, "block_sparse_moe", "w1", "w3", "w2")
