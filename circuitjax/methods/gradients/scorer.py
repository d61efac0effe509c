"""The loop over a task's batches that every gradient method runs."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from circuitjax.errors import warn
from circuitjax.hardware import sharding, threads
from circuitjax.hardware.devices import MemoryEstimate, matmul_precision
from circuitjax.methods.gradients import planning, rows
from circuitjax.methods.gradients.basis import Basis
from circuitjax.methods.gradients.batch import BatchScores, Scoring, basis_of
from circuitjax.methods.gradients.edge_rows import OutgoingMagnitudes
from circuitjax.methods.scorer import Scorer
from circuitjax.models.dictionaries.load import weights_of
from circuitjax.models.model import hardware_of
from circuitjax.models.rules import GRADIENT, Rule
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Nodes
from circuitjax.passes import batching
from circuitjax.passes.loop import Driver, Loop, State, Step
from circuitjax.passes.pairs import Bucket, Plan
from circuitjax.results import conservation
from circuitjax.results.scores import Scores
from circuitjax.tasks.task import check_finite

# The batches that run at once, one on each replica.
Round = tuple[Bucket, Sequence[list[int]]]

# Is shown the indices of each batch's examples, and their results.
Observer = Callable[[list[int], BatchScores], None]


class GradientScorer(Scorer):
    """A method that scores all parts of a batch in one compiled call, from gradients."""

    rule: ClassVar[Rule] = GRADIENT
    shares_runs: ClassVar = True  # Whether it differentiates the clean runs themselves.

    @property
    @abc.abstractmethod
    def kernel(self) -> Callable[..., BatchScores]:
        """Takes the arguments of `eap.score_batch`."""

    @property
    def passes(self) -> int:
        return 3

    @property
    def mask_values(self) -> np.ndarray:
        """With no corrupted run, it takes the mean gradient in uniform masks of these values."""
        return np.ones(1)

    @functools.cached_property
    def plan(self) -> Plan:
        return self._plan()

    def _plan(self, only: Sequence[int] | None = None) -> Plan:
        problem = self.model, self.pairs, self.parts, self.batch_size
        return planning.plan(*problem, self.rule, self.shares_runs, only)

    @property
    def _basis(self) -> Basis:
        tile_tokens = planning.tile_tokens(self.model)
        return basis_of(self.parts, self.rule, tile_tokens, summed=not self.per_example)

    @property
    def row_size(self) -> int:
        return rows.row_size(self.parts)

    def memory(self) -> list[MemoryEstimate]:
        return self.plan.memory

    def score(self, driver: Driver, observe: Observer | None = None) -> Scores:
        maker = self._basis.row_maker()
        return self._finished(driver.run(self._loop(maker, self.row_size, observe)))

    def outgoing_magnitudes(self, driver: Driver) -> Scores:
        """From a scorer of edges: each node's sum of |score| over its edges, k and v by kv head."""
        nodes, shared_kv = Nodes(self.parts.graph), graph_of(self.model.config, shared_kv=True)
        sums = driver.run(self._loop(OutgoingMagnitudes.of(shared_kv), nodes.size, None))
        return dataclasses.replace(self, parts=nodes)._finished(sums)

    def _finished(self, sums: State) -> Scores:
        if not sums["total"].any():
            name = self.pairs.metric.name
            warn(f"Every score is 0: the metric {name} has no gradient on these pairs.")
        mean_E, (clean_B, corrupted_B) = sums["total"] / len(self.pairs.examples), sums["metric"]
        fields = rows.fields_of(self.parts, mean_E, sums.get("rows"))
        fields["conservation_error"] = sums.get("error")
        return self.scores(clean=clean_B, corrupted=corrupted_B, **fields)

    def _loop(self, maker: Any, size: int, observe: Observer | None) -> Loop:
        """Each example has a row of `size` scores. The state has their sum."""
        count, mesh = len(self.pairs.examples), sharding.mesh_of(self.model.transformer)
        trims = planning.trimming_pays(self.model, self.pairs, self.plan, self.passes)
        scoring = Scoring(self.pairs.metric, self._basis, trims)
        conserves_B = np.array([not example.partners for example in self.pairs.examples])

        def steps(saved: State | None) -> Iterator[Step]:
            sums = saved or {
                "total": np.zeros(size),
                "metric": np.zeros((2, count), np.float32),
                "done": np.zeros(count, bool),
                **({"error": np.zeros(count, np.float32)} if self.rule.conserves else {}),
            }
            yield Step(sums["done"].sum(), sums.copy)
            rounds = self._rounds_left(sums["done"])
            for batches in self._run(rounds, sharding.replicate(mesh, maker), scoring):
                for indices, found in batches:
                    if observe:
                        observe(indices, found)
                    sums["total"] += found.scores.sum(0, dtype=np.float64)
                    sums["metric"][:, indices] = found.clean, found.corrupted
                    sums["done"][indices] = True
                    if self.rule.conserves:
                        change_B = scoring.metric.sign * (found.corrupted - found.clean)
                        sums["error"][indices] = found.input - change_B
                if self.rule.conserves and sums["total"].any():
                    done_B = sums["done"] & conserves_B
                    clean_B, corrupted_B = sums["metric"][:, done_B]
                    conservation.check(sums["error"][done_B], clean_B, corrupted_B, self._remedy())
                new_rows = [(indices, found.scores) for indices, found in batches]
                yield Step(sums["done"].sum(), sums.copy, new_rows if self.per_example else ())

        rows_shape = (count, size) if self.per_example else None
        label = f"{self.parts.level} scores"
        return Loop("sums", label, count, " examples", steps, rows_shape, scoring.basis.is_sparse)

    def _remedy(self) -> str:
        """What to do about rounding that spoils the scores."""
        if self.model.dtype != "float32":
            return "Load the model with --dtype=float32 (in Python, dtype=), and change --out."
        if matmul_precision() != "highest":
            return "Leave out --matmul_precision, so that float32 products keep all their digits."
        return "The prompts change the metric by less than float32 resolves. Check the pairs."

    def _rounds_left(self, done_B: np.ndarray) -> list[Round]:
        """If the saved work followed another plan, the examples that are left get a new one."""
        plan, replicas = self.plan, hardware_of(self.model).replicas
        if any(done_B[b].any() != done_B[b].all() for each in plan.buckets for b in each.batches):
            plan = self._plan(np.flatnonzero(~done_B).tolist())
        rounds: list[Round] = []
        for bucket in plan.buckets:
            batches = [batch for batch in bucket.batches if not done_B[batch[0]]]
            rounds += [(bucket, at_once) for at_once in batching.chunks(batches, replicas)]
        return rounds

    def _run(
        self, rounds: Sequence[Round], maker: Any, scoring: Scoring
    ) -> Iterator[list[tuple[list[int], BatchScores]]]:
        """Each round's batches in order, with their results on the host and without padding."""
        net, hardware = self.pairs.net(self.model), hardware_of(self.model)
        mesh, width = sharding.mesh_of(net), scoring.basis.batches_at_once(hardware)
        weights = weights_of(self.model, self.dictionaries)

        def call(work: Round) -> tuple[tuple[Round, Any], BatchScores]:
            """Sparse rows are on the host already, so they go beside the device's arrays."""
            bucket, batches = work
            arrays = sharding.scatter(mesh, [self.pairs.batch(bucket, each) for each in batches])
            found = self.kernel(net, arrays, maker, scoring=scoring)
            ahead = min(1, hardware.tuning.queued_calls)
            sparse = scoring.basis.sparse_rows(found.scores, weights, mesh, ahead)
            return (work, sparse), found._replace(scores=None) if sparse else found

        jobs = [map(call, rounds[first::width]) for first in range(width)]
        for (work, sparse), outputs in threads.fetched(jobs, hardware):
            results, gathered = [], sharding.gather(mesh, outputs)
            for replica, (indices, padded) in enumerate(zip(work[1], gathered, strict=False)):
                padded = padded._replace(scores=sparse[replica]) if sparse else padded
                found = BatchScores(*(x[: len(indices)] for x in padded))
                finite_B = np.isfinite(found.clean + found.corrupted + found.scores.sum(-1))
                if scoring.basis.summed and not finite_B.all():
                    # Finds the examples that spoil the sum.
                    apart = dataclasses.replace(scoring.basis, summed=False)
                    list(self._run([work], maker, scoring._replace(basis=apart)))
                examples = [self.pairs.examples[index] for index in indices]
                check_finite(examples, finite_B, "The metric or the scores are")
                results.append((indices, found))
            yield results
