"""Tensors in safetensors files, found by name and read without a copy."""

import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors

from circuitjax.errors import InputError
from circuitjax.models.families.family import Family

_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
# What PEFT, DistributedDataParallel and torch.compile add to the names of a model that they wrap.
_WRAPPERS = re.compile(r"^(base_model\.model\.|module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_CHECKED_AT_ONCE = 2**18  # Few enough values to stay in the processor's cache.


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a tensor is in a safetensors file. `offset` is in bytes, from the file's start."""

    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    offset: int

    def __str__(self) -> str:
        return f"{self.key} in {self.path}"

    def values(self) -> np.ndarray:
        """Its values, with no copy. The file's pages count as our memory while this array lives."""
        return np.asarray(np.memmap(self.path, _DTYPES[self.dtype], "r", self.offset, self.shape))

    def check_dtype(self) -> None:
        """Refuses integers and 8-bit floats, which mean nothing without their scales."""
        if self.dtype not in _DTYPES:
            raise InputError(
                f"The weight {self} is stored as {self.dtype}. Only {', '.join(_DTYPES)} are "
                "read: quantized weights are not supported. Use the unquantized checkpoint."
            )

    def check_finite(self) -> None:
        """Refuses NaN and infinity. It compares bits, because NumPy is slow on 16-bit floats."""
        flat = self.values().reshape(-1)
        unsigned = f"u{flat.itemsize}"
        infinity = np.array(np.inf, flat.dtype).view(unsigned)
        for start in range(0, len(flat), _CHECKED_AT_ONCE):
            bits = flat[start : start + _CHECKED_AT_ONCE].view(unsigned)
            if (bits & infinity).max() == infinity:  # Every bit of an exponent is set.
                raise InputError(
                    f"The weight {self} holds NaN or infinity. Training diverged or the file is "
                    "damaged: use an earlier checkpoint, or copy it again."
                )


def unwrapped(key: str) -> str:
    """A tensor's name in the bare model.

    >>> unwrapped("module._orig_mod.h.0._orig_mod.ln_1.weight")
    'h.0.ln_1.weight'
    """
    return _WRAPPERS.sub("", key)


def without_prefix(name: str, *prefixes: str) -> str:
    """A name without the first of these prefixes that it has."""
    return name.removeprefix(next(filter(name.startswith, prefixes), ""))


def locate(paths: Iterable[Path], *prefixes: str, head: str = "lm_head") -> dict[str, Tensor]:
    """Each tensor, by its unwrapped name without the family's prefix, and `head` for `lm_head`.

    The safetensors library checks each file. Its own reader would copy every tensor once more.
    """
    stored: dict[str, Tensor] = {}
    for path in paths:
        try:
            with safetensors.safe_open(path, framework="numpy") as checked, path.open("rb") as file:
                keys, header_bytes = checked.keys(), int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_bytes))
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"Cannot read {path}: {error}. Download or copy it again.") from error
        for key in keys:
            entry, name = header[key], without_prefix(unwrapped(key), *prefixes)
            name = re.sub(r"^lm_head\b", head, name)
            if name in stored and stored[name].key != key:
                raise InputError(f"{path} has one weight twice: {stored[name].key} and {key}.")
            offset = 8 + header_bytes + entry["data_offsets"][0]
            stored[name] = Tensor(path, key, entry["dtype"], tuple(entry["shape"]), offset)
    return stored


def weights_in(paths: Iterable[Path], family: Family) -> dict[str, Tensor]:
    """The language model's tensors, by their names in the family's table. All are floats."""
    found = locate(paths, *family.prefixes, head=family.modules["head"][0])
    weights = {name: x for name, x in found.items() if not re.fullmatch(family.buffers, name)}
    for tensor in weights.values():
        tensor.check_dtype()
    return weights
