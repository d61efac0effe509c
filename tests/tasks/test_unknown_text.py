"""No command gives a model other text than was typed, and chance fits the kind of answer."""

import dataclasses

import numpy as np
import pytest
import tokenizers

import circuitjax
from circuitjax.models.tokenizer import Tokenizer, id_tokenizer
from circuitjax.studies.skills import sources
from circuitjax.tasks.chance import chance_levels
from circuitjax.tasks.prompts import encode_prompt
from circuitjax.tasks.task import Example, Task
from tests import tiny


@pytest.fixture(scope="module")
def model():
    """Byte-level BPE of 256 tokens, trained with no initial alphabet, so that it lacks capitals."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    words = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (500, 5))
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=257, special_tokens=["<S>"], show_progress=False
    )
    backend.train_from_iterator([" ".join(map("".join, words))], trainer)
    return dataclasses.replace(tiny.model("gpt2"), tokenizer=Tokenizer(backend, None))


@pytest.mark.parametrize(("text", "part"), [("Tom has", "T"), ("a\nb", "\n"), ("<S> a cat", None)])
def test_a_dropped_character_is_found(model, text, part):
    assert model.tokenizer.unknown_part(text) == part


def test_pairs_texts_and_triples_refuse_it(model, tmp_path):
    row = {"clean": "Tom a", "corrupted": "Tom b", "correct": " x", "incorrect": " y"}
    (tmp_path / "t.csv").write_text("original,background,self,answer\na b,a,b, Y\n")
    for read in (
        lambda: circuitjax.load_task(model, [row]),
        lambda: circuitjax.prune(model, "Tom a"),
        lambda: sources.read_candidates(model, [tmp_path / "t.csv"], circuitjax.SkillSettings()),
    ):
        with pytest.raises(circuitjax.InputError, match="not in the vocabulary"):
            read()


def test_with_no_tokenizer_a_text_is_a_list_of_ids(model):
    model = dataclasses.replace(model, tokenizer=id_tokenizer(260))
    assert encode_prompt(model, "[6, 1, 7]") == (6, 1, 7)
    with pytest.raises(circuitjax.InputError, match="the text"):
        encode_prompt(model, "[6, one]")


def test_chance_counts_every_member_of_a_set_and_no_coin_without_a_wrong_answer():
    sets = [Example((i,), (0,), (i,), (9,), (), (i, 7), (9,)) for i in range(1, 5)]
    with_sets = Task("t", tuple(sets[:2]), tuple(sets[2:]), settings={"answer_sets": True})
    assert chance_levels(with_sets, with_sets.held_out)["top_token"] == 1
    lone = [Example((i,), (0,), (i,), ()) for i in range(1, 5)]
    assert (
        chance_levels(Task("t", tuple(lone[:2]), tuple(lone[2:])), lone[2:])["best_label"] == 0.25
    )
