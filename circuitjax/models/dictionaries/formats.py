"""The files of SAELens, Gemma Scope and Gemma Scope 2. docs/features.md lists what is read."""

import dataclasses
import functools
import json
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from circuitjax import storage
from circuitjax.errors import InputError
from circuitjax.models.dictionaries.autoencoder import NORMALIZATIONS
from circuitjax.models.loading import tensors

# Each format's weights, and the file of its settings.
FILES = {
    "sae_weights.safetensors": "cfg.json",
    "params.safetensors": "config.json",
    "params.npz": None,
}

_TENSORS = {
    "standard": ("b_enc",),
    "topk": ("b_enc",),
    "jumprelu": ("b_enc", "threshold"),
    "gated": ("b_gate", "b_mag", "r_mag"),
}
_LENS_HOOKS = {
    "hook_resid_pre": "resid.{layer}",
    "hook_resid_mid": "resid.{layer}.mid",
    "hook_resid_post": "resid.{next}",
    "hook_mlp_out": "m{layer}",
    "hook_attn_out": "a{layer}",
    "attn.hook_z": "a{layer}.z",
    "hook_in": "resid.{layer}",
    "hook_out": "resid.{next}",
}
# On a Hugging Face model, SAELens names a layer's output by its module in one of these lists.
_MODULE_LISTS = r"model\.layers|model\.language_model\.layers|transformer\.h|gpt_neox\.layers"
_MODULE_HOOKS = {"": "resid.{next}", ".mlp": "m{layer}"}
_GEMMA_3_HOOKS = {
    "output": "resid.{next}",
    "post_feedforward_layernorm.output": "m{layer}",
    "self_attn.o_proj.input": "a{layer}.z",
}
# In the names of Gemma Scope's repositories, and of Gemma Scope 2's folders.
_NAMED_SITES = {
    **dict.fromkeys(("res", "resid_post"), "resid.{next}"),
    **dict.fromkeys(("mlp", "mlp_out"), "m{layer}"),
    **dict.fromkeys(("att", "attn_out"), "a{layer}.z"),
}
# SAELens keeps these sets' settings in a list of its own. Each is a whole folder's name.
_SET = r"(?:^|/|--)(?:{})/"
_CENTRED_SETS = _SET.format(
    "GPT2-Small-SAEs-Reformatted|GPT2-Small-Feature-Splitting(-Experiment-Layer-8)?"
    "|gpt2-small-(mlp-out-saes|res-jb|res-jb-feature-splitting|mlp-tm)"
)
_RESCALED_SETS = _SET.format("Mistral-7B-Residual-Stream-SAEs|mistral-7b-res-wg")
_TRANSCODER_SETS = _SET.format(
    r"gemma-scope-[0-9]+b-(pt|it)-transcoders"
    r"|gemma-scope-2-[^/]+/(snapshots/[^/]+/)?(transcoder|clt|crosscoder)(_all)?"
)
_TRANSCODER = (
    "it is a transcoder, and only whole sets of those are read. Give a folder that has "
    "circuit-tracer's config.yaml."
)


