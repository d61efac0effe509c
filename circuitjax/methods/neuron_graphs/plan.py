"""Prompts into batches that fit in memory, and the shape in which their edges are computed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from circuitjax.errors import InputError
from circuitjax.hardware import devices
from circuitjax.hardware.devices import Hardware, MemoryEstimate
from circuitjax.methods.neuron_graphs import promotion
from circuitjax.methods.neuron_graphs.edges import Shape
from circuitjax.models import cost
from circuitjax.models.model import Model, hardware_of
from circuitjax.parts.config import Config
from circuitjax.passes.batching import even_batches, length_buckets
from circuitjax.passes.inside.selection import width_for
from circuitjax.passes.planner import Planner

# A batch's graphs wait on the host until it ends, and one of features may take 200 MB.
_MOST_PROMPTS, _MOST_FEATURE_PROMPTS = 256, 4
_GROUP_ROWS = 64
# In a long prompt, several nodes share a span, so that its large pattern is gathered less often.
_LONG_TOKENS, _LONG_MEMBERS = 128, 4
_FEATURE_ROWS, _FEATURE_SPANS, _FEATURE_MEMBERS = 32, 8, 4
_HOST_BYTES_PER_PAIR = 48  # A pair of nodes, in the matrices that build and prune one graph.


class Bucket(NamedTuple):
    """Batches of one shape, as indices of prompts.

    Attributes:
      length: The tokens of the longest prompt.
      top_n: The neurons that are chosen for each prompt.
      shape: That of the chunks in which edges are computed.
    """

    length: int
    top_n: int
    batches: list[list[int]]
    shape: Shape
    memory: MemoryEstimate


def plan(model: Model, lengths: Sequence[int], top_n: int, batch_size: int | None) -> list[Bucket]:
    """The buckets, longest first. Refuses what would not fit."""
    config, hardware = model.config, hardware_of(model)
    # A token takes four passes, and the value path for about a third of the neurons.
    token_flops = 4 * cost.token_flops(config) + top_n * _value_flops(config) * config.n_layers / 6
    buckets = []
    for indices in length_buckets(lengths, 2 * hardware.tuning.compile_flops / token_flops):
        length = max(lengths[index] for index in indices)
        chosen = min(top_n, config.n_layers * length * config.d_mlp)
        check_host(length + chosen)
        wanted = min(len(indices), _MOST_PROMPTS, max(1, hardware.tuning.batch_rows // length // 2))
        memory = _fit(Planner(model), length, chosen, wanted, batch_size)
        batches = even_batches(indices, memory.batch, hardware.replicas)
        shape = _shape(hardware, length, len(batches[0]) * (length + chosen))
        memory = memory._replace(batch=len(batches[0]))
        buckets.append(Bucket(length, chosen, batches, shape, memory))
    return buckets


def feature_plan(
    planner: Planner, lengths: Sequence[int], top_n: int, batch_size: int | None
) -> list[Bucket]:
    """The same for transcoders. All replicas run a batch, and share each prompt's edges."""
    config, hardware = planner.model.config, planner.hardware
    widths = [min(width_for(length), config.max_positions) for length in lengths]
    buckets = []
    for length in sorted(set(widths), reverse=True):
        rows, sites = max(_FEATURE_ROWS, length), config.n_layers * length
        members = _FEATURE_MEMBERS * (2 if length > _LONG_TOKENS else 1)
        groups = max(1, hardware.tuning.batch_rows // (rows * members))
        shape = Shape(groups, rows, _FEATURE_SPANS, members)
        nodes = min(top_n, sites * planner.dictionaries[0].size)
        patterns = (config.n_layers + 3) * config.n_heads * rows**2
        vectors = 4 * nodes + 8 * groups * rows * members
        fixed = 4 * vectors * config.d_model + 3 * planner.features(256)
        each = 4 * (patterns + 12 * sites * config.d_model)
        at_once = batches_at_once(hardware, length)
        what = f"prompts of up to {length:,} tokens and {nodes:,} features"
        indices = [index for index, width in enumerate(widths) if width == length]
        wanted = hardware.tuning.batch_rows // length // 4
        asked = batch_size and min(batch_size, len(indices)) * hardware.replicas
        memory = planner.fit(what, wanted, each, fixed=fixed, at_once=at_once, asked=asked)
        most = memory.batch if asked else min(memory.batch, _MOST_FEATURE_PROMPTS)
        batches = even_batches(indices, most, at_once)
        memory = memory._replace(batch=len(batches[0]))
        buckets.append(Bucket(length, top_n, batches, shape, memory))
    return buckets


def batches_at_once(hardware: Hardware, length: int) -> int:
    """A long prompt keeps a CPU busy alone."""
    return hardware.host_threads if length <= hardware.tuning.batch_rows // 2 else 1


def _value_flops(config: Config) -> float:
    """The weight products of one row through one layer's frozen attention."""
    return 2.0 * config.d_model * config.d_head * (config.n_kv_heads + config.n_heads)


def _shape(hardware: Hardware, length: int, nodes: int) -> Shape:
    """For a batch of that many nodes, each of which reaches about a quarter of the positions."""
    rows, members = max(_GROUP_ROWS, length), _LONG_MEMBERS if length > _LONG_TOKENS else 1
    # A batch gets several chunks, so that each holds nodes of nearly one depth.
    most = min(hardware.tuning.batch_rows, nodes * math.ceil(length / 4) // 4)
    return Shape(max(1, most // (rows * members)), rows, _GROUP_ROWS, members)


def _fit(
    planner: Planner, length: int, top_n: int, wanted: int, asked: int | None
) -> MemoryEstimate:
    config, hardware, nodes = planner.model.config, planner.hardware, length + top_n
    pattern = config.n_heads * length**2
    # What the backward pass keeps of each layer, and the attributions with their copies for top-k.
    kept = 2 * pattern + length * ((6 if config.gated else 4) * config.d_mlp + 8 * config.d_model)
    ends = nodes * (10 * config.d_model + nodes)
    each = 4 * (config.n_layers * kept + 4 * pattern + ends + 6 * config.vocab_size)
    groups, rows, spans, members = _shape(hardware, length, wanted * nodes)
    carried = members * (8 * rows * config.d_model + 4 * spans * nodes)
    chunk = 4 * groups * (carried + 3 * config.n_heads * rows**2)
    promoted = 4 * 3 * promotion.NEURONS_AT_ONCE * config.vocab_size
    at_once = batches_at_once(hardware, length)
    what = f"prompts of {length:,} token{'s' if length > 1 else ''} and {top_n:,} neurons"
    fixed = chunk + promoted / at_once
    return planner.fit(what, wanted, each, fixed=fixed, at_once=at_once, asked=asked)


def check_host(nodes: int, density: float = 1) -> None:
    """Refuses a graph too large for the host, if that share of its pairs of nodes are held."""
    if (needed := _HOST_BYTES_PER_PAIR * density * nodes**2) > devices.host_memory() / 2:
        raise InputError(
            f"A graph of {nodes:,} nodes needs about {needed / 1e9:,.0f} GB for its edges, which "
            f"is over half of this machine's memory. Use a smaller top_n."
        )
