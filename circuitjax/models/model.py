"""A loaded model: the transformer, its tokenizer and where they came from."""

import dataclasses
import functools
import os
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from circuitjax import storage
from circuitjax.choices import DTYPES
from circuitjax.doubts import Accept, accepts
from circuitjax.errors import InputError, noting, one_of
from circuitjax.hardware import cluster, sharding
from circuitjax.hardware.devices import Hardware, MemoryEstimate, matmul_precision
from circuitjax.models import cost, families
from circuitjax.models.loading import cards, edits, hub, saved, tokenizer_files, weights
from circuitjax.models.loading.adapters import Adapter
from circuitjax.models.loading.tokenizer_files import TokenizerFiles
from circuitjax.models.tokenizer import Tokenizer, byte_tokenizer, id_tokenizer
from circuitjax.models.transformer import Transformer
from circuitjax.parts.config import Config

# The event of `jax.monitoring` that spans the reading of weights, for a run's timing.
LOAD_EVENT = "/circuitjax/load_weights"


@dataclasses.dataclass(frozen=True)
class Model:
    """A language model, ready for analysis. Made by `load_model`.

    It is a pytree of its weights, so a function under `jax.jit` can take it as an argument.

    Attributes:
      name: The hub id or the folder.
      commit: The hub's commit, or a fingerprint of a local folder, and that of any adapter.
      folder: Where its files are. With an adapter, they are the base model's.
      transformer: A Flax NNX module. Call it on token ids [..., T] for logits [..., T, V].
      tokenizer: Has `encode` and `decode`.
      adapter: The LoRA adapter that is merged into the weights, if there is one.
      warnings: What was noted as its files were read, for the reports of its runs.
    """

    name: str
    commit: str
    folder: Path = dataclasses.field(repr=False)
    transformer: Transformer = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    adapter: Adapter | None = dataclasses.field(default=None, repr=False)
    warnings: tuple[str, ...] = dataclasses.field(default=(), repr=False)

    @property
    def config(self) -> Config:
        """The architecture: `n_layers`, `n_heads`, `d_model` and so on."""
        return self.transformer.config

    @property
    def dtype(self) -> str:
        """The weights' dtype."""
        return self.transformer.embedding.dtype.name

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights as they are now, with the tokenizer, to a new or empty folder.

        `load_model` and every command take that folder. Any adapter is merged into it.
        """
        path = storage.local_path(folder)
        if cluster.agreed(lambda: path.is_file() or (path.exists() and any(path.iterdir()))):
            raise InputError(f"{folder} is not empty, and nothing is overwritten. Give a new one.")
        paths = [self.folder / "config.json"]
        if own := tokenizer_files_of(self):
            paths += [own.folder / name for name in tokenizer_files.FILES]
        folders = settings_folders(self)
        paths += [each / hub.GENERATION_FILE for each in folders[::-1]]  # An adapter's comes last.
        files = {each.name: each.read_bytes() for each in paths if each.exists()}
        if template := next(filter(None, map(tokenizer_files.chat_template, folders)), None):
            files[tokenizer_files.TEMPLATE_FILE] = template.encode()
        saved.write(path, self.transformer, files)
        cluster.agreed(lambda: True)  # The other processes wait for the first one's files.


jax.tree_util.register_dataclass(
    Model, ["transformer"], ["name", "commit", "folder", "tokenizer", "adapter", "warnings"]
)

# What a public function takes as its model: one that is loaded, or what `load_model` takes.
ModelSource = Model | str | os.PathLike[str]


class LazyModel(Model):
    """A model that reads its weights when `transformer` is first used.

    Checking and planning a run, and opening a finished one, never use it.
    """

    hardware: Hardware
    origin: tuple[str, str]
    # These hide the properties that would read the weights, so that `__init__` can set them.
    config: Config = None  # type: ignore[assignment]
    dtype: str = ""

    def __init__(self, **known: Any) -> None:
        """Takes every attribute of a `Model` but `transformer`, a `hub.Files`, and `hardware`."""
        vars(self).update(known)

    @functools.cached_property
    def transformer(self) -> Transformer:  # type: ignore[override]
        return self.load().transformer

    def load(self) -> Model:
        """Reads the weights onto the devices."""
        weights_memory(self)
        start = time.time()
        hub.fetch_weights(*self.origin)
        mesh = sharding.make_mesh(self.hardware.shards)
        dtype = jnp.dtype(self.dtype)
        if (self.folder / saved.FILE).exists() and not self.adapter:
            net = saved.read_transformer(self.folder, self.config, dtype, mesh)
        else:
            net = weights.read_transformer(self.folder, self.config, dtype, mesh, self.adapter)
        edits.note_loaded(net, self.commit)
        jax.monitoring.record_event_time_span(LOAD_EVENT, start, time.time())
        return Model(
            self.name, self.commit, self.folder, net, self.tokenizer, self.adapter, self.warnings
        )


def weights_memory(model: Model) -> MemoryEstimate:
    """The memory of the weights alone. Refuses a model that would not fit."""
    hardware = hardware_of(model)
    size = cost.weight_bytes(model.config, model.dtype, hardware.shards)
    return hardware.fit(MemoryEstimate("the shortest prompts", 1, size, 0, 1), None)


def hardware_of(model: Model) -> Hardware:
    """The devices that a model is on, or will be."""
    if isinstance(model, LazyModel):
        hardware = model.hardware
    else:
        hardware = Hardware.of(sharding.mesh_of(model.transformer), model.transformer.tuning)
    return dataclasses.replace(hardware, tuning=hardware.tuning.for_dtype(model.dtype))


def tokenizer_files_of(model: Model | hub.Files) -> TokenizerFiles | None:
    """Where a model's tokenizer is, if it has one."""
    return TokenizerFiles.find(model.folder, model.adapter.folder if model.adapter else None)


