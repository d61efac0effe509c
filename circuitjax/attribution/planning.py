"""What attribution costs, and the batches that follow from it."""

from collections.abc import Sequence

from circuitjax.devices import Fit
from circuitjax.models import cost
from circuitjax.models.config import Config
from circuitjax.models.graphs import graph_of
from circuitjax.models.model import Model, Source, hardware_of
from circuitjax.patching.pairs import Pairs, Plan
from circuitjax.tasks import packing
from circuitjax.tasks.metrics import Metric
from circuitjax.tasks.task import Example


def plan(
    model: Model | Source,
    pairs: Pairs,
    level: str,
    batch_size: int | None,
    only: Sequence[int] | None = None,
) -> Plan:
    """Every batch of a run. One that would not fit in memory is refused now, not when it comes."""
    config, hardware = model.config, hardware_of(model)
    weights = cost.weight_bytes(config, model.dtype, hardware.shards)
    count = len(pairs.examples)
    logits = 0 if pairs.metric.name == "logit_diff" else pairs.widths[0]
    # A CPU copies and repacks the weights for each batch, and a node's rows take little memory.
    rows = hardware.rows // (1 if hardware.is_cpu and level == "node" else hardware.in_progress)

    def fit(prefix: int, suffix: int, at_once: int = min(hardware.in_progress, count)) -> Fit:
        wanted = Fit(
            f"{level} scores and prompts of {prefix + suffix} tokens",
            rows // suffix,
            weights,
            at_once * 1.4 * cost.layer_bytes(config, hardware.shards),
            at_once * _example_bytes(config, level, prefix, suffix, logits),
        )
        return hardware.fit(wanted, batch_size and min(batch_size, count))

    # A token of padding goes through three passes.
    compile_cost = hardware.compile_flops / cost.token_flops(config) / 3
    buckets = pairs.plan(
        compile_cost,
        lambda *sizes: fit(*sizes).batch,
        replicas=hardware.replicas,
        only=only,
        prefix_cost=100 / config.d_model,  # Attention grows with the width, and weights its square.
    )
    at_once = min(hardware.in_progress, sum(len(bucket.batches) for bucket in buckets))
    fits = [
        fit(each.prefix_shape[2], each.suffix, at_once)._replace(batch=each.prefix_shape[1])
        for each in buckets
    ]
    return Plan(buckets, fits)


def attribution_flops(config: Config, examples: Sequence[Example], level: str) -> float:
    """The weight and edge products that the logit difference needs, with no padding."""
    pairs = Pairs(examples, Metric("logit_diff"))
    suffixes = pairs.suffix_lengths
    shared = packing.count_rows([pairs.prefix(*each) for each in enumerate(suffixes)])
    flops = cost.forward_flops(config, shared, 0)
    flops += 3 * cost.forward_flops(config, sum(suffixes), len(examples))
    if level == "edge":
        head_outputs = config.n_layers * config.n_heads * config.d_head
        flops += 2.0 * sum(suffixes) * config.d_model * (graph_of(config).n_edges + head_outputs)
    return flops


def _example_bytes(config: Config, level: str, prefix: int, suffix: int, answers: int) -> float:
    """The activations of one example in a batch."""
    d_model, d_mlp, d_heads = config.d_model, config.d_mlp, config.n_heads * config.d_head
    graph = graph_of(config)
    d_kv = config.n_kv_heads * config.d_head
    saved = d_heads + 2 * d_kv + (2 + config.output_norms) * d_model + d_mlp * (1 + config.gated)
    sites = 4 * (d_heads + (d_mlp if level == "neuron" else d_model))
    floats = suffix * config.n_layers * (saved + sites)
    floats += prefix * 2 * config.n_layers * d_kv
    floats += config.n_heads * max(2 * prefix**2, 4 * suffix * (prefix + suffix))
    floats += 3 * answers * config.vocab_size
    if level == "edge":
        floats += suffix * d_model * (graph.n_sources + 9 * config.n_heads)
        floats += 2 * graph.n_sources * graph.n_readers
    return 4.0 * floats
