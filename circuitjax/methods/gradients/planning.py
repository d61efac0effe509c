"""What attribution costs, and the batches that follow from it."""

import itertools
from collections.abc import Sequence

from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods.gradients.basis import Basis
from circuitjax.methods.gradients.batch import basis_of
from circuitjax.methods.gradients.rows import row_size
from circuitjax.models import cost
from circuitjax.models.model import Model, hardware_of
from circuitjax.models.rules import GRADIENT, Rule
from circuitjax.parts.config import Config
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Parts
from circuitjax.passes.pairs import Pairs, Plan
from circuitjax.passes.planner import Planner
from circuitjax.tasks.metrics import built_in
from circuitjax.tasks.task import Example

# Of the memory that the weights leave, the most that a tile of edge scores takes.
_TILE_SHARE = 1 / 6


def plan(
    model: Model,
    pairs: Pairs,
    parts: Parts,
    batch_size: int | None,
    rule: Rule = GRADIENT,
    shares_runs: bool = True,
    only: Sequence[int] | None = None,
) -> Plan:
    """Every batch of a run. One that would not fit in memory is refused now, not when it comes.

    With `shares_runs`, a prompt that several pairs of a batch have is run once.
    """
    config, planner = model.config, Planner(model, parts.dictionaries)
    hardware = planner.hardware
    count = len(pairs.examples)
    logits = pairs.widths[0] if pairs.metric.reads_vocabulary else 0
    basis = basis_of(parts, rule, tile_tokens(model))
    # A CPU copies and repacks the weights for each batch, and a node's rows are small.
    rows = hardware.tuning.batch_rows // (1 if parts.is_few else hardware.host_threads)
    threads = basis.batches_at_once(hardware)

    def fit(prefix: int, suffix: int, at_once: int = min(threads, count)) -> MemoryEstimate:
        fixed = 0.0
        if tile := basis.tile_tokens:
            fixed += _tile_bytes(model, min(tile, count * suffix))
        if parts.places or basis.is_sparse:
            # The sum of the rows, in float64, and a copy as it is saved.
            fixed += 16 * row_size(parts)
        at_places = f" at {len(parts.places):,} places" if parts.places else ""
        return planner.fit(
            f"{parts.level} scores{at_places} and prompts of {prefix + suffix} tokens",
            rows // suffix,
            _example_bytes(planner, basis, prefix, suffix, logits),
            fixed=fixed,
            at_once=at_once,
            asked=batch_size and min(batch_size, count),
        )

    # A token of padding goes through three passes.
    compile_cost = hardware.tuning.compile_flops / cost.token_flops(config) / 3
    buckets = pairs.plan(
        compile_cost,
        lambda *sizes: fit(*sizes).batch,
        replicas=hardware.replicas,
        only=only,
        prefix_cost=100 / config.d_model,  # Attention grows with the width, and weights its square.
    )
    if shares_runs:
        most = (fit(each.prefix, each.suffix).batch for each in buckets)
        buckets = [*map(pairs.with_twins, buckets, most, itertools.repeat(hardware.replicas))]
    at_once = min(threads, sum(len(bucket.batches) for bucket in buckets))
    memory = [fit(each.prefix, each.suffix, at_once)._replace(batch=each.size) for each in buckets]
    return Plan(buckets, memory)


def trimming_pays(model: Model, pairs: Pairs, plan: Plan, passes: int) -> bool:
    """Whether running the last layer at the answers alone saves more than compiling it costs."""
    tokens, read = sum(pairs.suffix_lengths), len(pairs.examples) * pairs.widths[0]
    saved = tokens * cost.token_flops(model.config) - cost.forward_flops(model.config, tokens, read)
    tuned = hardware_of(model).tuning
    return passes * saved > len(plan.buckets) * tuned.trimming_share * tuned.compile_flops


def tile_tokens(model: Model) -> int | None:
    """The most tokens in a tile of edge scores, or None where edges are scored by layer."""
    hardware = hardware_of(model)
    if hardware.tuning.edge_tile_bytes is None:
        return None
    spare = hardware.memory - Planner(model).weights
    budget = min(hardware.tuning.edge_tile_bytes, _TILE_SHARE * spare)
    return max(1, int(budget / (_tile_bytes(model, 1) - _tile_bytes(model, 0))))


def attribution_flops(config: Config, examples: Sequence[Example], parts: Parts) -> float:
    """The weight and edge products that the logit difference needs, with no padding."""
    pairs = Pairs(examples, built_in("logit_diff"))
    suffixes = pairs.suffix_lengths
    flops = cost.forward_flops(config, pairs.prefix_rows(), 0)
    flops += 3 * cost.forward_flops(config, sum(suffixes), len(examples))
    return flops + sum(suffixes) * basis_of(parts, GRADIENT, None).token_flops(config)


def _tile_bytes(model: Model, tokens: int) -> float:
    """The folded q, k and v weights, and a tile's sources beside its q, k or v readers."""
    config, graph = model.config, graph_of(model.config)
    projected = (config.n_heads + 2 * config.n_kv_heads) * config.d_head
    rows = config.n_layers * projected + 2 * tokens * graph.n_sources
    return Planner(model).narrow * config.d_model * rows


def _example_bytes(planner: Planner, basis: Basis, prefix: int, suffix: int, answers: int) -> float:
    """The activations of one example in a batch."""
    runs = 2 if basis.rule.conserves else 1  # The runs that the backward pass looks at.
    total = planner.backward(suffix, runs) + planner.past(prefix)
    total += planner.recorded(suffix, ("z", basis.parts.mlp_site))  # The changes.
    patterns = 2 * runs * (planner.layer(suffix, prefix + suffix) - planner.layer(suffix, 0))
    total += 2 * planner.layer(prefix, prefix) + 2 * planner.layer(suffix, prefix + suffix)
    narrow, wide = basis.numbers(planner.model.config, prefix, suffix)
    return (
        total + patterns + 3 * runs * planner.logits(answers) + planner.narrow * narrow + 4 * wide
    )
