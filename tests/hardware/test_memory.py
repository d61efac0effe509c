import re
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import circuitjax
from circuitjax import storage
from circuitjax.api.attribute import Attribute
from circuitjax.cli.main import main
from circuitjax.hardware import devices, tuning
from circuitjax.methods import eap
from circuitjax.methods.gradients import planning
from circuitjax.methods.gradients.batch import Scoring, basis_of
from circuitjax.methods.gradients.edge_rows import EdgeScores
from circuitjax.models import shapes
from circuitjax.models.loading import hub
from circuitjax.models.model import find_model
from circuitjax.models.rules import GRADIENT
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges, Nodes, parts_of
from circuitjax.passes import patcher
from circuitjax.passes.edges import EdgePass
from circuitjax.passes.labels import LabelBatcher
from circuitjax.passes.nodes import NodePass
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.tree_sweep import TreeSweep
from circuitjax.requests.calls import AttributeRequest
from circuitjax.tasks.metrics import built_in
from circuitjax.tasks.task import Example, Task
from tests import tiny

CARDS = Path(__file__).parents[2] / "models"


@pytest.mark.parametrize(
    ("card", "level", "prefix", "suffix", "count"),
    [("qwen3-8b", "edge", 0, 100, 2), ("gemma-2-2b", "node", 20, 40, 32)],
)
def test_the_compiler_agrees_with_the_plan_and_fits_40_gb(card, level, prefix, suffix, count):
    hardware = devices.Hardware(40e9, False, tuning.CPU)
    source = find_model(f"{CARDS / card}.toml", hardware=hardware, config_only=True)
    starts = [(i,) * prefix for i in range(count)]
    examples = [Example(s + (1,) * suffix, s + (2,) * suffix, (3,), (4,)) for s in starts]
    pairs = Pairs(examples, built_in("logit_diff"))
    parts = parts_of(graph_of(source.config), level)
    buckets, (fit,) = planning.plan(source, pairs, parts, count)
    ((_, batch),) = pairs.batches(buckets)
    net = shapes.abstract_transformer(source.config, source.dtype, tuning.CPU)
    scoring = Scoring(pairs.metric, basis_of(parts, GRADIENT, None))
    compiled = (
        eap.score_batch.trace(net, batch, scoring.basis.row_maker(), scoring=scoring)
        .lower()
        .compile()
    )
    sizes = compiled.memory_analysis()
    working = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    assert sizes.argument_size_in_bytes + working < 40e9
    assert fit.weights == pytest.approx(sizes.argument_size_in_bytes, rel=0.01)
    assert fit.peak - fit.weights == pytest.approx(working, rel=0.3)


@pytest.mark.parametrize("level", ["neuron", pytest.param("edge", marks=pytest.mark.optimized)])
def test_a_plan_by_place_covers_what_the_compiler_needs(level, pytestconfig):
    if level == "edge" and not pytestconfig.getoption("--optimized"):
        pytest.skip("The flags for quick compiles change these buffers, so it needs --optimized.")
    source = find_model(
        f"{CARDS}/gpt2.toml", hardware=devices.stated_hardware(80, 1, 1), config_only=True
    )
    spans = tuple(f"s{position // 2}" for position in range(32))
    task = Task(
        "t", tuple(Example((i,) * 32, (i + 99,) * 32, (3,), (4,), spans=spans) for i in range(16))
    )
    scorer = Attribute(
        source, task, AttributeRequest(level=level, per_example=True, batch_size=16, by="span")
    ).scorer
    ((_, batch),), (fit,) = scorer.pairs.batches(scorer.plan.buckets), scorer.plan.memory
    net = shapes.abstract_transformer(source.config, source.dtype, tuning.ACCELERATOR)
    tile = planning.tile_tokens(source)
    scoring = Scoring(scorer.pairs.metric, basis_of(scorer.parts, scorer.rule, tile))
    rows = EdgeScores.of(scorer.parts.graph) if level == "edge" else None
    sizes = (
        eap.score_batch.trace(net, batch, rows, scoring=scoring).lower().compile().memory_analysis()
    )
    working = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    assert fit.peak - fit.weights == pytest.approx(working, rel=0.3)


