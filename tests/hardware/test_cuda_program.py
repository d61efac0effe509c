"""The kernels as they are lowered for CUDA, at real sizes: their dtypes, products and bytes."""

import collections
import math
from pathlib import Path

import jax
import jax.extend
import numpy as np
import pytest

from circuitjax.hardware import devices, tuning
from circuitjax.methods import eap, secant
from circuitjax.methods.gradients import planning
from circuitjax.methods.gradients.batch import Scoring, basis_of
from circuitjax.models import cost, shapes
from circuitjax.models.model import find_model
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Nodes, parts_of
from circuitjax.passes import tree_kernels
from circuitjax.passes.labels import LabelBatcher
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.tree_sweep import TreeSweep
from circuitjax.tasks.metrics import built_in
from circuitjax.tasks.task import Example

CARDS = Path(__file__).parents[2] / "models"
METRIC, RULE = built_in("logit_diff"), secant.Secant.rule
Product = collections.namedtuple("Product", "flops bytes dtypes precision")


def on_an_h100(card, dtype):
    hardware = devices.stated_hardware(85, 1, 1)
    source = find_model(f"{CARDS / card}.toml", dtype=dtype, hardware=hardware, config_only=True)
    return source, shapes.abstract_transformer(source.config, dtype, tuning.ACCELERATOR)


def examples(count, prefix, suffix):
    starts = [(index,) * prefix for index in range(count)]
    return [
        Example((*s, i, *[1] * (suffix - 1)), (*s, *[i + 1] * suffix), (3,), (4,))
        for i, s in enumerate(starts)
    ]


def scoring_kernel(card, level, dtype="bfloat16", prefix=0, suffix=32):
    """The traced kernel of a large run, and the examples of one batch."""
    source, net = on_an_h100(card, dtype)
    pairs = Pairs(examples(1024, prefix, suffix), METRIC)
    parts = parts_of(graph_of(source.config), level)
    plan = planning.plan(source, pairs, parts, None, RULE)
    indices, batch = next(pairs.batches(plan.buckets))
    basis = basis_of(parts, RULE, planning.tile_tokens(source), level == "edge")
    scoring = Scoring(METRIC, basis, planning.trimming_pays(source, pairs, plan, 3))
    traced = eap.score_batch.trace(net, batch, scoring.basis.row_maker(), scoring=scoring)
    return traced, source.config, [pairs.examples[index] for index in indices]


def for_cuda(traced):
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def products(traced):
    """Every product that the results need on a GPU, once for each turn of the loops around it."""
    from jax.interpreters.partial_eval import dce_jaxpr

    def walk(jaxpr, times):
        for equation in jaxpr.eqns:
            inner = list(jax.extend.core.jaxprs_in_params(equation.params))
            if platforms := equation.params.get("branches_platforms"):
                inner = [inner[platforms.index(None)]]
            for each in inner:
                yield from walk(each, times * equation.params.get("length", 1))
            if equation.primitive.name == "dot_general":
                left, right, result = (x.aval for x in (*equation.invars, *equation.outvars))
                summed = equation.params["dimension_numbers"][0][0]
                flops = 2 * result.size * math.prod(left.shape[axis] for axis in summed)
                size = sum(x.size * x.dtype.itemsize for x in (left, right, result))
                dtypes = {left.dtype.name, right.dtype.name}
                yield Product(
                    times * flops, times * size, dtypes, str(equation.params["precision"])
                )

    jaxpr = traced.jaxpr.jaxpr
    return list(walk(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], 1))


def share_in_bfloat16(found):
    return sum(p.flops for p in found if p.dtypes == {"bfloat16"}) / sum(p.flops for p in found)


def assert_only_queries_and_keys_are_wide(found, config, batch, length):
    """Both runs match them, the backward pass does both again, and each side has a gradient."""
    matches = 6 * 2 * len(batch) * config.n_layers * config.n_heads * config.d_head * length**2
    assert 0 < sum(p.flops for p in found if p.dtypes != {"bfloat16"}) <= matches


@pytest.mark.parametrize(
    ("card", "prefix", "suffix"),
    [("llama-3.2-3b", 0, 32), ("llama-3.2-3b", 29, 31), ("gpt2", 0, 32), ("gemma-2-2b", 0, 32)],
)
def test_node_scores_do_only_the_needed_products_in_bfloat16(card, prefix, suffix):
    traced, config, batch = scoring_kernel(card, "node", prefix=prefix, suffix=suffix)
    found = products(traced)
    assert len(batch) * suffix > 4000
    assert_only_queries_and_keys_are_wide(found, config, batch, prefix + suffix)
    needed = planning.attribution_flops(config, batch, Nodes(graph_of(config)))
    assert 0.99 < sum(p.flops for p in found) / needed < 1.05


def test_each_source_and_reader_is_built_once_and_multiplied_once():
    per_token = {}
    for level in "node", "edge":
        traced, config, batch = scoring_kernel("llama-3.2-3b", level)
        found = products(traced)
        per_token[level] = np.sum([(p.flops, p.bytes) for p in found], axis=0) / (32 * len(batch))
    assert share_in_bfloat16(found) > 0.995
    graph, (flops, moved) = graph_of(config), per_token["edge"] - per_token["node"]
    ends = graph.n_sources + graph.n_readers
    needed = 2 * config.d_model * (graph.n_sources * graph.n_readers + ends * config.d_head)
    assert 1 < flops / needed < 1.1
    # Writing the ends and reading them is twice their size. The rest is the weights, once a tile,
    # and the sources again for each kind of reader. Scoring by layer reads them 28 times.
    assert moved < 3.5 * ends * config.d_model * 2


def test_a_sweep_is_in_bfloat16_but_for_queries_and_keys():
    source, net = on_an_h100("llama-3.2-3b", "bfloat16")
    config, asked = source.config, LabelBatcher(examples(512, 0, 32), METRIC)
    nodes = Nodes(graph_of(source.config))
    zeroed = Patcher(source, Pairs(asked.examples, METRIC), nodes, "zero")
    ((groups, masks, _),) = TreeSweep(zeroed).plan
    _, batch = next(asked.batches(groups))
    keep = np.ones((masks, 1, nodes.size), bool)
    rows = len(batch.packed.tokens)
    streams = jax.ShapeDtypeStruct((config.n_layers, masks, rows, config.d_model), "float32")
    arguments = net, batch, {site: zeroed.constants[site] for site in nodes.sites}, keep, streams, 0
    traced = tree_kernels.ablate_batch.trace(*arguments, parts=nodes, metric=METRIC)
    assert rows > 8000 and share_in_bfloat16(products(traced)) > 0.995


@pytest.mark.parametrize("precision", [None, "BF16_BF16_F32_X3"])
def test_float32_products_have_the_stated_precision(precision):
    with jax.default_matmul_precision(precision):
        traced, config, batch = scoring_kernel("gpt2", "edge", dtype="float32")
        program = for_cuda(traced)
    found = products(traced)
    assert all(p.dtypes == {"float32"} and (precision or "HIGHEST") in p.precision for p in found)
    assert sum(p.flops for p in found) > 2 * 32 * len(batch) * cost.token_flops(config)
    assert ("num_primitive_operations = 3" in program) == bool(precision)


def test_a_precision_for_float32_leaves_bfloat16_products_alone():
    with jax.default_matmul_precision("BF16_BF16_F32_X3"):
        traced, _, _ = scoring_kernel("gpt2", "node")
        lines = [line for line in for_cuda(traced).splitlines() if "num_primitive_op" in line]
    assert lines and not any("xbf16>" in line for line in lines)  # Queries and keys are float32.
