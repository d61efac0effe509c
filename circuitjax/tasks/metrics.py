"""Metrics: one number for each example. These read the logits at its answer."""

import abc
import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from circuitjax.choices import METRICS
from circuitjax.errors import InputError, suggestion
from circuitjax.models.block import MARK, MASKED
from circuitjax.models.rules import GRADIENT, Steps
from circuitjax.models.tokenizer import Tokens
from circuitjax.models.transformer import Top
from circuitjax.parts.config import Config
from circuitjax.tasks.task import Example, Task
from circuitjax.tasks.tokens import Array, common_length, padded

# (logits [V], correct token, incorrect token) -> a scalar, where the two answers first differ.
MetricFunction = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

# Gives the logits at the answer positions: of the tokens [B, A, C], or with None all [B, A, V].
# To a metric that `reads` a site, it gives that site, flattened.
Logits = Callable[[jax.Array | None], jax.Array]

# A fed token's marks, if it is on the correct answer's own branch or on the wrong one's.
RIGHT, WRONG = 1 << MARK, 2 << MARK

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
    weights: Array = None  # [B, A]: for `logprob_diff`, the sign of each position's term.
    reference: Array = None  # [B, V]: for KL, the clean run's log-probabilities.


@dataclasses.dataclass(frozen=True)
class Metric(abc.ABC):
    """All that a pass knows of a metric. Hashable, so that kernels specialise on it.

    Attributes:
      name: What a run calls it.
      over_sets: Whether every member of a set of answers counts. Otherwise only `prob_diff` reads
        the sets, and other metrics read the one token that stands for each, as in greater-than.
      has_wrong_answers: Whether every example has one.
      function: A user's own.
      program: A digest of what that function computes now, with the values that it closes over.
      reads: The site that it reads, if that is not the logits.
      sign: 1 if a higher value is better, and -1 if a lower one is.
      is_distance: Whether it measures how far a run is from the clean one, where it is flat.
      needs_wrong_answer: Whether it compares the answer with a wrong one.
      reads_vocabulary: Whether it needs every token's logit, and not only a few.
      reads_answer: Whether it reads only the logits along the correct answer, which a pass over
        every label gives too.
    """

    name: str
    over_sets: bool = False
    has_wrong_answers: bool = True
    function: Callable[..., Any] | None = None
    program: str = ""
    reads: Top | None = None

    sign: ClassVar = 1
    is_distance: ClassVar = False
    needs_wrong_answer: ClassVar = False
    reads_vocabulary: ClassVar = True
    reads_answer: ClassVar = True

    @abc.abstractmethod
    def terms(self, logits: Logits, targets: Targets, step: Steps) -> jax.Array:
        """Its term at each scored position [B, A]. `step` runs its nonlinear steps."""

    def __call__(self, logits: Logits, targets: Targets, step: Steps = GRADIENT) -> jax.Array:
        """The metric [B], which is zero for padding."""
        return jnp.where(targets.valid, self.terms(logits, targets, step), 0).sum(-1)

    def fitted(self, config: Config, task: Task) -> Self:
        """The metric as it is on this model and task. Refuses those that it cannot measure."""
        if not all(example.correct for example in task.examples):
            raise InputError(
                f"The metric {self.name} needs an answer, and the task {task.name} has no column "
                "correct. Add one, apart from the prompts and their tags, or name it with "
                "--columns=correct:COLUMN. Only a Readout needs none."
            )
        if self.needs_wrong_answer and not self.has_wrong_answers:
            raise InputError(_NO_WRONG_ANSWER.format(self.name))
        return self

    @property
    def counts_keys(self) -> bool:
        """Whether it reads a value for each key, so that a prompt must be run in one piece."""
        return False

    def aimed(self, targets: Targets, clean: Logits) -> Targets:
        """The targets, with whatever it needs of the clean run."""
        return targets

    def span(self, example: Example) -> range:
        """The indices of the correct answer's tokens that the metric scores."""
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
            max(len(self.positions(example)) for example in examples),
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

    def _sets(self, example: Example) -> tuple[Tokens, tuple[int, ...]]:
        """`Targets.members` and `signs`. They default to the answers' first scored tokens."""
        first = self.span(example)[0]
        right = example.correct_set or example.correct[first : first + 1]
        wrong = example.incorrect_set or example.incorrect[first : first + 1]
        return right + wrong, (1,) * len(right) + (-1,) * len(wrong)


