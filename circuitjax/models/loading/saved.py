"""A model's folder as `Model.save` writes it: weights in our layout, which orbax stores."""

import json
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from circuitjax import storage
from circuitjax.errors import InputError
from circuitjax.hardware import sharding, tuning
from circuitjax.models import shapes
from circuitjax.models.loading import edits
from circuitjax.models.transformer import Transformer
from circuitjax.parts.config import Config, Rotary, ScaledRotary

FILE = "circuitjax.json"
_WEIGHTS = "weights"


def write(folder: Path, net: Transformer, files: Mapping[str, bytes]) -> None:
    """Writes the weights and some small files. `FILE` comes last, and shows that all is there."""
    from orbax import checkpoint  # It takes two seconds.

    stacked = shapes.layer_shapes(net.config)
    weights = {}
    for name in shapes.weight_shapes(net.config):
        weight_of = operator.attrgetter(name.replace("norm.weight", "norm.gain"))
        weights[name] = weight_of(net.blocks if name in stacked else net)[...]
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / _WEIGHTS, weights)
    for name, content in files.items():
        with storage.atomic(folder / name) as file:
            file.write(content)
    about = {"config": net.config.as_dict(), "digest": edits.digest(net)}
    storage.write_json(folder / FILE, {"format_version": storage.FORMAT_VERSION, **about})


def describe(folder: Path) -> tuple[Config, str]:
    """A saved model's architecture, and a digest of its weights."""

    def rotary(fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields and tuple(map(rotary, fields))
        return (ScaledRotary if "divisors" in fields else Rotary)(**fields)

    def frozen(entries: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(x) if isinstance(x, list) else x for name, x in entries.items()}

    try:
        about = json.loads((folder / FILE).read_bytes(), object_hook=frozen)
        version, fields, digest = about["format_version"], about["config"], about["digest"]
        storage.check_version(folder, version)
        return Config(**fields | {"rotary": rotary(fields["rotary"])}), digest
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{folder / FILE} is damaged ({error}). Save the model again.") from error


def read_transformer(folder: Path, config: Config, dtype: DTypeLike, mesh: Mesh) -> Transformer:
    """Restores the weights. Each device reads only its own shards."""
    from orbax import checkpoint

    def wanted(name: str, shape: tuple[int, ...]) -> Any:
        if mesh.size == 1:  # As in `sharding.place_weight`, these must be left uncommitted.
            return np.broadcast_to(np.zeros((), dtype), shape)
        where = sharding.weight_sharding(mesh, name, shape)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=where)

    target = {name: wanted(name, shape) for name, shape in shapes.weight_shapes(config).items()}
    try:
        with checkpoint.StandardCheckpointer() as checkpointer:
            weights = checkpointer.restore(folder.resolve() / _WEIGHTS, target)
    except Exception as error:  # orbax and tensorstore raise many kinds for damaged files.
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"Cannot read the weights in {folder}: {cause}") from error
    weights = jax.device_put(weights) if mesh.size == 1 else weights
    return Transformer(config, weights, tuning.for_mesh(mesh))