def settings_folders(model: Model) -> list[Path]:
    """Where to look for a setting: an adapter's own folder comes before its base's."""
    return [model.adapter.folder, model.folder] if model.adapter else [model.folder]


def end_tokens(model: Model) -> frozenset[int]:
    """The tokens that end a generated text."""
    folders = settings_folders(model)
    for path in *(folder / hub.GENERATION_FILE for folder in folders), model.folder / "config.json":
        settings = hub.read_json(path) if path.exists() else {}
        ends = settings.get("eos_token_id")
        ends = settings.get("text_config", {}).get("eos_token_id") if ends is None else ends
        if ends is not None:
            return frozenset(ends if isinstance(ends, list) else [ends])
    return frozenset()


def is_edited(model: Model) -> bool:
    """Whether its weights were changed or made in memory. Asking reads no weights."""
    return "transformer" in vars(model) and not edits.is_as_loaded(model.transformer, model.commit)


def model_settings(model: Model) -> dict[str, Any]:
    """What identifies a model and its arithmetic among a run's settings."""
    named = {"model": model.name, "model_commit": model.commit, "dtype": model.dtype}
    edited = edits.digest(model.transformer) if is_edited(model) else None
    return named | {"edited_weights": edited, "matmul_precision": matmul_precision()}


def as_model(model: ModelSource, dtype: str | None = None) -> Model:
    """A public function's argument as a model. One given by name reads its weights on first use."""
    if isinstance(model, str | os.PathLike):
        return find_model(model, dtype=dtype)
    if not isinstance(model, Model):
        raise InputError(
            f"model is a {type(model).__name__}; give what `load_model` takes or returns."
        )
    return model


def find_model(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str | None = None,
    model_shards: int = 1,
    hardware: Hardware | None = None,
    config_only: bool = False,
) -> LazyModel:
    """The first half of `load_model`: fetches and reads the config and the tokenizer.

    A dry run may state other `hardware` than is present. With `config_only`, the model is only for
    planning: its tokenizer is a placeholder, and a card's config needs no download.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model is {model!r:.60}; give a hub id, a folder or a .toml card.")
    name = os.fspath(model)
    card = cards.read_card(name) if cards.is_card(name) else cards.Card(name)
    dtype = dtype or card.dtype
    one_of("dtype", dtype, DTYPES)
    hardware = hardware or Hardware.of(sharding.make_mesh(model_shards))
    stated = families.read_config(card.config) if card.config else None
    with noting() as warnings:
        if config_only and stated:
            files = hub.Files(Path(), stated, commit="")
        else:
            files = hub.fetch(card.model, revision or card.revision)
    if stated:
        _check_card(name, stated, files.config)
    if config_only:
        tokenizer = byte_tokenizer()
    elif found := tokenizer_files_of(files):
        tokenizer = Tokenizer.from_folder(found.folder, found.model_folder)
    else:
        tokenizer = id_tokenizer(files.config.vocab_size)
    return LazyModel(
        warnings=tuple(warnings),
        name=card.model,
        dtype=dtype,
        tokenizer=tokenizer,
        hardware=hardware,
        **vars(files),
    )


@accepts
def load_model(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str | None = None,
    model_shards: int = 1,
    accept: Accept = (),
) -> Model:
    """Loads a GPT-2, GPT-NeoX, Llama, Qwen, Gemma, OLMo, Mistral, SmolLM3 or Phi-3 model.

    Args:
      model: A hub id, a Hugging Face folder with safetensors weights, a folder of `Model.save`,
        or a `.toml` model card.
        A LoRA adapter there is merged into its base model.
      revision: A branch, tag or commit on the hub. By default the card's, or else `main`.
      dtype: `"float32"` or `"bfloat16"`, for the weights. By default the card's, or else float32.
        Products are multiplied in it. The residual stream, norms and scores stay float32.
      model_shards: The devices that share one copy of the weights. All devices are used, and the
        copies take different examples.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.

    Raises:
      InputError: The model is missing, gated or unsupported, or its weights would not fit.

    >>> load_model("openai-community/gpt2").config.n_layers
    12
    """
    return find_model(model, revision=revision, dtype=dtype, model_shards=model_shards).load()


def _check_card(path: str, stated: Config, found: Config) -> None:
    sizes = "n_layers", "n_heads", "n_kv_heads", "d_model", "d_head", "d_mlp", "n_experts"
    for size in ("family", *sizes):
        if getattr(stated, size) != getattr(found, size):
            raise InputError(
                f"The card {path} has {size} = {getattr(stated, size)}, but its model has "
                f"{getattr(found, size)}. Correct the card, or give the model's id instead."
            )
