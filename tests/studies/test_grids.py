import shutil
from pathlib import Path

import pytest

from circuitjax.cli import binary
from circuitjax.errors import InputWarning
from experiments import attribution_grid, pretraining_dynamics

RELEASE = Path(__file__).parents[1] / "data/releases/814adfa"
REUSE = "--num_eval=0", "--top_k=30", "--thresholds=50", "--parts=reuse"


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (attribution_grid, ["--models=./early,./late"]),
        (pretraining_dynamics, ["--checkpoints=./early,./late", *REUSE]),
    ],
)
def test_equal_checkpoints_get_a_warning(script, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("early", "late"):
        shutil.copytree(RELEASE / "model", name)
    with Path("late/config.json").open("a") as config:  # This gives it another commit.
        config.write("\n")
    flags = [*flags, f"--tasks={RELEASE / 'pairs.csv'}", "--out=out"]
    with pytest.warns(InputWarning, match="early.*, late.* the same weights"):
        binary.run("", script.define, script.run, flags)
    assert Path("out/report.html").read_text("utf-8").count("the same weights") == 1
