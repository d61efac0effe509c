"""The part of the study that needs the model: scores and ablations that the stores lack."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import tqdm

from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods.gradients.scorer import GradientScorer
from circuitjax.methods.scorer import Scorer, scorer_for
from circuitjax.models.model import Model, hardware_of
from circuitjax.parts.kinds import Edges, Nodes
from circuitjax.passes import batching
from circuitjax.passes.loop import State
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.tree_sweep import TreeSweep, sweep_flops
from circuitjax.results import conservation
from circuitjax.results.scores import Scores
from circuitjax.runs.progress import announce, progress_bar
from circuitjax.runs.workspace import Workspace
from circuitjax.studies.reuse.kinds import Kind
from circuitjax.studies.reuse.plan import AblatedSet
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.studies.reuse.store import TaskStore
from circuitjax.studies.reuse.unrelated import unrelated_pairs
from circuitjax.tasks.task import Task

# Outcomes are saved after about a minute of work, and within these numbers of masks.
_MASKS_PER_SAVE = 16, 256

Stores = Mapping[str, TaskStore]


class Worker:
    """Plans a scorer and a sweep, of the held-out examples, for each task and level."""

    def __init__(
        self,
        model: Model,
        tasks: Mapping[str, Task],
        kinds: Sequence[Kind],
        settings: ReuseSettings,
    ) -> None:
        self._model, self._kinds = model, {kind.level: kind for kind in kinds}
        self._scorers: dict[tuple[str, str], Scorer] = {}
        self._sweeps: dict[tuple[str, str], TreeSweep] = {}
        self._held_out = {name: task.held_out for name, task in tasks.items() if task.held_out}
        size, ablation = settings.batch_size, settings.ablation
        for (name, task), kind in itertools.product(tasks.items(), self._kinds.values()):
            if kind.name == "unrelated":
                task = unrelated_pairs(model, task, settings.seed)
            pairs, parts = Pairs.of(model, task, settings.metric), kind.parts
            # Only whole nodes have edges here, so other parts have their own score in any preset.
            is_outgoing = settings.score == "outgoing" and parts == Nodes(parts.graph)
            self._scorers[name, kind.level] = scorer_for(
                model,
                pairs.placed(parts.places),
                Edges(parts.graph) if is_outgoing else parts,
                settings.scoring,
                per_example=True,
                batch_size=size,
                dictionaries=kind.dictionaries,
            )
            if task.held_out:
                held = dataclasses.replace(pairs, examples=task.held_out).placed(parts.places)
                patcher = Patcher(
                    model, held, parts, ablation, size, dictionaries=kind.dictionaries
                )
                self._sweeps[name, kind.level] = TreeSweep(patcher)

    def memory(self) -> list[MemoryEstimate]:
        """The memory of each kind of batch. One that would not fit is refused."""
        scoring = [each for scorer in self._scorers.values() for each in scorer.memory()]
        return scoring + [bucket.memory for each in self._sweeps.values() for bucket in each.plan]

    def arithmetic(self, most_masks: int) -> dict[str, float]:
        """The FLOPs of scoring, and of that many masks on each task."""
        each_mask = sum(map(self._mask_flops, self._held_out))
        scoring = sum(scorer.flops() for scorer in self._scorers.values())
        return {"scoring": scoring, f"at most {most_masks:,} masks a task": most_masks * each_mask}

    def score(self, stores: Stores, most_masks: int, progress: bool) -> None:
        """Scores every example. `most_masks` bounds the sweep that will follow, for each task."""
        missing = {
            key: each
            for key, each in self._scorers.items()
            if stores[key[0]].scores(key[1]) is None
        }
        if missing and progress:
            count = sum(len(each.pairs.examples) for each in missing.values())
            announce(f"Scoring {count:,} examples.")
            if most_masks:
                self._announce_sweep("Then at most", dict.fromkeys(self._held_out, most_masks))
        for (name, level), scorer in missing.items():
            stores[name].add_scores(level, functools.partial(_attribute, scorer))

    def sweep(
        self,
        stores: Stores,
        masks: Mapping[str, Sequence[AblatedSet]],
        progress: bool,
        *,
        forecast: bool = True,
    ) -> None:
        """Evaluates each task's masks on its held-out examples."""
        missing = {
            name: [mask for mask in wanted if mask.key not in stores[name].outcomes]
            for name, wanted in masks.items()
        }
        counts = {name: len(each) for name, each in missing.items() if each}
        if counts and forecast and progress:
            self._announce_sweep("Doing", counts)
        with progress_bar(
            self._evaluations(counts), "ablations", " evaluations", show=progress
        ) as bar:
            for name in counts:
                minute_flops = hardware_of(self._model).tuning.minute_flops
                size = int(np.clip(minute_flops / self._mask_flops(name), *_MASKS_PER_SAVE))
                for level, alike in itertools.groupby(missing[name], lambda mask: mask.level):
                    sweep, parts = self._sweeps[name, level], self._kinds[level].parts
                    for chunk in batching.chunks(list(alike), size):
                        keep_ME = np.stack([mask.keep(parts.size) for mask in chunk])
                        outcomes = _ablate(sweep, keep_ME, bar)
                        stores[name].add_outcomes([mask.key for mask in chunk], outcomes)

    def _mask_flops(self, name: str) -> float:
        return sweep_flops(self._model.config, self._held_out[name])

    def _evaluations(self, counts: Mapping[str, int]) -> int:
        return sum(count * len(self._held_out[name]) for name, count in counts.items())

    def _announce_sweep(self, verb: str, counts: Mapping[str, int]) -> None:
        what = f"{self._evaluations(counts):,} evaluations of one example under one mask"
        announce(f"{verb} {what} (up to {max(counts.values()):,} masks a task).")


def _attribute(scorer: Scorer, workspace: Workspace) -> Scores:
    """Each example's scores. A scorer of edges gives their magnitudes for each node."""
    if isinstance(scorer, GradientScorer) and isinstance(scorer.parts, Edges):
        scores = scorer.outgoing_magnitudes(workspace)
    else:
        scores = scorer.score(workspace)
    if (error_B := scores.conservation_error) is not None:
        ends, is_aligned = (scores.clean, scores.corrupted), scorer.pairs.is_aligned
        workspace.announce(conservation.finding(error_B, *ends, is_aligned=is_aligned))
    return scores


def _ablate(sweep: TreeSweep, keep_ME: np.ndarray, bar: tqdm.tqdm) -> State:
    return Workspace().run(sweep.loop(keep_ME), bar)
