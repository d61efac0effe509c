import collections
import functools
import json
import os
import re
import subprocess
import sys
import types

import pytest

from circuitjax.errors import InputError
from circuitjax.tasks.load import load_task, task_settings
from circuitjax.tasks.sources import GENERATED

pytestmark = pytest.mark.filterwarnings("error::circuitjax.errors.InputWarning")

Text = collections.namedtuple("Text", "clean corrupted correct incorrect labels above below")
SOURCES = ("gpt2_source", "smollm_source", "bytes_source")


@pytest.fixture(scope="module")
def full(request):
    """A task at the paper's size."""

    @functools.cache
    def load(source, name):
        return load_task(request.getfixturevalue(source), name, num_examples=1000, num_eval=1000)

    return load


def texts(model, examples):
    decode, pieces = model.tokenizer.decode, model.tokenizer.pieces
    return [
        Text(
            *map(decode, (e.clean, e.corrupted, e.correct, e.incorrect)),
            [decode(label) for label in e.labels],
            pieces(e.correct_set),
            pieces(e.incorrect_set),
        )
        for e in examples
    ]


@pytest.mark.parametrize("name", GENERATED)
@pytest.mark.parametrize("source", SOURCES)
def test_two_thousand_distinct_valid_pairs(full, source, name):
    task = full(source, name)
    assert (len(task.examples), len(task.held_out), task.left_out) == (1000, 1000, {})
    pairs = task.examples + task.held_out
    assert len({e.clean for e in pairs}) == 2000
    for e in pairs:
        assert len(e.clean) == len(e.corrupted) and e.clean != e.corrupted
        assert any(a != b for a, b in zip(e.correct, e.incorrect, strict=False))
        assert bool(e.labels) == (name not in ("addition", "greater_than"))
        assert not e.labels or {e.correct, e.incorrect} <= set(e.labels)


@pytest.mark.parametrize("source", SOURCES)
def test_ioi(request, full, source):
    examples = full(source, "ioi").examples
    orders, openings = collections.Counter(), set()
    for t in texts(request.getfixturevalue(source), examples):
        first, second, giver = re.findall(r" [A-Z]\w+", t.clean)
        assert t.incorrect == giver and {t.correct, giver} == {first, second} == set(t.labels)
        assert t.corrupted == t.correct.join(t.clean.rsplit(giver, 1))
        orders["ABBA" if giver == second else "BABA"] += 1
        openings.add(t.clean.split()[0])
    assert orders == {"ABBA": 500, "BABA": 500} and len(openings) == 8
    assert source == "bytes_source" or all(len(e.correct) == 1 for e in examples)


@pytest.mark.parametrize("source", SOURCES)
def test_induction(request, full, source):
    places = collections.Counter()
    for t in texts(request.getfixturevalue(source), full(source, "induction").examples):
        clean, corrupted = (re.findall(r" \w+", text) for text in (t.clean, t.corrupted))
        first = clean.index(clean[-1])
        assert clean[first + 1] == t.correct and t.incorrect in clean
        assert [i for i, word in enumerate(corrupted) if word != clean[i]] == [first]
        assert corrupted[first] not in clean
        places[first] += 1
    assert places == {0: 500, 3: 500}


@pytest.mark.parametrize(
    ("source", "width"),
    [
        ("gpt2_source", 2),
        ("smollm_source", 1),
        ("bytes_source", 1),
        ("sentencepiece_source", 1),
        ("triples_source", 3),
    ],
)
def test_greater_than_sets_decide_the_comparison(request, full, source, width):
    model, task = request.getfixturevalue(source), full(source, "greater_than")
    assert task.metric == "prob_diff"
    examples = task.examples[:100]
    for example, t in zip(examples, texts(model, examples), strict=True):
        start, stem = re.search(r"year (\d{4}) to the year (\d*)$", t.clean).groups()
        assert t.corrupted == t.clean.replace(start, f"{start[:2]}01")
        assert all(int((stem + ending).ljust(4, "0")) > int(start) for ending in t.above)
        assert all(int((stem + ending).ljust(4, "9")) <= int(start) for ending in t.below)
        assert len({*t.above, *t.below}) == (100 if width == 2 else 10)
        assert t.correct in t.above and t.incorrect in t.below and len(t.correct) == width
        # The prompt stops where the tokenizer itself would split the start year.
        typed = t.clean.removeprefix(" ") + start[len(stem) :]
        assert model.tokenizer.encode(typed)[: len(example.clean)] == example.clean


