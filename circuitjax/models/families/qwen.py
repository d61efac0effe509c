"""Qwen2 and Qwen3."""

import dataclasses

from circuitjax.models.families import family, llama
from circuitjax.models.families.family import Settings
from circuitjax.parts.config import Config


def _qwen2(settings: Settings) -> Config:
    return llama.config(settings, qkv_bias=True, out_bias=False, windows=family.windows(settings))


def _qwen3(settings: Settings) -> Config:
    return llama.config(settings, qk_norm="head", windows=family.windows(settings))


QWEN2 = dataclasses.replace(llama.LLAMA, config=_qwen2)
QWEN3 = dataclasses.replace(llama.LLAMA, config=_qwen3)
