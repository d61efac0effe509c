"""Metrics: one number for each example, from the logits at its answer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from circuitjax.choices import METRICS
from circuitjax.errors import InputError, suggestion
from circuitjax.models.block import MASKED
from circuitjax.models.rules import GRADIENT, Steps
from circuitjax.models.tokenizer import Tokens
from circuitjax.tasks.task import Example, Task
from circuitjax.tasks.tokens import Array, common_length, padded

# (logits [V], correct token, incorrect token) -> a scalar, where the two answers first differ.
MetricFunction = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

# Gives the logits at the answer positions: of the tokens [B, A, C], or with None all [B, A, V].
Logits = Callable[[jax.Array | None], jax.Array]

_NO_WRONG_ANSWER = (
    "The metric {} needs a wrong answer, and this task has none. Use --metric=logprob, or give a "
    "column incorrect (--columns=incorrect:COLUMN names one)."
)


class Targets(NamedTuple):
    """The tokens that a metric reads, padded."""

    valid: Array  # [B, A]
    correct: Array  # [B, A]
    incorrect: Array  # [B, A]
    members: Array  # [B, C]: the tokens of both sets.
    signs: Array  # [B, C]: 1 in the correct set, -1 in the other, 0 as padding.
    reference: Array = None  # [B, V]: for KL, the clean run's log-probabilities.


@dataclasses.dataclass(frozen=True)
class Metric:
    """A built-in metric, or a user's function. Hashable, so that kernels specialise on it.

    Attributes:
      name: What a run calls it.
      function: A user's function.
      over_sets: Whether every member of a set of answers counts. Otherwise only `prob_diff` reads
        the sets, and other metrics read the one token that stands for each, as in greater-than.
      has_wrong_answers: Whether every example has one.
    """

    name: str
    function: MetricFunction | None = None
    over_sets: bool = False
    has_wrong_answers: bool = True

    @property
    def sign(self) -> int:
        """1 if a higher value is better, and -1 if a lower one is."""
        return -1 if self.name == "kl" else 1

    def check(self, vocab_size: int) -> None:
        """Traces a user's function alone, so that its faults are not reported from a kernel."""
        if self.function is None:
            return
        token = jax.ShapeDtypeStruct((), jnp.int32)
        arguments = jax.ShapeDtypeStruct((vocab_size,), jnp.float32), token, token
        try:
            jax.eval_shape(jax.grad(self.function), *arguments)
        except Exception as error:  # The user's function can raise anything.
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"The metric {self.name} failed with {type(error).__name__}: {cause}\nIt must take "
                "(logits, correct, incorrect), use only JAX operations, and return one number, a "
                "float."
            ) from error
        if not self.has_wrong_answers and _reads(self.function, arguments, 2):
            raise InputError(_NO_WRONG_ANSWER.format(self.name))
        if self.over_sets and any(_reads(self.function, arguments, place) for place in (1, 2)):
            raise InputError(
                f"The metric {self.name} reads one token for each answer, and this task has sets "
                "of answers. Use logit_diff, prob_diff or logprob, which read whole sets."
            )

    def aimed(self, targets: Targets, clean: Logits) -> Targets:
        """Adds the clean run's log-probabilities, if the metric is KL and the targets lack them."""
        if self.name != "kl" or targets.reference is not None:
            return targets
        return targets._replace(reference=jax.nn.log_softmax(clean(None)[:, 0]))

    def span(self, example: Example) -> range:
        """The indices of the correct answer's tokens that the metric scores."""
        if self.name == "logprob":
            return range(len(example.correct))
        shared = common_length(example.correct, example.incorrect)
        return range(shared, shared + 1)

    def continuation(self, example: Example) -> Tokens:
        """The answer's tokens to append to either prompt: those before the last scored one."""
        return example.correct[: self.span(example)[-1]]

    def positions(self, example: Example) -> list[int]:
        """The positions whose logits are read."""
        return [len(example.clean) - 1 + index for index in self.span(example)]

    def widths(self, examples: Sequence[Example]) -> tuple[int, int]:
        """The sizes A and C that hold the targets of any of `examples`."""
        return (
            max(len(self.span(example)) for example in examples),
            max(len(self._sets(example)[0]) for example in examples),
        )

    def targets(self, examples: Sequence[Example], size: int, widths: tuple[int, int]) -> Targets:
        """The targets of a batch of `size`. Padding repeats the first example, and is not valid."""
        answers, sets = (size, widths[0]), (size, widths[1])
        repeated = [*examples, *[examples[0]] * (size - len(examples))]
        correct = [[e.correct[index] for index in self.span(e)] for e in repeated]
        incorrect = [e.incorrect[common_length(e.correct, e.incorrect) :][:1] for e in repeated]
        members, signs = zip(*map(self._sets, repeated), strict=True)
        return Targets(
            valid=padded(correct[: len(examples)], answers, fill=-1) >= 0,
            correct=padded(correct, answers),
            incorrect=padded(incorrect, answers),
            members=padded(members, sets),
            signs=padded(signs, sets),
        )

    def __call__(self, logits: Logits, targets: Targets, step: Steps = GRADIENT) -> jax.Array:
        """The metric [B]; zero for padding. `step` runs its nonlinear steps, as in a layer."""

        def logsumexp(name: str, x_V: jax.Array) -> jax.Array:
            return step(f"{name}.logsumexp", functools.partial(jax.nn.logsumexp, axis=-1), x_V)

        def logprobs() -> jax.Array:
            logits_BAV = logits(None)
            logits_BAV -= jax.lax.stop_gradient(logits_BAV.max(-1, keepdims=True))
            return logits_BAV - logsumexp("vocabulary", logits_BAV)[..., None]

        if (function := self.function) is not None:
            answers = targets.correct[:, 0], targets.incorrect[:, 0]
            values_B = step(
                "metric.function", lambda x: jax.vmap(function)(x, *answers), logits(None)[:, 0]
            )
            if jnp.shape(values_B) != targets.valid.shape[:1]:
                raise InputError(f"The metric {self.name} must return one number for an example.")
            values_BA = values_B[:, None]
        elif self.name == "logit_diff" and self.over_sets:
            members_BC = logits(targets.members[:, None])[:, 0]
            right_B, wrong_B = (members_BC.mean(-1, where=targets.signs == s) for s in (1, -1))
            values_BA = (right_B - wrong_B)[:, None]
        elif self.name == "logit_diff":
            both_BAC = logits(jnp.stack([targets.correct, targets.incorrect], axis=-1))
            values_BA = both_BAC[..., 0] - both_BAC[..., 1]
        elif self.name == "logprob":
            logprobs_BAV = logprobs()
            values_BA = jnp.take_along_axis(logprobs_BAV, targets.correct[..., None], -1)[..., 0]
            if self.over_sets:
                members_BC = jnp.take_along_axis(logprobs_BAV[:, 0], targets.members, -1)
                total_B = logsumexp("answers", jnp.where(targets.signs > 0, members_BC, MASKED))
                values_BA = values_BA.at[:, 0].set(total_B)
        elif self.name == "kl":
            ratios_BV = targets.reference - logprobs()[:, 0]
            values_BA = (jnp.exp(targets.reference) * ratios_BV).sum(-1, keepdims=True)
        else:
            probs_BV = step("metric.probabilities", jax.nn.softmax, logits(None)[:, 0])
            probs_BC = jnp.take_along_axis(probs_BV, targets.members, -1)
            values_BA = (probs_BC * targets.signs).sum(-1, keepdims=True)
        return jnp.where(targets.valid, values_BA, 0).sum(-1)

    def _sets(self, example: Example) -> tuple[Tokens, tuple[int, ...]]:
        """`Targets.members` and `signs`. They default to the answers' first scored tokens."""
        first = self.span(example)[0]
        right = example.correct_set or example.correct[first : first + 1]
        wrong = example.incorrect_set or example.incorrect[first : first + 1]
        return right + wrong, (1,) * len(right) + (-1,) * len(wrong)


