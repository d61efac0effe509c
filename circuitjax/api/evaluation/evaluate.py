"""The evaluation of circuits on a model, and the folder of such a run."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from circuitjax import storage
from circuitjax.api.dictionaries import opened
from circuitjax.api.evaluation.faithfulness import Asked, evaluation
from circuitjax.api.evaluation.splits import Split, split_of
from circuitjax.api.evaluation.trials import Trials, in_teams
from circuitjax.api.masks import check_dictionary_use, circuit_parts_on
from circuitjax.choices import METRICS, OTHER, SPAN_MEANS
from circuitjax.errors import InputError, warn
from circuitjax.hardware import cluster
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods import dictionary_quality
from circuitjax.models.dictionaries import load
from circuitjax.models.model import Model, ModelSource, as_model, is_edited, model_settings
from circuitjax.parts.features import dictionary_settings
from circuitjax.parts.kinds import Edges
from circuitjax.parts.names import is_span
from circuitjax.parts.patterns import at_more_places
from circuitjax.parts.selection import live_nodes
from circuitjax.passes import means
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.requests.calls import EvaluateRequest
from circuitjax.requests.method import METHODS, Method
from circuitjax.requests.request import ablation_name, takes
from circuitjax.results.circuit import Circuit
from circuitjax.results.evaluation import CHECKS_FILE, Evaluation, has_checks
from circuitjax.runs import saved
from circuitjax.runs.folder import Run
from circuitjax.runs.protocol import RequestedJob, run_job
from circuitjax.runs.summary import read_summary
from circuitjax.tasks import previews
from circuitjax.tasks.load import task_settings
from circuitjax.tasks.metric_identity import metric_settings
from circuitjax.tasks.places import Places, span_settings
from circuitjax.tasks.sources import GENERATED
from circuitjax.tasks.task import Task

_CONVENTIONS = {
    "faithfulness": "(circuit - empty) / (model - empty), of the mean metric",
    "cpr": "ranked by helpfulness",
    "cmd": "ranked by absolute score",
    "circuit.json": "a helpful part is positive",
}


@takes(EvaluateRequest)
def evaluate(model: ModelSource, task: Task, request: EvaluateRequest) -> Evaluation:
    """Measures the circuits that scores select, at MIB's ten sizes (Mueller et al., 2025).

    With m the mean metric, and dangling nodes removed from each circuit,

        faithfulness = (m(circuit) - m(empty circuit)) / (m(model) - m(empty circuit))

    Args:
      model: From `load_model`, or what it takes.
      task: From `load_task`. Its held-out pairs are evaluated, or if it has none, its examples.
        Pairs that made the scores are left out, and if no other remains, the call is refused.

    >>> import circuitjax
    >>> model = circuitjax.load_model("openai-community/gpt2")
    >>> task = circuitjax.load_task(model, "ioi", num_examples=8, num_eval=2)
    >>> found = evaluate(model, task, circuitjax.attribute(model, task), num_random=0)
    >>> found.cpr > 0.5
    True
    """
    return run_job(Evaluate(as_model(model), task, request), request.out, request.progress)


@dataclasses.dataclass
class Evaluate(RequestedJob[Evaluation]):
    """A call of `evaluate`. `origin` names, for the report, a circuit that comes with no method."""

    command = "evaluate"

    model: Model
    task: Task
    request: EvaluateRequest
    origin: str = "a circuit"

    @functools.cached_property
    def asked(self) -> Asked:
        return Asked(**vars(self.request))

    @functools.cached_property
    def covering(self) -> Asked:
        """The request, with a place for any positions that none of its circuit's places cover.

        The full circuit is then the model, also on prompts longer than those that were scored.
        """
        circuit, examples = self.asked.circuit, (*self.task.held_out, *self.task.examples)
        parts = circuit_parts_on(circuit, self.model, self.task)
        if not (parts.places and Places.of(parts.places, examples).has_gaps):
            return self.asked
        kept, scores = (at_more_places(parts, x, OTHER) for x in (circuit.kept, circuit.scores))
        parts = dataclasses.replace(parts, places=(*parts.places, OTHER))
        wider = dataclasses.replace(circuit, parts=parts, kept=kept, scores=scores)
        return dataclasses.replace(self.asked, scores=wider)

    @functools.cached_property
    def split(self) -> Split:
        return split_of(self.task, self.asked.circuit)

    @functools.cached_property
    def pairs(self) -> Pairs:
        """The task under the given metric, or else that of the scores or of another built-in."""
        before, metric = self.asked.circuit.settings, self.request.metric
        name, method = before.get("metric") or "", METHODS.get(before.get("method", ""))
        is_other = before.get("task", {}).get("task", self.task.name) != self.task.name
        has_own = is_other and self.task.settings.get("source") in GENERATED
        if metric is None and not has_own and (method is None or method.takes_metric):
            metric = before.get("metric_function") or (name if name in METRICS else None)
            if metric is None and name.startswith(("function ", "readout ")):
                raise InputError(f"The scores are of your own metric, {name}. Give it as metric.")
        if (edit := self.request.edit) is None:
            edit = before.get("given", {}).get("edit")
        if edit is None and before.get("edit"):
            raise InputError(
                f"The scores were made with an edit of {before['edit']}. Give it as "
                "--edit (in Python, edit=), or an empty dict to test the model without it."
            )
        edited = opened(self.model, self.request.dictionary) if edit else ()
        return Pairs.of(self.model, self.task, metric, edit, edited)

    @functools.cached_property
    def patcher(self) -> Patcher:
        parts, ablation = self.covering.checked_parts(self.model.config), self.asked.baseline
        pairs = dataclasses.replace(self.pairs, examples=self.split.tested).placed(parts.places)
        circuit = self.asked.circuit
        check_dictionary_use(circuit, None if pairs.steering else self.request.dictionary)
        records = circuit.dictionaries
        own = load.reopened(self.model, records, self.request.dictionary) if records else ()
        return Patcher(self.model, pairs, parts, ablation, self.batch_size, dictionaries=own)

    @functools.cached_property
    def _teamed(self) -> tuple[Patcher, Patcher]:
        choosing = self.split.choosing if self._searches else ()
        return in_teams(self.patcher, choosing, self.request.num_random, self.request.seed)

    def memory(self) -> list[MemoryEstimate]:
        return [each for patcher in self._teamed for each in patcher.plan.memory]

    @property
    def _searches(self) -> bool:
        return not (self.asked.selects or self.asked.has_circuit)

    @property
    def _changes(self) -> dict[str, Any]:
        """The settings of the ablation's means, and of any edit."""
        return means.settings(self.patcher.ablation, self.model) | self.pairs.steering.settings()

    def analysis(self) -> dict[str, Any]:
        return {"checks": self.request.check_names} if self.request.checks else {}

    def settings(self) -> dict[str, Any]:
        settings = model_settings(self.model) | {"task": task_settings(self.task)}
        settings |= metric_settings(self.patcher.pairs.metric, self.model.config.vocab_size)
        if places := self.patcher.parts.places:
            settings["places"] = places
        if self.split.num_left_out:
            settings["scored_pairs_left_out"] = self.split.num_left_out
        settings |= self._changes
        if self.asked.baseline in SPAN_MEANS or any(map(is_span, places)):
            settings |= span_settings(self.task)
        return settings | self.asked.settings() | dictionary_settings(self.patcher.parts)

    def input_warnings(self) -> tuple[str, ...]:
        return (*self.task.warnings, *self.split.notes)

    def compute(self, run: Run) -> Evaluation:
        self._warn_of_changes(scored_with := self.asked.circuit.settings)
        if "model_commit" in scored_with:
            self._warn_of_mismatches(scored_with)
        if self.patcher.dictionaries:
            prompts = [example.clean for example in self.split.tested]
            quality = dictionary_quality.measure(self.model, self.patcher.dictionaries, prompts)
            run.announce("\n".join(map(str, quality)))
        trials = Trials(*self._teamed, run)
        found = evaluation(self.covering, self.pairs.metric, trials, self.split.first_tested)
        if self._searches:
            found.summary["circuit"]["is_size_held_out"] = self.split.is_choice_apart
        known = {"held_out": self.split.is_held_out, "num_scored_left_out": self.split.num_left_out}
        return dataclasses.replace(found, summary=found.summary | known)

    def save(self, run: Run, result: Evaluation) -> Evaluation:
        storage.write_table(run.result("faithfulness.csv"), result.curve)
        summary = result.summary | {"format_version": storage.FORMAT_VERSION}
        storage.write_json(run.result("summary.json"), summary)
        result.circuit.save(run.result("circuit.json"))
        storage.write_table(run.result("circuit.csv"), result.circuit.to_frame())
        result.circuit.save(run.result("circuit.dot"))
        if result.checks is not None:
            storage.write_table(run.result(CHECKS_FILE), result.checks)
        else:  # An earlier run in this folder may have had other checks.
            saved.remove(run.path / CHECKS_FILE)
        run.record(
            conventions=_CONVENTIONS,
            task=self.task.name,
            method=getattr(self.asked.scores, "method", self.origin),
            num_examples=result.summary["num_examples"],
            left_out=dict(self.task.left_out),
            layout=self.task.layout,
            n_kv_readers=result.circuit.shape.n_kv_readers,
            example_prompts=[previews.pair(self.model.tokenizer, self.patcher.pairs.examples[0])],
        )
        return result

    def load(self, run: Run) -> Evaluation | None:
        if not run.finished:
            return None
        summary, circuit = cluster.agreed(lambda: read_summary(run.path)), self.covering.circuit
        kept_E = np.zeros_like(circuit.kept)
        kept_E[cluster.agreed(lambda: _stored_parts(run.path, circuit))] = True
        scores_E = 0 - circuit.scores if summary["sign_flipped"] else circuit.scores
        cpr, cmd = (math.nan if summary[area] is None else summary[area] for area in ("cpr", "cmd"))
        return Evaluation(
            cpr,
            cmd,
            run.read_table("faithfulness.csv"),
            dataclasses.replace(circuit, kept=kept_E, scores=scores_E, oriented=True),
            summary,
            run.read_table(CHECKS_FILE) if has_checks(summary) else None,
        )

    def _warn_of_changes(self, before: Mapping[str, Any]) -> None:
        """An edit, a user's metric and a survey may keep their names, and be others by now."""
        now, then = self._changes, before.get("task", {}).get("tokens_digest")
        if self.request.metric is None and then == task_settings(self.task)["tokens_digest"]:
            now["metric_program"] = self.pairs.metric.program
        nouns = {"edit_digest": "edit", "metric_program": "metric", "means": "set of means"}
        for name, noun in nouns.items():
            if before.get(name) and now.get(name) and before[name] != now[name]:
                warn(f"The scores were made with another {noun} than this run has.")

    def _warn_of_mismatches(self, before: Mapping[str, Any]) -> None:
        """Compares this evaluation with the settings that its scores were made with."""
        has_edits = is_edited(self.model)
        is_edit = bool(before.get("edited_weights", has_edits)) != has_edits
        if is_edit or before.get("model_commit") != self.model.commit:
            warn(f"The scores were made with other weights, of {before.get('model')}.")
        old, new = before.get("task", {}), task_settings(self.task)
        ablation = ablation_name(self.asked.baseline)
        for name, then, now in (
            ("ablation", before.get("ablation", Method.ablation), ablation),
            ("align", old and old.get("align", "refuse"), new.get("align")),
            ("bos", old.get("bos"), new.get("bos")),
        ):
            if then and now and then != now:
                warn(f"The scores were made with --{name}={then}, and this run has {now}.")


def _stored_parts(folder: Path, circuit: Circuit) -> list[int]:
    """The indices of the parts that a finished run's `circuit.json` keeps."""
    parts, stored = circuit.parts, Circuit.load(folder / "circuit.json")
    if stored.level != circuit.level:  # A circuit of nodes with no scores reads as their edges.
        return np.flatnonzero(live_nodes(stored.shape.graph, stored.kept)[1:]).tolist()
    if isinstance(parts, Edges) and not parts.places:  # The file has no shared kv readers.
        return parts.graph.places()[stored.shape.graph.edges][stored.kept].tolist()
    return np.flatnonzero(stored.kept).tolist()
