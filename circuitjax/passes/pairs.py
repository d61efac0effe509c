"""Pairs as batches: a shared prefix that runs once, and the suffix where the two runs differ."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from circuitjax.errors import InputError
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.models.dictionaries.load import Dictionary
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Transformer
from circuitjax.parts.kinds import Edges, Parts
from circuitjax.passes import batching, packing
from circuitjax.passes.steering import Steering
from circuitjax.passes.unpadded import Unpadded
from circuitjax.tasks import metrics
from circuitjax.tasks.groups import Groups
from circuitjax.tasks.metrics import Metric, Targets
from circuitjax.tasks.places import Places
from circuitjax.tasks.suitability import check_task
from circuitjax.tasks.task import Example, Task, of_partners
from circuitjax.tasks.tokens import Array, common_length, padded


class Alignment(NamedTuple):
    """How corrupted suffixes of their own lengths line up with the clean ones."""

    partners: Array  # [B, T]: the corrupted position that is patched into each clean one.
    read_at: Array  # [B, A], in the corrupted suffix.
    places: Array  # [B, U], of the corrupted run, if the batch has places.


class PairBatch(NamedTuple):
    """The arrays of one compiled call. Padding follows the suffix, where nothing reads it.

    The key positions U are the padded prefix, and then the suffix. Padding is in the place -1.
    """

    prefix: packing.Packed
    clean: Array  # [B, T]
    corrupted: Array  # [B, T]
    read_at: Array  # [B, A]: where in the suffix the metric is read.
    targets: Targets
    alignment: Alignment | None = None
    places: Array = None  # [B, U]: each position's cell, for parts by place.
    groups: Array = None  # [B, U]: each position's group, for a mean ablation.
    twins: Array = None  # [B]: the row whose clean run is each row's corrupted run.
    unpadded: Unpadded | None = None  # The suffixes' tokens, in a bucket with `packed_rows`.

    @property
    def positions(self) -> Array:
        """[B, T]. A wrong answer's branch starts where the correct one's does."""
        is_right_BT, is_wrong_BT = (
            self.clean & mark > 0 for mark in (metrics.RIGHT, metrics.WRONG)
        )
        positions_BT = self.prefix.lengths[:, None] + np.arange(self.clean.shape[1], dtype=np.int32)
        return positions_BT - is_wrong_BT * is_right_BT.sum(1, keepdims=True, dtype=np.int32)

    def in_suffix(self, x_BU: Array) -> Array:
        """[B, U] to [B, T]."""
        return x_BU[:, -self.clean.shape[1] :]


@dataclasses.dataclass(frozen=True)
class Bucket:
    """Batches of one shape, each a list of indices into the examples.

    Attributes:
      size: The examples in a batch, with its padding.
      prefix: The tokens of the longest prefix.
      suffix: The tokens of every suffix.
      prefix_rows: The rows of a batch's prefix tree, with its padding.
      has_twins: Whether every corrupted prompt is also a row's clean one, so that it is not run
        again. Those that are no example's clean prompt take the first rows of the padding.
      packed_rows: The rows into which a batch's suffixes are packed for the weights' products, or
        0 if they are not packed.
    """

    batches: list[list[int]]
    size: int
    prefix: int
    suffix: int
    prefix_rows: int
    has_twins: bool = False
    packed_rows: int = 0

    @property
    def rows(self) -> int:
        """The rows that the weights multiply in a gradient method's passes over all batches."""
        suffix_rows = self.packed_rows or self.size * self.suffix
        return len(self.batches) * (self.prefix_rows + (3 - self.has_twins) * suffix_rows)


