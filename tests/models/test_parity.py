"""Logits against Hugging Face."""

import jax
import numpy as np
import pytest
import torch
import transformers

from circuitjax.models.model import load_model
from tests import tiny
from tests.conftest import GPT2, SMOLLM


def logits(model, tokens):
    return np.asarray(jax.jit(lambda net, x: net(x))(model.transformer, tokens))


def their_logits(reference, tokens):
    with torch.no_grad():
        return reference(torch.tensor(tokens)).logits.numpy()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_tiny_model_of_every_family(family, tmp_path):
    """40 tokens pass Gemma's window of 3 and Llama's original context of 16."""
    reference = tiny.hugging_face(family)
    folder = tiny.save(reference, tmp_path)
    tokens = np.random.default_rng(0).integers(0, tiny.VOCAB, (2, 40))
    expected = their_logits(reference, tokens)
    np.testing.assert_allclose(logits(load_model(folder), tokens), expected, atol=5e-5)
    narrow = logits(load_model(folder, dtype="bfloat16"), tokens)
    assert narrow.dtype == np.float32
    assert 0 < np.abs(narrow - expected).mean() < 0.03 * expected.std()


@pytest.mark.parametrize("name", [GPT2, "EleutherAI/pythia-70m", SMOLLM])
def test_trained_model(name):
    model = load_model(name)
    text = "When Mary and John went to the store in 1987,\n  John gave 110 drinks to"
    tokens = np.array([model.tokenizer.encode_prompt(text)])
    assert tokens[0].tolist() == transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    expected = their_logits(reference, tokens)
    # Relative to the largest logit: GPT-2's are near 100 and Pythia's near 1,000.
    np.testing.assert_allclose(logits(model, tokens), expected, atol=2e-5 * np.abs(expected).max())
