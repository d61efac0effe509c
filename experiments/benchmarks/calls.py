"""The public functions that no other tool has, on a small and a large input."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import circuitjax

from . import features, inputs, notebook, timing, workload
from .workload import Job

_SMALL_COUNT = 4


def functions(job: Job) -> dict[str, Any]:
    """For each function and size of its input, the seconds of its first and its second call."""
    model, found = inputs.load_model(job), {}
    task = circuitjax.load_task(model, "ioi", num_examples=8)
    dictionary = features.write_dictionary(model, task, 3, workload.folder() / "dictionaries")
    for count in _SMALL_COUNT, job.count:
        with warnings.catch_warnings(action="ignore", category=circuitjax.InputWarning):
            for name, call in _calls(model, count, dictionary).items():
                cold_s, warm_s = (timing.timed(call)[1] for _ in range(2))
                found[f"{name}_{count}"] = {"cold_s": cold_s, "warm_s": warm_s}
    return found


def _calls(model: circuitjax.Model, count: int, folder: Path) -> dict[str, Callable[[], object]]:
    """`count` is of pairs or texts, but of words for `decompose` and masks for `masked_logits`."""
    load = functools.partial(circuitjax.load_task, model, "greater_than", num_examples=count)
    task, texts, words = load(), notebook.texts(count, 2), workload.PASSAGE.split()
    circuit = circuitjax.Circuit.from_names(model, ["input->*", "m*->*", "a4.*->logits"])
    side = model.config.n_layers * (2 * model.config.n_heads + 1)
    keep_MRS = np.random.default_rng(0).random((count, side, side)) < 0.9

    def load_dictionary() -> object:
        """With its first use, which reads its matrices and measures what it explains."""
        dictionary = circuitjax.load_dictionary(model, folder)
        how: dict[str, Any] = {"dictionary": dictionary, "accept": ["poor_dictionary"]}
        return np.asarray(circuitjax.forward(model, texts, cache="m3.f0", **how)["m3.f0"])

    return {
        "load_task": load,
        "patch": lambda: circuitjax.patch(model, task, circuit).block_until_ready(),
        "path_patch": lambda: circuitjax.path_patch(model, task, "a3.*", "m5"),
        "evaluate_keep": lambda: circuitjax.evaluate(model, task, circuit, progress=False),
        "direct_logit_attribution": lambda: circuitjax.direct_logit_attribution(model, texts),
        "decompose": lambda: circuitjax.decompose(model, " ".join(words[:count])),
        "masked_logits": lambda: np.asarray(circuitjax.masked_logits(model, "New York", keep_MRS)),
        "load_dictionary": load_dictionary,
    }
