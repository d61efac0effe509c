"""Which sets are ablated, and on which tasks."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from circuitjax.studies.reuse import sets
from circuitjax.studies.reuse.circuits import Circuits, kinds_of
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.studies.reuse.structure import partition


@dataclasses.dataclass(frozen=True)
class Mask:
    """The components to ablate, as packed bits. Equal masks have equal keys."""

    key: str
    level: str
    size: int
    bits: bytes = dataclasses.field(repr=False)

    @classmethod
    def of(cls, ablated_N: np.ndarray, level: str) -> "Mask":
        """Packs a mask. One that ablates nothing is `INTACT`, whatever its level."""
        if not ablated_N.any():
            return INTACT
        bits = np.packbits(ablated_N).tobytes()
        key = hashlib.sha256(level.encode() + bits).hexdigest()[:32]
        return cls(key, level, int(np.count_nonzero(ablated_N)), bits)

    def keep(self, components: int) -> np.ndarray:
        """True where a component is left intact, [N]."""
        packed = np.frombuffer(self.bits.ljust(math.ceil(components / 8), b"\0"), np.uint8)
        return np.unpackbits(packed, count=components) == 0


INTACT = Mask("intact", "node", 0, b"")


class Group(NamedTuple):
    """Names a set: one task's (`other` is empty), or a part of two tasks'."""

    circuits: str
    top_k: float
    threshold: float
    task: str
    other: str
    group: str


@dataclasses.dataclass(frozen=True)
class Cut:
    """The ablation of a set (one mask) or of its controls (one for each draw).

    Attributes:
      size: Of the set, which sufficiency keeps and the other parts remove.
      reused: How many members of the set each control holds, for want of others.
      everywhere: Whether it is evaluated on every task, or only on its own.
    """

    masks: tuple[Mask, ...]
    size: int
    everywhere: bool
    reused: int = 0


Plan = dict[Group, Cut]


def make_plan(kinds: Sequence[Circuits], settings: ReuseSettings) -> Plan:
    """Every ablation of the chosen parts."""
    plan = {}
    grid = itertools.product(kinds, settings.ablation_top_k, settings.ablation_thresholds)
    for circuits, top_k, threshold in grid:
        for task, other, group, cut in _cuts(circuits, circuits.shared(top_k, threshold), settings):
            plan[Group(circuits.kind, top_k, threshold, task, other, group)] = cut
    return plan


def masks_for(plan: Plan, task: str) -> list[Mask]:
    """The distinct masks to evaluate on a task, by level and then by their first ablation."""
    masks = {
        mask.key: mask
        for group, cut in plan.items()
        if cut.everywhere or group.task == task
        for mask in cut.masks
    }
    return sorted(masks.values(), key=lambda mask: (mask.level, mask.bits), reverse=True)


def most_masks(settings: ReuseSettings, tasks: int) -> int:
    """How many masks a task needs if no two are equal, besides the intact model."""
    draws, parts, pairs = settings.num_controls, settings.parts, math.comb(tasks, 2)
    shared = tasks if "cross_task" in parts and tasks > 1 else int("necessity" in parts)
    each = shared + draws * ("necessity" in parts) + (1 + draws) * ("sufficiency" in parts)
    each += pairs * (3 + draws) * ("selective" in parts)
    cells = len(settings.ablation_top_k) * len(settings.ablation_thresholds)
    return each * cells * len(kinds_of(settings))


def _cuts(
    circuits: Circuits, shared: dict[str, np.ndarray], settings: ReuseSettings
) -> Iterator[tuple[str, str, str, Cut]]:
    def cut(
        members_N: np.ndarray,
        *,
        control: bool = False,
        keep: bool = False,
        everywhere: bool = False,
    ) -> Cut:
        chosen, reused = [members_N], 0
        if control:
            draws = range(settings.num_controls)
            chosen = [
                sets.draw_control(members_N, circuits.is_mlp, settings.seed, i) for i in draws
            ]
            reused = int(np.count_nonzero(chosen[0] & members_N))
        masks = tuple(Mask.of(~each if keep else each, circuits.level) for each in chosen)
        return Cut(masks, int(np.count_nonzero(members_N)), everywhere, reused)

    crossed = "cross_task" in settings.parts and len(shared) > 1
    for task, shared_N in shared.items():
        if crossed or "necessity" in settings.parts:
            yield task, "", "shared", cut(shared_N, everywhere=crossed)
        if "necessity" in settings.parts:
            yield task, "", "control", cut(shared_N, control=True)
        if "sufficiency" in settings.parts:
            yield task, "", "shared_kept", cut(shared_N, keep=True)
            yield task, "", "control_kept", cut(shared_N, control=True, keep=True)
    if "selective" not in settings.parts:
        return
    for task, other in itertools.combinations(shared, 2):
        groups = partition(shared[task], shared[other])
        cuts = {name: cut(members_N, everywhere=True) for name, members_N in groups.items()}
        cuts["core_control"] = cut(groups["core"], control=True, everywhere=True)
        mirrored = cuts | {"task_only": cuts["other_only"], "other_only": cuts["task_only"]}
        for name in cuts:
            yield task, other, name, cuts[name]
            yield other, task, name, mirrored[name]
