"""Tables 1 and 11 of Chen et al.: do circuits keep the output, and do skills' overlap?"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from circuitjax.api.prune import check_searchable
from circuitjax.errors import InputError
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.intervals import binomial_interval
from circuitjax.memory.edges import Convention, MemoryEdges
from circuitjax.models.model import Model, model_settings
from circuitjax.requests.method import Method
from circuitjax.runs.folder import Run, digest
from circuitjax.runs.tables import Tables, TablesJob
from circuitjax.studies.comparison.circuits import Baselines, Found
from circuitjax.studies.skills import samples, sources
from circuitjax.studies.skills.searching import Searcher
from circuitjax.studies.skills.settings import SkillSettings
from circuitjax.studies.skills.skill import Skill
from circuitjax.tasks import previews
from circuitjax.tasks.load import load_task, task_settings
from circuitjax.tasks.metrics import Metric, built_in, resolve
from circuitjax.tasks.task import Example, Task

# Circuits by ACDC's threshold and by method.
Circuits = dict[tuple[float, str], Found]
# For each skill, its graph [E] by the same keys.
SkillGraphs = Mapping[str, Mapping[tuple[float, str], np.ndarray]]


@dataclasses.dataclass
class CompareMethods(TablesJob):
    """Finds every method's circuit for each text. Other thresholds in one folder add to its work.

    The tables are `texts`, with a row for each circuit; `recovery` for the tasks; and `layers` and
    `overlap` for the skills.
    """

    command = "compare_methods"

    model: Model
    tasks: Sequence[str]
    skills: Sequence[str]
    num_examples: int
    thresholds: Sequence[float]
    train_steps: int
    seed: int
    batch_size: None = None

    def __post_init__(self) -> None:
        if not (self.tasks or self.skills) or not self.thresholds:
            raise InputError("Give a threshold, and at least one task or skill.")
        self.thresholds = sorted({Method("acdc", threshold=t).threshold for t in self.thresholds})
        self._learned = Method("learned", train_steps=self.train_steps, seed=self.seed)
        drawn: dict[str, Any] = {"num_examples": self.num_examples, "seed": self.seed}
        self._options = SkillSettings(num_errors=0, cluster=False, parts=(), **drawn)
        check_searchable(self.model)
        self._tasks = [load_task(self.model, task, **drawn) for task in self.tasks]
        if len({task.name for task in self._tasks}) < len(self._tasks):
            raise InputError("Two tasks have one name. Name one as NAME=FILE.")
        self._candidates = {}
        if self.skills:
            self._candidates = sources.read_candidates(self.model, self.skills, self._options)

    def memory(self) -> list[MemoryEstimate]:
        """Its texts are chosen as it runs, and each set of them is planned then."""
        return []

    def settings(self) -> dict[str, Any]:
        return model_settings(self.model) | {
            "tasks": {task.name: task_settings(task) for task in self._tasks},
            "skills": {n: digest([c.sample for c in each]) for n, each in self._candidates.items()},
            "num_examples": self.num_examples,
            "train_steps": self.train_steps,
            "seed": self.seed,
        }

    def analysis(self) -> dict[str, Any]:
        return {"thresholds": self.thresholds}

    def compute(self, run: Run) -> Tables:
        self._searcher = Searcher(self.model, Convention(), self._options, run)
        self._texts: list[pd.DataFrame] = []
        by_task = {task.name: self._on_task(task) for task in self._tasks}
        graphs = {name: self._on_skill(name, each) for name, each in self._candidates.items()}
        tables = {"texts": pd.concat(self._texts, ignore_index=True)}
        if by_task:
            tables["recovery"] = _recovery(by_task)
        if graphs:
            tables["layers"] = _layers(self._searcher.edges, graphs)
        if len(graphs) > 1:
            tables["overlap"] = _overlap(graphs)
        run.record(
            num_examples=self.num_examples,
            left_out={task.name: dict(task.left_out) for task in self._tasks},
            layout={task.name: task.layout for task in self._tasks},
            example_prompts=[
                previews.pair(self._searcher.model.tokenizer, task.examples[0])
                for task in self._tasks
            ],
            candidates=self._searcher.edges.count,
        )
        return tables

    def _on_task(self, task: Task) -> Circuits:
        metric = resolve(None, task)
        fed = [each.clean + built_in("kl").continuation(each) for each in task.examples]
        graphs = self._searcher.search(fed)
        greedy = Found(self._searcher.edges.kept(graphs.deleted), graphs.keeps_token)
        return self._circuits("task", task.name, task.examples, metric, greedy)

    def _on_skill(
        self, name: str, candidates: Sequence[samples.Candidate]
    ) -> dict[tuple[float, str], np.ndarray]:
        """Each method's graph [E]: the edges in more than delta of its circuits."""
        model, settings = self.model, self._options
        chosen = sources.choose(model, name, candidates, settings)
        records = self._searcher.records({name: chosen})
        originals = [sample.original for sample in chosen.right]
        best = zip(originals, samples.best_two(model, originals).tolist(), strict=True)
        examples = [Example(text, text, (top,), (second,)) for text, (top, second) in best]
        # The search has verified each of these graphs, and is only asked again for the verdict.
        everything = self._searcher.search([text for sample in chosen.right for text in sample])
        greedy = Found(
            self._searcher.edges.kept(records.deleted[:, 0]), everything.keeps_token[::3]
        )
        circuits = self._circuits("skill", name, examples, built_in("logit_diff"), greedy)
        delta = settings.delta_of(name)
        graphs = {key: each.keep.mean(0) > delta for key, each in circuits.items()}
        # The skill study's own rule, by intervals, would keep no edge of so few texts.
        found = Skill.find(records, name, settings).samples
        paths_E = found.counts >= found.needed(delta)
        return graphs | {(threshold, "skill paths"): paths_E for threshold in self.thresholds}

    def _circuits(
        self, kind: str, name: str, examples: Sequence[Example], metric: Metric, greedy: Found
    ) -> Circuits:
        workspace = self._searcher.workspace / f"{kind}s" / digest(name)
        baselines = Baselines(
            self.model, examples, metric, kind == "task", self._learned, workspace
        )
        circuits: Circuits = {}
        for threshold in self.thresholds:
            workspace.announce(f"Baselines on the {kind} {name}, at {threshold:g}.")
            found = baselines.find(threshold) | {"greedy": greedy}
            circuits |= {(threshold, method): each for method, each in found.items()}
        decoded = [self.model.tokenizer.decode(each.clean) for each in examples]
        for (threshold, method), each in circuits.items():
            labels = {"kind": kind, "task": name, "threshold": threshold, "method": method}
            results = {
                "original": decoded,
                "edges": each.keep.sum(1),
                "keeps_token": each.keeps_token,
            }
            self._texts.append(pd.DataFrame(labels | results))
        return circuits


