"""Each `_paper` flag file from start to report, on tiny models from a mock hub."""

import functools
import json
import re
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest

from circuitjax.cli import binary, skills
from circuitjax.memory.search import plan as search_plan
from circuitjax.models import cost
from circuitjax.models.model import find_model
from circuitjax.tasks.builtin import mib
from experiments import circuit_reuse, compare_methods, pretraining_dynamics
from tests import tiny
from tests.tasks import mock_hub
from tests.tasks.test_mib_hub import questions

ROOT = Path(__file__).parents[2]
FEW = "--num_examples=3", "--num_eval=2", "--num_controls=1"
SIZES = {"max_position_embeddings": 512, "num_attention_heads": 2, "num_key_value_heads": 2}
PROGRAMS = {
    "circuit_reuse": circuit_reuse,
    "compare_methods": compare_methods,
    "language_skills": skills,
    "pretraining_dynamics": pretraining_dynamics,
}


def run(name, *more):
    flags = [f"--flagfile={ROOT}/experiments/flags/{name}_paper.flags", *more]
    binary.run("", PROGRAMS[name].define, PROGRAMS[name].run, flags)
    return Path("runs", f"{name}_paper")


def test_every_paper_flag_file_is_rehearsed_here():
    found = {path.name for path in (ROOT / "experiments/flags").glob("*_paper.flags")}
    assert found == {f"{name}_paper.flags" for name in PROGRAMS}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The working folder gets the real cards, less the sizes that a tiny model would not have."""
    monkeypatch.chdir(tmp_path)

    @functools.cache
    def files(family):
        sizes = {"n_head": 2} if family == "gpt2" else SIZES
        folder = tiny.save(tiny.hugging_face(family, **sizes), tmp_path / "saved" / family)
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    served = {mib.PREFIX + name: questions((9, 2, 2)) for name in ("arc_easy", "arc_challenge")}
    Path("models").mkdir()
    for path in (ROOT / "models").glob("*.toml"):
        card = tomllib.loads(text := path.read_text())
        if (family := card["config"]["model_type"]) in (
            "gpt2",
            "gemma2",
            "llama",
            "qwen3",
            "olmo2",
        ):
            names = [
                each["model"] for each in (card, *card.get("checkpoints", ())) if "model" in each
            ]
            served |= dict.fromkeys(names, files("gpt2" if family == "gpt2" else "llama"))
            Path("models", path.name).write_text(re.sub(r"(?ms)^\[config.*?(?=^\[\[|\Z)", "", text))
    with mock_hub.serving(served, tmp_path / "cache"):
        yield


def test_the_reuse_grid(hub):
    out = run("circuit_reuse", *FEW)
    table = pd.read_csv(out / "table_3.csv")
    assert table["model"].nunique() == 6 and len(table.filter(like="reuse ").columns) == 6
    assert "is missing" not in (out / "report.html").read_text(encoding="utf-8")


def test_the_checkpoints(hub):
    out = run("pretraining_dynamics", *FEW)
    assert pd.read_csv(out / "tables_19_to_23.csv")["checkpoint"].nunique() == 20
    assert (out / "report.html").exists()


def test_the_comparison_of_methods(hub):
    """A random model gets no sample right that has an answer, so one skill is from a file."""
    Path("induction.csv").write_text("original,background,self\naba,abc,a\n")
    own = "--skills=previous_token,triples=induction.csv"
    out = run("compare_methods", own, "--num_examples=1", "--train_steps=2")
    recovery = pd.read_csv(out / "recovery.csv")
    assert len(recovery) == 3 * 3 * 4 and (out / "report.html").exists()


def test_the_skill_study(hub, monkeypatch):
    """The authors' files are JSON lists. Every answer counts as right, as the model is random."""
    monkeypatch.setattr("circuitjax.studies.skills.samples.Candidate.error", lambda *_: None)
    Path("data").mkdir()
    Path("data/corpus.txt").write_text("aba\ncdc\nef\ngh\n")
    rows = [
        {"id": i, "text": f"x A: y\n{x} A:", "question": f"{x} A:", "answer": x}
        for i, x in enumerate("pq")
    ]
    flags = (ROOT / "experiments/flags/language_skills_paper.flags").read_text()
    for path in re.findall(r"data/\w+\.json", flags):
        Path(path).write_text(json.dumps(rows))
    few = "--num_examples=2", "--sizes=induction=2", "--num_eval=1", "--num_strategy_texts=1"
    out = run("language_skills", *few, "--accept=same_first_token")  # A space is a token here.
    assert len(pd.read_csv(out / "skills.csv")) == 6 and (out / "report.html").exists()
    assert {"strategies.csv", "backgrounds.csv"} <= {path.name for path in out.iterdir()}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_prints_its_plan_at_full_size(name, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "models", "models")
    monkeypatch.setattr("circuitjax.models.loading.hub.download", None)
    model = ["--model=models/gpt2.toml"] if name in ("compare_methods", "language_skills") else []
    cells = {"circuit_reuse": ["--num_shards=6"], "pretraining_dynamics": ["--num_shards=20"]}
    plan = "--dry_run", "--prompt_tokens=8", "--device_gb=80", "--tflops=100"
    run(name, *plan, *model, *cells.get(name, []))
    printed = capsys.readouterr().out
    petaflop, hours = map(float, re.findall(r"is (\S+) PFLOP, (\S+) hours at 100", printed)[-1])
    assert "It fits" in printed and hours == pytest.approx(petaflop * 10 / 3600, rel=0.01)
    if name == "circuit_reuse":  # Three passes over six tasks' 1,000 prompts, and their controls.
        config = find_model("models/gemma-2-2b.toml", config_only=True).config
        scoring = float(re.search(r"scoring: (\S+) PFLOP", printed)[1])
        assert scoring == pytest.approx(
            3 * 6 * (8000 + 9000) * cost.token_flops(config) / 1e15, rel=0.01
        )
    if name == "language_skills":  # 58,000 samples have more texts than GPT-2 has tokens.
        config = find_model("models/gpt2.toml", config_only=True).config
        each = search_plan.pass_flops(config, search_plan.Strategy(), [8])
        assert petaflop == pytest.approx(3 * 58_000 * each / 1e15, rel=0.01)
