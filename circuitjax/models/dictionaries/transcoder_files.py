"""Sets of transcoders in circuit-tracer's layouts. Matrices are mapped from disk, and not read."""

import dataclasses
import glob
import re
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from circuitjax.errors import InputError, one_of
from circuitjax.models.dictionaries import formats
from circuitjax.models.dictionaries.transcoder import NORMED, SCALED, STREAM
from circuitjax.models.loading import hub
from circuitjax.parts.config import Config

CONFIG = "config.yaml"

_READS = {"hook_resid_mid": STREAM, "ln2.hook_normalized": SCALED, "mlp.hook_in": NORMED}
_KINDS = "transcoder_set", "cross_layer_transcoder"
_NAMES = {"activation_function.threshold": "threshold", "affine_skip_connection": "w_skip"}
_LAYER_FILES = "layer_{}", "W_enc_{}", "W_dec_{}", "params_layer_{}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredTranscoder(formats.Stored):
    """One layer of a set, with its arrays in their stored dtype. W is the layers it writes to.

    Attributes:
      reads: One of `transcoder.INPUTS`.
    """

    reads: str
    w_enc: np.ndarray  # [X, D]
    b_enc: np.ndarray
    threshold: np.ndarray
    w_dec: np.ndarray  # [X, W, D]
    b_dec: np.ndarray
    w_skip: np.ndarray | None = None  # [in, out]

    def decoder_rows(self, features: np.ndarray) -> np.ndarray:
        """Reads only these features' rows from disk: [features, W, D] in float32."""
        return np.asarray(self.w_dec[features], np.float32)


def split_source(source: str) -> tuple[str, Path, str | None]:
    """The repository, the path in it and the revision of a place on the hub.

    >>> split_source("hf://owner/name/a/params.npz?revision=v1")[::2], split_source("a/b@v2")[2]
    (('owner/name', 'v1'), 'v2')
    """
    place, revision, *_ = *re.split(r"\?revision=|@", source.removeprefix("hf://")), None
    steps = [step for step in str(place).split("/") if step]
    return "/".join(steps[:2]), Path(*steps[2:]), revision


def fetch(source: str, *names: str) -> Path:
    """A local folder or file, or a place on the hub after these files in it are downloaded."""
    if Path(source).is_absolute():
        return Path(source)
    repository, inside, revision = split_source(source)
    patterns = [glob.escape((inside / name).as_posix()) for name in names or [""]]
    return hub.download(repository, patterns, revision) / inside


