"""The pages in a real browser: by mouse, keyboard and touch, offline, and at a phone's width."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

import circuitjax
from circuitjax.cli.main import main
from circuitjax.figures.place_labels import quoted
from circuitjax.results.attribution_graph import AttributionGraph
from tests import tiny

pytestmark = [
    pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning"),
    pytest.mark.draws,
]

HOSTILE = "</script><img src=x onerror=\"document.title='run'\">"
TEXTS = ["Costs $1 or $x^{2", HOSTILE, "a東京"]


class Page:
    """A browser, with short ways to act on its page and to read it."""

    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def open(self, path, address="", width=1300, theme="light"):
        size = {"width": width, "height": 850, "deviceScaleFactor": 1, "mobile": width < 500}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": theme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.browser.get("about:blank")
        self.browser.get(path.as_uri() + address)

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def __getitem__(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((x) => x.textContent)"
        return self.run(script, selector)

    def box(self, name):
        return self[f'.box[data-name="{name}"]']

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()
        return self.browser.switch_to.active_element

    def bounds(self, element):
        return self.run("return arguments[0].getBoundingClientRect()", element)

    def touch(self, *steps):
        """Each step has the places of the fingers that are down."""
        for kind, fingers in zip(["touchStart", *["touchMove"] * len(steps)], steps, strict=False):
            points = [{"x": x, "y": y, "id": i} for i, (x, y) in enumerate(fingers)]
            event = {"type": kind, "touchPoints": points}
            self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", event)
        end = {"type": "touchEnd", "touchPoints": []}
        self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", end)
        self.browser.execute_async_script("setTimeout(arguments[0], 100)")

    def listed(self, title):
        """The rows under a heading of the panel, as the first cell's text and the last's number."""
        rows = self.browser.find_elements("xpath", f"//h4[.='{title}']/following::table[1]//tr")
        cells = (
            self.run("return [...arguments[0].cells].map(x => x.textContent)", x) for x in rows
        )
        return [(row[0], float(row[-1])) for row in cells]

    @property
    def selected(self):
        return self["#panel h3"].text


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    switches = ["headless", "disable-background-networking", "window-size=1300,1000"]
    switches += ["disable-component-update", "host-resolver-rules=MAP * ~NOTFOUND"]
    for switch in switches + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{switch}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture
def page(browser):
    """No test may leave an error, a request or a script of a user's behind."""
    yield Page(browser)
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == [] and browser.title != "run"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("pages")
    tiny.save(tiny.hugging_face("llama", layers=3), home / "model")
    pairs = {"clean": ["<b>a", "Red"], "corrupted": ["<i>a", "Rod"]}
    pd.DataFrame(pairs).assign(correct=" a", incorrect=" b").to_csv(home / "p.csv", index=False)
    flags = [f"--model={home}/model", "--level=edge", f"--data={home}/p.csv"]
    main(["attribute", *flags, f"--out={home}/edges"])
    flags = [f"--model={home}/model", "--top_n=60", *(f"--text={text}" for text in TEXTS)]
    main(["explain", *flags, f"--out={home}/explain"])
    return home


@pytest.fixture(scope="module")
def edges(home):
    """The page alone, and a table of the scores that it shows."""
    table = circuitjax.Scores.load(home / "edges").to_frame()
    table[["source", "target"]] = table["name"].str.extract(r"(.*)->([^<]*)")
    return shutil.copy(home / "edges/report.html", home / "alone.html"), table


def approx(rows):
    return [(name, pytest.approx(value, rel=0.01)) for name, value in rows]


def test_a_heads_panel_has_its_score_its_edges_and_its_attention(page, home, edges):
    path, table = edges
    page.open(path)
    head = next(x for x in page.texts(".box > text") if x.startswith("a") and ".h" in x)
    page.box(head).click()
    out, into = (table[table[end] == head] for end in ("source", "target"))
    score = page["#score"].text.split()[1].rstrip(",")
    assert page.selected == head and float(score) == pytest.approx(out["score"].sum(), rel=0.01)
    assert page.listed("Strongest edges in") == approx(into[["source", "score"]].to_numpy()[:8])
    assert page.listed("Strongest edges out") == approx(out[["target", "score"]].to_numpy()[:8])
    seen = circuitjax.forward(home / "model", ["<b>a", "<i>a"], cache=f"{head}.pattern")
    for query in len(seen.ids[0]) - 1, 1:
        Select(page["#panel select"]).select_by_index(query)
        shown = np.reshape([*map(float, page.texts(".token small"))], (2, -1))
        np.testing.assert_allclose(
            shown, seen[f"{head}.pattern"][:, query, : query + 1], atol=0.006
        )
    page["#panel td.number button"].click()
    assert page.selected == into["name"].iloc[0]


