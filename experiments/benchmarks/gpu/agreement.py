"""The device's scores and pruned graphs beside a CPU's, on the same weights."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import circuitjax
from circuitjax.memory.edges import MemoryEdges

from . import jobs

# Pairs with a shared start, and pairs without one.
_PAIRS = jobs.Job("pairs", "edge", 15, shared=8, count=12), dataclasses.replace(jobs.NODES, count=4)
_TEXTS = [(1, 2), (3, 4), (5, 6), (7, 8)]


def results(folder: Path, dtype: str) -> Iterator[dict[str, Any]]:
    """Scores in `dtype` and graphs in float32, and whether a second run gives the same bytes."""
    model, wide = (circuitjax.load_model(folder, dtype=each) for each in (dtype, "float32"))
    masked, causal = (job.task(model.config.vocab_size) for job in _PAIRS)

    def run() -> dict[str, Any]:
        return {
            "node scores": circuitjax.attribute(model, causal, progress=False).per_example,
            "edge scores": circuitjax.attribute(model, masked, level="edge", progress=False).mean,
            "graphs": circuitjax.prune(wide, _TEXTS, progress=False).mask(),
        }

    first, second = run(), run()
    yield first | {"same_bytes": all(first[n].tobytes() == second[n].tobytes() for n in first)}


def against_the_cpu(folder: Path, found: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Runs on a CPU, in float32. Gives the relative error of each kind of score, how many graphs
    are equal, and the largest logit margin at which the others first differ."""
    expected, model = next(results(folder, "float32")), circuitjax.load_model(folder)
    errors = {
        name: relative_error(found[name], expected[name]) for name in found if "scores" in name
    }
    pairs = zip(_TEXTS, found["graphs"], expected["graphs"], strict=True)
    margins = [_margin(model, *each) for each in pairs if (each[1] != each[2]).any()]
    equal = len(_TEXTS) - len(margins)
    yield {
        "errors": errors,
        "texts": len(_TEXTS),
        "equal": equal,
        "margin": max(margins, default=0),
    }


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The norm of the difference over the norm of what is expected."""
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _margin(
    model: circuitjax.Model, text: tuple[int, ...], found_RS: np.ndarray, expected_RS: np.ndarray
) -> float:
    """How near to a tie the first decision was on which two searches differ. Later decisions
    follow from that one, so only it can tell rounding from a fault."""
    full_RS = MemoryEdges.of(model.config).valid()
    place = np.flatnonzero(found_RS != expected_RS)[0]  # The search takes edges in this order.
    trial = np.concatenate([expected_RS.ravel()[:place], [False], full_RS.ravel()[place + 1 :]])
    masks = np.stack([full_RS, trial.reshape(full_RS.shape)])
    intact_V, trial_V = np.asarray(circuitjax.masked_logits(model, text, masks))
    token = intact_V.argmax()
    return float(abs(trial_V[token] - np.delete(trial_V, token).max()))
