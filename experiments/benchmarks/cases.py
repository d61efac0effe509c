"""What a case of the benchmark is, and how large."""

import dataclasses
from collections.abc import Mapping
from typing import Any

PEAK, NARROW_PEAK = "peak_xla", "peak_bfloat16"


def _size(default: int, about: str) -> Any:
    return dataclasses.field(default=default, metadata={"about": about})


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How much work the cases do. A baseline never takes more than circuitjax does."""

    num_examples: int = _size(256, "Pairs that circuitjax scores. Slower cases take a part.")
    peer_examples: int = _size(8, "Pairs for a peer, and for exact patching.")
    repeats: int = _size(2, "Timed passes of each case but the commands.")
    sweep_examples: int = _size(64, "Pairs in a sweep.")
    num_masks: int = _size(24, "Masks in circuitjax's sweep. PyTorch's takes a third.")
    num_texts: int = _size(32, "Texts that are searched together, or get attribution graphs.")


@dataclasses.dataclass(frozen=True)
class Case:
    """One measurement, in one process.

    Attributes:
      function: `module.function` in this package. It returns a dict of JSON values, and its scores
        as the array `rows`, or as `mean`, the mean of the first `examples` rows.
      environment: `jax` or `torch` for this interpreter, or the name of a peer.
      reference: The case whose `rows` this one must reproduce.
      tolerance: By how much they may differ.
      baselines: The cases whose rates this one's is divided by.
      peaks: The cases of whose best matrix rate this one's is a share.
      tenth: The case that is this one with a tenth of the examples, tokens or masks.
    """

    suite: str
    name: str
    function: str
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    environment: str = "jax"
    reference: str | None = None
    tolerance: float = 2e-4
    baselines: tuple[str, ...] = ()
    peaks: tuple[str, ...] = (PEAK, "peak_torch")
    tenth: str | None = None

    @property
    def is_peer(self) -> bool:
        """Whether it needs an environment of its own."""
        return self.environment not in ("jax", "torch")
