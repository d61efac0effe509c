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

from circuitjax.models.model import load_model
from circuitjax.patching.sweep import ablate
from circuitjax.studies.attribute import attribute

from . import search, workload

# The first pattern that an instruction's name, or the source of a product in it, matches.
_KINDS = {
    "edge_products": r"sx,\.\.\.rx->",
    "head_products": r"hnk,h(kd|dk)->",
    "attention_products": r"gjts",
    "weight_products": r"ni,io->|oi,in->|d,vd->",
    "other_products": r"dot_general",
    "slices": r"^(dynamic-)?slice|^convert_bitcast",
    "copies": r"^\S*(transpose|copy|concatenate|broadcast|update-slice|gather)",
    "elementwise": r"",
}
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
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    spent: dict[str, float] = collections.defaultdict(float)
    for event in (e for plane in profile.planes for line in plane.lines for e in line.events):
        stats = dict(event.stats)
        if "hlo_op" in stats and not _CONTROL.match(event.name):
            spent[kinds[stats["hlo_module"]][stats["hlo_op"]]] += event.duration_ns
    return {kind: spent[kind] / sum(spent.values()) for kind in _KINDS if kind in spent}


def kinds_of(hlo: str) -> dict[str, str]:
    """The kind of each instruction of a module."""
    bodies = dict(re.findall(r"^%(\S+) .*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL))
    kinds = {}
    for name, line in re.findall(r"^ +(?:ROOT )?%(\S+) = (.*)", hlo, re.MULTILINE):
        called = re.search(r"calls=%([^\s,]+)", line)
        products = re.findall(r' dot\(.*op_name="(.*?)"', bodies[called[1]] if called else line)
        text = " ".join([name, *products])
        kinds[name] = next(kind for kind, pattern in _KINDS.items() if re.search(pattern, text))
    return kinds


def _work(name: str) -> Callable[[], object]:
    """Two batches, two masks or one receiver of the cases that have these names."""
    model = load_model(workload.MODEL, dtype="bfloat16" if name == "bfloat16" else "float32")
    if name == "sweep":
        task, keep = workload.load_pairs(model, 64), workload.random_masks(2)
        return functools.partial(ablate, model, task, keep, progress=False)
    if name == "search":
        tokens = model.tokenizer.encode(search.PASSAGE)
        batch = search.start_batch(model, [tokens[i : i + 2] for i in range(0, 64, 2)])

        def prune() -> None:
            batch.keep[...] = batch.edges.valid()
            batch.prune_receiver(190)  # In layer 7, near the middle of the work.

        return prune
    task = workload.load_pairs(model, 128 if name == "edges" else 256)
    level = "edge" if name == "edges" else "node"
    return functools.partial(attribute, model, task, level=level, progress=False)
