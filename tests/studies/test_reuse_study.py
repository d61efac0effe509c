import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

from circuitjax.api.ablate import ablate
from circuitjax.api.attribute import attribute
from circuitjax.errors import InputError, InputWarning
from circuitjax.models.model import find_model
from circuitjax.results.circuit import Circuit
from circuitjax.results.scores import Scores
from circuitjax.studies.reuse import data, plan, sets, variants, worker
from circuitjax.studies.reuse.kinds import Kind
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.studies.reuse.study import study_reuse
from circuitjax.studies.reuse.unrelated import unrelated_pairs
from circuitjax.tasks.load import load_task
from tests import span_task, tiny
from tests.conftest import GPT2
from tests.studies import planted

SMALL = ReuseSettings(top_k=[20, 30], thresholds=[100], num_controls=3, unrelated_control=False)


@pytest.fixture(scope="module")
def model():
    return tiny.model("llama")


@pytest.fixture
def evaluated(monkeypatch):
    return planted.install(monkeypatch)


def study(model, out=None, tasks=None, **changes):
    settings = dataclasses.replace(SMALL, **changes)
    return study_reuse(model, tasks or planted.tasks(), settings, out=out, progress=False)


def one(table, query):
    [row] = table.query(query).to_dict("records")
    return row


def test_the_tables_are_those_of_the_kernels_called_by_hand(model):
    held_out = tiny.task(6, seed=9).examples
    tasks = [
        dataclasses.replace(tiny.task(6, seed), name=name, held_out=held_out)
        for seed, name in enumerate("ab")
    ]
    tables = study(model, tasks=tasks, top_k=[50], thresholds=[50], accuracy="best_label")
    a, b = (
        np.bincount(np.argsort(-abs(attribute(model, t).per_example))[:, :5].ravel(), minlength=10)
        >= 3
        for t in tasks
    )
    controls = [sets.draw_control(a, np.arange(10) % 5 == 4, 0, draw) for draw in range(3)]
    keep = np.array([a | True, ~a, ~b, a, ~(a & b), *(~control for control in controls)])
    outcomes = ablate(model, dataclasses.replace(tasks[0], examples=held_out), keep)
    right, metric = outcomes.best_label.mean(axis=1), outcomes.metric.mean(axis=1)
    assert right[0] > 0 and len(set(metric[:4])) == 4

    necessity = one(tables["necessity"], "task == 'a'")
    assert necessity["necessity"] == pytest.approx((right[5:].mean() - right[1]) / right[0])
    assert necessity["control_reused"] == (controls[0] & a).sum()
    measured = [necessity[f"{arm}_metric"] for arm in ("baseline", "ablated", "control")]
    np.testing.assert_allclose(measured, [*metric[:2], metric[5:].mean()], atol=1e-5)
    kept = one(tables["sufficiency"], "task == 'a'")
    assert kept["kept_metric"] == pytest.approx(metric[3], abs=1e-5)
    specificity = one(tables["specificity"], "task == 'a'")  # The model cannot do b.
    assert specificity["own_drop"] == pytest.approx(right[0] - right[1])
    assert np.isnan(specificity["gap"])
    crossed = one(tables["ablations"], "task == 'b' and group == 'shared' and on == 'a'")
    assert crossed["metric"] == pytest.approx(metric[2], abs=1e-5)
    core = one(tables["selective"], "task == 'a' and group == 'core'")
    assert core["target_drop"] == pytest.approx(right[0] - right[4])
    assert core["target_relative"] == pytest.approx(1 - right[4] / right[0])


