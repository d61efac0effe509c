import json
import os
import subprocess
import sys
from pathlib import Path

from tests import tiny

BINARY = Path(__file__).parents[2] / "experiments" / "accelerator.py"


def test_a_model_is_checked_and_timed_and_one_that_cannot_run_is_recorded(tmp_path):
    settings = tiny.settings("qwen3", layers=3)
    lines = [f"{name} = {json.dumps(value)}" for name, value in settings.items()]
    (tmp_path / "small.toml").write_text("\n".join(['model = "none/small"', "[config]", *lines]))
    flags = (
        "--models=absent.toml,small.toml",
        "--num_examples=3",
        "--prompt_tokens=4",
        "--repeats=1",
    )
    result = subprocess.run(
        [sys.executable, BINARY, *flags, "--model_shards=2", "--out=out"],
        cwd=tmp_path,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2", "HF_HUB_OFFLINE": "1"} | tiny.QUICK_COMPILES,
        capture_output=True,
        text=True,
    )
    assert result.stderr.endswith("Failed: absent.\n"), result.stdout + result.stderr
    found = json.loads((tmp_path / "out/accelerator.json").read_text())["models"]["small"]
    assert all(
        found[part]["rate"] > 0 for part in ("nodes", "edges", "sweep", "circuits", "search")
    )
    assert [check["error"] < check["limit"] for check in found["checks"]] == [True] * 6
