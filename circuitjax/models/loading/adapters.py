"""LoRA adapters as PEFT saves them, merged into a checkpoint's tensors while those are read."""

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from circuitjax.errors import InputError
from circuitjax.models.families import FAMILIES
from circuitjax.models.families.family import Settings
from circuitjax.models.loading import tensors
from circuitjax.models.loading.tensors import Tensor
from circuitjax.parts.config import Config

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

# Other initialisations, such as PiSSA and LoftQ, also change the base's weights.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# The settings that are followed here or change no logit. Any other must be off, because PEFT keeps
# adding variants, such as DoRA, that compute something else from tensors of the same names.
_KNOWN = re.compile(
    r"r|lora_(alpha|dropout)|use_rslora|(rank|alpha|layers)_pattern|(target|exclude)_modules|bias"
    r"|layers_to_transform|modules_to_save|fan_in_fan_out|ensure_weight_tying|merge_weights"
    r"|base_model_name_or_path|revision|inference_mode|auto_mapping|peft_version|megatron_core"
    r"|qalora_group_size|(eva|loftq|runtime)_config"
)
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_REMEDY = "Merge it with PEFT's `merge_and_unload`, and save the result with `save_pretrained`."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Merged(Tensor):
    """A stored weight plus `scale` times B @ A, which is [out, in] unless `is_transposed`."""

    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool

    def values(self) -> np.ndarray:
        a, b = (factor.values().astype(np.float32) for factor in (self.a, self.b))
        a *= self.scale
        merged = a.T @ b.T if self.is_transposed else b @ a
        merged += super().values()
        return merged

    def check_finite(self) -> None:
        Tensor(self.path, self.key, self.dtype, self.shape, self.offset).check_finite()
        self.a.check_finite()
        self.b.check_finite()


