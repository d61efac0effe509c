"""The metric of many circuits on every example, where each pass reuses the last one's layers."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from circuitjax.errors import InputError
from circuitjax.hardware import devices, sharding, threads, tuning
from circuitjax.models.model import hardware_of
from circuitjax.passes.loop import Driver, Loop, State, Step
from circuitjax.passes.masked import BatchMetric, Masked
from circuitjax.passes.pairs import Bucket
from circuitjax.passes.patcher import Patcher
from circuitjax.tasks.task import check_finite

# A sweep's masks are sent to the devices once for all batches, if they take no more than this.
_RESIDENT_MASK_BYTES = 2**28


def sweep(
    name: str,
    patcher: Patcher,
    mask: Callable[[int], np.ndarray],
    count: int,
    wanted_MB: np.ndarray | None = None,
    *,
    finals: bool = False,
) -> Loop:
    """Ends with `values` [masks, examples], the metric under `mask(0)` to `mask(count - 1)`.

    Each pass starts from the first layer at which its mask differs from the one before. Given
    `wanted_MB`, which may leave out the last examples, only those values are found, and the others
    are NaN. With `finals`, it also gives the stream [masks, examples, D] where the answer starts.
    """
    parts, examples, config = patcher.parts, patcher.pairs.examples, patcher.model.config
    layers_E, mesh = parts.first_layers, sharding.mesh_of(patcher.model.transformer)
    places = patcher.pairs.places
    # `effects` subtracts the full circuit's values, so they must round as the others do.
    is_full_intact = wanted_MB is not None and not (places and places.has_gaps)
    wanted_MB = np.ones((count, len(examples)), bool) if wanted_MB is None else wanted_MB

    @functools.lru_cache(maxsize=count if count * parts.size <= _RESIDENT_MASK_BYTES else 0)
    def on_devices(number: int) -> jax.Array:
        return sharding.replicate(mesh, mask(number)[None])

    @functools.cache
    def first_changed(number: int, before: int) -> np.int32:
        return np.int32(layers_E[mask(number) != mask(before)].min(initial=config.n_layers))

    def job(left_MB: np.ndarray, indices: list[int], bucket: Bucket) -> Iterator[tuple[Any, Any]]:
        numbers = np.flatnonzero(left_MB[:, indices].any(1)).tolist()
        masked, metric = patcher.prepare_again(indices, patcher.pairs.batch(bucket, indices))

        def found(values_B: jax.Array, final_BD: jax.Array | None) -> State:
            return {"values": values_B} | ({"finals": final_BD} if finals else {})

        streams, before = _start(masked), None
        for number in numbers:
            if is_full_intact and mask(number).all():
                yield (number, indices), found(metric.intact, metric.final)
                continue
            first = np.int32(0) if before is None else first_changed(number, before)
            streams, *outputs = _rerun(masked, metric, streams, on_devices(number), first)
            yield (number, indices), found(*outputs)
            before = number

    def steps(saved: State | None) -> Iterator[Step]:
        state = saved or {"values": np.full(wanted_MB.shape, np.nan, np.float32)}
        if finals:
            state.setdefault("finals", np.zeros((*wanted_MB.shape, config.d_model), np.float32))
        left_MB = np.zeros((count, len(examples)), bool)
        left_MB[:, : wanted_MB.shape[1]] = wanted_MB & np.isnan(state["values"])
        yield Step(done := int(wanted_MB.sum() - left_MB.sum()), state.copy)
        batches = ((each, bucket) for bucket in patcher.plan.buckets for each in bucket.batches)
        jobs = (job(left_MB, *each) for each in batches if left_MB[:, each[0]].any())
        for (number, indices), found in threads.fetched(jobs, hardware_of(patcher.model)):
            for entry, padded_B in found.items():
                state[entry][number, indices] = padded_B[: len(indices)]
            is_finite_B = np.isfinite(state["values"][number, indices])
            check_finite([examples[i] for i in indices], is_finite_B, "The metric is")
            done += int(left_MB[number, indices].sum())
            yield Step(done, state.copy)

    return Loop(name, "circuits", int(wanted_MB.sum()), " evaluations", steps)


def effects(
    name: str, patcher: Patcher, removed: Sequence[np.ndarray], driver: Driver
) -> np.ndarray:
    """The change in the metric [examples, sets] when each set of entries alone is removed.

    It is signed so that a helpful set is negative. The sets should rise by layer: they are run from
    the last one down, so that each pass takes the layers below its set from the pass before.
    """
    sets = [np.zeros(0, int), *removed[::-1]]

    def mask(number: int) -> np.ndarray:
        keep_E = np.ones(patcher.parts.size, bool)
        keep_E[sets[number]] = False
        return keep_E

    values_MB = driver.once(name, lambda: driver.run(sweep(name, patcher, mask, len(sets))))[
        "values"
    ]
    return patcher.pairs.metric.sign * (values_MB[:0:-1] - values_MB[0]).T


def check_effects_fit(examples: int, sets: int) -> None:
    """Refuses more effects than the host can hold, with the copies that saving them makes."""
    needed, memory = 4 * 4 * examples * sets, devices.host_memory()
    if needed > 0.85 * memory:
        raise InputError(
            f"Patching {sets:,} parts on each of {examples:,} examples needs {needed / 1e9:.1f} GB "
            f"for the results, and the machine has {memory / 1e9:.1f} GB. Use fewer of either."
        )


@jax.jit
def _start(masked: Masked) -> Any:
    return masked.start()


@functools.partial(tuning.jit, donate_argnames="state")
def _rerun(
    masked: Masked, metric: BatchMetric, state: Any, keep_1E: jax.Array, first: jax.Array
) -> tuple[Any, jax.Array, jax.Array]:
    state, final_BAD = masked.rerun(state, keep_1E, first)
    return state, metric.values(masked.logits(final_BAD)), final_BAD[:, 0]
