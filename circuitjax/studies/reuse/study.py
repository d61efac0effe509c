"""The whole study: scores, shared sets, ablations and tables, saved and resumed if asked."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from circuitjax.doubts import Accept, accepts
from circuitjax.errors import Caution, InputError, warn
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods import dictionary_quality
from circuitjax.models.model import Model, ModelSource, as_model, model_settings
from circuitjax.passes import means
from circuitjax.runs.folder import Run
from circuitjax.runs.protocol import run_job
from circuitjax.runs.tables import Tables, TablesJob
from circuitjax.studies.reuse import ability, circuits, data, effects, plan
from circuitjax.studies.reuse.cautions import cautions
from circuitjax.studies.reuse.kinds import Kind, kinds_of
from circuitjax.studies.reuse.settings import TASK_OPTIONS, ReuseSettings
from circuitjax.studies.reuse.store import TaskStore
from circuitjax.studies.reuse.structure import structure_tables
from circuitjax.studies.reuse.variants import variant_table
from circuitjax.studies.reuse.worker import Worker
from circuitjax.tasks import previews
from circuitjax.tasks.load import task_settings
from circuitjax.tasks.task import Task

# The settings that saved scores and outcomes depend on. The others may change within a folder.
_FIXED_IN_FOLDER = (
    "method",
    "ig_steps",
    "ig_over",
    "score",
    "metric",
    "split",
    "digits",
    "bos",
    "seed",
)
# These act only through the tasks' tokens, which are fixed too, or not on the results at all.
_INDIRECT = (*TASK_OPTIONS, "num_examples", "num_eval", "batch_size")


@accepts
def study_reuse(
    model: ModelSource,
    tasks: Sequence[Any],
    settings: ReuseSettings | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    accept: Accept = (),
) -> dict[str, pd.DataFrame]:
    """Asks whether each task's circuits recur, whether they matter, and whether they are its own.

    An example's circuit C_i is its top K% of components by |score|, and a task's shared set S is
    the components in at least P% of its circuits. Following Li and Subramani, "How Much Do
    Circuits Tell Us?":

        reuse = mean_i |S & C_i| / |C_i|
        necessity = (accuracy without a matched random set - accuracy without S) / accuracy

    Args:
      model: From `load_model`, or what it takes. Weights are then read only if they are needed.
      tasks: Each is what `load_task` takes, or a task from it with `num_eval` held-out examples.
      settings: By default the paper's whole grid.
      out: A folder to save in and resume from. With other K, P, parts or controls, the same folder
        gives new tables from its saved scores and evaluates only the masks that are new.
      progress: Whether to say how long the work will take, and show bars.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.

    Returns:
      Tidy frames by name: `reuse` and `members`, and for the chosen parts `overlap`,
      `decomposition`, `composition`, `layers`, `accuracy`, `necessity`, `sufficiency`,
      `cross_task`, `specificity`, `selective`, `ablations`, `variants`, `unrelated` and
      `dictionaries`.

    >>> settings = ReuseSettings(num_examples=8, top_k=[10], thresholds=[100], parts=["reuse"])
    >>> tables = study_reuse("openai-community/gpt2", ["ioi"], settings, progress=False)
    >>> tables["reuse"][["circuits", "task", "top_k", "circuit_size"]]
        circuits task  top_k  circuit_size
    0      plain  ioi     10            15
    1  unrelated  ioi     10            15
    """
    model = as_model(model)
    return run_job(ReuseStudy.of(model, tasks, settings or ReuseSettings()), out, progress)


@dataclasses.dataclass
class ReuseStudy(TablesJob):
    """A call of `study_reuse`."""

    command = "reuse"

    model: Model
    tasks: Mapping[str, Task]
    options: ReuseSettings
    batch_size: int | None

    @classmethod
    def of(cls, model: Model, tasks: Sequence[Any], options: ReuseSettings) -> "ReuseStudy":
        """Loads the tasks."""
        if not isinstance(options, ReuseSettings):
            raise InputError(f"settings is a {type(options).__name__}; give a ReuseSettings.")
        options = options.resolved()
        loaded = data.load_tasks(model, tasks, options)
        if options.contrastive and len(loaded) < 2:
            raise InputError("Contrastive circuits rank one task against others: give two or more.")
        return cls(model, loaded, options, options.batch_size)

    @functools.cached_property
    def kinds(self) -> list[Kind]:
        return kinds_of(self.model, self.tasks, self.options)

    @functools.cached_property
    def worker(self) -> Worker:
        options = dataclasses.replace(self.options, batch_size=self.batch_size)
        return Worker(self.model, self.tasks, self.kinds, options)

    def memory(self) -> list[MemoryEstimate]:
        return self.worker.memory()

    def arithmetic(self) -> dict[str, float]:
        return self.worker.arithmetic()

    def settings(self) -> dict[str, Any]:
        fixed = {name: getattr(self.options, name) for name in _FIXED_IN_FOLDER}
        tasks = {name: task_settings(task) for name, task in self.tasks.items()}
        return model_settings(self.model) | fixed | {"tasks": tasks}

    def analysis(self) -> dict[str, Any]:
        others = _FIXED_IN_FOLDER + _INDIRECT
        free = {name: x for name, x in vars(self.options).items() if name not in others}
        for kind in self.kinds:
            if kind.is_sparse:  # Its level stands for the dictionaries' files, or for the spans.
                free["dictionary" if kind.dictionaries else "by"] = kind.level
        return {"analysis": free | {"tasks": list(self.tasks)}}

    def input_warnings(self) -> list[str]:
        return [f"{name}: {text}" for name, task in self.tasks.items() for text in task.warnings]

    def compute(self, run: Run) -> Tables:
        options, names, worker = self.options, list(self.tasks), self.worker
        baseline = means.opened(options.ablation, self.model)
        label = baseline if isinstance(baseline, str) else f"survey_{baseline.digest}"
        stores = {name: TaskStore(run / name, label) for name in names}
        evaluated = worker.held_out if worker.most_masks else {}
        if worker.most_masks and (lacking := [name for name in names if name not in evaluated]):
            message = f"No accuracy or ablation for {', '.join(lacking)}: no examples are held out."
            warn(f"{message} Set num_eval.")
        quality = self._dictionary_quality(run)
        worker.score(stores, run.progress)

        def tally(kind: Kind) -> circuits.Circuits:
            return circuits.find_circuits(
                kind, names, lambda task: stores[task].scores(kind.level), options
            )

        found = list(map(tally, self.kinds))
        tables = structure_tables(found, options) | quality
        if (control := tables.get("unrelated")) is not None:
            for column, level in ("task_change", "node"), ("unrelated_change", "unrelated"):
                changes = {name: store.metric_change(level) for name, store in stores.items()}
                control[column] = control["task"].map(changes)
        cuts = plan.make_plan(found, options) if evaluated else {}

        worker.sweep(stores, {name: [plan.INTACT] for name in evaluated}, run.progress)
        outcomes = {name: stores[name].outcomes for name in evaluated}
        accuracy = [
            row
            for name, saved in outcomes.items()
            for row in ability.ability_rows(self.tasks[name], saved["intact"], options.accuracy)
        ]
        can_do = {row["task"]: row["can_do"] for row in accuracy}
        if accuracy:
            tables["accuracy"] = pd.DataFrame(accuracy)
        if options.only_capable:
            outcomes = {name: saved for name, saved in outcomes.items() if can_do[name]}

        worker.sweep(stores, {name: plan.masks_for(cuts, name) for name in outcomes}, run.progress)
        evidence = effects.Evidence(options, cuts, names, outcomes, can_do)
        tables |= effects.effect_tables(evidence)
        compared = [each for each in found if each.kind.crosses_tasks]
        if len(compared) > 1 and len(names) > 1:
            tables["variants"] = variant_table(compared, evidence)
        for caution in cautions(tables):
            warn(caution, Caution)
        return tables

    def save(self, run: Run, result: Tables) -> Tables:
        tasks = self.tasks.items()
        run.record(
            sizes={name: getattr(self.model.config, name) for name in ("n_layers", "n_heads")},
            example_prompts=[
                f"{name}\n{previews.pair(self.model.tokenizer, task.examples[0])}"
                for name, task in tasks
            ],
            layout={name: task.layout for name, task in tasks},
            num_examples={name: len(task.examples) for name, task in tasks},
            num_eval={name: len(task.held_out) for name, task in tasks},
            left_out={name: dict(task.left_out) for name, task in tasks},
            metric={name: self.options.metric or task.metric for name, task in tasks},
        )
        return super().save(run, result)

    def _dictionary_quality(self, run: Run) -> Tables:
        """The table `dictionaries`, if there are any: how well they fit each task's prompts."""
        if not (dictionaries := [each for kind in self.kinds for each in kind.dictionaries]):
            return {}
        rows = []
        for name, task in self.tasks.items():
            prompts = [example.clean for example in task.examples]
            for quality in dictionary_quality.measure(self.model, dictionaries, prompts):
                run.announce(f"{name}: {quality}")
                rows.append({"task": name, **quality._asdict()})
        return {"dictionaries": pd.DataFrame(rows)}
