"""The spans of built-in tasks and of templates, read back from the tokens that they hold."""

import itertools
import re

import pandas as pd
import pytest

from circuitjax.errors import InputError, InputWarning
from circuitjax.tasks.load import load_task, task_settings
from circuitjax.tasks.sources import GENERATED
from tests.tasks.test_mib import choice_row, ioi_row

pytestmark = pytest.mark.filterwarnings("error::circuitjax.errors.InputWarning")

ANSWERS = {"correct": " yes", "incorrect": " no"}


def texts(source, example):
    """Each span's text, in the prompt's order. A span in two pieces fails."""
    tokens = zip(example.spans, example.clean, strict=True)
    runs = [
        (name, source.tokenizer.decode([token for _, token in run]))
        for name, run in itertools.groupby(tokens, key=lambda each: each[0])
    ]
    assert len(dict(runs)) == len(runs)
    return dict(runs)


def template_row(template="In {x} is", **slots):
    return {"template": template, **(slots or {"x": "ab", "corrupted_x": "cd"}), **ANSWERS}


@pytest.mark.parametrize("name", GENERATED)
@pytest.mark.parametrize("kind", ["gpt2", "bytes", "bos", "triples", "sentencepiece"])
def test_generated_spans_cover_each_prompt(request, kind, name):
    source = request.getfixturevalue(f"{kind}_source")
    task = load_task(source, name, num_examples=6, num_eval=2)
    found = [texts(source, example) for example in task.held_out + task.examples]
    assert sorted(task.spans) == sorted({name for each in found for name in each})
    assert task.spans[-1] == "END" and (task.spans[0] == "BOS") == (kind == "bos")
    assert all(e.spans.index("END") == len(e.clean) - 1 for e in task.examples)


def test_ioi_has_the_spans_of_wang_et_al(gpt2_source):
    task = load_task(gpt2_source, "ioi", num_examples=16, bos="always")
    assert " ".join(task.spans) == "BOS prefix IO and S1 S1+1 scene S2 action END"
    for index, e in enumerate(task.examples):
        first, second = (t for t, token in enumerate(e.clean) if (token,) == e.incorrect)
        expected = {"IO": e.clean.index(*e.correct), "S1": first, "S1+1": first + 1, "S2": second}
        for name, position in expected.items():
            assert [t for t, each in enumerate(e.spans) if each == name] == [position]
        assert ("and" in e.spans) == (index % 2 == 0)


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("ioi", {"S2"}),
        ("greater_than", {"YY"}),
        ("induction", {"A1"}),
        ("addition", {"first", "second"}),
        ("boolean", {"literal"}),
    ],
)
def test_the_corruption_is_in_the_span_that_names_it(gpt2_source, name, changed):
    examples = load_task(gpt2_source, name, num_examples=12).examples
    tokens = (each for e in examples for each in zip(e.spans, e.clean, e.corrupted, strict=True))
    assert {span for span, clean, corrupted in tokens if clean != corrupted} == changed


def test_abc_has_the_same_clean_prompts_and_three_other_names(gpt2_source):
    default, abc = (
        load_task(gpt2_source, "ioi", num_examples=40, seed=2, counterfactual=kind)
        for kind in ("s2_io_flip", "abc")
    )
    assert default.settings["counterfactual"] is None and abc.settings["counterfactual"] == "abc"
    for usual, e in zip(default.examples, abc.examples, strict=True):
        assert (e.clean, e.correct, e.incorrect) == (usual.clean, usual.correct, usual.incorrect)
        changed = [t for t, token in enumerate(e.corrupted) if token != e.clean[t]]
        assert sorted(e.spans[t] for t in changed) == ["IO", "S1", "S2"]
        assert len({e.corrupted[t] for t in changed} - set(e.clean)) == 3


@pytest.mark.parametrize("preset", [None, "mib"])
@pytest.mark.parametrize(
    "row", [choice_row(), {"question": "Snow?", "choices": ["red", "white", "blue"], "answer": "B"}]
)
def test_choices_are_named_by_their_role(gpt2_source, row, preset):
    found = texts(gpt2_source, load_task(gpt2_source, [row], preset=preset).examples[0])
    assert (found["correct_label"], found["correct_choice"]) == ("B", ". white\n")
    assert (found["wrong1_label"], found["wrong2_choice"]) == ("A", ". blue\n")
    assert (found["question"].strip(), found["cue"], found["END"]) == ("Snow?", "Answer", ":")


def test_mibs_ioi_has_spans_only_if_every_row_shows_them(gpt2_source):
    row = ioi_row() | {"template": "As {name_A} and {name_B} left, {name_C} gave a {object} to"}
    found = texts(gpt2_source, load_task(gpt2_source, [row]).examples[0])
    assert [found[name] for name in ("S1", "S1+1", "IO", "S2")] == [
        " John",
        " and",
        " Mary",
        " John",
    ]
    with pytest.warns(InputWarning, match="spans of row 2 were not found"):
        task = load_task(gpt2_source, [row, row | {"choices": ["Anna", "John"]}])
    assert task.spans == () and [e.spans for e in task.examples] == [(), ()]


