import pytest

from circuitjax.errors import InputError, InputWarning
from circuitjax.tasks.load import load_task

pytestmark = pytest.mark.filterwarnings("error::circuitjax.errors.InputWarning")

SKY = {"clean": "The sky is", "corrupted": "The sea is", "correct": " blue", "incorrect": " green"}


def one(model, bos="auto", **changes):
    return load_task(model, [SKY | changes], bos=bos).examples[0]


@pytest.mark.parametrize(
    ("source", "bos", "count"),
    [
        ("bos_source", "auto", 1),
        ("bos_source", "always", 1),
        ("bos_source", "never", 0),
        ("bytes_source", "auto", 0),
        ("bytes_source", "always", 1),
    ],
)
def test_one_bos_or_none_and_never_in_answers(request, source, bos, count):
    model = request.getfixturevalue(source)
    e = one(model, bos, clean="Rain falls", corrupted="Snow falls")
    decoded = [model.tokenizer.decode(t) for t in (e.clean, e.corrupted, e.correct, e.incorrect)]
    start = "<s>" * count
    assert decoded == [f"{start}Rain falls", f"{start}Snow falls", " blue", " green"]


def test_a_typed_bos_is_not_doubled(bos_source):
    assert one(bos_source, clean="<s>The sky is", corrupted="<s>The sea is") == one(bos_source)


@pytest.mark.parametrize("source", ["gpt2_source", "smollm_source", "sentencepiece_source"])
def test_a_trailing_space_belongs_to_the_answer(request, source):
    model = request.getfixturevalue(source)
    spaced = one(
        model, clean="The sky is ", corrupted="The sea is ", correct="blue", incorrect="green"
    )
    assert spaced == one(model)
    assert spaced.clean + spaced.correct == model.tokenizer.encode("The sky is blue")


def test_missing_spaces_are_doubted_once(gpt2_source):
    rows = [SKY] + [SKY | {"correct": "blue"}] * 30
    with pytest.raises(InputError, match="--accept=spacing"):
        load_task(gpt2_source, rows)
    assert not load_task(
        gpt2_source, [{"clean": "1+2=", "corrupted": "1+3=", "correct": "3"}]
    ).warnings
    task = load_task(gpt2_source, rows, accept="spacing")
    (message,) = task.warnings
    assert "row 2," in message and "and 19 more" in message
    assert "['blue']" in message and '" blue"' in message
    assert gpt2_source.tokenizer.pieces(task.examples[1].correct) == ["blue"]


@pytest.mark.parametrize(
    "row",
    [
        ("In 17", "In 18", "32", "01"),
        ("Pi is 3.", "Pi is 4.", "14", "15"),
        ("Yes\n", "Nay\n", "A", "B"),
        ("天是", "草是", "蓝", "绿"),
        ("Yes", "Nay", "\n", ","),
    ],
)
def test_answers_that_need_no_space(bytes_source, row):
    e = one(bytes_source, **dict(zip(SKY, row, strict=True)))
    assert tuple(map(bytes_source.tokenizer.decode, (e.clean, e.correct))) == row[::2]


def test_two_spaces_are_doubted(bytes_source):
    with pytest.raises(InputError, match="ends with a space and the answer starts with one"):
        one(bytes_source, clean="The sky is ")
    (e,) = load_task(bytes_source, [SKY | {"clean": "The sky is "}], accept="spacing").examples
    assert bytes_source.tokenizer.decode(e.clean + e.correct) == "The sky is  blue"


def test_an_answer_that_would_merge_with_the_prompt(gpt2_source):
    with pytest.warns(InputWarning, match=r"end in \[' 1999'\].*\[' 19'\] then \['99'\]"):
        e = one(gpt2_source, clean="In 19", corrupted="In 18", correct="99", incorrect="98")
    assert gpt2_source.tokenizer.pieces(e.clean + e.correct) == ["In", " 19", "99"]


def test_answers_that_share_first_tokens_are_kept_whole(gpt2_source):
    e = one(gpt2_source, correct=" New York", incorrect=" New Jersey")
    pieces = gpt2_source.tokenizer.pieces
    assert (pieces(e.correct), pieces(e.incorrect)) == ([" New", " York"], [" New", " Jersey"])


def test_unequal_lengths_are_refused_or_recorded(gpt2_source):
    cat, axolotl = "The cat sat on the", "The axolotl sat on the"
    rows = [SKY | {"clean": a, "corrupted": b} for a, b in ((cat, axolotl), (axolotl, cat))] + [SKY]
    with pytest.raises(InputError) as error:
        load_task(gpt2_source, rows)
    for part in ("row 1: clean has 5 tokens and corrupted has 8", "row 2", "' ax'", "skip_invalid"):
        assert part in str(error.value)
    with pytest.warns(InputWarning, match="left out rows 1, 2"):
        task = load_task(gpt2_source, rows, skip_invalid=True)
    assert [e.row for e in task.examples] == [3] and list(task.left_out) == [1, 2]
    with pytest.raises(InputError, match="0 usable pairs"):
        load_task(gpt2_source, rows[:2], skip_invalid=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"corrupted": "The sky is"}, "clean and corrupted are the same"),
        ({"incorrect": " blue"}, "correct and incorrect are the same"),
        ({"incorrect": " blue sky"}, "starts with the whole of the other"),
        ({"clean": " "}, "clean is empty"),
        ({"corrupted": None}, "corrupted is empty"),
        ({"correct": ""}, "correct is empty"),
        ({"correct": True}, "correct is True, which is not text"),
        ({"clean": "The sky \ud83d"}, "half of a Unicode character"),
        ({"clean": "a" * 251, "corrupted": "b" * 251}, "257 tokens, past the model's context"),
        ({"clean": "a" * 100_001}, "over the limit of 100,000 characters"),
        ({"correct": None, "correct_idx": 257}, "token id 257 is outside"),
        ({"correct": None, "correct_idx": -1}, "token id -1 is outside"),
        ({"correct": None, "correct_idx": "1.200"}, "not a plain whole number"),
        ({"correct": None, "correct_idx": []}, "correct is empty"),
    ],
)
def test_faulty_rows_are_named(bytes_source, changes, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        load_task(bytes_source, [SKY, SKY | changes])


def test_a_pair_may_fill_the_context(bytes_source):
    e = one(bytes_source, clean="a" * 250, corrupted="b" * 250)
    assert len(e.clean + e.incorrect) == bytes_source.config.max_positions
