"""circuitjax's side of the benchmark. Each public function runs in a process of its own."""

import functools
import os
import sys
import time
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import circuitjax
from circuitjax.hardware import tuning
from circuitjax.memory.edges import MemoryEdges
from circuitjax.memory.search import plan, rivals
from circuitjax.memory.search.batch import Batch
from circuitjax.methods.gradients import planning
from circuitjax.models import layers
from circuitjax.models.loading import weights
from circuitjax.models.model import Model, find_model, hardware_of
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import parts_of

from .. import graphs as graph_cases
from .. import secant, timing
from . import jobs


def peak(dtype: str) -> Iterator[dict[str, Any]]:
    """The device, and its FLOP/s on a large product of random numbers in `dtype`."""
    device = jax.devices()[0]
    size = tuning.for_mesh(jax.make_mesh((1,), ("device",))).peak_product_size
    left, right = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
    product = tuning.jit(lambda a, b: layers.weigh("nx,xy->ny", a, b, jnp.dtype(dtype)))
    trials = timeit.repeat(
        lambda: jax.block_until_ready([product(left, right) for _ in range(4)]), number=1, repeat=6
    )
    yield {
        "device": device.device_kind,
        "platform": device.platform,
        "devices": jax.device_count(),
        "jax": jax.__version__,
        "flops": 4 * 2 * size**3 / min(trials),
    }


def loading(folder: Path, dtype: str, repeats: int) -> Iterator[dict[str, Any]]:
    """The best seconds of loading the model onto the device, and of only reading its tensors."""
    source, seconds = find_model(folder, dtype=dtype), []
    read = functools.partial(safetensors.numpy.load_file, folder / weights.SINGLE_FILE)
    for _ in range(repeats):
        seconds.append([timeit.timeit(each, number=1) for each in (read, source.load)])
        jax.clear_caches()  # A user's process compiles the small kernels that stack the layers.
    read_s, load_s = np.min(seconds, axis=0).tolist()
    yield {"read_s": read_s, "load_s": load_s}


def rates(
    folder: Path, dtype: str, chosen: Sequence[jobs.Job], repeats: int
) -> Iterator[dict[str, Any]]:
    """Each job's rate through the public functions, with its results as `rows` or their `mean`."""
    model = circuitjax.load_model(folder, dtype=dtype)
    for job in chosen:
        task = job.task(model.config.vocab_size)
        work = functools.partial(_results, model, job, task)
        found, measured = timing.measure_compiled(work, work, job.units, repeats)
        if job.kind != "sweep" and job.method != "eap_ig":
            parts = parts_of(graph_of(model.config), job.kind)
            needed = planning.attribution_flops(model.config, task.examples, parts)
            measured["flops"] = needed / measured["pass_s"]
        yield measured | found


def memory(folder: Path, dtype: str, chosen: Sequence[jobs.Job]) -> Iterator[dict[str, Any]]:
    """The bytes that each job's kernel of edge scores takes for an example."""
    model = circuitjax.load_model(folder, dtype=dtype)
    for job in chosen:
        yield {"bytes": secant.working_bytes(model, job.task(model.config.vocab_size), job.method)}


def _results(model: Model, job: jobs.Job, task: circuitjax.Task) -> dict[str, np.ndarray]:
    config = model.config
    if job.kind == "sweep":
        keep = jobs.masks(config.n_layers, config.n_heads)
        return {"rows": circuitjax.ablate(model, task, keep, progress=False).metric.T}
    scores = circuitjax.attribute(model, task, level=job.kind, method=job.method, progress=False)
    if scores.per_example is not None:
        return {"rows": scores.per_example}
    assert scores.shape is not None
    return {"mean": np.bincount(scores.shape.graph.edges[0], scores.mean)[1:]}  # 0 is the input.


def graphs(
    folder: Path, dtype: str, tokens_BT: np.ndarray, repeats: int
) -> Iterator[dict[str, Any]]:
    """The rate of attribution graphs. Each row's last token is its target."""
    yield graph_cases.measure(circuitjax.load_model(folder, dtype=dtype), tokens_BT, repeats)


def search(folder: Path, most_texts: int) -> Iterator[dict[str, Any]]:
    """The seconds for each two-token graph in a full batch, extrapolated from sampled receivers."""
    model, strategy = circuitjax.load_model(folder, dtype="float32"), plan.Strategy()
    config, net, edges = model.config, model.transformer, MemoryEdges.of(model.config)
    count = min(most_texts, plan.fit(config, hardware_of(model), 2, None).batch)
    texts = np.random.default_rng(0).integers(0, config.vocab_size, (count, 2)).tolist()
    batch = Batch(net, rivals.prepare(net), strategy, [tuple(text) for text in texts])
    batch.prune_receiver(2 * edges.width - 1)  # Compiles.
    seconds = 0.0
    for layer in range(1, config.n_layers):
        # The MLP comes first, and its time includes running the layers below, which is done once.
        # One plain head and one private head each stand for H of them.
        for slot, alike in (
            (config.n_heads, 1),
            (0, config.n_heads),
            (config.n_heads + 1, config.n_heads),
        ):
            start = time.perf_counter()
            batch.prune_receiver(layer * edges.width + slot)
            seconds += alike * (time.perf_counter() - start)
    yield {"texts": count, "seconds_per_graph": seconds / count}


def readme_command(folder: Path, scratch: Path, count: int) -> Iterator[dict[str, Any]]:
    """The README's command twice, each from an empty compilation cache."""
    sys.stdout.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    flags = f"--model={folder}", "--task=ioi", "--level=edge", f"--num_examples={count}"
    outs, seconds = (scratch / "first", scratch / "second"), []
    for out in outs:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{out}_compiled"
        seconds.append(timing.command(["attribute", *flags, f"--out={out}"])[0])
    first, second = ((out / "scores.npz").read_bytes() for out in outs)
    yield {"seconds": seconds, "same_bytes": first == second}
