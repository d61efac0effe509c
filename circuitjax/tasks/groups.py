"""The groups of tokens that a mean ablation takes its means over."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from circuitjax.choices import ANSWER, SPAN_MEANS
from circuitjax.errors import InputError
from circuitjax.tasks.task import Example

# With fewer examples than this, an order's mean would be too near each example's own values.
_FEWEST_OF_AN_ORDER = 4
_FIRST = "0"  # No span has a number for its name.


@dataclasses.dataclass(frozen=True)
class Groups:
    """Each token is in one group, and a removed part carries that group's mean there.

    The first position is a group of its own, because its activations are huge in most models.
    Under the span means, each other group is one span in the prompts that have the spans in one
    order. Prompts of a rare order take the span's mean over all prompts.

    Attributes:
      spans: The spans' names, or none under `mean`.
      orders: The orders that have groups of their own.
      is_corrupted: Whether the means are of the corrupted prompts.
    """

    spans: tuple[str, ...] = ()
    orders: tuple[tuple[str, ...], ...] = ()
    is_corrupted: bool = False

    @classmethod
    def of(cls, ablation: object, examples: Sequence[Example]) -> "Groups | None":
        """None for an ablation that takes no mean. A survey's has the groups of `mean`."""
        if ablation not in SPAN_MEANS:
            return None if ablation in ("zero", "counterfactual") else cls()
        if any(len(example.spans) != len(example.clean) for example in examples):
            raise InputError(
                f"The ablation {ablation} needs named spans, and the task has none. Name them with "
                "a template column, as docs/own-task.md shows."
            )
        counts = collections.Counter(map(_order, examples))
        spans = dict.fromkeys([_FIRST, *(name for order in counts for name in order), ANSWER])
        orders = [order for order, count in counts.items() if count >= _FEWEST_OF_AN_ORDER]
        return cls(tuple(spans), tuple(orders), ablation == "corrupted_span_mean")

    @property
    def size(self) -> int:
        """Under `mean`, the groups are the first token, the prompt's others, and the answer's."""
        return len(self.spans) * (1 + len(self.orders)) or 3

    def of_tokens(self, example: Example, length: int) -> tuple[int, ...]:
        """The group of each of the clean run's `length` tokens: the prompt, then any answer."""
        fed = length - len(example.clean)
        if not self.spans:
            return (0, *[1] * (len(example.clean) - 1), *[2] * fed)
        order = _order(example)
        start = len(self.spans) * (1 + self.orders.index(order)) if order in self.orders else 0
        names = _FIRST, *example.spans[1:], *[ANSWER] * fed
        return tuple(start + self.spans.index(name) for name in names)

    def pooled(self, sums_P: np.ndarray) -> np.ndarray:
        """From each group's sum over its own tokens, its sum over those that make its mean."""
        if not self.spans:
            return sums_P[[0, 1, 1]]
        by_order = sums_P.reshape(-1, len(self.spans), *sums_P.shape[1:])
        return np.concatenate([by_order.sum(0), *by_order[1:]])


def _order(example: Example) -> tuple[str, ...]:
    return tuple(dict.fromkeys(example.spans))
