"""LoRA adapters that PEFT saved, against PEFT's own forward pass."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch

import circuitjax
from circuitjax.models import reference
from circuitjax.models.loading import hub
from circuitjax.models.model import find_model
from tests import tiny
from tests.models.test_parity import logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = np.array([3, 9, 4, 7, 259])


def trained(folder, family="llama", vocab_size=None, **options):
    """Saves `base` and `adapter` in the folder, and returns PEFT's logits."""
    net = tiny.hugging_face(family)
    net.name_or_path = net.config.name_or_path = str(tiny.save(net, folder / "base"))
    if vocab_size:
        net.resize_token_embeddings(vocab_size, mean_resizing=False)
    options = {"r": 2, "lora_alpha": 3, "target_modules": ["v_proj"], **options}
    adapted = peft.get_peft_model(net, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
            weight += 0.3 * torch.randn_like(weight)
        adapted.save_pretrained(folder / "adapter")
        return adapted(torch.tensor(TOKENS[None])).logits[0].numpy()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return folder, trained(folder)


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved[0] / "adapter", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "bias": "all"}),
        ("llama", {"rank_pattern": {"1.self_attn.v_proj": 4}, "alpha_pattern": {"^model.*0.*": 9}}),
        ("llama", {"layers_to_transform": 1, "modules_to_save": ["norm"], "bias": "lora_only"}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "vocab_size": 264}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
        ("gpt_neox", {"target_modules": r".*\.(query_key_value|dense)"}),
        ("qwen2", {"target_modules": ["embed_tokens"]}),  # This family's tiny model is tied.
        ("qwen2", {"target_modules": ["embed_tokens"], "vocab_size": 264}),
        ("qwen2", {"modules_to_save": ["lm_head"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"]}),
        ("qwen2", {"vocab_size": 264}),
        ("phi3", {"target_modules": "all-linear"}),
        ("gemma3", {"target_modules": ["embed_tokens", "k_proj"]}),
    ],
)
def test_the_merged_model_gives_pefts_logits(family, options, tmp_path, monkeypatch):
    expected = trained(tmp_path, family, **options)
    model = circuitjax.load_model(tmp_path / "adapter")
    np.testing.assert_allclose(logits(model, TOKENS), expected, atol=1e-4)
    np.testing.assert_allclose(reference.logits(model, TOKENS), expected, atol=1e-4)
    monkeypatch.setattr(reference, "is_installed", lambda package: False)
    np.testing.assert_allclose(reference.logits(model, TOKENS), expected, atol=1e-4)


def test_an_adapter_beside_its_base_is_merged_once(saved, adapter, tmp_path):
    both = shutil.copytree(saved[0] / "base", tmp_path / "both")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(both))
    shutil.copytree(adapter, both, dirs_exist_ok=True)
    for folder in both, adapter:
        model = circuitjax.load_model(folder)
        np.testing.assert_allclose(logits(model, TOKENS), saved[1], atol=1e-4)
        np.testing.assert_allclose(reference.logits(model, TOKENS), saved[1], atol=1e-4)
        assert model.tokenizer.bos_id == 256


def test_an_adapter_and_its_sharded_base_come_from_the_hub(saved, adapter, tmp_path, monkeypatch):
    base = tiny.save(tiny.hugging_face("llama"), tmp_path / "base", max_shard_size="10KB")
    index = base / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', '"part-'))
    for shard in base.glob("model-*"):
        shard.rename(base / shard.name.replace("model-", "part-"))
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="a/base", revision="v2")

    def download(repository, patterns, revision):
        name = repository.removeprefix("a/")
        assert revision in {"base": ("v2", "base"), "adapter": (None, "adapter")}[name]
        (cached := tmp_path / "cache" / name).mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in patterns for path in (tmp_path / name).glob(pattern)):
            shutil.copy(path, cached)
        return cached

    monkeypatch.setattr(hub, "download", download)
    model = circuitjax.load_model("a/adapter")
    np.testing.assert_allclose(logits(model, TOKENS), saved[1], atol=1e-4)
    assert model.name == "a/adapter" and model.commit.startswith("base+lora-")


def edit_factors(adapter, edit):
    path = adapter / "adapter_model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path)


def test_the_adapter_is_part_of_the_commit(saved, adapter):
    commits = {find_model(saved[0] / "base").commit, find_model(adapter).commit}
    edit_json(adapter / "adapter_config.json", lora_alpha=5)
    commits.add(find_model(adapter).commit)
    edit_factors(adapter, lambda all_: {name: 2 * value for name, value in all_.items()})
    assert len(commits | {find_model(adapter).commit}) == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=True.*merge_and_unload"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type='SEQ_CLS'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"a_new_variant": {"size": 2}}, "a_new_variant"),
        ({"r": 4}, "do not fit the rank 4"),
        ({"lora_alpha": "3"}, "wrong kind"),
        ({"target_modules": ["q_proj"]}, "leave out"),
        ({"layers_to_transform": [0]}, "layers.1.*leave out"),
        ({"base_model_name_or_path": "/no/such/base"}, "base_model_name_or_path.*/no/such/base"),
    ],
)
def test_other_adapters_are_refused_by_name(adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(circuitjax.InputError, match=message):
        circuitjax.load_model(adapter)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if "lora_B" not in k}, "lora_A.* not its partner"),
        (
            lambda w: {k.replace(".1.", ".7."): v for k, v in w.items()},
            "layers.7.*model lacks",
        ),
        (lambda w: {k: np.nan * v for k, v in w.items()}, "lora_A.* holds NaN"),
        (lambda w: w | {"base_model.model.score.weight": np.ones(2)}, "unexpected .*score.weight"),
    ],
)
def test_wrong_factors_are_named(adapter, edit, message):
    edit_factors(adapter, edit)
    with pytest.raises(circuitjax.InputError, match=message):
        circuitjax.load_model(adapter)
