"""Tiny random models of every family, with random norm gains and biases."""

import dataclasses
import itertools
from pathlib import Path

import jax
import numpy as np
import tokenizers

from circuitjax.hardware import tuning
from circuitjax.models import families, shapes, tokenizer
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.tasks.task import Example, Task

VOCAB = 260  # 256 bytes, "<s>", and three rows that no token has.

# Settings for a process's environment. Splitting a kernel among compiling threads takes half as
# much work again, and the tests leave no core idle for it. The other settings each halve the rest.
ONE_THREAD = {"XLA_FLAGS": "--xla_cpu_parallel_codegen_split_count=1"}
QUICK_COMPILES = ONE_THREAD | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it no longer has.
    QUICK_COMPILES["XLA_FLAGS"] += (
        " --xla_cpu_use_fusion_emitters=false --xla_cpu_experimental_ynn_fusion_type="
    )

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_GROUPED = _SIZES | {"num_key_value_heads": 2}
_WIDE_HEADS = _GROUPED | {"head_dim": 8, "sliding_window": 3}

# The contents of config.json, in the keys of transformers 4.
SETTINGS = {
    "gpt2": {
        "model_type": "gpt2",
        "vocab_size": VOCAB,
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 256,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "gpt_neox": _SIZES | {"model_type": "gpt_neox", "rotary_pct": 0.5},
    "gpt_neox_serial": _SIZES
    | {"model_type": "gpt_neox", "rotary_pct": 0.5, "use_parallel_residual": False},
    "llama": _GROUPED
    | {
        "model_type": "llama",
        "attention_bias": True,
        "mlp_bias": True,
        "rope_theta": 100.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    },
    "qwen2": _GROUPED
    | {
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
    "qwen3": _GROUPED | {"model_type": "qwen3", "hidden_size": 12, "head_dim": 8},
    "gemma2": _GROUPED
    | {
        "model_type": "gemma2",
        "head_dim": 6,
        "sliding_window": 3,
        "query_pre_attn_scalar": 7,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "attention_bias": True,
    },
    "olmo2": _GROUPED | {"model_type": "olmo2"},
    "gemma3": _WIDE_HEADS
    | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 7,
        "attn_logit_softcapping": 2.0,  # It must have no effect.
        "rope_local_base_freq": 10.0,
        "rope_theta": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "olmo3": _WIDE_HEADS
    | {
        "model_type": "olmo3",
        "rope_theta": 500_000.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 32,
        },
    },
    "mistral": _WIDE_HEADS | {"model_type": "mistral", "rope_theta": 100.0},
    "smollm3": _WIDE_HEADS
    | {
        "model_type": "smollm3",
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
    },
    "phi3": _WIDE_HEADS | {"model_type": "phi3", "partial_rotary_factor": 0.75},
}
FAMILIES = tuple(SETTINGS)
# Mixtures of experts, which tests/experts/ tests.
_ROUTED = _GROUPED | {"num_experts_per_tok": 2}
MIXTURES = {
    "olmoe": _ROUTED | {"model_type": "olmoe", "num_experts": 6},
    "qwen3_moe": _ROUTED
    | {
        "model_type": "qwen3_moe",
        "head_dim": 8,
        "num_experts": 6,
        "moe_intermediate_size": 10,
        "norm_topk_prob": True,
    },
    "mixtral": _ROUTED | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 3},
}
# Between them these have every switch of `Config`, which tests/models/test_block.py checks. So the
# passes are tested on these, and the other families only on their logits and their config keys.
CORE = ("gpt2", "gpt_neox", "llama", "gemma2", "olmo3", "qwen3")
# Each is on one of the two paths. Both paths have a layer norm, an output norm and grouped heads.
RECORDS = dict(
    zip(dict.fromkeys(CORE + FAMILIES), itertools.cycle([tuning.CPU, tuning.ACCELERATOR]))
)
# Only CI's second stage runs the passes on these. Most other tests use the first two anyway.
SLOW = ("gpt2", "llama", "qwen3")
# These are tested again under XLA's optimizations.
OPTIMIZED = ("gpt2", "gemma2")


def families_with(*variants):
    """Pairs of a core family and a variant: all for the two with output norms, else one in turn."""
    normed = ("gemma2", "olmo3")
    others = [family for family in CORE if family not in normed]
    return [*itertools.product(normed, variants), *zip(others, itertools.cycle(variants))]


def name_of(parameter):
    """A test's id for a tuning record. Other parameters keep pytest's own."""
    return getattr(parameter, "name", None)


def settings(family, layers=2, **changes):
    depth = "n_layer" if family == "gpt2" else "num_hidden_layers"
    if family == "olmo3":  # By its own rule, the first full layer would be the fourth.
        kinds = ["sliding_attention", "full_attention"] * layers
        changes = {"layer_types": kinds[:layers]} | changes
    return (SETTINGS | MIXTURES)[family] | {depth: layers} | changes


def byte_tokenizer(adds_bos=False):
    """One token for each byte, and "<s>"."""
    backend = tokenizer.byte_tokenizer().backend
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 256)]
        )
    return Tokenizer(backend, 256)


def model(family, layers=2, dtype="float32", seed=0, **changes):
    """A model in memory, made without torch."""
    config = families.read_config(settings(family, layers, **changes))
    transformer = shapes.random_transformer(config, dtype, seed)
    return Model(family, f"seed-{seed}", Path(), transformer, byte_tokenizer())


def retuned(model, tuning=None, **changes):
    """The same weights under another tuning record, or under their own with some changes."""
    record = dataclasses.replace(tuning or model.transformer.tuning, **changes)
    return dataclasses.replace(model, transformer=model.transformer.retuned(record))


def hugging_face(family, layers=2, seed=0, **changes):
    """A random Hugging Face model."""
    import copy

    import transformers

    special = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        **copy.deepcopy(settings(family, layers, **changes)), **special
    )
    return randomized(config, seed)


def randomized(config, seed=0):
    """The Hugging Face model of a config, with every weight random."""
    import torch
    import transformers

    torch.manual_seed(seed)
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    reference = transformers.AutoModelForCausalLM.from_config(config, **plain)
    with torch.no_grad():
        for name, weight in reference.named_parameters():
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.copy_(0.3 * torch.randn_like(weight) + (weight if is_gain else 0))
    return reference.eval()


def save(reference, folder, **options):
    """Writes a Hugging Face model and the byte tokenizer, and returns the folder."""
    reference.save_pretrained(folder, **options)
    byte_tokenizer().backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    return folder


def task(count=5, seed=0, lengths=(3, 9), answer_tokens=(1, 1)):
    """Random pairs of mixed lengths that part at random places. Some start alike."""
    rng = np.random.default_rng(seed)

    def tokens(size):
        return tuple(rng.integers(0, 256, size).tolist())

    examples = []
    for row in range(1, count + 1):
        size = int(rng.integers(lengths[0], lengths[1] + 1))
        clean = ((7, 8) * (row % 2) + tokens(size))[:size]
        parting = int(rng.integers(0, size))
        changed = (clean[parting] + 1 + int(rng.integers(0, 255))) % 256
        corrupted = (*clean[:parting], changed, *tokens(size - parting - 1))
        correct = tokens(rng.integers(answer_tokens[0], answer_tokens[1] + 1))
        alike = int(rng.integers(0, len(correct)))
        incorrect = (*correct[:alike], (correct[alike] + 1) % 256)
        examples.append(Example(clean, corrupted, correct, incorrect, row=row))
    return Task("random", tuple(examples))
