"""Ablation sweeps: a stack of masks over nodes, neurons or features, evaluated on every example."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from circuitjax.hardware import sharding, threads
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.models import cost
from circuitjax.models.dictionaries import load
from circuitjax.models.model import Model, hardware_of
from circuitjax.parts.config import Config
from circuitjax.parts.features import Features
from circuitjax.parts.kinds import Parts
from circuitjax.passes import ablation, batching, means, packing
from circuitjax.passes.features import Swapper
from circuitjax.passes.labels import GROUP, LabelBatch, LabelBatcher
from circuitjax.passes.loop import Loop, State, Step
from circuitjax.passes.pairs import Pairs
from circuitjax.tasks.metrics import built_in
from circuitjax.tasks.task import Example, check_finite

# One call's masks and each replica's examples, and their padded outcomes on the devices.
_Call = tuple[tuple[Sequence[int], Sequence[list[int]]], tuple[jax.Array, ...]]

_OUTCOMES = {"metric": np.float32, "top_token": bool, "best_label": bool}


class SweepBucket(NamedTuple):
    """Batches of one shape, each a list of indices into the examples."""

    batches: list[list[int]]
    masks_per_call: int
    memory: MemoryEstimate


@dataclasses.dataclass(frozen=True)
class Ablator:
    """Runs examples under any masks. Its plan and its means are made once, for all of them.

    With `dictionaries`, the masks are over their features.
    """

    model: Model
    pairs: Pairs
    ablation: str
    batch_size: int | None = None
    dictionaries: Sequence[load.Dictionary] = ()
    _constants: dict[Parts, State] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "pairs", self.pairs.under(self.ablation))

    @functools.cached_property
    def batcher(self) -> LabelBatcher:
        is_paired = self.ablation == "counterfactual"
        pairs = self.pairs
        return LabelBatcher(pairs.examples, pairs.metric, is_paired, pairs.places, pairs.groups)

    @functools.cached_property
    def plan(self) -> list[SweepBucket]:
        """Each bucket's batches. One that would not fit in memory is refused."""
        config, hardware, batcher = self.model.config, hardware_of(self.model), self.batcher
        by_row = batcher.paired or batcher.groups is not None  # Each row has its own replacements.
        width = 2 * config.d_model + config.d_mlp if by_row else config.d_model
        buckets, weights = [], cost.weight_bytes(config, self.model.dtype, hardware.shards)
        for members in batcher.buckets():
            length = max(map(batcher.length, members))
            rows_each, sequences_each, reads_each = np.divide(batcher.sizes(members), len(members))
            floats = max(length, rows_each) * (config.n_layers * width + 4 * config.d_mlp)
            floats += 4 * max(length, rows_each) * load.widest(self.dictionaries)
            floats += 4 * config.n_heads * length**2 * max(1, sequences_each)
            floats += 4 * config.vocab_size * max(1, reads_each)
            wanted = MemoryEstimate(
                f"ablations and prompts of {length} tokens",
                int(1.5 * hardware.tuning.batch_rows / rows_each),
                weights + load.weight_bytes(self.dictionaries),
                hardware.host_threads * cost.layer_bytes(config, hardware.shards),
                hardware.host_threads * 4.0 * floats,
            )
            memory = hardware.fit(wanted, self.batch_size and min(self.batch_size, len(members)))
            batches = batching.even_batches(members, memory.batch, hardware.replicas)
            masks = max(1, memory.batch // (2 * len(batches[0])))
            buckets.append(
                SweepBucket(batches, masks, memory._replace(batch=masks * len(batches[0])))
            )
        return buckets

    def loop(self, parts: Parts, keep_ME: np.ndarray) -> Loop:
        """The sweep of boolean masks. It ends with the fields of `Outcomes`, and cannot resume.

        Distinct masks run in lexical order, so that each shares many lower layers with the last.
        """
        masks_MPE = keep_ME.reshape(len(keep_ME), -1, parts.per_place)
        first, original = distinct_rows(~masks_MPE.swapaxes(1, 2))
        examples, masks_MPE, parts = self.pairs.examples, masks_MPE[first], parts.whole
        if places := self.pairs.places:
            masks_MPE = places.by_cell(masks_MPE.swapaxes(0, 1).view(np.uint8)).swapaxes(0, 1) > 0
        shape, mesh = (len(first), len(examples)), sharding.mesh_of(self.model.transformer)
        results = {name: np.empty(shape, dtype) for name, dtype in _OUTCOMES.items()}

        def outcomes() -> State:
            check_finite(examples, np.isfinite(results["metric"]).all(0), "The metric is")
            return {name: result_MB[original] for name, result_MB in results.items()}

        def steps(_: State | None) -> Iterator[Step]:
            yield Step(done := 0, outcomes)
            calls = threads.fetched(self._jobs(parts, masks_MPE), hardware_of(self.model))
            for (masks, batches), outputs in calls:
                for indices, found in zip(batches, sharding.gather(mesh, outputs), strict=False):
                    for result_MB, found_MB in zip(results.values(), found, strict=True):
                        result_MB[np.ix_(masks, indices)] = found_MB[: len(masks), : len(indices)]
                    done += len(masks) * len(indices)
                yield Step(done * len(original) // len(first), outcomes)

        return Loop(None, "ablations", len(original) * len(examples), " evaluations", steps)

    def constants(self, parts: Parts) -> State:
        """What ablated parts carry: zeros [L, 1, ...], or means [L, groups, ...]."""
        if parts not in self._constants:
            found = means.constants(self.model, self.pairs, parts, self._fewest_examples)
            self._constants[parts] = {site: found[site] for site in parts.sites}
        return self._constants[parts]

    @property
    def _fewest_examples(self) -> int:
        """A batch of this many fits, whatever their lengths."""
        return min(len(bucket.batches[0]) for bucket in self.plan)

    @functools.cached_property
    def _swapper(self) -> Swapper:
        parts = load.features_of(self.model, self.dictionaries)
        problem = self.model, parts, self.dictionaries, self.pairs, self.ablation
        return Swapper.of(*problem, self._fewest_examples)

    def _rounds(self) -> Iterator[tuple[Sequence[list[int]], list[LabelBatch], SweepBucket]]:
        """The indices and arrays of batches that run at once, one on each replica."""
        for bucket in self.plan:
            arrays = self.batcher.batches(bucket.batches)
            for batches in batching.chunks(bucket.batches, hardware_of(self.model).replicas):
                yield batches, [next(arrays)[1] for _ in batches], bucket

    def _jobs(self, parts: Parts, masks_MPE: np.ndarray) -> Iterator[Iterator[_Call]]:
        """For each round of batches, one job for each host thread, with a chunk of the masks."""
        net, mesh = self.model.transformer, sharding.mesh_of(self.model.transformer)
        swapper = self._swapper if isinstance(parts, Features) else None
        constants, layers_E = {} if swapper else self.constants(parts), parts.first_layers
        replacements = sharding.scatter(mesh, [constants])

        def job(
            batches: Sequence[list[int]],
            batch: LabelBatch,
            replacements: State,
            size: int,
            calls: Sequence,
        ) -> Iterator[_Call]:
            rows = len(batch.packed.tokens) // mesh.shape[sharding.REPLICAS]
            streams = sharding.zeros(mesh, (net.config.n_layers, size, rows, net.config.d_model))
            kernel = functools.partial(ablation.ablate_batch, parts=parts, metric=self.pairs.metric)
            before_MPE = None
            for masks in calls:
                keep_MPE = masks_MPE[np.pad(masks, (0, size - len(masks)), mode="edge")]
                is_new = before_MPE is None
                start = 0 if is_new else layers_E[(keep_MPE != before_MPE).any((0, 1)).argmax()]
                streams, outcomes = kernel(
                    net, batch, replacements, keep_MPE, streams, np.int32(start), swapper
                )
                before_MPE = keep_MPE
                yield (masks, batches), outcomes

        for batches, arrays, bucket in self._rounds():
            batch = sharding.scatter(mesh, arrays)
            if self.batcher.paired:
                rows = batch.corrupted or batch.packed
                replacements = ablation.record(net, rows, batch.partners, parts=parts)
            elif self.batcher.groups:
                groups = (each.packed.tokens[:, GROUP] for each in arrays)
                by_row = [{site: x[:, at_N] for site, x in constants.items()} for at_N in groups]
                replacements = sharding.scatter(mesh, by_row)
            calls = batching.chunks(range(len(masks_MPE)), bucket.masks_per_call)
            calls_each = max(1, math.ceil(len(calls) / hardware_of(self.model).host_threads))
            for chunk in batching.chunks(calls, calls_each):
                yield job(batches, batch, replacements, bucket.masks_per_call, chunk)


def sweep_flops(config: Config, examples: Sequence[Example]) -> float:
    """The arithmetic of one mask that ablates something in the first layer."""
    batcher = LabelBatcher(examples, built_in("logit_diff"))
    rows = packing.count_rows(batcher.sequences(range(len(examples))))
    reads = sum(len(example.correct) for example in examples)
    return (
        cost.forward_flops(config, rows, reads) + 2.0 * reads * config.vocab_size * config.d_model
    )


def distinct_rows(rows: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Where each distinct row of booleans first is, in lexical order, and each row's place."""
    keys = np.array([np.packbits(row).tobytes() for row in rows], object)
    return np.unique(keys, return_index=True, return_inverse=True)[1:]