def test_a_plan_for_tiles_of_edges_covers_what_the_compiler_needs():
    hardware = devices.stated_hardware(80, 1, 1)
    source = find_model(
        f"{CARDS}/llama-3.2-3b.toml", dtype="float32", hardware=hardware, config_only=True
    )
    examples = [Example((i,) * 32, (i + 99,) * 32, (3,), (4,)) for i in range(32)]
    pairs = Pairs(examples, built_in("logit_diff"))
    parts = Edges(graph_of(source.config))
    buckets, (fit,) = planning.plan(source, pairs, parts, 32)
    net = shapes.abstract_transformer(source.config, source.dtype, tuning.ACCELERATOR)
    scoring = Scoring(pairs.metric, basis_of(parts, GRADIENT, planning.tile_tokens(source), True))
    traced = eap.score_batch.trace(
        net, next(pairs.batches(buckets))[1], scoring.basis.row_maker(), scoring=scoring
    )
    working = traced.lower().compile().memory_analysis().temp_size_in_bytes
    assert fit.peak - fit.weights == pytest.approx(working, rel=0.3)


@pytest.mark.parametrize("partners", [(), (0, *range(31))], ids=["equal", "aligned"])
@pytest.mark.parametrize("level", ["node", "neuron", "edge"])
def test_a_plan_for_masks_covers_what_the_compiler_needs(level, partners):
    hardware = devices.stated_hardware(80, 1, 1)
    source = find_model(
        f"{CARDS}/llama-3.2-3b.toml", dtype="float32", hardware=hardware, config_only=True
    )
    other = 31 if partners else 32
    examples = [
        Example((i,) * 32, (i + 99,) * other, (3,), (4,), partners=partners) for i in range(32)
    ]
    pairs, parts = Pairs(examples, built_in("logit_diff")), parts_of(graph_of(source.config), level)
    planned = patcher.Patcher(source, pairs, parts, "counterfactual", batch_size=32)
    ((_, batch),), (fit,) = planned.batches(), planned.plan.memory
    net = shapes.abstract_transformer(source.config, source.dtype, tuning.ACCELERATOR)

    def run(net, batch, keep):
        *ready, metric = patcher._prepare(net, batch, None, tuple(parts.sites), 0, pairs.metric)
        if level == "edge":
            entries = jnp.asarray(parts.graph.places())
            return metric.values(EdgePass(net, batch, *ready, parts, None, entries)(keep))
        return metric.values(NodePass(net, batch, *ready, parts, None)(keep))

    compiled = jax.jit(run).lower(net, batch, np.ones((1, parts.size), bool)).compile()
    working = compiled.memory_analysis().temp_size_in_bytes
    assert 0.7 * working < fit.peak - fit.weights < 2 * working


@pytest.mark.parametrize(
    "flags",
    ["--prompt_tokens=1000000000", "--prompt_tokens=1000 --num_examples=900000"],
)
def test_an_absurd_plan_is_refused_before_it_is_built(flags):
    with pytest.raises(SystemExit, match="the limit is"):
        main(["attribute", f"--model={CARDS}/gpt2.toml", "--dry_run", *flags.split()])


def test_a_sweeps_plan_counts_the_logits_of_every_token_of_every_label():
    hardware = devices.stated_hardware(40, 1, 1)
    source = find_model(f"{CARDS}/gemma-2-2b.toml", hardware=hardware, config_only=True)
    labels = tuple((first, 1, 2) for first in range(10))
    examples = [Example((i,) * 12, (i + 1,) * 12, *labels[:2], labels) for i in range(1000)]
    asked = LabelBatcher(examples, built_in("logit_diff"))
    zeroed = Patcher(source, Pairs(examples, asked.metric), Nodes(graph_of(source.config)), "zero")
    ((groups, masks, fit),) = TreeSweep(zeroed).plan
    logits_bytes = 4 * masks * len(next(asked.batches(groups))[1].read_rows) * 256_000
    assert fit.weights + 2 * logits_bytes < fit.peak < 30e9


