"""Toy vocabularies, models with no tokenizer, and a task that meets another model."""

import dataclasses
import types
from pathlib import Path

import pytest
import tokenizers

from circuitjax.errors import InputError
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.tasks.load import load_task
from circuitjax.tasks.suitability import check_task

pytestmark = pytest.mark.filterwarnings("error::circuitjax.errors.InputWarning")

CASES = Path(__file__).parents[1] / "data/cases"
WORDS = ["<bos>", "+", "=", *map(str, range(13))]


def source(backend, **fields):
    config = types.SimpleNamespace(max_positions=64, vocab_size=20)
    tokenizer = Tokenizer(backend, 0, **fields)
    return types.SimpleNamespace(name="toy", tokenizer=tokenizer, config=config)


def words(unknown=None, order=WORDS, **fields):
    vocabulary = {word: index for index, word in enumerate(filter(None, [*order, unknown]))}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=unknown))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model = source(backend, unknown_id=vocabulary.get(unknown), **fields)
    vars(model.tokenizer)["adds_bos"] = False
    return model


@pytest.mark.parametrize("unknown", [None, "<unk>"])
def test_words(unknown):
    model = words(unknown)
    (e,) = load_task(model, CASES / "toy_sums.csv").examples
    assert (e.clean, e.correct, e.incorrect) == ((6, 1, 7, 2), (10,), (11,))
    with pytest.raises(InputError, match=r'row 2: the answer " 13" is not in the vocabulary'):
        load_task(model, CASES / "toy_unknown_word.csv")
    row = {"clean": "3 + 4 =", "corrupted": "3 - 4 =", "correct": " 7", "incorrect": " 8"}
    with pytest.raises(InputError, match=r'row 1: the word "-" is not in the vocabulary'):
        load_task(model, [row])
    with pytest.raises(InputError, match="gives no tokens"):
        load_task(model, [row | {"corrupted": "3 + 5 =", "incorrect": " "}])
    for name in "ioi", "greater_than", "induction", "boolean":
        with pytest.raises(InputError):
            load_task(model, name, num_examples=1)


def test_the_unknown_token_may_be_typed():
    row = {"clean": "3 + 4 =", "corrupted": "3 + <unk> =", "correct": " 7", "incorrect": " 8"}
    assert load_task(words("<unk>"), [row]).examples[0].corrupted == (6, 1, 16, 2)


@pytest.mark.parametrize("kind", ["WordLevel", "BPE"])
def test_characters(kind):
    vocabulary = {c: i for i, c in enumerate(" .;abcdefgh12345678N")}
    arguments = (vocabulary, []) if kind == "BPE" else (vocabulary,)
    backend = tokenizers.Tokenizer(getattr(tokenizers.models, kind)(*arguments))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    (e,) = load_task(source(backend), CASES / "toy_moves.csv", accept="spacing").examples
    assert (len(e.clean), e.correct, e.incorrect) == (13, (13,), (14,))
    row = {"clean": "Qa", "corrupted": "Qb", "correct": "3", "incorrect": "4"}
    with pytest.raises(InputError, match='"Qa" is not in the vocabulary'):
        load_task(source(backend), [row])


def test_prompts_of_token_ids():
    path, model = CASES / "toy_id_prompts.csv", words(has_text=False)
    (e,) = load_task(model, path).examples
    assert (e.clean, e.corrupted, e.correct) == ((6, 1, 7, 2), (6, 1, 8, 2), (10,))
    assert load_task(model, path, bos="always").examples[0].clean == (0, *e.clean)
    with pytest.raises(InputError, match=r"read as token ids.*clean:clean,corrupted:corrupted"):
        load_task(words(), path)
    assert load_task(words(), path, accept="list").examples == (e,)
    assert load_task(words(), path, columns="clean_idx:clean,corrupted_idx:corrupted").examples == (
        e,
    )
    row = {"clean": list(e.clean), "corrupted": e.corrupted, "correct": " 7", "incorrect": " 8"}
    assert load_task(words(), [row]).examples == (dataclasses.replace(e, row=1),)
    for text in CASES / "toy_sums.csv", "ioi", [row]:
        with pytest.raises(InputError, match="has no tokenizer"):
            load_task(model, text)
    with pytest.raises(InputError, match="row 2: the token id 20 is outside"):
        load_task(words(), [row, row | {"clean": [20, 1, 7, 2]}], skip_invalid=True)


def test_a_list_may_be_the_text_of_a_prompt(bytes_source):
    path = CASES / "toy_id_prompts.csv"
    (e,) = load_task(bytes_source, path, columns="clean:clean,corrupted:corrupted").examples
    assert bytes_source.tokenizer.decode(e.clean) == "[6, 1, 7, 2]"


def test_a_task_is_checked_against_the_model_that_it_meets():
    task = load_task(words(), CASES / "toy_sums.csv")
    check_task(task, words("<unk>"))  # It reads the task's ids alike.
    with pytest.raises(InputError, match="made with another tokenizer"):
        check_task(task, words(order=WORDS[::-1]))
    for limit, message in ("vocab_size", "has ids from 0 to 2"), ("max_positions", "at most 3"):
        small = words()
        setattr(small.config, limit, 3)
        with pytest.raises(InputError, match=message):
            check_task(task, small)
    with pytest.raises(InputError, match="load_task"):
        check_task("ioi", words())
