"""Rotary scaling, settings by layer and multimodal checkpoints, against Hugging Face."""

import json

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import circuitjax
from circuitjax.api.check import self_check
from circuitjax.models import families, reference
from tests import tiny
from tests.models.test_parity import logits, their_logits

TOKENS = np.random.default_rng(0).integers(0, 256, (1, 40))
CONTEXT = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, CONTEXT: 32}
LONGROPE = {"type": "longrope", "short_factor": [1.5, 3.0], "long_factor": [7.0, 9.0]}
SLIDING, FULL = "sliding_attention", "full_attention"
PHI3_CODE = {
    "AutoConfig": "configuration_phi3.Phi3Config",
    "AutoModelForCausalLM": "microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM",
}


def assert_logits(folder):
    """Both sides read the folder."""
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model = circuitjax.load_model(folder)
    np.testing.assert_allclose(logits(model, TOKENS), their_logits(theirs, TOKENS), atol=1e-4)
    return model


@pytest.mark.parametrize(
    ("family", "layers", "changes"),
    [
        ("gpt_neox", 2, {"rotary_pct": 0.5, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("qwen3", 2, {"rope_scaling": YARN}),
        (
            "qwen3",
            2,
            {"rope_scaling": YARN | {"truncate": False, "beta_fast": 4, "beta_slow": 0.1}},
        ),
        ("mistral", 2, {"rope_scaling": YARN | {"factor": None, "attention_factor": 0.7}}),
        ("mistral", 2, {"rope_scaling": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5, CONTEXT: 4}}),
        ("mistral", 2, {"sliding_window": None, "attention_bias": True}),
        ("mistral", 2, {"layer_types": [FULL, SLIDING]}),
        ("gemma3", 7, {"sliding_window_pattern": 6, "final_logit_softcapping": 3.0}),
        ("olmo3", 5, {"layer_types": None}),
        ("smollm3", 3, {"no_rope_layers": [0, 1, 1], "rope_scaling": YARN, "mlp_bias": True}),
        ("smollm3", 2, {"no_rope_layers": [0, 0], "use_sliding_window": False}),
        ("phi3", 2, {"auto_map": PHI3_CODE, "sliding_window": None}),
    ],
)
def test_a_config_in_the_keys_of_transformers_4(family, layers, changes, tmp_path):
    net = tiny.hugging_face(family, layers, **changes)
    settings = tiny.settings(family, layers, **changes) | {"pad_token_id": None}
    (tiny.save(net, tmp_path) / "config.json").write_text(json.dumps(settings))
    assert assert_logits(tmp_path).config == families.read_config(net.config.to_dict())


@pytest.mark.parametrize("name", ["gemma3", "gemma3_text", "olmo3", "mistral", "smollm3", "phi3"])
def test_an_absent_setting_has_the_default_of_transformers(name):
    stated = {"model_type": name}
    if not name.startswith("gemma3"):
        sizes = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
        stated |= dict.fromkeys(sizes.split(), 32) | {"hidden_size": 64}
    written = transformers.AutoConfig.for_model(**stated).to_dict()
    assert families.read_config(stated) == families.read_config(written)


def test_an_architecture_is_recorded_as_the_first_release_recorded_it(data):
    run = json.loads((data / "releases/814adfa/finished/nodes/run.json").read_text())
    config = families.read_config(tiny.settings("llama", layers=3))
    assert json.loads(json.dumps(config.as_dict())) == run["architecture"]


def test_longrope_is_followed_up_to_the_original_context(tmp_path):
    changes = {"head_dim": 4, "partial_rotary_factor": 1.0, "rope_scaling": LONGROPE, CONTEXT: 40}
    model = assert_logits(tiny.save(tiny.hugging_face("phi3", **changes), tmp_path))
    assert model.config == families.read_config(tiny.settings("phi3", **changes))
    with pytest.raises(circuitjax.InputError, match="at most 40"):
        circuitjax.attribute(model, tiny.task(lengths=(41, 41)))


def multimodal(**outer):
    text = tiny.settings("gemma3", final_logit_softcapping=3.0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    vision = sizes | {"num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, **outer
    )
    return tiny.randomized(config)


@pytest.mark.parametrize(
    ("text", "others", "head"),
    [
        ("language_model.model.", "", "language_model."),  # As published.
        ("model.language_model.", "model.", ""),  # As in memory.
    ],
)
@pytest.mark.parametrize("tied", [True, False])
def test_the_text_model_of_a_multimodal_checkpoint(text, others, head, tied, tmp_path):
    net = multimodal(tie_word_embeddings=tied)
    expected = their_logits(net, TOKENS)
    as_saved = circuitjax.load_model(tiny.save(net, tmp_path))
    np.testing.assert_allclose(logits(as_saved, TOKENS), expected, atol=1e-4)

    def renamed(name):
        if name.startswith("model.language_model."):
            return text + name.removeprefix("model.language_model.")
        return head + name if name.startswith("lm_head") else others + name.removeprefix("model.")

    weights = {renamed(name): weight.detach() for name, weight in net.named_parameters()}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    model = circuitjax.load_model(tmp_path)
    np.testing.assert_allclose(logits(model, TOKENS), expected, atol=1e-4)
    np.testing.assert_allclose(reference.logits(model, TOKENS[0]), expected[0], atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_of_a_multimodal_checkpoint_may_change_its_image_encoder(tmp_path, monkeypatch):
    net = multimodal()
    net.name_or_path = str(tiny.save(net, tmp_path / "base"))
    options = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(net, options).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    assert any("vision_tower" in name and "lora" in name for name in adapted.state_dict())
    model, expected = circuitjax.load_model(tmp_path / "adapter"), their_logits(adapted, TOKENS)
    np.testing.assert_allclose(logits(model, TOKENS), expected, atol=1e-4)
    np.testing.assert_allclose(reference.logits(model, TOKENS[0]), expected[0], atol=1e-4)
    monkeypatch.setattr(reference, "is_installed", lambda package: False)
    np.testing.assert_allclose(reference.logits(model, TOKENS[0]), expected[0], atol=1e-4)


@pytest.mark.parametrize("fused", ["qkv_proj", "gate_up_proj"])
def test_a_fused_weight_with_spare_rows_is_refused(fused, tmp_path):
    path = tiny.save(tiny.hugging_face("phi3"), tmp_path) / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    longer = {name: torch.cat([x, x[:2]]) for name, x in weights.items() if fused in name}
    safetensors.torch.save_file(weights | longer, path)
    with pytest.raises(circuitjax.InputError, match=f"{fused}.*does not fit"):
        circuitjax.load_model(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 2}}, "under the key rope_type"),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 0}}, "factor=0"),
        ("gemma3", {"rope_scaling": {"rope_type": "linear"}}, "Missing required keys.*'factor'"),
        ("gemma3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("gemma3", {"model_type": "gemma3", "text_config": {"is_causal": False}}, "is_causal"),
        ("gemma3", {"model_type": "gemma3", "text_config": {"model_type": "llama"}}, "'llama'"),
        ("olmo3", {"rope_scaling": None, "rope_parameters": YARN}, "which layers they are for"),
        ("olmo3", {"rope_scaling": YARN | {"truncate": False}}, "truncate=False"),
        ("olmo3", {"rope_theta": 100}, "rope_theta=100"),
        ("olmo3", {"layer_types": [FULL, "linear_attention"]}, "layer_types='linear_attention'"),
        ("mistral", {"rope_scaling": LONGROPE}, "rope_type='longrope'"),
        ("mistral", {"sliding_window": -1}, "sliding_window=-1"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2}}, "not valid.*linear"),
        ("phi3", {"rope_scaling": LONGROPE}, "short_factor.* must have length"),
        ("phi3", {"auto_map": PHI3_CODE | {"AutoModel": "own.Model"}}, "code of its own"),
        ("llama", {"auto_map": PHI3_CODE}, "code of its own"),
    ],
)
def test_an_unsupported_setting_is_named(family, changes, message):
    with pytest.raises(circuitjax.InputError, match=message):
        families.read_config(tiny.settings(family, **changes))


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss", "llama4", "qwen3_5", "qwen3_5_moe"])
def test_other_kinds_of_model_are_refused_by_name(name):
    with pytest.raises(circuitjax.InputError, match=f"family '{name}' is not supported"):
        families.read_config(transformers.AutoConfig.for_model(name).to_dict())


def test_the_self_check_passes_on_a_multimodal_checkpoint_in_bfloat16(tmp_path):
    model = circuitjax.load_model(tiny.save(multimodal().bfloat16(), tmp_path), dtype="bfloat16")
    assert [check for check in self_check(model) if check.failed or check.error is None] == []
