"""`survey`, and its folder, an edit, a readout and earlier messages in the other commands."""

import json

import numpy as np
import pytest

import circuitjax
from circuitjax.cli.main import main
from tests import tiny
from tests.tasks.test_prompts import TEMPLATE

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")

MINE = """
import circuitjax
edit = {"resid.1@1:": lambda x: x + 0.5}
readout = circuitjax.Readout("resid.1.mid@-1", lambda x: x[3])
"""
SYSTEM = [{"role": "system", "content": "Hm"}]


def test_the_commands_give_what_python_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = tiny.save(tiny.hugging_face("llama"), tmp_path / "model")
    lines, mine = ["a red fox", "<b>sky</b>", "=1+1"], {}
    files = {"mine.py": MINE, "lines.txt": "\n".join(lines), "system.json": json.dumps(SYSTEM)}
    files |= {
        "pairs.csv": "clean,corrupted\nabc,adc\nxyz,xwz\nk m,l m",
        "model/chat_template.jinja": TEMPLATE,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    exec(MINE, mine)
    model = circuitjax.load_model(folder)

    main(["survey", "--model=model", "--data=lines.txt", "--sites=m1.neurons,a0.z", "--out=corpus"])
    found = circuitjax.survey(model, lines, sites="m1.neurons")
    assert (
        f"The loss is {found.loss:.4f} nats, over 20 tokens of 3 texts" in capsys.readouterr().out
    )
    assert [*circuitjax.Survey.load("corpus").top("m1.n2").context] == [*found.top("m1.n2").context]
    assert "<b>sky" not in (tmp_path / "corpus/report.html").read_text()

    studied = "--tasks=ioi", "--num_examples=2", "--num_eval=2", "--num_controls=1", "--top_k=30"
    earlier = "--messages=system.json", "--nounrelated_control", "--parts=necessity"
    main(["reuse", "--model=model", *studied, *earlier, "--ablation=corpus", "--out=reuse"])
    assert [*tmp_path.glob("reuse/ioi/survey_*_ablations/*.npz")]
    assert '"content": "Hm"' in (tmp_path / "reuse/run.json").read_text()

    given = "--data=pairs.csv", "--metric=mine.py:readout", "--edit=mine.py:edit"
    scoring = "--method=exact", "--ablation=corpus", "--messages=system.json", "--num_eval=1"
    main(["attribute", "--model=model", *given, *scoring, "--out=scores"])
    task = circuitjax.load_task(model, "pairs.csv", chat=SYSTEM, num_eval=1)
    method = circuitjax.Method("exact", ablation=found)
    scores = circuitjax.attribute(
        model, task, method=method, metric=mine["readout"], edit=mine["edit"]
    )
    np.testing.assert_allclose(circuitjax.Scores.load("scores").mean, scores.mean, atol=1e-5)

    with pytest.raises(SystemExit, match=r"an edit of resid\.1@1:\. Give it as --edit"):
        main(["evaluate", "scores", *given[:2], "--out=test"])
    main(["evaluate", "scores", *given, "--top_n=3", "--out=test"])
    wanted = circuitjax.evaluate(model, task, scores, top_n=3).summary["circuit"]["metric"]
    summary = json.loads((tmp_path / "test/summary.json").read_text())
    assert summary["circuit"]["metric"] == pytest.approx(wanted, abs=1e-5)
