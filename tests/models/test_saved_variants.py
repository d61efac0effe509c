"""Checkpoints and tokenizers as current libraries save them."""

import json

import numpy as np
import peft
import safetensors.torch
import torch
import transformers

import circuitjax
from circuitjax.models.model import end_tokens, find_model
from circuitjax.results.neuronpedia import scan_of
from tests import tiny

IDS = [5, 9, 33, 7]


def assert_same_logits(folder, reference):
    expected = reference(torch.tensor([IDS])).logits[:, -1].detach()
    np.testing.assert_allclose(circuitjax.forward(folder, IDS).logits, expected, atol=1e-4)


def test_pythias_head_is_read_under_its_present_name(tmp_path):
    reference = tiny.hugging_face("gpt_neox")
    assert_same_logits(
        tiny.save(reference, tmp_path / "new", save_original_format=False), reference
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.save(reference, tmp_path / "base")
    )
    for name, settings in {
        "saved": {"target_modules": ["dense"], "modules_to_save": ["lm_head"]},
        "adapted": {"target_modules": ["lm_head"]},
    }.items():
        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False, **settings)
        adapted = peft.get_peft_model(base, lora)
        adapted.save_pretrained(tmp_path / name)
        assert_same_logits(tmp_path / name, adapted)
        base = adapted.unload()


def test_a_tied_head_that_was_saved_empty_is_the_embedding(tmp_path):
    reference = tiny.hugging_face("qwen2")
    file = tiny.save(reference, tmp_path) / "model.safetensors"
    stored = {name: x.clone() for name, x in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(stored | {"lm_head.weight": torch.zeros(0)}, file)
    assert_same_logits(tmp_path, reference)


def test_an_end_token_is_found_in_the_text_config(tmp_path):
    model = find_model(tiny.save(tiny.hugging_face("llama"), tmp_path))
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": 7}}))
    assert end_tokens(model) == {7}


def test_a_byte_level_vocabulary_under_llamas_class_keeps_its_spaces(tmp_path, smollm_source):
    tiny.hugging_face("llama", vocab_size=49152).save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_bytes(
        (smollm_source.folder / "tokenizer.json").read_bytes()
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    text = "When Mary and John went"
    assert find_model(tmp_path).tokenizer.encode(text) == smollm_source.tokenizer.encode(text)


def test_neuronpedias_own_ids():
    hub_ids = "meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen2.5-7B-Instruct", "google/gemma-3-1b-pt"
    assert [*map(scan_of, hub_ids)] == ["llama3.1-8b-it", "qwen2.5-7b-it", "gemma-3-1b"]
