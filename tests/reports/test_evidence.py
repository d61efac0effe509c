"""No finding without evidence: the reason stands in place of a number that says nothing."""

import dataclasses
import html
import json
import shutil
import threading
import types
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import circuitjax
from circuitjax import Circuit, InputError, InputWarning, Scores
from circuitjax.api.compare_runs import compare_runs
from circuitjax.api.evaluation import faithfulness
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import parts_of
from circuitjax.reports import draw, evaluate, page
from circuitjax.reports.memory import skill_findings
from circuitjax.reports.reuse import reuse_findings
from circuitjax.results import evidence
from circuitjax.studies.grids import cautions
from circuitjax.studies.reuse import ability, worker
from circuitjax.studies.reuse.cautions import cautions as reuse_cautions
from circuitjax.tasks.metrics import built_in
from tests import made, tiny
from tests.studies import planted

RUNS = Path(__file__).parents[1] / "data/releases/814adfa/finished"
SETTINGS = circuitjax.ReuseSettings(top_k=[30], thresholds=[100], num_controls=2)

pytestmark = [
    pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning"),
    pytest.mark.accept("scored_pairs"),
]


@pytest.fixture(scope="module")
def model():
    return tiny.model("llama")


@pytest.fixture(scope="module")
def scores(model):
    graph = graph_of(model.config)
    names = parts_of(graph, "edge").names
    return made.scores(
        "edge", names, np.random.default_rng(0).normal(size=len(names)), shape=graph.shape
    )


def report(folder):
    return html.unescape(draw.write_report(folder).read_text("utf-8"))


def change_manifest(folder, **entries):
    manifest = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(manifest | entries))


def request(given, **changes):
    return faithfulness.Asked(given, **{"num_random": 1} | changes)


def evaluated(given, gains=(1, 2, 3), metric="logit_diff", **changes):
    """The result, findings and warnings, where each example gains so much from the whole model."""

    def test(_, masks, draws=None):
        return np.outer(np.mean(masks, axis=1), gains)

    def judge(_, masks):
        return {"metric": test(_, masks), "best_label": test(_, masks) > 1}

    trials = types.SimpleNamespace(test=test, judge=judge, choose=lambda _, x: test(_, [x]).mean())

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = faithfulness.evaluation(request(given, **changes), built_in(metric), trials)
    json.dumps(found.summary, allow_nan=False)
    said = " ".join(evaluate.findings(found.summary))
    return found, said, " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("gains", [(-1, -2, -3), (5, -4, 3, -3.9), (-1,)])
def test_a_model_no_better_than_the_empty_circuit_has_no_faithfulness(scores, gains):
    found, said, warned = evaluated(scores, gains)
    assert all("no better than the empty" in x for x in (said, warned, found._repr_html_()))
    assert "CPR" not in said and "faithfulness is" not in said


@pytest.mark.parametrize(("metric", "gains"), [("logit_diff", (1, 2)), ("kl", (-1, -2))])
def test_a_sound_evaluation_has_its_numbers_and_no_warning(scores, metric, gains):
    _, said, warned = evaluated(scores, gains, metric)
    assert "CPR is" in said and "faithfulness is" in said and not warned


@pytest.mark.parametrize("kind", ["borrowed", "only its own", "none"])
def test_a_hand_made_circuit_has_only_its_own_faithfulness(scores, kind):
    made = Circuit.of(scores).keeping(["input->m0", "m0->m1", "m1->logits"])
    values = {
        "borrowed": made.scores,
        "only its own": made.scores * made.kept,
        "none": 0 * made.scores,
    }
    found, said, warned = evaluated(dataclasses.replace(made, scores=values[kind]))
    assert "keeps 3 of" in said and "faithfulness is" in said and warned in said and warned
    assert "CPR" not in said + found._repr_html_() and "only its own faithfulness" in warned
    assert np.isnan(found.cpr) == (kind != "borrowed") == (found.summary["cmd"] is None)


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize("ranking", ["absolute", "helpful"])
def test_a_selected_circuit_keeps_the_areas_of_its_scores(scores, greedy, ranking):
    circuit = Circuit.of(scores).select(top_n=40, greedy=greedy, ranking=ranking)
    assert evidence.follows_scores(circuit) and circuit.connected().size
    assert "CPR is" in evaluated(circuit.connected())[1]


def test_scores_of_zero_give_no_circuit(scores):
    _, said, warned = evaluated(dataclasses.replace(scores, mean=0 * scores.mean))
    assert "all are 0" in warned and "all are 0" in said and "keeps" not in said


@pytest.mark.parametrize("gains", [(2,), (2, 2)])
def test_one_example_has_no_interval(scores, gains):
    found, said, _ = evaluated(scores, gains)
    assert said.count("(no interval)") >= 3 and "only one distinct example" in said
    assert found.summary["cpr_low"] is None and found.curve["faithfulness_high"].isna().all()


