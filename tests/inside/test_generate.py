"""`generate` against Hugging Face's own, and against whole passes with no key-value cache."""

import dataclasses
import json

import numpy as np
import pytest
import torch
import transformers

from circuitjax import InputError, forward, generate
from tests import tiny
from tests.inside.hooks import run_hooked, ungrouped

TEXTS = [[5, 9, 200, 31, 7, 64], [17, 3]]


def greedy(reference, ids, count, **options):
    tokens = reference.generate(torch.tensor([ids]), max_new_tokens=count, **options)
    return tokens[0, len(ids) :].tolist()


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiny.CORE)
def test_greedy_tokens_are_those_of_transformers(pair_of, family):
    model, reference = pair_of(family)
    ours = generate(model, TEXTS, 12, return_ids=True)
    assert ours == [greedy(reference, ids, 12) for ids in TEXTS]


def test_greedy_text_of_gpt2(gpt2):
    """The texts are from transformers' `generate`."""
    ours = generate(gpt2, ["The capital of France is", "Hello"], 8)
    assert ours == [" the capital of the French Republic, and", ", I'm sorry, but I'm"]


@pytest.mark.filterwarnings("error::circuitjax.errors.InputWarning")
def test_edits_follow_their_positions(pair_of, record):
    model, reference = pair_of("gemma2")
    vector, reference = np.linspace(-3, 3, 16, dtype=np.float32), ungrouped(reference)
    edit = {
        "resid.1@-1": lambda x: x + vector,
        "resid.0@4": lambda x: x - vector,
        "m0@-1:": lambda x: -2 * x,
        "m1@prompt": 0,
        "a0.h1.v@6:": lambda x: 5 * x,
        "a1.h2.pattern": lambda x: x.at[..., 0].set(0),
    }
    ours = generate(tiny.retuned(model, record), TEXTS, 8, edit=edit, return_ids=True)
    for prompt, new in zip(TEXTS, ours, strict=True):

        def change(site, x, n=len(prompt)):  # noqa: B008
            if site == "resid.1":
                x[:, n - 1] += torch.tensor(vector)
            elif site == "resid.0":
                x[:, 4] -= torch.tensor(vector)
            elif site == "m0":
                x[:, n - 1 :] *= -2
            elif site == "m1":
                x[:, :n] = 0
            elif site == "a0.v":
                x[:, 6:, 1] *= 5
            elif site == "a1.pattern":
                x[:, 2, :, 0] = 0

        logits = run_hooked(reference, prompt + new[:-1], change)["logits"]
        assert new == logits[len(prompt) - 1 :].argmax(-1).tolist()
        assert new != greedy(reference, prompt, 8)


def test_each_text_stops_at_an_end_token(pair_of, tmp_path):
    model, reference = pair_of("llama")
    ends = [256, greedy(reference, TEXTS[0], 12)[3]]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    model = dataclasses.replace(model, folder=tmp_path)
    theirs = [greedy(reference, ids, 12, eos_token_id=ends) for ids in TEXTS]
    assert len(theirs[0]) < len(theirs[1])
    assert generate(model, TEXTS, 12, return_ids=True) == theirs
    assert generate(model, TEXTS, 12)[0] == model.tokenizer.decode(theirs[0][:-1])


@pytest.mark.parametrize(
    "options", [{"temperature": 0.3}, {"top_k": 4}, {"temperature": 0.5, "top_k": 30, "top_p": 0.6}]
)
def test_samples_have_the_probabilities_of_transformers(pair_of, options):
    model, count = pair_of("llama")[0], 1000
    scores = torch.tensor(np.asarray(forward(model, TEXTS[1]).logits))
    scores = scores / options.get("temperature", 1)
    scores = transformers.TopKLogitsWarper(options.get("top_k", tiny.VOCAB))(None, scores)
    scores = transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, scores)
    chances = scores[0].softmax(-1).numpy()

    def draw(seed):
        return generate(model, [TEXTS[1]] * count, 1, return_ids=True, seed=seed, **options)

    counts = np.bincount(np.ravel(drawn := draw(0)), minlength=tiny.VOCAB)
    assert not counts[chances == 0].any()
    assert (np.abs(counts - count * chances) <= 4 * np.sqrt(count * chances) + 2).all()
    assert drawn == draw(0) != draw(1)


def test_an_edit_that_would_count_tokens_yet_to_come_is_refused(pair_of):
    with pytest.raises(InputError, match="gives other logits"):
        generate(pair_of("llama")[0], [[1]], 3, edit={"a0.pattern": lambda x: x / x.shape[-1]})


def test_each_step_draws_afresh(pair_of):
    flat = {"logits": 0}
    new = generate(pair_of("llama")[0], [[1]], 8, edit=flat, temperature=1, return_ids=True)[0]
    assert len(set(new)) > 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 252}, "context of 256. Use max_new_tokens=251"),
        ({"max_new_tokens": 0}, "use 1 or more"),
        ({"temperature": -1}, "temperature is -1"),
        ({"top_p": 0}, "top_p is 0"),
        ({"top_k": 0}, "top_k is 0"),
        ({"edit": {"m0": np.ones((6, 16))}}, "for a generated token, which @prompt"),
        ({"edit": {"m0": np.nan}}, "logits of new token 1 are NaN"),
    ],
)
def test_refusals_name_the_cause(pair_of, options, message):
    with pytest.raises(InputError, match=message):
        generate(pair_of("llama")[0], TEXTS[:1], **options)
