"""The metric and the two accuracies of each example under each mask."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.hardware import sharding, tuning
from circuitjax.models.model import Model
from circuitjax.models.rules import Steps
from circuitjax.models.transformer import Transformer
from circuitjax.passes import batching
from circuitjax.passes.labels import LabelBatch, LabelBatcher, judge
from circuitjax.passes.loop import Driver, State
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.sweep import sweep
from circuitjax.passes.tree_sweep import TreeSweep
from circuitjax.tasks.metrics import Logits, Logprob, Metric, Targets, built_in
from circuitjax.tasks.readout import Readout
from circuitjax.tasks.task import Example

_JUDGED_AT_ONCE = 128
_HELD_FINAL_BYTES = 2**28  # The final streams of one sweep wait on the host until it ends.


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
    """The fields of `Outcomes`, as `labels.judge` defines them.

    A prefix tree gives all three in one pass. Edges, edits and some metrics need the masked pass.
    """
    if (
        patcher.kind.runs_on_tree
        and patcher.pairs.metric.reads_answer
        and not patcher.pairs.steering
    ):
        return driver.run(TreeSweep(patcher).loop(keep_ME))
    return by_masked_pass(patcher, keep_ME, driver, len(patcher.pairs.examples))


def by_masked_pass(patcher: Patcher, keep_ME: np.ndarray, driver: Driver, count: int) -> State:
    """The same for the first `count` examples. Labels of one token need one pass a mask.

    A `Readout` never reaches the answers, so its accuracies are NaN.
    """
    examples, masks = patcher.pairs.examples[:count], (keep_ME.__getitem__, len(keep_ME))
    if isinstance(patcher.pairs.metric, Readout):
        found = driver.run(sweep("metric", patcher, *masks, np.ones((len(keep_ME), count), bool)))
        unknown_MB = np.full_like(found["values"], np.nan)
        return {"metric": found["values"], "top_token": unknown_MB, "best_label": unknown_MB}
    if has_short_labels(examples):
        most = max(1, _HELD_FINAL_BYTES // (4 * count * patcher.model.config.d_model))
        values, judged = [], []
        for number, some_ME in enumerate(np.split(keep_ME, range(most, len(keep_ME), most))):
            own = some_ME.__getitem__, len(some_ME), np.ones((len(some_ME), count), bool)
            found = driver.run(sweep(f"verdicts-{number}", patcher, *own, finals=True))
            values.append(found["values"])
            judged += [of_finals(patcher.model, examples, final_BD) for final_BD in found["finals"]]
        top_MB, best_MB = np.swapaxes(judged, 0, 1)
        return {"metric": np.vstack(values), "top_token": top_MB, "best_label": best_MB}

    def measure(name: str, metric: Metric, some: Sequence[Example] = examples) -> np.ndarray:
        pairs = dataclasses.replace(patcher.pairs, metric=metric, examples=some, teams=None)
        other = dataclasses.replace(patcher, pairs=pairs, means_from=patcher.means_from or patcher)
        return driver.run(sweep(name, other, *masks))["values"]

    labels = [example.choices for example in examples]
    each_label = [
        dataclasses.replace(example, correct=label, incorrect=(), correct_set=(), incorrect_set=())
        for example, own in zip(examples, labels, strict=True)
        for label in own
    ]
    ends = np.cumsum([*map(len, labels)])[:-1]
    by_example = np.split(measure("labels", built_in("logprob"), each_label), ends, axis=1)
    best_MB = np.column_stack([x[:, 0] > x[:, 1:].max(1, initial=-np.inf) for x in by_example])
    if any(has_sets_B := [bool(example.correct_set) for example in examples]):
        best_MB = np.where(has_sets_B, measure("sets", built_in("prob_diff")) > 0, best_MB)
    top_MB = measure("top", _Misses("misses")) == 0
    best_MB = np.where([len(own) > 1 for own in labels], best_MB, top_MB)
    metric_MB = measure("metric", patcher.pairs.metric)
    return {"metric": metric_MB, "top_token": top_MB, "best_label": best_MB}


def has_short_labels(examples: Sequence[Example]) -> bool:
    """Whether every label is one token, so that the stream after the prompt decides among them."""
    return all(len(label) == 1 for example in examples for label in example.choices)


def of_finals(model: Model, examples: Sequence[Example], final_BD: np.ndarray) -> np.ndarray:
    """Both verdicts [2, B] for such examples, from that stream."""
    # Each example is given a prompt of its own, since equal prompts would share a read.
    apart = [dataclasses.replace(x, clean=(i,), partners=()) for i, x in enumerate(examples)]
    groups, found = batching.even_batches(range(len(apart)), _JUDGED_AT_ONCE), []
    for indices, batch in LabelBatcher(apart, built_in("logprob")).batches(groups):
        final_ND = np.resize(final_BD[indices], (len(batch.read_rows), final_BD.shape[1]))
        judged = sharding.fetch(_judge(model.transformer, final_ND, batch))
        found.append(np.array(judged)[:, : len(indices)])
    return np.hstack(found)


@tuning.jit
def _judge(net: Transformer, final_ND: jax.Array, batch: LabelBatch) -> tuple[jax.Array, jax.Array]:
    return judge(net.logits(final_ND), batch)
