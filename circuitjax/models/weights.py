"""Safetensors files to a `Transformer`. Weights change layout and dtype, and nothing else."""

import functools
import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors
from jax.sharding import Mesh
from jax.typing import DTypeLike

from circuitjax import sharding
from circuitjax.errors import InputError
from circuitjax.models import shapes
from circuitjax.models.config import Config
from circuitjax.models.families import FAMILIES
from circuitjax.models.transformer import Transformer

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's one file, or the shards that its index names."""
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise InputError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors are read: "
            "load other formats with transformers, and write them with `save_pretrained`."
        )
    try:
        names = set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values())
    except (ValueError, KeyError) as error:
        raise InputError(f"{folder / INDEX_FILE} is damaged ({error}). Copy it again.") from error
    return [folder / name for name in sorted(names)]


def read_transformer(folder: Path, config: Config, dtype: DTypeLike, mesh: Mesh) -> Transformer:
    """Loads every weight, and refuses by name one that is missing, unexpected or misshapen."""
    family = FAMILIES[config.family]
    stored = _locate(weight_files(folder), family.prefix)
    sizes, stacked = shapes.weight_shapes(config), shapes.layer_shapes(config)
    keys = {name: _keys(config, name) for name in sizes}
    _check_names(folder, config, set(stored), {key for each in keys.values() for key in each})

    def read_shard(name: str, slices: tuple[slice, ...]) -> np.ndarray:
        layout, shape = family.modules[name.partition(".")[0]][1], stacked.get(name, sizes[name])
        shard = np.empty(np.broadcast_to(0, sizes[name])[slices].shape, dtype)
        for key, slot in zip(keys[name], shard if name in stacked else [shard], strict=True):
            path, stored_key = stored[key]
            # Opened for each tensor: the pages of a file kept open count as the process's memory.
            with safetensors.safe_open(path, framework="numpy") as file:
                tensor = file.get_tensor(stored_key)
            try:
                slot[...] = _shaped(layout(tensor, config), shape)[slices[-len(shape) :]]
            except ValueError as error:
                raise InputError(
                    f"The weight {stored_key} in {path} has the shape {tensor.shape}, "
                    "which does not fit config.json."
                ) from error
        return shard

    weights = {
        name: sharding.place_weight(mesh, name, shape, functools.partial(read_shard, name))
        for name, shape in sizes.items()
    }
    if config.tied:
        _check_tie(folder, [stored.get(_keys(config, name)[0]) for name in ("embedding", "head")])
    return Transformer(config, weights)


def _check_tie(folder: Path, places: list[tuple[Path, str] | None]) -> None:
    """A file may repeat a tied head, but one that differs would be ignored in silence."""
    rows = []
    for path, key in filter(None, places):
        with safetensors.safe_open(path, framework="numpy") as file:
            rows.append(file.get_slice(key)[:64])
    if not np.array_equal(rows[0], rows[-1]):
        raise InputError(
            f"{folder} stores a head that differs from its embedding, but its config.json ties "
            "them. Set tie_word_embeddings to false there."
        )


def _shaped(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape != shape:
        raise ValueError(f"{array.shape} is not {shape}")
    return array


def _locate(paths: Iterable[Path], prefix: str) -> dict[str, tuple[Path, str]]:
    """Each tensor's file and stored name, by its name without the family's prefix."""
    stored: dict[str, tuple[Path, str]] = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                stored |= {key.removeprefix(prefix): (path, key) for key in file.keys()}  # noqa: SIM118
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"Cannot read {path}: {error}. Download or copy it again.") from error
    return stored


def _keys(config: Config, name: str) -> list[str]:
    """The checkpoint's names for one of our weights: one for each layer, if it is stacked."""
    module, _, kind = name.partition(".")
    pattern = f"{FAMILIES[config.family].modules[module][0]}.{kind or 'weight'}"
    return [pattern.format(layer) for layer in range(config.n_layers if "{}" in pattern else 1)]


def _check_names(folder: Path, config: Config, stored: set[str], needed: set[str]) -> None:
    buffers = FAMILIES[config.family].buffers
    spare = stored - needed - set(_keys(config, "head"))  # Some files repeat a tied head.
    faults = {
        "lacks the weights": needed - stored,
        "has unexpected weights": {key for key in spare if not re.fullmatch(buffers, key)},
    }
    for fault, names in faults.items():
        if names:
            shown = ", ".join(sorted(names)[:5]) + (", ..." if len(names) > 5 else "")
            raise InputError(
                f"{folder} {fault} {shown}. It must hold the {config.family} causal language "
                "model that its config.json describes."
            )
