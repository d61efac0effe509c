"""Heads' circuits and the sites around them, against hooks on Hugging Face's models."""

import numpy as np
import pytest
import torch
from scipy import special

from circuitjax import InputError, forward, generate, head_weights
from tests.inside.hooks import run_hooked

TEXTS = [[5, 9, 200, 31, 7, 64, 8], [17, 3, 99]]


@pytest.mark.oracle
def test_circuits_give_a_heads_output_and_attention(pair_of):
    model, reference = pair_of("mistral")
    seen, weights = run_hooked(reference, TEXTS[0]), head_weights(model)
    eps = reference.config.rms_norm_eps
    x = seen["resid.1"] / np.sqrt((seen["resid.1"] ** 2).mean(-1, keepdims=True) + eps)
    written = seen["a1.pattern"][3] @ x @ weights.ov("a1.h3")
    np.testing.assert_allclose(written, seen["a1.h*"][:, 3], atol=1e-4)
    own = (seen["a1.q"][:, 3] * seen["a1.k"][:, 1]).sum(-1) / seen["a1.q"].shape[-1] ** 0.5
    np.testing.assert_allclose(np.diag(x @ weights.qk("a1.h3") @ x.T), own, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "olmo3"])
def test_composition_is_that_of_the_whole_matrices(pair_of, family):
    weights, norm = head_weights(pair_of(family)[0]), np.linalg.norm
    written, qk = weights.ov("a0.h1"), weights.qk("a1.h2")
    for kind, read in {"q": qk, "k": qk.T, "v": weights.ov("a1.h2")}.items():
        found = weights.composition(kind)
        expected = norm(written @ read) / norm(written) / norm(read)
        assert found.loc["a0.h1", "a1.h2"] == pytest.approx(expected, rel=1e-4)
        assert found.notna().sum().sum() == 16
    assert weights.plot("v").axes[0].images[0].get_array().shape == (8, 8)
    with pytest.raises(InputError, match="not one head"):
        weights.ov("a0.h*")


@pytest.mark.oracle
def test_logits_rotated_heads_and_pre_activations_equal_hooks(pair_of):
    model, reference = pair_of("llama")
    names = "a1.logits", "a1.q_rot", "a1.h3.k_rot", "m0.pre"
    seen = forward(model, TEXTS, cache=names, edit={"m0.n2.pre@1": 3})

    def raised(_, inputs):
        inputs[0][:, 1, 2] = 3
        before.append(inputs[0][0].numpy().copy())

    before, is_seen = [], np.tri(7, dtype=bool)
    with reference.model.layers[0].mlp.act_fn.register_forward_pre_hook(raised), torch.no_grad():
        theirs = run_hooked(reference, TEXTS[0])
    logits, q, k, pre = (np.asarray(seen[name])[0] for name in names)
    np.testing.assert_allclose(pre, before[0], atol=1e-5)
    pattern = special.softmax(np.where(is_seen, logits, -np.inf), -1)
    np.testing.assert_allclose(pattern, theirs["a1.pattern"], atol=1e-5)
    np.testing.assert_allclose(is_seen * (q[:, 3] @ k.T) / k.shape[1] ** 0.5, logits[3], atol=1e-5)


def test_equal_logits_attend_evenly_to_the_past_alone(pair_of):
    model = pair_of("llama")[0]
    even = np.tri(7) / np.arange(1, 8)[:, None]
    edits = {"a0.h1.logits": 5}, {"a0.h1.k_rot": 0}, {"a0.h1.q_rot": 0}
    for edit in edits:
        found = forward(model, TEXTS, cache="a0.h1.pattern", edit=edit)["a0.h1.pattern"]
        np.testing.assert_allclose(found[0], even, atol=1e-6)
    first, second = (generate(model, TEXTS, 4, edit=x, return_ids=True) for x in edits[:2])
    assert first == second
