import importlib
import json
import pickle
import pkgutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

import circuitjax
from circuitjax.cli import binary
from experiments import gpu_benchmark
from experiments.benchmarks.gpu import agreement, checkpoint, jobs, parts, processes, program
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


@pytest.fixture
def fewer_processes(monkeypatch):
    """Only the steps that change or restrict their process get one. The others share imports."""
    monkeypatch.syspath_prepend(Path(gpu_benchmark.__file__).parent)
    for name, value in tiny.QUICK_COMPILES.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    apart = importlib.import_module("benchmarks.gpu.processes").run

    def run(function, *arguments, environment):
        if function in ("ours.loading", "ours.readme_command", "agreement.against_the_cpu"):
            return apart(function, *arguments, environment=environment)
        step = pkgutil.resolve_name(f"benchmarks.gpu.{function}")
        return (pickle.loads(pickle.dumps(x)) for x in step(*pickle.loads(pickle.dumps(arguments))))

    monkeypatch.setattr("benchmarks.gpu.processes.run", run)


def test_every_part_runs_offline(tmp_path, monkeypatch, fewer_processes):
    monkeypatch.chdir(tmp_path)
    for name, settings in ("small", SMALL), ("large", LARGE):
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        (tmp_path / f"{name}.toml").write_text("\n".join(['model = "none/x"', "[config]", *lines]))
    flags = "--small_model=small.toml", "--large_model=large.toml", "--seconds=0", "--repeats=1"
    binary.run(
        "", gpu_benchmark.define, gpu_benchmark.run, [*flags, "--dtype=float32", "--out=out"]
    )
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["gpu_benchmark.json"]
    saved = json.loads((tmp_path / "out/gpu_benchmark.json").read_text())["rows"]
    rows = {row["name"]: row["values"] for row in saved}
    hooks, ours = (rows[f"large, ablation sweep{by}"] for by in (", by PyTorch hooks", ""))
    assert hooks["ratio"] == pytest.approx(ours["rate"] / hooks["rate"]) and hooks["error"] < 1e-4
    assert sum("ratio" in values for values in rows.values()) == 9
    beside = rows["large, secant scores of edges, half shared, beside EAP-IG in PyTorch"]
    ours = rows["large, secant scores of edges, half shared"]
    assert beside["error"] < 1e-4 and beside["ratio"] == pytest.approx(
        ours["rate"] / beside["rate"]
    )
    assert rows["small, attribution graphs, by PyTorch hooks"]["error"] < 1e-4
    assert rows["The README's command"]["same_bytes"]
    assert rows["small, greedy search"]["seconds_per_graph"] > 0
    assert rows["Against a CPU, pruned graphs"]["equal"] == 4


@pytest.mark.parametrize("scale", [1.01, np.nan])
def test_results_that_disagree_get_no_ratio(scale, tmp_path):
    benchmark, rows = parts.Benchmark({}, "float32", 1, 1, tmp_path), np.ones((2, 3))
    row, theirs = parts.Row("nodes", "", {}), {"rate": 4, "rows": rows}
    assert benchmark._compared(row, {"rate": 6, "rows": rows}, theirs, "").values["ratio"] == 1.5
    wrong = benchmark._compared(row, {"rate": 6, "rows": scale * rows}, theirs, "")
    assert wrong.failed and "ratio" not in wrong.values


def test_a_wrong_graph_or_score_is_told_from_rounding(tmp_path):
    folder = checkpoint.write(tmp_path / "model", SMALL, "float32")
    found = next(agreement.results(folder, "float32"))
    found["graphs"][2, 5, 0] ^= True
    found["node scores"] = 1.5 * found["node scores"]
    compared = next(agreement.against_the_cpu(folder, found))
    assert compared["equal"] == 3 and compared["margin"] > parts._NEAR_TIE_LOGITS
    assert compared["errors"] == pytest.approx({"node scores": 0.5, "edge scores": 0}, abs=1e-6)
    task = circuitjax.load_task(circuitjax.load_model(folder), "ioi", num_examples=32)
    assert {len(e.correct) for e in task.examples} == {1}
    assert max(len(e.clean) for e in task.examples) < 18


def test_a_part_that_cannot_run_says_why(tmp_path):
    with pytest.raises(processes.FailedError, match=r"InputError: .* is not a folder"):
        list(processes.run("ours.search", tmp_path / "absent", 1))


def test_pairs_share_what_the_job_says_and_nothing_more():
    clean, corrupted, answers = jobs.Job("", "node", 6, shared=2, count=50).arrays(3)
    assert ((clean == corrupted) == (np.arange(6) < 2)).all()
    assert (answers[:, 0] != answers[:, 1]).all()


def test_a_compiled_program_is_counted_by_what_each_launch_touches():
    launches = program.launches(HLO, default_turns=1)
    assert [(each.times, each.bytes) for each in launches] == [(3, 132), (3, 128), (3, 68)]
    assert program.flops_by_dtype(launches) == {"bf16": 3 * 2 * 2 * 8 * 4}
