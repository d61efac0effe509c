from pathlib import Path

import pandas as pd
import pytest

import circuitjax
from circuitjax.cli import binary
from circuitjax.models.model import LazyModel
from experiments import attribution_grid
from tests import tiny

pytestmark = pytest.mark.accept("scored_pairs")


def run(*more):
    flags = ["--models=./one,./two", "--tasks=a.csv,b.csv", "--num_eval=2", "--evaluate"]
    binary.run("", attribution_grid.define, attribution_grid.run, [*flags, "--out=out", *more])


def statuses():
    return pd.read_csv("out/cells.csv").set_index("cell")["status"].to_dict()


def test_shards_share_a_grid_and_the_tables_say_what_is_missing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.hugging_face("llama"), tmp_path / "one")
    for name in "ab":
        rows = [f"{i}{name},{i}z, x, y" for i in range(6)]
        Path(f"{name}.csv").write_text("\n".join(["clean,corrupted,correct,incorrect", *rows]))

    with pytest.raises(SystemExit, match="Failed: two b"):
        run("--shard_index=1", "--num_shards=2")
    assert list(statuses().values()) == ["waiting", "finished", "waiting", "failed"]
    page = Path("out/report.html").read_text("utf-8")
    assert "two b is missing: ./two is not a folder" in page and "one a is missing" in page

    tiny.save(tiny.hugging_face("llama", seed=1), tmp_path / "two")
    run("--shard_index=0", "--num_shards=2")
    assert pd.read_csv("out/summary.csv")["cell"].tolist() == ["one a", "one b", "two a"]
    load, loads = LazyModel.load, []
    monkeypatch.setattr(LazyModel, "load", lambda self: loads.append(self.name) or load(self))
    run()
    assert set(loads) == {"./two"} and set(statuses().values()) == {"finished"}
    merged = pd.read_csv("out/scores.csv").query("model == 'two' and task == 'b'")
    assert dict(zip(merged["name"], merged["score"], strict=True)) == pytest.approx(
        circuitjax.Scores.load("out/runs/two_b").top(10)
    )
    assert pd.read_csv("out/summary.csv")["cpr"].nunique(dropna=False) == 4

    with pytest.raises(SystemExit, match="Failed: one a, one b"):
        run("--level=edge")
    assert "level was 'node'" in capsys.readouterr().err and len(statuses()) == 4
    Path("b.csv").rename("away.csv")
    with pytest.raises(SystemExit, match="Failed: one b, two b"):
        run("--top=2")
    assert set(statuses().values()) == {"finished"} and len(pd.read_csv("out/scores.csv")) == 8
    Path("away.csv").rename("b.csv")
    Path("out/runs/two_b/evaluation/summary.json").write_text("{")
    run("--shard_index=0", "--num_shards=2")
    assert statuses()["two b"] == "waiting"
    with pytest.raises(SystemExit, match="it is 0 to 1"):
        run("--shard_index=2", "--num_shards=2")
    run("--dry_run", "--out=elsewhere")
    assert capsys.readouterr().out.count("It fits") == 4 and not Path("elsewhere").exists()