class Plan(NamedTuple):
    """A run's batches, and the memory of each bucket."""

    buckets: list[Bucket]
    memory: list[MemoryEstimate]


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Examples under a metric, which decides how much of the answer is fed.

    Attributes:
      has_prefix: Without it, whole prompts are run: zero and mean ablation change their start too.
      places: Where positions are, for parts by place.
      groups: The tokens that means are taken over, for an ablation that takes any.
      teams: A number for each example. A batch holds only one team, which may then run alone.
      steering: The user's edits, under which both runs are made.
    """

    examples: Sequence[Example]
    metric: Metric
    has_prefix: bool = True
    places: Places | None = None
    groups: Groups | None = None
    teams: Sequence[int] | None = None
    steering: Steering = dataclasses.field(default_factory=Steering)

    @classmethod
    def of(
        cls,
        model: Model,
        task: Task,
        metric: Any,
        edit: Any = None,
        dictionaries: Sequence[Dictionary] = (),
    ) -> "Pairs":
        """A user's task, metric and edit, checked. The edit may be of features."""
        check_task(task, model)
        fitted = metrics.resolve(metric, task).fitted(model.config, task)
        steering = Steering.of(model, edit, task.spans, dictionaries)
        steering.check_places([(len(e.clean), e.spans) for e in task.held_out + task.examples])
        return cls(task.examples, fitted, not fitted.counts_keys, steering=steering)

    def net(self, model: Model) -> Transformer:
        """The transformer with any edits built in, as far up as the metric reads."""
        if not (self.metric.reads or self.steering):
            return model.transformer
        return model.transformer.changed(self.metric.reads, self.steering.layers)

    def check_parts(self, parts: Parts) -> None:
        """Refuses parts that have no meaning under the edits."""
        if parts.level == Edges.level:
            self.steering.check_additive("edges")
        if parts.has_links and self.steering.layers and "z" in self.steering.layers.sites:
            raise InputError("With edges between spans, a head cannot be edited.")

    def placed(self, places: tuple[str, ...]) -> "Pairs":
        """The same pairs, ready for parts at these places."""
        return dataclasses.replace(
            self, places=Places.of(places, self.examples) if places else None
        )

    def under(self, ablation: Any) -> "Pairs":
        """The same pairs, ready for this ablation."""
        if ablation == "counterfactual":
            return self
        return dataclasses.replace(
            self, has_prefix=False, groups=Groups.of(ablation, self.examples)
        )

    @functools.cached_property
    def sequences(self) -> list[tuple[Tokens, Tokens]]:
        """The clean and the corrupted run's tokens, for each example."""
        fed = zip(self.examples, map(self.metric.continuation, self.examples), strict=True)
        if not self.steering.places:
            return [(e.clean + tokens, e.corrupted + tokens) for e, tokens in fed]
        return [
            (
                self.steering.marked(e.clean + tokens, len(e.clean), e.spans),
                self.steering.marked(e.corrupted + tokens, len(e.corrupted), e.corrupted_spans),
            )
            for e, tokens in fed
        ]

    @functools.cached_property
    def starts(self) -> list[int]:
        """How many first tokens the runs share, before any that is read or is another's partner."""
        found = []
        for example, both in zip(self.examples, self.sequences, strict=True):
            partners = partners_of(example, len(example.clean))
            moved = (min(t, u) for t, u in enumerate(partners) if t != u)
            ends = len(example.clean) - 1, len(example.corrupted) - 1
            first_read = self.metric.positions(example)[0]
            found.append(self.has_prefix * min(common_length(*both), first_read, *ends, *moved))
        return found

    @functools.cached_property
    def lengths(self) -> list[int]:
        """The tokens of each example's longer run."""
        return [max(map(len, both)) for both in self.sequences]

    @functools.cached_property
    def suffix_lengths(self) -> list[int]:
        """The tokens from the first difference on. Before it, every score is exactly zero."""
        return [length - start for length, start in zip(self.lengths, self.starts, strict=True)]

    @functools.cached_property
    def is_aligned(self) -> bool:
        """Whether some position is patched from another position of the corrupted prompt."""
        return any(example.partners for example in self.examples)

    @functools.cached_property
    def differing_places(self) -> list[int]:
        """The places that hold a token after some pair's shared start. Elsewhere scores are 0."""
        if self.places is None:
            return []
        found: set[int] = set()
        for example, (clean, _), start in zip(
            self.examples, self.sequences, self.starts, strict=True
        ):
            found.update(self.places.cells_of(example, len(clean))[start:])
        return sorted(found)

    def prefix(self, index: int, suffix: int) -> Tokens:
        """All but the last `suffix` tokens. To fill that length, a suffix takes shared tokens."""
        return self.sequences[index][0][: max(0, self.lengths[index] - suffix)]

    def prefix_rows(self) -> int:
        """The rows of one prefix tree of all the examples."""
        return packing.count_rows(self.prefix(*each) for each in enumerate(self.suffix_lengths))

    def plan(
        self,
        compile_cost: float,
        batch_size: Callable[[int, int], int],
        *,
        replicas: int = 1,
        multiple: int = 1,
        only: Sequence[int] | None = None,
        prefix_cost: float = 0,
    ) -> list[Bucket]:
        """Buckets, longest first, of all examples or `only` some.

        `batch_size(prefix, suffix)` gives the most in a batch. Each of `replicas` gets batches of
        its own, and a batch is padded to a `multiple`. Attention pads every prefix to the bucket's
        longest; a position of that costs `prefix_cost`, in tokens of a suffix's padding.
        """
        chosen = range(len(self.examples)) if only is None else only
        groups = _by_length(chosen, self.suffix_lengths, compile_cost)
        if prefix_cost:
            cost = compile_cost / prefix_cost
            groups = [g for each in groups for g in _by_length(each, self.lengths, cost)]
        buckets = []
        for members in groups:
            suffix = max(self.suffix_lengths[index] for index in members)
            prefixes = {index: self.prefix(index, suffix) for index in members}
            longest = max(map(len, prefixes.values()))
            by_team: dict[int, dict[int, Tokens]] = {}
            for index, prefix in prefixes.items():
                by_team.setdefault(self.teams[index] if self.teams else 0, {})[index] = prefix
            most = batch_size(longest, suffix)
            found = [_fewest_rows(each, most, replicas) for each in by_team.values()]
            rows, batches = max(x for x, _ in found), [each for _, own in found for each in own]
            size = batching.round_up(max(map(len, batches)), multiple)
            buckets.append(Bucket(batches, size, longest, suffix, batching.round_up(rows)))
        return buckets

    def with_twins(self, bucket: Bucket, most: int, replicas: int) -> Bucket:
        """The bucket with pairs that share prompts side by side, if that saves passes."""
        members = [index for batch in bucket.batches for index in batch]
        runs = {index: self._runs(index) for index in members}
        if self.is_aligned or len({x for both in runs.values() for x in both}) > 1.4 * len(runs):
            return bucket
        by_clean = {clean: index for index, (clean, _) in runs.items()}
        order: dict[int, None] = {}
        for index in sorted(members, key=lambda index: runs[index][1]):
            while index not in order:  # Follows the chain from each pair to its corrupted prompt's.
                order[index], index = None, by_clean.get(runs[index][1], index)
        batches = batching.even_batches(list(order), max(1, most - 2), replicas)
        size = max(len(batch) + len(self._without_twin(batch)) for batch in batches)
        prefixes = ([self.prefix(index, bucket.suffix) for index in batch] for batch in batches)
        rows = batching.round_up(max(map(packing.count_rows, prefixes)))
        twinned = Bucket(batches, size, bucket.prefix, bucket.suffix, rows, has_twins=True)
        return twinned if size <= most and twinned.rows <= 0.95 * bucket.rows else bucket

    def _runs(self, index: int) -> list[tuple]:
        """What identifies an example's two runs: their tokens, and where they are read."""
        read_at = tuple(self.metric.positions(self.examples[index]))
        return [(tokens, read_at) for tokens in self.sequences[index]]

    def _without_twin(self, indices: Sequence[int]) -> list[int]:
        """An example for each corrupted run that is not among these examples' clean runs."""
        clean = {self._runs(index)[0] for index in indices}
        return [*{run: i for i in indices if (run := self._runs(i)[1]) not in clean}.values()]

    @functools.cached_property
    def widths(self) -> tuple[int, int]:
        """The sizes A and C of every batch's targets."""
        return self.metric.widths(self.examples)

    def batch(self, bucket: Bucket, indices: Sequence[int]) -> PairBatch:
        """The arrays of one of a bucket's batches."""
        size, suffix = bucket.size, bucket.suffix
        # Padding repeats a real example, since a user's metric may not be finite on any other.
        n_real, extra = len(indices), self._without_twin(indices) if bucket.has_twins else []
        indices = [*indices, *extra, *[indices[-1]] * (size - n_real - len(extra))]
        examples = [self.examples[index] for index in indices]
        targets = self.metric.targets(examples, size, self.widths)
        lengths = [self.suffix_lengths[i] if bucket.packed_rows else suffix for i in indices]
        prefixes = [*map(self.prefix, indices, lengths)]
        starts = [len(prefix) for prefix in prefixes]
        clean, corrupted = zip(*(self.sequences[index] for index in indices), strict=True)

        twins_B = None
        if bucket.has_twins:
            sides = [int(n_real <= row < n_real + len(extra)) for row in range(size)]
            runs = [*map(self._runs, indices)]
            own_runs = [both[side] for both, side in zip(runs, sides, strict=True)]
            rows = {run: row for row, run in enumerate(own_runs)}
            clean = tuple(tokens for tokens, _ in own_runs)
            twins_B = np.array([rows[corrupted] for _, corrupted in runs], np.int32)

        def suffixes(rows: Sequence[Sequence[int]], fill: int = 0) -> Array:
            tails = [row[start:] for row, start in zip(rows, starts, strict=True)]
            return padded(tails, (size, suffix), fill=fill)

        def at_keys(rows: Sequence[Sequence[int]]) -> Array:
            heads = [row[:start] for row, start in zip(rows, starts, strict=True)]
            cells_BU = np.hstack(
                [padded(heads, (size, bucket.prefix), fill=-1), suffixes(rows, -1)]
            )
            cells_BU[n_real:] = -1
            return cells_BU

        def from_start(rows: Sequence[Sequence[int]]) -> list[list[int]]:
            return [[at - start for at in row] for row, start in zip(rows, starts, strict=True)]

        def cells(places: Places) -> list[tuple[int, ...]]:
            return [*map(places.cells_of, examples, map(len, clean))]

        read_at, alignment = [self.metric.positions(example) for example in examples], None
        if self.is_aligned:
            partners = [*map(partners_of, examples, map(len, clean))]
            other_read_at = [
                [row[at] for at in ats] for row, ats in zip(partners, read_at, strict=True)
            ]
            alignment = Alignment(
                suffixes(from_start(partners)),
                padded(from_start(other_read_at), (size, self.widths[0])),
                self.places and at_keys([*map(of_partners, cells(self.places), partners)]),
            )
        return PairBatch(
            packing.pack(prefixes, (bucket.prefix_rows, size, bucket.prefix)),
            suffixes(clean),
            suffixes(corrupted),
            padded(from_start(read_at), (size, self.widths[0])),
            targets._replace(valid=targets.valid & (np.arange(size)[:, None] < n_real)),
            alignment,
            self.places and at_keys(cells(self.places)),
            self.groups and at_keys([*map(self.groups.of_tokens, examples, map(len, clean))]),
            twins_B,
            Unpadded.of(lengths, suffix, bucket.packed_rows) if bucket.packed_rows else None,
        )

    def batches(self, buckets: Sequence[Bucket]) -> Iterator[tuple[list[int], PairBatch]]:
        """Each batch's indices and arrays, made when they are needed."""
        return ((each, self.batch(bucket, each)) for bucket in buckets for each in bucket.batches)


