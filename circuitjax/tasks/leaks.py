"""Tells which pairs were used to make some scores, and so cannot test them."""

import hashlib
from collections.abc import Sequence

import numpy as np

from circuitjax.models.tokenizer import Tokens
from circuitjax.tasks.sources import GENERATED
from circuitjax.tasks.task import Example, Task


def fingerprints(task: Task, examples: Sequence[Example]) -> np.ndarray:
    """A hash of each clean and corrupted prompt, without any BOS: uint64 [examples, 2]."""
    bos = task.tokenizer.bos_id if task.tokenizer else None

    def digest(prompt: Tokens) -> bytes:
        ids = np.array(prompt[1:] if prompt[0] == bos else prompt, "<i4")
        return hashlib.blake2b(ids.tobytes(), digest_size=8).digest()

    hashes = b"".join(digest(x) for each in examples for x in (each.clean, each.corrupted))
    return np.frombuffer(hashes, "<u8").reshape(-1, 2)


def are_scored(task: Task, examples: Sequence[Example], scored_B2: np.ndarray) -> list[bool]:
    """Whether each pair has a scored clean prompt, or is a scored pair the other way round.

    A built-in task draws its pairs independently, so there only the clean prompt counts.
    """
    cleans = set(scored_B2[:, 0].tolist())
    is_built_in = task.settings.get("source") in GENERATED
    pairs = set() if is_built_in else set(map(tuple, scored_B2.tolist()))
    return [a in cleans or (b, a) in pairs for a, b in fingerprints(task, examples).tolist()]
