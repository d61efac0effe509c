"""Scores for a task by any method, and the folder of such a run."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from circuitjax import storage
from circuitjax.api.audit import Auditor
from circuitjax.api.dictionaries import opened
from circuitjax.choices import SPAN_MEANS
from circuitjax.errors import InputError, warn
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods import dictionary_quality, feature_tokens
from circuitjax.methods.gradients.scorer import GradientScorer
from circuitjax.methods.scorer import Scorer, scorer_for
from circuitjax.methods.spot_check import SpotCheck
from circuitjax.models import cost
from circuitjax.models.dictionaries import load
from circuitjax.models.model import (
    Model,
    ModelSource,
    as_model,
    hardware_of,
    is_edited,
    model_settings,
)
from circuitjax.parts.features import Features
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges, Parts, parts_of
from circuitjax.passes import means
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.steering import edits_features
from circuitjax.requests.calls import AttributeRequest
from circuitjax.requests.method import Method, is_share, row_of
from circuitjax.requests.request import takes
from circuitjax.results import spot_checks
from circuitjax.results.feature_table import feature_table
from circuitjax.results.scores import SCORES, Scores, scores_of
from circuitjax.runs import rows
from circuitjax.runs.folder import STATE, Run
from circuitjax.runs.progress import announce
from circuitjax.runs.protocol import RequestedJob, run_job
from circuitjax.tasks import leaks, previews
from circuitjax.tasks.load import task_settings
from circuitjax.tasks.metric_identity import metric_settings
from circuitjax.tasks.metrics import built_in
from circuitjax.tasks.places import names_by, span_settings
from circuitjax.tasks.task import Task

if TYPE_CHECKING:
    import pandas as pd

# A run that takes as long as this many compilations is audited before it starts.
_LONG_RUN_COMPILATIONS = 20


@takes(AttributeRequest)
def attribute(model: ModelSource, task: Task, request: AttributeRequest) -> Scores:
    """Scores every node, edge, neuron or feature. **A part that helps the task is negative.**

    With a the part's activation, each example's score is, summed over positions,

        score = (a(corrupted) - a(clean)) . g

    where g comes from one backward pass from the metric. By default that pass follows the secants
    between the two runs, and a score is the part's share of the whole change in the metric. The
    method `"exact"` gives the effect of corrupting the part alone. A node's score is the sum of its
    outgoing edges', and an MLP's is the sum of its neurons' unless its output is normed.

    Args:
      model: From `load_model`, or what it takes.
      task: From `load_task`.

    >>> import circuitjax
    >>> model = circuitjax.load_model("openai-community/gpt2")
    >>> task = circuitjax.load_task(model, "ioi", num_examples=8)
    >>> attribute(model, task).per_example.shape
    (8, 156)
    """
    say = functools.partial(announce, show=request.progress and request.out is not None)
    return run_job(Attribute(as_model(model), task, request, say), request.out, request.progress)


@dataclasses.dataclass
class Attribute(RequestedJob[Scores]):
    """A call of `attribute`. `say` is given the audit, which a user should see first."""

    command = "attribute"

    model: Model
    task: Task
    request: AttributeRequest
    say: Callable[[str], None] = print

    @functools.cached_property
    def method(self) -> Method:
        method = self.request.method
        return method if isinstance(method, Method) else Method(method)

    @functools.cached_property
    def dictionaries(self) -> list[load.Dictionary]:
        is_needed = self.request.level == Features.level
        is_given = self.request.dictionary is not None
        if is_needed != is_given and not (is_given and edits_features(self.request.edit)):
            raise InputError(
                "Features need both --level=feature and --dictionary=PATH (in Python, level= and "
                "dictionary=)."
            )
        return self._opened if is_needed else []

    @functools.cached_property
    def _opened(self) -> list[load.Dictionary]:
        """Those that are scored, or only edited."""
        return opened(self.model, self.request.dictionary)

    @property
    def _shared_kv(self) -> bool:
        return self.request.shared_kv and self.request.level == Edges.level

    @functools.cached_property
    def scorer(self) -> Scorer:
        row, per_example = row_of(self.method.name), self.request.per_example
        parts = self._whole_parts()
        if per_example is None:
            per_example = (parts.is_few or bool(parts.dictionaries)) and row.scores_examples
        if self.request.metric is not None and not row.takes_metric:
            raise InputError(f"{self.method.name} is {row.summary}, and takes no metric.")
        metric = self.request.metric or row.metric
        pairs = Pairs.of(self.model, self.task, metric, self.request.edit, self._opened)
        if self.request.by is not None:
            places = names_by(self.request.by, self.task, pairs.metric)
            parts = dataclasses.replace(parts, places=places)
        if self.request.level == Edges.level and self.request.by == "span" and not row.uses_masks:
            parts = dataclasses.replace(parts, has_links=True)
        return scorer_for(
            self.model,
            pairs.placed(parts.places),
            parts,
            self.method,
            per_example=per_example,
            batch_size=self.batch_size,
            dictionaries=self.dictionaries,
        )

    @functools.cached_property
    def checker(self) -> SpotCheck | None:
        if not self.request.spot_check:
            return None
        if self.method.uses_masks:
            raise InputError(
                f"spot_check tests a gradient method's scores, and {self.method.name} is not one."
            )
        return SpotCheck(self.scorer, self.request.spot_check)

    def memory(self) -> list[MemoryEstimate]:
        return self.scorer.memory() + (self.checker.patcher.plan.memory if self.checker else [])

    def analysis(self) -> dict[str, Any]:
        return {"spot_check": self.checker.count} if self.checker else {}

    def settings(self) -> dict[str, Any]:
        own = metric_settings(self.scorer.pairs.metric, self.model.config.vocab_size)
        own |= self.scorer.settings() | {"shared_kv": self._shared_kv, "by": self.request.by}
        if self.request.by == "span" or self.method.ablation in SPAN_MEANS:
            own |= span_settings(self.task)
        own |= means.settings(self.method.ablation, self.model)
        return model_settings(self.model) | {"task": task_settings(self.task)} | own

    def input_warnings(self) -> tuple[str, ...]:
        return self.task.warnings

    def compute(self, run: Run) -> Scores:
        """A short run's audit comes from its own batches. A long run is audited first, so that a
        user can stop it."""
        scorer, metric = self.scorer, self.scorer.pairs.metric
        if run.folder is None and scorer.per_example and not self.dictionaries:
            rows.check_held(len(self.task.examples), scorer.row_size)
        is_audits_metric = not metric.is_distance and row_of(self.method.name).takes_metric
        own = "logit_diff" if built_in(self.task.metric).is_distance else None
        audited = self.request.metric if is_audits_metric else own
        auditor = Auditor(self.model, self.task, audited, scorer.batch_size, scorer.pairs.steering)
        quality = self._quality(run)
        _ = auditor.unlikely_ids  # It stops before the work.
        if stored := run.folder and run.finished and run.read(SCORES, unshared="per_example"):
            self._report(run, auditor)  # Only the spot check is new.
            scores = scores_of(stored)
        elif isinstance(scorer, GradientScorer) and is_audits_metric and not _is_long(scorer):
            scores = scorer.score(run / STATE, auditor.observe)
            self._report(run, auditor)
        else:
            self._report(run, auditor)
            scores = scorer.score(run / STATE)
        if not (scores.mean.any() or isinstance(scorer, GradientScorer)):  # That one warns itself.
            warn("Every score is 0, so no part is found. Check the pairs and the metric.")
        if self.dictionaries and not stored:
            examples = self.task.examples
            tokens = feature_tokens.describe(self.model, self.dictionaries, examples, scores)
            scores = scores.with_details(**quality, **tokens)
        if self.checker:
            scores = self.checker.checked(scores, run / STATE)
        by_rank = is_share(scores.method)
        if scores.checked is not None and (concern := spot_checks.concern(scores, by_rank=by_rank)):
            warn(concern)
        prints_B2 = leaks.fingerprints(self.task, self.task.examples)
        return self._with_settings(scores.with_details(fingerprints=prints_B2))

    def save(self, run: Run, result: Scores) -> Scores:
        result.save(run.result(SCORES))
        for name, table in _tables(result):
            storage.write_table(run.result(name), table)
        meaning = f"{row_of(self.method.name).meaning}. A helpful part is negative."
        run.record(
            conventions={"score": meaning, "ranking": "absolute"},
            task=self.task.name,
            architecture=self.model.config.as_dict(),
            num_examples=len(self.task.examples),
            left_out=dict(self.task.left_out),
            example_prompts=[previews.pair(self.model.tokenizer, self.task.examples[0])],
            **({} if result.estimate is None else {"agreement": result.agreement()}),
        )
        # Dense scores are mapped from the loop's state, which is about to be removed.
        is_mapped = storage.is_first_process() and not sparse.issparse(result.per_example)
        return self._with_settings(Scores.load(run.path)) if is_mapped else result

    def load(self, run: Run) -> Scores | None:
        if not (arrays := run.read(SCORES, unshared="per_example")):
            return None
        self.say("This run is already finished.")
        scores = scores_of(arrays)
        if not run.finished:
            for name, table in _tables(scores):
                run.restore_table(name, table)
        return self._with_settings(scores)

    def _whole_parts(self) -> Parts:
        if self.dictionaries:
            return load.features_of(self.model, self.dictionaries)
        return parts_of(graph_of(self.model.config, shared_kv=self._shared_kv), self.request.level)

    def _quality(self, run: Run) -> dict[str, Any]:
        """Tests any dictionaries before the work, and gives those fields of the scores."""
        if not self.dictionaries:
            return {}
        prompts = [example.clean for example in self.task.examples]
        found = dictionary_quality.measure(self.model, self.dictionaries, prompts)
        run.announce("\n".join(map(str, found)))
        names = "variance_explained", "active_features"
        return {name: np.array([getattr(each, name) for each in found]) for name in names}

    def _with_settings(self, scores: Scores) -> Scores:
        settings: dict[str, Any] = {"model": self.model.name, "model_commit": self.model.commit}
        settings["edited_weights"] = is_edited(self.model)
        is_users = not isinstance(self.request.metric, str)
        settings["metric_function"] = self.request.metric if is_users else None
        # What a folder cannot store, and `evaluate` takes by default.
        settings["given"] = {"edit": self.scorer.pairs.steering, "ablation": self.method.ablation}
        settings |= self.scorer.pairs.steering.settings()
        settings["metric_program"] = self.scorer.pairs.metric.program or None
        settings |= self.method.settings() | {"task": task_settings(self.task)}
        return dataclasses.replace(scores, settings=settings)

    def _report(self, run: Run, auditor: Auditor) -> None:
        audit = auditor.audit()
        run.record(audit=dataclasses.asdict(audit))
        self.say(f"{self.model.name} on {self.task.name}: {audit}")
        for concern in audit.concerns():
            warn(concern)


def _tables(scores: Scores) -> Iterator[tuple[str, "pd.DataFrame"]]:
    table = scores.to_frame()
    yield "scores.csv", table.query("score != 0") if scores.dictionaries else table
    if scores.described is not None:
        yield "features.csv", feature_table(scores)
    if scores.spans is not None:
        yield "scores_by_place.csv", scores.by_place().to_frame().query("score != 0")


def _is_long(scorer: Scorer) -> bool:
    flops = scorer.passes * sum(scorer.pairs.suffix_lengths) * cost.token_flops(scorer.model.config)
    return flops > _LONG_RUN_COMPILATIONS * hardware_of(scorer.model).tuning.compile_flops