def test_planted_structure_is_found(model, evaluated):
    tables = study(model)
    assert tables["selective"].filter(like="_high").max(axis=None) == 1  # None can lose more.
    assert len(evaluated) == len(set(evaluated))
    assert len(evaluated) <= 3 * (
        plan.most_masks(SMALL.resolved(), [Kind("plain", "node", None)], 3)
    )
    assert tables["reuse"]["reuse"].tolist() == [1.0] * 6
    assert tables["overlap"].groupby("top_k")["jaccard"].mean().tolist() == [1.0, 0.5]
    assert tables["accuracy"].groupby("task")["can_do"].all().to_dict() == {
        "hard": False,
        "names": True,
        "sums": True,
    }

    # The set holds both MLPs, so a control must too.
    sums = one(tables["necessity"], "task == 'sums' and top_k == 30")
    assert (sums["baseline"], sums["ablated"], sums["control_reused"]) == (0.9, 0, 2)
    assert sums["ablated_best_label"] == 0.5
    assert sums["ablated_low"] == 0 < sums["ablated_high"] < 0.1
    assert sums["necessity_low"] < sums["necessity"] == 0 < sums["necessity_high"]
    hard = one(tables["necessity"], "task == 'hard' and top_k == 30")
    assert np.isnan(hard["necessity"]) and not hard["can_do"]

    kept = tables["sufficiency"].query("task == 'sums'")
    assert kept["sufficiency"].tolist() == [0, 1]
    drops = tables["selective"].query("task == 'sums' and top_k == 30").set_index("group")
    assert drops["target_drop"].to_dict() == pytest.approx(
        {"core": 0.9, "task_only": 0.9, "other_only": 0, "core_control": 0.9}
    )
    assert drops.loc["task_only", "others_drop"] == 0
    assert drops.loc["other_only", "others_drop"] == pytest.approx(0.9 / 2)
    assert (drops["others_cannot_do"] == 1).all()


def test_variants_are_judged_against_the_plain_circuits(model, evaluated):
    tables = study(model, level="neuron", contrastive=True, top_k=[10, 20], ablation_top_k=[20])
    assert tables["reuse"]["circuits"].unique().tolist() == ["plain", "contrastive", "neuron"]
    neuron = one(tables["variants"], "circuits == 'neuron' and top_k == 20")
    assert (neuron["verdict"], neuron["num_tasks"], neuron["plain_gap"]) == ("more specific", 2, 0)
    assert neuron["gain"] == pytest.approx(0.9) and neuron["jaccard"] == 0
    contrastive = one(tables["variants"], "circuits == 'contrastive' and top_k == 10")
    assert (contrastive["verdict"], contrastive["jaccard"]) == ("not ablated", 0)


@pytest.mark.parametrize(
    ("gap", "plain_gap", "verdict"),
    [
        (0.5, 0, "more specific"),
        (0, 0.5, "less specific"),
        (0, -0.5, "undecided"),
        (-0.5, 0, "undecided"),
    ],
)
def test_the_more_specific_kind_must_be_specific(gap, plain_gap, verdict):
    gain = gap - plain_gap
    row = {"gap_low": gap - 0.1, "plain_gap_low": plain_gap - 0.1, "p_value": 0.001}
    assert variants.verdict(row | {"gain_low": gain - 0.1, "gain_high": gain + 0.1}) == verdict


def test_empty_sets_are_flagged_and_cost_nothing(model, evaluated, monkeypatch):
    noise = np.random.default_rng(0).normal(size=(50, 10))
    scores = Scores("node", np.arange(10), noise.mean(axis=0), noise)
    monkeypatch.setattr(worker, "_attribute", lambda *_, **__: scores)
    tables = study(model, parts=["necessity", "cross_task", "selective"])
    assert len(evaluated) == 3
    assert (tables["reuse"]["reuse"] == 0).all()
    for name in ("reuse", "necessity", "specificity", "cross_task", "selective"):
        assert tables[name]["empty"].all()


def test_only_capable_skips_a_task_but_still_ablates_its_set(model, evaluated):
    tables = study(model, only_capable=True)
    assert [task for task, _ in evaluated].count("hard") == 1
    assert set(tables["cross_task"]["task"]) == {"sums", "names"}
    assert set(tables["cross_task"]["ablated_task"]) == {"sums", "names", "hard"}


def test_another_analysis_pays_only_for_new_masks(model, evaluated, tmp_path, monkeypatch):
    study(model, tmp_path / "a", top_k=[20], num_controls=2)
    whole = study(model, tmp_path / "a")
    assert len(evaluated) == len(set(evaluated))
    for name, table in study(model).items():
        pd.testing.assert_frame_equal(whole[name], table)

    monkeypatch.setattr(worker, "_attribute", None)
    monkeypatch.setattr(worker, "_ablate", None)
    (tmp_path / "a" / "notes.csv").write_text("mine")
    fewer = study(model, tmp_path / "a", top_k=[30], parts=["necessity"], accuracy="best_label")
    assert fewer["necessity"]["baseline"].tolist() == [0.95, 0.95, 0.5]
    assert {path.stem for path in (tmp_path / "a").glob("*.csv")} == {*fewer, "notes"}
    with pytest.raises(InputError, match="seed was 0 and is now 1"):
        study(model, tmp_path / "a", seed=1)


