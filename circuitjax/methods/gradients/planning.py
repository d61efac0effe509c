"""What attribution costs, and the batches that follow from it."""

from collections.abc import Callable, Iterator, Sequence

from circuitjax.errors import InputError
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
from circuitjax.passes import batching, packing
from circuitjax.passes.pairs import Bucket, Pairs, Plan
from circuitjax.passes.planner import Planner
from circuitjax.tasks.metrics import built_in
from circuitjax.tasks.task import Example

# Of the memory that the weights leave, the most that a tile of edge scores takes.
_TILE_SHARE = 1 / 6

# Packing and unpacking the rows around each product makes the same work take this much longer.
_MOVING_ROWS = 1.07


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
    planner = Planner(model, parts.dictionaries)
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

    buckets = _buckets(model, pairs, lambda *sizes: fit(*sizes).batch, shares_runs, only)
    at_once = min(threads, sum(len(bucket.batches) for bucket in buckets))
    memory = [fit(each.prefix, each.suffix, at_once)._replace(batch=each.size) for each in buckets]
    return Plan(buckets, memory)


def _buckets(
    model: Model,
    pairs: Pairs,
    batch_size: Callable[[int, int], int],
    shares_runs: bool,
    only: Sequence[int] | None,
) -> list[Bucket]:
    """The buckets, each in the form that takes the least work: plain, with twins, or packed."""
    hardware, width = hardware_of(model), model.config.d_model

    def work(bucket: Bucket) -> float:
        """In rows of the weights' products. Each costs about `d_model` entries of a pattern."""
        entries = bucket.prefix**2 + 3 * bucket.suffix * (bucket.prefix + bucket.suffix)
        rows = bucket.rows + len(bucket.batches) * bucket.size * entries / width
        return rows * (_MOVING_ROWS if bucket.packed_rows else 1)

    def cheapest(bucket: Bucket) -> Bucket:
        if shares_runs:
            most = batch_size(bucket.prefix, bucket.suffix)
            bucket = pairs.with_twins(bucket, most, hardware.replicas)
        return min([bucket, *_packed(pairs, bucket, batch_size, hardware.replicas)], key=work)

    buckets = pairs.plan(
        # A token of padding goes through three passes.
        hardware.tuning.compile_flops / cost.token_flops(model.config) / 3,
        batch_size,
        replicas=hardware.replicas,
        only=only,
        prefix_cost=100 / width,  # Attention grows with the width, and weights with its square.
    )
    return [*map(cheapest, buckets)]


def _packed(
    pairs: Pairs, bucket: Bucket, batch_size: Callable[[int, int], int], replicas: int
) -> Iterator[Bucket]:
    """Two ways to pack its suffixes: with alike prefixes together, and in level batches."""
    lengths = {index: pairs.suffix_lengths[index] for batch in bucket.batches for index in batch}
    prefixes = {index: pairs.prefix(index, length) for index, length in lengths.items()}
    longest = max(map(len, prefixes.values()))
    try:
        most = batch_size(longest, bucket.suffix)
    except InputError:  # These longer prefixes do not fit in memory.
        return
    alike = batching.even_batches(sorted(lengths, key=prefixes.__getitem__), most, replicas)
    sizes = {index: (3 * length, len(prefixes[index])) for index, length in lengths.items()}
    for batches in alike, batching.level_batches(sizes, len(alike)):
        # A batch is filled up with its last example, so the shortest comes last.
        batches, size = [sorted(x, key=lambda i: -lengths[i]) for x in batches], len(alike[0])
        own = max(sum(lengths[i] for i in x) + (size - len(x)) * lengths[x[-1]] for x in batches)
        shared = max(packing.count_rows([prefixes[i] for i in x]) for x in batches)
        yield Bucket(
            batches, size, longest, bucket.suffix, batching.round_up(shared), packed_rows=own
        )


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