@dataclasses.dataclass(frozen=True)
class Stored:
    """What a dictionary's files say.

    Attributes:
      hook: The site in the files' own words, if they name one.
      site: The same in ours, if we have it.
      unfolded: The name of a normalization that the weights may lack, if there is one.
      is_of_embedding: Whether it reads the embedding before the model scales it.
      listed_normalization: What SAELens applies to its set in place of `normalization`.
      folds_value_biases: Whether it was trained on heads whose values lack their bias.
      has_bos, context: Whether its training texts began with BOS, and their tokens, if stated.
    """

    files: tuple[Path, ...]
    hook: str | None
    site: str | None
    architecture: str = "jumprelu"
    k: int | None = None
    subtracts_bias: bool = False
    has_unit_decoder: bool = False
    normalization: str = "none"
    unfolded: str | None = None
    centred: bool = False
    is_of_embedding: bool = False
    model_name: str = ""
    listed_normalization: str | None = None
    folds_value_biases: bool = False
    has_bos: bool | None = None
    context: int | None = None

    def sizes(self) -> tuple[int, int]:
        """The width of its site, and the number of its features. Only the biases are read."""
        found, needed = self._tensors(), {"w_enc", "w_dec", "b_dec", *_TENSORS[self.architecture]}
        if {"w_skip", "affine_skip_connection"} & found.keys():
            raise InputError(_TRANSCODER)
        if wrong := sorted(needed ^ (found.keys() - {"scaling_factor"})):
            raise InputError(
                f"a {self.architecture} autoencoder has the tensors {', '.join(sorted(needed))}, "
                f"and {self.files[0].name} {'lacks' if wrong[0] in needed else 'also has'} "
                f"{wrong[0]}."
            )
        return found["b_dec"]().size, found[_TENSORS[self.architecture][0]]().size

    def arrays(self) -> dict[str, np.ndarray]:
        """Every tensor in float32, by its name in lower case."""
        width, size = self.sizes()
        shapes = {"w_enc": (width, size), "w_dec": (size, width), "b_dec": (width,)}
        arrays = {name: np.array(read(), np.float32) for name, read in self._tensors().items()}
        if not np.allclose(arrays.pop("scaling_factor", 1), 1):
            raise InputError("its scaling_factor is not 1, which is not supported.")
        for name, array in arrays.items():
            if array.shape != (shape := shapes.get(name, (size,))):
                raise InputError(f"its {name} has the shape {array.shape}, and needs {shape}.")
            # An infinite threshold is a way to turn a feature off.
            if np.isnan(array).any() or (name != "threshold" and np.isinf(array).any()):
                raise InputError(f"its {name} holds NaN or infinity.")
        return arrays

    def _tensors(self) -> dict[str, Callable[[], np.ndarray]]:
        return {name.lower(): read for name, read in readers(self.files[0]).items()}


def readers(path: Path, *, maps: bool = False) -> dict[str, Callable[[], np.ndarray]]:
    """What reads each of a file's tensors. With `maps`, an uncompressed `.npz` stays on disk."""
    if path.suffix == ".npz":
        return {name: functools.partial(_in_npz, path, name, maps=maps) for name in _in_npz(path)}
    found = tensors.locate([path])
    for tensor in found.values():
        tensor.check_dtype()
    return {name: tensor.values for name, tensor in found.items()}


def read_folder(folder: Path) -> Stored:
    """The settings of the dictionary in a folder, whose path may tell its site."""
    name = next(name for name in FILES if (folder / name).is_file())
    weights, where = folder / name, folder.as_posix()
    if FILES[name] == "cfg.json":
        return _sae_lens(weights, folder / "cfg.json")
    if FILES[name] and (folder / "config.json").exists():
        return _gemma_scope_2(weights, folder / "config.json")
    if re.search(_TRANSCODER_SETS, f"{where}/"):
        raise InputError(_TRANSCODER)
    if re.search(r"gemma-scope\S*-res\b\S*/embedding", where):
        return Stored((weights,), "embedding", "resid.0", is_of_embedding=True)
    kinds = "|".join(_NAMED_SITES)
    named = re.search(rf"gemma-scope\S*[-/]({kinds})(?:_all)?\b\S*/layer_([0-9]+)", where)
    return Stored((weights,), None, named and _filled(_NAMED_SITES[named[1]], named[2]))


