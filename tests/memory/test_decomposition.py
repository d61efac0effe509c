import jax
import jax.numpy as jnp
import numpy as np
import pytest

import circuitjax
from circuitjax.memory.edges import MemoryEdges
from tests import numpy_model, tiny

TOKENS = (5, 77, 130, 9, 200, 41)
EDGES = MemoryEdges(n_layers=3, n_heads=4)


def random_mask(seed, share=0.7):
    return np.random.default_rng(seed).random((EDGES.size, EDGES.size)) < share


@pytest.mark.parametrize("family", tiny.CORE)
def test_circuits_sum_to_each_layers_output(family):
    with jax.enable_x64():
        model = tiny.model(family, layers=3, dtype="float64")
        net = model.transformer
        step = jax.jit(lambda net, index, resid: net.layer(index)(resid))
        whole, masked = (circuitjax.decompose(model, TOKENS, k) for k in (None, random_mask(0)))
        assert whole.outputs.shape == (3, 13, 6, model.config.d_model)
        assert whole.outputs.dtype == np.float64
        resid = net.embed(jnp.array(TOKENS))
        for index, circuits in enumerate(whole.outputs):
            resid = step(net, index, resid)
            assert np.square(circuits.sum(0) - resid).mean() < 1e-11
        # Under a mask they add up to the next layer's input, which is made without them.
        np.testing.assert_allclose(masked.outputs[:-1].sum(1), masked.outputs[1:, 0], atol=1e-9)
        assert np.abs(masked.outputs[2, 0] - whole.outputs[2, 0]).max() > 1e-3


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("family", "convention"),
    [(family, {}) for family in tiny.CORE]
    + [(family, {"senders": "layer0", "mlp_norms": 2}) for family in ("gpt2", "gemma2")],
    ids=str,
)
def test_every_circuit_under_a_mask_is_that_of_the_plain_definition(family, convention):
    model, keep = tiny.model(family, layers=3), random_mask(0)
    circuits, logits = numpy_model.Model(model).memory_circuits(TOKENS, keep, **convention)
    found = circuitjax.decompose(model, TOKENS, keep, **convention).outputs
    assert np.abs(circuits[:, 5]).max() > 0.1  # The MLP's own circuit.
    np.testing.assert_allclose(found, circuits, atol=2e-4)
    found = circuitjax.masked_logits(model, TOKENS, keep, **convention)
    np.testing.assert_allclose(found, logits, atol=2e-4)


@pytest.mark.parametrize("family", ["gpt_neox", "qwen3"])
def test_a_deleted_edge_is_missing_from_one_receiver_alone(family):
    model = tiny.model(family, layers=3)
    whole = circuitjax.decompose(model, TOKENS)
    keep = EDGES.valid()
    keep[2 * 9 + 2, 9 + 4] = False  # From layer 1's MLP to layer 2's third head.
    cut = circuitjax.decompose(model, TOKENS, keep)
    less = whole.outputs[2, 0] - whole.outputs[1, 5]
    heads = jax.jit(lambda net: net.layer(2).parts(less).heads)(model.transformer)
    np.testing.assert_allclose(cut.outputs[2, 3], heads[:, 2], atol=1e-5)
    changed = np.abs(cut.outputs - whole.outputs).max((2, 3)) > 1e-5
    assert np.argwhere(changed).tolist() == [[2, 3]]
    assert np.argwhere(np.abs(cut.patterns - whole.patterns).max((2, 3))).tolist() == [[2, 3]]


def test_patterns_and_vocabulary():
    import torch
    import transformers

    model = circuitjax.load_model("distilbert/distilgpt2")
    circuits = circuitjax.decompose(model, "Beats Music is owned by")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        model.folder, attn_implementation="eager"
    )
    with torch.no_grad():
        patterns = theirs(torch.tensor([circuits.tokens]), output_attentions=True).attentions
        projected = theirs.lm_head(torch.tensor(circuits.outputs[4, 13]))
    for first in (1, 14):
        found = circuits.patterns[:, first : first + 12]
        np.testing.assert_allclose(found, torch.cat(patterns), atol=1e-4)
    np.testing.assert_allclose(circuits.vocabulary(4, 13), projected, atol=1e-3)


def test_a_stack_of_masks_equals_each_alone():
    model = tiny.model("llama", layers=3)
    stack = np.stack([EDGES.valid(), random_mask(1), random_mask(2), random_mask(3)])
    together = circuitjax.masked_logits(model, TOKENS, stack.reshape(2, 2, 27, 27)).reshape(4, -1)
    alone = [circuitjax.masked_logits(model, TOKENS, keep) for keep in stack]
    np.testing.assert_allclose(together, alone, atol=1e-5)
    np.testing.assert_allclose(together[0], model.transformer(np.array(TOKENS))[-1], atol=1e-5)
    assert np.abs(together[1] - together[0]).max() > 0.01


def test_replacing_senders_by_themselves_changes_nothing_and_has_a_gradient():
    model = tiny.model("llama", layers=3)
    own = circuitjax.decompose(model, TOKENS).senders
    same = circuitjax.masked_logits(model, TOKENS, random_mask(1), replacement=own)
    np.testing.assert_allclose(same, model.transformer(np.array(TOKENS))[-1], atol=1e-4)

    def logit(keep):
        return circuitjax.masked_logits(model, TOKENS, keep)[7]

    full, step = np.ones((27, 27), np.float32), np.zeros((27, 27), np.float32)
    step[22, 4] = 0.02
    difference = (logit(full + step) - logit(full - step)) / 0.04
    assert jax.grad(logit)(full)[22, 4] == pytest.approx(float(difference), rel=0.02)


def test_packed_bits_follow_the_search_order():
    edges, (layer, receiver, below, sender) = MemoryEdges(12, 12), (7, 14, 3, 25)
    keep = edges.valid()
    keep[25 * layer + receiver - 1, 25 * below + sender - 1] = False
    packed = edges.pack(keep)
    bit = 625 * layer * (layer - 1) // 2 + (receiver - 1) * 25 * layer + 25 * below + sender - 1
    assert packed.shape == (5157,) and np.flatnonzero(np.unpackbits(packed)).tolist() == [bit]
    np.testing.assert_array_equal(edges.unpack(packed), keep)


@pytest.mark.parametrize(
    ("text", "keep", "cause"),
    [
        ("", (27, 27), "empty"),
        ([260], (27, 27), "not a token id"),
        ([1] * 257, (27, 27), "257 tokens"),
        ("a", (27, 26), r"masks are \(27, 27\)"),
    ],
)
def test_bad_input_is_named(text, keep, cause):
    with pytest.raises(circuitjax.InputError, match=cause):
        circuitjax.masked_logits(tiny.model("gpt2", layers=3), text, np.ones(keep))
