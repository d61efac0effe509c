"""Examples as packed batches for evaluation, and how their logits are judged."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.models.tokenizer import Tokens
from circuitjax.passes import batching, packing
from circuitjax.passes.pairs import partners_of
from circuitjax.tasks.groups import Groups
from circuitjax.tasks.metrics import Metric, Targets
from circuitjax.tasks.places import Places
from circuitjax.tasks.task import Example
from circuitjax.tasks.tokens import Array, padded

# A sequence as it is packed, with some numbers for each position.
Fed = tuple[tuple[int, ...], ...]
CLEAN, REPLACING, CELL, GROUP = range(4)


class LabelBatch(NamedTuple):
    """Each prompt, continued by each of its labels. C counts labels, the correct one first."""

    packed: packing.Packed  # Its tokens are [N, 4]: see `LabelBatcher.sequence`.
    read_rows: Array  # [reads]: the rows whose logits are needed.
    label_reads: Array  # [B, C, A]: the read that predicts each token of each label.
    label_tokens: Array  # [B, C, A], padded with -1.
    metric_reads: Array  # [B, A]
    targets: Targets
    has_sets: Array  # [B]
    corrupted: packing.Packed | None = None  # For aligned pairs, the corrupted runs' own tree.
    partners: Array = None  # [N]: each row's partner in that tree.


@dataclasses.dataclass(frozen=True)
class LabelBatcher:
    """Packs examples with their labels. With `paired`, both prompts must agree to share a row."""

    examples: Sequence[Example]
    metric: Metric
    paired: bool = False
    places: Places | None = None
    groups: Groups | None = None
    _starts: dict[Tokens, int] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def is_aligned(self) -> bool:
        return self.paired and any(example.partners for example in self.examples)

    def sequence(self, index: int, label: Tokens) -> Fed:
        """What is fed so that every token of `label` is predicted. Equal starts share their rows.

        A position has its clean token, the replacing run's token, its cell and its group. For
        aligned pairs, a number for the corrupted run up to its partner takes the second place.
        """
        example = self.examples[index]
        clean = example.clean + label[:-1]
        other = example.corrupted + label[:-1] if self.paired else clean
        if self.is_aligned:
            starts = (other[: partner + 1] for partner in partners_of(example, len(clean)))
            other = tuple(self._starts.setdefault(each, len(self._starts)) for each in starts)
        cells = self.places.cells_of(example, len(clean)) if self.places else (0,) * len(clean)
        groups = self.groups.of_tokens(example, len(clean)) if self.groups else (0,) * len(clean)
        return tuple(zip(clean, other, cells, groups, strict=True))

    def sequences(self, indices: Sequence[int]) -> dict[Fed, tuple[int, Tokens]]:
        """Some examples' distinct sequences, each with an example and a label that give it."""
        return {
            self.sequence(i, label): (i, label)
            for i in indices
            for label in self.examples[i].choices
        }

    def length(self, index: int) -> int:
        """The example's longest sequence."""
        example = self.examples[index]
        prompt = max(len(example.clean), len(example.corrupted) if self.paired else 0)
        return prompt + max(map(len, example.choices)) - 1

    def buckets(self) -> list[list[int]]:
        """Indices by length, longest first. Only attention is padded, so buckets are wide."""
        by_power: dict[int, list[int]] = {}
        for index in sorted(range(len(self.examples)), key=lambda i: self.examples[i].clean):
            power = max(1, math.ceil(math.log(self.length(index) / 8, 4)))
            by_power.setdefault(power, []).append(index)
        return [by_power[power] for power in sorted(by_power, reverse=True)]

    def batches(self, groups: Sequence[list[int]]) -> Iterator[tuple[list[int], LabelBatch]]:
        """One batch for each group of indices, all of one shape."""
        members = [index for group in groups for index in group]
        rows, sequences, reads = np.max([self.sizes(group) for group in groups], axis=0).tolist()
        shape = batching.round_up(rows), sequences, max(map(self.length, members))
        labels = [self.examples[index].choices for index in members]
        size = max(map(len, groups))
        label_shape = size, max(map(len, labels)), max(len(x) for each in labels for x in each)
        widths = self.metric.widths([self.examples[index] for index in members])
        for group in groups:
            yield group, self._batch(group, shape, reads, label_shape, widths)

    def sizes(self, group: Sequence[int]) -> tuple[int, int, int]:
        """The rows, the sequences and the rows of logits that some examples need together."""
        reads = {
            self.sequence(index, label[: count + 1])
            for index in group
            for label in self.examples[index].choices
            for count in range(len(label))
        }
        sequences = self.sequences(group)
        runs = [list(sequences), *([self._corrupted(sequences)] if self.is_aligned else [])]
        return max(map(packing.count_rows, runs)), len(sequences), len(reads)

    def _corrupted(self, sequences: Mapping[Fed, tuple[int, Tokens]]) -> list[Fed]:
        """The corrupted runs of those sequences, with each token where a replacing run's is."""
        runs = (self.examples[index].corrupted + label[:-1] for index, label in sequences.values())
        return [tuple((0, token) for token in tokens) for tokens in runs]

    def _batch(
        self,
        group: Sequence[int],
        shape: tuple[int, int, int],
        n_reads: int,
        label_shape: tuple[int, int, int],
        widths: tuple[int, int],
    ) -> LabelBatch:
        sequences = self.sequences(group)
        packed, corrupted, partners_N = packing.pack(list(sequences), shape), None, None
        if self.is_aligned:
            corrupted = packing.pack(self._corrupted(sequences), shape)
            partners_N = np.zeros(shape[0], np.int32)
            for slot, (fed, (index, _)) in enumerate(sequences.items()):
                partners = partners_of(self.examples[index], len(fed))
                partners_N[packed.rows[slot, : len(fed)]] = corrupted.rows[slot, partners]
        rows_of = dict(zip(sequences, packed.rows.tolist(), strict=False))
        reads: dict[int, int] = {}
        label_reads = np.zeros(label_shape, np.int32)
        label_tokens = np.full(label_shape, -1, np.int32)
        examples = [self.examples[index] for index in group]
        for slot, (index, example) in enumerate(zip(group, examples, strict=True)):
            for choice, label in enumerate(example.choices):
                rows = rows_of[self.sequence(index, label)][len(example.clean) - 1 :][: len(label)]
                label_reads[slot, choice, : len(label)] = [
                    reads.setdefault(r, len(reads)) for r in rows
                ]
                label_tokens[slot, choice, : len(label)] = label
        size = label_shape[0]
        metric_reads = [label_reads[i, 0, self.metric.span(e)] for i, e in enumerate(examples)]
        metric_reads += metric_reads[:1] * (size - len(examples))  # As the targets are padded.
        return LabelBatch(
            packed=packed,
            read_rows=padded([list(reads)], (1, n_reads))[0],
            label_reads=label_reads,
            label_tokens=label_tokens,
            metric_reads=padded(metric_reads, (size, widths[0])),
            targets=self.metric.targets(examples, size, widths),
            has_sets=padded([[bool(e.correct_set) for e in examples]], (1, size))[0] > 0,
            corrupted=corrupted,
            partners=partners_N,
        )


