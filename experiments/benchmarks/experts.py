"""Node scores on a random mixture of 64 experts, of which 8 are chosen."""

import functools
from pathlib import Path
from typing import Any

from . import timing, workload
from .workload import Job

# OLMoE's proportions at a quarter of its width.
_SHARED = {
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "hidden_size": 512,
    "vocab_size": 2048,
    "eos_token_id": 0,
}
_SETTINGS = {
    "experts": {"model_type": "olmoe", "intermediate_size": 256, "num_experts": 64},
    "dense": {"model_type": "llama", "intermediate_size": 8 * 256},
}
_HOOK_BATCHES = 32, 128


def scores(job: Job) -> dict[str, Any]:
    """Our scores of each pair, by the job's method."""
    run = _attribution(job, "experts", job.method)
    found, rates = timing.measure(run, job.count, job.repeats)
    return {"examples": job.count, **rates, "rows": found.per_example}


def costs(job: Job) -> dict[str, Any]:
    """The time of the default method, as a multiple of a dense model's of the same active size."""
    work = {name: _attribution(job, name, "secant") for name in ("dense", "experts")}
    return timing.in_turn(work, max(1, job.repeats))


def hooked(job: Job) -> dict[str, Any]:
    """The hooks' scores, with whichever of transformers' products and batches is fastest."""
    from . import hooks

    model = hooks.load(str(_checkpoint("experts")))
    pairs = workload.tokens(job, model.config.vocab_size)

    def run(product: str, size: int, count: int = job.count) -> Any:
        model.set_experts_implementation(product)
        return hooks.node_scores(model, job.method, pairs.first(count), size)

    def seconds_each(choice: tuple[str, int]) -> float:
        return timing.timed(functools.partial(run, *choice, choice[1]))[1] / choice[1]

    sizes = sorted({min(size, job.count) for size in _HOOK_BATCHES})
    run("eager", sizes[0], sizes[0])  # The first pass reads the weights from the disk.
    product, size = min(((x, n) for x in ("eager", "grouped_mm") for n in sizes), key=seconds_each)
    rows, rates = timing.measure(lambda: run(product, size), job.count, job.repeats)
    is_grouped = int(product == "grouped_mm")
    return {"examples": job.count, "batch_size": size, "grouped": is_grouped, **rates, "rows": rows}


def _attribution(job: Job, name: str, method: str) -> Any:
    import circuitjax

    from . import inputs

    model, task = inputs.load(job.but(model=str(_checkpoint(name))))
    return functools.partial(circuitjax.attribute, model, task, method=method, progress=False)


def _checkpoint(name: str) -> Path:
    """The first case that needs a model writes it."""
    if not (folder := workload.folder() / f"random_{name}").exists():
        from . import checkpoint

        checkpoint.write(folder, _SHARED | _SETTINGS[name], "float32")
    return folder
