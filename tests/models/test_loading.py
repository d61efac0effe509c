import dataclasses
import json
import shutil
import subprocess
import sys
import types
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants, errors

import circuitjax
from circuitjax.hardware import tuning
from circuitjax.models import families
from circuitjax.models.loading import stacking
from circuitjax.models.model import find_model
from tests import tiny


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny.save(tiny.hugging_face("llama"), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "model"))


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, first.transformer, second.transformer)


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path)


def test_shards_give_the_same_model(saved, tmp_path):
    tiny.save(tiny.hugging_face("llama"), tmp_path, max_shard_size="10KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_weights(circuitjax.load_model(tmp_path), circuitjax.load_model(saved))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "phi3"])  # Their layouts differ.
@pytest.mark.parametrize(("stored", "dtype"), [("float16", "bfloat16"), ("bfloat16", "float32")])
def test_devices_and_the_host_stack_the_same_weights(family, stored, dtype, tmp_path, monkeypatch):
    import torch

    reference = tiny.hugging_face(family).to(getattr(torch, stored))
    folder = tiny.save(reference, tmp_path)
    monkeypatch.setattr(stacking, "_BLOCK_ROWS", 5)
    monkeypatch.setattr(stacking, "_BLOCK_COLUMNS", 7)
    weights = {}
    for name, most in ("host", np.inf), ("device", 0):
        record = dataclasses.replace(tuning.ACCELERATOR, host_stacking_bytes=most)
        monkeypatch.setattr(tuning, "for_mesh", lambda mesh, record=record: record)
        weights[name] = jax.tree.leaves(circuitjax.load_model(folder, dtype=dtype).transformer)
    jax.tree.map(np.testing.assert_array_equal, weights["host"], weights["device"])
    theirs = torch.cat([each.ravel() for each in reference.to(getattr(torch, dtype)).parameters()])
    ours = np.concatenate([np.float32(x).ravel() for x in weights["host"] if x.dtype == dtype])
    np.testing.assert_array_equal(np.sort(ours), np.sort(theirs.detach().float().numpy()))


def test_names_without_the_prefix_give_the_same_model(saved, folder):
    edit_weights(folder, lambda all_: {k.removeprefix("model."): v for k, v in all_.items()})
    assert_same_weights(circuitjax.load_model(folder), circuitjax.load_model(saved))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_keys_of_transformers_4_and_5_give_one_config(family):
    written = tiny.hugging_face(family).config.to_dict()
    assert families.read_config(tiny.settings(family)) == families.read_config(written)


def test_the_library_needs_no_torch_and_changes_no_setting(saved, monkeypatch):
    script = f"""
import sys, jax
sys.modules["torch"] = None
before = dict(jax.config.values)
import circuitjax
for name in circuitjax.__all__:
    getattr(circuitjax, name)
circuitjax.load_model({str(saved)!r})
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    monkeypatch.delenv("TRANSFORMERS_VERBOSITY", raising=False)  # A command's test may have set it.
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"PyTorch" not in done.stderr


def test_a_card_pins_its_model(gpt2):
    source = find_model(Path(__file__).parents[2] / "models" / "gpt2.toml")
    assert (source.name, source.config) == (gpt2.name, gpt2.config)
    assert source.commit == "607a30d783dfa663caf39e06633721c8d4cfcd7e"


def test_a_card_that_contradicts_its_model_is_refused(saved, tmp_path):
    sizes = tiny.settings("olmo2")
    lines = [f"model = {json.dumps(str(saved))}", "[config]"]
    lines += [f"{key} = {json.dumps(value)}" for key, value in sizes.items()]
    (tmp_path / "card.toml").write_text("\n".join(lines))
    with pytest.raises(circuitjax.InputError, match="family = olmo2, but its model has llama"):
        find_model(tmp_path / "card.toml")


def test_a_name_or_a_file_of_the_wrong_kind_is_refused(tmp_path):
    (tmp_path / "config.json").write_text("[]")
    (tmp_path / "card.toml").write_text('model = "a/b"\nrevision = 1000')
    for model, message in (
        ("", "name is empty"),
        (tmp_path, "not a JSON object"),
        (tmp_path / "card.toml", "revision must be text"),
    ):
        with pytest.raises(circuitjax.InputError, match=message):
            find_model(model)


def test_changed_weights_change_the_fingerprint(saved, folder):
    assert find_model(folder).commit == find_model(saved).commit
    edit_weights(folder, lambda all_: {name: 2 * value for name, value in all_.items()})
    assert find_model(folder).commit != find_model(saved).commit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if "1.mlp.up" not in k}, "lacks .*1.mlp.up_proj"),
        (lambda w: w | {"score.weight": np.ones(2)}, "unexpected weights score.weight"),
        (lambda w: w | {"model.norm.weight": np.ones(1)}, r"norm.weight .* shape \(1,\)"),
        (lambda w: w | {"model.norm.weight": np.ones(16, np.int8)}, "norm.weight .* stored as I8"),
    ],
)
def test_wrong_weights_are_named(folder, edit, message):
    edit_weights(folder, edit)
    with pytest.raises(circuitjax.InputError, match=message):
        circuitjax.load_model(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported.*gemma2, gemma3"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_type'?='dynamic'"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"quantization_config": {"bits": 4}}, "unquantized"),
        ({"num_attention_heads": None}, "num_attention_heads"),
        ({"head_dim": "4"}, "head_dim"),
    ],
)
def test_unsupported_settings_are_named(folder, changes, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(circuitjax.InputError, match=message):
        circuitjax.load_model(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_a_missing_or_damaged_file_is_named(folder, name, fault):
    if fault == "missing":
        (folder / name).unlink()
    else:
        (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    with pytest.raises(circuitjax.InputError, match=name.split(".")[0]):
        circuitjax.load_model(folder)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "Accept its terms at https://huggingface.co/a/b"),
        (errors.RepositoryNotFoundError, "neither a local folder nor a model"),
        (errors.RevisionNotFoundError, "no revision 'v2'"),
        (errors.HfHubHTTPError, "download it elsewhere"),
    ],
)
def test_the_hubs_refusals_say_what_to_do(monkeypatch, error, message):
    def refuse(*_, **__):
        raise error("No.", response=types.SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(circuitjax.InputError, match=message):
        circuitjax.load_model("a/b", revision="v2")


def test_offline_a_model_loads_from_a_cache_that_another_tool_filled(saved, tmp_path, monkeypatch):
    commit, cached = "a" * 40, tmp_path / "models--a--b"
    shutil.copytree(saved, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_weights(circuitjax.load_model("a/b"), circuitjax.load_model(saved))
    with pytest.raises(circuitjax.InputError, match=r"Cannot download a/c.*HF_HUB_OFFLINE"):
        circuitjax.load_model("a/c")


def test_a_head_of_its_own_under_a_tied_config_is_refused(tmp_path):
    folder = tiny.save(tiny.hugging_face("llama"), tmp_path)
    settings = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(settings))
    with pytest.raises(circuitjax.InputError, match="tie_word_embeddings"):
        circuitjax.load_model(folder)


@pytest.mark.parametrize("is_on", [True, False])
def test_the_first_model_leaves_the_garbage_collector_as_it_was(is_on):
    script = f"""
import gc, sys
sys.modules["torch"] = None
from circuitjax.models.families import read_config
gc.{"enable" if is_on else "disable"}()
read_config({{"model_type": "gpt2"}})
print(gc.isenabled())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{is_on}\n"