def test_an_evaluations_warning_reaches_its_folder_and_report(model, scores, tmp_path):
    zeros = dataclasses.replace(scores, mean=0 * scores.mean)
    with pytest.warns(InputWarning, match="all are 0"):
        circuitjax.evaluate(model, tiny.task(1), zeros, num_random=0, out=tmp_path)
    assert "all are 0" in (tmp_path / "run.json").read_text() and "all are 0" in report(tmp_path)
    assert "NaN" not in (tmp_path / "summary.json").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_random": 10**9}, "limit is 100,000"),
        ({"num_random": 10**5, "sizes": range(90)}, "limit is 10,000"),
        ({"sizes": range(10**9)}, "sizes has"),
    ],
)
def test_a_request_past_the_limit_is_refused_at_once(model, scores, changes, message):
    with pytest.raises(InputError, match=message):
        request(scores, **changes).checked_parts(model.config)
    request(scores, num_random=10**5).checked_parts(model.config)


def study(model, out=None, names=tuple(planted.OWN), **changes):
    settings = dataclasses.replace(SETTINGS, unrelated_control=False, **changes)
    return circuitjax.study_reuse(model, planted.tasks(names), settings, out=out, progress=False)


def plant_scores(monkeypatch, values):
    planted.install(monkeypatch)
    found = made.scores("node", np.arange(10), values.mean(axis=0), values)
    monkeypatch.setattr(worker, "_attribute", lambda *_: found)


def test_scores_of_zero_are_not_reused(model, monkeypatch, tmp_path):
    plant_scores(monkeypatch, np.zeros((20, 10)))
    with pytest.warns(InputWarning, match="Every score of sums is 0"):
        tables = study(model, tmp_path, contrastive=True)
    assert tables["reuse"]["reuse"].isna().all() and tables["members"].empty
    said = " ".join(reuse_findings.findings(tables))
    assert "sums no finding (every score is 0)" in said
    assert "p <" not in said and "nan" not in said
    assert "Every score of sums" in (tmp_path / "run.json").read_text()
    assert report(tmp_path).count("Every score of sums is 0, so it has no plain") == 1


def test_ties_at_zero_fill_no_circuit(model, monkeypatch):
    plant_scores(monkeypatch, np.eye(10))
    with pytest.warns(InputWarning, match="smaller than K"):
        tables = study(model, parts=["composition"])
    assert (tables["reuse"]["reuse"] == 0).all()
    assert tables["composition"]["mlp_share"].tolist() == pytest.approx([0.2] * 3)


def test_one_example_has_no_reuse(model, monkeypatch):
    plant_scores(monkeypatch, np.arange(10.0)[None])
    with pytest.warns(InputWarning, match="Only one example"):
        tables = study(model, parts=["reuse"])
    assert "sums no finding (only one example" in reuse_findings.findings(tables)[0]
    assert tables["reuse"][["reuse", "reuse_low"]].isna().all(axis=None)


@pytest.mark.parametrize("only_capable", [False, True])
def test_a_task_is_not_specific_beside_one_that_cannot_be_done(model, monkeypatch, only_capable):
    planted.install(monkeypatch)
    with pytest.warns(InputWarning, match="no task but sums"):
        tables = study(model, names=["sums", "hard"], level="neuron", only_capable=only_capable)
    reuse, _, _, overlap, specificity, variant = reuse_findings.findings(tables)
    assert "sums 100%" in reuse and "hard no finding" in reuse and "no finding" in overlap
    assert specificity.startswith("Specificity: undecided, as no two tasks")
    assert "only one task" in variant


@pytest.mark.parametrize(("right", "can_do"), [(30, True), (16, False)])
def test_a_constant_answer_is_judged_by_best_label(model, data, right, can_do):
    rows = (data / "cases/constant_answer.csv").read_text().splitlines()[1:]
    [answers] = {tuple(map(model.tokenizer.encode, row.split(",")[2:])) for row in rows}
    examples = tuple(
        dataclasses.replace(each, correct=answers[0], incorrect=answers[1])
        for each in tiny.task(30).examples
    )
    intact = {"top_token": np.zeros(30, bool), "best_label": np.arange(30) < right}
    task = dataclasses.replace(tiny.task(), examples=examples, held_out=examples)
    found = ability.ability_rows(task, intact, "top_token")
    assert [row["can_do"] for row in found] == [can_do] * 2


