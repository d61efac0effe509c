"""What `circuitjax evaluate RUN` takes from the run that scored: its model, task and split."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import flags

from circuitjax.cli import loading, options
from circuitjax.errors import InputError
from circuitjax.models.model import LazyModel
from circuitjax.runs.folder import differences, read_manifest
from circuitjax.tasks.builtin import mib
from circuitjax.tasks.load import task_settings
from circuitjax.tasks.metric_identity import metric_settings
from circuitjax.tasks.metrics import resolve
from circuitjax.tasks.places import span_settings
from circuitjax.tasks.sources import BUILT_IN, GENERATED
from circuitjax.tasks.task import Task

NEW_PAIRS = 64

# The flags that decide what a source's pairs are, and that a run records.
_PAIR_FLAGS = ("seed", "bos", "digits", "counterfactual", "preset", "align", "chat", "prefill")


@dataclasses.dataclass(frozen=True)
class ScoredRun:
    """A finished run of `attribute`.

    Attributes:
      folder: As the user named it.
      manifest: Its `run.json`.
    """

    folder: str
    manifest: Mapping[str, Any]

    @classmethod
    def read(cls, folder: str) -> "ScoredRun":
        manifest = read_manifest(folder)
        if manifest.get("command") != "attribute":
            raise InputError(f"{folder} is a run of {manifest.get('command')}, not of attribute.")
        if not manifest.get("finished"):
            raise InputError(f"The run in {folder} is not finished. Run its command again first.")
        return cls(folder, manifest)

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest["settings"]

    @property
    def _pairs(self) -> Mapping[str, Any]:
        return self.settings["task"]

    @property
    def _is_built_in(self) -> bool:
        return self._pairs.get("source") in GENERATED or "data_commit" in self._pairs

    def fill(self, values: flags.FlagValues) -> None:
        """Gives the run's value to each flag that the user left out."""
        settings, source = self.settings, self._pairs.get("source", "rows")
        if not (values.task or values.data or self._is_built_in):
            what = "pairs that were given in Python" if source == "rows" else f"the file {source}"
            raise InputError(f"{self.folder} scored {what}. Give their file's path as --data=FILE.")
        if settings.get("metric_code") and not values.metric:
            raise InputError(
                f"{self.folder} was scored with your own metric, {settings['metric']}. Give it as "
                "--metric=FILE.py:FUNCTION."
            )
        own = {name: settings.get(name) for name in ("model", "dtype")}
        own |= {name: self._pairs.get(name) for name in (*_PAIR_FLAGS, "skip_invalid")}
        if not (name := values.task or values.data):
            own["task"] = source
        elif values.task in BUILT_IN and not self._is_source(name):
            own |= {"counterfactual": None}  # Another task has its own.
        is_local = settings["model_commit"].startswith("local-")
        if is_local and not values.model and not Path(settings["model"]).expanduser().exists():
            raise InputError(
                f"{self.folder} scored the model {settings['model']}, which is not found from this "
                "folder. Give its path as --model."
            )
        if not values.model and re.fullmatch("[0-9a-f]{40}", settings["model_commit"]):
            own["revision"] = settings["model_commit"]
        for flag, value in own.items():
            if value is not None and not values[flag].present:
                values[flag].value = value

    def task(self, values: flags.FlagValues, model: LazyModel) -> tuple[Task, bool]:
        """The pairs to evaluate on, and whether the task's `examples` are the scored ones."""
        name, before = options.task_name(values) or "", self._pairs
        held_out = 0 if before.get("split") == "held_out" else before["num_eval"]
        used = held_out + before["num_examples"]
        if values.prompt_tokens or (values["num_eval"].present and values.num_eval != held_out):
            return loading.load_task(values, model, name), False
        is_source = self._is_source(name)
        task = self._load(values, model, name, used if is_source else None, held_out)
        scored = dataclasses.replace(task, examples=task.examples[:used])
        is_same = task_settings(scored)["tokens_digest"] == before["tokens_digest"]
        if not (is_same or is_source):  # Only a renamed copy of the run's file has its split.
            return task, False
        if not is_same and not any(values[flag].present for flag in _PAIR_FLAGS):
            raise InputError(
                f"{name} does not give the pairs that {self.folder} scored, so its held-out pairs "
                "cannot be found. Give the same file, with the same --columns and --encoding. To "
                "evaluate on all of another file's pairs, give that file another name."
            )
        spans = self.settings.get("spans_digest")
        if is_same and spans and spans != span_settings(scored)["spans_digest"]:
            raise InputError(
                f"The spans of {name} are not those that {self.folder} scored, so its scores would "
                "be put at other tokens. Restore the template, or score the pairs again."
            )
        first, unseen = task.examples[:held_out], task.examples[used:][: values.num_examples]
        if unseen and not held_out:
            print(f"{self.folder} held no pairs out, so the next {len(unseen):,} are evaluated.")
        # A generator's seed decides its problems, however they are corrupted or tokenized.
        is_same |= name in GENERATED and values.seed == before["seed"]
        examples = task.examples[held_out:used]
        return dataclasses.replace(task, held_out=first or unseen, examples=examples), is_same

    def check_metric(self, given: Any, task: Task, model: LazyModel) -> None:
        """Refuses a user's metric that has the scored one's name, and is no longer the same."""
        if isinstance(given, str | None):
            return
        metric = resolve(given, task).fitted(model.config, task)
        if metric.name != self.settings["metric"]:
            return
        now = metric_settings(metric, model.config.vocab_size)
        if differences(self.manifest, self.settings | now):
            raise InputError(
                f"The metric {metric.name} has changed since {self.folder} was scored with it. "
                "Restore it, or give the new one another name."
            )

    def _is_source(self, name: str) -> bool:
        file = Path(name.rpartition("=")[2]).name
        return self._pairs.get("source") in (name, mib.PREFIX + name, file)

    def _load(
        self, values: flags.FlagValues, model: LazyModel, name: str, used: int | None, held_out: int
    ) -> Task:
        """The run's `used` pairs, and if none of them was held out, those that follow them."""
        load = functools.partial(loading.load_task, values, model, name, num_eval=0)
        if used is None:
            return load()
        if self._pairs.get("shuffled"):  # A file is shuffled only where pairs are held out.
            task = load(num_examples=None, num_eval=1)
            return dataclasses.replace(task, examples=task.held_out + task.examples, held_out=())
        if held_out or not self._is_built_in:
            return load(num_examples=used if held_out else None)
        new = values.num_examples or NEW_PAIRS
        try:
            return load(num_examples=used + new)
        except InputError as error:
            raise InputError(
                f"{self.folder} held no pairs out, so {new:,} new ones are drawn after the "
                f"{used:,} that it scored. --num_examples sets their number. {error}"
            ) from error
