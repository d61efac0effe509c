"""Safetensors files to a `Transformer`. Beyond an adapter, only layouts and dtypes change."""

import functools
import json
import math
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from circuitjax.errors import InputError, warn
from circuitjax.hardware import tuning
from circuitjax.models import shapes
from circuitjax.models.families import FAMILIES
from circuitjax.models.families.family import Layout, as_stored
from circuitjax.models.loading import stacking, tensors
from circuitjax.models.loading.adapters import Adapter, end_keys
from circuitjax.models.loading.tensors import Tensor
from circuitjax.models.transformer import Transformer
from circuitjax.parts.config import Config

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_CHECKING_THREADS = 2
_ROWS_COMPARED_AT_ONCE = 1024


def has_weights(folder: Path) -> bool:
    """Whether a folder holds a whole model's safetensors."""
    return (folder / SINGLE_FILE).exists() or (folder / INDEX_FILE).exists()


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's one file, or the shards that its index names."""
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        others = _some(path.name for path in folder.glob("*.safetensors*"))
        raise InputError(
            f"{folder} has {f'{others}, but ' if others else ''}neither {SINGLE_FILE} nor "
            f"{INDEX_FILE}. Only safetensors of those names are read: rename the whole model's "
            "file, or load the model with transformers and write it with `save_pretrained`."
        )
    try:
        names = set(json.loads((folder / INDEX_FILE).read_bytes())["weight_map"].values())
        return [folder / name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / INDEX_FILE} is damaged ({error}). Copy it again.") from error


def stored_tensors(folder: Path, config: Config, adapter: Adapter | None) -> dict[str, Tensor]:
    """Each weight by its name in the family's table, with the adapter merged."""
    stored = tensors.weights_in(weight_files(folder), FAMILIES[config.family])
    if adapter.is_base_tied if adapter else config.tied:
        _tie(folder, stored, end_keys(config))
    return stored | adapter.changes(stored, config) if adapter else stored


def read_transformer(
    folder: Path, config: Config, dtype: DTypeLike, mesh: Mesh, adapter: Adapter | None = None
) -> Transformer:
    """Loads every weight. Refuses by name one that is missing, unexpected, misshapen or NaN."""
    stored = stored_tensors(folder, config, adapter)
    sizes, stacked = shapes.weight_shapes(config), shapes.layer_shapes(config)
    keys = {name: checkpoint_keys(config, name) for name in sizes}
    zeros = {name for name in sizes if name.endswith(".bias") and not stored.keys() & keys[name]}
    _check_names(
        folder, config, stored, {key for name in keys.keys() - zeros for key in keys[name]}
    )
    if zeros:
        missing = _some({keys[name][0] for name in zeros})
        warn(f"{folder} lacks the biases {missing}. They are taken as 0, as in Hugging Face.")

    tuned, weights = tuning.for_mesh(mesh), {}
    checks: dict[Tensor, Future[None]] = {}

    def read(name: str, layout: Layout, layer: int) -> np.ndarray:
        shape = stacked.get(name, sizes[name])
        if name in zeros:
            return np.zeros(shape, np.float32)
        if len(shape) < 3:
            return checked(stored[keys[name][layer]], layout, shape)
        experts = keys[name][layer * shape[0] : (layer + 1) * shape[0]]
        return np.stack([checked(stored[key], layout, shape[1:]) for key in experts])

    def checked(tensor: Tensor, layout: Layout, shape: tuple[int, ...]) -> np.ndarray:
        if shape_after(layout, tensor.shape, config) != shape:
            raise InputError(
                f"The weight {tensor} has the shape {tensor.shape}, which does not fit config.json."
            )
        if tensor not in checks:  # While it is copied, so that the disk is read once.
            checks[tensor] = checking.submit(tensor.check_finite)
        return tensor.values()

    with ThreadPoolExecutor(_CHECKING_THREADS) as checking:
        for name, shape in sizes.items():
            modules = FAMILIES[config.family].modules
            layout = as_stored if name in zeros else modules[name.partition(".")[0]][1]
            reader = functools.partial(read, name, layout)
            weight = stacking.StoredWeight(name, shape, name in stacked, reader, layout)
            is_large = math.prod(shape) * np.dtype(dtype).itemsize > tuned.host_stacking_bytes
            place = stacking.on_devices if weight.is_stacked and is_large else stacking.on_host
            weights[name] = place(weight, config, np.dtype(dtype), mesh)
    for tensor in sorted(checks, key=str):
        checks[tensor].result()
    return Transformer(config, weights, tuned)


def _tie(folder: Path, stored: dict[str, Tensor], keys: tuple[str, str]) -> None:
    """Gives both names one tensor. A file may store it under either name, or under both."""
    found = [stored[key] for key in keys if key in stored]
    found = [tensor for tensor in found if math.prod(tensor.shape)] or found  # ZeRO-3 empties one.
    if len(found) == 2 and not _are_equal(*found):
        for tensor in found:
            tensor.check_finite()
        raise InputError(
            f"{folder} stores a head that differs from its embedding, but its config.json ties "
            "them. Set tie_word_embeddings to false there."
        )
    if found:
        stored.update(dict.fromkeys(keys, found[0]))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.shape:
        return False
    for start in range(0, first.shape[0], _ROWS_COMPARED_AT_ONCE):
        rows = slice(start, start + _ROWS_COMPARED_AT_ONCE)
        one, other = (np.asarray(each.values()[rows], np.float32) for each in (first, second))
        if not np.array_equal(one, other):
            return False
    return True


def shape_after(layout: Layout, shape: tuple[int, ...], config: Config) -> tuple[int, ...] | None:
    """The shape that a stored tensor has in our layout, or None if the layout cannot take it."""
    try:
        return layout(np.empty(shape, "V0"), config).shape  # Items of no bytes take no memory.
    except (ValueError, IndexError):
        return None


def checkpoint_keys(config: Config, name: str) -> list[str]:
    """The checkpoint's names for one of our weights: one for each layer and expert that it has."""
    module, _, kind = name.partition(".")
    pattern = f"{FAMILIES[config.family].modules[module][0]}.{kind or 'weight'}"
    counts = (config.n_layers, config.n_experts)[: pattern.count("{}")]
    return [pattern.format(*numbers) for numbers in np.ndindex(counts)]


def _check_names(
    folder: Path, config: Config, stored: Mapping[str, Tensor], needed: set[str]
) -> None:
    remedy = f"It must hold the {config.family} causal language model that config.json describes."
    spare = [stored[key] for key in stored.keys() - needed - set(end_keys(config))]
    unexpected = _some(tensor.key for tensor in spare)
    if missing := needed - stored.keys():
        instead = f", and has the unexpected weights {unexpected}" if spare else ""
        raise InputError(f"{folder} lacks the weights {_some(missing)}{instead}. {remedy}")
    if spare:
        raise InputError(f"{spare[0].path.parent} has unexpected weights {unexpected}. {remedy}")


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:4]) + (f" and {len(ordered) - 4} more" if len(ordered) > 4 else "")