def test_an_interrupted_sweep_keeps_what_it_did(model, evaluated, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_MASKS_PER_SAVE", (2, 2))
    study(model, tmp_path / "whole")
    needed, working = evaluated.copy(), worker._ablate
    evaluated.clear()

    def failing(*arguments, **options):
        if len(evaluated) > len(needed) // 2:
            raise KeyboardInterrupt
        return working(*arguments, **options)

    monkeypatch.setattr(worker, "_ablate", failing)
    with pytest.raises(KeyboardInterrupt):
        study(model, tmp_path / "cut")
    assert not json.loads((tmp_path / "cut" / "run.json").read_text())["finished"]
    monkeypatch.setattr(worker, "_ablate", working)
    study(model, tmp_path / "cut")
    assert evaluated == needed
    for path in (tmp_path / "whole").glob("*.csv"):
        assert (tmp_path / "cut" / path.name).read_bytes() == path.read_bytes()


def test_damaged_files_are_made_again(model, evaluated, tmp_path):
    study(model, tmp_path)
    table = (tmp_path / "necessity.csv").read_bytes()
    chunk = next((tmp_path / "sums" / "zero_ablations").iterdir())
    for path in (tmp_path / "necessity.csv", tmp_path / "sums" / "scores.npz", chunk):
        path.write_bytes(path.read_bytes()[:500])
    with pytest.warns(InputWarning, match="Making it again"):
        study(model, tmp_path)
    assert (tmp_path / "necessity.csv").read_bytes() == table


def test_the_forecast_bounds_the_work(model, evaluated, capsys):
    study_reuse(model, planted.tasks(), SMALL)
    said = capsys.readouterr().err
    most = 3 * (1 + 2 * (3 + 3 + 4 + 3 * 6)) * planted.HELD_OUT
    assert f"at most {most:,} evaluations" in said
    assert 0 < len(evaluated) * planted.HELD_OUT <= most


def test_tasks_with_nothing_held_out_get_no_ablations(model, evaluated):
    tasks = [dataclasses.replace(task, held_out=()) for task in planted.tasks()]
    with pytest.warns(InputWarning, match="no examples are held out"):
        tables = study(model, tasks=tasks)
    assert not evaluated and "reuse" in tables and "necessity" not in tables


@pytest.mark.parametrize(
    ("chosen", "generated", "file"),
    [
        ({}, (1000, 200), (24, 6)),
        ({"num_examples": 20}, (20, 20), (20, 10)),
        ({"num_examples": 30}, (30, 30), (30, 0)),
        ({"num_eval": 0}, (1000, 0), (30, 0)),
        ({"preset": "authors"}, (800, 200), (24, 6)),
        ({"preset": "authors", "num_examples": 20}, (16, 4), (16, 4)),
        ({"preset": "authors", "split": "extra", "num_examples": 20}, (20, 20), (20, 10)),
    ],
)
def test_how_examples_are_split(model, chosen, generated, file):
    rows = [
        {"clean": f"{i:02} a", "corrupted": f"{i:02} b", "correct": " x", "incorrect": " y"}
        for i in range(30)
    ]
    tasks = data.load_tasks(model, ["addition", rows], ReuseSettings(**chosen).resolved())
    assert [(len(t.examples), len(t.held_out)) for t in tasks.values()] == [generated, file]
    for task in tasks.values():
        assert not {e.clean for e in task.examples} & {e.clean for e in task.held_out}


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"top_k": [0]}, "top_k has 0"),
        ({"thresholds": [101]}, "thresholds has 101"),
        ({"thresholds": ["nan"]}, "thresholds has nan"),
        ({"top_k": ["ten"]}, "list of numbers"),
        ({"top_k": []}, "top_k is empty"),
        ({"ablation_top_k": [7]}, "ablation_top_k has 7, which top_k lacks"),
        ({"parts": ["necesity"]}, "Did you mean necessity"),
        ({"num_controls": 0}, "1 or more"),
        ({"contrastive": True, "tasks": planted.tasks(["sums"])}, "two or more"),
        ({"tasks": planted.tasks(["sums", "Sums"])}, "Two tasks are named"),
        ({"tasks": planted.tasks(["../sums"])}, "must suit a folder"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(model, tmp_path, chosen, message):
    with pytest.raises(InputError, match=message):
        study(model, tmp_path / "run", **chosen)
    assert not (tmp_path / "run").exists()


@pytest.mark.oracle
def test_exact_patching_gives_the_circuits_when_it_is_the_method(model):
    task = dataclasses.replace(tiny.task(6), name="a")
    tables = study(model, tasks=[task], method="exact", thresholds=[50], parts=["reuse"])
    metric = ablate(model, task, ~np.eye(11, dtype=bool)[:, 1:], ablation="counterfactual").metric
    top = np.argsort(-np.abs(metric[1:] - metric[0]), axis=0)[:3]
    names = attribute(model, task).names[np.bincount(top.ravel(), minlength=10) >= 3]
    assert tables["members"].query("top_k == 30")["component"].tolist() == names.tolist()
    with pytest.raises(InputError, match="the score outgoing sums edges"):
        ReuseSettings(method="exact", preset="authors")
    with pytest.raises(InputError, match="experts or features, use a gradient method"):
        ReuseSettings(method="exact", level="neuron")


def test_circuits_by_span_are_ablated_at_their_spans_and_on_their_own_task(model):
    own = span_task.task()
    others = tuple(dataclasses.replace(e, clean=(*e.clean[:-1], 77)) for e in own.examples)
    tasks = [dataclasses.replace(own, name=name, held_out=others) for name in "ab"]
    tables = study(model, tasks=tasks, by="span", top_k=[20], thresholds=[50])
    scores = attribute(model, own, by="span").by_place()
    sizes = np.abs(scores.per_example)
    k = int(0.2 * round(np.count_nonzero(sizes) / 4))
    counts = sum((row >= np.sort(row)[-k]) & (row > 0) for row in sizes)
    members = tables["members"].query("circuits == 'span' and task == 'a'")["component"]
    assert set(members) == set(scores.names[counts >= 2]) != set()
    shared = Circuit.of(attribute(model, own, by="span")).keeping(members)
    expected = ablate(model, dataclasses.replace(own, examples=others), shared.complement()).metric
    found = one(tables["necessity"], "circuits == 'span' and task == 'a'")["ablated_metric"]
    assert found == pytest.approx(expected.mean(), abs=1e-5)
    assert set(tables["specificity"]["circuits"]) == {"plain"}


@pytest.mark.parametrize("name", ["ioi", "greater_than", "addition", "boolean", "copycolors"])
def test_the_control_changes_one_word_that_the_task_does_not_use(name):
    source = find_model(GPT2)
    task, has_words = load_task(source, name, num_examples=20), name in ("ioi", "greater_than")
    for own, other in zip(task.examples, unrelated_pairs(source, task, 0).examples, strict=True):
        (at,) = np.flatnonzero(np.array(other.clean) != other.corrupted)
        if other.clean != own.clean:
            assert not has_words and at == 0 and other.clean[1:] == own.clean
            continue
        word = source.tokenizer.decode([own.clean[at]])
        assert own.clean[at] == own.corrupted[at] and name != "addition"
        assert word.islower() and word not in (" to", " from", " or", " not", " true", " year")


def test_the_control_s_shared_set_is_that_of_its_own_pairs(model):
    task = dataclasses.replace(tiny.task(6), name="a")
    how = {"top_k": [30], "thresholds": [50], "parts": ["reuse"]}
    tables = study(model, tasks=[task], unrelated_control=True, **how)
    alone = study(model, tasks=[unrelated_pairs(model, task, 0)], **how)["members"]["component"]
    members = tables["members"].groupby("circuits")["component"].agg(set)
    assert members["unrelated"] == set(alone) != members["plain"]
    assert tables["unrelated"]["in_both"].item() == len(members["plain"] & set(alone))
    scores = attribute(model, task)
    change = np.abs(scores.clean - scores.corrupted).mean()
    assert tables["unrelated"]["task_change"].item() == pytest.approx(change, rel=1e-5)
