"""The one runner of masks: a task's batches, and what replaces any kind of part in them."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from circuitjax.errors import InputError
from circuitjax.hardware import sharding, tuning
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.models import cost
from circuitjax.models.block import Sites
from circuitjax.models.dictionaries import load
from circuitjax.models.model import Model, hardware_of
from circuitjax.models.transformer import Transformer
from circuitjax.parts.kinds import Parts
from circuitjax.passes import links, means
from circuitjax.passes.edges import EdgePass
from circuitjax.passes.features import FeaturePass
from circuitjax.passes.loop import State
from circuitjax.passes.masked import BatchMetric, Receiver
from circuitjax.passes.nodes import NodePass, PairPass, Sizes
from circuitjax.passes.pairs import PairBatch, Pairs, Plan
from circuitjax.passes.planner import Planner
from circuitjax.passes.suffix import SuffixPass
from circuitjax.passes.tree import KeysAndValues
from circuitjax.tasks.metrics import Metric

_PASSES: dict[str, type[PairPass]] = {"edge": EdgePass, "feature": FeaturePass}

# The prepared batches before the last one take no more than this, out of what plans leave spare.
_RECENT_BYTES, _RECENT_SHARE = 2**28, 0.02


def pass_of(parts: Parts) -> type[PairPass]:
    """The pass that runs masks of these parts."""
    return _PASSES.get(parts.level, NodePass)


@dataclasses.dataclass(frozen=True)
class Patcher:
    """Plans the batches of masked passes, and makes each one's pass. Planning reads no weights.

    Attributes:
      ablation: Its name, a `Survey`, or the folder of one.
      together: Whether all the examples must be one batch.
      gradient: Whether the passes will be differentiated, which needs more memory.
      dictionaries: Those of the parts, if they are features.
      means_from: Another patcher, whose pairs the means are taken over.
    """

    model: Model
    pairs: Pairs
    parts: Parts
    ablation: Any
    batch_size: int | None = None
    together: bool = False
    gradient: bool = False
    dictionaries: Sequence[load.Dictionary] = ()
    means_from: "Patcher | None" = None

    def __post_init__(self) -> None:
        self.pairs.check_parts(self.parts)
        object.__setattr__(self, "ablation", means.opened(self.ablation, self.model))
        if not self.means_from:
            object.__setattr__(self, "pairs", self.pairs.under(self.ablation))
        if self.parts.has_links and self.pairs.groups and not self.pairs.groups.spans:
            raise InputError(
                "An edge between spans has no mean over all positions. Use the ablation span_mean."
            )

    @functools.cached_property
    def plan(self) -> Plan:
        """Every batch, whose examples the replicas share out. One that would not fit is refused."""
        hardware = hardware_of(self.model)
        compile_tokens = hardware.tuning.compile_flops / cost.token_flops(self.model.config)
        compile_cost = 1e18 if self.together else compile_tokens / 50
        buckets = self.pairs.plan(compile_cost, self._most, multiple=hardware.replicas)
        memory = [
            self._fit(each.prefix, each.suffix)._replace(batch=each.size // hardware.replicas)
            for each in buckets
        ]
        return Plan(buckets, memory)

    def batches(self) -> Iterator[tuple[list[int], PairBatch]]:
        """Each batch's indices and arrays."""
        return self.pairs.batches(self.plan.buckets)

    def prepare(self, batch: PairBatch) -> tuple[PairPass, BatchMetric]:
        """Runs all of a batch that no mask changes."""
        net, source = self.pairs.net(self.model), self.means_from or self
        batch = sharding.split(sharding.mesh_of(net), batch)
        places, n_cells = self.pairs.places, self._n_cells if self.parts.has_links else 0
        past, other, metric = _prepare(
            net, batch, source.constants, tuple(self.parts.sites), n_cells, self.pairs.metric
        )
        is_paired = self.ablation == "counterfactual" and batch.alignment is None
        own = self.parts, places, source.shared, is_paired, self._views
        return self.kind(net, batch, past, other, *own), metric

    def prepare_again(self, indices: list[int], batch: PairBatch) -> tuple[PairPass, BatchMetric]:
        """`prepare`, which remembers the last batches, so a search on few pairs runs it once."""
        if (kept := self._recent.get(key := tuple(indices))) is None:
            room = min(_RECENT_BYTES, _RECENT_SHARE * self.planner.hardware.memory)
            if sum(size for _, size in [*self._recent.values()]) > room:
                self._recent.clear()
            masked, metric = found = self.prepare(batch)
            size = sum(x.nbytes for x in jax.tree.leaves((masked.other, masked.past, metric)))
            kept = self._recent[key] = found, size
        return kept[0]

    @functools.cached_property
    def _recent(self) -> dict[tuple[int, ...], tuple[tuple[PairPass, BatchMetric], int]]:
        """Prepared batches by their examples, each with its bytes."""
        return {}

    @functools.cached_property
    def _views(self) -> list[tuple[jax.Array, ...]]:
        """Experts are read in place anyway. A user's `jax.jit` around `patch` would copy these."""
        is_useful = self.kind is EdgePass and not (self.gradient or self.model.config.n_experts)
        return jax.device_put(self.model.transformer.views()) if is_useful else []

    @property
    def kind(self) -> type[PairPass]:
        return pass_of(self.parts)

    @property
    def planner(self) -> Planner:
        return Planner(self.model, self.parts.dictionaries)

    @functools.cached_property
    def receivers(self) -> list[Receiver]:
        """The mask's entries by where they lead, from the first layer to the logits."""
        assert not self.parts.places, "No search runs by place."
        return self.kind.receivers(self.parts, self.model.config)

    @property
    def constants(self) -> State | None:
        """What replaces the parts' sites and the token embedding, if that is no corrupted run."""
        return self._unchanging[0]

    @property
    def shared(self) -> Any:
        """What every batch's pass needs beside that."""
        return self._unchanging[1]

    @functools.cached_property
    def _unchanging(self) -> tuple[State | None, Any]:
        fitting = self._most(0, max(self.pairs.suffix_lengths))
        with jax.core.eval_context():  # `patch` may be called inside a user's jit.
            return self.kind.unchanging(
                self.model, self.pairs, self.parts, self.ablation, self.dictionaries, fitting
            )

    @property
    def _asked(self) -> int | None:
        count = len(self.pairs.examples)
        return count if self.together else self.batch_size and min(self.batch_size, count)

    def _most(self, prefix: int, suffix: int) -> int:
        """The most examples in a batch, over all replicas."""
        fitting = self._fit(prefix, suffix).batch * self.planner.hardware.replicas
        return min(fitting, self._asked or len(self.pairs.examples))

    def _fit(self, prefix: int, suffix: int) -> MemoryEstimate:
        """The batch that would fill a device, for prompts of these lengths in tokens."""
        planner, length = self.planner, prefix + suffix
        each = planner.past(prefix) + planner.recorded(suffix, ("z", "attn", "mlp", "resid", "out"))
        each += 4 * planner.layer(length, length) + 4 * planner.logits(self.pairs.widths[0])
        is_copied = self.pairs.is_aligned or bool(self.pairs.metric.reads)
        sizes = Sizes(prefix, suffix, self._n_cells, self.gradient, 1 + is_copied)
        own, masks = self.kind.memory(planner, self.parts, sizes)
        copies = 2 + self.model.config.n_layers if self.gradient else 2  # Each layer's gradient.
        return planner.fit(
            f"{self.parts.level} masks and prompts of {length} tokens",
            planner.hardware.tuning.batch_rows // self.kind.batch_divisor // suffix,
            each + own,
            fixed=4.0 * copies * masks,
            at_once=1 if self.together or self.gradient else planner.hardware.live_jobs,
            asked=self._asked,
            setting="num_examples" if self.together else "batch_size",
        )

    @property
    def _n_cells(self) -> int:
        return self.pairs.places.n_cells if self.pairs.places else 1


