"""`forward`'s sites and edits against hooks on Hugging Face's models."""

import numpy as np
import pytest

from circuitjax import InputError, forward
from circuitjax.passes.inside.run import Batch
from tests import tiny
from tests.inside.hooks import run_hooked, ungrouped

TEXTS = [[5, 9, 200, 31, 7, 64, 8], [17, 3, 99, 4, 250]]
ALL = slice(None)
WHOLE = ["resid.*", "a*", "a*.h*", "m*", "m*.in", "m*.neurons", "logits"]
WHOLE += [f"a*.{kind}" for kind in ("q", "k", "v", "pattern", "z")]
# Each name, with the whole site that it is a part of, and its index there in one text.
PARTS = {
    "input@1": ("resid.0", 1),
    "resid.1@-1": ("resid.1", -1),
    "resid.final@1:-1": ("resid.2", slice(1, -1)),
    "a0.h1.q": ("a0.q", (ALL, 1)),
    "a1.kv1.k@2:": ("a1.k", (slice(2, None), 1)),
    "a0.kv0.v@-2": ("a0.v", (-2, 0)),
    "a0.h2.pattern@-1": ("a0.pattern", (2, -1)),
    "a1.pattern@3:": ("a1.pattern", (ALL, slice(3, None))),
    "a1.h3.z": ("a1.z", (ALL, 3)),
    "a0.h3.out@-3:": ("a0.h*", (slice(-3, None), 3)),
    "a0": ("a0", ALL),
    "m0.in@2": ("m0.in", 2),
    "m1.n7@-1": ("m1.neurons", (-1, 7)),
    "m0@:3": ("m0", slice(3)),
}


def change_parts(site, x):
    """The hook for an edit of 0.5 * x + 0.1 at each of `PARTS`."""
    for whole, index in PARTS.values():
        if whole == site:
            x[0][index] = 0.5 * x[0][index] + 0.1


def assert_padded_equal(ours, theirs, name):
    """A text's own values come first on every axis, and the rest are 0."""
    padding = [(0, a - b) for a, b in zip(ours.shape, np.shape(theirs), strict=True)]
    padded = np.pad(theirs, padding) if padding else theirs
    np.testing.assert_allclose(ours, padded, atol=2e-5, rtol=2e-5, err_msg=name)


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiny.CORE)
def test_sites_and_edits_equal_hooks(pair_of, family):
    model, reference = pair_of(family)
    edit = dict.fromkeys(PARTS, lambda x: 0.5 * x + 0.1)
    seen = forward(model, TEXTS, cache=WHOLE, edit=edit)
    for text, ids in enumerate(TEXTS):
        theirs = run_hooked(reference, ids, change_parts)
        assert_padded_equal(seen.logits[text], theirs["logits"][-1], "the last logits")
        for name, value in theirs.items():
            assert_padded_equal(np.asarray(seen[name])[text], value, name)


def test_parts_of_sites_and_top_tokens(pair_of, record):
    model, reference = pair_of("llama")
    seen = forward(tiny.retuned(model, record), TEXTS, cache=PARTS)
    for text, ids in enumerate(TEXTS):
        theirs = run_hooked(reference, ids)
        for name, (whole, index) in PARTS.items():
            assert_padded_equal(np.asarray(seen[name])[text], theirs[whole][index], name)
        chances = np.exp(theirs["logits"][-1]) / np.exp(theirs["logits"][-1]).sum()
        best = np.argsort(-chances)[:3]
        tokens, ours = zip(*seen.top_tokens(3)[text], strict=True)
        assert list(tokens) == model.tokenizer.pieces(best)
        np.testing.assert_allclose(ours, chances[best], rtol=1e-4)
    assert seen.mask.tolist() == [[True] * 7, [True] * 5 + [False] * 2]


def test_a_part_can_be_read_from_a_whole_that_was_cached(pair_of):
    model, _ = pair_of("llama")
    names = [name for name in PARTS if ":" not in name] + ["a*.pattern@-1", "a*.h1.z", "m*.n3@0"]
    whole, parts = forward(model, TEXTS, cache=WHOLE), forward(model, TEXTS, cache=names)
    for name in names:
        np.testing.assert_allclose(whole[name], parts[name], atol=1e-5, err_msg=name, strict=True)
    with pytest.raises(InputError, match=r"m1.n8@-1 was not cached.*Did you mean m1.n7@-1"):
        parts["m1.n8@-1"]


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_one_query_heads_keys_and_values_are_its_own(pair_of, family):
    def change(site, x):
        if site in ("a0.k", "a1.v"):
            x[:, :, 1] += 1

    model, reference = pair_of(family)
    edit = dict.fromkeys(("a0.h1.k", "a1.h1.v"), lambda x: x + 1)
    seen = forward(model, TEXTS[0], cache="a0.h*.k", edit=edit)
    theirs = run_hooked(ungrouped(reference), TEXTS[0], change)
    assert_padded_equal(seen.logits[0], theirs["logits"][-1], "logits")
    assert_padded_equal(seen["a0.h*.k"][0], theirs["a0.k"], "keys")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": "a1.h2.patern@-1"}, "nearest are a1.h2.pattern@-1"),
        ({"cache": "blocks.1.hook_resid_pre"}, "nearest are resid.1"),
        ({"edit": {"mlp1": 0}}, "nearest are m1"),
        ({"cache": "a2.h1"}, "layers are 0 to 1. The nearest is a1.h1"),
        ({"cache": "a0.kv2.k"}, "kv heads are 0 to 1"),
        ({"cache": "m0.n24"}, "neurons are 0 to 23"),
        ({"cache": "m0@5"}, "no position of text 2 of 2, whose positions are 0 to 4"),
        ({"edit": {"m0@-6": 0}}, "no position of text 2 of 2"),
        ({"cache": "m0@S2"}, "no position after its @"),
        ({"cache": [3]}, "3 is not a name"),
        ({"edit": ["m0"]}, "give a dict"),
        ({"edit": {"m0@-1": lambda x: x[:, :3]}}, r"shape \(2, 3\), .* has shape \(2, 16\)"),
        ({"edit": {"m0": lambda x: None}}, "gave None"),
        ({"edit": {"m0": lambda x: x + np.ones(5)}}, r"failed on an array of shape \(2, 7, 16\)"),
        ({"edit": {"m0": np.tanh}}, "Use jax.numpy"),
    ],
)
def test_refusals_name_the_cause(pair_of, options, message):
    with pytest.raises(InputError, match=message):
        forward(pair_of("llama")[0], TEXTS, **options)


def test_a_batch_that_cannot_fit_is_refused(pair_of, monkeypatch):
    monkeypatch.setattr("circuitjax.passes.inside.run.total_memory", lambda: 10**7)
    with pytest.raises(InputError, match="40 x 200 tokens needs about"):
        forward(pair_of("llama")[0], [[1] * 200] * 40)


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_texts_whose_rows_are_packed_equal_hooks(pair_of, family):
    model, reference = pair_of(family)
    texts = [list(range(5, 30)), *TEXTS]
    assert len(Batch.of(texts, model.config).unpadded.cells) == 48
    seen = forward(model, texts, cache=WHOLE, edit=dict.fromkeys(PARTS, lambda x: 0.5 * x + 0.1))
    for text, ids in enumerate(texts):
        for name, value in run_hooked(reference, ids, change_parts).items():
            assert_padded_equal(np.asarray(seen[name])[text], value, name)