def resolve(metric: str | MetricFunction | None, task: Task) -> Metric:
    """The metric that a user's argument stands for. None is the task's own."""
    examples = (*task.held_out, *task.examples)
    has_wrong_answers = all(example.incorrect for example in examples)
    has_sets = any(max(len(e.correct_set), len(e.incorrect_set)) > 1 for e in examples)
    over_sets = has_sets and bool(task.settings.get("answer_sets"))
    if callable(metric):
        name = f"function {getattr(metric, '__name__', type(metric).__name__)}"
        return Metric(name, metric, over_sets, has_wrong_answers)
    name = metric or task.metric
    if name not in METRICS:
        raise InputError(
            f"There is no metric {name!r}.{suggestion(name, METRICS)} "
            f"Use {', '.join(METRICS)} or a function."
        )
    if name in ("logit_diff", "prob_diff") and not has_wrong_answers:
        raise InputError(_NO_WRONG_ANSWER.format(name))
    return Metric(name, None, over_sets, has_wrong_answers)


def _reads(function: MetricFunction, arguments: Sequence[Any], place: int) -> bool:
    """Whether a function uses one of its token arguments: then a random key in its place fails."""
    changed = [*arguments[:place], jax.eval_shape(jax.random.key, 0), *arguments[place + 1 :]]
    try:
        jax.eval_shape(function, *changed)
    except Exception:  # The user's function can raise anything.
        return True
    return False
