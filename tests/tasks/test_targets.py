"""Targets and tokens' texts with SentencePiece, which puts a space before every text."""

import dataclasses

import pytest
import tokenizers
from tokenizers import decoders, normalizers

from circuitjax import explain
from circuitjax.errors import InputError
from circuitjax.models.tokenizer import Tokenizer
from circuitjax.tasks.targets import read_targets
from tests import tiny

VOCABULARY = ["<0xC3>", "\n", "▁", "a", "b", ".", "ab", "▁ab", "▁."]


@pytest.fixture(scope="module")
def model():
    merges = [("a", "b"), ("▁", "ab"), ("▁", ".")]
    ids = {token: index for index, token in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return dataclasses.replace(tiny.model("gpt2"), tokenizer=Tokenizer(backend, None))


def test_pieces_keep_their_spaces(model):
    assert model.tokenizer.decode([7]) == "ab"
    assert model.tokenizer.pieces([6, 7, 2, 0]) == ["ab", " ab", " ", "\ufffd"]


@pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
def test_a_target_continues_its_prompt(model):
    graphs = explain(model, ["ab", "ab"], target=[".", " ab"], top_n=5, progress=False)
    assert [(each.target_id, each.target_text) for each in graphs] == [(5, "."), (7, " ab")]
    with pytest.raises(InputError, match="You probably mean ' ab'"):
        read_targets(model, "target", "ab", [(7,)])
