import dataclasses

import numpy as np
import pytest

from circuitjax.reports import charts, reuse, reuse_findings
from circuitjax.studies.reuse.settings import ReuseSettings
from circuitjax.studies.reuse.study import study_reuse
from tests import tiny
from tests.studies import planted

SETTINGS = ReuseSettings(top_k=[20], thresholds=[100], num_controls=2)


def run(monkeypatch, out=None, **changes):
    planted.install(monkeypatch)
    settings = dataclasses.replace(SETTINGS, **changes)
    return study_reuse(tiny.model("llama"), planted.tasks(), settings, out=out, progress=False)


def test_findings_follow_the_evidence(monkeypatch):
    tables = run(monkeypatch, level="neuron")
    _, necessity, sufficiency, overlap, specificity, variant = reuse_findings.findings(tables)
    assert necessity.startswith("Necessity. Undecided for sums 0.00 (-0.10 to 0.10), names")
    assert specificity.startswith("Specificity. Undecided for sums")
    assert "hard" not in necessity + sufficiency + specificity
    assert "Jaccard index is 1.00" in overlap and "or 1.00 with their head and MLP" in overlap
    assert variant.startswith("Neuron circuits are more specific than plain ones")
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


def test_the_figures_show_the_tables(monkeypatch, tmp_path):
    tables = run(monkeypatch, tmp_path, top_k=[30])
    drawn = {}
    monkeypatch.setattr(
        reuse,
        "write_page",
        lambda _, __, sections, **___: drawn.update({s.name: s for s in sections}),
    )
    reuse.write(tmp_path)
    panel = drawn["specificity"].figure.axes[0]
    heights = [[bar.get_height() for bar in bars] for bars in panel.containers]
    np.testing.assert_allclose(heights, tables["specificity"][["own_drop", "other_drop"]].T)
    names = [label.get_text() for label in panel.get_xticklabels()]
    assert names == ["sums", "names", "hard \N{DAGGER}"]
    drops = drawn["cross_task"].figure.axes[0].images[0].get_array()
    np.testing.assert_allclose(drops, tables["cross_task"]["drop"].to_numpy().reshape(3, 3))
    observed, chance, by_kind = (a.images[0].get_array() for a in drawn["overlap"].figure.axes[:3])
    assert observed[0, 1] == 0.5 and chance[0, 1] < 0.5 < by_kind[0, 1]


def test_a_legend_keeps_every_name(monkeypatch):
    table = run(monkeypatch, parts=["composition"])["composition"]
    table["task"] = ["_private", "a $b$", "c"]
    figure = charts.lines(table, "top_k", "mlps", "task", "circuits", label="")
    assert [text.get_text() for text in figure.legends[0].texts] == ["_private", r"a \$b\$", "c"]
