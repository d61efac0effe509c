"""Where a hot path's time goes: the JAX profiler's events, sorted by the compiled HLO.

It runs on one core, since on several an event ends when its work is handed out, and not when done.
"""

import collections
import functools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import jax.extend
import numpy as np

from circuitjax.api.ablate import ablate
from circuitjax.api.attribute import attribute
from circuitjax.models.model import load_model

from . import search, workload

# A product's kind is the first whose pattern is in its `einsum`.
_PRODUCTS = {
    "edge_products": r"sx,\.\.\.rx->",
    "head_products": r"hnk,h(kd|dk)->",
    "attention_products": r"gjtu",
    "weight_products": r"n[xy],xy->|yx,xn->|d,vd->",
    "other_products": r"",
}
# The count and the kind of pairs that are scored. More of ARC's would compile in several shapes.
_PAIRS = {
    "nodes": (256, "ioi"),
    "edges": (128, "ioi"),
    "bfloat16": (256, "ioi"),
    "apart": (64, "apart"),
    "apart_edges": (32, "apart"),
    "mixed_lengths": (24, "arc"),
    "grouped_query": (64, "ioi"),
}
_ARITHMETIC = re.compile(r"f32\S* (add|subtract|multiply|divide|exponential|tanh|rsqrt|reduce)\(")
_CONTROL = re.compile(r"while|cond|call")


def shares(work: str) -> dict[str, float]:
    """Each kind of instruction's share of the kernels' time."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    run = _work(work)
    run()
    modules = [
        module
        for executable in jax.extend.backend.get_backend().live_executables()
        for module in executable.hlo_modules()
    ]
    kinds = {module.name: kinds_of(module.to_string()) for module in modules}
    shapes = collections.Counter(module.name for module in modules)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    spent: dict[str, float] = collections.defaultdict(float)
    for event in (e for plane in profile.planes for line in plane.lines for e in line.events):
        stats = dict(event.stats)
        if "hlo_op" in stats and not _CONTROL.match(event.name):
            if shapes[stats["hlo_module"]] > 1 and event.duration_ns > 1e6:
                raise RuntimeError(f"Two shapes of {stats['hlo_module']} cannot be told apart.")
            spent[kinds[stats["hlo_module"]][stats["hlo_op"]]] += event.duration_ns
    return {kind: each / sum(spent.values()) for kind, each in sorted(spent.items())}


def kinds_of(hlo: str) -> dict[str, str]:
    """The kind of each instruction of a module."""
    bodies = dict(re.findall(r"^%(\S+) .*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))
    kinds = {}
    for name, line in re.findall(r"^ +(?:ROOT )?%(\S+) = (.*)", hlo, re.MULTILINE):
        called = re.search(r"calls=%([^\s,]+)", line)
        body = bodies[called[1]] if called else line
        if product := re.search(r'\] ?\S* dot\((?:.*op_name="(.*?)")?', body):
            source = product[1] or ""
            kinds[name] = next(k for k, pattern in _PRODUCTS.items() if re.search(pattern, source))
        else:
            kinds[name] = "elementwise" if _ARITHMETIC.search(body) else "copies"
    return kinds


def _work(name: str) -> Callable[[], object]:
    """A few batches, two masks or one receiver of the cases that have these names."""
    source = workload.GROUPED_MODEL if name == "grouped_query" else workload.MODEL
    model = load_model(source, dtype="bfloat16" if name == "bfloat16" else "float32")
    if name == "sweep":
        task, keep = workload.load_pairs(model, 64), workload.random_masks(2)
        return functools.partial(ablate, model, task, keep, progress=False)
    if name == "search":
        tokens = model.tokenizer.encode(search.PASSAGE)
        batch = search.start_batch(model, [tokens[i : i + 2] for i in range(0, 64, 2)])

        def prune() -> None:
            batch.keep = np.tile(batch.edges.valid(), (len(batch.texts), 1, 1))
            batch.prune_receiver(190)  # In layer 7, near the middle of the work.

        return prune
    task = workload.load_pairs(model, *_PAIRS[name])
    level = "edge" if name.endswith("edges") else "node"
    return functools.partial(attribute, model, task, level=level, progress=False)
