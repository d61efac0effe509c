import json
import re
import shutil
import warnings

import jax
import numpy as np
import pytest
import safetensors.numpy

import circuitjax
from circuitjax import InputError, InputWarning, load_dictionary
from tests import tiny
from tests.features.plain import Sae
from tests.tasks import mock_hub

KINDS = (
    "standard jumprelu topk topk_rescaled gated no_b_dec_on_input layer_norm "
    "constant_norm_rescale flat_v5_topk flat_unversioned gemma_scope"
)
GEMMA_3 = {"width": 48, "model_name": "google/gemma-3-1b-pt", "architecture": "jump_relu"}
GEMMA_3 |= {"l0": 60, "affine_connection": False, "type": "sae"}


@pytest.fixture(scope="module")
def model():
    return tiny.model("gemma2", hidden_size=24)


@pytest.fixture(scope="module")
def stored(data):
    return data / "dictionaries"


@pytest.fixture(scope="module")
def expected(stored):
    return dict(np.load(stored / "expected.npz"))


def check(dictionary, expected, kind, scale=1.0):
    x, how = expected["input"] * scale, {"rtol": 0, "atol": 1e-5}
    np.testing.assert_allclose(dictionary.encode(x), expected[f"{kind}_features"], **how)
    index = dictionary.encode(x).reshape(-1, dictionary.size).sum(0).argmax()
    one = jax.jit(lambda x: dictionary.encode(x, feature=index))(x)
    np.testing.assert_allclose(one, expected[f"{kind}_features"][..., index], **how)
    found = dictionary.reconstruct(x) / scale
    np.testing.assert_allclose(found, expected[f"{kind}_reconstruction"], **how)


def copied(stored, kind, folder, **changes):
    shutil.copytree(stored / kind, folder)
    if changes:
        settings = json.loads((folder / "cfg.json").read_text())
        (folder / "cfg.json").write_text(json.dumps(settings | changes))
    return folder


def gemma_scope_2(stored, folder, hook=None, **changes):
    folder.mkdir(parents=True)
    arrays = {name.lower(): x for name, x in np.load(stored / "gemma_scope/params.npz").items()}
    safetensors.numpy.save_file(arrays, folder / "params.safetensors")
    if hook:
        hooks = {"hf_hook_point_in": hook, "hf_hook_point_out": hook}
        (folder / "config.json").write_text(json.dumps(hooks | GEMMA_3 | changes))
    return folder


@pytest.mark.oracle
@pytest.mark.parametrize("kind", KINDS.split())
def test_every_kind_encodes_and_decodes_as_sae_lens_does(model, stored, expected, kind):
    site = {"site": "m1"} if kind == "gemma_scope" else {}
    dictionary = load_dictionary(model, stored / kind, **site)
    assert (dictionary.site, dictionary.size) == ("m1", 48)
    check(dictionary, expected, kind)


@pytest.mark.parametrize(
    ("path", "site"),
    [
        ("gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_82", "resid.2"),
        ("models--google--gemma-scope-2b-pt-mlp/snapshots/ab/layer_0/width_16k/canonical", "m0"),
        ("my files/gemma-scope-9b-pt-att-canonical/layer_1/width_16k/canonical", "a1.z"),
        ("gemma-scope-2b-pt-res/embedding/width_4k/average_l0_6", "resid.0"),
    ],
)
def test_gemma_scope_s_path_tells_its_site(model, stored, expected, tmp_path, path, site):
    folder = copied(stored, "gemma_scope", tmp_path / path)
    dictionary = load_dictionary(model, folder / "params.npz")
    assert dictionary.site == site
    check(dictionary, expected, "gemma_scope", 24**0.5 if "embedding" in path else 1)


@pytest.mark.parametrize(
    ("path", "hook", "site"),
    [
        ("a", "model.layers.0.output", "resid.1"),
        ("b", "model.layers.1.post_feedforward_layernorm.output", "m1"),
        ("c", "model.layers.1.self_attn.o_proj.input", "a1.z"),
        ("gemma-scope-2-1b-pt/resid_post_all/layer_1_width_16k_l0_big", None, "resid.2"),
        ("gemma-scope-2-1b-pt/attn_out/layer_0_width_16k_l0_big", None, "a0.z"),
    ],
)
def test_gemma_scope_2(model, stored, expected, tmp_path, path, hook, site):
    dictionary = load_dictionary(model, gemma_scope_2(stored, tmp_path / path, hook))
    assert dictionary.site == site
    check(dictionary, expected, "gemma_scope")


@pytest.mark.parametrize("hook", ["model.layers.0", "transformer.h.0", "blocks.0.hook_resid_post"])
def test_a_layer_s_output_is_the_next_one_s_stream(model, stored, tmp_path, hook):
    folder = copied(stored, "topk", tmp_path / "sae", metadata={"hook_name": hook})
    assert load_dictionary(model, folder).site == "resid.1"