@pytest.mark.parametrize(
    ("template", "x", "expected"),
    [
        ("In {x} it is", "New York", "prefix=In|x= New York|after_x= it|END= is"),
        ("{X} or {X}", "tea", "X=tea|after_X= or|X_2= tea"),
        ("Two { x }s sat ", "cat", "prefix=Two|x= cats|END= sat"),
        ("So un{x} now", "happy", "prefix=So|x= unhappy|END= now"),
        ("Say 語{x}語 now", "龘", "prefix=Say 語|x=龘|after_x=語|END= now"),
        ("f {{ {x} }} =", "a", "prefix=f {|x= a|after_x= }|END= ="),
        ("<|endoftext|>A\n{x}\nB", "b", "BOS=<|endoftext|>|prefix=A\n|x=b|after_x=\n|END=B"),
    ],
)
def test_a_template_names_its_spans(gpt2_source, template, x, expected):
    row = template_row(template, x=x, corrupted_x="dog")
    row |= {"correct": "yes", "incorrect": "no"} if template.endswith(" ") else {}
    found = texts(gpt2_source, load_task(gpt2_source, [row], align="end").examples[0])
    assert "|".join(f"{name}={text}" for name, text in found.items()) == expected


def test_a_template_file_gives_the_pairs_that_it_spells(bytes_source, tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text(
        "Template,City,Corrupted City,who,correct,incorrect\n"
        "{who} is in {city}.,Rome,Oslo,Al, yes, no\nIn {city} now,Lima,Bern,, yes, no\n"
    )
    prompts = [("Al is in Rome.", "Al is in Oslo."), ("In Lima now", "In Bern now")]
    spelled = load_task(bytes_source, [dict(clean=a, corrupted=b, **ANSWERS) for a, b in prompts])
    for task in load_task(bytes_source, path), load_task(bytes_source, pd.read_csv(path)):
        assert task_settings(task)["tokens_digest"] == task_settings(spelled)["tokens_digest"]
        assert task.spans == ("prefix", "who", "after_who", "city", "after_city", "END")
    path.write_text(path.read_text().replace("who,", "city,"))
    with pytest.raises(InputError, match="two columns named city"):
        load_task(bytes_source, path)


@pytest.mark.parametrize("name", ["3", "-1", "BOS", "ANSWER", "OTHER", "a@b", "a->b", "a*", "a,b"])
def test_reserved_names_are_refused(bytes_source, name):
    row = template_row(f"In {{{name}}} is", **{name: "ab", f"corrupted_{name}": "cd"})
    with pytest.raises(InputError, match=re.escape(f"cannot be named {name!r}")):
        load_task(bytes_source, [row])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (template_row(""), "template is empty"),
        (template_row("In x is"), "has no slot"),
        (template_row("In {x is"), "part of no slot"),
        (template_row("In {} is"), "slot with no name"),
        (template_row("In {xx} is"), "no column xx"),
        (template_row("In {END} {x}"), "only a slot that ends"),
        (template_row("In {x} a {after_x}"), "two spans named after_x"),
        (template_row(x="ab"), "Add a column corrupted_x"),
        (template_row(x="ab", corrupted_x=""), "corrupted_x is empty"),
        (template_row(x="ab", corrupted_x="ab"), "are the same"),
        ({"template": "{x}", "x": "a", "corrupted_x": "b", "incorrect": "c"}, "no column correct"),
    ],
)
def test_faulty_templates_are_refused(bytes_source, row, message):
    with pytest.raises(InputError, match=message):
        load_task(bytes_source, [row])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"x": " a"}, "its space becomes part"),
        ({"corrupt_y": "b"}, "corrupt_y is not read"),
        ({"other_x": "b"}, "other_x is not read"),
    ],
)
def test_doubtful_cells_stop_the_work(bytes_source, cells, message):
    with pytest.raises(InputError, match=message):
        load_task(bytes_source, [template_row() | cells])


def test_a_slot_in_an_answer_is_refused_and_one_in_two_cases_warns(bytes_source):
    with pytest.raises(InputError, match=r"correct holds \{x\}"):
        load_task(bytes_source, [template_row() | {"correct": " {x}"}])
    with pytest.warns(InputWarning, match="the spans x and X differ only in case"):
        load_task(bytes_source, [template_row("a {x}"), template_row("b {X}")])


def test_a_template_names_the_spans_of_written_prompts_and_never_changes_them(bytes_source):
    row = {"clean": "To A B C {go}", "corrupted": "To D E F {go}", **ANSWERS}
    (plain,) = load_task(bytes_source, [row]).examples

    def example(template, **slots):
        (found,) = load_task(bytes_source, [row | {"template": template} | slots]).examples
        assert (found.clean, found.corrupted) == (plain.clean, plain.corrupted)
        return found

    assert texts(bytes_source, example("To {who} {{go}}"))["who"] == " A B C"
    slots = {"a": "A B", "b": "C", "corrupted_a": "D", "corrupted_b": "E F"}
    assert texts(bytes_source, example("To {a} {b} {{go}}", **slots))["a"] == " A B"
    assert [example(other).spans for other in (3, "ABBA", "To {} go", None)] == [()] * 4
    for other in "To {a} {b} {{go}}", "From {who} {{go}}", "To {0} {{go}}":
        with pytest.warns(InputWarning, match="names no spans, because in row 1"):
            assert example(other).spans == ()
