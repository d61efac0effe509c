"""The greedy search on texts of two tokens."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from circuitjax import Graphs, Model
from circuitjax.memory.edges import MemoryEdges
from circuitjax.memory.search import plan, rivals
from circuitjax.memory.search.batch import Batch
from circuitjax.models.model import find_model, hardware_of
from circuitjax.runs.folder import read_manifest

from . import inputs, timing, workload
from .workload import Job


def command(job: Job) -> dict[str, Any]:
    """The whole command. Its useful rate leaves out the vocabulary and candidates tried in vain."""
    source = find_model(job.model)
    texts = two_token_texts(source, job.count)
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--model={job.model}", f"--out={out}", *(f"--text={text}" for text in texts)]
        seconds, _ = timing.command(["prune", *flags])
        graphs, manifest = Graphs.load(out), read_manifest(Path(out))
    flops = plan.pass_flops(source.config, plan.Strategy(), [2] * len(texts))
    return {
        "texts": len(texts),
        "seconds_per_graph": seconds / len(texts),
        **manifest["timing"],
        "useful_gflops": flops / seconds / 1e9,
        "peak_gb": manifest["memory"]["peak_gb"],
        "error": "" if graphs.keeps_token.all() else "A graph does not keep its text's token.",
    }


def two_token_texts(model: Model, count: int) -> list[str]:
    """Up to that many distinct ones, from the passage."""
    tokens = model.tokenizer.encode(workload.PASSAGE)
    pairs = dict.fromkeys(model.tokenizer.decode(tokens[i : i + 2]) for i in range(0, 100, 2))
    return [text for text in pairs if len(model.tokenizer.encode(text)) == 2][:count]


def sampled(job: Job) -> dict[str, Any]:
    """The seconds for each graph in one batch, extrapolated from three receivers of each layer."""
    model = inputs.load_model(job)
    config, net, width = model.config, model.transformer, MemoryEdges.of(model.config).width
    count = min(job.count, plan.fit(config, hardware_of(model), 2, None).batch)
    texts = np.random.default_rng(0).integers(0, config.vocab_size, (count, 2)).tolist()
    batch = Batch(net, rivals.prepare(net), plan.Strategy(), [tuple(text) for text in texts])
    batch.prune_receiver(2 * width - 1)  # Compiles.
    # The MLP comes first, and its time includes running the layers below, which is done once.
    # One plain head and one private head each stand for H of them.
    stands_for = {config.n_heads: 1, 0: config.n_heads, config.n_heads + 1: config.n_heads}
    seconds = sum(
        alike * timing.timed(functools.partial(batch.prune_receiver, layer * width + slot))[1]
        for layer in range(1, config.n_layers)
        for slot, alike in stands_for.items()
    )
    return {"texts": count, "seconds_per_graph": seconds / count}
