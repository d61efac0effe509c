import json
from pathlib import Path

import jax
import numpy as np
import pytest

import circuitjax
from circuitjax.cli import binary
from circuitjax.models.model import find_model
from experiments import gpu_benchmark
from experiments.benchmarks import agreement, checkpoint, counts, program, results, workload
from experiments.benchmarks.gpu_suites import Parts
from experiments.benchmarks.results import Outcome
from experiments.benchmarks.workload import Job
from tests import tiny

SMALL = tiny.settings("gpt2", layers=3, vocab_size=1000, n_head=2)
LARGE = {name: x for name, x in tiny.settings("llama").items() if name != "rope_scaling"}

# Three turns of a loop that multiplies by a layer of a stack, and stores the result in another.
HLO = """
%sliced (p0: bf16[3,8,4], p1: s32[]) -> bf16[8,4] {
  %p0 = bf16[3,8,4]{2,1,0} parameter(0)
  %p1 = s32[] parameter(1)
  %ds = bf16[1,8,4]{2,1,0} dynamic-slice(%p0, %p1, %p1, %p1), dynamic_slice_sizes={1,8,4}
  ROOT %b = bf16[8,4]{1,0} bitcast(%ds)
}

%stored (q0: f32[3,2,4], q1: f32[1,2,4], q2: s32[]) -> f32[3,2,4] {
  %q0 = f32[3,2,4]{2,1,0} parameter(0)
  %q1 = f32[1,2,4]{2,1,0} parameter(1)
  %q2 = s32[] parameter(2)
  ROOT %dus = f32[3,2,4]{2,1,0} dynamic-update-slice(%q0, %q1, %q2, %q2, %q2)
}

%body (t: (s32[], bf16[2,8], bf16[3,8,4], f32[3,2,4])) -> f32[3,2,4] {
  %t = (s32[], bf16[2,8]{1,0}, bf16[3,8,4]{2,1,0}, f32[3,2,4]{2,1,0}) parameter(0)
  %i = s32[] get-tuple-element(%t), index=0
  %x = bf16[2,8]{1,0} get-tuple-element(%t), index=1
  %stack = bf16[3,8,4]{2,1,0} get-tuple-element(%t), index=2
  %all = f32[3,2,4]{2,1,0} get-tuple-element(%t), index=3
  %w = bf16[8,4]{1,0} fusion(%stack, %i), kind=kLoop, calls=%sliced
  %y = (f32[2,4]{1,0}, s8[4096]{0}) custom-call(%x, %w), custom_call_target="__cublas$lt$matmul", \
backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}
  %y0 = f32[1,2,4]{2,1,0} get-tuple-element(%y), index=0
  ROOT %new = f32[3,2,4]{2,1,0} fusion(%all, %y0, %i), kind=kLoop, calls=%stored
}

ENTRY %main (a: f32[3,2,4]) -> f32[3,2,4] {
  %a = f32[3,2,4]{2,1,0} parameter(0)
  ROOT %loop = f32[3,2,4]{2,1,0} while(%a), condition=%c, body=%body, \
backend_config={"known_trip_count":{"n":"3"}}
}
"""


