"""Sweeps of masks on a whole prefix tree, which gives every label's probability in one pass."""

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
from circuitjax.models.model import hardware_of
from circuitjax.parts.config import Config
from circuitjax.parts.sublayers import mlp_of
from circuitjax.passes import batching, packing, tree_kernels
from circuitjax.passes.labels import GROUP, LabelBatch, LabelBatcher
from circuitjax.passes.loop import Loop, State, Step
from circuitjax.passes.patcher import Patcher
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
class TreeSweep:
    """A patcher's examples, each continued by all its labels, in batches that are prefix trees."""

    patcher: Patcher

    @functools.cached_property
    def batcher(self) -> LabelBatcher:
        pairs, is_paired = self.patcher.pairs, self.patcher.ablation == "counterfactual"
        assert pairs.metric.reads_answer and not pairs.steering
        return LabelBatcher(pairs.examples, pairs.metric, is_paired, pairs.places, pairs.groups)

    @functools.cached_property
    def plan(self) -> list[SweepBucket]:
        """Each bucket's batches. One that would not fit in memory is refused."""
        planner, batcher, asked = self.patcher.planner, self.batcher, self.patcher.batch_size
        hardware, buckets = planner.hardware, []
        by_row = batcher.paired or batcher.groups is not None  # Each row has its own replacements.
        sites = ("resid", "z", mlp_of(planner.model.config).units) if by_row else ("resid",)
        for members in batcher.buckets():
            length = max(map(batcher.length, members))
            rows_each, sequences_each, reads_each = np.divide(batcher.sizes(members), len(members))
            rows, padded = max(length, rows_each), length * max(1, sequences_each)
            attention = planner.layer(padded, length) - planner.layer(padded, 0)
            work = planner.layer(rows, 0) + attention + planner.features(rows)
            memory = planner.fit(
                f"ablations and prompts of {length} tokens",
                1.5 * hardware.tuning.batch_rows / rows_each,
                planner.recorded(rows, sites) + 4 * (work + planner.logits(max(1, reads_each))),
                at_once=hardware.live_jobs,
                asked=asked and min(asked, len(members)),
            )
            batches = batching.even_batches(members, memory.batch, hardware.replicas)
            masks = max(1, memory.batch // (2 * len(batches[0])))
            buckets.append(
                SweepBucket(batches, masks, memory._replace(batch=masks * len(batches[0])))
            )
        return buckets

    def loop(self, keep_ME: np.ndarray) -> Loop:
        """The sweep of boolean masks. It ends with the fields of `Outcomes`, and cannot resume.

        Distinct masks run in lexical order, so that each shares many lower layers with the last.
        """
        model, pairs = self.patcher.model, self.patcher.pairs
        masks_MPE = keep_ME.reshape(len(keep_ME), -1, self.patcher.parts.per_place)
        first, original = distinct_rows(~masks_MPE.swapaxes(1, 2))
        examples, masks_MPE = pairs.examples, masks_MPE[first]
        if places := pairs.places:
            masks_MPE = places.by_cell(masks_MPE.swapaxes(0, 1).view(np.uint8)).swapaxes(0, 1) > 0
        shape, mesh = (len(first), len(examples)), sharding.mesh_of(model.transformer)
        results = {name: np.empty(shape, dtype) for name, dtype in _OUTCOMES.items()}

        def outcomes() -> State:
            check_finite(examples, np.isfinite(results["metric"]).all(0), "The metric is")
            return {name: result_MB[original] for name, result_MB in results.items()}

        def steps(_: State | None) -> Iterator[Step]:
            yield Step(done := 0, outcomes)
            calls = threads.fetched(self._jobs(masks_MPE), hardware_of(model))
            for (masks, batches), outputs in calls:
                for indices, found in zip(batches, sharding.gather(mesh, outputs), strict=False):
                    for result_MB, found_MB in zip(results.values(), found, strict=True):
                        result_MB[np.ix_(masks, indices)] = found_MB[: len(masks), : len(indices)]
                    done += len(masks) * len(indices)
                yield Step(done * len(original) // len(first), outcomes)

        return Loop(None, "ablations", len(original) * len(examples), " evaluations", steps)

    def _rounds(self) -> Iterator[tuple[Sequence[list[int]], list[LabelBatch], SweepBucket]]:
        """The indices and arrays of batches that run at once, one on each replica."""
        replicas = hardware_of(self.patcher.model).replicas
        for bucket in self.plan:
            arrays = self.batcher.batches(bucket.batches)
            for batches in batching.chunks(bucket.batches, replicas):
                yield batches, [next(arrays)[1] for _ in batches], bucket

    def _jobs(self, masks_MPE: np.ndarray) -> Iterator[Iterator[_Call]]:
        """For each round of batches, one job for each host thread, with a chunk of the masks."""
        patcher, parts, net = self.patcher, self.patcher.parts.whole, self.patcher.model.transformer
        mesh, layers_E, swapper = sharding.mesh_of(net), parts.first_layers, patcher.shared
        constants = {site: x for site, x in (patcher.constants or {}).items() if site != "token"}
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
            kernel = functools.partial(
                tree_kernels.ablate_batch, parts=parts, metric=patcher.pairs.metric
            )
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
                replacements = tree_kernels.record(net, rows, batch.partners, parts=parts)
            elif self.batcher.groups:
                groups = (each.packed.tokens[:, GROUP] for each in arrays)
                by_row = [{site: x[:, at_N] for site, x in constants.items()} for at_N in groups]
                replacements = sharding.scatter(mesh, by_row)
            calls = batching.chunks(range(len(masks_MPE)), bucket.masks_per_call)
            calls_each = max(1, math.ceil(len(calls) / hardware_of(patcher.model).host_threads))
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
