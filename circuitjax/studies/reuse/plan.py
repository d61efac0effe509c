"""Which sets are ablated, and on which tasks."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from circuitjax.studies.reuse import sets
from circuitjax.studies.reuse.circuits import Circuits
from circuitjax.studies.reuse.kinds import Kind
from circuitjax.studies.reuse.settings import HELD_OUT_PARTS, ReuseSettings


@dataclasses.dataclass(frozen=True)
class AblatedSet:
    """The components to ablate, as packed bits. Equal masks have equal keys."""

    key: str
    level: str
    bits: bytes = dataclasses.field(repr=False)

    @classmethod
    def of(cls, ablated_E: np.ndarray, level: str) -> "AblatedSet":
        """Packs a mask. One that ablates nothing is `INTACT`, whatever its level."""
        if not ablated_E.any():
            return INTACT
        bits = np.packbits(ablated_E).tobytes()
        key = hashlib.sha256(level.encode() + bits).hexdigest()[:32]
        return cls(key, level, bits)

    def keep(self, components: int) -> np.ndarray:
        """True where a component is left intact, [E]."""
        packed = np.frombuffer(self.bits.ljust(math.ceil(components / 8), b"\0"), np.uint8)
        return np.unpackbits(packed, count=components) == 0


INTACT = AblatedSet("intact", "node", b"")


class Group(NamedTuple):
    """Names a set: one task's shared set (`other` is empty), or a part of two tasks' sets."""

    circuits: str
    top_k: float
    threshold: float
    task: str
    other: str
    group: str


@dataclasses.dataclass(frozen=True)
class Ablation:
    """The ablation of a set (one mask) or of its controls (one for each draw).

    Attributes:
      size: The size of the set, which sufficiency keeps and the other parts remove.
      reused: How many members of the set each control holds, because too few others exist.
      everywhere: Whether it is evaluated on every task, or only on its own.
    """

    masks: tuple[AblatedSet, ...]
    size: int
    everywhere: bool
    reused: int = 0


Ablations = dict[Group, Ablation]


def make_plan(kinds: Sequence[Circuits], settings: ReuseSettings) -> Ablations:
    """Every ablation of the chosen parts."""
    plan: Ablations = {}
    grid = itertools.product(kinds, settings.ablation_top_k, settings.ablation_thresholds)
    for circuits, top_k, threshold in grid:
        if circuits.kind.name != "unrelated":
            plan.update(_ablations(circuits, top_k, threshold, settings))
    return plan


def masks_for(plan: Ablations, task: str) -> list[AblatedSet]:
    """The distinct masks to evaluate on a task, by level and then by their first ablation."""
    masks = {
        mask.key: mask
        for group, ablation in plan.items()
        if ablation.everywhere or group.task == task
        for mask in ablation.masks
    }
    return sorted(masks.values(), key=lambda mask: (mask.level, mask.bits), reverse=True)


def most_masks(settings: ReuseSettings, kinds: Sequence[Kind], tasks: int) -> int:
    """How many masks a task needs if no two are equal, with that of the intact model."""
    if not set(settings.parts) & set(HELD_OUT_PARTS):
        return 0
    draws, parts, pairs = settings.num_controls, settings.parts, math.comb(tasks, 2)
    within = (1 + draws) * len({"necessity", "sufficiency"} & set(parts))
    across = pairs * (3 + draws) if "selective" in parts else 0
    if "cross_task" in parts and tasks > 1:
        across += tasks - ("necessity" in parts)
    ablated = [kind for kind in kinds if kind.name != "unrelated"]
    each = sum(within + (across if kind.crosses_tasks else 0) for kind in ablated)
    return 1 + each * len(settings.ablation_top_k) * len(settings.ablation_thresholds)


def _ablations(
    circuits: Circuits, top_k: float, threshold: float, settings: ReuseSettings
) -> Iterator[tuple[Group, Ablation]]:
    """The ablations of one kind of circuit at one K and P."""
    kind = circuits.kind

    def ablate(
        members_E: np.ndarray, control_on: str = "", keep: bool = False, everywhere: bool = False
    ) -> Ablation:
        """With `control_on`, the name of a task, it ablates the set's controls instead."""
        chosen, reused = [members_E], 0
        if control_on:
            draw = functools.partial(sets.draw_control, members_E, kind.pools, settings.seed)
            activity_E = circuits.activity.get(control_on)
            chosen = [draw(index, activity_E) for index in range(settings.num_controls)]
            reused = int(np.count_nonzero(chosen[0] & members_E))
        removed = (~(each | kind.is_error) if keep else each for each in chosen)
        masks = tuple(AblatedSet.of(each, kind.level) for each in removed)
        return Ablation(masks, int(np.count_nonzero(members_E)), everywhere, reused)

    group = functools.partial(Group, kind.name, top_k, threshold)
    shared = circuits.shared(top_k, threshold)
    crossed = "cross_task" in settings.parts and len(shared) > 1 and kind.crosses_tasks
    for task, shared_E in shared.items():
        if crossed or "necessity" in settings.parts:
            yield group(task, "", "shared"), ablate(shared_E, everywhere=crossed)
        if "necessity" in settings.parts:
            yield group(task, "", "control"), ablate(shared_E, task)
        if "sufficiency" in settings.parts:
            yield group(task, "", "shared_kept"), ablate(shared_E, keep=True)
            yield group(task, "", "control_kept"), ablate(shared_E, task, keep=True)
    if "selective" not in settings.parts or not kind.crosses_tasks:
        return
    for task, other in itertools.combinations(shared, 2):
        parts = sets.partition(shared[task], shared[other])
        found = {name: ablate(members_E, everywhere=True) for name, members_E in parts.items()}
        found["core_control"] = ablate(parts["core"], task, everywhere=True)
        mirrored = found | {"task_only": found["other_only"], "other_only": found["task_only"]}
        for name in found:
            yield group(task, other, name), found[name]
            yield group(other, task, name), mirrored[name]