def test_tab_goes_through_the_controls_and_the_nodes_and_on(page, edges):
    page.open(edges[0])
    boxes = page.all(".box")
    controls = [page[f"#{name}"] for name in ("search", "size", "zoom-out", "zoom-in", "fit")]
    assert [page.press(Keys.TAB) for _ in controls + boxes] == controls + boxes
    assert page.press(Keys.TAB) == page["#panel button"]
    page.run("arguments[0].focus()", boxes[0])
    below = page.press(Keys.DOWN)
    assert page.bounds(below)["y"] > page.bounds(boxes[0])["y"]
    assert page.press(Keys.ENTER).text == below.get_attribute("data-name") == page.selected
    assert page.press(Keys.TAB).text == "Pin" and page.press(Keys.ENTER).text == "Unpin"
    assert page.press(Keys.ESCAPE) == below and page.all(".box.pinned") == [below]
    page.run("addEventListener('keydown', (event) => { window.isDead = event.defaultPrevented })")
    page.press(Keys.PAGE_DOWN)
    assert page.run("return window.isDead") is False


def test_search_size_and_zoom_and_a_link_that_restores_them(page, edges):
    path, table = edges
    page.open(path)
    assert page["#count"].text == f"{len(page.all('.line[data-name]'))} edges" == "40 edges"
    page["#size"].send_keys(Keys.HOME)
    assert page["#count"].text == f"{len(page.all('.line[data-name]'))} edges" != "40 edges"
    page["#search"].send_keys(name := table["name"].iloc[25], Keys.ENTER)
    assert page.selected == name and [x.get_attribute("data-name") for x in page.all(".lit")] == [
        name
    ]
    width = page.bounds(page.box("logits"))["width"]
    page["#zoom-in"].click()
    assert page.bounds(page.box("logits"))["width"] == pytest.approx(1.4 * width, rel=0.02)
    page["#pin"].click()
    count, address = page["#count"].text, page.run("return location.hash")
    page.open(path, address)
    assert (page.selected, page["#count"].text, page["#pins button"].text) == (name, count, name)
    page["#search"].send_keys("no such part", Keys.ENTER)
    assert page["#search"].get_property("validationMessage") and page.selected == name
    page.open(path, "#graph=9&size=-1&part=__proto__")
    assert page.selected == "Select a part" and page["#count"].text == "40 edges"


def test_a_heat_map_gives_its_values_and_selects_and_tables_sort(page, edges):
    path, table = edges
    page.open(path)
    sums, chart = table.groupby("source")["score"].sum(), page[".chart > div"]

    def tip():
        _, name, value = page["#tip"].text.split("\n")
        assert float(value.removeprefix("Value: ")) == pytest.approx(sums[name], rel=0.01)
        return name

    page.run("arguments[0].focus()", chart)
    assert tip() == "a0.h0"
    page.press(Keys.UP, Keys.RIGHT, Keys.ENTER)
    assert tip() == page.selected == "a1.h1"
    cell = page.bounds(page[".chart .cursor"])
    move = ActionChains(page.browser).move_to_element(page[".chart .cursor"])
    move.move_by_offset(round(cell["width"]), -round(cell["height"])).perform()
    assert tip() == "a2.h2"
    page.run("arguments[0].focus()", page.all(".chart > div")[1])
    assert page["#tip"].text.split("\n")[0] == table["name"].iloc[0]
    assert float(page["#tip"].text.split(": ")[-1]) == pytest.approx(table["score"].iloc[0], 0.01)
    for order in sums.drop("input").sort_values(), sums.drop("input").sort_values(ascending=False):
        page["details[open] th:last-child button"].send_keys(Keys.ENTER)
        names = page.texts("details[open] td:nth-child(2)")
        np.testing.assert_allclose(sums[names], order, rtol=0.01)


