import json

import numpy as np
import pandas as pd
import pytest

import circuitjax
from circuitjax.cli.main import main
from circuitjax.models.model import LazyModel, load_model
from circuitjax.tasks.load import load_task
from tests import tiny


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("reuse")
    tiny.save(tiny.hugging_face("llama"), home / "model")
    for name, (clean, corrupted) in {"007": "ab", "=$x$ <b>": "cd"}.items():
        rows = [f"{i:02}{clean},{i:02}{corrupted}, x, y" for i in range(12)]
        (home / f"{name}.csv").write_text("\n".join(["clean,corrupted,correct,incorrect", *rows]))
    return home


def reuse(home, out, *flags):
    tasks = f"--tasks={home / '007.csv'},{home / '=$x$ <b>.csv'}"
    flags = "--nounrelated_control", *flags
    main(["reuse", f"--model={home / 'model'}", tasks, "--num_eval=4", f"--out={out}", *flags])


def outgoing_magnitudes(model, task, metric):
    """From each example's edge scores, with a k and a v reader for each kv head."""
    how = {"level": "edge", "metric": metric, "shared_kv": True, "per_example": True}
    scores = circuitjax.attribute(model, task, method="eap", **how)
    sources, _ = scores.shape.graph.edges
    return np.stack([np.bincount(sources, np.abs(row))[1:] for row in scores.per_example])


@pytest.mark.draws
def test_a_run_then_the_same_again_then_another_analysis(
    home, tmp_path, monkeypatch, capsys, recwarn
):
    flags = ["--top_k=30", "--thresholds=50,100", "--num_controls=2"]
    reuse(home, tmp_path, *flags)
    said = capsys.readouterr()
    assert said.err.count("The conservation error") == 2
    assert "evaluations" in said.err and "it is: 007" in " ".join(said.out.split())

    manifest = json.loads((tmp_path / "run.json").read_text())
    printed = {line for line in manifest["warnings"] if line in " ".join(said.out.split())}
    assert printed and not printed & {str(each.message) for each in recwarn}
    assert manifest["finished"] and manifest["num_examples"] == {"007": 8, "=$x$ _b_": 8}
    assert manifest["metric"]["007"] == "logit_diff"
    assert set(manifest["timing"]) == {"load_s", "compile_s", "compute_s"}
    table = pd.read_csv(tmp_path / "reuse.csv", dtype={"task": str})
    assert table["task"].tolist() == ["007", "007", "'=$x$ _b_", "'=$x$ _b_"]
    scores = np.load(tmp_path / "007" / "scores.npz")["per_example"]
    counts = np.bincount(np.argsort(-abs(scores), kind="stable")[:, :3].ravel())
    assert table["shared_size"][0] == (counts >= 4).sum() > 0
    assert table["reuse"][0] == pytest.approx(counts[counts >= 4].sum() / 24)
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "do not show that the model can do 007" in html and "Selective ablation" in html
    assert len(list((tmp_path / "figures").glob("*.pdf"))) == html.count("<img") == 7

    def stamps():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("[!.]*.*")}

    monkeypatch.setattr(LazyModel, "load", None)
    before = stamps()
    reuse(home, tmp_path, *flags)
    assert stamps() == before and capsys.readouterr().out == said.out

    reuse(home, tmp_path, "--top_k=12.5,50", "--thresholds=75", "--parts=reuse")
    assert pd.read_csv(tmp_path / "reuse.csv")["top_k"].tolist() == [12.5, 50] * 2
    assert sorted(path.name for path in tmp_path.glob("*.csv")) == ["members.csv", "reuse.csv"]
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Selective ablation" not in html
    assert sorted(path.stem for path in tmp_path.glob("figures/*.pdf")) == ["reuse"]

    (tmp_path / "report.html").unlink()
    main(["report", str(tmp_path)])
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == html


def test_integrated_gradients(home, tmp_path):
    reuse(home, tmp_path, "--method=eap_ig", "--ig_steps=2", "--parts=reuse", "--top_k=30")
    model, method = load_model(home / "model"), circuitjax.Method("eap_ig", ig_steps=2)
    expected = circuitjax.attribute(
        model, load_task(model, home / "007.csv", num_eval=4), method=method
    )
    np.testing.assert_array_equal(
        np.load(tmp_path / "007/scores.npz")["per_example"], expected.per_example
    )


def test_the_authors_preset_with_one_row_changed_and_neurons(home, tmp_path):
    flags = ["--preset=authors", "--bos=never", "--level=neuron", "--parts=reuse", "--top_k=30"]
    reuse(home, tmp_path, *flags, "--thresholds=50")
    model = load_model(home / "model")
    task = load_task(model, home / "007.csv", num_eval=4, bos="never")
    expected = outgoing_magnitudes(model, task, "logprob")
    np.testing.assert_allclose(
        np.load(tmp_path / "007/scores.npz")["per_example"], expected, rtol=1e-6
    )
    assert np.load(tmp_path / "007/neuron_scores.npz")["per_example"].shape == (8, 56)
    table = pd.read_csv(tmp_path / "reuse.csv")
    assert table["circuit_size"].tolist() == [3, 3, 16, 16]
    ratio = np.minimum(1, table["shared_size"] / table["circuit_size"])
    np.testing.assert_allclose(table["reuse"], ratio)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--top_k=five", "list of numbers"),
        ("--tasks=ioj", "Did you mean ioi"),
        ("--score=x", "node"),
    ],
)
def test_a_mistake_exits_with_a_message(home, tmp_path, flag, message):
    with pytest.raises(SystemExit, match=message):
        reuse(home, tmp_path / "run", flag)
    assert not (tmp_path / "run").exists()