@functools.partial(tuning.jit, static_argnames=("sites", "n_cells", "metric"))
def _prepare(
    net: Transformer,
    batch: PairBatch,
    constants: Sites | None,
    sites: tuple[str, ...],
    n_cells: int,
    metric: Metric,
) -> tuple[KeysAndValues | None, Sites, BatchMetric]:
    """`n_cells` is 0 unless the mask has links."""
    run = SuffixPass.after_prefix(net, batch)
    final_BAD = run(run.embed(batch.clean))[0]
    if constants is None:
        other = _corrupted(run, sites, n_cells)
    else:
        other = means.at_tokens(net, batch, run.embed(batch.clean), constants, n_cells)
    measured = BatchMetric.of(
        metric, batch.targets, functools.partial(net.output, final_BAD), shared=True
    )
    return run.past, other, measured.replace(final=final_BAD[:, 0])


def _corrupted(run: SuffixPass, sites: tuple[str, ...], n_cells: int) -> Sites:
    input_BTD, corrupted = run.embed(run.batch.corrupted), run.corrupted
    heads = ("q", "k", "v") if n_cells else ()
    other = dict(corrupted(input_BTD, (*sites, *heads, *(["attn"] if "z" in sites else [])))[1])
    if n_cells:
        _, other["shares"] = run.net.scan(
            lambda block, _, raw: (None, links.shares(corrupted, block, raw, n_cells)),
            None,
            tuple(other.pop(site) for site in heads),
        )
    return jax.tree.map(jax.vmap(run.at_partners), other) | {"input": run.at_partners(input_BTD)}