class LogitDiff(Metric):
    """The correct answer's logit less the wrong one's."""

    needs_wrong_answer, reads_vocabulary = True, False

    def terms(self, logits: Logits, targets: Targets, step: Steps) -> jax.Array:
        if self.over_sets:
            members_BC = logits(targets.members[:, None])[:, 0]
            right_B, wrong_B = (members_BC.mean(-1, where=targets.signs == s) for s in (1, -1))
            return (right_B - wrong_B)[:, None]
        both_BAC = logits(jnp.stack([targets.correct, targets.incorrect], axis=-1))
        return both_BAC[..., 0] - both_BAC[..., 1]


class Logprob(Metric):
    """The log-probability of the whole correct answer."""

    def span(self, example: Example) -> range:
        return range(len(example.correct))

    def terms(self, logits: Logits, targets: Targets, step: Steps) -> jax.Array:
        logprobs_BAV = _logprobs(logits, step)
        values_BA = jnp.take_along_axis(logprobs_BAV, targets.correct[..., None], -1)[..., 0]
        if not self.over_sets:
            return values_BA
        members_BC = jnp.take_along_axis(logprobs_BAV[:, 0], targets.members, -1)
        right_BC = jnp.where(targets.signs > 0, members_BC, MASKED)
        return values_BA.at[:, 0].set(step("answers.logsumexp", _logsumexp, right_BC))


class LogprobDiff(Metric):
    """The log-probability of the whole correct answer less that of the whole wrong one.

    What the two answers share cancels. After it, both are fed in one row, each on its own branch.
    """

    needs_wrong_answer, reads_answer = True, False

    def terms(self, logits: Logits, targets: Targets, step: Steps) -> jax.Array:
        logprobs_BAV = _logprobs(logits, step)
        values_BA = jnp.take_along_axis(logprobs_BAV, targets.correct[..., None], -1)[..., 0]
        wrong_B = jnp.take_along_axis(logprobs_BAV[:, 0], targets.incorrect[:, :1], -1)[:, 0]
        first_B = values_BA[:, 0] - wrong_B
        if self.over_sets:
            members_BC = jnp.take_along_axis(logprobs_BAV[:, 0], targets.members, -1)
            both_BSC = jnp.stack(
                [jnp.where(targets.signs == s, members_BC, MASKED) for s in (1, -1)], 1
            )
            first_B = -jnp.diff(step("answers.logsumexp", _logsumexp, both_BSC))[:, 0]
        return (values_BA * targets.weights).at[:, 0].set(first_B)

    def continuation(self, example: Example) -> Tokens:
        right, wrong = self._branches(example)
        marked = *(RIGHT | x for x in right[:-1]), *(WRONG | x for x in wrong[:-1])
        return *super().continuation(example), *marked

    def positions(self, example: Example) -> list[int]:
        (first,) = super().positions(example)
        return [*range(first, len(example.clean) + len(self.continuation(example)))]

    def targets(self, examples: Sequence[Example], size: int, widths: tuple[int, int]) -> Targets:
        both, shape = [*map(self._branches, examples)], (size, widths[0])
        weights = padded([[1] * len(right) + [-1] * len(wrong[1:]) for right, wrong in both], shape)
        tokens = padded([right + wrong[1:] for right, wrong in both], shape)
        found = super().targets(examples, size, widths)
        return found._replace(valid=weights != 0, correct=tokens, weights=weights)

    def _branches(self, example: Example) -> tuple[Tokens, Tokens]:
        """Each answer, from where they part."""
        shared = self.span(example)[0]
        return example.correct[shared:], example.incorrect[shared:]


class ProbDiff(Metric):
    """The probability of the correct answers less that of the wrong ones."""

    needs_wrong_answer = True

    def terms(self, logits: Logits, targets: Targets, step: Steps) -> jax.Array:
        probs_BV = step("metric.probabilities", jax.nn.softmax, logits(None)[:, 0])
        probs_BC = jnp.take_along_axis(probs_BV, targets.members, -1)
        return (probs_BC * targets.signs).sum(-1, keepdims=True)


class Kl(Metric):
    """The divergence of the next token's distribution from the clean run's."""

    sign, is_distance, reads_answer = -1, True, False

    def aimed(self, targets: Targets, clean: Logits) -> Targets:
        if targets.reference is not None:
            return targets
        return targets._replace(reference=jax.nn.log_softmax(clean(None)[:, 0]))

    def terms(self, logits: Logits, targets: Targets, step: Steps) -> jax.Array:
        ratios_BV = targets.reference - _logprobs(logits, step)[:, 0]
        return (jnp.exp(targets.reference) * ratios_BV).sum(-1, keepdims=True)


