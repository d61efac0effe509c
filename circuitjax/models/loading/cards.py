"""Model cards: TOML files that name a checkpoint and state its architecture."""

import dataclasses
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from circuitjax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One point of a training run: a hub id or folder, and how far training had come."""

    name: str
    model: str
    revision: str | None = None
    tokens_billions: float | None = None


@dataclasses.dataclass(frozen=True)
class Card:
    """A card's contents. `config` has the keys of the model's `config.json`."""

    model: str
    revision: str | None = None
    dtype: str = "float32"
    parameters: int | None = None
    edges: int | None = None
    config: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    checkpoints: tuple[Checkpoint, ...] = ()


def is_card(model: str | Path) -> bool:
    """Whether `model` names a card rather than a folder or a hub id."""
    return str(model).endswith(".toml")


def read_card(path: str | Path) -> Card:
    """Reads a card."""
    try:
        fields = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        checkpoints = tuple(Checkpoint(**each) for each in fields.pop("checkpoints", ()))
        for key in ("model", "revision"):
            if not isinstance(fields.get(key, ""), str):
                raise ValueError(f"{key} must be text in quotes.")
        return Card(**fields, checkpoints=checkpoints)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read the model card {path}: {error}") from error
