"""Scores for a task, by any method."""

import dataclasses
import functools
import os
from pathlib import Path

import jax
import numpy as np

from circuitjax import devices
from circuitjax.attribution import exact, gradients, masks, planning
from circuitjax.errors import InputError
from circuitjax.graph import LEVELS
from circuitjax.masked import Masked, Yardstick
from circuitjax.method import Method
from circuitjax.models.graphs import graph_of, shape_of
from circuitjax.models.model import Model, Source
from circuitjax.patching import patcher as patching
from circuitjax.patching.pairs import Pairs
from circuitjax.patching.patcher import Patcher
from circuitjax.runs.checkpoints import Checkpoints
from circuitjax.scores import Scores
from circuitjax.tasks.metrics import MetricFunction
from circuitjax.tasks.task import Task

_EXACT_EDGES = 100
_TRAINING_BATCH = 8


def attribute(
    model: Model,
    task: Task,
    *,
    level: str = "node",
    method: str | Method = "eap",
    metric: str | MetricFunction | None = None,
    per_example: bool | None = None,
    shared_kv: bool = False,
    batch_size: int | None = None,
    progress: bool = True,
) -> Scores:
    """Scores every node, edge or neuron. **A part that helps the task is negative.**

    By default this is attribution patching (EAP). With a the part's activation and m the metric,

        score = (a(corrupted) - a(clean)) . dm/da on the clean run

    for each example, summed over positions: the first-order effect of corrupting that part (Li and
    Subramani 2026, Appendix B). A node's score is the sum of its outgoing edges', and an MLP's is
    the sum of its neurons' unless its output is normed.

    Args:
      model: From `load_model`.
      task: From `load_task`.
      level: `"node"` (heads and MLPs), `"edge"`, or for `eap` and `eap_ig`, `"neuron"` (heads and
        MLP neurons).
      method: `"eap"`, `"eap_ig"`, `"exact"`, `"acdc"`, `"learned"` or `"greedy"`; or a `Method`,
        which holds their options.
      metric: `"logit_diff"`, `"logprob"`, `"prob_diff"`, `"kl"`, or a JAX function
        `(logits [V], correct_id, incorrect_id) -> scalar`, which is read at the token where the
        answers part. By default the task's own, and `"kl"` for `acdc`.
      per_example: Whether to keep each example's scores, where the method has them. By default,
        only at node level.
      shared_kv: At edge level, one k and one v reader for each kv head, not for each query head.
      batch_size: The most examples in a batch. By default chosen from the device's memory.
      progress: Whether long work shows a bar.

    >>> import circuitjax
    >>> model = circuitjax.load_model("openai-community/gpt2")
    >>> task = circuitjax.load_task(model, "ioi", num_examples=8)
    >>> attribute(model, task).per_example.shape
    (8, 156)
    """
    method = method if isinstance(method, Method) else Method(method)
    job = Job.of(model, task, level, method, metric, per_example, shared_kv, batch_size)
    return job.run(model, None, progress)


