"""The jobs, pairs and masks that every tool gets. It needs only NumPy, so peers can read it."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

MODEL = "openai-community/gpt2"
GROUPED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_MODEL = "distilbert/distilgpt2"
FOLDER_VARIABLE = "CIRCUITJAX_BENCHMARK_FOLDER"
DEVICE_VARIABLE = "CIRCUITJAX_BENCHMARK_DEVICE"
OTHER_START = 198  # GPT-2's newline, which starts a corrupted prompt that shares nothing.
PASSAGE = (
    "The ferry left before dawn with twelve passengers, a crate of lemons and no timetable. "
    "Nobody asked where it was bound, because the river had only one other shore. Halfway across, "
    "fog settled on the water and the engine began to cough. A retired judge offered advice, two "
    "students argued about history, and the cook quietly made tea for everyone. When the sun "
    "finally broke through, they found themselves drifting past an orchard that appeared on none "
    "of their maps, so they tied up, climbed the bank, and stayed until the following spring."
)


class Tokens(NamedTuple):
    """Pairs of prompts, as token ids."""

    clean_BT: np.ndarray
    corrupted_BT: np.ndarray
    answers_B2: np.ndarray  # The correct token, then the incorrect one.

    def first(self, count: int) -> "Tokens":
        """That many of the pairs."""
        return Tokens(*(array[:count] for array in self))


@dataclasses.dataclass(frozen=True)
class Job:
    """What a case computes, whichever tool it uses. Each case reads the fields that concern it.

    Attributes:
      model: A hub id or a folder. A model card stands for random weights of the card's sizes.
      layers: How many of a card's layers to keep. By default all.
      pairs: `"ioi"`; `"apart"`, the same with another first token in each corrupted prompt, so
        that a pair shares no prefix; `"both_ways"`, half as many pairs and each also reversed;
        `"arc"`, questions of mixed lengths; or `"random"` tokens.
      count: The number of pairs or texts. A smaller count gives the first of the same ones.
      copies: How many times each IOI prompt is said.
      tokens: The length of a random prompt, or of what is generated.
      shared: How many of its first tokens a random pair's two prompts have in common.
      masks: The number of masks in a sweep.
      repeats: The timed passes after a first one. With none, the case only gives its results.
    """

    model: str = MODEL
    dtype: str = "float32"
    model_shards: int = 1
    layers: int | None = None
    pairs: str = "ioi"
    count: int = 1
    copies: int = 1
    tokens: int = 32
    shared: int = 0
    level: str = "node"
    method: str = "eap"
    masks: int = 8
    repeats: int = 0

    def but(self, **changes: Any) -> Self:
        """This job with other values in some fields."""
        return dataclasses.replace(self, **changes)


def device() -> str:
    """Where PyTorch runs: `cpu` or `cuda`."""
    return os.environ.get(DEVICE_VARIABLE, "cpu")


def folder() -> Path:
    """The temporary folder that a benchmark's cases share."""
    return Path(os.environ[FOLDER_VARIABLE])


def saved(name: str) -> dict[str, np.ndarray]:
    """The arrays of an earlier case, or as `"ioi"` those of `inputs.write_ioi`."""
    with np.load(folder() / f"{name}.npz") as arrays:
        return dict(arrays)


def ioi(job: Job) -> Tokens:
    """The job's pairs, which are `"ioi"` or `"apart"`, in GPT-2's tokens."""
    arrays = saved("ioi")
    if job.pairs == "apart":
        arrays["corrupted"][:, 0] = OTHER_START
    return Tokens(arrays["clean"], arrays["corrupted"], arrays["answers"]).first(job.count)


def tokens(job: Job, vocab_size: int) -> Tokens:
    """The job's pairs, which may also be `"random"`."""
    if job.pairs != "random":
        return ioi(job)
    size = job.count, 2, job.tokens + 1
    first_BT, step_BT = np.random.default_rng(0).integers(1, vocab_size, size).swapaxes(0, 1)
    step_BT[:, : job.shared] = 0
    second_BT = (first_BT + step_BT) % vocab_size
    return Tokens(first_BT[:, :-1], second_BT[:, :-1], np.c_[first_BT[:, -1], second_BT[:, -1]])


def random_masks(count: int, n_layers: int, n_heads: int) -> np.ndarray:
    """Masks [count, nodes], True where kept. A smaller count gives the first ones.

    Each ablates a tenth of all nodes, and at least one in the first layer.
    """
    size, generator = n_layers * (n_heads + 1), np.random.default_rng(0)
    masks: list[np.ndarray] = []
    while len(masks) < count:
        ablated = generator.choice(size, max(1, round(size / 10)), replace=False)
        if ablated.min() <= n_heads:
            masks.append(~np.isin(np.arange(size), ablated))
    return np.stack(masks)


def random_circuits(n_edges: int) -> tuple[np.ndarray, list[int]]:
    """A random ranking of the edges, as scores from 1 up, and the sizes of its circuits."""
    scores_E = np.random.default_rng(0).permutation(n_edges) + 1.0
    return scores_E, [n_edges * share // 17 for share in range(1, 17)]