def test_only_one_folder_is_downloaded_from_the_hub(model, stored, expected, tmp_path):
    own = {f"m1/{path.name}": path.read_bytes() for path in (stored / "gated").iterdir()}
    others = {"m1/examples.safetensors": b"large", "m0/cfg.json": b"{}"}
    with mock_hub.serving({"lab/saes": own | others}, tmp_path):
        check(load_dictionary(model, "lab/saes/m1"), expected, "gated")
        with pytest.raises(InputError, match="lab/saes/m7 holds no dictionary"):
            load_dictionary(model, "lab/saes/m7")
    assert len(list(tmp_path.glob("*/blobs/*"))) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "matching_pursuit"}, "architecture 'matching_pursuit' is not supported"),
        ({"architecture": "skip_transcoder"}, "it is a transcoder"),
        ({"architecture": "jumprelu"}, "lacks threshold"),
        ({"architecture": "topk", "k": 49}, "its k is 49"),
        ({"activation_fn": "topk", "activation_fn_kwargs": {"k": 2, "signed": True}}, "abstopk"),
        ({"activation_fn_str": "tanh-relu"}, "'tanh-relu' is not supported"),
        ({"normalize_activations": "expected_average_only_in"}, "may lack their scale"),
        ({"normalize_activations": "rms"}, "'rms', is not supported"),
        ({"metadata": {"hook_name": "blocks.1.ln2.hook_normalized"}}, "hook blocks.1.ln2"),
        ({"metadata": {"hook_name": "blocks.1.attn.hook_z", "hook_head_index": 0}}, "one head"),
        ({"metadata": {"hook_name": "blocks.2.hook_mlp_out"}}, "2 layers has no site m2"),
        ({"metadata": 3}, "not an object of settings"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(model, stored, tmp_path, changes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_dictionary(model, copied(stored, "standard", tmp_path / "sae", **changes))


def test_wrong_files_are_refused(model, stored, tmp_path):
    hook = "model.layers.1.pre_feedforward_layernorm.output"
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut/params.npz").write_bytes((stored / "gemma_scope/params.npz").read_bytes()[:99])
    for source, message in {
        stored / "gemma_scope": "it names no site",
        gemma_scope_2(stored, tmp_path / "t", hook, type="transcoder"): "it is a transcoder",
        tmp_path / "layer3.sae.pt": "is a pickle",
        tmp_path / "cut": "not an archive of plain arrays",
        tmp_path / "absent": "There is no dictionary",
        f"{stored}/topk,centre=maybe": "use true or false",
        f"{stored}/topk,site=L3": "cannot read 'L3'",
    }.items():
        with pytest.raises(InputError, match=message):
            load_dictionary(model, source)
    with pytest.raises(InputError, match=r"encodes 24 numbers, and m1 of llama has 16"):
        load_dictionary(tiny.model("llama"), stored / "topk")
    with pytest.raises(InputError, match="both encode m1"):
        circuitjax.forward(model, "ab", dictionary=[stored / "topk", stored / "gated"])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("scaling_factor", np.full(48, 2.0), "scaling_factor is not 1"),
        ("b_enc", np.full(48, np.nan), "b_enc holds NaN"),
        ("W_enc", np.zeros((48, 24)), r"w_enc has the shape \(48, 24\)"),
        ("W_gate", np.zeros(3), "also has w_gate"),
    ],
)
def test_wrong_tensors_are_refused(model, stored, tmp_path, name, value, message):
    path = copied(stored, "standard", tmp_path / "sae") / "sae_weights.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | {name: value}, path)
    with pytest.raises(InputError, match=message):
        load_dictionary(model, path).encode(np.zeros(24))


def test_a_scale_multiplies_the_activation(model, stored, expected, tmp_path):
    folder = copied(stored, "standard", tmp_path / "sae", normalize_activations=True)
    check(load_dictionary(model, f"{folder},scale=0.5"), expected, "standard", scale=2.0)


def fitted(model, site, texts):
    """A dictionary that is exact on these texts at one site, and knows nothing else."""
    seen = circuitjax.forward(model, texts, cache=site)
    x = np.asarray(seen[site])[:, 1:][seen.mask[:, 1:]]
    # One feature for each token fires near that token alone, by 1 at the token itself.
    sharp = 3 / np.square(x).sum(-1)
    weights = {"W_enc": x.T * sharp, "b_enc": np.full(len(x), -2.0), "W_dec": x}
    return Sae("m0", weights | {"b_dec": np.zeros(x.shape[1])}, k=1)


def test_the_first_use_reports_quality_and_suggests_the_right_site(tmp_path, capsys):
    model, texts = tiny.model("llama"), ["a red fox", "Jump!"]
    folder = fitted(model, "a1", texts).save(tmp_path / "sae")
    with pytest.raises(InputError, match=r"That is poor.* of a1: add ,site=a1"):
        circuitjax.forward(model, texts, dictionary=folder)
    exact = load_dictionary(model, Sae.exact("m1", 16).save(tmp_path / "exact"))
    capsys.readouterr()
    with warnings.catch_warnings(action="error", category=InputWarning):
        for _ in range(2):
            circuitjax.forward(model, texts, dictionary=exact)
    said = "The dictionary of m1 explains 100% of the variance in 12 tokens, with 16 active"
    assert capsys.readouterr().err.count(said) == 1


def test_a_missing_centring_is_named_and_known_sets_are_centred(tmp_path):
    model, texts = tiny.model("gpt2"), ["a red fox", "Jump!"]
    down = model.transformer.blocks.down
    down.bias[...] = down.bias[...] + 5  # LayerNorm ignores this, and the dictionary never saw it.
    sae = Sae.exact("m0", 16)
    # It is exact on centred activations, and only on those.
    sae.weights["W_enc"] = sae.weights["W_enc"] + np.random.default_rng(0).normal(size=32) / 16
    with pytest.raises(InputError, match="With ,centre=true after its path"):
        circuitjax.forward(model, texts, dictionary=sae.save(tmp_path / "sae"))
    known = tmp_path / "GPT2-Small-SAEs-Reformatted/blocks.0.hook_mlp_out"
    sae.save(known, metadata={"hook_name": known.name})
    with warnings.catch_warnings(action="error", category=InputWarning):
        circuitjax.forward(model, texts, dictionary=known)
