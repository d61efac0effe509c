"""What scores of features cost: time beside node scores, and a whole command's time and memory."""

import functools
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

import circuitjax
from circuitjax.api.attribute import Attribute
from circuitjax.doubts import accepting
from circuitjax.hardware import tuning
from circuitjax.models import cost, layers
from circuitjax.models.dictionaries import load
from circuitjax.models.dictionaries.autoencoder import Autoencoder
from circuitjax.passes.pairs import Pairs
from circuitjax.requests.calls import AttributeRequest
from circuitjax.runs.folder import Run

from . import inputs, timing
from .workload import Job

SIZE, ACTIVE = 24_576, 60
_ROWS_AT_ONCE = 512


@accepting(["poor_dictionary"])  # The dictionaries are random.
def costs(job: Job, command_count: int) -> dict[str, Any]:
    """GPT-2, with a random dictionary at each MLP.

    `features` is their time over that of node scores plus the bare products that encode and decode
    both prompts, from where they differ. It leaves out what does not grow with the examples: the
    dictionaries' test, and the top features' tokens. The command's time has those.
    """
    model = inputs.load_model(job)
    task = circuitjax.load_task(model, "ioi", num_examples=job.count)
    with tempfile.TemporaryDirectory() as folder:
        for layer in range(model.config.n_layers):
            write_dictionary(model, task, layer, Path(folder, "dictionaries"))
        flags = [f"--model={job.model}", "--task=ioi", f"--num_examples={command_count}"]
        flags += ["--level=feature", f"--dictionary={folder}/dictionaries", f"--out={folder}/run"]
        command_s, peak_gb = timing.command(["attribute", "--accept=poor_dictionary", *flags])
        active = np.asarray(circuitjax.Scores.load(f"{folder}/run").active_features).mean()
        dictionaries = load.open_dictionaries(model, f"{folder}/dictionaries")
        autoencoders = load.weights_of(model, dictionaries)
        tokens = sum(Pairs.of(model, task, None).suffix_lengths)
        nodes = _scoring(model, task, "node", None)
        features = _scoring(model, task, "feature", dictionaries)

        def nodes_and_products() -> None:
            nodes()
            _products(autoencoders, tokens)

        work = {"nodes_and_products": nodes_and_products, "features": features}
        times = timing.in_turn(work, job.repeats)
        starts_L, step = np.arange(len(dictionaries)) * (SIZE + 1), model.config.n_heads + 1
        by_site_BL = np.add.reduceat(features().per_example.toarray(), starts_L, axis=1)
    np.testing.assert_allclose(by_site_BL, nodes().per_example[:, step - 1 :: step], atol=2e-4)
    weights = cost.weight_bytes(model.config, model.dtype) + load.weight_bytes(dictionaries)
    return {
        "examples": job.count,
        **times,
        "active_features": float(active),
        "command": {"examples": command_count, "seconds": command_s},
        "peak_gb": peak_gb,
        "beyond_weights_gb": peak_gb - weights / 1e9,
    }


def write_dictionary(
    model: circuitjax.Model, task: circuitjax.Task, layer: int, folder: Path
) -> Path:
    """A ReLU autoencoder of one MLP in SAELens's format, of which about `ACTIVE` features fire."""
    seen = circuitjax.forward(model, [each.clean for each in task.examples[:8]], cache=f"m{layer}")
    x_ND, width = np.asarray(seen[f"m{layer}"])[:, 1:][seen.mask[:, 1:]], model.config.d_model
    encoder = np.random.default_rng(layer).standard_normal((width, SIZE), np.float32) / width**0.5
    least = np.quantile((x_ND - x_ND.mean(0)) @ encoder, 1 - ACTIVE / SIZE)
    weights = {"W_enc": encoder, "W_dec": encoder.T.copy(), "b_dec": x_ND.mean(0)}
    weights["b_enc"] = np.full(SIZE, -least, np.float32)
    (own := folder / f"m{layer}").mkdir(parents=True)
    (own / "cfg.json").write_text(json.dumps({"hook_name": f"blocks.{layer}.hook_mlp_out"}))
    safetensors.numpy.save_file(weights, own / "sae_weights.safetensors")
    return own


def _scoring(
    model: circuitjax.Model, task: circuitjax.Task, level: str, dictionaries: load.Sources | None
) -> Callable[[], circuitjax.Scores]:
    """`attribute`'s pass over the examples."""
    job = Attribute(model, task, AttributeRequest(level=level, dictionary=dictionaries))
    return functools.partial(job.scorer.score, Run())


def _products(dictionaries: Sequence[Autoencoder], tokens: int) -> None:
    calls = -(-2 * tokens // _ROWS_AT_ONCE)
    x_ND = np.ones((-(-2 * tokens // calls), len(dictionaries[0].b_dec)), np.float32)
    for weights in dictionaries:
        jax.block_until_ready([_there_and_back(weights, x_ND) for _ in range(calls)])


@tuning.jit
def _there_and_back(weights: Autoencoder, x_ND: jax.Array) -> jax.Array:
    return layers.einsum(
        "nx,xd->nd", layers.einsum("nd,dx->nx", x_ND, weights.w_enc), weights.w_dec
    )
