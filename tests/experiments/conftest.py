import importlib
import json
import os
from pathlib import Path
from unittest import mock

import pytest

from tests import tiny


@pytest.fixture
def rehearsal(monkeypatch, tmp_path):
    """Makes a benchmark's script cheap, and gives a function that writes a model card.

    Cases run in this process, and share its imports and kernels, unless they need other devices.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    for name, value in tiny.QUICK_COMPILES.items():
        monkeypatch.setenv(name, value)
    runner, worker = (importlib.import_module(f"benchmarks.{x}") for x in ("runner", "worker"))
    apart = runner.Runner._work

    def work(self, first, listing, log):
        if first.variables or first.job.model_shards > 1:
            return apart(self, first, listing, log)
        variables = self.variables | {worker.workload.FOLDER_VARIABLE: str(self.scratch)}
        with mock.patch.dict(os.environ, variables):
            worker.main(listing)
        return {}

    monkeypatch.setattr(runner.Runner, "_work", work)
    monkeypatch.setattr("benchmarks.peak.CPU_SHAPES", [(8, 8, 8)])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def write_card(name, settings):
        lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
        Path(f"{name}.toml").write_text("\n".join(['model = "none/x"', "[config]", *lines]))

    return write_card
