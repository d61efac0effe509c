"""A look at a task before any long work: is it what was meant, and can the model do it?"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from circuitjax.doubts import doubt
from circuitjax.intervals import binomial_interval
from circuitjax.methods.gradients.batch import BatchScores
from circuitjax.models.model import Model
from circuitjax.models.tokenizer import Tokens
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Nodes, Stream
from circuitjax.passes import verdicts
from circuitjax.passes.loop import State
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.steering import Steering
from circuitjax.runs.workspace import Workspace
from circuitjax.tasks import metrics, previews
from circuitjax.tasks.chance import levels_to_beat
from circuitjax.tasks.metrics import Metric
from circuitjax.tasks.readout import Readout
from circuitjax.tasks.task import Example, Task

SAMPLE, _FEW = 24, 4


@dataclasses.dataclass(frozen=True)
class Audit:
    """Counts and lengths of all examples; the rest is measured on `sampled`, evenly spaced.

    A `Readout` has no accuracies.
    `unlikely_ids` is the share of examples whose answers are ids, and all wildly unlikely.
    `alignment` shows the partners in the first pair that has any, and `spans` the first's spans.
    """

    first: str
    examples: int
    shortest: int
    longest: int
    sampled: int
    metric: str
    clean: float
    corrupted: float
    top_token_accuracy: float | None
    best_label_accuracy: float | None
    layout: str = ""
    has_wrong_answers: bool = True
    unlikely_ids: float = 0.0
    spans: str = ""
    alignment: str = ""
    chance: float = 0.5

    @property
    def beats_chance(self) -> bool:
        """Whether the 95% interval of the best label's accuracy lies above chance.

        A few examples that are all right have no such interval, and pass too.
        """
        if self.best_label_accuracy is None:
            return True
        right = round(self.best_label_accuracy * self.sampled)
        return right == self.sampled or binomial_interval(right, self.sampled)[0] > self.chance

    def concerns(self) -> list[str]:
        """Reasons why scores on this task may mean little."""
        found = []
        if self.clean <= self.corrupted:
            found.append("The metric is no higher on the clean prompts than on the corrupted ones.")
        if not self.beats_chance:
            found.append(
                f"The model gets {self.best_label_accuracy:.0%} of {self.sampled} sampled examples "
                f"right, which is not shown to be above the chance level of {self.chance:.0%}."
            )
        return found

    def __str__(self) -> str:
        lengths = " to ".join(map(str, sorted({self.shortest, self.longest})))
        layout = f"Layout: {self.layout}\n" if self.layout else ""
        spans = f"Spans: {self.spans}\n" if self.spans else ""
        alignment = f"{self.alignment}\n" if self.alignment else ""
        accuracy = ""
        if self.top_token_accuracy is not None:
            accuracy = f"\n  accuracy is {self.top_token_accuracy:.0%} by top token"
            if self.has_wrong_answers:
                accuracy += f" and {self.best_label_accuracy:.0%} by best label"
        return (
            f"{self.examples:,} examples of {lengths} tokens, such as\n  {self.first}\n{layout}"
            f"{spans}{alignment}On {self.sampled} of them:\n"
            f"  {self.metric} is {self.clean:.3f} clean and {self.corrupted:.3f} corrupted"
            f"{accuracy}"
        )


class Auditor:
    """Measures the unchanged model on a sample of the clean and the corrupted prompts.

    Where a scoring pass showed it every sampled example, and each answer is one token, it needs
    only that pass's results. Otherwise it runs the sample itself.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        metric: Any,
        batch_size: int | None,
        steering: Steering | None = None,
    ) -> None:
        if metric is None and not all(example.incorrect for example in task.examples):
            metric = "logprob"  # The run's own metric is KL, or its method takes none.
        self._model, self._task, self._batch_size = model, task, batch_size
        self._metric = metrics.resolve(metric, task).fitted(model.config, task)
        self._steering = steering or Steering()
        self._has_verdicts = not isinstance(self._metric, Readout)
        count = len(task.examples)
        self._places = np.linspace(0, count - 1, min(count, SAMPLE)).round().astype(int).tolist()
        self._sample = [task.examples[place] for place in self._places]
        self._observed: dict[int, tuple[np.ndarray, ...]] = {}

    def observe(self, indices: list[int], found: BatchScores) -> None:
        """Keeps what a batch, scored under the audit's own metric, found of sampled examples."""
        for slot in np.flatnonzero(np.isin(indices, self._places)):
            final_D = found.final[slot].copy()  # A view would keep the whole batch alive.
            self._observed[indices[slot]] = found.clean[slot], found.corrupted[slot], final_D

    def audit(self) -> Audit:
        """The findings."""
        metric, is_observed = self._metric, len(self._observed) == len(self._sample)
        is_enough = not self._has_verdicts or verdicts.has_short_labels(self._sample)
        measured = self._from_observed() if is_observed and is_enough else self._from_own_pass()
        clean, corrupted, *accuracies = (float(each.mean()) for each in measured)
        top_token, best_label = accuracies or (None, None)
        lengths = [len(example.clean) for example in self._task.examples]
        return Audit(
            first=previews.clean_prompt(self._model.tokenizer, self._sample[0]),
            examples=len(lengths),
            shortest=min(lengths),
            longest=max(lengths),
            sampled=len(self._sample),
            metric=metric.name,
            clean=clean,
            corrupted=corrupted,
            top_token_accuracy=top_token,
            best_label_accuracy=best_label,
            chance=levels_to_beat(self._task, self._sample)["best_label"],
            layout=self._task.layout,
            has_wrong_answers=metric.has_wrong_answers,
            unlikely_ids=self.unlikely_ids,
            spans=previews.spans(self._model.tokenizer, self._sample[0]),
            alignment=previews.alignment(self._model.tokenizer, self._task),
        )

    @functools.cached_property
    def unlikely_ids(self) -> float:
        """Of a few examples with ids for answers, the share in which both are wildly unlikely.

        It stops the run if they seem to be another tokenizer's.
        """
        tokenizer, few = self._model.tokenizer, self._sample[:: -(-len(self._sample) // _FEW)]
        if not (self._has_verdicts and self._task.answers_are_ids and tokenizer.has_text):
            return 0.0
        alone = [
            Example(e.clean, e.clean, answer[:1], (), row=e.row, spans=e.spans)
            for e in few
            for answer in (e.correct, e.incorrect or e.correct)
        ]
        logprobs_BC = self._run(alone, metrics.built_in("logprob"))["metric"].reshape(-1, 2)
        limit = -math.log(self._model.config.vocab_size)  # That of a blind guess.
        if (share := float(np.mean(logprobs_BC.max(-1) < limit))) > 0.5:
            doubt(
                "foreign_ids",
                f"In {share:.0%} of the sampled examples, the model finds each answer less likely "
                "than a random token. The answers' ids may be another tokenizer's: here they read "
                f"{previews.clean_prompt(tokenizer, few[0])}. Give the answers as text.",
            )
        return share

    def _from_observed(self) -> tuple[np.ndarray, ...]:
        """The clean and the corrupted metric, and then both verdicts, unless it is a `Readout`."""
        observed = zip(*(self._observed[place] for place in self._places), strict=True)
        clean_B, corrupted_B, final_BD = map(np.stack, observed)
        if not self._has_verdicts:
            return clean_B, corrupted_B
        return clean_B, corrupted_B, *verdicts.of_finals(self._model, self._sample, final_BD)

    def _from_own_pass(self) -> tuple[np.ndarray, ...]:
        sample, count = self._sample, len(self._sample)
        if not self._has_verdicts:  # With no layer's stream kept, a site has its corrupted value.
            has_prefix, stream = not self._metric.counts_keys, Stream(graph_of(self._model.config))
            pairs = Pairs(sample, self._metric, has_prefix, steering=self._steering)
            patcher = Patcher(self._model, pairs, stream, "counterfactual", self._batch_size)
            keep_2L = np.array([[True], [False]]).repeat(stream.size, axis=1)
            return tuple(verdicts.outcomes(patcher, keep_2L, Workspace())["metric"])
        alone = [_alone(e, e.clean, e.spans) for e in sample]
        alone += [_alone(e, e.corrupted, e.corrupted_spans) for e in sample]
        found = self._run(alone, self._metric)
        clean_B, corrupted_B = found["metric"][0].reshape(2, count)
        return clean_B, corrupted_B, found["top_token"][0, :count], found["best_label"][0, :count]

    def _run(self, examples: list[Example], metric: Metric) -> State:
        pairs = Pairs(examples, metric, steering=self._steering)
        nodes = Nodes(graph_of(self._model.config))
        patcher = Patcher(self._model, pairs, nodes, "zero", self._batch_size)
        return verdicts.outcomes(patcher, np.ones((1, nodes.size), bool), Workspace())


def _alone(example: Example, prompt: Tokens, spans: tuple[str, ...]) -> Example:
    """One prompt of a pair with the pair's answers, for a pass that patches nothing."""
    return dataclasses.replace(example, clean=prompt, corrupted=prompt, spans=spans, partners=())