def test_a_phone_reaches_nodes_and_cells_by_touch_in_the_dark(page, edges):
    page.open(edges[0], width=390, theme="dark")
    assert page.run("return document.documentElement.scrollWidth") == 390
    assert page["body"].value_of_css_property("background-color").startswith("rgba(20,")
    assert page.bounds(page[".box text"])["height"] >= 10 and not page["#panel"].is_displayed()

    def middle(element):
        bounds = page.bounds(element)
        return np.array([bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2])

    page.run("arguments[0].scrollIntoView()", page["#drawing"])
    start = middle(box := page.box("logits"))
    page.touch([start], [start + 15], [start + 30])
    np.testing.assert_allclose(middle(box), start + 30, atol=1)
    width, (x, y) = page.bounds(box)["width"], middle(box)
    page.touch([(x - 20, y), (x + 20, y)], [(x - 40, y), (x + 40, y)])
    assert page.bounds(box)["width"] == pytest.approx(2 * width, rel=0.05)
    page.touch([middle(box)])
    assert page.selected == "logits" and 0 < page.bounds(page["#panel h3"])["bottom"] < 850
    page.run("arguments[0].scrollIntoView()", chart := page[".chart > div"])
    page.touch([(70, middle(chart)[1])])
    assert page["#tip"].text.split("\n")[1] == page.selected and ".h" in page.selected


def test_a_neuron_shows_its_tokens_its_examples_and_links_that_all_open(page, home):
    graph = AttributionGraph.load(home / "explain/graphs/1.npz")
    name = graph.top(1)[0]
    neuron, node, weights = name.partition("@")[0], [*graph.names].index(name), graph.matrix()
    (home / "survey").mkdir()
    rows = {"part": neuron, "text": [4, 2], "position": 1, "activation": [2.5, 1.5]}
    pd.DataFrame(rows | {"context": [HOSTILE, "NA"]}).to_csv(home / "survey/top.csv", index=False)
    main(["report", f"{home}/explain", f"--survey={home}/survey"])
    page.open(home / "explain/report.html", f"#graph=1&part={name}")
    assert page.listed("Top examples, each ending where it fires") == [(HOSTILE, 2.5), ("NA", 1.5)]
    seen = circuitjax.forward(home / "model", HOSTILE, cache=neuron)
    shown = [float(x) for x in page.texts(".token small") if x]
    np.testing.assert_allclose(shown, seen[neuron][0, -40:], atol=0.02)
    row = pd.read_csv(home / "explain/neurons.csv", index_col="name").loc[neuron]
    promoted = json.loads(row["promotes" if graph.activation[node] > 0 else "suppresses"])
    assert f"Promotes: {quoted(promoted[0])}" in page.texts("#score")[0]
    (target, weight), *_ = page.listed("Strongest edges out")
    strongest = np.abs(weights[:, node]).argmax()
    assert target.startswith(graph.names[strongest])
    assert weight == pytest.approx(weights[strongest, node], rel=0.01)
    links = page.texts("#panel td:first-child button")
    for index, link in enumerate(links):
        page.run("arguments[0].click()", page.all("#panel td:first-child button")[index])
        assert page.selected == link and "Attribution in logits" in page["#score"].text
        page.browser.back()
    assert len(links) > 3 and page.selected == name


def test_back_restores_the_prompt_and_the_size(page, home):
    page.open(home / "explain/report.html")
    page["#size"].send_keys(Keys.HOME)
    Select(page["#graph"]).select_by_index(2)
    page.browser.get("about:blank")
    for index, token in (2, "“a”"), (0, "“$”"):
        page.browser.back()
        assert page["#graph"].get_property("selectedIndex") == index
        assert token in page.texts("#drawing text") and page["#count"].text == "10 neurons"
    Select(page["#graph"]).select_by_index(2)
    page.all(".box")[1].click()
    assert "".join(x[0] for x in page.texts(".token")).endswith("a東東東京京京")


def test_results_show_the_viewer_in_a_notebook(page, home):
    scores = circuitjax.Scores.load(home / "edges")
    seen = circuitjax.forward(home / "model", "<b>a", cache="a1.pattern")
    results = {
        "logits": scores,
        "input": circuitjax.Circuit.of(scores).select(top_n=20, greedy=True),
        "input@16": AttributionGraph.load(home / "explain/graphs/0.npz"),
        "a1.h2": seen.plot_attention("a1"),
    }
    cells = "".join(result._repr_html_() for result in results.values())
    (home / "notebook.html").write_text(f'<meta charset="utf-8">{cells}', "utf-8")
    page.open(home / "notebook.html")
    for index, name in enumerate(results):
        page.browser.switch_to.frame(index)
        page["#search"].send_keys(name, Keys.ENTER)
        assert page.selected == name == page[".box.selected"].get_attribute("data-name")
        shown = [*map(float, page.texts(".token small"))]
        page.browser.switch_to.default_content()
    np.testing.assert_allclose(shown, seen["a1.h2.pattern"][0, -1], atol=0.006)