def _sae_lens(weights: Path, path: Path) -> Stored:
    """Before version 6, the entries of `metadata` are among the others, and some have old names."""
    settings = _settings(path)
    settings |= settings.get("metadata") or {}
    architecture, k = settings.get("architecture") or "standard", settings.get("k")
    function = settings.get("activation_fn_str") or settings.get("activation_fn") or "relu"
    if function == "topk":
        options = settings.get("activation_fn_kwargs") or {}
        architecture, k = "abstopk" if options.get("signed") else "topk", options.get("k", k)
    elif function != "relu":
        raise InputError(f"its activation function {function!r} is not supported.")
    if "transcoder" in str(architecture) or settings.get("is_transcoder"):
        raise InputError(_TRANSCODER)
    if architecture not in list(_TENSORS):
        raise InputError(
            f"its architecture {architecture!r} is not supported. These are: {', '.join(_TENSORS)}."
        )
    if architecture == "topk" and (type(k) is not int or k < 1):
        raise InputError(f"it is top-k, and its k is {k!r}.")
    if settings.get("hook_head_index", settings.get("hook_point_head_index")) is not None:
        raise InputError("it is of one head, and only dictionaries of all heads are supported.")
    normalization, unfolded = settings.get("normalize_activations") or "none", None
    if normalization in (True, "expected_average_only_in", "covariance_whitening"):
        normalization, unfolded = "none", str(normalization)
    if normalization not in NORMALIZATIONS:
        raise InputError(f"its normalize_activations, {normalization!r}, is not supported.")
    hook = settings.get("hook_name") or settings.get("hook_point")
    processing = settings.get("model_from_pretrained_kwargs") or {}
    is_listed = re.search(_CENTRED_SETS, where := path.as_posix())
    return Stored(
        (weights, path),
        hook,
        _site_of(hook, r"blocks\.([0-9]+)\.(.+)", _LENS_HOOKS)
        or _site_of(hook, rf"(?:{_MODULE_LISTS})\.([0-9]+)(.*)", _MODULE_HOOKS),
        architecture,
        k if architecture == "topk" else None,
        subtracts_bias=bool(settings.get("apply_b_dec_to_input", True)),
        has_unit_decoder=bool(settings.get("rescale_acts_by_decoder_norm")),
        normalization=normalization,
        unfolded=unfolded,
        centred=bool(processing.get("center_writing_weights", is_listed)),
        model_name=str(settings.get("model_name") or ""),
        listed_normalization="constant_norm_rescale" if re.search(_RESCALED_SETS, where) else None,
        folds_value_biases=bool(processing.get("fold_value_biases")),
        has_bos=settings.get("prepend_bos"),
        context=settings.get("context_size"),
    )


def _gemma_scope_2(weights: Path, path: Path) -> Stored:
    settings = _settings(path)
    hook, output = settings.get("hf_hook_point_in"), settings.get("hf_hook_point_out")
    if settings.get("type", "sae") != "sae" or output not in (None, hook):
        raise InputError(_TRANSCODER)
    if settings.get("architecture") != "jump_relu":
        raise InputError(f"its architecture is {settings.get('architecture')!r}, not jump_relu.")
    site = _site_of(hook, r"model\.layers\.([0-9]+)\.(.+)", _GEMMA_3_HOOKS)
    return Stored((weights, path), hook, site, model_name=str(settings.get("model_name") or ""))


def _site_of(hook: Any, pattern: str, forms: Mapping[str, str]) -> str | None:
    found = re.fullmatch(pattern, str(hook))
    return _filled(forms[found[2]], found[1]) if found and found[2] in forms else None


def _filled(form: str, layer: str) -> str:
    return form.format(layer=int(layer), next=int(layer) + 1)


def _settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"its {path.name} cannot be read: {error}") from error
    nested = "metadata", "activation_fn_kwargs", "model_from_pretrained_kwargs"
    if not isinstance(settings, dict) or any(
        not isinstance(settings.get(name) or {}, dict) for name in nested
    ):
        raise InputError(f"its {path.name} is not an object of settings.")
    return settings


def _in_npz(path: Path, name: str | None = None, *, maps: bool = False) -> Any:
    """One array, or with no `name`, the names of all."""
    try:
        with np.load(path, allow_pickle=False) as stored:
            is_plain = maps and not (entry := stored.zip.getinfo(f"{name}.npy")).compress_type
            if is_plain and (mapped := storage.mapped_member(path, entry)).dtype.kind == "f":
                return np.asarray(mapped)
            return stored.files if name is None else stored[name]
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path.name} is not an archive of plain arrays. Download or copy it again."
        ) from error
