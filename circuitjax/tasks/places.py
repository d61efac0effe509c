"""Which place each position of an example is in: a named span, or a position from either end."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from circuitjax.choices import ANSWER, BOS, BY, END, OTHER
from circuitjax.errors import InputError, one_of
from circuitjax.models import token_text
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.parts.kinds import unknown_place
from circuitjax.parts.names import is_span, positions
from circuitjax.tasks.metrics import Metric
from circuitjax.tasks.task import Example, Task

# The indices of the places that cover a position.
Cell = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Places:
    """Named places. A hand-made circuit's may overlap, as `END` and `-1` do, or leave gaps.

    So a position is given a cell, which is the set of places that cover it. Cell i is place i
    alone, and `other_cells` follow. Answer tokens are in `ANSWER` if that is a place, and otherwise
    in the cell of the prompt's last token.

    Attributes:
      removal_wins: Whether a part is removed in a cell if any of the cell's places removes it. By
        default it is kept if any of them keeps it.

    >>> example = Example((1, 2, 3), (1, 5, 3), (4,), (6,), spans=("S", "S", "END"))
    >>> places = Places.of(("END", "-1", "0"), [example])
    >>> places.other_cells, places.cells_of(example, 3)
    (((), (0, 1)), (2, 3, 4))
    """

    names: tuple[str, ...]
    other_cells: tuple[Cell, ...] = ()
    removal_wins: bool = False

    @classmethod
    def of(cls, names: tuple[str, ...], examples: Sequence[Example]) -> "Places":
        layouts = {(len(example.clean), example.spans) for example in examples}
        cells = {cell for layout in layouts for cell in _covering(names, *layout)}
        return cls(names, tuple(sorted(cell for cell in cells if len(cell) != 1)))

    @property
    def n_cells(self) -> int:
        return len(self.names) + len(self.other_cells)

    @property
    def has_gaps(self) -> bool:
        return () in self.other_cells

    def cells_of(self, example: Example, length: int) -> tuple[int, ...]:
        """The cell of each of the `length` tokens of the clean run: the prompt, then any answer."""
        *prompt, answer = (
            cell[0] if len(cell) == 1 else len(self.names) + self.other_cells.index(cell)
            for cell in _covering(self.names, len(example.clean), example.spans)
        )
        return (*prompt, *[answer] * (length - len(prompt)))

    def by_cell(self, keep_P: Any, xp: Any = np) -> Any:
        """A mask's row for each cell, from its places' rows. `xp` is NumPy or `jax.numpy`."""
        members = [keep_P[np.array(cell, int)] for cell in self.other_cells]
        rows = [x.prod(0) if self.removal_wins else 1 - (1 - x).prod(0) for x in members]
        return xp.concatenate([keep_P, *(row[None] for row in rows)])


def names_by(by: str, task: Task, metric: Metric) -> tuple[str, ...]:
    """The places of scores `by` position or span."""
    one_of("by", by, BY)
    if by == "span":
        names = span_names(task, "--by=span")
    else:
        longest = max(len(example.clean) for example in task.examples)
        names = tuple(map(str, range(-longest, 0)))
    return (*names, ANSWER) if any(map(metric.continuation, task.examples)) else names


def span_names(task: Task, what: str) -> tuple[str, ...]:
    """The task's spans. Refuses a task in which some token is in none."""
    examples = (*task.examples, *task.held_out)
    if any(len(example.spans) != len(example.clean) for example in examples):
        raise InputError(
            f"{what} needs named spans, and the task {task.name} has none. Name them with a "
            "template column, as docs/own-task.md shows, or use positions (--by=position, or @-1)."
        )
    return tuple(dict.fromkeys([*task.spans, *(name for e in examples for name in e.spans)]))


def single_spans(examples: Sequence[Example]) -> set[str]:
    """The spans that are one token in every prompt. At those, a site has no axis of positions."""
    names = {name for example in examples for name in example.spans}
    return {name for name in names if all(example.spans.count(name) == 1 for example in examples)}


def check_places(names: Sequence[str], task: Task, *, by_hand: bool) -> None:
    """Refuses a span that the task lacks and, in a hand-made circuit, a position past its prompts.

    A scored circuit may have positions that only the prompts it was scored on reach.
    """
    longest = max(len(example.clean) for example in (*task.examples, *task.held_out))
    known: tuple[str, ...] = ()
    for name in names:
        if not is_span(name):
            if by_hand and not positions(name, longest):
                raise InputError(
                    f"No prompt has the position {name}: the longest has {longest} tokens."
                )
        elif name == END and not any(example.spans for example in task.examples):
            continue
        elif name not in (ANSWER, OTHER) and (by_hand or name != BOS):
            known = known or span_names(task, f"A part at @{name}")
            if name not in known:
                raise unknown_place(name, known)


def span_settings(task: Task) -> dict[str, str]:
    """What identifies a task's spans, among the settings of a run that reads them."""
    spans = [example.spans for example in (*task.held_out, *task.examples)]
    return {"spans_digest": hashlib.sha256(repr(spans).encode()).hexdigest()[:16]}


def sample_texts(places: Places, examples: Sequence[Example], tokenizer: Tokenizer) -> list[str]:
    """Each place's text, in the first of the examples that have the most places."""

    def cells(example: Example) -> tuple[int, ...]:
        return places.cells_of(example, len(example.clean + example.correct[:-1]))

    example = max(examples, key=lambda each: len(set(cells(each))))
    ids = example.clean + (example.correct if ANSWER in places.names else ())
    at: list[list[int]] = [[] for _ in places.names]
    for position, cell in enumerate(cells(example)[: len(ids)]):
        at[cell].append(position)
    if not tokenizer.has_text:
        return [" ".join(str(ids[t]) for t in each) for each in at]
    pieces = token_text.in_context(tokenizer, ids)
    return [pieces[x[0]] if len(x) == 1 else tokenizer.decode([ids[t] for t in x]) for x in at]


@functools.lru_cache(maxsize=4096)
def _covering(names: tuple[str, ...], length: int, spans: tuple[str, ...]) -> list[Cell]:
    """The cell of each of a prompt's positions, and then that of its answer's."""
    spans = spans or (*[""] * (length - 1), END)
    covers: list[list[int]] = [[] for _ in range(length)]
    for index, name in enumerate(names):
        in_span = (t for t, span in enumerate(spans) if span == name)
        for t in in_span if is_span(name) else positions(name, length):
            covers[t].append(index)
    other = (names.index(OTHER),) if OTHER in names else ()
    prompt = [tuple(each) or other for each in covers]
    return [*prompt, (names.index(ANSWER),) if ANSWER in names else prompt[-1]]
