"""The jobs that circuitjax and the PyTorch hooks both do. Importing this needs only NumPy."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from circuitjax.tasks.task import Task

NUM_MASKS = 8


@dataclasses.dataclass(frozen=True)
class Job:
    """Random pairs, and what is computed on them.

    Attributes:
      kind: `"node"` or `"edge"` for scores, or `"sweep"` for zero ablation.
      tokens: The length of each prompt.
      shared: How many of its first tokens a pair's two prompts have in common.
      count: The number of pairs.
      method: How scores are computed.
    """

    name: str
    kind: str
    tokens: int
    shared: int = 0
    count: int = 1024
    method: str = "eap"

    @property
    def units(self) -> int:
        """What a rate counts: examples, or in a sweep evaluations of an example under a mask."""
        return self.count * (NUM_MASKS if self.kind == "sweep" else 1)

    def arrays(self, vocab_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The clean and the corrupted tokens [B, T], and the right and wrong answers [B, 2].

        A smaller `count` gives the first of the same pairs.
        """
        size = self.count, 2, self.tokens + 1
        first_BT, step_BT = np.random.default_rng(0).integers(1, vocab_size, size).swapaxes(0, 1)
        step_BT[:, : self.shared] = 0
        second_BT = (first_BT + step_BT) % vocab_size
        return first_BT[:, :-1], second_BT[:, :-1], np.stack([first_BT[:, -1], second_BT[:, -1]], 1)

    def task(self, vocab_size: int) -> "Task":
        """The same pairs as circuitjax takes them."""
        from circuitjax.tasks.task import Example, Task

        rows = zip(*(array.tolist() for array in self.arrays(vocab_size)), strict=True)
        examples = [
            Example(tuple(clean), tuple(corrupted), (right,), (wrong,))
            for clean, corrupted, (right, wrong) in rows
        ]
        return Task(self.name, tuple(examples))


NODES = Job("node scores, nothing shared", "node", 32)
LARGE_MODEL_JOBS = (
    NODES,
    Job("node scores, half shared", "node", 60, shared=30),
    Job("edge scores", "edge", 32),
    Job("ablation sweep", "sweep", 32),
)
SECANT_PAIRS = (
    Job("secant scores of edges, nothing shared", "edge", 32, count=256),
    Job("secant scores of edges, half shared", "edge", 60, shared=30, count=256),
)
SMALL_MODEL_JOBS = (dataclasses.replace(NODES, count=16_384),)


def masks(n_layers: int, n_heads: int) -> np.ndarray:
    """The sweep's masks [M, nodes]. Each ablates a tenth, and its own head of the first layer."""
    keep_MC = np.random.default_rng(0).random((NUM_MASKS, n_layers * (n_heads + 1))) > 0.1
    keep_MC[np.arange(NUM_MASKS), np.arange(NUM_MASKS) % n_heads] = False
    return keep_MC
