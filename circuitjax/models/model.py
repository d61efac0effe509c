"""A loaded model: the transformer, its tokenizer and where they came from."""

import dataclasses
import os
from pathlib import Path

import jax.numpy as jnp

from circuitjax.errors import InputError
from circuitjax.models import cards, families, hub, weights
from circuitjax.models.config import Config
from circuitjax.models.transformer import Transformer
from circuitjax.tokenizer import Tokenizer

DTYPES = ("float32", "bfloat16")


@dataclasses.dataclass(frozen=True)
class Model:
    """A language model, ready for analysis. Made by `load_model`.

    Attributes:
      name: The hub id or the folder.
      commit: The hub's commit, or a fingerprint of a local folder.
      folder: Where its files are.
      transformer: A Flax NNX module. Call it on token ids [..., T] for logits [..., T, V].
      tokenizer: Has `encode` and `decode`.
    """

    name: str
    commit: str
    folder: Path = dataclasses.field(repr=False)
    transformer: Transformer = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)

    @property
    def config(self) -> Config:
        """The architecture: `n_layers`, `n_heads`, `d_model` and so on."""
        return self.transformer.config

    @property
    def dtype(self) -> str:
        """The weights' dtype."""
        return self.transformer.embedding.dtype.name


@dataclasses.dataclass(frozen=True)
class Source:
    """A model found on disk, with its weights not yet read: enough to check a run's input."""

    name: str
    commit: str
    dtype: str
    folder: Path
    config: Config
    tokenizer: Tokenizer

    def load(self) -> Model:
        """Reads the weights."""
        transformer = weights.read_transformer(self.folder, self.config, jnp.dtype(self.dtype))
        return Model(self.name, self.commit, self.folder, transformer, self.tokenizer)


def find_model(
    model: str | os.PathLike[str], *, revision: str | None = None, dtype: str | None = None
) -> Source:
    """The first half of `load_model`: fetches the files, and reads the config and tokenizer."""
    name = os.fspath(model)
    card = cards.read_card(name) if cards.is_card(name) else cards.Card(name)
    dtype = dtype or card.dtype
    if dtype not in DTYPES:
        raise InputError(f"dtype is {dtype!r}; use {' or '.join(DTYPES)}.")
    files = hub.fetch(card.model, revision or card.revision)
    if card.config:
        _check_card(name, families.read_config(card.config), files.config)
    tokenizer = Tokenizer.from_folder(files.folder)
    return Source(card.model, files.commit, dtype, files.folder, files.config, tokenizer)


def load_model(
    model: str | os.PathLike[str], *, revision: str | None = None, dtype: str | None = None
) -> Model:
    """Loads a GPT-2, GPT-NeoX, Llama, Qwen2, Qwen3, Gemma 2 or OLMo 2 model, without torch.

    Args:
      model: A hub id, a Hugging Face folder with safetensors weights, or a `.toml` model card.
      revision: A branch, tag or commit on the hub. By default the card's, or else `main`.
      dtype: `"float32"` or `"bfloat16"`, for the weights. By default the card's, or else float32.
        Activations, norms, softmax and scores are float32 either way.

    Raises:
      InputError: The model is missing, gated or unsupported.

    >>> load_model("openai-community/gpt2").config.n_layers
    12
    """
    return find_model(model, revision=revision, dtype=dtype).load()


def _check_card(path: str, stated: Config, found: Config) -> None:
    for size in ("family", "n_layers", "n_heads", "n_kv_heads", "d_model", "d_head", "d_mlp"):
        if getattr(stated, size) != getattr(found, size):
            raise InputError(
                f"The card {path} has {size} = {getattr(stated, size)}, but its model has "
                f"{getattr(found, size)}. Correct the card, or give the model's id instead."
            )
