"""What attribution costs, and the batches that follow from it."""

from collections.abc import Sequence

from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods.gradients.rows import row_size
from circuitjax.models import cost
from circuitjax.models.model import Model, hardware_of
from circuitjax.models.rules import GRADIENT, Rule
from circuitjax.parts.config import Config
from circuitjax.parts.features import Features
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges, Neurons, Nodes, Parts
from circuitjax.parts.sites import site_width
from circuitjax.passes import packing
from circuitjax.passes.pairs import Pairs, Plan
from circuitjax.tasks.metrics import Metric
from circuitjax.tasks.task import Example

# Of the memory that the weights leave, the most that a tile of edge scores takes.
_TILE_SHARE = 1 / 6


def plan(
    model: Model,
    pairs: Pairs,
    parts: Parts,
    batch_size: int | None,
    rule: Rule = GRADIENT,
    only: Sequence[int] | None = None,
) -> Plan:
    """Every batch of a run. One that would not fit in memory is refused now, not when it comes."""
    config, hardware = model.config, hardware_of(model)
    weights = cost.weight_bytes(config, model.dtype, hardware.shards)
    if isinstance(parts, Features):
        weights += sum(8 * x.size * site_width(config, x.site) for x in parts.dictionaries)
    count = len(pairs.examples)
    logits = 0 if pairs.metric.name == "logit_diff" else pairs.widths[0]
    # A CPU copies and repacks the weights for each batch, and a node's rows take little memory.
    rows = hardware.tuning.batch_rows // (1 if isinstance(parts, Nodes) else hardware.host_threads)
    tile = tile_tokens(model) if isinstance(parts, Edges) else None

    threads = batches_at_once(model, parts)

    def fit(prefix: int, suffix: int, at_once: int = min(threads, count)) -> MemoryEstimate:
        fixed = 1.4 * cost.layer_bytes(config, hardware.shards)
        if tile:
            fixed += _tile_bytes(model, min(tile, count * suffix))
        if parts.places or isinstance(parts, Features):
            # The sum of the rows, in float64, and a copy as it is saved.
            fixed += 16 * row_size(parts)
        at_places = f" at {len(parts.places):,} places" if parts.places else ""
        wanted = MemoryEstimate(
            f"{parts.level} scores{at_places} and prompts of {prefix + suffix} tokens",
            rows // suffix,
            weights,
            at_once * fixed,
            at_once * _example_bytes(model, parts, rule, prefix, suffix, logits),
        )
        return hardware.fit(wanted, batch_size and min(batch_size, count))

    # A token of padding goes through three passes.
    compile_cost = hardware.tuning.compile_flops / cost.token_flops(config) / 3
    buckets = pairs.plan(
        compile_cost,
        lambda *sizes: fit(*sizes).batch,
        replicas=hardware.replicas,
        only=only,
        prefix_cost=100 / config.d_model,  # Attention grows with the width, and weights its square.
    )
    at_once = min(threads, sum(len(bucket.batches) for bucket in buckets))
    memory = [fit(each.prefix, each.suffix, at_once)._replace(batch=each.size) for each in buckets]
    return Plan(buckets, memory)


def batches_at_once(model: Model, parts: Parts) -> int:
    """A dictionary's large products fill the cores, so a second batch would only take memory."""
    return 1 if isinstance(parts, Features) else hardware_of(model).host_threads


def tile_tokens(model: Model) -> int | None:
    """The most tokens in a tile of edge scores, or None where edges are scored by layer."""
    hardware = hardware_of(model)
    if hardware.tuning.edge_tile_bytes is None:
        return None
    spare = hardware.memory - cost.weight_bytes(model.config, model.dtype, hardware.shards)
    budget = min(hardware.tuning.edge_tile_bytes, _TILE_SHARE * spare)
    return max(1, int(budget / (_tile_bytes(model, 1) - _tile_bytes(model, 0))))


