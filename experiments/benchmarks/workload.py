"""The pairs and masks that every tool gets. It needs only NumPy, so that peers can read it."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from circuitjax.models.model import Model
    from circuitjax.tasks.task import Task

MODEL = "openai-community/gpt2"
GROUPED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_MODEL = "distilbert/distilgpt2"
PAIRS = Path(__file__).resolve().parents[1] / "data" / "ioi1024.csv"
N_LAYERS, N_HEADS = 12, 12
VARIABLE = "CIRCUITJAX_BENCHMARK_WORKLOAD"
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


@dataclasses.dataclass(frozen=True)
class Workload:
    """The task as arrays, with the model's folder and the order in which to give scores."""

    folder: str
    clean_BT: np.ndarray
    corrupted_BT: np.ndarray
    answers_B2: np.ndarray  # The correct token, then the incorrect one.
    nodes: list[str]
    edges: list[str]

    @classmethod
    def read(cls, count: int, kind: str = "ioi") -> Self:
        """The first pairs of the file that the runner wrote. `kind` is as in `load_pairs`."""
        with np.load(os.environ[VARIABLE]) as saved:
            pairs = (saved[name][:count] for name in ("clean", "corrupted", "answers"))
            clean_BT, corrupted_BT, answers_B2 = pairs
            if kind == "apart":
                corrupted_BT[:, 0] = OTHER_START
            nodes, edges = saved["nodes"].tolist(), saved["edges"].tolist()
            return cls(str(saved["folder"]), clean_BT, corrupted_BT, answers_B2, nodes, edges)


def device() -> str:
    """Where the cases run: `cpu` or `cuda`."""
    return os.environ.get(DEVICE_VARIABLE, "cpu")


def load_pairs(model: "Model", count: int, kind: str = "ioi", copies: int = 1) -> "Task":
    """The first pairs, as circuitjax takes them, with each prompt said `copies` times.

    `kind` is `"ioi"`; `"apart"`, the same with another first token in each corrupted prompt, so
    that a pair shares no prefix; `"both_ways"`, half as many pairs and each also reversed; or
    `"arc"`, questions of mixed lengths.
    """
    from circuitjax.tasks.load import load_task
    from circuitjax.tasks.task import Example

    if kind == "arc":
        folder = os.environ.get("CIRCUITJAX_REFERENCE_DATA")
        source = f"{folder}/tasks/arc_easy_test.jsonl" if folder else "arc_easy"
        return load_task(model, source, num_examples=count)
    if model.name != MODEL:  # The file's answers are GPT-2's tokens.
        return load_task(model, "ioi", num_examples=count)
    task = load_task(model, PAIRS, num_examples=count, bos="always")
    start = (OTHER_START,) * (kind == "apart")
    examples = [
        dataclasses.replace(
            each,
            clean=each.clean * copies,
            corrupted=start + (each.corrupted * copies)[len(start) :],
        )
        for each in task.examples
    ]
    if kind == "both_ways":
        examples[count // 2 :] = [
            Example(x.corrupted, x.clean, x.incorrect, x.correct) for x in examples[: count // 2]
        ]
    return dataclasses.replace(task, examples=tuple(examples))


def write(path: Path, count: int) -> None:
    """Fetches the model and tokenizes the pairs, once for all the tools."""
    from circuitjax.models.loading import hub
    from circuitjax.models.model import find_model
    from circuitjax.parts.graph import graph_of
    from circuitjax.parts.kinds import Edges, Nodes

    source = find_model(MODEL)
    hub.fetch_weights(source.name, source.commit)
    examples = load_pairs(source, count).examples
    graph = graph_of(source.config)
    np.savez(
        path,
        folder=str(source.folder),
        clean=[example.clean for example in examples],
        corrupted=[example.corrupted for example in examples],
        answers=[(*example.correct, *example.incorrect) for example in examples],
        nodes=Nodes(graph).names,
        edges=Edges(graph).names,
    )


def random_masks(count: int) -> np.ndarray:
    """Distinct masks [count, components], True where kept. A smaller count gives the first ones.

    Each ablates a tenth of all components, and at least one in the first layer.
    """
    size, generator = N_LAYERS * (N_HEADS + 1), np.random.default_rng(0)
    masks: dict[bytes, np.ndarray] = {}
    while len(masks) < count:
        ablated = generator.choice(size, round(size / 10), replace=False)
        if ablated.min() <= N_HEADS:
            keep = ~np.isin(np.arange(size), ablated)
            masks[keep.tobytes()] = keep
    return np.stack(list(masks.values()))


def random_circuits(n_edges: int) -> tuple[np.ndarray, list[int]]:
    """A random ranking of the edges, as scores from 1 up, and the sizes of its circuits."""
    scores_E = np.random.default_rng(0).permutation(n_edges) + 1.0
    return scores_E, [n_edges * share // 17 for share in range(1, 17)]