def read_set(source: str, folder: Path, config: Config) -> list[StoredTranscoder]:
    """Each layer's transcoder. A set that does not fit the model is refused."""
    try:
        settings = yaml.safe_load((folder / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"its {CONFIG} cannot be read: {error}") from error
    if not isinstance(settings, dict):
        raise InputError(f"its {CONFIG} is not a mapping of settings.")
    for key, known in {
        "model_kind": _KINDS,
        "feature_input_hook": [*_READS],
        "feature_output_hook": ("hook_mlp_out", "mlp.hook_out"),
    }.items():
        one_of(f"its {key}", settings.get(key), known)
    if settings["feature_output_hook"] == "mlp.hook_out" and config.output_norms:
        raise InputError("it writes to mlp.hook_out, before a norm, and no site is there.")
    if "crv-8b-instruct-transcoders" in source:  # Its files do not state its activation.
        settings = {"activation": "topk", "k": 128} | settings
    one_of("its activation", settings.get("activation") or "relu", ("relu", "topk", "jump_relu"))
    files = _files(source, folder, settings.get("transcoders"), config.n_layers)
    if len(files) != config.n_layers:
        raise InputError(
            f"it has files for {len(files)} layers, and the model has {config.n_layers}."
        )
    return [_layer(layer, own, folder, settings, config) for layer, own in enumerate(files)]


def _files(source: str, folder: Path, listed: Any, n_layers: int) -> list[list[Path]]:
    """Each layer's files. One more layer is looked for, which shows a set of a deeper model."""
    if listed is not None:
        if not isinstance(listed, list) or not all(isinstance(each, str) for each in listed):
            raise InputError(f"the transcoders in its {CONFIG} must be a list of files.")
        return [[fetch(x) if x.startswith("hf://") else fetch(source, x) / x] for x in listed]
    names = [[f"{x.format(i)}.safetensors" for x in _LAYER_FILES] for i in range(n_layers + 1)]
    folder = fetch(source, *(name for own in names for name in own))
    found = [[folder / name for name in own if (folder / name).exists()] for own in names]
    if found[-1]:
        raise InputError(f"it has more layers than the model, which has {n_layers}.")
    return [own for own in found if own]


def _layer(
    layer: int, files: list[Path], folder: Path, settings: dict[str, Any], config: Config
) -> StoredTranscoder:
    readers = (each for path in files for each in formats.readers(path, maps=True).items())
    found = {name.removesuffix(f"_{layer}"): read() for name, read in readers}
    is_by_column = "w_enc" in found or files[0].suffix == ".npz"  # Both Gemma Scopes.
    arrays: dict[str, Any] = {_NAMES.get(name, name.lower()): x for name, x in found.items()}
    needed, optional = {"w_enc", "b_enc", "w_dec", "b_dec"}, {"threshold", "w_skip"}
    if wrong := sorted(needed ^ (arrays.keys() - optional)):
        verb = "lacks" if wrong[0] in needed else "has the unknown tensor"
        raise InputError(f"{files[0].name} of layer {layer} {verb} {wrong[0]}.")
    size, width = arrays["b_enc"].size, config.d_model
    is_cross = settings["model_kind"] == _KINDS[1]
    if arrays["b_dec"].size != width:
        raise InputError(
            f"it writes {arrays['b_dec'].size:,} numbers, and the model's width is {width:,}. It "
            "is of another model."
        )
    depth = config.n_layers - (0 if is_by_column else layer)
    shapes = {
        "w_enc": (width, size) if is_by_column else (size, width),
        "w_dec": (size, depth, width) if is_cross else (size, width),
        "b_dec": (width,),
        "w_skip": (width, width),
    }
    for name, x in arrays.items():
        if x.dtype.kind not in "fV":  # NumPy takes bfloat16 for raw bytes.
            raise InputError(f"its {name} of layer {layer} is {x.dtype}, and must be floats.")
        if x.shape != (shape := shapes.get(name, (size,))):
            raise InputError(f"its {name} of layer {layer} is {x.shape}, and must be {shape}.")
    k = settings.get("k") if settings.get("activation") == "topk" else None
    if settings.get("activation") == "topk" and (type(k) is not int or not 1 <= k <= size):
        raise InputError(f"it is top-k with {size:,} features, and its k is {k!r}.")
    if (activation := settings.get("activation")) == "jump_relu" and "threshold" not in arrays:
        raise InputError(f"its activation is {activation}, and layer {layer} has no threshold.")
    if settings.get("k") and not activation:
        raise InputError("it has a k and no activation. Give `activation: topk` for top-k.")
    if "threshold" not in arrays or settings.get("activation") == "relu":
        arrays["threshold"] = np.zeros(size, np.float32)
    if "W_skip" in found and is_cross:
        raise InputError("it has a W_skip, whose axes the cross-layer layout does not define.")
    if "W_skip" in found:
        arrays["w_skip"] = arrays["w_skip"].T
    w_enc, w_dec = arrays.pop("w_enc"), arrays.pop("w_dec")
    return StoredTranscoder(
        (folder / CONFIG, *files),
        settings["feature_input_hook"],
        f"m{layer}",
        "transcoder",
        k,
        model_name=str(settings.get("model_name") or ""),
        reads=_READS[settings["feature_input_hook"]],
        w_enc=w_enc.T if is_by_column else w_enc,
        w_dec=w_dec[:, layer - config.n_layers :] if is_cross else w_dec[:, None],
        **arrays,
    )
