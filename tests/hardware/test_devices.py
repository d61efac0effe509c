import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import circuitjax
from circuitjax.hardware import sharding, tuning
from circuitjax.methods import eap
from circuitjax.methods.gradients.batch import Scoring, basis_of
from circuitjax.models.rules import GRADIENT
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Edges
from circuitjax.passes.pairs import Pairs
from tests import tiny
from tests.features.plain import Sae
from tests.hardware import jobs

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.save(tiny.hugging_face("llama", **jobs.SIZES), tmp_path_factory.mktemp("model"))
    Sae.random("m0", 16, size=25, k=5).save(folder / "sae")
    Sae.random("m0", 16, size=25).save(folder / "relu")
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    return jobs.results(circuitjax.load_model(folder))


def start(devices, *arguments, cwd=ROOT):
    environment = os.environ | tiny.QUICK_COMPILES
    environment |= {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=environment, **output
    )


def finish(*processes):
    try:
        return [(*each.communicate(timeout=400), each.returncode) for each in processes]
    finally:
        for each in processes:
            each.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def check(out, alone, mesh, held, names):
    found = np.load(out / "results.npz")
    assert (tuple(found["mesh"]), tuple(found["held"])) == (mesh, held)
    for name in names:
        np.testing.assert_allclose(found[name], alone[name], rtol=1e-4, atol=2e-5, err_msg=name)
    assert 0 < alone["acdc"].mean() < 1 and len(np.unique(alone["graphs"], axis=0)) > 2


def test_four_devices_give_the_result_of_one(folder, alone, tmp_path):
    ((_, errors, status),) = finish(start(4, "-m", jobs.__name__, folder, tmp_path / "out", 1))
    assert status == 0, errors
    check(tmp_path / "out", alone, (4, 1), (2, 16, 25), ("edges", "graphs"))


def test_two_processes_with_sharded_weights_give_it_too_and_one_writes(
    folder, alone, tmp_path, monkeypatch
):
    monkeypatch.setenv(tuning.VARIABLE, tuning.ACCELERATOR.name)
    port = free_port()
    each = [start(2, "-m", jobs.__name__, folder, tmp_path / f"{i}", 2, port, i) for i in (0, 1)]
    for _, errors, status in finish(*each):
        assert status == 0, errors
    for out in tmp_path / "0", tmp_path / "1":
        check(out, alone, (2, 2), (2, 8, 25), alone)
    assert [path.name for path in (tmp_path / "1").iterdir()] == ["results.npz"]
    assert json.loads((tmp_path / "0/runs/edges/run.json").read_text())["processes"] == 2


def test_a_grid_on_two_processes_goes_on_when_one_lacks_a_file(folder, tmp_path, monkeypatch):
    rows = ["clean,corrupted,correct,incorrect", *(f"{i:02}a,{i:02}b, x, y" for i in range(5))]
    for name in "0/first.csv", "0/second.csv", "1/second.csv":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join(rows))
    monkeypatch.setenv("CIRCUITJAX_SAVE_EVERY_S", "0")
    flags = f"--models={folder}", "--tasks=first.csv,second.csv", "--batch_size=4", "--out=out"
    flags += f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2"
    binary = ROOT / "experiments/attribution_grid.py"
    each = [start(1, binary, *flags, f"--process_id={i}", cwd=tmp_path / f"{i}") for i in (0, 1)]
    first, second = finish(*each)
    assert first[2] and second[2] and "Process 1 could not start" in first[1], first[1] + second[1]
    assert "1 of 2 cells" in first[0] and "cells" not in second[0]
    assert (tmp_path / "0/out/report.html").exists() and not (tmp_path / "1/out").exists()
    model = circuitjax.load_model(folder)
    expected = circuitjax.attribute(model, circuitjax.load_task(model, tmp_path / "0/second.csv"))
    found = circuitjax.Scores.load(next(tmp_path.glob("0/out/runs/*second"))).per_example
    np.testing.assert_allclose(found, expected.per_example, atol=1e-5)


def test_shards_must_divide_the_devices(folder):
    with pytest.raises(circuitjax.InputError, match="does not divide 1 device"):
        circuitjax.load_model(folder, model_shards=2)


@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [
        ("up.weight", (2, 16, 24), -1),
        ("down.weight", (2, 24, 16), -2),
        ("embedding", (261, 16), -1),
        ("up.weight", (2, 15, 25), None),
        ("up.bias", (2, 24), None),
    ],
)
def test_a_weight_is_sharded_along_an_axis_that_divides(name, shape, axis):
    assert sharding.sharded_axis(name, shape, 4) == axis


def test_every_product_has_the_stated_precision():
    model = tiny.model("gemma2")
    pairs = Pairs.of(model, jobs.TASK, None)
    ((_, batch),) = pairs.batches(pairs.plan(1e9, lambda *_: 8))

    def precisions():
        scoring = Scoring(pairs.metric, basis_of(Edges(graph_of(model.config)), GRADIENT, None))
        lowered = eap.score_batch.trace(
            model.transformer, batch, scoring.basis.row_maker(), scoring=scoring
        ).lower()
        products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
        return {line.partition("precision = [")[2].partition(",")[0] for line in products}

    assert precisions() == {"HIGHEST"}
    with jax.default_matmul_precision("high"):
        assert precisions() == {"HIGH"}
        with pytest.raises(circuitjax.InputError, match="precision highest"):
            circuitjax.prune(model, "a")


def test_sharded_transcoders_on_two_processes_give_circuit_tracers_graph(data, tmp_path):
    case = data / "transcoders/llama_per_layer"
    program = (
        "-c",
        "from circuitjax.cli.main import main; main()",
        "explain",
        f"--model={case}/model",
    )
    flags = f"--dictionary={case}/transcoders", "--text=the capital of France is Paris", "--out=out"
    flags += "--accept=poor_dictionary", "--model_shards=2", "--num_processes=2"
    flags += (f"--coordinator=127.0.0.1:{free_port()}",)
    each = [start(2, *program, *flags, f"--process_id={i}", cwd=tmp_path) for i in (0, 1)]
    for _, errors, status in finish(*each):
        assert status == 0, errors
    found, expected = np.load(tmp_path / "out/graphs/0.npz"), np.load(case / "expected.npz")
    for score in "replacement_score", "completeness_score":
        assert found[score] == pytest.approx(expected[score], abs=1e-4)
    into_features = found["constant"][found["neuron"] >= 0]
    np.testing.assert_allclose(into_features, expected["constant"][: len(into_features)], atol=1e-4)
