import dataclasses

import numpy as np
import pytest

from circuitjax.figures import charts
from circuitjax.reports.reuse import reuse_answer, reuse_findings
from circuitjax.reports.reuse import sections as reuse
from circuitjax.studies.reuse import paper
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.studies.reuse.study import study_reuse
from tests import tiny
from tests.studies import planted

SETTINGS = ReuseSettings(top_k=[20], thresholds=[100], num_controls=2)


def run(monkeypatch, out=None, scattered=(), **changes):
    planted.install(monkeypatch, scattered)
    settings = dataclasses.replace(SETTINGS, **{"unrelated_control": False} | changes)
    return study_reuse(tiny.model("llama"), planted.tasks(), settings, out=out, progress=False)


def sections(monkeypatch, folder):
    drawn = {}
    monkeypatch.setattr(
        reuse, "write_page", lambda _, __, parts, *___: drawn.update({s.name: s for s in parts})
    )
    reuse.write(folder)
    return drawn


def test_findings_follow_the_evidence(monkeypatch):
    tables = run(monkeypatch, level="neuron")
    _, necessity, sufficiency, overlap, specificity, variant = reuse_findings.findings(tables)
    assert "accuracy. Undecided for sums 0.00 (-0.10 to 0.10), names" in necessity
    assert necessity.endswith("pulls necessity towards 0: sums 2 of 2, names 2 of 2.")
    assert specificity.startswith("Specificity is") and ". Undecided for sums" in specificity
    assert "hard" not in necessity + sufficiency + specificity
    assert "Jaccard index is 1.00" in overlap and "or 1.00 with their head and MLP" in overlap
    assert variant.startswith("Neuron circuits are more specific than those of heads and MLPs")
    [caution] = reuse_findings.cautions(tables)
    assert "do not show that the model can do hard" in caution


@pytest.mark.parametrize(
    ("low", "high", "p_value", "words"),
    [
        (0.1, 0.9, 0.01, "hurts more than"),
        (-0.9, -0.1, 0.01, "hurts less than"),
        (0.1, 0.9, 0.2, "Undecided"),
        (-0.1, 0.9, 0.01, "Undecided"),
    ],
)
def test_a_claim_needs_both_the_interval_and_the_test(monkeypatch, low, high, p_value, words):
    tables = run(monkeypatch, parts=["necessity"])
    tables["necessity"][["necessity_low", "necessity_high", "p_value"]] = low, high, p_value
    assert words in reuse_findings.findings(tables)[1]


def test_no_set_is_called_specific_beside_empty_ones(monkeypatch, tmp_path):
    tables = run(monkeypatch, tmp_path, ["names", "hard"], level="neuron", parts=["cross_task"])
    assert tables["specificity"][["gap", "p_value"]].iloc[0].isna().all()
    _, specificity, variant = reuse_findings.findings(tables)
    assert specificity.startswith("Specificity: undecided, as no two tasks both have a shared set")
    assert "too many shared sets are empty" in variant
    drops = sections(monkeypatch, tmp_path)["cross_task"].figure.axes[0].images[0].get_array()
    assert drops.mask.tolist() == [[False, True, True]] * 3


def test_a_finding_counts_the_empty_sets_among_the_others(monkeypatch):
    tables = run(monkeypatch, scattered=["hard"], parts=["cross_task"])
    assert reuse_findings.findings(tables)[1].endswith("the model cannot do them: 1.")
    assert tables["specificity"]["others_compared"].tolist() == [1, 1, 2]
    assert tables["specificity"]["gap"][0] == 0  # Counting the empty set would make it 0.45.
    merged = {name: table.assign(model="tiny") for name, table in tables.items()}
    [row] = paper.model_tables(merged)["table_5"].to_dict("records")
    assert (row["empty"], row["others_empty"]) == ("hard", "sums, names")


