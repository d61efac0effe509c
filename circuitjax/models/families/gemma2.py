"""Gemma 2."""

import dataclasses
from collections.abc import Callable
from typing import Any

from circuitjax.models.families import family, llama, rope
from circuitjax.models.families.family import Settings
from circuitjax.models.families.llama import LLAMA, OUTPUT_NORM_MODULES
from circuitjax.parts.config import Config


def config(settings: Settings, rotation: Callable[[Settings, int], Any] = rope.whole) -> Config:
    family.require(settings, "use_bidirectional_attention", None, False)
    return dataclasses.replace(
        llama.config({**settings, "hidden_act": "silu"}, rotation),
        activation=family.activation(settings, "hidden_activation"),
        norm="rms_one_plus",
        output_norms=True,
        embedding_scale=settings["hidden_size"] ** 0.5,
        attention_scale=settings["query_pre_attn_scalar"] ** -0.5,
        attention_cap=settings["attn_logit_softcapping"],
        logit_cap=settings["final_logit_softcapping"],
        windows=family.windows(settings),
    )


GEMMA2 = dataclasses.replace(LLAMA, config=config, modules=OUTPUT_NORM_MODULES)
