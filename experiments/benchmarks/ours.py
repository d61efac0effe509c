"""circuitjax's scores, sweeps and graphs, with its default batch sizes."""

import dataclasses
import functools
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

import circuitjax
from circuitjax.models.model import find_model
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.sweep import sweep as sweep_masks
from circuitjax.results.attribution_graph import AttributionGraph
from circuitjax.runs.progress import Clock
from circuitjax.runs.workspace import Workspace

from . import counts, graph_work, inputs, timing, workload
from .workload import Job


def scores(job: Job, **options: Any) -> dict[str, Any]:
    """`attribute`. Mean edge scores are summed for each source, to compare with node scores."""
    model, task = inputs.load(job)
    options |= {"level": job.level, "method": job.method, "progress": False}
    found, values = _measure(job, lambda: circuitjax.attribute(model, task, **options))
    if job.repeats and job.method in counts.RULES:
        values |= counts.attribution(model, task, job, values["pass_s"])
    if found.per_example is not None:
        return values | {"rows": found.per_example}
    sources, _ = graph_of(model.config).edges
    return values | {"mean": np.bincount(sources, weights=found.mean)[1:]}  # 0 is `input`.


def alone(job: Job) -> dict[str, Any]:
    """The node scores of the first two pairs, each by itself: no padding, and nothing shared."""
    model, task = inputs.load(job)
    singles = [dataclasses.replace(task, examples=(each,)) for each in task.examples[:2]]
    found = [circuitjax.attribute(model, x, method=job.method, progress=False) for x in singles]
    return {"rows": np.stack([each.mean for each in found])}


def secant_costs(job: Job) -> dict[str, Any]:
    """The time of EAP and of five-step EAP-IG on edges, each as a multiple of the secants'."""
    score = functools.partial(circuitjax.attribute, *inputs.load(job), level="edge", progress=False)
    work = {name: functools.partial(score, method=name) for name in ("secant", "eap", "eap_ig")}
    return {"examples": job.count, **timing.in_turn(work, job.repeats)}


def secant_memory(job: Job) -> dict[str, Any]:
    """What XLA allots to the secants' kernel for each example, as a multiple of EAP's."""
    model, bytes_each = inputs.load_model(job), {}
    for method in counts.RULES:
        compiled, batch_size, _ = counts.kernel(model, job.but(method=method))
        bytes_each[method] = compiled.memory_analysis().temp_size_in_bytes / batch_size
    return {"tokens": job.tokens, "memory_over_eap": bytes_each["secant"] / bytes_each["eap"]}


def sweep(job: Job) -> dict[str, Any]:
    """Zero ablation. The rate counts (mask, example) pairs."""
    model, task = inputs.load(job)
    keep = workload.random_masks(job.masks, model.config.n_layers, model.config.n_heads)
    work = functools.partial(circuitjax.ablate, model, task, keep, progress=False)
    outcomes, values = _measure(job, work, job.masks)
    useful = counts.sweep_flops(model, task, keep) / values["pass_s"] / 1e9
    return values | {"masks": job.masks, "useful_gflops": useful, "rows": outcomes.metric}


def circuits(job: Job) -> dict[str, Any]:
    """Edge circuits, in (mask, example) pairs a second, with the clean and the corrupted run."""
    model, task = inputs.load(job)
    edges = Edges(graph_of(model.config))
    patcher = Patcher(model, Pairs.of(model, task, None), edges, "counterfactual")
    scores_E, sizes = workload.random_circuits(edges.size)
    masks = [scores_E > edges.size - size for size in sizes]
    work = functools.partial(sweep_masks, "", patcher, masks.__getitem__, len(masks))
    found, values = _measure(job, lambda: Workspace().run(work()), len(masks))
    return values | {"masks": len(masks), "rows": found["values"].T}


def graphs(job: Job) -> dict[str, Any]:
    """`explain` on the start of each clean prompt, with the next token as the target."""
    model, length = inputs.load_model(job), graph_work.TOKENS
    clean_BT = workload.tokens(job, model.config.vocab_size).clean_BT
    options: dict[str, Any] = {"top_n": graph_work.TOP_N, "num_ablated": graph_work.NUM_ABLATED}
    options |= {"target": clean_BT[:, length], "progress": False}
    work = functools.partial(circuitjax.explain, model, clean_BT[:, :length], **options)
    with warnings.catch_warnings(action="ignore", category=circuitjax.InputWarning):
        found, values = _measure(job, work)  # It warns of unlikely targets.
    return values | {"rows": np.stack([graph_work.fingerprint(plain(each)) for each in found])}


def long_graph(job: Job) -> dict[str, Any]:
    """One graph of clean prompts joined to `job.tokens`, with compiling. It is run for memory."""
    model = inputs.load_model(job)
    clean_BT = workload.tokens(job, model.config.vocab_size).clean_BT
    text = np.resize(clean_BT[:, 1:], job.tokens).tolist()
    work = functools.partial(
        circuitjax.explain, model, text, top_n=graph_work.TOP_N, progress=False
    )
    return {"tokens": job.tokens, "seconds": timing.timed(work)[1]}


def plain(graph: AttributionGraph) -> graph_work.Graph:
    """The part that the hooks compute too: all but the nodes `bias` and `rest`."""
    is_neuron, is_source = graph.neuron >= 0, graph.position >= 0
    is_source[-1] = False
    return graph_work.Graph(
        np.c_[graph.layer, graph.position, graph.neuron][is_neuron],
        graph.activation[is_neuron],
        graph.attribution[is_neuron],
        graph.matrix()[np.ix_(graph.layer >= 0, is_source)],
    )


def loading(job: Job) -> dict[str, Any]:
    """The best seconds of loading a folder onto the device, and of only reading its tensors."""
    source, seconds = find_model(job.model, dtype=job.dtype), []
    read = functools.partial(safetensors.numpy.load_file, Path(job.model, "model.safetensors"))
    for _ in range(job.repeats):
        seconds.append([timeit.timeit(each, number=1) for each in (read, source.load)])
        jax.clear_caches()  # A user's process compiles the small kernels that stack the layers.
    read_s, load_s = np.min(seconds, axis=0).tolist()
    return {"read_s": read_s, "load_s": load_s, "load_over_read": load_s / read_s}


def _measure(job: Job, work: Callable[[], Any], units_each: int = 1) -> tuple[Any, dict[str, Any]]:
    """As `timing.measure`, with the time spent tracing and compiling."""
    with Clock() as clock:
        result, rates = timing.measure(work, units_each * job.count, job.repeats)
    return result, {"examples": job.count, **rates, "compile_s": clock.timing["compile_s"]}
