import json
import re
import shutil

import numpy as np
import pytest

from circuitjax.api.explain import explain
from circuitjax.reports import draw
from circuitjax.reports.prompt_graphs.explain import MOST_GRAPHS
from tests import tiny
from tests.reports.test_browser import HOSTILE, browser  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")


def test_a_click_shows_a_neurons_inputs_outputs_and_tokens(browser, tmp_path):  # noqa: F811
    from selenium.webdriver import Keys
    from selenium.webdriver.support.select import Select

    texts, out = ["Costs $1 or $x^{2", HOSTILE], tmp_path / "run"
    graphs = explain(tiny.model("llama", layers=3), texts, top_n=60, node_threshold=1, out=out)
    browser.get(shutil.copy(draw.write_report(out), tmp_path / "alone.html").as_uri())

    def select(selector):
        return browser.find_elements("css selector", selector)

    Select(select("#graph-choice")[0]).select_by_index(1)
    assert HOSTILE in select("#graph-about")[0].text and browser.title != "run"
    assert all(image.get_attribute("src").startswith("data:") for image in select("img"))
    select("#graph-slider")[0].send_keys(Keys.HOME, Keys.RIGHT, Keys.RIGHT)
    assert len(select("#graph-svg path")) == 2

    graph, marks = graphs[1], {m.get_attribute("data-name"): m for m in select("#graph-svg circle")}
    names = graph.names.tolist()
    drawn = [names.index(name) for name in marks]
    assert len(drawn) == graphs.summary.neurons_drawn[1] and graph.position[drawn].min() > 0
    x, y = np.array([[float(m.get_attribute(a)) for a in ("cx", "cy")] for m in marks.values()]).T
    for along, order in (x, graph.position[drawn]), (-y, graph.layer[drawn]):
        assert (along[:, None] < along)[order[:, None] < order].all()

    matrix, promoted = graph.matrix(), graphs.neurons.set_index("name")
    for sign, column in (1, "promotes"), (-1, "suppresses"):
        node = next(i for i in drawn if graph.layer[i] == 1 and sign * graph.activation[i] > 0)
        marks[names[node]].click()
        assert select("#graph-details h3")[0].text == names[node] and select("#graph-svg .lit")
        for kind, weights in ("inputs", matrix[node]), ("outputs", matrix[:, node]):
            name, _, weight = (cell.text for cell in select(f"#graph-details .{kind} td")[:3])
            largest = np.abs(weights).argmax()
            assert (name, float(weight)) == (names[largest], pytest.approx(weights[largest], 0.01))
        shown = select("#graph-details .promotes")[0].get_property("textContent")
        tokens = json.loads(promoted[column][names[node].partition("@")[0]])
        assert shown == "  ".join(json.dumps(token, ensure_ascii=False) for token in tokens)
    link = select("#graph-details .outputs button")[0]
    name = link.text
    link.click()
    assert select("#graph-details h3")[0].text == name
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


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
        sizes.append(len(re.sub('base64,[^"]*', "", page)))  # Less the figures.
    assert sizes[1] < 1.02 * sizes[0]
