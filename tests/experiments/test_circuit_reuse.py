from pathlib import Path

import pandas as pd
import pytest

from circuitjax.cli import binary, reuse
from circuitjax.models.model import LazyModel
from experiments import circuit_reuse
from tests import tiny

ROOT = Path(__file__).parents[2]


def test_models_are_merged_and_a_missing_one_does_not_stop_the_rest(tmp_path, monkeypatch):
    for seed, name in enumerate(["one", "two"]):
        tiny.save(tiny.hugging_face("llama", seed=seed), tmp_path / name)
    for name, (clean, corrupted) in {"first": "ab", "second": "cd"}.items():
        rows = [f"{i:02}{clean},{i:02}{corrupted}, x, y" for i in range(12)]
        (tmp_path / f"{name}.csv").write_text(
            "\n".join(["clean,corrupted,correct,incorrect", *rows])
        )
    monkeypatch.chdir(tmp_path)

    def run(models):
        flags = [f"--models={models}", "--tasks=first.csv,second.csv", "--num_eval=4", "--out=out"]
        more = ["--top_k=30,50", "--thresholds=50,96", "--accuracy=best_label", "--num_controls=2"]
        binary.run("", circuit_reuse.define, circuit_reuse.run, flags + more)

    with pytest.raises(SystemExit, match="Failed: absent"):
        run("./one,./absent,./two")
    assert "absent is missing" in Path("out/report.html").read_text(encoding="utf-8")
    tables = {path.stem for path in Path("out").glob("table*.csv")}
    assert tables == {"tables_8_to_13", *(f"table_{n}" for n in (1, 3, 4, 5, 6, 7))}

    table_3 = pd.read_csv("out/table_3.csv").set_index(["top_k", "model"])
    table_5 = pd.read_csv("out/table_5.csv").set_index(["top_k", "model"])
    assert table_3.index.tolist() == [(30, "one"), (30, "two"), (50, "one"), (50, "two")]
    plain = "threshold == 96 and circuits == 'plain'"
    for model in ("one", "two"):
        for row in pd.read_csv(f"out/runs/{model}/reuse.csv").query(plain).itertuples():
            cell = table_3.loc[(row.top_k, model), f"reuse {row.task}"]
            assert cell == pytest.approx(100 * row.reuse)
        drops = pd.read_csv(f"out/runs/{model}/specificity.csv").query("threshold == 96")
        for row in drops.itertuples():
            cell = table_5.loc[(row.top_k, model), f"other_drop {row.task}"]
            assert cell == pytest.approx(100 * row.other_drop, nan_ok=True)
    assert table_3["reuse first"].nunique() > 1

    before = Path("out/table_3.csv").read_bytes()
    with pytest.raises(SystemExit, match="Failed: absent"):
        run("./absent")
    assert Path("out/table_3.csv").read_bytes() == before and Path("out/report.html").exists()

    monkeypatch.setattr(LazyModel, "load", None)
    monkeypatch.setattr("circuitjax.reports.draw.write_report", lambda folder: None)
    run("./two")
    assert set(pd.read_csv("out/reuse.csv")["model"]) == {"two"}


@pytest.mark.parametrize(("scale", "models", "tasks"), [("paper", 6, 6), ("laptop", 2, 4)])
def test_flag_files_are_valid(scale, models, tasks):
    def check(values):
        assert reuse.settings_of(values).top_k == (1, 5, 10, 20, 30)
        assert len(values.tasks) == tasks
        assert [(ROOT / card).exists() for card in values.models] == [True] * models

    flags = [f"--flagfile={ROOT}/experiments/flags/circuit_reuse_{scale}.flags"]
    binary.run("", circuit_reuse.define, check, flags)
