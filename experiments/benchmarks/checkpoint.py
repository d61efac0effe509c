"""A Hugging Face folder with random weights, which circuitjax and PyTorch both load."""

import itertools
import json
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

from circuitjax.models import families, shapes
from circuitjax.models.loading import weights
from circuitjax.models.tokenizer import byte_tokenizer
from circuitjax.tasks.builtin import ioi

# Drawing billions of numbers takes a minute. The weights are slices of this many instead. It is
# a prime, so that no two rows of a matrix are alike.
_DRAWN = 16_777_259
_TRAINING_PAIRS = 4000


def write(folder: Path, settings: Mapping[str, Any], dtype: str) -> Path:
    """Writes a GPT-2, Llama or OLMoE model of these settings, and returns the folder."""
    config, rng = families.read_config(settings), np.random.default_rng(0)
    family, stacked = families.FAMILIES[config.family], shapes.layer_shapes(config)
    drawn = config.d_model**-0.5 * rng.standard_normal(_DRAWN, np.float32)
    drawn = drawn.astype(jnp.dtype(dtype))
    tensors = {}
    for name, shape in shapes.weight_shapes(config).items():
        ours, layout = stacked.get(name, shape), family.modules[name.partition(".")[0]][1]
        ours = ours[-2:]  # Each expert's matrix is a tensor of its own.
        forms = ours, ours[::-1], (*ours[:-1], 3 * ours[-1])  # Or transposed, or with q, k and v.
        stored = next(form for form in forms if weights.shape_after(layout, form, config) == ours)
        for key in weights.checkpoint_keys(config, name):
            size, start = int(np.prod(stored)), rng.integers(_DRAWN // 2)
            fits = start + size <= _DRAWN
            values = drawn[start : start + size] if fits else np.resize(np.roll(drawn, start), size)
            if name.endswith("norm.weight"):
                values = values + values.dtype.type(1)
            tensors[key if name == "head" else family.prefix + key] = values.reshape(stored)
    folder.mkdir(parents=True)
    safetensors.numpy.save_file(tensors, folder / weights.SINGLE_FILE, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))
    _ioi_tokenizer(config.vocab_size).save(str(folder / "tokenizer.json"))
    return folder


def _ioi_tokenizer(vocab_size: int) -> tokenizers.Tokenizer:
    """A byte-level tokenizer in which each word of the IOI task is one token, as in GPT-2's."""
    plain = byte_tokenizer()
    numbered = itertools.islice(ioi.problems(plain, random.Random(0)).numbered, _TRAINING_PAIRS)
    texts = [pair.clean for _, (pair,) in numbered]
    names = [f" {name}" for name in ioi.NAMES.split()]
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([*texts, *names], vocab_size, 1, show_progress=False)
    return tokenizers.Tokenizer.from_str(trained.to_str())
