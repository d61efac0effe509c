import re

import numpy as np
import pytest

from circuitjax.api.explain import explain
from circuitjax.reports import draw
from circuitjax.reports.prompt_graphs import explain as report
from circuitjax.reports.prompt_graphs.explain import MOST_GRAPHS
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")


def test_only_neurons_of_several_graphs_are_said_to_recur(tmp_path, monkeypatch):
    found, sections = explain(tiny.model("gpt2"), ["abc", "xyz"], top_n=20, out=tmp_path), []
    monkeypatch.setattr(report, "write_page", lambda _, __, parts, *___: sections.extend(parts))
    report.write(tmp_path)
    recurring = found.neurons["name"][found.neurons["graphs"] == 2].tolist()
    assert sections[-1].table["name"].tolist() == recurring
    assert 0 < len(recurring) < len(found.neurons)


@pytest.mark.draws
def test_the_page_stops_growing_with_the_texts(tmp_path, monkeypatch):
    monkeypatch.setattr("circuitjax.reports.prompt_graphs.explain._MOST_ROWS", 10)
    model, sizes = tiny.model("gpt2"), []
    for count in 20, 80:
        texts, out = np.random.default_rng(0).integers(97, 123, (count, 5)), tmp_path / str(count)
        explain(model, texts, top_n=20, batch_size=20, out=out, progress=False)
        page = draw.write_report(out).read_text("utf-8")
        assert f"the first {MOST_GRAPHS} of {count} graphs" in page
        assert (out / "figures/graph.pdf").exists()
        sizes.append(len(re.sub('base64,[^"]*|{"grids":.*', "", page)))  # Less the figures.
    assert sizes[1] < 1.02 * sizes[0]
