"""Qwen2 and Qwen3."""

import dataclasses

from circuitjax.models.families import family
from circuitjax.models.families.family import Settings
from circuitjax.models.families.llama import LLAMA
from circuitjax.parts.config import Config


def _shared(settings: Settings) -> Config:
    return dataclasses.replace(LLAMA.config(settings), windows=family.windows(settings))


def _qwen2(settings: Settings) -> Config:
    return dataclasses.replace(_shared(settings), qkv_bias=True, out_bias=False)


def _qwen3(settings: Settings) -> Config:
    return dataclasses.replace(_shared(settings), qk_norm="head")


QWEN2 = dataclasses.replace(LLAMA, config=_qwen2)
QWEN3 = dataclasses.replace(LLAMA, config=_qwen3)
