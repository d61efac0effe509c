"""A task as batches that run under node or edge masks."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from circuitjax import devices
from circuitjax.errors import InputError
from circuitjax.graph import Graph
from circuitjax.masked import Masked, Receiver, Yardstick
from circuitjax.method import ABLATIONS
from circuitjax.models import cost
from circuitjax.models.config import Config
from circuitjax.models.graphs import graph_of
from circuitjax.models.model import Model
from circuitjax.models.transformer import Transformer
from circuitjax.patching import sweep
from circuitjax.patching.packed import KeysAndValues
from circuitjax.patching.pairs import Bucket, PairBatch, Pairs
from circuitjax.patching.passes import EdgePass, NodePass, Replacement
from circuitjax.patching.suffix import SuffixPass
from circuitjax.tasks.metrics import Metric


@dataclasses.dataclass(frozen=True)
class Patcher:
    """Makes each batch's masked pass. A mask has an entry for each of `graph.names(level)`."""

    model: Model
    pairs: Pairs
    graph: Graph
    level: str
    ablation: str
    buckets: list[Bucket]

    @classmethod
    def of(
        cls,
        model: Model,
        pairs: Pairs,
        level: str,
        ablation: str,
        *,
        shared_kv: bool = False,
        batch_size: int | None = None,
        together: bool = False,
    ) -> "Patcher":
        """With `together`, all the examples are one batch."""
        if ablation not in ABLATIONS:
            raise InputError(f"ablation is {ablation!r}; use one of {', '.join(ABLATIONS)}.")
        pairs = dataclasses.replace(pairs, whole=ablation != "counterfactual")
        buckets = plan(model.config, model.dtype, pairs, level, batch_size, together=together)
        return cls(
            model, pairs, graph_of(model.config, shared_kv=shared_kv), level, ablation, buckets
        )

    @property
    def size(self) -> int:
        """The entries of a mask."""
        return self.graph.size(self.level)

    def batches(self) -> Iterator[tuple[list[int], PairBatch]]:
        """Each batch's indices and arrays."""
        return self.pairs.batches(self.buckets)

    def prepare(self, batch: PairBatch) -> tuple[Masked, Yardstick]:
        """Runs all of a batch that no mask changes."""
        net, batch = self.model.transformer, jax.device_put(batch)
        past, other, yardstick = _prepare(net, batch, self._constant, self.pairs.metric)
        if self.level == "node":
            return NodePass(net, batch, past, other), yardstick
        return EdgePass(net, batch, past, other, self._places), yardstick

    @functools.cached_property
    def receivers(self) -> list[Receiver]:
        """From the first layer to the logits."""
        graph = self.graph
        if self.level == "node":
            by_layer = np.arange(self.size).reshape(graph.n_layers, -1)
            return [Receiver(layer, entries) for layer, entries in enumerate(by_layer)]
        sources_E, readers_E = graph.edges
        into, out_of = _grouped(readers_E), _grouped(sources_E)
        # Under a norm across heads, one head's queries and keys rescale all the others'.
        coupled = self.model.config.qk_norm == "all_heads"
        receivers = []
        for entries, nodes in zip(into[:-1], graph.nodes_of_readers, strict=True):
            outlets = None if coupled else np.concatenate([out_of[node] for node in nodes])
            receivers.append(Receiver((nodes[0] - 1) // (graph.n_heads + 1), entries, outlets))
        return [*receivers, Receiver(graph.n_layers, into[-1])]

    @functools.cached_property
    def _places(self) -> Any:
        return self.graph.places().astype(np.int32)

    @functools.cached_property
    def _constant(self) -> tuple[Any, ...] | None:
        """The token embedding, z and MLP output that stand in everywhere, if any do."""
        if self.ablation == "counterfactual":
            return None
        net, examples = self.model.transformer, self.pairs.examples
        if self.ablation == "zero":
            return np.zeros((), np.float32), *sweep.zeros(net.config)
        tokens, counts = np.unique(np.concatenate([e.clean for e in examples]), return_counts=True)
        with jax.ensure_compile_time_eval():  # `patch` may be called inside a user's jit.
            embedded_ND = np.asarray(net.embed_tokens(jnp.asarray(tokens)))
            mean_D = np.average(embedded_ND, 0, counts).astype(embedded_ND.dtype)
            return mean_D, *sweep.means(self.model, examples)


def plan(
    config: Config,
    dtype: DTypeLike,
    pairs: Pairs,
    level: str,
    batch_size: int | None,
    *,
    together: bool = False,
) -> list[Bucket]:
    """Every batch. One that would not fit in memory is refused."""
    count, answers = len(pairs.examples), pairs.metric.widths(pairs.examples)[0]
    d_model, d_heads = config.d_model, config.n_heads * config.d_head

    def size(prefix: int, suffix: int) -> int:
        floats = config.n_layers * (2 * prefix * d_heads + suffix * (d_heads + 4 * d_model))
        floats += (prefix + suffix) * 4 * (config.d_mlp + config.n_heads * (prefix + suffix))
        floats += 4 * answers * config.vocab_size
        if level == "edge":  # A gradient holds about four states.
            floats += suffix * d_model * (4 * graph_of(config).n_sources + 18 * config.n_heads)
        return devices.fit_batch(
            devices.target_rows() // (4 if level == "edge" else 2) // suffix,
            each=4.0 * floats,
            fixed=cost.weight_bytes(config, dtype),
            asked=count if together else batch_size and min(batch_size, count),
            what=f"{level} masks and prompts of {prefix + suffix} tokens",
            setting="num_examples" if together else "batch_size",
        )

    return pairs.plan(1e18 if together else cost.compile_cost_in_tokens(config) / 50, size)


@functools.partial(jax.jit, static_argnames="metric")
def _prepare(
    net: Transformer, batch: PairBatch, constant: tuple[jax.Array, ...] | None, metric: Metric
) -> tuple[KeysAndValues | None, Replacement, Yardstick]:
    run = SuffixPass.after_prefix(net, batch)
    clean_BTD = run.embed(batch.clean)
    intact = functools.partial(net.logits, run(clean_BTD, (), {})[0])
    if constant is None:
        corrupted_BTD = run.embed(batch.corrupted)
        other = Replacement(corrupted_BTD, **run(corrupted_BTD, ("z", "attn", "mlp"), {})[1])
    else:
        token_D, z_L1HK, mlp_L1D = constant
        attn_L1D = jax.lax.map(lambda x: x[0].out(x[0].merge(x[1])), (net.blocks, z_L1HK))
        input_BTD = clean_BTD - net.embed_tokens(batch.clean) + token_D  # Positions stay.
        other = Replacement(input_BTD, z_L1HK[:, None], attn_L1D[:, None], mlp_L1D[:, None])
    return run.past, other, Yardstick.of(metric, batch.targets, intact, shared=True)


def _grouped(labels: np.ndarray) -> list[np.ndarray]:
    """The indices that have each label, from 0 up."""
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