@pytest.mark.parametrize(
    "flags",
    [
        "attribute --level=edge",
        "attribute --method=learned",
        "reuse --tasks=ioi",
        "prune --dtype=float32 --prompt_tokens=4 --device_gb=80",
        "skills --dtype=float32 --prompt_tokens=4 --device_gb=80",
        "check",
    ],
)
def test_a_dry_run_needs_only_a_card(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hub, "download", lambda *_: pytest.fail("Something was downloaded"))
    monkeypatch.chdir(tmp_path)
    name, *own = flags.split()
    plan = f"--model={CARDS}/qwen3-8b.toml", "--dry_run", "--prompt_tokens=100", "--device_gb=40"
    main([name, *plan, *own])
    needed = float(re.search(r"It fits: about (\S+) GB", capsys.readouterr().out)[1])
    assert 16 < needed < (80 if "float32" in flags else 40) and not any(tmp_path.iterdir())


def test_a_refusal_says_what_would_fit_and_that_does(capsys):
    flags = ["attribute", f"--model={CARDS}/qwen3-8b.toml", "--dry_run", "--prompt_tokens=50"]
    with pytest.raises(SystemExit, match=r"weights take 16\.4") as refusal:
        main([*flags, "--device_gb=16"])
    size, shards = re.search(
        r"device of (\d+) GB, or model_shards=(\d+)", str(refusal.value)
    ).groups()
    main([*flags, f"--device_gb={size}"])
    main([*flags, "--device_gb=16", f"--model_shards={shards}", f"--num_devices={shards}"])
    assert capsys.readouterr().out.count("It fits") == 2


def test_scores_stream_to_disk_and_are_mapped_when_read(tmp_path, monkeypatch):
    model, task = tiny.model("llama"), tiny.task(9)
    expected = circuitjax.attribute(model, task, level="edge", per_example=True)
    monkeypatch.setattr(devices, "total_memory", lambda: 10**10)
    monkeypatch.setattr(devices, "host_memory", lambda: 1000)
    monkeypatch.setattr(storage, "_MAPPED_BYTES", 100)
    monkeypatch.setattr(storage, "_COPIED_BYTES", 1000)
    found = circuitjax.attribute(model, task, level="edge", per_example=True, out=tmp_path / "run")
    assert isinstance(found.per_example, np.memmap) and not (tmp_path / "run/state").exists()
    found.save(tmp_path / "copy.npz")
    for rows in found.per_example, np.load(tmp_path / "copy.npz")["per_example"]:
        np.testing.assert_array_equal(rows, expected.per_example)
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=10))
    with pytest.raises(circuitjax.InputError, match="GB of disk"):
        circuitjax.attribute(model, task, level="edge", per_example=True, out=tmp_path / "full")


def test_values_that_are_not_finite_name_their_examples():
    model, task = tiny.model("llama"), tiny.task(5, lengths=(4, 4))
    spoilt = task.examples[3].correct[0]

    def steep(logits, correct, incorrect):  # Finite everywhere, with no finite slope in one row.
        return jnp.sqrt(logits[0] - logits[0] + (correct != spoilt))

    def undefined(logits, correct, incorrect):
        return jnp.log(logits[0] ** 2 * (correct != spoilt))

    with pytest.raises(circuitjax.InputError, match=r"not finite in rows \[4\]"):
        circuitjax.attribute(model, task, level="edge", metric=steep)
    with pytest.raises(circuitjax.InputError, match=r"not finite in rows \[4\]"):
        circuitjax.ablate(model, task, np.ones((1, 10), bool), metric=undefined)


def test_a_slurm_jobs_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text("1000\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "groups").write_text("0::/job/step\n")
    monkeypatch.setattr(devices, "_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(devices, "_GROUP_FILES", tmp_path)
    assert devices.host_memory() == 1000
