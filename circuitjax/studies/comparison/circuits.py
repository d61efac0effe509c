"""Each baseline's circuit for each text. A finished batch is saved, and never found again."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.hardware.sharding import fetch
from circuitjax.memory import texts
from circuitjax.memory.edges import MemoryEdges
from circuitjax.memory.search import plan
from circuitjax.methods.acdc import acdc_loop
from circuitjax.methods.estimates import mask_scores
from circuitjax.methods.learned import ranks, training_loop
from circuitjax.methods.removal import top_tokens
from circuitjax.models.model import Model, hardware_of
from circuitjax.passes import batching
from circuitjax.passes.loop import State
from circuitjax.passes.planner import Planner
from circuitjax.requests.method import Method
from circuitjax.runs.workspace import Workspace
from circuitjax.tasks.metrics import Metric, built_in
from circuitjax.tasks.task import Example

BASELINES = ("acdc", "eap", "learned")


class Found(NamedTuple):
    """A row for each text."""

    keep: np.ndarray  # bool [texts, E]
    keeps_token: np.ndarray


def memory(model: Model, longest: int, count: int) -> list[MemoryEstimate]:
    """The memory of the baselines on that many texts."""
    config, hardware = model.config, hardware_of(model)
    floats = 6 * MemoryEdges.of(config).size * config.d_model + 8 * config.n_heads * config.d_mlp
    most = min(hardware.tuning.batch_rows // 4 // longest, count)
    return [Planner(model).fit(f"texts of {longest} tokens", most, 4.0 * longest * floats)]


def arithmetic(
    model: Model, longest: int, count: int, thresholds: int, train_steps: int
) -> dict[str, float]:
    """The most FLOPs of each method, on that many texts. EAP's are too few to count."""
    config, edges = model.config, MemoryEdges.of(model.config)
    each_edge = float(plan.candidate_flops(config, edges.ends[0], longest, fast=False).sum())
    whole_pass = float(plan.candidate_flops(config, np.zeros(1, int), longest, fast=False)[0])
    return {
        "the greedy search": plan.pass_flops(config, plan.Strategy(), [longest] * count),
        "ACDC, if it tries every edge": count * thresholds * each_edge,
        "learned masks": count * thresholds * train_steps * 3 * whole_pass,
    }


@dataclasses.dataclass(frozen=True)
class Baselines:
    """ACDC and learned masks minimise KL from the model. EAP, which cannot, explains `metric`."""

    model: Model
    examples: Sequence[Example]
    metric: Metric
    paired: bool
    learned: Method
    workspace: Workspace

    def find(self, threshold: float) -> dict[str, Found]:
        """ACDC's circuits at a threshold, and the other methods' of the same sizes."""
        groups = self._groups()
        parts = [self._batch(n, group, threshold) for n, group in enumerate(groups)]
        order = np.argsort(np.concatenate(groups))
        columns = {name: zip(*(part[name] for part in parts), strict=True) for name in BASELINES}
        return {n: Found(*(np.concatenate(x)[order] for x in each)) for n, each in columns.items()}

    def _groups(self) -> list[list[int]]:
        """Batches of alike lengths. A folder keeps its first plan, which its files follow."""
        lengths = [len(each.clean) for each in self.examples]
        saved = self.workspace.once(
            "plan",
            lambda: {"most": np.array(memory(self.model, max(lengths), len(lengths))[0].batch)},
        )
        by_length = np.argsort(lengths, kind="stable").tolist()
        return batching.even_batches(by_length, int(saved["most"]))

    def _batch(self, number: int, group: list[int], threshold: float) -> dict[str, Found]:
        net, edges = self.model.transformer, MemoryEdges.of(self.model.config)
        examples = [self.examples[index] for index in group]
        masked, by_kl = texts.prepare(net, examples, built_in("kl"), paired=self.paired)

        def once(method: str, find: Callable[[str], np.ndarray]) -> Found:
            """`find` is given the name under which to save its loop."""
            name = f"{method}-{threshold:g}-{number}"

            def compute() -> State:
                keep_BE, own_B = find(name), fetch(by_kl.targets.reference).argmax(-1)
                keeps_B = fetch(top_tokens(masked, keep_BE)) == own_B
                return {"deleted": np.packbits(~keep_BE, axis=1), "keeps_token": keeps_B}

            arrays = self.workspace.once(name, compute)
            return Found(edges.kept(arrays["deleted"]), arrays["keeps_token"])

        def acdc(name: str) -> np.ndarray:
            loop = acdc_loop(masked, by_kl, texts.receivers(edges), threshold)
            return self.workspace.run(loop._replace(name=name))["keep"]

        def eap(_: str) -> np.ndarray:
            problem = texts.prepare(net, examples, self.metric, paired=self.paired)
            return ranks(-np.abs(mask_scores(*problem, edges.count, [1]))) <= sizes_B[:, None]

        def learned(name: str) -> np.ndarray:
            path = np.arange(Method.ig_steps) / Method.ig_steps
            scores_BE = mask_scores(masked, by_kl, edges.count, path)
            loop = training_loop(
                net, lambda _: (masked, by_kl), 1, scores_BE, sizes_B, self.learned
            )
            return self.workspace.run(loop._replace(name=name))["ranks"] <= sizes_B[:, None]

        first = once("acdc", acdc)
        sizes_B = first.keep.sum(1)
        return {"acdc": first, "eap": once("eap", eap), "learned": once("learned", learned)}
