"""What the reader skips, or may have misread, is said. What is past a limit is never built."""

import gzip
import io
import itertools
import json
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from circuitjax import storage
from circuitjax.cli.main import main
from circuitjax.errors import InputError, noting
from circuitjax.studies.skills import sources
from circuitjax.studies.skills.settings import SkillSettings
from circuitjax.tasks.tables import cells, reading, spreadsheets
from circuitjax.tasks.tables.texts import read_texts
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")

CASES = Path(__file__).parents[1] / "data/cases"
COLUMNS = ("clean", "corrupted", "correct", "incorrect")
PROSE = "New York\nSend a photo, text, or call\nOne, two, three\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        if isinstance(content, Path):
            return content
        path = tmp_path / "given"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def table(path, columns=COLUMNS, **options):
    """The rows' cells, and all the warnings as one text."""
    with noting() as notes:
        rows = reading.read_rows(path, columns, **options)
    return [list(row.values.values()) for row in rows], "\n".join(notes)


def texts(path, **options):
    found = read_texts(path, **options)
    return found.prompts, "\n".join(found.warnings)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def packed(book):
    book.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        CASES / "texts_word.txt",
        CASES / "texts_cjk.txt",
        "Hello\nworld\n",
        "Hello,\nworld\n",
        "New York\nTEXT\n",
        "New York\nSend a photo, text, or call\nShe said\n",
    ],
)
def test_one_column_has_a_header_only_in_its_first_line(saved, content):
    path = saved(content)
    found, said = texts(path)
    assert found == path.read_text("utf-8").splitlines() and "each line is read" in said


@pytest.mark.parametrize("start", ["", "\n \n", "sep=,\n"])
def test_a_header_in_the_first_line_needs_no_warning(saved, start):
    assert texts(saved(f"{start}Text\nNew York\ntext\n")) == (["New York", "text"], "")


@pytest.mark.parametrize("title", ['Mine\n""\n', "# Mine\n# of today\n"])
def test_a_marked_title_above_one_column_is_skipped_and_quoted(saved, title):
    found, said = texts(saved(f"{title}text\nNew York\n"))
    assert found == ["New York"] and "Mine'" in said and "--lines" in said


def test_a_table_under_a_title_quotes_it_and_names_the_flag(saved):
    found, said = texts(saved(PROSE))
    assert found == ["two"] and "'New York'" in said and "--lines" in said
    assert "--lines" in texts(saved(PROSE.partition("\n")[2]))[1]
    found, said = table(saved("My pairs\n,\nv2\nclean,correct\na,b\n"))
    assert found == [["a", "b"]] and "given: row 4" in said and "'My pairs', 'v2'." in said


@pytest.mark.parametrize("content", [PROSE, 'text\n"a"\n', '["a\n', "prompt\nb\n", "a,b\nc,d\n"])
def test_lines_makes_every_line_a_text(saved, content):
    assert texts(saved(content), lines=True) == (content.splitlines(), "")


@pytest.mark.parametrize("content", ['["a\n', "prompt\nb\n", "a,b\nc,d\n", "a, text\nb, c, d\n"])
def test_a_refusal_of_what_may_be_texts_names_the_flag(saved, content):
    with pytest.raises(InputError, match="--lines"):
        texts(saved(content))


def test_a_row_of_letters_is_not_taken_for_the_header(saved):
    found, _ = table(saved("clean,x,y\na,b,c\nd,e,f\n"), ["clean", *"abcd"])
    assert found == [[*"abc"], [*"def"]]


def test_a_markdown_table_is_refused():
    with pytest.raises(InputError, match="Markdown"):
        table(CASES / "table.md")


def test_an_encoding_other_than_unicode_is_named_and_can_be_set(saved):
    with pytest.raises(InputError, match=r"row 2 is not valid text.*--encoding=cp1252"):
        table(CASES / "cp1250.csv")
    right = [["Řeka je", "Řepa je", " modrá", " černá"]]
    assert table(CASES / "cp1250.csv", encoding="cp1250") == (right, "")
    assert texts(saved("text\n空は\n".encode("shift_jis")), encoding="shift_jis") == (["空は"], "")
    assert "valid UTF-8" in texts(saved("text\nŘeka\n"), encoding="latin-1")[1]
    for encoding, cause in ("nonsense", "unknown"), ("hex", "unknown"), ("utf-8", "row 2"):
        with pytest.raises(InputError, match=cause):
            table(CASES / "cp1250.csv", encoding=encoding)


def test_stray_spaces_are_kept_and_pointed_out(saved):
    found, said = table(CASES / "body_spaced.csv")
    assert found[0][1] == " The grass is" and "in row 2, a space starts" in said
    with pytest.raises(InputError, match="row 2, incorrect is ' green '"):
        table(CASES / "trail.csv")
    with pytest.raises(InputError, match="trailing space"):
        table(saved('{"clean": "a", "correct": "b "}'))
    found, said = table(saved("clean,correct\na,b\nGo\xa0to, c\n"))
    assert found[1][0] == "Go\xa0to" and "row 3 has a no-break space" in said
    assert "Row 3 is not" in table(saved("clean, correct\na, b\nc,d\n"))[1]
    for meant in CASES / "leading_space.csv", "clean,correct\nGo to ,Rome\nGo to, Rome\n":
        assert table(saved(meant))[1] == ""


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("clean, correct\n", ["a, b\n", "c,d\n", '"e, f", " g"\n']),
        ("clean\tcorrect\n", ['"a"\tb\n', '"c" d\te\n', 'f\t"g" h\n']),
        ("clean,correct\r\n", ['"a\r\nb",c\r\n', '"d\ne",f\r\n', "g,h\n"]),
    ],
)
def test_no_row_changes_how_another_is_read(saved, header, rows):
    alone = {row: table(saved(header + row))[0][0] for row in rows}
    for order in itertools.permutations(rows):
        assert table(saved(header + "".join(order)))[0] == [alone[row] for row in order]


