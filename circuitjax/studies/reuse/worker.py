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
from circuitjax.studies.reuse.plan import AblatedSet, most_masks
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.studies.reuse.store import TaskStore
from circuitjax.studies.reuse.unrelated import unrelated_pairs
from circuitjax.tasks.task import Task

# Outcomes are saved after about a minute of work, and within these numbers of masks.
_MASKS_PER_SAVE = 16, 256

Stores = Mapping[str, TaskStore]


class Worker:
    """Plans a scorer and a sweep, of the held-out examples, for each task and level.

    Attributes:
      held_out: Those examples, for each task that has any.
      most_masks: The most masks that a task can need.
    """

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
        self.held_out = {name: task.held_out for name, task in tasks.items() if task.held_out}
        self.most_masks = most_masks(settings, kinds, len(tasks))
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

    def arithmetic(self) -> dict[str, float]:
        """The FLOPs of scoring, and of the most masks on each task."""
        masks = self.most_masks * sum(map(self._mask_flops, self.held_out))
        scoring = sum(scorer.flops() for scorer in self._scorers.values())
        return {"scoring": scoring, f"at most {self.most_masks:,} masks a task": masks}

    def score(self, stores: Stores, progress: bool) -> None:
        """Scores every example, after it has said how much work there is."""
        missing = {
            (name, level): scorer
            for (name, level), scorer in self._scorers.items()
            if stores[name].scores(level) is None
        }
        if count := sum(len(each.pairs.examples) for each in missing.values()):
            announce(f"Scoring {count:,} examples.", progress)
        if count := self.most_masks * sum(map(len, self.held_out.values())):
            what = f"{count:,} evaluations of one example under one mask"
            announce(f"Ablations take at most {what} ({self.most_masks:,} masks a task).", progress)
        for (name, level), scorer in missing.items():
            stores[name].add_scores(level, functools.partial(_attribute, scorer))

    def sweep(self, stores: Stores, masks: Mapping[str, list[AblatedSet]], progress: bool) -> None:
        """Evaluates each task's masks on its held-out examples."""
        missing = {
            name: [mask for mask in wanted if mask.key not in stores[name].outcomes]
            for name, wanted in masks.items()
        }
        total = sum(len(each) * len(self.held_out[name]) for name, each in missing.items())
        with progress_bar(total, "ablations", " evaluations", show=progress) as bar:
            for name in missing:
                minute_flops = hardware_of(self._model).tuning.minute_flops
                size = int(np.clip(minute_flops / self._mask_flops(name), *_MASKS_PER_SAVE))
                for level, alike in itertools.groupby(missing[name], lambda mask: mask.level):
                    sweep, parts = self._sweeps[name, level], self._kinds[level].parts
                    for chunk in batching.chunks(list(alike), size):
                        keep_ME = np.stack([mask.keep(parts.size) for mask in chunk])
                        outcomes = _ablate(sweep, keep_ME, bar)
                        stores[name].add_outcomes([mask.key for mask in chunk], outcomes)

    def _mask_flops(self, name: str) -> float:
        return sweep_flops(self._model.config, self.held_out[name])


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
