"""A job's model and pairs, as circuitjax takes them."""

import dataclasses
import functools
import os
from pathlib import Path

import numpy as np

import circuitjax
from circuitjax import Model, Task
from circuitjax.hardware import sharding
from circuitjax.models import shapes
from circuitjax.models.loading import cards, hub
from circuitjax.models.model import LazyModel, find_model, weights_memory
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges, Nodes
from circuitjax.tasks.task import Example

from . import workload
from .workload import Job

_IOI = Path(__file__).resolve().parents[1] / "data" / "ioi1024.csv"


def load(job: Job) -> tuple[Model, Task]:
    """The job's model and its pairs."""
    model = load_model(job)
    return model, load_pairs(model, job)


def load_model(job: Job) -> Model:
    """Cases that share a process load their model once."""
    return _model(job.model, job.dtype, job.model_shards, job.layers)


def load_pairs(model: Model, job: Job) -> Task:
    """The job's pairs. The model's weights are not read."""
    if job.pairs == "random":
        arrays = workload.tokens(job, model.config.vocab_size)
        examples = [
            Example(tuple(clean), tuple(corrupted), (right,), (wrong,))
            for clean, corrupted, (right, wrong) in zip(*(x.tolist() for x in arrays), strict=True)
        ]
        return Task("random", tuple(examples))
    if job.pairs == "arc":
        folder = os.environ.get("CIRCUITJAX_REFERENCE_DATA")
        source = f"{folder}/tasks/arc_easy_test.jsonl" if folder else "arc_easy"
        return circuitjax.load_task(model, source, num_examples=job.count)
    if job.model != workload.MODEL:  # The file's answers are GPT-2's tokens.
        return circuitjax.load_task(model, "ioi", num_examples=job.count)
    task = circuitjax.load_task(model, _IOI, num_examples=job.count, bos="always")
    start = (workload.OTHER_START,) if job.pairs == "apart" else ()
    examples = [
        dataclasses.replace(
            each,
            clean=each.clean * job.copies,
            corrupted=start + (each.corrupted * job.copies)[len(start) :],
        )
        for each in task.examples
    ]
    if job.pairs == "both_ways":
        half = job.count // 2
        examples[half:] = [
            Example(x.corrupted, x.clean, x.incorrect, x.correct) for x in examples[:half]
        ]
    return dataclasses.replace(task, examples=tuple(examples))


def write_ioi(folder: Path, count: int) -> None:
    """Fetches GPT-2, and saves its pairs' tokens and the order of its scores for the peers."""
    source = find_model(workload.MODEL)
    hub.fetch_weights(source.name, source.commit)
    examples, graph = load_pairs(source, Job(count=count)).examples, graph_of(source.config)
    np.savez(
        folder / "ioi.npz",
        clean=[example.clean for example in examples],
        corrupted=[example.corrupted for example in examples],
        answers=[(*example.correct, *example.incorrect) for example in examples],
        nodes=Nodes(graph).names,
        edges=Edges(graph).names,
    )


@functools.lru_cache(1)
def _model(name: str, dtype: str, shards: int, layers: int | None) -> Model:
    if not cards.is_card(name):
        return circuitjax.load_model(name, dtype=dtype, model_shards=shards)
    source = find_model(name, dtype=dtype, model_shards=shards, config_only=True)
    config = source.config
    if layers:
        config = dataclasses.replace(config, n_layers=layers, windows=config.windows[:layers])
    weights_memory(LazyModel(**vars(source) | {"config": config}))  # Refuses what would not fit.
    net = shapes.random_transformer(config, dtype, mesh=sharding.make_mesh(shards))
    return Model(source.name, "random", source.folder, net, source.tokenizer)