class Function(Metric):
    """A user's function of the logits where the two answers first differ."""

    function: MetricFunction

    def terms(self, logits: Logits, targets: Targets, step: Steps) -> jax.Array:
        def each(logits_BV: jax.Array) -> jax.Array:
            return jax.vmap(self.function)(
                logits_BV, targets.correct[:, 0], targets.incorrect[:, 0]
            )

        return step("metric.function", each, logits(None)[:, 0])[:, None]

    def fitted(self, config: Config, task: Task) -> Self:
        vocab_size, takes = config.vocab_size, "(logits, correct, incorrect)"
        program = program_of(self.name, self.function, _arguments(vocab_size), takes)
        if not self.has_wrong_answers and "incorrect" in self.answers_read(vocab_size):
            raise InputError(_NO_WRONG_ANSWER.format(self.name))
        if self.over_sets and self.answers_read(vocab_size):
            raise InputError(
                f"The metric {self.name} reads one token for each answer, and this task has sets "
                "of answers. Use logit_diff, prob_diff or logprob, which read whole sets."
            )
        return dataclasses.replace(super().fitted(config, task), program=program)

    def answers_read(self, vocab_size: int) -> list[str]:
        """The token arguments that it uses. For those, a random key in their place fails."""
        found = []
        for place, name in (1, "correct"), (2, "incorrect"):
            arguments = _arguments(vocab_size)
            arguments[place] = jax.eval_shape(jax.random.key, 0)
            try:
                jax.eval_shape(self.function, *arguments)
            except Exception:  # The user's function can raise anything.
                found.append(name)
        return found


_BUILT_IN: dict[str, type[Metric]] = {
    "logit_diff": LogitDiff,
    "logprob": Logprob,
    "logprob_diff": LogprobDiff,
    "prob_diff": ProbDiff,
    "kl": Kl,
}


def built_in(name: str, over_sets: bool = False, has_wrong_answers: bool = True) -> Metric:
    """The metric of that name."""
    if name not in METRICS:
        raise InputError(
            f"There is no metric {name!r}.{suggestion(name, METRICS)} "
            f"Use {', '.join(METRICS)} or a function."
        )
    return _BUILT_IN[name](name, over_sets, has_wrong_answers)


def resolve(metric: str | MetricFunction | Metric | None, task: Task) -> Metric:
    """The metric that a user's argument stands for. None is the task's own."""
    examples = (*task.held_out, *task.examples)
    has_wrong_answers = all(example.incorrect for example in examples)
    has_sets = any(max(len(e.correct_set), len(e.incorrect_set)) > 1 for e in examples)
    over_sets = has_sets and bool(task.settings.get("answer_sets"))
    if isinstance(metric, Metric):
        return metric
    if callable(metric):
        name = f"function {getattr(metric, '__name__', type(metric).__name__)}"
        return Function(name, over_sets, has_wrong_answers, metric)
    return built_in(metric or task.metric, over_sets, has_wrong_answers)


def program_of(
    name: str, function: Callable[..., Any], arguments: Sequence[Any], takes: str
) -> str:
    """A digest of a user's function and its gradient, as StableHLO, with all that it closes over.

    It is traced alone here, so that its faults are not reported from a kernel.
    """

    def metric(*arguments: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.value_and_grad(function)(*arguments)

    try:
        traced = jax.jit(metric).trace(*arguments)
    except Exception as error:  # The user's function can raise anything.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"The metric {name} failed with {type(error).__name__}: {cause}\nIt must take "
            f"{takes}, use only JAX operations, and return one number, a float."
        ) from error
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _arguments(vocab_size: int) -> list[jax.ShapeDtypeStruct]:
    token = jax.ShapeDtypeStruct((), jnp.int32)
    return [jax.ShapeDtypeStruct((vocab_size,), jnp.float32), token, token]


def _logsumexp(x_V: jax.Array) -> jax.Array:
    return jax.nn.logsumexp(x_V, axis=-1)


def _logprobs(logits: Logits, step: Steps) -> jax.Array:
    logits_BAV = logits(None)
    logits_BAV -= jax.lax.stop_gradient(logits_BAV.max(-1, keepdims=True))
    return logits_BAV - step("vocabulary.logsumexp", _logsumexp, logits_BAV)[..., None]
