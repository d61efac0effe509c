import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import circuitjax
from circuitjax.cli.main import main
from circuitjax.models.model import LazyModel
from tests import tiny
from tests.conftest import GPT2

PAIRS = "clean,corrupted,correct,incorrect\nRed fox,Red box, a, b\nA blue sky,A blue spy, c, d\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tiny.hugging_face("gemma2"), tmp_path_factory.mktemp("model"))


@pytest.fixture
def command(model, tmp_path):
    (tmp_path / "pairs.csv").write_text(PAIRS)
    return [
        "attribute",
        f"--model={model}",
        f"--data={tmp_path}/pairs.csv",
        f"--out={tmp_path}/run",
    ]


def test_the_main_job(tmp_path):
    flags = [f"--model={GPT2}", "--task=ioi", "--level=edge", "--num_examples=8"]
    program = [sys.executable, "-c", "from circuitjax.cli.main import main; main()"]
    result = subprocess.run(
        [*program, "attribute", *flags, f"--out={tmp_path}"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "8 examples" in result.stdout and "32,491 edge scores" in result.stdout
    table = pd.read_csv(tmp_path / "scores.csv")
    assert list(table.columns) == ["name", "score"] and len(table) == 32_491
    assert table.score.abs().is_monotonic_decreasing
    assert table.set_index("name").score["a9.h9->logits"] < -2  # The first name mover.
    assert table.name[0] in result.stdout
    assert "per_example" not in np.load(tmp_path / "scores.npz")
    manifest = json.loads((tmp_path / "run.json").read_text())
    assert (manifest["format_version"], manifest["num_examples"]) == (2, 8)
    assert manifest["conventions"]["ranking"] == "absolute"
    assert all(manifest["timing"][kind] > 0 for kind in ("load_s", "compile_s", "compute_s"))
    assert "a9.h9-&gt;logits" in (tmp_path / "report.html").read_text()


def test_the_files_hold_what_the_api_returns_and_a_second_run_does_no_work(
    model, command, tmp_path, monkeypatch, capsys
):
    main(command)
    loaded = circuitjax.load_model(model)
    expected = circuitjax.attribute(loaded, circuitjax.load_task(loaded, tmp_path / "pairs.csv"))
    stored = np.load(tmp_path / "run" / "scores.npz")
    for name in ("names", "mean", "per_example"):
        np.testing.assert_array_equal(stored[name], getattr(expected, name))
    monkeypatch.setattr(LazyModel, "load", lambda self: pytest.fail("The weights were read"))
    main(command)
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="level was 'node' and is now 'edge'"):
        main([*command, "--level=edge"])


def test_rows_of_unequal_length_are_refused_or_left_out_and_recorded(command, tmp_path):
    (tmp_path / "pairs.csv").write_text(PAIRS + "The cat,The axolotl, a, b\n")
    with pytest.raises(SystemExit, match="skip_invalid"):
        main(command)
    assert not (tmp_path / "run").exists()
    main([*command, "--skip_invalid"])
    manifest = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (manifest["num_examples"], list(manifest["left_out"])) == (2, ["4"])


def test_a_metric_from_a_file_is_refused_then_mended_then_edited(command, tmp_path):
    path = tmp_path / "mine.py"
    command += [f"--metric={path}:top", "--level=neuron", "--per_example"]
    path.write_text("def top(logits):\n  return logits.max()")
    with pytest.raises(SystemExit, match="takes 1 positional argument"):
        main(command)
    mended = "def top(logits, correct, incorrect):\n  return SCALE * logits.max()\nSCALE = "
    path.write_text(mended + "1")
    main(command)
    scores = circuitjax.Scores.load(tmp_path / "run")
    assert (scores.metric, scores.per_example.shape) == ("function top", (2, 56))
    path.write_text(mended + "2")
    with pytest.raises(SystemExit, match="metric_program was"):
        main(command)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric=kl", "--method=eap"], "is least"),
        (["--metric=absent.py:f"], "Cannot load the metric"),
        (["--task=ioi"], "either --task"),
        (["--levle=edge"], "Did you mean: level"),
        (["--num_examples=0"], "positive"),
        (["--model=./absent"], "not a folder"),
        (["stray"], "stray"),
    ],
)
def test_a_mistake_exits_with_a_message_and_writes_nothing(command, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        main([*command, *flags])
    assert not (tmp_path / "run").exists()