@pytest.mark.parametrize("digits", [1, 2, 3])
@pytest.mark.parametrize("source", SOURCES)
def test_addition(request, source, digits):
    model = request.getfixturevalue(source)
    for t in texts(model, load_task(model, "addition", num_examples=100, digits=digits).examples):
        for prompt, answer in ((t.clean, t.correct), (t.corrupted, t.incorrect)):
            a, b = re.fullmatch(r"Compute: (\d+) \+ (\d+) =", prompt).groups()
            assert len(a) == len(b) == digits and answer == f" {int(a) + int(b)}"


@pytest.mark.parametrize("source", SOURCES)
def test_boolean_flip_changes_the_value(request, full, source):
    def value(prompt):
        expression = prompt.removeprefix("Evaluate: ").removesuffix("=")
        return f" {eval(expression, {'true': True, 'false': False})}".lower()

    pairs = texts(request.getfixturevalue(source), full(source, "boolean").examples)
    for t in pairs:
        assert (value(t.clean), value(t.corrupted)) == (t.correct, t.incorrect)
        words = zip(*(re.findall(r"\w+|[()]", p) for p in (t.clean, t.corrupted)), strict=True)
        assert [{a, b} for a, b in words if a != b] == [{"true", "false"}]
    assert collections.Counter(t.correct for t in pairs) == {" true": 500, " false": 500}
    assert {len(re.findall(" and | or ", t.clean)) for t in pairs} == {2, 3, 4, 5, 6}
    assert any("not (" in t.clean for t in pairs)


@pytest.mark.parametrize("source", SOURCES)
def test_copycolors(request, full, source):
    pairs = texts(request.getfixturevalue(source), full(source, "copycolors").examples)
    for t in pairs:
        color = re.search(r"are (\w+)\. What", t.clean)[1]
        for prompt, label in ((t.clean, t.correct), (t.corrupted, t.incorrect)):
            assert re.findall(rf"\n(\w)\. {color}\n", prompt) == [label.strip()]
        assert sorted(t.clean.split()) == sorted(t.corrupted.split())
    assert collections.Counter(t.correct for t in pairs) == dict.fromkeys(pairs[0].labels, 250)


@pytest.mark.parametrize("name", GENERATED)
def test_held_out_pairs_come_first(bytes_source, full, name):
    large = full("bytes_source", name)
    small = load_task(bytes_source, name, num_examples=3, num_eval=1000)
    assert (small.held_out, small.examples) == (large.held_out, large.examples[:3])
    other = load_task(bytes_source, name, seed=1)
    assert len(other.examples) == 256 and other.examples != large.held_out[:256]


def test_another_process_gets_the_same_pairs_without_heavy_imports(bytes_source):
    script = """
import json, sys
from types import SimpleNamespace as Space
from circuitjax.tasks import load, sources
from circuitjax.models.tokenizer import byte_tokenizer
tokenizer = byte_tokenizer()
model = Space(tokenizer=tokenizer, config=Space(max_positions=256, vocab_size=257))
tasks = [load.load_task(model, name, num_examples=20) for name in sources.GENERATED]
assert not {"pandas", "pyarrow", "jax", "transformers"} & set(sys.modules)
print(json.dumps([load.task_settings(task) for task in tasks]))
"""
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "123"})
    here = [task_settings(load_task(bytes_source, name, num_examples=20)) for name in GENERATED]
    assert json.loads(output) == here


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("addition", {"digits": 1, "num_examples": 90, "num_eval": 11}, "has 100 pairs: too few"),
        ("greater_than", {"num_examples": 10**5}, "too few for num_examples=100000"),
        ("ioi", {"num_examples": 10**12}, "ioi has [0-9,]+ pairs: too few"),
        ("addition", {"digits": 500}, "use 1 to 12"),
        ("ioi", {"num_examples": 0}, "num_examples is 0"),
        ("ioi", {"num_eval": 0.2}, "use a whole number"),
        ("ioi", {"bos": "yes"}, "^bos is 'yes'"),
        ("copycolors", {"counterfactual": "verb"}, "Choose one of answerPosition"),
        ("greater-than", {}, "Did you mean greater_than"),
        ("IOI", {}, "Did you mean ioi"),
    ],
)
def test_impossible_requests(bytes_source, name, options, message):
    with pytest.raises(InputError, match=message):
        load_task(bytes_source, name, **options)


def test_a_context_too_short_for_any_pair_ends_the_search(bytes_source):
    config = types.SimpleNamespace(max_positions=8, vocab_size=257)
    model = types.SimpleNamespace(tokenizer=bytes_source.tokenizer, config=config)
    with pytest.raises(InputError, match="past the model's context of 8"):
        load_task(model, "ioi")