def test_the_figures_show_the_tables(monkeypatch, tmp_path):
    tables = run(monkeypatch, tmp_path, top_k=[30])
    drawn = sections(monkeypatch, tmp_path)
    columns = drawn["necessity"].table.columns
    assert columns[4] == "necessity" and "baseline_low" not in columns and len(columns) < 17
    panel = drawn["specificity"].figure.axes[0]
    heights = [[bar.get_height() for bar in bars] for bars in panel.containers]
    np.testing.assert_allclose(heights, tables["specificity"][["own_drop", "other_drop"]].T)
    names = [label.get_text() for label in panel.get_xticklabels()]
    assert names == ["sums", "names", "hard \N{DAGGER}"]
    drops = drawn["cross_task"].figure.axes[0].images[0].get_array()
    np.testing.assert_allclose(drops / 100, tables["cross_task"]["drop"].to_numpy().reshape(3, 3))
    observed, chance, by_kind = (a.images[0].get_array() for a in drawn["overlap"].figure.axes[:3])
    assert observed[0, 1] == 50 and chance[0, 1] < 50 < by_kind[0, 1]


def test_a_legend_keeps_every_name(monkeypatch):
    table = run(monkeypatch, parts=["composition"])["composition"]
    table["task"] = ["_private", "a $b$", "c"]
    figure = charts.lines(table, "top_k", "mlps", "task", "circuits", label="")
    assert [text.get_text() for text in figure.legends[0].texts] == ["_private", r"a \$b\$", "c"]


def test_the_report_opens_with_the_components_and_maps_them(monkeypatch, tmp_path):
    tables = run(monkeypatch, tmp_path, top_k=[30], thresholds=[90, 100], level="neuron")
    sums, _, hard = reuse_answer.answer(tables)
    assert sums.startswith(
        "sums reuses a0.h0, m0 and m1. Without them accuracy falls from 90% to 0%, against 0% for "
        "random sets. For want of others, those sets hold 2 of its 3 members. Random sets remove "
    )
    assert hard.startswith("The model is not shown to do hard")
    tables["necessity"][["necessity_low", "p_value", "control"]] = 0.1, 0.01, 0.64
    assert "relies on a0.h0, m0 and m1" in (said := reuse_answer.answer(tables)[0])
    assert "against 64% for random sets. " in said
    shared = sections(monkeypatch, tmp_path)["members"]
    assert shared.table["members"][:3].tolist() == [f"a0.h{i}, m0 and m1" for i in range(3)]
    assert shared.table["kind"][0] == "heads and MLPs"
    points = shared.figure.axes[1].collections[0].get_offsets()
    assert points.tolist() == [[1, 0], [4.5, 0], [4.5, 1]]


def test_equal_lines_are_drawn_once_and_blank_panels_not_at_all(monkeypatch, tmp_path):
    run(monkeypatch, tmp_path, ["names"], top_k=[20, 30], thresholds=[90, 95, 100])
    drawn = sections(monkeypatch, tmp_path)
    assert [text.get_text() for text in drawn["reuse"].figure.legends[0].texts] == ["90, 95, 100%"]
    assert [axes.get_title() for axes in drawn["necessity"].figure.axes] == ["sums"]


def test_an_undecided_claim_says_what_sample_would_decide_it(monkeypatch):
    tables = run(monkeypatch, parts=["necessity"])
    assert "random sets leave no accuracy either" in reuse_findings.findings(tables)[1]
    tables["necessity"]["control"] = 0.5
    assert "so near 0 that more examples" in reuse_findings.findings(tables)[1]
    tables["necessity"][["necessity", "necessity_low", "necessity_high"]] = 0.1, -0.096, 0.296
    # The standard error is 0.1, and must fall to 0.1 / 2.8: 7.84 times the sample.
    assert "sums 320 held-out examples and 16 controls" in reuse_findings.findings(tables)[1]


@pytest.mark.parametrize(
    ("low", "words"), [(0.4, "up to that level is a"), (0.0, "shows no reuse")]
)
def test_the_control_s_conclusion_follows_its_reuse(monkeypatch, low, words):
    tables = run(monkeypatch, parts=["reuse"], unrelated_control=True)
    tables["reuse"]["reuse_low"] = low
    assert words in reuse_findings.findings(tables)[-1]
    assert "2 also recur when an unrelated word" in reuse_answer.answer(tables)[0]
