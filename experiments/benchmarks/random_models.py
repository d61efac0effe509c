"""The checks and the rates of one model with random weights, on the devices that are present."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from circuitjax.api.ablate import ablate
from circuitjax.api.attribute import attribute
from circuitjax.api.check import Check, self_check
from circuitjax.hardware import devices, sharding
from circuitjax.memory.edges import MemoryEdges
from circuitjax.memory.search import plan, rivals
from circuitjax.memory.search.batch import Batch
from circuitjax.methods.gradients import planning
from circuitjax.models import shapes
from circuitjax.models.model import LazyModel, Model, find_model, weights_memory
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges, Nodes, parts_of
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.sweep import sweep
from circuitjax.runs.workspace import Workspace
from circuitjax.tasks.task import Example, Task

from . import timing
from .peak import xla

_MASKS = 8

# What to time, how many units it does, and their name.
Work = tuple[Callable[[], object], int, str]


def measure(
    card: str,
    parts: Sequence[str],
    *,
    num_examples: int | None,
    prompt_tokens: int,
    repeats: int,
    model_shards: int,
) -> dict[str, Any]:
    """Prints results as they come, and returns them as JSON values."""
    source = find_model(card, model_shards=model_shards, config_only=True)
    task = _task(source, num_examples or (16 if source.hardware.is_cpu else 512), prompt_tokens)
    pairs, graph = Pairs.of(source, task, None), graph_of(source.config)
    scored = [parts_of(graph, part[:-1]) for part in parts if part in ("nodes", "edges")]
    fits = [fit for each in scored for fit in planning.plan(source, pairs, each, None).memory]
    model = _random(source)
    kind, peak = jax.devices()[0].device_kind, xla(source.dtype)["gflops"]
    print(f"  {source.dtype} on {source.hardware} ({kind}); one multiplies {peak:,.0f} GFLOP/s")
    found: dict[str, Any] = {"device": kind, "hardware": str(source.hardware), "gflops": peak}
    found |= {"jax": jax.__version__, "examples": len(task.examples), "tokens": prompt_tokens}
    for part in parts:
        if work := _work(part, model, task):
            rates = found[part] = timing.measure_compiled(work[0], work[0], work[1], repeats)[1]
            print(f"  {part}: {rates['rate']:,.2f} {work[2]}/s", flush=True)
    found["peak_gb"] = devices.peak_memory() / 1e9
    found["attribution_plan_gb"] = max((fit.peak for fit in fits), default=0) / 1e9
    print(f"  peak: {found['peak_gb']:.1f} GB", *(f"\n  plan for {fit}" for fit in fits))
    checks = list(_checks(source, model)) if "checks" in parts else []
    print(*checks, sep="\n", flush=True)
    found["checks"] = [dataclasses.asdict(check) for check in checks]
    return found | {"failed": [check.name for check in checks if check.failed]}


def _random(source: LazyModel) -> Model:
    weights_memory(source)
    mesh = sharding.make_mesh(source.hardware.shards)
    net = shapes.random_transformer(source.config, source.dtype, mesh=mesh)
    return Model(source.name, "random", source.folder, net, source.tokenizer)


def _task(source: LazyModel, count: int, length: int) -> Task:
    generator, size = np.random.default_rng(0), source.config.vocab_size
    clean_BT, corrupted_BT = generator.integers(0, size, (2, count, length))
    corrupted_BT[:, : length // 2] = clean_BT[:, : length // 2]
    prompts = zip(clean_BT.tolist(), corrupted_BT.tolist(), strict=True)
    return Task("random", tuple(Example(tuple(a), tuple(b), (1,), (2,)) for a, b in prompts))


def _work(part: str, model: Model, task: Task) -> Work | None:
    count, graph, rng = len(task.examples), graph_of(model.config), np.random.default_rng(0)
    if part in ("nodes", "edges"):
        score = functools.partial(attribute, model, task, level=part[:-1], progress=False)
        return score, count, "examples"
    if part == "sweep":
        keep = rng.random((_MASKS, Nodes(graph).size)) < 0.9
        return (
            lambda: ablate(model, task, keep, progress=False),
            _MASKS * count,
            "evaluations",
        )
    if part == "circuits":
        patcher = Patcher(model, Pairs.of(model, task, None), Edges(graph), "counterfactual")
        mask = (rng.random((_MASKS, graph.n_edges)) < 0.5).__getitem__
        return (
            lambda: Workspace().run(sweep("", patcher, mask, _MASKS)),
            _MASKS * count,
            "evaluations",
        )
    if part == "search" and model.dtype == "float32":
        net, texts = model.transformer, [example.clean[:2] for example in task.examples]
        batch = Batch(net, rivals.prepare(net), plan.Strategy(), texts)
        middle = model.config.n_layers // 2 * MemoryEdges.of(model.config).width

        def one_receiver() -> None:
            batch.keep = np.tile(batch.edges.valid(), (len(batch.texts), 1, 1))
            batch.prune_receiver(middle)

        return one_receiver, middle * count, "candidates"
    return None


def _checks(source: LazyModel, model: Model) -> Iterator[Check]:
    """The port's own, then two layers in float32 against one CPU, unless that is all there is."""
    yield from self_check(model, has_files=False)
    if jax.default_backend() == "cpu" and jax.device_count() == 1:
        return
    config = dataclasses.replace(source.config, n_layers=2, windows=source.config.windows[:2])
    small = LazyModel(**vars(source) | {"config": config, "dtype": "float32"})
    here, task = _random(small), _task(small, 7, 12)
    weights = jax.device_put(jax.device_get(here.transformer), jax.devices("cpu")[0])
    found, expected = (
        attribute(each, task, level="edge", progress=False).mean
        for each in (here, dataclasses.replace(here, transformer=weights))
    )
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    yield Check("Edge scores agree with one CPU's", error, 1e-3)