def test_a_constant_answer_is_named(model, monkeypatch):
    planted.install(monkeypatch)
    [task] = planted.tasks(["sums"])
    alike = {
        name: tuple(
            dataclasses.replace(e, correct=(1,), incorrect=(2,)) for e in getattr(task, name)
        )
        for name in ("examples", "held_out")
    }
    tasks = [dataclasses.replace(task, **alike)]
    tables = circuitjax.study_reuse(model, tasks, SETTINGS, progress=False)
    [caution] = reuse_cautions(tables)
    assert "same answer, so it is judged by best label against 50%" in caution
    assert tables["necessity"]["can_do"].all()


def attribution(folder, factor=1, **audit):
    shutil.copytree(RUNS / "nodes", folder)
    found = Scores.load(folder)
    found = found.with_details(clean=None, corrupted=None)
    dataclasses.replace(found, mean=factor * found.mean).save(folder / "scores.npz")
    sound = {"clean": 1, "corrupted": 0, "top_token_accuracy": 1, "best_label_accuracy": 1}
    before = json.loads((folder / "run.json").read_text())["audit"]
    change_manifest(folder, audit=before | sound | audit, warnings=[])
    return folder


@pytest.mark.parametrize(
    ("changes", "said", "unsaid"),
    [
        ({}, "These help most", "no evidence"),
        ({"factor": 0}, "Every score is 0", "The largest scores"),
        ({"clean": -1}, "do not show that the model can do", "help most"),
        ({"top_token_accuracy": 0, "best_label_accuracy": 0.5}, "do not show", "help most"),
        ({"examples": 1}, "One example gives no accuracy", "accuracy is"),
    ],
)
def test_an_attributions_report_claims_only_what_it_shows(tmp_path, changes, said, unsaid):
    text = report(attribution(tmp_path / "run", **changes))
    assert said in text and unsaid not in text


def test_scores_of_zero_agree_with_nothing(tmp_path):
    runs = [attribution(tmp_path / name, factor=0) for name in "ab"]
    with pytest.warns(InputWarning, match="every score of the first and the second run is 0"):
        compare_runs(*runs, tmp_path / "both")
    text = report(tmp_path / "both")
    assert "no ranking to compare" in text and "No value differs" not in text


@pytest.mark.parametrize("name", ["prune", "skills", "attribution_grid", "circuit_reuse"])
def test_every_report_shows_its_runs_warnings(tmp_path, name):
    folder = shutil.copytree(RUNS / name, tmp_path / name)
    change_manifest(
        sorted(folder.glob("runs/*"))[0] if (folder / "runs").exists() else folder,
        warnings=["Mind the gap."],
    )
    assert "Mind the gap." in report(folder)


def test_cells_with_equal_scores_are_named_whatever_their_commits(tmp_path):
    factors = {"a": 1, "b": 1.001, "c": 1 + 1e-7, "zero": 0, "nought": 0, "other_task": 1}
    for name, factor in factors.items():
        change_manifest(attribution(tmp_path / name, factor), model_commit=name)
    change_manifest(tmp_path / "other_task", task="other")
    [warning] = cautions.cautions(tmp_path, {name: name for name in factors})
    assert warning.startswith("The cells a, c have identical scores")


@pytest.mark.draws
def test_two_commands_draw_one_report(tmp_path, monkeypatch):
    monkeypatch.undo()
    folder, failures = shutil.copytree(RUNS / "evaluate", tmp_path / "run"), []
    save, drawing = page._save_figure, threading.Lock()

    def alone(*arguments):
        assert drawing.acquire(blocking=False)
        try:
            return save(*arguments)
        finally:
            drawing.release()

    monkeypatch.setattr(page, "_save_figure", alone)
    monkeypatch.setattr(threading, "excepthook", failures.append)
    threads = [threading.Thread(target=draw.write_report, args=(folder,)) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert not failures and (folder / "report.html").read_text("utf-8").endswith("</html>")
    assert len(list(folder.glob("figures/faithfulness.p*"))) == 2


@pytest.mark.parametrize(
    ("random_change", "verdict"),
    [(-0.1, "the skill's edges matter more:"), (-0.499, "cannot show which edges matter more")],
)
def test_a_skills_edges_cannot_beat_random_ones_that_leave_nothing(random_change, verdict):
    more = -0.5 - random_change
    row = {"skill": "a", "of_skill": "a", "num_eval": 20, "held_out": True, "p_value": 0.001}
    row |= {"probability": 0.5, "change": -0.5, "random_change": random_change}
    row |= {"kept": 0, "random_kept": 0, "beyond_random": more}
    row |= {"beyond_random_low": 2 * more, "beyond_random_high": more / 2}
    edges = pd.DataFrame([{"skill": "a", "name": "m0->m1", "effect": 0.9}])
    tables = {"skills": edges[["skill"]], "edges": edges, "full_removal": pd.DataFrame([row])}
    assert verdict in skill_findings.answer(tables)[0]