def partners_of(example: Example, length: int) -> list[int]:
    """The partner of each of the `length` tokens of the clean run: the prompt, then any answer."""
    count, shift = len(example.clean), len(example.corrupted) - len(example.clean)
    if shift and not example.partners:
        raise InputError(
            f"The prompts in row {example.row} differ in length, and have no partners. Make the "
            'task with `load_task`, and align="end" or align="spans".'
        )
    return [*(example.partners or range(count)), *range(count + shift, length + shift)]


def _by_length(members: Sequence[int], lengths: Sequence[int], cost: float) -> list[list[int]]:
    buckets = batching.length_buckets([lengths[index] for index in members], cost)
    return [[members[place] for place in places] for places in buckets]


def _fewest_rows(
    prefixes: dict[int, Tokens], most: int, replicas: int
) -> tuple[int, list[list[int]]]:
    """The rows of the fullest batch, to which all are padded, and the batches.

    Either alike prefixes go together and share rows, or long ones go with short ones.
    """
    alike = batching.even_batches(sorted(prefixes, key=prefixes.__getitem__), most, replicas)
    if not any(prefixes.values()):
        return 0, alike
    level = batching.level_batches({i: [len(tokens)] for i, tokens in prefixes.items()}, len(alike))

    def fullest(batches: list[list[int]]) -> int:
        return max(packing.count_rows([prefixes[index] for index in batch]) for batch in batches)

    return min((fullest(alike), alike), (fullest(level), level), key=lambda each: each[0])