def test_other_tools_containers():
    found, said = table(CASES / "prompts_with_answer_lists.json", ["clean", "answers"])
    assert found[1] == ["The ice is", "The fire is", [" cold", " frozen"], [" hot", " warm"]]
    assert len(found) == 2 and not said
    found, _ = table(CASES / "prefix_and_patch.json", ["clean_prefix"])
    assert [row[2:4] for row in found] == [[" runs", " run"], [" move", " moves"]]


def test_a_workbook_keeps_its_text(saved):
    found, said = table(CASES / "pairs.xlsx")
    assert found[3] == ["12 + 30 =", "12 + 40 =", " 42", " 52"] and len(found) == 4 and not said
    header = [None, "Clean", "correct"]
    rows = [["Clean"], [], header, [0, " a\nb_x000D_", "007"], [], header, [1, "NA", 7]]
    found, said = table(saved(packed(workbook(Notes=[["Read me"]], Pairs=rows))))
    assert found == [[" a\nb\r", "007"], ["NA", 7]]
    assert "and not 'Notes'" in said and "skipped: 'Clean'" in said
    assert texts(saved(packed(workbook(A=[["a"], ["text"]]))))[0] == ["a", "text"]
    assert texts(saved(packed(workbook(A=[["text"], ["a"]]))), lines=True)[0] == ["text", "a"]


def test_a_formatted_number_is_no_text(saved):
    book = workbook(A=[["clean", "correct"], ["a", 7]])
    book["A"]["B2"].number_format = "000"
    (((_, number),), _) = table(saved(packed(book)))
    assert cells.integer(number, "correct") == 7
    with pytest.raises(InputError, match="not text"):
        cells.text(number, "correct")


@pytest.mark.parametrize(
    ("sheets", "cause"),
    [
        ({}, "no rows"),
        ({"A": [["x", "y"]]}, "no header"),
        ({"A": [["clean"], ["a"]], "B": [["clean"], ["b"]]}, "several sheets, 'A', 'B'"),
        ({"A": [["clean"], ["=1+1"], ["a"]]}, "A2 is a formula with no result"),
        ({"A": [["clean"], ["#NAME?"]]}, "A2 is a formula with no result"),
    ],
)
def test_unusable_workbooks(saved, sheets, cause):
    with pytest.raises(InputError, match=cause):
        table(saved(packed(workbook(**sheets))))


def test_a_workbook_is_measured_before_it_is_unpacked(saved):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet1.xml", bytes(spreadsheets.MAX_BYTES + 1))
    with pytest.raises(InputError, match="over the limit of 32 MiB"):
        table(saved(file.getvalue()))


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        ("[", "{},"),
        ("[", "[],"),
        ("[", '"",'),
        ('{"prompts": [', "{},"),
        ('{"clean": [', "0,"),
        ("", "{}\n"),
        ("clean,correct\n", ","),
        ("clean\n", "\n"),
    ],
)
def test_too_many_cells_are_refused_before_they_are_made(saved, monkeypatch, start, unit):
    monkeypatch.setattr(reading, "MAX_CELLS", 1000)
    monkeypatch.setattr(reading, "MAX_BYTES", 2**20)
    path = saved(gzip.compress((start + unit * 300_000).encode()))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="more cells than the limit of 1,000"):
            table(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_cells_are_counted_in_lists_and_where_missing(saved, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CELLS", 1000)
    wide = "clean," + ",".join(map(str, range(100))) + "\na" * 100
    for content in wide, pd.DataFrame({"clean": [[0] * 2000]}).to_parquet():
        with pytest.raises(InputError, match="more cells"):
            table(saved(content))


def test_text_never_leaves_its_cell(tmp_path):
    written = ["a\r=1+1+1", "\r=1", "a\r\n=1", 'a"\r\n"b', "a\n=1", "a,=1", "a\r"]
    storage.write_table(tmp_path / "t.csv", pd.DataFrame({"text": written, "a\rb": 1}))
    assert (tmp_path / "t.csv").read_bytes().startswith(b'text,"a\rb"\n"a\r=1+1+1",1\n')
    assert storage.read_table(tmp_path / "t.csv", ["text"])["text"].tolist() == written


def test_prune_keeps_the_warnings_and_takes_the_flags(saved, tmp_path):
    model = tiny.save(tiny.hugging_face("llama", layers=2), tmp_path / "model")
    path = saved("Řeka\nid,text\n1,a\n".encode("cp1250"))
    command = ["prune", f"--model={model}", f"--data={path}", "--encoding=cp1250"]
    main([*command, f"--out={tmp_path}/table"])
    (warning,) = json.loads((tmp_path / "table/run.json").read_text("utf-8"))["warnings"]
    assert "'Řeka'" in warning and "Řeka" in (tmp_path / "table/report.html").read_text("utf-8")
    main([*command, "--lines", "--num_examples=1", f"--out={tmp_path}/lines"])
    assert storage.read_table(tmp_path / "lines/graphs.csv")["text"].tolist() == ["Řeka"]


def test_skills_takes_the_options_and_leaves_them_out_of_its_analysis(saved, gpt2_source):
    settings = SkillSettings(encoding="cp1250", lines=True)
    path = saved("Řeka of, text\nin it, b\n".encode("cp1250"))
    (found,) = sources.read_candidates(gpt2_source, [f"previous_token={path}"], settings).values()
    assert "in it" in {gpt2_source.tokenizer.decode(each.sample.original) for each in found}
    assert settings.analysis() == SkillSettings().analysis()