@dataclasses.dataclass(frozen=True)
class Job:
    """A call of `attribute`, checked."""

    pairs: Pairs
    level: str
    method: Method
    per_example: bool
    shared_kv: bool
    batch_size: int | None

    @classmethod
    def of(
        cls,
        model: Model | Source,
        task: Task,
        level: str,
        method: Method,
        metric: str | MetricFunction | None,
        per_example: bool | None,
        shared_kv: bool,
        batch_size: int | None,
    ) -> "Job":
        """Refuses, with no weights read, what cannot be done or would not fit in memory."""
        if level not in LEVELS:
            raise InputError(f"level is {level!r}; use one of {', '.join(LEVELS)}.")
        if method.uses_masks and level == "neuron":
            raise InputError(f"{method.name} scores nodes or edges. For neurons use eap or eap_ig.")
        if per_example and not method.scores_examples:
            raise InputError(
                f"{method.name} has no scores for each example: leave out per_example."
            )
        if method.name == "greedy" and metric is not None:
            raise InputError("greedy keeps the model's top token, and takes no metric.")
        if method.is_search and batch_size:
            raise InputError(f"{method.name} runs all the examples at once: leave out batch_size.")
        default = {"acdc": "kl", "greedy": "logit_diff"}.get(method.name)
        pairs = Pairs.of(model.config, task, metric or default)
        if method.name == "eap":
            gradients.refuse_kl(pairs.metric)
        if pairs.metric.name == "kl" and method.objective == "maximize":
            raise InputError(
                "No circuit does better than the model under kl: use the objective match."
            )
        if per_example is None:
            per_example = level == "node" and method.scores_examples
        if method.name == "learned":
            batch_size = batch_size or _TRAINING_BATCH
        if method.uses_masks:
            whole = dataclasses.replace(pairs, whole=method.ablation != "counterfactual")
            patching.plan(
                model.config, model.dtype, whole, level, batch_size, together=method.is_search
            )
        elif per_example:
            size = graph_of(model.config, shared_kv=shared_kv).size(level)
            planning.check_kept_scores(len(pairs.examples), size)
        if not method.is_search:
            planning.plan(model.config, model.dtype, pairs, level, batch_size)
        return cls(pairs, level, method, per_example, shared_kv and level == "edge", batch_size)

    def run(self, model: Model, state: str | os.PathLike[str] | None, progress: bool) -> Scores:
        """The scores. A search or a training saves its state in the folder `state`, if given."""
        if not self.method.uses_masks:
            return self._gradients(model, self.method, self.per_example, progress)
        patcher = Patcher.of(
            model,
            self.pairs,
            self.level,
            self.method.ablation,
            shared_kv=self.shared_kv,
            batch_size=self.batch_size,
            together=self.method.is_search,
        )
        if self.method.name == "exact":
            return self._exact(patcher, progress)
        checkpoints = Checkpoints(None if state is None else Path(state))
        find = self._search if self.method.is_search else self._learn
        return find(patcher, checkpoints, progress)

    def _gradients(self, model: Model, method: Method, per_example: bool, progress: bool) -> Scores:
        return gradients.gradient_scores(
            model,
            self.pairs,
            self.level,
            method,
            per_example,
            self.shared_kv,
            self.batch_size,
            progress,
        )

    def _scores(self, patcher: Patcher, mean_N: np.ndarray, **fields: object) -> Scores:
        return Scores(
            **{
                "level": self.level,
                "names": patcher.graph.names(self.level),
                "mean": mean_N.astype(np.float32),
                "metric": self.pairs.metric.name,
                "method": self.method.name,
                "shape": shape_of(patcher.model.config, shared_kv=self.shared_kv),
            }
            | fields  # type: ignore[arg-type]
        )

    def _estimate(self, patcher: Patcher, name: str, progress: bool) -> np.ndarray:
        """EAP's or EAP-IG's mean scores. With no corrupted run, they are gradients in the mask."""
        if patcher.ablation == "counterfactual":
            return self._gradients(patcher.model, Method(name), False, progress).mean
        steps, total_E = Method(name).ig_steps if name == "eap_ig" else None, np.zeros(patcher.size)
        for indices, batch in patcher.batches():
            scores_1E = masks.mask_scores(*patcher.prepare(batch), patcher.size, steps)
            total_E += len(indices) * np.asarray(scores_1E[0])
        return total_E / len(self.pairs.examples)

    def _exact(self, patcher: Patcher, progress: bool) -> Scores:
        against = "eap_ig" if self.pairs.metric.name == "kl" else self.method.against
        estimate_E = self._estimate(patcher, against, progress)
        count = self.method.top_n or (_EXACT_EDGES if self.level == "edge" else patcher.size)
        parts_N = np.sort(np.argsort(-np.abs(estimate_E), kind="stable")[:count])
        scores_BN = exact.exact_scores(patcher, parts_N, progress=progress)
        return self._scores(
            patcher,
            scores_BN.mean(0, dtype=np.float64),
            names=patcher.graph.names(self.level)[parts_N],
            per_example=scores_BN if self.per_example else None,
            estimate=estimate_E[parts_N].astype(np.float32),
            estimate_method=against,
        )

    def _search(self, patcher: Patcher, checkpoints: Checkpoints, progress: bool) -> Scores:
        from circuitjax.pruning import thinning

        ((_, batch),) = patcher.batches()
        problem = *patcher.prepare(batch), patcher.receivers
        if self.method.name == "acdc":
            found = thinning.acdc(*problem, self.method.threshold, checkpoints, progress)
            return self._scores(patcher, -np.maximum(found.rise[0], 0), kept=found.keep[0])
        found = thinning.preserve_output(*problem, checkpoints, progress)
        lead_lost_E = np.maximum(found.rise[0], 0) * found.keep[0]
        return self._scores(patcher, -lead_lost_E, kept=found.keep[0], metric="top_token_lead")

    def _learn(self, patcher: Patcher, checkpoints: Checkpoints, progress: bool) -> Scores:
        from circuitjax.pruning import learning  # optax takes a second to import.

        scores_1E, batches = self._estimate(patcher, "eap_ig", progress)[None], [*patcher.batches()]

        def prepared(number: int) -> tuple[Masked, Yardstick]:
            return patcher.prepare(batches[number][1])

        masked, yardstick = prepared(0)
        each = sum(x.nbytes for x in jax.tree.leaves((masked.replace(net=None), yardstick)))
        fits = each * len(batches) < devices.total_memory() / 10
        size = self.method.sparsity and max(1, round((1 - self.method.sparsity) * patcher.size))
        (ranks_E,) = learning.learn_ranks(
            functools.cache(prepared) if fits else prepared,
            len(batches),
            scores_1E,
            np.array([size]) if size else None,
            self.method,
            checkpoints,
            progress,
        )
        return self._scores(patcher, -1 / ranks_E, kept=ranks_E <= size if size else None)