def _recovery(by_task: Mapping[str, Circuits]) -> pd.DataFrame:
    rows = []
    for task, circuits in by_task.items():
        for (threshold, method), (keep_BE, keeps_B) in circuits.items():
            low, high = binomial_interval(int(keeps_B.sum()), len(keeps_B))
            rows.append(
                {"task": task, "threshold": threshold, "method": method, "texts": len(keeps_B)}
                | {"median_edges": np.median(keep_BE.sum(1))}
                | {"kept": keeps_B.mean(), "kept_low": low, "kept_high": high}
            )
    return pd.DataFrame(rows)


def _layers(edges: MemoryEdges, graphs: SkillGraphs) -> pd.DataFrame:
    """How many edges of each graph end in each layer."""
    layer_E, rows = edges.ends[0] // edges.width, []
    for skill, each in graphs.items():
        for (threshold, method), graph_E in each.items():
            labels = {"threshold": threshold, "method": method, "skill": skill}
            rows += [
                labels | {"layer": layer, "edges": graph_E[layer_E == layer].sum()}
                for layer in range(1, edges.n_layers)
            ]
    return pd.DataFrame(rows)


def _overlap(graphs: SkillGraphs) -> pd.DataFrame:
    """The share of a skill's graph that another's holds, beside the other's share of all edges."""
    rows = []
    for skill, other in itertools.permutations(graphs, 2):
        for (threshold, method), own_E in graphs[skill].items():
            other_E = graphs[other][threshold, method]
            rows.append(
                {"threshold": threshold, "method": method, "skill": skill, "other": other}
                | {"edges": own_E.sum(), "chance": other_E.mean()}
                | {"overlap": other_E[own_E].mean() if own_E.any() else np.nan}
            )
    return pd.DataFrame(rows)
