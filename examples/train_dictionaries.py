"""Trains a small top-k sparse autoencoder on each MLP's output, and saves it as SAELens does.

    python examples/train_dictionaries.py runs/dictionaries
    python examples/train_dictionaries.py runs/transcoders --transcoders

With `--transcoders`, each one reads its MLP's input, and the set is for distilgpt2 and is saved as
circuit-tracer's sets are.

It needs no data set: the text is the model's own samples, and prompts of the built-in tasks. The
result is for trying circuits of features. Published dictionaries see 10,000 times as many tokens.
"""

import functools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy

import circuitjax

TASKS = "ioi", "greater_than", "induction"
STARTS = "The", "In", "I", "She", "A", "When", "It", "We"
TEXTS_AT_ONCE, TOKENS_A_STEP = 64, 512
Weights = dict[str, jax.Array]


def training_texts(model: circuitjax.Model, count: int) -> list[Sequence[int]]:
    """`count` samples of the model, and as many pairs of each task. Studies use the seed 0."""
    starts = [model.tokenizer.encode(start) for start in STARTS] * (TEXTS_AT_ONCE // len(STARTS))
    texts: list[Sequence[int]] = []
    for seed in range(-(-count // TEXTS_AT_ONCE)):
        new = circuitjax.generate(model, starts, 47, top_k=200, seed=seed, return_ids=True)
        texts += [[*start, *rest] for start, rest in zip(starts, new, strict=True)]
    for name in TASKS:
        for example in circuitjax.load_task(model, name, num_examples=count, seed=1).examples:
            texts += [example.clean, example.corrupted]
    return texts


def activations(model: circuitjax.Model, texts: list[Sequence[int]], *sites: str) -> np.ndarray:
    """[sites, layers, tokens, width]. First tokens are left out, since their norm is huge."""
    found = []
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        seen = circuitjax.forward(model, texts[start : start + TEXTS_AT_ONCE], cache=sites)
        found.append([np.asarray(seen[site])[:, :, 1:][:, seen.mask[:, 1:]] for site in sites])
    return np.concatenate(found, axis=2)


def loss(weights: Weights, x_ND: jax.Array, y_ND: jax.Array, k: int) -> jax.Array:
    pre_NX = x_ND @ weights["W_enc"] + weights["b_enc"]
    least_N1 = jax.lax.top_k(jax.lax.stop_gradient(pre_NX), k)[0].min(-1, keepdims=True)
    features_NX = jnp.where(pre_NX >= least_N1, jax.nn.relu(pre_NX), 0)
    return jnp.square(features_NX @ weights["W_dec"] + weights["b_dec"] - y_ND).sum(-1).mean()


def unit_rows(matrix: jax.Array) -> jax.Array:
    return matrix / jnp.linalg.norm(matrix, axis=-1, keepdims=True)


@functools.partial(jax.jit, static_argnames=("size", "k", "steps"))
def train(
    x_ND: jax.Array, y_ND: jax.Array, size: int, k: int, steps: int
) -> tuple[Weights, jax.Array]:
    """The weights that predict y from x, and the share of variance that they left unexplained."""
    first_key, order_key = jax.random.split(jax.random.key(0))
    (x_mean_D, x_scale), (y_mean_D, y_scale) = (
        (each.mean(0), jnp.sqrt(each.var(0).sum())) for each in (x_ND, y_ND)
    )
    x_ND, y_ND = (x_ND - x_mean_D) / x_scale, (y_ND - y_mean_D) / y_scale
    # Features start as data points, so that few of them never fire.
    first = jax.random.choice(first_key, len(x_ND), (size,), replace=len(x_ND) < size)
    weights = {"W_enc": unit_rows(x_ND[first]).T / k, "W_dec": unit_rows(y_ND[first])}
    weights |= {"b_enc": jnp.zeros(size), "b_dec": jnp.zeros_like(y_mean_D)}
    optimizer = optax.adam(optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 20, steps))

    def step(state: tuple, rows: jax.Array) -> tuple[tuple, jax.Array]:
        weights, moments = state
        value, gradient = jax.value_and_grad(loss)(weights, x_ND[rows], y_ND[rows], k)
        updates, moments = optimizer.update(gradient, moments)
        weights = optax.apply_updates(weights, updates)
        return (weights | {"W_dec": unit_rows(weights["W_dec"])}, moments), value

    order = jax.random.randint(order_key, (steps, TOKENS_A_STEP), 0, len(x_ND))
    (weights, _), losses = jax.lax.scan(step, (weights, optimizer.init(weights)), order)
    encoder = weights["W_enc"] * y_scale / x_scale
    unscaled = {"W_enc": encoder, "b_enc": y_scale * weights["b_enc"] - x_mean_D @ encoder}
    unscaled["b_dec"] = y_scale * weights["b_dec"] + y_mean_D
    return weights | unscaled, losses[-10:].mean()


def save(folder: Path, weights: Weights, k: int, model: str, layer: int) -> None:
    width, size = weights["W_enc"].shape
    hook = f"blocks.{layer}.hook_mlp_out"
    metadata = {"sae_lens_version": "6.0.0", "hook_name": hook, "model_name": model}
    config = {"architecture": "topk", "k": k, "d_in": width, "d_sae": size, "dtype": "float32"}
    config["apply_b_dec_to_input"] = False
    folder = folder / hook
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cfg.json").write_text(json.dumps(config | {"metadata": metadata}))
    arrays = {name: np.ascontiguousarray(x) for name, x in weights.items()}
    safetensors.numpy.save_file(arrays, folder / "sae_weights.safetensors")


def save_transcoder(folder: Path, weights: Weights, k: int, model: str, layer: int) -> None:
    config = {"model_name": model, "model_kind": "transcoder_set", "activation": "topk", "k": k}
    config |= {"feature_input_hook": "ln2.hook_normalized", "feature_output_hook": "hook_mlp_out"}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text("".join(f"{key}: {x}\n" for key, x in config.items()))
    arrays = {n: np.ascontiguousarray(x.T if n == "W_enc" else x) for n, x in weights.items()}
    safetensors.numpy.save_file(arrays, folder / f"layer_{layer}.safetensors")


def main(
    out: str | Path,
    model_name: str = "openai-community/gpt2",
    count: int = 768,
    size: int = 2048,
    k: int = 32,
    steps: int = 800,
    transcoders: bool = False,
) -> None:
    """Writes each layer's dictionary under `out`."""
    model = circuitjax.load_model(model_name)
    sites = ["m*.in", "m*"] if transcoders else ["m*"]
    found = activations(model, training_texts(model, count), *sites)
    inputs_LND, outputs_LND = found[0], found[-1]
    print(f"Training on {outputs_LND.shape[1]:,} tokens.", flush=True)
    for layer, (x_ND, y_ND) in enumerate(zip(inputs_LND, outputs_LND, strict=True)):
        read_ND = jax.nn.standardize(x_ND) if transcoders else x_ND  # A LayerNorm before its gain.
        weights, unexplained = train(read_ND, y_ND, size, k, steps)
        (save_transcoder if transcoders else save)(Path(out), weights, k, model_name, layer)
        print(f"m{layer}: {1 - unexplained:.0%} of the variance is explained.", flush=True)


if __name__ == "__main__":
    if sys.argv[2:] == ["--transcoders"]:
        main(sys.argv[1], "distilbert/distilgpt2", count=192, size=768, steps=200, transcoders=True)
    else:
        main(sys.argv[1])
