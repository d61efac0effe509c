"""A task as batches that run under masks over any kind of part."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from circuitjax.errors import InputError
from circuitjax.hardware import sharding, tuning
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.models import cost
from circuitjax.models.block import Sites
from circuitjax.models.dictionaries import load
from circuitjax.models.model import Model, hardware_of
from circuitjax.models.transformer import Transformer
from circuitjax.parts.features import Features
from circuitjax.parts.kinds import Edges, Neurons, Parts
from circuitjax.parts.selection import grouped
from circuitjax.passes import links, means
from circuitjax.passes.edges import EdgePass
from circuitjax.passes.features import FeaturePass, Swapper
from circuitjax.passes.masked import BatchMetric, Masked, Receiver
from circuitjax.passes.nodes import NodePass
from circuitjax.passes.pairs import PairBatch, Pairs, Plan
from circuitjax.passes.suffix import SuffixPass
from circuitjax.passes.tree import KeysAndValues
from circuitjax.tasks.metrics import Metric


@dataclasses.dataclass(frozen=True)
class Patcher:
    """Plans the batches of masked passes, and makes each one's pass. Planning reads no weights.

    Attributes:
      together: Whether all the examples must be one batch.
      gradient: Whether the passes will be differentiated, which needs more memory.
      dictionaries: Those of the parts, if they are features.
      means_from: Another patcher, whose pairs the means are taken over.
    """

    model: Model
    pairs: Pairs
    parts: Parts
    ablation: str
    batch_size: int | None = None
    together: bool = False
    gradient: bool = False
    dictionaries: Sequence[load.Dictionary] = ()
    means_from: "Patcher | None" = None

    def __post_init__(self) -> None:
        if not self.means_from:
            object.__setattr__(self, "pairs", self.pairs.under(self.ablation))
        if self.ablation == "mean" and self.parts.has_links:
            raise InputError(
                "An edge between spans has no mean over all positions. Use the ablation span_mean."
            )

    @functools.cached_property
    def plan(self) -> Plan:
        """Every batch, whose examples the replicas share out. One that would not fit is refused."""
        hardware, count = hardware_of(self.model), len(self.pairs.examples)
        asked = count if self.together else self.batch_size and min(self.batch_size, count)

        def fit(prefix: int, suffix: int) -> MemoryEstimate:
            setting = "num_examples" if self.together else "batch_size"
            return hardware.fit(self._wanted_batch(prefix, suffix), asked, setting)

        def most(prefix: int, suffix: int) -> int:
            return min(fit(prefix, suffix).batch * hardware.replicas, asked or count)

        compile_tokens = hardware.tuning.compile_flops / cost.token_flops(self.model.config)
        compile_cost = 1e18 if self.together else compile_tokens / 50
        buckets = self.pairs.plan(compile_cost, most, multiple=hardware.replicas)
        memory = [
            fit(each.prefix, each.suffix)._replace(batch=each.size // hardware.replicas)
            for each in buckets
        ]
        return Plan(buckets, memory)

    def batches(self) -> Iterator[tuple[list[int], PairBatch]]:
        """Each batch's indices and arrays."""
        return self.pairs.batches(self.plan.buckets)

    def prepare(self, batch: PairBatch) -> tuple[Masked, BatchMetric]:
        """Runs all of a batch that no mask changes."""
        net, source = self.model.transformer, self.means_from or self
        batch = sharding.split(sharding.mesh_of(net), batch)
        places, n_cells = self.pairs.places, self._n_cells if self.parts.has_links else 0
        past, other, metric = _prepare(
            net, batch, source._constants, tuple(self.parts.sites), n_cells, self.pairs.metric
        )
        if isinstance(self.parts, Edges):
            return EdgePass(net, batch, past, other, self.parts, places, self._entries), metric
        if isinstance(self.parts, Features):
            return FeaturePass(net, batch, past, other, self.parts, places, source._swapper), metric
        return NodePass(net, batch, past, other, self.parts, places), metric

    @functools.cached_property
    def receivers(self) -> list[Receiver]:
        """The mask's entries by where they lead, from the first layer to the logits."""
        assert not self.parts.places, "No search runs by place."
        graph = self.parts.graph
        if not isinstance(self.parts, Edges):
            by_layer = np.arange(self.parts.size).reshape(graph.n_layers, -1)
            return [Receiver(layer, entries) for layer, entries in enumerate(by_layer)]
        sources_E, readers_E = graph.edges
        into, out_of = grouped(readers_E), grouped(sources_E)
        # Under a norm across heads, one head's queries and keys rescale all the others'.
        coupled = self.model.config.qk_norm == "all_heads"
        receivers = []
        for entries, nodes in zip(into[:-1], graph.nodes_of_readers, strict=True):
            outgoing = None if coupled else np.concatenate([out_of[node] for node in nodes])
            receivers.append(Receiver((nodes[0] - 1) // (graph.n_heads + 1), entries, outgoing))
        return [*receivers, Receiver(graph.n_layers, into[-1])]

    def _wanted_batch(self, prefix: int, suffix: int) -> MemoryEstimate:
        """The batch that would fill a device, for prompts of these lengths in tokens."""
        config, hardware = self.model.config, hardware_of(self.model)
        d_model, d_heads = config.d_model, config.n_heads * config.d_head
        floats = config.n_layers * (2 * prefix * d_heads + suffix * (d_heads + 4 * d_model))
        floats += (prefix + suffix) * 4 * (config.d_mlp + config.n_heads * (prefix + suffix))
        floats += 4 * self.pairs.widths[0] * config.vocab_size
        rows = hardware.tuning.batch_rows // 2
        if isinstance(self.parts, Neurons):  # Their replacements, and a copy as they are stacked.
            floats += 2 * config.n_layers * suffix * config.d_mlp
        if isinstance(self.parts, Features):  # The corrupted sites, and one dictionary's work.
            floats += 2 * config.n_layers * suffix * d_model * len(self.parts.sites)
            floats += (12 if self.gradient else 5) * suffix * load.widest(self.dictionaries)
        if isinstance(self.parts, Edges):  # A gradient holds about four states.
            states = self.parts.graph.n_sources + 4.5 * config.n_heads
            floats += suffix * d_model * int(states * (4 if self.gradient else 1.5))
            rows //= 2
        copies = 2 + config.n_layers if self.gradient else 2  # A gradient is kept for each layer.
        is_large = self.parts.places or isinstance(self.parts, Features)
        masks = copies * self._n_cells * self.parts.per_place if is_large else 0
        if self.parts.places and isinstance(self.parts, Edges):
            masks *= 2  # The dense tensor holds the non-edges too.
            floats += 2 * suffix * self.parts.graph.n_sources * (3 * config.n_heads + 1)
        if self.parts.has_links:
            floats += (2 * config.n_layers * suffix + prefix) * (self._n_cells + 3) * d_heads
        weights = cost.weight_bytes(config, self.model.dtype, hardware.shards)
        at_once = 1 if self.together or self.gradient else hardware.host_threads
        return MemoryEstimate(
            f"{self.parts.level} masks and prompts of {prefix + suffix} tokens",
            rows // suffix,
            weights + load.weight_bytes(self.dictionaries),
            at_once * (1.4 * cost.layer_bytes(config, hardware.shards) + 4.0 * masks),
            at_once * 4.0 * floats,
        )

    @property
    def _n_cells(self) -> int:
        return self.pairs.places.n_cells if self.pairs.places else 1

    @property
    def _fewest_examples(self) -> int:
        """A batch of this many fits, whatever their lengths."""
        return min(len(bucket.batches[0]) for bucket in self.plan.buckets)

    @functools.cached_property
    def _swapper(self) -> Swapper:
        assert isinstance(self.parts, Features)
        problem = self.model, self.parts, self.dictionaries, self.pairs, self.ablation
        return Swapper.of(*problem, self._fewest_examples)

    @functools.cached_property
    def _entries(self) -> Any:
        mesh = sharding.mesh_of(self.model.transformer)
        with jax.ensure_compile_time_eval():
            return sharding.replicate(mesh, self.parts.graph.places().astype(np.int32))

    @functools.cached_property
    def _constants(self) -> dict[str, Any] | None:
        """What replaces the parts' sites and the token embedding at every position, if anything."""
        if self.ablation == "counterfactual":
            return None
        if isinstance(self.parts, Features):  # Theirs are in `_swapper`.
            return {}
        with jax.ensure_compile_time_eval():  # `patch` may be called inside a user's jit.
            return means.constants(self.model, self.pairs, self.parts, self._fewest_examples)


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
    intact = functools.partial(net.logits, run(run.embed(batch.clean))[0])
    other = (
        _corrupted(run, sites, n_cells) if constants is None else _fixed(run, constants, n_cells)
    )
    return run.past, other, BatchMetric.of(metric, batch.targets, intact, shared=True)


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


def _fixed(run: SuffixPass, constants: Sites, n_cells: int) -> Sites:
    """Zeros or means [L, 1 or groups, ...] at each position. The input keeps its positions."""
    net, batch, other = run.net, run.batch, dict(constants)
    if not other:
        return {"input": run.embed(batch.clean)}
    token_D = other.pop("token")
    if "z" in other:
        _, other["attn"] = net.scan(
            lambda block, _, z: (None, block.sum_heads(z)), None, other["z"]
        )
    if n_cells and "shares" not in other:
        other["shares"] = jnp.zeros_like(other["z"])[:, :, None]
    if batch.groups is None:
        other = {site: x_L1[:, None] for site, x_L1 in other.items()}
    else:
        token_D, other = (
            token_D[batch.groups],
            {s: x_LP[:, batch.groups] for s, x_LP in other.items()},
        )
    return other | {"input": run.embed(batch.clean) - net.embed_tokens(batch.clean) + token_D}
