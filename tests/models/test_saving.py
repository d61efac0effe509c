"""`Model.save`, and what takes its folder."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import circuitjax
from circuitjax.cli.main import main


def doubled(model):
    net = jax.tree.map(lambda weight: weight, model.transformer)
    net.blocks.down.weight[...] = 2 * net.blocks.down.weight[...]
    return dataclasses.replace(model, transformer=net)


@pytest.mark.parametrize("family", ["gpt2", "llama", "olmo3", "smollm3"])
def test_an_edited_model_comes_back_as_it_was(family, pair_of, tmp_path):
    original = pair_of(family)[0]
    (edited := doubled(original)).save(tmp_path / "edited")
    original.save(tmp_path / "original")
    loaded = circuitjax.load_model(tmp_path / "edited")
    assert loaded.config == edited.config and loaded.tokenizer.bos_id == 256
    assert loaded.tokenizer.encode("a b") == original.tokenizer.encode("a b")
    jax.tree.map(np.testing.assert_array_equal, loaded.transformer, edited.transformer)
    assert not loaded.transformer.embedding[...].committed
    assert loaded.commit != circuitjax.load_model(tmp_path / "original").commit
    assert circuitjax.load_model(tmp_path / "edited", dtype="bfloat16").dtype == "bfloat16"


def test_a_command_takes_the_folder_and_nothing_is_overwritten(pair_of, tmp_path):
    model, folder = doubled(pair_of("llama")[0]), tmp_path / "saved"
    model.save(folder)
    with pytest.raises(circuitjax.InputError, match="not empty"):
        model.save(folder)
    (tmp_path / "pairs.csv").write_text("clean,corrupted,correct,incorrect\n1a,1b, x, y\n")
    main(
        ["attribute", f"--model={folder}", f"--data={tmp_path}/pairs.csv", f"--out={tmp_path}/run"]
    )
    expected = circuitjax.attribute(model, circuitjax.load_task(model, tmp_path / "pairs.csv"))
    np.testing.assert_allclose(circuitjax.Scores.load(tmp_path / "run").mean, expected.mean)

    for path in (folder / "weights").rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(circuitjax.InputError, match="Cannot read the weights"):
        circuitjax.load_model(folder)
    about = json.loads((folder / "circuitjax.json").read_text())
    (folder / "circuitjax.json").write_text(json.dumps(about | {"format_version": 99}))
    with pytest.raises(circuitjax.InputError, match="Upgrade circuitjax"):
        circuitjax.load_model(folder)
