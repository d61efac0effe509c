"""Dictionaries whose files, hooks or folders are as those of published sets."""

import numpy as np
import pytest

import circuitjax
from circuitjax.models.dictionaries import load
from tests import tiny
from tests.features.plain import Sae

X = np.random.default_rng(0).normal(1, 3, (5, 16)).astype(np.float32)
SAE = Sae.exact("m0", 16)


@pytest.fixture(scope="module")
def model():
    return tiny.model("gpt2")


def features(x):
    return np.maximum(np.hstack([x, -x]), 0)


def test_mistrals_set_is_normalized_and_reopens_so(model, tmp_path):
    folder = SAE.save(tmp_path / "Mistral-7B-Residual-Stream-SAEs/layer_1")
    rescaled = X * 4 / np.linalg.norm(X, axis=1, keepdims=True)
    for options, x in ({}, rescaled), ({"normalize": "none"}, X):
        opened = circuitjax.load_dictionary(model, folder, **options)
        np.testing.assert_allclose(opened.encode(X), features(x), atol=1e-5)
        records = load.features_of(model, [opened]).dictionaries
        del opened
        np.testing.assert_allclose(
            load.reopened(model, records)[0].encode(X), features(x), atol=1e-5
        )


@pytest.mark.parametrize(
    ("parent", "stated", "is_centred"),
    [
        ("gpt2-small-res-jb", {}, True),
        ("gpt2-small-res-jb", {"center_writing_weights": False}, False),
        ("retraining-gpt2-small-res-jb", {}, False),
    ],
)
def test_only_a_sets_own_folder_fills_in_what_its_files_omit(
    model, tmp_path, parent, stated, is_centred
):
    metadata = {"hook_name": "blocks.1.hook_resid_pre", "model_from_pretrained_kwargs": stated}
    opened = circuitjax.load_dictionary(model, SAE.save(tmp_path / parent / "a", metadata=metadata))
    x = X - is_centred * X.mean(1, keepdims=True)
    np.testing.assert_allclose(opened.encode(X), features(x), atol=1e-5)


def test_a_folder_that_only_mentions_transcoders_is_read(model, tmp_path):
    folder = tmp_path / "gemma-scope-vs-transcoders/gemma-scope-2b-pt-mlp/layer_1/width_16k"
    folder.mkdir(parents=True)
    np.savez(folder / "params.npz", **SAE.weights, threshold=np.zeros(32))
    assert circuitjax.load_dictionary(model, folder).site == "m1"


@pytest.mark.parametrize(
    ("hook", "site"),
    [
        ("blocks.1.hook_in", "resid.1"),
        ("blocks.0.hook_out", "resid.1"),
        ("transformer.h.1.mlp", "m1"),
    ],
)
def test_other_names_of_our_sites(model, tmp_path, hook, site):
    folder = SAE.save(
        tmp_path / "layer_1.pt", metadata={"hook_name": hook}
    )  # As OpenAI's are named.
    assert circuitjax.load_dictionary(model, folder).site == site


@pytest.mark.parametrize(
    ("family", "metadata", "message"),
    [
        ("gemma2", {"hook_name": "model.layers.1.mlp"}, "before the norm"),
        (
            "gpt2",
            {
                "hook_name": "blocks.1.attn.hook_z",
                "model_from_pretrained_kwargs": {"fold_value_biases": True},
            },
            "fold_value_biases",
        ),
    ],
)
def test_an_input_that_is_no_site_is_refused(tmp_path, family, metadata, message):
    with pytest.raises(circuitjax.InputError, match=message):
        circuitjax.load_dictionary(tiny.model(family), SAE.save(tmp_path, metadata=metadata))


def test_a_poor_dictionary_stops_each_call_until_it_is_accepted(model, tmp_path):
    poor = circuitjax.load_dictionary(model, Sae.random("m0", 16).save(tmp_path))
    for _ in range(2):
        with pytest.raises(circuitjax.InputError, match="--accept=poor_dictionary"):
            circuitjax.forward(model, "a few tokens", dictionary=poor)
    seen = circuitjax.forward(
        model, "a few tokens", cache="m0.f*", dictionary=poor, accept="poor_dictionary"
    )
    assert seen["m0.f*"].shape == (1, 12, 12)


def test_prompts_unlike_the_training_texts_are_pointed_out(model, tmp_path):
    metadata = {"hook_name": "blocks.0.hook_mlp_out", "prepend_bos": True, "context_size": 4}
    with pytest.warns(circuitjax.InputWarning) as caught:
        circuitjax.forward(model, "a few tokens", dictionary=SAE.save(tmp_path, metadata=metadata))
    assert "start with BOS" in str(caught[0].message) and "of 4 tokens" in str(caught[1].message)
