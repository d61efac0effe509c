"""A look at a task before any long work: is it what was meant, and can the model do it?"""

import dataclasses

import numpy as np

from circuitjax.models.graphs import graph_of
from circuitjax.models.model import Model
from circuitjax.patching.sweep import ablate
from circuitjax.tasks import metrics
from circuitjax.tasks.task import Example, Task

SAMPLE = 24


@dataclasses.dataclass(frozen=True)
class Audit:
    """Counts and lengths of all examples; the rest is measured on `sampled`, evenly spaced."""

    first: str
    examples: int
    shortest: int
    longest: int
    sampled: int
    metric: str
    clean: float
    corrupted: float
    top_token_accuracy: float
    best_label_accuracy: float

    def concerns(self) -> list[str]:
        """Reasons to doubt that scores on this task will mean much."""
        found = []
        if self.clean <= self.corrupted:
            found.append("The metric is no higher on the clean prompts than on the corrupted ones.")
        if self.top_token_accuracy < 0.5 and self.best_label_accuracy <= 0.5:
            found.append("The model gets at most half of the sampled examples right.")
        return found

    def __str__(self) -> str:
        lengths = f"{self.shortest}" + f" to {self.longest}" * (self.longest > self.shortest)
        return (
            f"{self.examples:,} examples of {lengths} tokens, such as\n  {self.first}\n"
            f"On {self.sampled} of them:\n"
            f"  {self.metric} is {self.clean:.3f} clean and {self.corrupted:.3f} corrupted\n"
            f"  accuracy is {self.top_token_accuracy:.0%} by top token "
            f"and {self.best_label_accuracy:.0%} by best label"
        )


def audit(
    model: Model, task: Task, metric: str | metrics.MetricFunction | None, batch_size: int | None
) -> Audit:
    """Runs the unchanged model on a sample of the clean and the corrupted prompts."""
    count = len(task.examples)
    places = np.linspace(0, count - 1, min(count, SAMPLE)).round().astype(int)
    sample = [task.examples[place] for place in places]
    swapped = [dataclasses.replace(e, clean=e.corrupted, corrupted=e.clean) for e in sample]
    both = dataclasses.replace(task, examples=(*sample, *swapped))
    intact = np.ones((1, graph_of(model.config).size("node")), bool)
    outcomes = ablate(model, both, intact, metric=metric, batch_size=batch_size, progress=False)
    lengths = [len(example.clean) for example in task.examples]
    return Audit(
        first=_describe(model, sample[0]),
        examples=count,
        shortest=min(lengths),
        longest=max(lengths),
        sampled=len(sample),
        metric=metrics.resolve(metric, task).name,
        clean=float(outcomes.metric[0, : len(sample)].mean()),
        corrupted=float(outcomes.metric[0, len(sample) :].mean()),
        top_token_accuracy=float(outcomes.top_token[0, : len(sample)].mean()),
        best_label_accuracy=float(outcomes.best_label[0, : len(sample)].mean()),
    )


def _describe(model: Model, example: Example) -> str:
    """Decoded from its tokens, which shows up answer ids that were meant for another tokenizer."""
    prompt, right, wrong = map(
        model.tokenizer.decode, (example.clean, example.correct, example.incorrect)
    )
    return f"{prompt if len(prompt) <= 80 else '...' + prompt[-77:]!r} -> {right!r}, not {wrong!r}"
