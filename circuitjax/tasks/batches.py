"""A task's pairs as arrays, which a user's own `jax.jit` can take as an argument."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct

from circuitjax.errors import InputError, check_integer
from circuitjax.parts import names
from circuitjax.parts.sites import Site
from circuitjax.tasks.task import Example, Task
from circuitjax.tasks.tokens import Array, common_length, padded


class Padded(struct.PyTreeNode):
    """Prompts that `forward` takes as its texts, also while they are traced.

    Attributes:
      tokens: [B, T]: each prompt, then any tokens that its two answers share, then padding.
      lengths: [B]: the tokens of each prompt.
      ends: [B]: its tokens with those of the answers.
      spans: For each span, its first position in each prompt and the one after its last: [2, B].
      sizes: The fewest and the most tokens that the task has in each span, and in a `prompt`.
    """

    tokens: Array
    lengths: Array
    ends: Array
    spans: Mapping[str, Array]
    sizes: tuple[tuple[str, tuple[int, int]], ...] = struct.field(pytree_node=False)

    def located(self, name: str, site: Site) -> tuple[Site, Array, tuple[int, int]]:
        """The site as it is shown, its bounds [2, B], and the fewest and most positions in them."""
        sizes = dict(self.sizes)
        if site.place in self.spans:
            shown = site._replace(place="0") if sizes[site.place] == (1, 1) else site
            return shown, self.spans[site.place], sizes[site.place]
        shortest, longest = sizes["prompt"]
        more, lengths = self.tokens.shape[1] - longest, range(shortest, longest + 1)
        by_length_2X = site.bounds(name, lengths, more)
        bounds_2B = jnp.minimum(jnp.take(by_length_2X, self.lengths - shortest, axis=1), self.ends)
        fewest = min(len(names.covered(site.place, length)) for length in lengths)
        return site, bounds_2B, (fewest, int(np.diff(by_length_2X, axis=0).max()))


class Batch(NamedTuple):
    """Some pairs. `correct` and `incorrect` [B] are the tokens at which their answers first differ.

    Either is None if the task has no such answer.
    """

    clean: Padded
    corrupted: Padded
    correct: Array
    incorrect: Array


def batches(
    task: Task, examples: Sequence[Example], size: int, seed: int | None
) -> Iterator[Batch]:
    """See `Task.batches`."""
    if not examples:
        raise InputError("The task holds no pairs out. Load it with num_eval.")
    size, count = check_integer("size", size, least=1), len(examples)
    order = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)
    every = (*task.held_out, *task.examples)
    prompts = [x for e in every for x in ((e.clean, e.spans), (e.corrupted, e.corrupted_spans))]
    sizes = {name: _extremes([own.count(name) for _, own in prompts]) for name in task.spans}
    sizes = {
        name: x for name, x in sizes.items() if all(_is_one_run(name, own) for _, own in prompts)
    }
    lengths = _extremes([len(tokens) for tokens, _ in prompts])
    width = lengths[1] + max(map(_shared, every))

    def side(some: Sequence[Example], prompts: Sequence[Any], spans: Sequence[Any]) -> Padded:
        fed = [tokens + e.correct[: _shared(e)] for e, tokens in zip(some, prompts, strict=True)]
        counts_2B = np.array([[*map(len, each)] for each in (prompts, fed)], np.int32)
        bounds = {name: np.array([_bounds(name, x) for x in spans], np.int32).T for name in sizes}
        known = ("prompt", lengths), *sizes.items()
        return Padded(padded(fed, (size, width)), counts_2B[0], counts_2B[1], bounds, known)

    def batch(some: Sequence[Example]) -> Batch:
        answers = (
            np.array([getattr(e, name)[_shared(e)] for e in some], np.int32)
            if all(getattr(e, name) for e in some)
            else None
            for name in ("correct", "incorrect")
        )
        return Batch(
            side(some, [e.clean for e in some], [e.spans for e in some]),
            side(some, [e.corrupted for e in some], [e.corrupted_spans for e in some]),
            *answers,
        )

    return (
        batch([examples[i] for i in row]) for row in np.resize(order, (-(-count // size), size))
    )


def _shared(example: Example) -> int:
    return common_length(example.correct, example.incorrect)


def _extremes(counts: Sequence[int]) -> tuple[int, int]:
    return min(counts), max(counts)


def _bounds(name: str, spans: tuple[str, ...]) -> tuple[int, int]:
    start = spans.index(name) if name in spans else 0
    return start, start + spans.count(name)


def _is_one_run(name: str, spans: tuple[str, ...]) -> bool:
    return set(spans[slice(*_bounds(name, spans))]) <= {name}
