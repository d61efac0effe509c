"""What a command says of its devices, and which settings it takes for them."""

import json
import logging
import os
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src import xla_bridge

import circuitjax
from circuitjax.cli.main import main
from circuitjax.hardware import devices, tuning
from tests import tiny

ROOT = Path(__file__).parents[2]
PLAN = f"--model={ROOT}/models/qwen3-8b.toml", "--dry_run", "--prompt_tokens=4"

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="It is about a CPU.")


@pytest.mark.parametrize("command", ["attribute", "reuse --tasks=ioi", "prune", "skills", "check"])
def test_each_command_prints_its_devices(command, capsys):
    main([*command.split(), "--model=distilbert/distilgpt2", "--dry_run", "--prompt_tokens=4"])
    assert capsys.readouterr().out.startswith("Devices: 1 x CPU\n")


def test_jax_may_tell_of_a_card_that_it_cannot_use():
    main(["check", *PLAN, "--device_gb=80"])
    assert xla_bridge.logger.isEnabledFor(logging.WARNING)


def test_a_gpu_with_no_statistics_has_its_cards_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 1024\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: None)
    monkeypatch.setattr(devices.jax, "local_devices", lambda: [card])
    assert devices.total_memory() == 0.75 * 2**30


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