def judge(logits_NV: jax.Array, batch: LabelBatch) -> tuple[jax.Array, jax.Array]:
    """Whether each example is right by top token, and by best label. A tie is never right.

    Without a wrong answer every other token is a rival, so the two verdicts are the same.
    """
    top_N = logits_NV.max(-1)
    n_top_N = (logits_NV == top_N[:, None]).sum(-1)
    reads_BCA, real_BCA = batch.label_reads, batch.label_tokens >= 0
    logits_BCA = logits_NV[reads_BCA, jnp.maximum(batch.label_tokens, 0)]
    wins_BCA = (logits_BCA == top_N[reads_BCA]) & (n_top_N[reads_BCA] == 1)
    top_token_B = (wins_BCA | ~real_BCA)[:, 0].all(-1)
    logprobs_BCA = logits_BCA - jax.nn.logsumexp(logits_NV, axis=-1)[reads_BCA]
    labels_BC = jnp.where(real_BCA[..., 0], jnp.where(real_BCA, logprobs_BCA, 0).sum(-1), -jnp.inf)
    best_label_B = labels_BC[:, 0] > labels_BC[:, 1:].max(-1, initial=-jnp.inf)

    # With token sets, any member of the correct set may be on top, and the sets are the labels.
    first_B, signs_BC = reads_BCA[:, 0, 0], batch.targets.signs
    below_top_BC = logits_NV[first_B[:, None], batch.targets.members] - top_N[first_B, None]
    top_in_set_B = ((below_top_BC == 0) & (signs_BC > 0)).sum(-1) == n_top_N[first_B]
    set_wins_B = (jnp.exp(below_top_BC) * signs_BC).sum(-1) > 0
    is_top_B = jnp.where(batch.has_sets, top_in_set_B, top_token_B)
    is_best_B = jnp.where(batch.has_sets, set_wins_B, best_label_B)
    return is_top_B, jnp.where(real_BCA[:, 1:, 0].any(-1), is_best_B, is_top_B)