@dataclasses.dataclass(frozen=True)
class Adapter:
    """An adapter's folder, its `adapter_config.json`, and whether its base's head is tied."""

    folder: Path
    settings: Settings = dataclasses.field(hash=False)
    is_base_tied: bool = False

    def __post_init__(self) -> None:
        for key, value in {"peft_type": None, **self.settings}.items():
            is_harmless = not value or _KNOWN.fullmatch(key)
            if not (value in _ALLOWED[key] if key in _ALLOWED else is_harmless):
                raise self._refusal(f"has {key}={value!r}, and only plain LoRA is read")
        if not (self.folder / WEIGHTS_FILE).exists():
            raise self._refusal(f"has no {WEIGHTS_FILE}, and only safetensors are read")

    def adapted(self, config: Config) -> Config:
        """The base's config, with any added tokens, and untied if the embedding or head changes."""
        ends = end_keys(config)
        whole, factors = self._read(config)
        if not set(ends) & {*whole, *factors}:
            return config
        if config.tied and self.settings.get("ensure_weight_tying"):
            raise self._refusal("has ensure_weight_tying=True, which is not supported")
        sizes = [whole[key].shape[0] for key in ends if key in whole and whole[key].shape]
        vocab_size = max(sizes, default=config.vocab_size)
        return dataclasses.replace(config, tied=False, vocab_size=vocab_size)

    def changes(self, stored: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
        """The tensors that take the place of the base's. A tied base must have both its names."""
        changed, factors = self._read(config)
        embedding, head = end_keys(config)
        if self.is_base_tied:
            # PEFT gives each of `modules_to_save` a copy. Any other saved weight stays shared.
            for one, other in (embedding, head), (head, embedding):
                if one in changed and not self._is_copied(changed[one]):
                    changed.setdefault(other, changed[one])
        for key, pair in factors.items():
            base, first = changed.get(key) or stored.get(key), next(iter(pair.values()))
            if base is None or len(pair) < 2:
                lack = "the base model lacks that weight" if base is None else "not its partner"
                raise self._refusal(f"has {first.key}, but {lack}", "Check its files and its base.")
            # PEFT, too, goes by the kind of layer and overrules `fan_in_fan_out`.
            is_transposed = key == embedding or (config.family == "gpt2" and key != head)
            try:
                changed[key] = self._merged(base, pair["A"], pair["B"], is_transposed)
            except (TypeError, AttributeError, re.error) as error:
                fault = f"has a setting of the wrong kind: {error}"
                raise self._refusal(fault, f"Correct its {CONFIG_FILE}.") from error
        return changed

    def _read(self, config: Config) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
        """The tensors saved whole, and the factors A and B, by the name of the base's weight."""
        whole: dict[str, Tensor] = {}
        factors: dict[str, dict[str, Tensor]] = {}
        found = tensors.weights_in([self.folder / WEIGHTS_FILE], FAMILIES[config.family])
        for name, tensor in found.items():
            if match := _FACTOR.fullmatch(name):
                factors.setdefault(f"{match[1]}.weight", {})[match[2] or match[3]] = tensor
            else:
                whole[name.replace(".base_layer.", ".")] = tensor
        if not found:
            raise self._refusal("holds no tensors of the language model", "Save it again.")
        return whole, factors

    def _merged(self, base: Tensor, a: Tensor, b: Tensor, is_transposed: bool) -> Merged:
        module = tensors.unwrapped(a.key).rpartition(".lora_")[0]
        if not self._targets(module):
            fault = f"has {a.key}, which its target_modules or layers_to_transform leave out"
            raise self._refusal(fault, f"Restore its {CONFIG_FILE}.")
        rank = self._setting(module, "rank_pattern", "r")
        shape = base.shape[::-1] if is_transposed else base.shape
        if (a.shape, b.shape) != ((rank, *shape[1:]), (*shape[:1], rank)):
            raise self._refusal(
                f"has factors {a.shape} and {b.shape} for {module}, which do not fit the rank "
                f"{rank} and the base's weight {base.shape}",
                f"Check r and base_model_name_or_path in its {CONFIG_FILE}.",
            )
        divisor = math.sqrt(rank) if self.settings.get("use_rslora") else rank
        scale = self._setting(module, "alpha_pattern", "lora_alpha") / divisor
        return Merged(**vars(base), a=a, b=b, scale=scale, is_transposed=is_transposed)

    def _setting(self, module: str, patterns: str, default: str) -> Any:
        """A module's rank or alpha: that of the first pattern that ends its name, as in PEFT."""
        for pattern, value in (self.settings.get(patterns) or {}).items():
            if re.match(rf"(.*\.)?({pattern})$", module):
                return value
        return self.settings.get(default, 8)

    def _targets(self, module: str) -> bool:
        """Whether PEFT would adapt this module. It ignores the factors of any other."""
        excluded, targets = (self.settings.get(f"{k}_modules") for k in ("exclude", "target"))
        if excluded and _matches(excluded, module):
            return False
        if targets and targets != "all-linear" and not _matches(targets, module):
            return False
        layers, layer = self.settings.get("layers_to_transform"), re.search(r"\.(\d+)\.", module)
        if layers in (None, []) or layer is None or module in (targets or ()):
            return True
        return int(layer[1]) in np.atleast_1d(layers)

    def _is_copied(self, weight: Tensor) -> bool:
        module = weight.key.removesuffix(".weight")
        return module.endswith(tuple(self.settings.get("modules_to_save") or ()))

    def _refusal(self, fault: str, remedy: str = _REMEDY) -> InputError:
        return InputError(f"The adapter in {self.folder} {fault}. {remedy}")


def end_keys(config: Config) -> tuple[str, str]:
    """The checkpoint's names for the embedding and for the head."""
    modules = FAMILIES[config.family].modules
    return f"{modules['embedding'][0]}.weight", f"{modules['head'][0]}.weight"


def _matches(names: str | list[str], module: str) -> bool:
    """PEFT takes one string as a regular expression, and a list as the ends of names."""
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in names)
