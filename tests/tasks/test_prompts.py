"""Single prompts and chat templates."""

import dataclasses
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import transformers

import circuitjax
from circuitjax import InputError
from circuitjax.models.loading import hub
from circuitjax.models.model import end_tokens, find_model
from circuitjax.tasks.prompts import encode_prompts
from tests import tiny

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n[{{ m.role }}]{{ m.content | trim }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def chat_model(folder, in_file=None, in_config=None):
    """A folder with no weights, whose tokenizer adds a BOS by itself."""
    (folder / "config.json").write_text(json.dumps(tiny.settings("llama")))
    (folder / "model.safetensors").touch()
    tiny.byte_tokenizer(adds_bos=True).backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "chat_template": in_config}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if in_file:
        (folder / "chat_template.jinja").write_text(in_file)
    return find_model(folder)


def template_ids(tokenizer, text, prefill=""):
    turns = [{"role": "user", "content": text}]
    turns += [{"role": "assistant", "content": prefill}] if prefill else []
    options = {"add_generation_prompt": not prefill, "continue_final_message": bool(prefill)}
    return tuple(tokenizer.apply_chat_template(turns, **options)["input_ids"])


@pytest.mark.parametrize(
    "templates",
    [
        {"in_file": TEMPLATE, "in_config": "an older one"},
        {"in_config": TEMPLATE},
        {"in_config": [{"name": "default", "template": TEMPLATE}]},
        {"in_file": TEMPLATE.removeprefix("{{ bos_token }}")},
    ],
)
def test_chat_ids_are_those_of_transformers(tmp_path, templates):
    model, text = chat_model(tmp_path, **templates), " Is {{ 1 + 1 }} two? "
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for prefill in "", "It is":
        ours = encode_prompts(model, text, chat=True, prefill=prefill)
        assert ours == [template_ids(theirs, text, prefill)]
    assert encode_prompts(model, text, chat=True, bos="always")[0].count(256) == 1


def test_chat_ids_of_smollm2(smollm_source):
    model, text = smollm_source, "What is the capital of France?"
    theirs = transformers.AutoTokenizer.from_pretrained(model.folder)
    for prefill in "", "The capital is":
        ours = encode_prompts(model, [text], chat=True, prefill=prefill)
        assert ours == [template_ids(theirs, text, prefill)]


def test_the_hub_gives_the_template_and_offline_it_is_optional(tmp_path, monkeypatch):
    def download(repository, patterns, revision):
        if hub.constants.HF_HUB_OFFLINE and "chat_template.jinja" in patterns:
            raise InputError("It is not cached in full.")
        for path in (path for path in remote.iterdir() if path.name in patterns):
            shutil.copy(path, cached)
        return cached

    (remote := tmp_path / "remote").mkdir()
    (cached := tmp_path / "cached").mkdir()
    local = chat_model(remote, TEMPLATE)
    (remote / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    monkeypatch.setattr(hub, "download", download)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    assert encode_prompts(find_model("a/b"), "Hi") == encode_prompts(local, "Hi")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    fetched = find_model("a/b")
    assert encode_prompts(fetched, "Hi", chat=True) == encode_prompts(local, "Hi", chat=True)
    assert end_tokens(fetched) == {5, 6}


def test_a_template_that_fails_is_named(tmp_path):
    model = chat_model(tmp_path, "{{ raise_exception('Give a system message.') }}")
    with pytest.raises(InputError, match=r"chat template of .* failed: Give a system message"):
        encode_prompts(model, "Hi", chat=True)
    with pytest.raises(InputError, match="is not text"):
        encode_prompts(model, [3, 4], chat=True)


def test_one_prompt_or_several():
    model = dataclasses.replace(tiny.model("gpt2"), tokenizer=tiny.byte_tokenizer(adds_bos=True))
    ab = model.tokenizer.encode("ab")
    assert encode_prompts(model, "ab") == [(256, *ab)]
    assert encode_prompts(model, ["ab", [3]], bos="never") == [ab, (3,)]
    assert encode_prompts(model, [3, 4]) == encode_prompts(model, np.array([[3, 4]])) == [(3, 4)]


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("", {}, "^The text is empty"),
        (["a", ""], {}, "Text 2 of 2: The text is empty"),
        ([], {}, "no texts"),
        (pd.DataFrame({"text": ["a"]}), {}, r'is a DataFrame.*frame\["text"\]'),
        ({"text": ["a"]}, {}, r'is a dict.*frame\["text"\]'),
        (["a", "b" * 257], {}, "Text 2 of 2: The text has 257 tokens, past the model's context"),
        ([[3, 260]], {}, "260 is not a token id"),
        ([None], {}, "None is not a text"),
        ("\ud800", {}, "half of a Unicode character"),
        ("a", {"chat": True}, "has no chat template"),
        ("a", {"prefill": "b"}, "needs chat"),
        ([3], {"bos": "yes"}, "bos is 'yes'"),
    ],
)
def test_refusals_name_the_cause(texts, options, message):
    with pytest.raises(InputError, match=message):
        encode_prompts(tiny.model("gpt2"), texts, **options)


def test_equal_padding_is_doubted_in_texts_and_in_pairs():
    model = tiny.model("gpt2")
    with pytest.raises(InputError, match=r"(?s)end in <s>.*--accept=padding"):
        encode_prompts(model, [[3, 4, 256, 256], [5, 6, 256, 256]])
    pair = {
        "clean": [256, 256, 3],
        "corrupted": [256, 256, 4],
        "correct_idx": 5,
        "incorrect_idx": 6,
    }
    with pytest.raises(InputError, match="start in <s>"):
        circuitjax.load_task(model, [pair])
    assert encode_prompts(model, [[256, 3], [256, 4]]) == [(256, 3), (256, 4)]
