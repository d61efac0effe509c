import importlib
import json
from pathlib import Path

import pytest

from circuitjax.cli import binary
from tests import tiny


def test_a_model_is_checked_and_timed_and_one_that_cannot_run_is_recorded(rehearsal, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    rehearsal("huge", tiny.settings("qwen3", vocab_size=10**12))
    rehearsal("small", tiny.settings("qwen3", layers=3))
    script = importlib.import_module("accelerator")

    def run(name, *flags):
        sizes = "--num_examples=3", "--prompt_tokens=4", "--repeats=1"
        binary.run("", script.define, script.run, [*sizes, *flags, f"--out={name}"])

    def saved(name):
        cases = json.loads(Path(name, "accelerator.json").read_text())["cases"]
        return {case["name"]: case for case in cases}

    with pytest.raises(SystemExit, match=r"Failed: huge_search\. "):
        run("both", "--models=huge.toml,small.toml", "--part=search")
    assert "InputError" in saved("both")["huge_search"]["error"]
    assert saved("both")["small_search"]["values"]["texts"] == 3

    run("sharded", "--models=small.toml", "--model_shards=2")
    found = {name.removeprefix("small_"): x["values"] for name, x in saved("sharded").items()}
    assert all(found[part]["rate"] > 0 for part in ("nodes", "edges", "sweep", "circuits"))
    assert found["search"]["seconds_per_graph"] > 0
    checks = found["checks"]["checks"].values()
    assert [check["error"] < check["limit"] for check in checks] == [True] * 5
    assert found["shallow_edges_on_a_cpu"]["difference"] < 1e-3
