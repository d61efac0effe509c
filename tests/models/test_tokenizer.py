"""Token ids against AutoTokenizer's, and toy models' tokenizers."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors

import circuitjax
from circuitjax.models.model import find_model
from circuitjax.models.tokenizer import Tokenizer
from tests import tiny
from tests.conftest import GPT2, SMOLLM

TEXTS = [" She plays", "She  plays 12\n\n3 cafe\u0301", "a<s> b<yes><no> <|endoftext|><|padding|>"]
_FLAGS = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False}
LISTED = {
    str(index): {"content": text, "special": True, **_FLAGS}
    for index, text in enumerate(["<s>", "<yes>"], 300)
}


def write(folder, family, backend, **files):
    (folder / "config.json").write_text(json.dumps(tiny.settings(family)))
    backend.save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Tokenizer.from_folder(folder)


def assert_autotokenizers_ids(ours, folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert [list(ours.encode_prompt(text)) for text in TEXTS] == theirs(TEXTS).input_ids


def byte_level():
    """It has merges, steps of its own, and a start token with the id 300."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator(TEXTS, trainer)
    backend.normalizer = normalizers.Lowercase()
    backend.add_special_tokens(["<s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 300)])
    return backend


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"tokenizer_config": {"add_prefix_space": True, "add_bos_token": False}},
        {"tokenizer_config": {"tokenizer_class": "GPT2TokenizerFast", "pad_token": "<no>"}},
        {"tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<no>"}},
        {"tokenizer_config": {"added_tokens_decoder": LISTED}},
        {"tokenizer_config": {"added_tokens_decoder": {"300": LISTED["300"]}}},
        {"tokenizer_config": {"additional_special_tokens": ["<no>"]}},
        {"tokenizer_config": {"image_token": "<no>"}},
        {"tokenizer_config": {"split_special_tokens": True}},
        {"special_tokens_map": {"eos_token": {"content": "<no>", **_FLAGS}, "bos_token": "<yes>"}},
        {"added_tokens": {"<yes>": 301}},
    ],
)
def test_other_files_change_the_ids_as_in_autotokenizer(family, files, tmp_path):
    assert_autotokenizers_ids(write(tmp_path, family, byte_level(), **files), tmp_path)


@pytest.mark.parametrize("family", ["gemma3", "olmo3", "mistral", "smollm3", "phi3"])
@pytest.mark.parametrize("named", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
def test_the_named_class_is_followed_or_overruled_as_in_autotokenizer(family, named, tmp_path):
    ours = write(tmp_path, family, byte_level(), tokenizer_config={"tokenizer_class": named})
    assert_autotokenizers_ids(ours, tmp_path)


@pytest.mark.parametrize("name", [GPT2, "EleutherAI/pythia-70m", SMOLLM])
def test_the_usual_tokenizers_get_those_ids(name):
    source = find_model(name)
    assert_autotokenizers_ids(source.tokenizer, source.folder)
    assert source.tokenizer.unknown_id is None and source.tokenizer.has_text


def sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", *"▁Sheplays", "▁S"]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "S")]))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    return backend


@pytest.mark.parametrize(
    ("family", "named"),
    [("mistral", "LlamaTokenizer"), ("phi3", "LlamaTokenizer"), ("gemma3", None)],
)
def test_a_sentencepiece_file_of_another_family(family, named, tmp_path):
    settings = {"tokenizer_class": named, "legacy": False}
    ours = write(tmp_path, family, sentencepiece(), tokenizer_config=settings)
    assert_autotokenizers_ids(ours, tmp_path)


def test_an_old_sentencepiece_file_doubles_no_leading_space(tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    ours = write(tmp_path, "llama", sentencepiece(), tokenizer_config=settings)
    assert_autotokenizers_ids(ours, tmp_path)
    assert ours.encode(" She") == ours.encode("She")


def words(unknown):
    vocabulary = {word: index for index, word in enumerate(["<bos>", "12", "+", "<unk>"])}
    backend = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token=unknown))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return backend


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "gemma2"])
def test_a_toy_vocabulary_is_read_as_it_stands(family, tmp_path):
    ours = write(tmp_path, family, words("<unk>"), tokenizer_config={"bos_token": "<bos>"})
    assert ours.encode_prompt("12 + 13", "always") == (0, 1, 2, 3)
    assert (ours.unknown_id, ours.adds_bos) == (3, False)


def test_a_word_outside_a_vocabulary_with_no_unknown_token_is_named(tmp_path):
    ours = write(tmp_path, "gpt2", words("[UNK]"))
    assert ours.unknown_id is None
    with pytest.raises(circuitjax.InputError, match="no token for '13'"):
        ours.encode("12 + 13")


def test_a_model_with_no_tokenizer_shows_ids_and_reads_no_text(tmp_path):
    tiny.hugging_face("gpt2", vocab_size=20).save_pretrained(tmp_path)
    ours = circuitjax.load_model(tmp_path).tokenizer
    assert (ours.has_text, ours.decode([3, 19]), ours.pieces([3])) == (False, "3 19", ["3"])
    assert ours.encode_prompt("") == ()
    with pytest.raises(circuitjax.InputError, match="Give token ids"):
        ours.encode_prompt("3 19")
