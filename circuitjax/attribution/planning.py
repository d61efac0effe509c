"""What attribution costs, and the batches that follow from it."""

from collections.abc import Sequence

import psutil
from jax.typing import DTypeLike

from circuitjax import devices
from circuitjax.errors import InputError
from circuitjax.models import cost
from circuitjax.models.config import Config
from circuitjax.models.graphs import graph_of
from circuitjax.patching.pairs import Bucket, Pairs
from circuitjax.tasks import packing
from circuitjax.tasks.metrics import Metric
from circuitjax.tasks.task import Example


def plan(
    config: Config, dtype: DTypeLike, pairs: Pairs, level: str, batch_size: int | None
) -> list[Bucket]:
    """Every batch of a run. One that would not fit in memory is refused now, not when it comes."""
    answers = pairs.metric.widths(pairs.examples)[0]
    rows = devices.target_rows() // devices.IN_PROGRESS

    def size(prefix: int, suffix: int) -> int:
        return devices.fit_batch(
            rows // suffix,
            each=devices.IN_PROGRESS * _example_bytes(config, level, prefix, suffix, answers),
            fixed=cost.weight_bytes(config, dtype),
            asked=batch_size and min(batch_size, len(pairs.examples)),
            what=f"{level} scores and prompts of {prefix + suffix} tokens",
        )

    # A token of padding goes through three passes.
    return pairs.plan(cost.compile_cost_in_tokens(config) / 3, size)


def check_kept_scores(examples: int, names: int) -> None:
    """Refuses scores that would outgrow the host's memory, which they fill only as batches end."""
    needed, memory = 4 * examples * names, psutil.virtual_memory().total
    if needed > 0.85 * memory:
        raise InputError(
            f"Keeping {names:,} scores for each of {examples:,} examples needs {needed / 1e9:.1f} "
            f"GB, and the machine has {memory / 1e9:.1f} GB. Use fewer examples, or keep only "
            "the means: leave out per_example."
        )


def attribution_flops(config: Config, examples: Sequence[Example], level: str) -> float:
    """The weight and edge products that the logit difference needs, with no padding."""
    pairs = Pairs(examples, Metric("logit_diff"))
    suffixes = [pairs.suffix_length(index) for index in range(len(examples))]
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
    saved = 3 * d_heads + 3 * d_model + d_mlp * (1 + config.gated)
    sites = 4 * (d_heads + (d_mlp if level == "neuron" else d_model))
    floats = suffix * config.n_layers * (saved + sites)
    floats += prefix * (2 * config.n_layers * config.n_kv_heads * config.d_head + 3 * d_mlp)
    floats += 4 * config.n_heads * (prefix + suffix) ** 2 + 3 * answers * config.vocab_size
    if level == "edge":
        floats += suffix * d_model * (graph.n_sources + 9 * config.n_heads)
        floats += 2 * graph.n_sources * graph.n_readers
    return 4.0 * floats