def test_every_part_runs_offline(rehearsal):
    rehearsal("small", SMALL)
    rehearsal("large", LARGE)
    flags = "--small_model=small.toml", "--large_model=large.toml", "--seconds=0", "--repeats=1"
    binary.run(
        "", gpu_benchmark.define, gpu_benchmark.run, [*flags, "--dtype=float32", "--out=out"]
    )
    files = {path.name for path in Path("out").iterdir()}
    assert files == {"gpu_benchmark.json", "gpu_benchmark.csv", "logs"}
    saved = json.loads(Path("out/gpu_benchmark.json").read_text())["cases"]
    assert {case["suite"] for case in saved} == {"machine", *gpu_benchmark.PARTS}
    found = {case["name"]: case["values"] for case in saved}
    for ours, theirs in (
        *(
            (x, f"hooks_{x}")
            for x in ("nodes", "nodes_half_shared", "sweep", "small_nodes", "graphs")
        ),
        ("secant", "hooks_eap_ig"),
        ("secant_half_shared", "hooks_eap_ig_half_shared"),
    ):
        assert found[theirs]["difference"] < 1e-4
        assert found[ours]["speedup"][theirs] == found[ours]["rate"] / found[theirs]["rate"]
    assert found["edges"]["difference"] < 1e-4 and "nodes" in found["edges"]["speedup"]
    assert found["secant"]["speedup"].keys() == {"eap", "eap_ig", "hooks_eap_ig"}
    assert found["secant_memory_15"]["memory_over_eap"] > 0
    assert found["loading"]["load_over_read"] > 0
    assert all(found[name]["same_bytes"] for name in ("command", "shallow_edges", "pruned"))
    assert found["search"]["seconds_per_graph"] > 0
    assert found["pruned_on_a_cpu"]["equal"] == 4


@pytest.mark.parametrize("scale", [1.01, np.nan])
@pytest.mark.parametrize("part, name", [("small", "small_nodes"), ("agreement", "shallow_nodes")])
def test_results_that_disagree_get_no_ratio(part, name, scale, tmp_path):
    cases = Parts({"small": SMALL}, Job(), {"float32": 0}, True, tmp_path).cases(part)
    (first,) = (case for case in cases if case.name == name)
    (second,) = (case for case in cases if case.reference == name)
    rows = np.full((2, 3), 1e-3)  # A hundredth of these is within the limit as a difference.
    ours = Outcome(first, {"rate": 6}, {"rows": rows})
    right, wrong = (
        results.checked(Outcome(second, {"rate": 4}, {"rows": x * rows}), ours) for x in (1, scale)
    )
    assert wrong.error and not right.error
    assert "speedup" not in results.with_ratios([ours, wrong])[0].values


def test_a_wrong_graph_is_told_from_rounding(tmp_path, monkeypatch):
    monkeypatch.setenv(workload.FOLDER_VARIABLE, str(tmp_path))
    job = Job(str(checkpoint.write(tmp_path / "model", SMALL, "float32")))
    graphs = agreement.graphs(job)["graphs"]
    graphs[2, 5, 0] ^= True
    np.savez(tmp_path / "wrong.npz", graphs=graphs)
    compared = agreement.same_graphs(job, "wrong")
    assert compared["equal"] == 3 and "logit margin" in compared["error"]
    task = circuitjax.load_task(circuitjax.load_model(job.model), "ioi", num_examples=32)
    assert {len(e.correct) for e in task.examples} == {1}
    assert max(len(e.clean) for e in task.examples) < 18


def test_pairs_share_what_the_job_says_and_nothing_more():
    job = Job(pairs="random", tokens=6, shared=2, count=50)
    clean, corrupted, answers = workload.tokens(job, 3)
    assert ((clean == corrupted) == (np.arange(6) < 2)).all()
    assert (answers[:, 0] != answers[:, 1]).all()


def test_a_kernel_compiles_from_a_card_without_weights(rehearsal):
    rehearsal("large", LARGE)
    job = Job(pairs="random", tokens=4, count=2, level="edge", method="secant")
    source = find_model("large.toml", config_only=True)
    compiled, batch_size, _ = counts.kernel(source, job, jax.devices()[0])
    assert batch_size <= 2 and compiled.memory_analysis().temp_size_in_bytes > 0


def test_a_compiled_program_is_counted_by_what_each_launch_touches():
    launches = program.launches(HLO, default_turns=1)
    assert [(each.times, each.bytes) for each in launches] == [(3, 132), (3, 128), (3, 68)]
    assert program.flops_by_dtype(launches) == {"bf16": 3 * 2 * 2 * 8 * 4}
