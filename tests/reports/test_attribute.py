import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from circuitjax.figures import values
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
    (section,) = (each for each in sections if each.name == "largest")
    assert section.text.startswith(text)
    assert section.figure.axes[0].get_xlabel() == label


def test_a_page_of_edges_ranks_the_heads_and_names_each_cell_of_their_map(monkeypatch, tmp_path):
    folder, written = shutil.copytree(RUN.with_name("edges"), tmp_path / "run"), []
    manifest = json.loads((folder / "run.json").read_text())
    manifest["audit"] |= {"best_label_accuracy": 1}
    (folder / "run.json").write_text(json.dumps(manifest))
    monkeypatch.setattr(attribute, "write_page", lambda *given: written.extend(given))
    attribute.write(folder)
    (viewer, heads, *_), findings = written[2:]
    edges = Scores.load(folder).to_frame()
    sums = edges.groupby(edges["name"].str.partition("->")[0])["score"].sum().drop("input")
    assert viewer.graphs and heads.table["name"].tolist() == [*sums.abs().nlargest(15).index]
    assert f"these heads help most: {sums.filter(like='.h').idxmin()}" in findings[1]
    heads.figure.draw_without_rendering()
    grid = values.read(heads.figure)["grids"][0]
    np.testing.assert_allclose(np.ravel(grid["values"]), sums[np.ravel(grid["names"])], rtol=0.01)
    (_, first_row), (_, last_row) = grid["corners"]
    assert grid["names"][0][-1] == "m0" and first_row > last_row  # Layer 0 is at the bottom.
