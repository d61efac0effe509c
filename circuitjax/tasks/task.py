"""Tokenized prompt pairs: what every method reads."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from circuitjax.errors import InputError
from circuitjax.models.tokenizer import Tokenizer, Tokens

if TYPE_CHECKING:
    from circuitjax.tasks.batches import Batch


@dataclasses.dataclass(frozen=True)
class Example:
    """One pair of prompts with its answers, as token ids.

    Attributes:
      clean: The prompt, after its BOS if it has one.
      corrupted: Different from `clean`, and as long as it unless the pair has `partners`.
      correct: The answer to `clean`: one token or several. Empty if the task has no answers.
      incorrect: A wrong answer, or empty if the task has none. Neither answer starts with the
        whole of the other.
      labels: Every candidate answer, `correct` among them. Empty if answers are open-ended.
      correct_set: Single tokens that all count as right. `correct` is then one of them.
      incorrect_set: Single tokens that all count as wrong. Empty without sets or wrong answers.
      row: Where the pair stands in its source, counting from 1.
      spans: The name of the span that each token of `clean` is in. Empty if the task names none.
      partners: For each position of `clean`, the position of `corrupted` that is patched into it.
        The two last tokens are partners. Empty if each position's partner is the same position.
    """

    clean: Tokens
    corrupted: Tokens
    correct: Tokens
    incorrect: Tokens
    labels: tuple[Tokens, ...] = ()
    correct_set: Tokens = ()
    incorrect_set: Tokens = ()
    row: int = 0
    spans: tuple[str, ...] = ()
    partners: tuple[int, ...] = ()

    @property
    def corrupted_spans(self) -> tuple[str, ...]:
        """The name of the span that each token of `corrupted` is in."""
        is_aligned = self.spans and self.partners
        return tuple(of_partners(self.spans, self.partners)) if is_aligned else self.spans

    @property
    def choices(self) -> list[Tokens]:
        """The correct answer, then its rivals."""
        rivals = self.labels or ([self.incorrect] if self.incorrect else [])
        return list(dict.fromkeys([self.correct, *rivals]))


def of_partners(labels: Sequence[Any], partners: Sequence[int]) -> list[Any]:
    """The corrupted run's labels. A token that is no one's partner joins the next one that is."""
    by_partner = dict(zip(partners[::-1], labels[::-1], strict=True))
    found = [labels[-1]]
    for position in reversed(range(partners[-1])):
        found.append(by_partner.get(position, found[-1]))
    return found[::-1]


def check_finite(examples: Sequence[Example], finite: Any, what: str) -> None:
    """Refuses results that are not finite, and names their examples."""
    rows = sorted(
        each.row for each, is_finite in zip(examples, finite, strict=True) if not is_finite
    )
    if rows:
        more = f" and {len(rows) - 20:,} more" if len(rows) > 20 else ""
        raise InputError(
            f"{what} not finite in rows {rows[:20]}{more}. Check the metric, or try float32."
        )


@dataclasses.dataclass(frozen=True)
class Task:
    """Prompt pairs tokenized for one model. Made by `load_task`.

    Attributes:
      name: A built-in task's name, or a file's stem.
      examples: The pairs to score, in input order.
      held_out: Pairs for evaluation, disjoint from `examples`.
      metric: The name of the metric that suits the task.
      left_out: The reason for each row of the source that was not used.
      warnings: What looked unintended in the input.
      settings: How the pairs were made, as JSON values for the run's manifest.
      tokenizer: The tokenizer that made the ids. A model whose own reads them otherwise is refused.
      layout: How the source's columns were read. Empty for a generated task.
      answers_are_ids: Whether the source gave answers as token ids, which suit only one tokenizer.
      spans: The names of all the prompts' spans, in reading order. Empty if the task names none.
    """

    name: str
    examples: tuple[Example, ...] = dataclasses.field(repr=False)
    held_out: tuple[Example, ...] = dataclasses.field(default=(), repr=False)
    metric: str = "logit_diff"
    left_out: Mapping[int, str] = dataclasses.field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tokenizer: Tokenizer | None = dataclasses.field(default=None, repr=False, compare=False)
    layout: str = dataclasses.field(default="", compare=False)
    answers_are_ids: bool = dataclasses.field(default=False, repr=False, compare=False)
    spans: tuple[str, ...] = dataclasses.field(default=(), repr=False, compare=False)

    @classmethod
    def of_prompts(cls, prompts: Sequence[Tokens]) -> "Task":
        """Plain prompts, for code that asks a task about places."""
        return cls("texts", tuple(Example(x, x, (), (), row=i) for i, x in enumerate(prompts, 1)))

    def batches(
        self, size: int, *, seed: int | None = None, held_out: bool = False
    ) -> Iterator["Batch"]:
        """One pass over the pairs, as arrays of one shape, so that a step over them compiles once.

        Args:
          size: The pairs in each batch. The last batch is filled up with the first pairs.
          seed: Shuffles the pairs. By default they are in order.
          held_out: Whether to give the held-out pairs, in place of the examples.
        """
        from circuitjax.tasks.batches import batches  # It imports JAX.

        return batches(self, self.held_out if held_out else self.examples, size, seed)
