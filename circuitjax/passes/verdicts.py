"""The outcomes of masks by the masked pass, for what the prefix tree cannot run: edges, and KL."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.models.rules import Steps
from circuitjax.passes.loop import Driver, State
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.sweep import sweep
from circuitjax.tasks.metrics import Logits, Logprob, Metric, Targets, built_in
from circuitjax.tasks.task import Example


class _Misses(Logprob):
    """At how many of the answer's positions a token that is not right is on top, or ties there."""

    def terms(self, logits: Logits, targets: Targets, step: Steps) -> jax.Array:
        logits_BAV = logits(None)
        is_top_BAV = logits_BAV == logits_BAV.max(-1, keepdims=True)
        right_BA = jnp.take_along_axis(is_top_BAV, targets.correct[..., None], -1)[..., 0]
        members_BC = jnp.take_along_axis(is_top_BAV[:, 0], targets.members, -1)
        right_BA = right_BA.astype(int).at[:, 0].set((members_BC & (targets.signs > 0)).sum(-1))
        return (is_top_BAV.sum(-1) > right_BA).astype(jnp.float32)


def outcomes(patcher: Patcher, keep_ME: np.ndarray, driver: Driver) -> State:
    """The fields of `Outcomes`, as `labels.judge` defines them."""
    examples = patcher.pairs.examples

    def measure(metric: Metric, some: Sequence[Example] = examples) -> np.ndarray:
        pairs = dataclasses.replace(patcher.pairs, metric=metric, examples=some)
        other = dataclasses.replace(patcher, pairs=pairs, means_from=patcher)
        return driver.run(sweep(metric.name, other, keep_ME.__getitem__, len(keep_ME)))["values"]

    labels = [example.choices for example in examples]
    each_label = [
        dataclasses.replace(example, correct=label, incorrect=(), correct_set=(), incorrect_set=())
        for example, own in zip(examples, labels, strict=True)
        for label in own
    ]
    ends = np.cumsum([*map(len, labels)])[:-1]
    by_example = np.split(measure(built_in("logprob"), each_label), ends, axis=1)
    best_MB = np.column_stack([x[:, 0] > x[:, 1:].max(1, initial=-np.inf) for x in by_example])
    if any(has_sets_B := [bool(example.correct_set) for example in examples]):
        best_MB = np.where(has_sets_B, measure(built_in("prob_diff")) > 0, best_MB)
    top_MB = measure(_Misses("misses")) == 0
    best_MB = np.where([len(own) > 1 for own in labels], best_MB, top_MB)
    return {"metric": measure(patcher.pairs.metric), "top_token": top_MB, "best_label": best_MB}
