import contextlib
import csv
import gzip
import io
import itertools
import json
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from circuitjax.errors import InputError
from circuitjax.tasks.corpus import TextFile
from circuitjax.tasks.tables import reading
from circuitjax.tasks.tables.reading import read_rows
from circuitjax.tasks.tables.texts import read_texts

COLUMNS = ("clean", "correct")
ROWS = [
    {"clean": "  Café, “so” €5; b\tc", "correct": " NA"},
    {"clean": 'Say "hi"\n\nthen', "correct": "007"},
    {"clean": "<|endoftext|># null", "correct": "true"},
]
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False, lineterminator="\n")
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SEEDED = settings(derandomize=True, deadline=None, max_examples=80, database=None)

FORMS = {
    "plain": CSV,
    "semicolons": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "all quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "spaced": "clean, correct\n" + "".join(
        ", ".join('"' + cell.replace('"', '""') + '"' for cell in row.values()) + "\n"
        for row in ROWS
    ),
    **{name: CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "utf-32-le": CSV.encode("utf-32-le"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "header case": CSV.replace("clean,correct", "CLEAN ,Correct"),
    "title": '[draft] "Clean; pairs\nClean\n\n' + CSV,
    "empty rows": CSV.replace("correct\n", "correct\n\n,\n") + " ,\n\n",
    "index and extras": FRAME.assign(note="x").to_csv(),
    "repeated header": FRAME[:1].to_csv() + FRAME[1:].to_csv(),
    "gzip": gzip.compress(CSV.encode("utf-16"), mtime=0),
    "json lines": LINES,
    "json lines, cr": LINES.replace("\n", "\r\r"),
    "json list": json.dumps(ROWS, indent=2).replace("clean", "Clean").encode("utf-16"),
    "json wrapped": json.dumps({"name": "x", "examples": ROWS}),
    "json wrapped, with a column's name": json.dumps({"clean": "yes", "prompts": ROWS}),
    "json lists": json.dumps(FRAME.to_dict("list")),
    **{f"json {o}": FRAME.to_json(orient=o) for o in ("columns", "index", "split")},
    "parquet": FRAME.to_parquet(),
}  # fmt: skip


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("reading") / "table.dat"

    def write_and_read(content, expected=COLUMNS):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(path, expected)

    return write_and_read


def cells(rows):
    return [{name: row.values[name] for name in COLUMNS} for row in rows]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(read, form):
    assert cells(read(FORMS[form])) == ROWS


def test_rows_are_numbered_as_an_editor_counts(read):
    assert [row.number for row in read("Title\n\n" + CSV)] == [4, 5, 8]
    assert [row.number for row in read("\n" + LINES.replace("\n", "\n\n"))] == [2, 4, 6]
    assert [row.number for row in read(json.dumps(ROWS, indent=2))] == [1, 2, 3]


def test_files_without_quoting(read):
    lines = ['"Hi," she said', "One, two; three"]
    assert [row.values["text"] for row in read("\n".join(["text", *lines]), ["text"])] == lines
    tabbed = read("clean\tcorrect\n" + "".join(f"{line}\t x\n" for line in lines))
    assert cells(tabbed) == [{"clean": line, "correct": " x"} for line in lines]


@pytest.mark.parametrize(
    ("content", "answers"),
    [
        ('clean, correct\na,  b\nc," d"', [" b", " d"]),
        ("clean, correct\na, b\nc,d", ["b", "d"]),
        ("clean, correct\na, b\nc,d\ne, f", ["b", "d", "f"]),
        ('"clean","correct"\na, b\nc, d', [" b", " d"]),
    ],
)
def test_a_space_is_text_unless_it_follows_every_comma(read, content, answers):
    assert [row.values["correct"] for row in read(content)] == answers


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        ("clean,correct\n", "there are no rows"),
        ("a,b\n1,2", "no header with any of the columns clean, correct"),
        (f"```csv\n{CSV}```\n", "code fence"),
        (f"// Pairs\n{LINES}", "row 1 is not valid JSON: JSON has no comments"),
        ('{"a": 1}', "the columns are a"),
        ("clean,Clean\na,b", "row 1 has two columns named clean"),
        ("clean,correct\na,b\nOh, well,c", "row 3 has 3 cells"),
        ('clean,correct\n"a,b\nc,d', "row 2 has a misplaced or unclosed double quote"),
        ("clean,correct\n" + "a" * 200_000 + ",b", "row 2: a cell is over the limit"),
        (LINES + '{"clean": ', "row 4 is not valid JSON"),
        ('{"clean": "a", "clean": "b"}', "two values for 'clean'"),
        ("[" * 100_000, "cannot be read as JSON"),
        (CSV.encode() + b"\xe9,b", "row 7 is not valid text"),
        (CSV + "\0", "row 7 has a NUL byte"),
        (gzip.compress(CSV.encode(), mtime=0)[:-9], "gzip data is damaged"),
        (FORMS["parquet"][:-9], "Parquet data is damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer.*git lfs pull"),
        ("clean | correct\n:-- | --:\na | b", "Markdown"),
        (json.dumps({"train": ROWS, "test": ROWS}), "several lists of rows, 'train', 'test'"),
        ("clean,correct\né,b\n".encode() + b"\xe9\xe9,b", "row 3 is not valid text.*--encoding"),
        (b"PK\x03\x04...", "spreadsheet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_faults_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(InputError, match=rf"table\.dat: .*{message}"):
        read(content)


@pytest.mark.parametrize("form", ["plain", "json lines", "json list", "parquet"])
def test_row_limit(read, monkeypatch, form):
    monkeypatch.setattr(reading, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="more rows than the limit of 2"):
        read(FORMS[form])


def test_size_limit_counts_unpacked_data(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 2**20)
    repeated = pd.DataFrame({"clean": ["a" * 1000] * 2000})
    text = repeated.to_csv().encode()
    for content in (text, gzip.compress(text, mtime=0), repeated.to_parquet()):
        with pytest.raises(InputError, match="over the limit of 1 MiB"):
            read(content)


# No carriage returns: in a cell, one cannot be told from a line end that an editor converted.
_AWKWARD = st.sampled_from([*' ,;\t|"\n\\{[#\u2028\x85é€', "NA", "true", "007", "<s>"])
_CELLS = st.lists(_AWKWARD | st.sampled_from("ab1'蓝🙂\xa0")).map("".join)
_TABLES = st.lists(
    st.fixed_dictionaries({"clean": _CELLS.map("x{}".format), "correct": _CELLS}),
    min_size=1,
    max_size=4,
)


@SEEDED
@given(
    rows=_TABLES,
    delimiter=st.sampled_from([",", ";", "\t", "json"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "\n", "# My pairs, v2\n\n"]),
    zipped=st.booleans(),
)
@pytest.mark.accept("spacing")
def test_any_table_survives_any_saving(read, rows, delimiter, encoding, line_end, title, zipped):
    text = io.StringIO()
    if delimiter == "json":
        title = "\n" * len(title)
        text.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    else:
        writer = csv.DictWriter(text, COLUMNS, delimiter=delimiter, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    content = (title + text.getvalue()).replace("\n", line_end).encode(encoding)
    assert cells(read(gzip.compress(content, mtime=0) if zipped else content)) == rows


@SEEDED
@given(form=st.sampled_from(list(FORMS)), place=st.floats(0, 1), noise=st.binary(max_size=4))
@pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
def test_damage_anywhere_is_refused_or_leaves_a_cell_intact(read, form, place, noise):
    content = FORMS[form].encode() if isinstance(FORMS[form], str) else FORMS[form]
    at = int(place * len(content))
    try:
        rows = read(content[:at] + noise + content[at + 2 :])
    except InputError as error:
        assert "table.dat: " in str(error)
    else:
        numbers = [row.number for row in rows]
        assert numbers == sorted(numbers)
        assert any(row.values.get(c) == kept[c] for row in rows for kept in ROWS for c in COLUMNS)


_NOISES = [b"", b"x", b'"', b",", b"\t", b"\n", b"\r", b"\\", b"}", b"\0", b"\xe9", b"\xff\xfe"]


@pytest.mark.parametrize("form", ["plain", "all quoted", "utf-8-sig", "json lines"])
@pytest.mark.accept("spacing")
def test_damage_to_one_row_is_refused_or_changes_no_other(read, form):
    content = FORMS[form].encode() if isinstance(FORMS[form], str) else FORMS[form]
    start, end = content.index(b"Say"), content.index(b"007") + len("007")  # The second row.
    accepted = 0
    for at, noise in itertools.product(range(start, end), _NOISES):
        try:
            first, *between, last = read(content[:at] + noise + content[at + 1 :])
        except InputError as error:
            assert re.search(r"table\.dat: row \d", str(error))
        else:
            assert cells([first, last]) == [ROWS[0], ROWS[2]] and between
            accepted += 1
    assert 0 < accepted < (end - start) * len(_NOISES)


@pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
def test_damage_to_gzip_is_refused_or_changes_nothing(read):
    content = FORMS["gzip"]
    for at, noise in itertools.product(range(len(content)), _NOISES):
        with contextlib.suppress(InputError):
            assert cells(read(content[:at] + noise + content[at + 1 :])) == ROWS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("мир", "utf-8"), ("¿Qué?", "utf-8-sig"), ("%%%$$$###", "utf-16-le")],
)
def test_short_files_that_an_encoding_guesser_misreads(read, text, encoding):
    assert read(f"text\n{text}".encode(encoding), ["text"])[0].values == {"text": text}


@pytest.mark.parametrize(
    ("content", "texts", "warning"),
    [
        ("id\ttext\n1\tab cd\n2\txy\n".encode("utf-16"), ["ab cd", "xy"], None),
        (b"Text\n\nid,text\n1,hello\n2,world\n", ["hello", "world"], "skipped: 'Text'"),
        (b"id,text\n1,a\ntext,id\nb,2\n", ["a", "b"], None),
        (b"One, two.\r\n\r\n three\r\n", ["One, two.", " three"], "each line is read as one"),
        (b'text\n"Hi" she said\n"a, b"\n', ['"Hi" she said', "a, b"], "those of row 3"),
    ],
)
def test_texts_are_read_by_content_and_a_guess_is_told(tmp_path, recwarn, content, texts, warning):
    (tmp_path / "texts.txt").write_bytes(content)
    assert read_texts(tmp_path / "texts.txt").prompts == texts
    assert [warning in str(each.message) for each in recwarn] == [True] * bool(warning)


def test_a_text_that_no_tokenizer_takes_is_refused_by_row(tmp_path):
    for text, cause in ("a\\ud83d", "half of a Unicode"), ("a" * 100_001, "over the limit"):
        (tmp_path / "texts").write_text(f'{{"text": "a"}}\n{{"text": "{text}"}}\n')
        with pytest.raises(InputError, match=f"row 2: text .*{cause}"):
            read_texts(tmp_path / "texts")


@pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
@pytest.mark.parametrize("content", ["[/INST] a", "[#1] a", '{"text": "a", "target": [1, 2]}'])
def test_brackets_and_unused_columns_do_not_stop_a_text(tmp_path, content):
    (tmp_path / "texts").write_text(content)
    assert read_texts(tmp_path / "texts").prompts[0].endswith("a")


def test_a_streamed_file_finds_a_column_whose_name_has_a_space(tmp_path):
    pd.DataFrame({"My Text": ["a", "b", "c"]}).to_parquet(path := tmp_path / "texts.parquet")
    assert list(TextFile(path, "text:My Text", count=2)) == ["a", "b"]
