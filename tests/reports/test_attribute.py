import dataclasses
import shutil
from pathlib import Path

import pytest

from circuitjax.reports.attribution import attribute
from circuitjax.requests.method import METHODS, MethodRow
from circuitjax.results.scores import Scores

RUN = Path(__file__).parents[1] / "data/releases/814adfa/finished/nodes"


@pytest.mark.parametrize(
    ("method", "text", "label"),
    [
        ("eap", f"A score is {METHODS['eap'].meaning}.", "Change in logit_diff"),
        ("new", "A score is the part's weight.", "Score by new"),
        ("mine", "The scores are from mine, which is not a method of circuitjax.", "Score by mine"),
    ],
)
def test_the_meaning_of_a_score_comes_from_the_methods_row(
    monkeypatch, tmp_path, method, text, label
):
    folder = shutil.copytree(RUN, tmp_path / "run")
    dataclasses.replace(Scores.load(folder), method=method).save(folder / "scores.npz")
    monkeypatch.setitem(METHODS, "new", MethodRow("", "", "the part's weight", is_signed=False))
    sections = []
    monkeypatch.setattr(attribute, "write_page", lambda _, __, parts, *___: sections.extend(parts))
    attribute.write(folder)
    assert sections[0].text.startswith(text)
    assert sections[0].figure.axes[0].get_xlabel() == label
