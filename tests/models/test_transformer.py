import jax
import numpy as np
import pytest

from circuitjax.models import layers
from circuitjax.models.transformer import Transformer
from tests import tiny


@pytest.mark.parametrize("family", tiny.CORE)
def test_the_embedding_and_all_parts_add_up_to_the_final_stream(family):
    net, tokens = tiny.model(family).transformer, np.arange(16).reshape(2, 8)
    if family == "gemma2":
        net.blocks.attn_out_norm.gain[...] += 2  # Gains near 3.
    final, parts = jax.jit(Transformer.parts)(net, tokens)
    assert parts.heads.shape == (2, 2, 8, 4, net.config.d_model)
    added = (np.sum(parts.heads, axis=3) + parts.attention_bias + parts.mlp).sum(0)
    np.testing.assert_allclose(net.embed(tokens) + added, final, atol=2e-5)


def test_the_gradient_of_a_bfloat16_product():
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((3, 5), np.float32), rng.standard_normal((5, 4), np.float32)
    gradient = jax.grad(lambda x, w: (layers.weigh("nx,xy->ny", x, w) ** 2).sum(), (0, 1))
    for narrow, wide in zip(
        gradient(x, weight.astype("bfloat16")), gradient(x, weight), strict=True
    ):
        np.testing.assert_allclose(np.float32(narrow), wide, atol=0.02 * np.abs(wide).max())


def test_a_logit_difference_is_free_of_the_rounding_of_gpt2s_offset(gpt2):
    net, encode = gpt2.transformer, gpt2.tokenizer.encode
    final, _ = net.parts(np.array(encode("When Mary and John went out, John gave a drink to")))
    names = np.array(encode(" Mary John"))
    found = np.asarray(jax.jit(Transformer.logits)(net, final, np.tile(names, (len(final), 1))))
    exact = np.asarray(net.final_norm(final), np.float64) @ np.asarray(net.unembedding[names]).T
    assert exact.min() < -90
    np.testing.assert_allclose(found, exact, rtol=0, atol=5e-4)
    np.testing.assert_allclose(np.diff(found), np.diff(exact), rtol=0, atol=3e-5)
