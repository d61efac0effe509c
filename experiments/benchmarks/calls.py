"""The public functions and commands that no other tool has, on a small and a large input."""

import functools
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import circuitjax
from circuitjax.models.model import Model

from . import notebook, timing, workload


def functions(small: int, large: int) -> dict[str, Any]:
    """For each function and number of pairs or texts, the seconds of its first and second call."""
    model, found = circuitjax.load_model(workload.SMALL_MODEL), {}
    for count in small, large:
        with warnings.catch_warnings(action="ignore", category=circuitjax.InputWarning):
            for name, call in _calls(model, count).items():
                cold_s, warm_s = (timing.timed(call)[1] for _ in range(2))
                found[f"{name}_{count}"] = {"cold_s": cold_s, "warm_s": warm_s}
    return found


def _calls(model: Model, count: int) -> dict[str, Callable[[], object]]:
    load = functools.partial(circuitjax.load_task, model, "greater_than", num_examples=count)
    task, texts = load(), notebook.texts(count, 2)
    circuit = circuitjax.Circuit.from_names(model, ["input->*", "m*->*", "a4.*->logits"])
    return {
        "load_task": load,
        "patch": lambda: circuitjax.patch(model, task, circuit).block_until_ready(),
        "path_patch": lambda: circuitjax.path_patch(model, task, "a3.*", "m5"),
        "evaluate_keep": lambda: circuitjax.evaluate(model, task, circuit, progress=False),
        "direct_logit_attribution": lambda: circuitjax.direct_logit_attribution(model, texts),
    }


def commands() -> dict[str, Any]:
    """The seconds of whole commands, from the start of each one's process."""
    model, sizes = f"--model={workload.SMALL_MODEL}", ["--num_examples=32", "--num_eval=16"]
    with tempfile.TemporaryDirectory() as out:
        runs = {
            "check": [model],
            "explain": [model, "--text=The capital of France is", f"--out={out}/explain"],
            "reuse": [model, "--tasks=ioi", "--parts=reuse", *sizes, f"--out={out}/reuse"],
            "report": [f"{out}/reuse"],
        }
        return {f"{name}_s": timing.command([name, *flags])[0] for name, flags in runs.items()}