def attribution_flops(config: Config, examples: Sequence[Example], parts: Parts) -> float:
    """The weight and edge products that the logit difference needs, with no padding."""
    pairs = Pairs(examples, Metric("logit_diff"))
    suffixes = pairs.suffix_lengths
    shared = packing.count_rows([pairs.prefix(*each) for each in enumerate(suffixes)])
    flops = cost.forward_flops(config, shared, 0)
    flops += 3 * cost.forward_flops(config, sum(suffixes), len(examples))
    if isinstance(parts, Edges):
        head_outputs = config.n_layers * config.n_heads * config.d_head
        flops += 2.0 * sum(suffixes) * config.d_model * (graph_of(config).n_edges + head_outputs)
    return flops


def _activation_bytes(model: Model) -> int:
    """The size of a number in the model's `activation_dtype`."""
    return 2 if model.dtype == "bfloat16" and hardware_of(model).tuning.bfloat16_activations else 4


def _tile_bytes(model: Model, tokens: int) -> float:
    """The folded q, k and v weights, and a tile's sources beside its q, k or v readers."""
    config, graph = model.config, graph_of(model.config)
    projected = (config.n_heads + 2 * config.n_kv_heads) * config.d_head
    rows = config.n_layers * projected + 2 * tokens * graph.n_sources
    return _activation_bytes(model) * config.d_model * rows


def _example_bytes(
    model: Model, parts: Parts, rule: Rule, prefix: int, suffix: int, answers: int
) -> float:
    """The activations of one example in a batch."""
    config, graph = model.config, graph_of(model.config)
    d_model, d_mlp, d_heads = config.d_model, config.d_mlp, config.n_heads * config.d_head
    d_kv = config.n_kv_heads * config.d_head
    runs = 2 if rule.conserves else 1  # The runs that the backward pass looks at.
    # For each token and layer: attention's products, the MLP's hidden layer, and the changes.
    narrow = runs * d_kv + d_mlp * (1 + runs * config.gated)
    wide = runs * (d_heads + d_kv + 2 * d_model) + d_heads
    wide += d_mlp if isinstance(parts, Neurons) else d_model
    if isinstance(parts, Edges):  # The sites at which norms are linearised, and the gradients.
        narrow += runs * d_kv + 3 * d_heads + d_model
        wide += runs * (d_heads + d_kv + d_model)
    narrow = config.n_layers * (suffix * narrow + prefix * d_kv)
    wide = config.n_layers * (suffix * wide + prefix * d_kv)
    wide += (prefix + suffix) * 2 * d_mlp  # One layer's work.
    wide += config.n_heads * max(2 * prefix**2, (2 + 2 * runs) * suffix * (prefix + suffix))
    wide += 3 * runs * answers * config.vocab_size
    if isinstance(parts, Edges):
        wide += 2 * graph.n_sources * graph.n_readers
        if hardware_of(model).tuning.edge_tile_bytes is None:
            wide += suffix * d_model * (graph.n_sources + 9 * config.n_heads)
    if isinstance(parts, Features):  # Each site's two runs and gradient, and one dictionary's work.
        wide += 6 * config.n_layers * suffix * d_model * (len(parts.sites) + bool(parts.places))
        wide += (4 * suffix + 3 * len(parts.places)) * max(x.size for x in parts.dictionaries)
    elif parts.places:  # The corrupted stream, each token's scores, and the row as it is joined.
        by_token = 2 * graph.n_sources * graph.n_readers if isinstance(parts, Edges) else 0
        wide += suffix * (config.n_layers * d_model + by_token + parts.per_place)
        wide += 2 * row_size(parts)
    if parts.has_links:
        narrow += config.n_layers * suffix * (2 * d_heads + 2 * d_kv)
        wide += 12 * config.n_heads * suffix * (prefix + suffix)
    return _activation_bytes(model) * narrow + 4.0 * wide
