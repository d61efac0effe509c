import base64
import re

import pandas as pd
import pytest

from circuitjax.errors import InputError
from circuitjax.figures import style
from circuitjax.reports import draw
from circuitjax.reports.page import Section, write_page
from circuitjax.runs.folder import open_run

HOSTILE = '<script>alert("$\\frac$")</script> 猫'


def figure():
    made, axes = style.panels(size=(2, 1))
    axes[0, 0].set_title(style.plain("$\\frac$ 猫"))
    return made


@pytest.mark.filterwarnings("error")
@pytest.mark.draws
def test_a_page_is_self_contained_and_text_stays_text(tmp_path):
    with open_run(tmp_path, "reuse", {"model": HOSTILE}):
        table = pd.DataFrame({HOSTILE: [HOSTILE, "b"], "x": [0.123456, None], "ok": [True, False]})
        sections = [Section(HOSTILE, HOSTILE, table, figure(), "one")]
        page = write_page(tmp_path, HOSTILE, sections, findings=[HOSTILE], warnings=[f"{HOSTILE}!"])
    html = page.read_text(encoding="utf-8")
    assert "<script>alert" not in html and html.count("&lt;script&gt;") == 11
    assert re.findall(r">([^<]*)</td>", html)[1:6] == ["0.123", "yes", "b", "\N{EN DASH}", "no"]
    [source] = re.findall(r'(?:src|href)="(?!data:,)([^"]*)"', html)
    svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")).decode()
    assert ">$\\frac$ 猫</text>" in svg
    assert (tmp_path / "figures" / "one.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "figures" / "one.pdf").read_bytes().startswith(b"%PDF")


def test_the_answer_comes_first_once_and_an_interval_shares_its_values_cell(tmp_path):
    table = pd.DataFrame({"own_drop": [0.5, 1], "own_drop_low": [0.25, None]}).assign(
        own_drop_high=2
    )
    with open_run(tmp_path, "reuse", {"model": "m"}):
        sections = [Section("Evidence", table=table), Section("Nothing", table=table[:0])]
        page = write_page(tmp_path, "t", sections, ["Unable.", "Detail."], ["Unable."], (), 1)
    html = page.read_text(encoding="utf-8")
    order = "Unable.", "Evidence", "Detail.", "<details><summary>What was run"
    assert html.count("Unable.") == 1 and sorted(order, key=html.index) == list(order)
    assert re.findall(r"<button>([^<]*)", html)[:2] == ["Own drop"] * 2
    assert re.findall(r">([^<]*)</td>", html)[:2] == ["0.5 (0.25 to 2)", "1"]


def test_old_figures_go_and_a_long_table_says_that_it_is_cut(tmp_path):
    write_page(tmp_path, "t", [Section("s", figure=figure(), name="old")])
    (tmp_path / "figures/mine.pdf").touch()
    page = write_page(tmp_path, "t", [Section("s", table=pd.DataFrame({"n": range(600)}))])
    assert [path.name for path in (tmp_path / "figures").iterdir()] == ["mine.pdf"]
    assert "the first 500 of 600 rows" in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "message"), [("reuse", "is not finished"), ("os", "which has no report")]
)
def test_a_folder_with_nothing_to_draw_says_why(tmp_path, command, message):
    with pytest.raises(InputError, match="is not a run"):
        draw.write_report(tmp_path)
    with open_run(tmp_path, command, {}), pytest.raises(InputError, match=message):
        draw.write_report(tmp_path)
