"""What scores of features cost: time beside node scores, and a whole command's disk and memory."""

import functools
import json
import tempfile
import time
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

from . import timing, workload

SIZE, ACTIVE = 24_576, 60
_ROWS_AT_ONCE = 512


@accepting(["poor_dictionary"])  # The dictionaries are random.
def costs(count: int, command_count: int, repeats: int) -> dict[str, Any]:
    """GPT-2, with a random dictionary at each MLP in which about `ACTIVE` features fire.

    `products_s` is the bare products that encode and decode both prompts, from where they differ.
    Each round runs all three in turn, and `ratio` is features / (nodes + products). It leaves out
    what does not grow with the examples: the dictionaries' test, and the top features' tokens.
    The command's time has those.
    """
    model = circuitjax.load_model(workload.MODEL)
    task = circuitjax.load_task(model, "ioi", num_examples=count)
    with tempfile.TemporaryDirectory() as folder:
        write_dictionaries(model, task, Path(folder, "dictionaries"))
        flags = [f"--model={workload.MODEL}", "--task=ioi", f"--num_examples={command_count}"]
        flags += ["--level=feature", f"--dictionary={folder}/dictionaries", f"--out={folder}/run"]
        command_s, peak_gb = timing.command(["attribute", "--accept=poor_dictionary", *flags])
        active = np.asarray(circuitjax.Scores.load(f"{folder}/run").active_features).mean()
        stored = sum(path.stat().st_size for path in Path(folder, "run").rglob("*"))
        dictionaries = load.open_dictionaries(model, f"{folder}/dictionaries")
        tokens = sum(Pairs.of(model, task, None).suffix_lengths)
        work: dict[str, Callable[[], Any]] = {
            "nodes_s": _scoring(model, task, "node", None),
            "features_s": _scoring(model, task, "feature", dictionaries),
            "products_s": functools.partial(
                _products, load.weights_of(model, dictionaries), tokens
            ),
        }
        nodes, features, _ = (each() for each in work.values())
        rounds_I3 = np.array([[*map(_seconds, work.values())] for _ in range(repeats)])
    by_site_BL = np.add.reduceat(features.per_example.toarray(), np.arange(12) * (SIZE + 1), axis=1)
    np.testing.assert_allclose(by_site_BL, nodes.per_example[:, 12::13], atol=2e-4)
    ratios_I = rounds_I3[:, 1] / (rounds_I3[:, 0] + rounds_I3[:, 2])
    weights = cost.weight_bytes(model.config, model.dtype) + load.weight_bytes(dictionaries)
    return {
        "examples": count,
        **dict(zip(work, np.median(rounds_I3, axis=0).tolist(), strict=True)),
        "ratio": {"median": np.median(ratios_I), "low": ratios_I.min(), "high": ratios_I.max()},
        "active_features": float(active),
        "command": {"examples": command_count, "seconds": command_s, "disk_gb": stored / 1e9},
        "peak_gb": peak_gb,
        "beyond_weights_gb": peak_gb - weights / 1e9,
    }


def write_dictionaries(model: circuitjax.Model, task: circuitjax.Task, folder: Path) -> None:
    """ReLU autoencoders in SAELens's format, whose bias lets few features fire on this task."""
    seen = circuitjax.forward(model, [each.clean for each in task.examples[:8]], cache="m*")
    rng, width = np.random.default_rng(0), model.config.d_model
    for layer, x_ND in enumerate(np.asarray(seen["m*"])[:, :, 1:][:, seen.mask[:, 1:]]):
        encoder = rng.standard_normal((width, SIZE), np.float32) / np.float32(width**0.5)
        least = np.quantile((x_ND - x_ND.mean(0)) @ encoder, 1 - ACTIVE / SIZE)
        weights = {"W_enc": encoder, "W_dec": encoder.T.copy(), "b_dec": x_ND.mean(0)}
        (own := folder / f"m{layer}").mkdir(parents=True)
        (own / "cfg.json").write_text(json.dumps({"hook_name": f"blocks.{layer}.hook_mlp_out"}))
        weights["b_enc"] = np.full(SIZE, -least, np.float32)
        safetensors.numpy.save_file(weights, own / "sae_weights.safetensors")


def _scoring(
    model: circuitjax.Model, task: circuitjax.Task, level: str, dictionaries: load.Sources | None
) -> Callable[[], circuitjax.Scores]:
    """`attribute`'s pass over the examples."""
    job = Attribute(model, task, AttributeRequest(level=level, dictionary=dictionaries))
    return functools.partial(job.scorer.score, Run())


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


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
