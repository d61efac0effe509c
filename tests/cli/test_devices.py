"""What a command says of its devices, and which settings it takes for them."""

import json
import os
import re
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import circuitjax
from circuitjax.cli import device_notice
from circuitjax.cli.main import main
from circuitjax.hardware import devices, tuning
from tests import tiny

ROOT = Path(__file__).parents[2]
PLAN = f"--model={ROOT}/models/qwen3-8b.toml", "--dry_run", "--prompt_tokens=4"
LISTING = "NVIDIA H200"

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="It is about a CPU.")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Installs a program of that name, on a machine where the user has not chosen the CPU."""
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    chosen = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", None)

    def install(output, status=0):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{output}'\nexit {status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    yield install
    jax.config.update("jax_platforms", chosen)


@pytest.mark.parametrize("command", ["attribute", "reuse --tasks=ioi", "prune", "skills", "check"])
def test_each_command_prints_its_devices(command, capsys):
    main([*command.split(), "--model=distilbert/distilgpt2", "--dry_run", "--prompt_tokens=4"])
    assert capsys.readouterr().out.startswith("Devices: 1 x CPU\n")


def test_a_card_that_jax_cannot_use_gets_the_readmes_install_line(nvidia_smi):
    nvidia_smi(LISTING)
    with pytest.warns(circuitjax.InputWarning, match=r"card \(NVIDIA H200\) that JAX") as caught:
        device_notice.announce_devices()
    line = re.search(r"run: (.*)", str(caught[0].message))[1]
    assert line in (ROOT / "README.md").read_text("utf-8")


def test_on_windows_the_advice_is_wsl2(nvidia_smi, monkeypatch):
    nvidia_smi(LISTING)
    monkeypatch.setattr(device_notice, "sys", types.SimpleNamespace(platform="win32"))
    with pytest.warns(circuitjax.InputWarning, match="install under WSL2"):
        device_notice.announce_devices()


def test_a_gpu_with_no_statistics_has_its_cards_memory(nvidia_smi, monkeypatch):
    nvidia_smi("1024")
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: None)
    monkeypatch.setattr(devices.jax, "local_devices", lambda: [card])
    assert devices.total_memory() == 0.75 * 2**30


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", ["no card", "cards hidden", "cpu chosen"])
def test_there_is_no_warning_where_the_cpu_is_no_mistake(case, nvidia_smi, monkeypatch, capsys):
    nvidia_smi(*(("No devices were found", 6) if case == "no card" else (LISTING,)))
    if case == "cards hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if case == "cpu chosen":
        jax.config.update("jax_platforms", "cpu")
    device_notice.announce_devices()
    assert capsys.readouterr().out == "Devices: 1 x CPU\n"


def test_a_dry_run_counts_the_share_of_a_card_that_jax_takes(monkeypatch, capsys):
    for name in "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION":
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SystemExit, match=r"24\.0 GB, of which JAX takes 18\.0 GB \(75%\)"):
        main(["check", *PLAN, "--device_gb=24"])
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".95")
    main(["check", *PLAN, "--device_gb=24"])
    assert "JAX takes 22.8 GB (95%)" in capsys.readouterr().out
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "all")
    with pytest.raises(SystemExit, match="MEM_FRACTION is 'all'"):
        main(["check", *PLAN, "--device_gb=24"])


@pytest.mark.parametrize(
    ("platform", "expected"),
    [("cpu", tuning.CPU), ("gpu", tuning.ACCELERATOR), ("tpu", tuning.ACCELERATOR)],
)
def test_each_kind_of_device_has_its_settings(platform, expected):
    mesh = types.SimpleNamespace(local_devices=[types.SimpleNamespace(platform=platform)])
    assert tuning.for_mesh(mesh) is expected


def test_unknown_settings_are_refused(monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, "gpu")
    with pytest.raises(SystemExit, match="CIRCUITJAX_TUNING is 'gpu'; use one of cpu, accelerator"):
        main(["check", *PLAN])


@pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
def test_three_pass_bfloat16_is_a_precision_for_scores_and_not_for_the_search(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("circuitjax.reports.draw.ensure_report", lambda folder: None)
    model = circuitjax.load_model(tiny.save(tiny.hugging_face("llama"), tmp_path / "model"))
    (tmp_path / "pairs.csv").write_text("clean,corrupted,correct,incorrect\nab,cb, x, y\n")
    flags = f"--model={tmp_path}/model", "--matmul_precision=BF16_BF16_F32_X3"
    main(["attribute", *flags, f"--data={tmp_path}/pairs.csv", f"--out={tmp_path}/run"])
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert settings["matmul_precision"] == "BF16_BF16_F32_X3"
    expected = circuitjax.attribute(model, circuitjax.load_task(model, tmp_path / "pairs.csv"))
    found = circuitjax.Scores.load(tmp_path / "run")
    np.testing.assert_allclose(found.mean, expected.mean, atol=1e-4)
    with pytest.raises(SystemExit, match="precision highest, and not BF16_BF16_F32_X3"):
        main(["prune", *flags, "--text=ab", f"--out={tmp_path}/graphs"])
