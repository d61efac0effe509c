"""The logit lens, direct logit attribution and the figures."""

import io

import numpy as np
import pytest
import torch

from circuitjax import InputError, direct_logit_attribution, forward, logit_lens
from tests import tiny
from tests.inside.hooks import final_norm, run_hooked

TEXTS = [[5, 9, 200, 31], [17, 3]]


def labels(figure):
    figure.savefig(io.BytesIO(), format="png")
    return [[each.get_text() for each in panel.get_xticklabels()] for panel in figure.axes]


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_lens_is_the_models_own_head_on_each_stream(pair_of, family):
    model, reference = pair_of(family)
    frame = logit_lens(model, TEXTS, [7, 8]).to_frame()
    assert len(frame) == 3 * (4 + 2)
    sites = [run_hooked(reference, ids) for ids in TEXTS]
    for row in frame.itertuples():
        resid = torch.tensor(sites[row.text][f"resid.{row.layer}"][row.position])
        logits = reference.lm_head(final_norm(reference)(resid)).detach()
        logits = 3 * torch.tanh(logits / 3) if family == "gemma2" else logits
        chances, target = logits.softmax(-1), 7 + row.text
        rank = 1 + logits.argsort(descending=True).tolist().index(target)
        assert (row.top_id, row.target_rank) == (logits.argmax(), rank)
        ours = row.top_probability, row.target_logit, row.target_probability
        np.testing.assert_allclose(ours, [chances.max(), logits[target], chances[target]], 1e-3)
    last = logit_lens(model, TEXTS, position=-1).to_frame().query("layer == 2")
    assert (last["position"].tolist(), last["target_rank"].tolist()) == ([3, 1], [1, 1])


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiny.CORE)
def test_direct_attributions_add_up_and_equal_hooks(pair_of, family):
    model, reference = pair_of(family)
    # The least likely tokens, since the difference of two close logits is mostly rounding.
    others = [int(run_hooked(reference, ids)["logits"][-1, 9:256].argmin()) + 9 for ids in TEXTS]
    found = direct_logit_attribution(model, TEXTS, [7, 8], others)
    for text, ids in enumerate(TEXTS):
        sites = {name: x[-1] for name, x in run_hooked(reference, ids).items()}
        difference = sites["logits"][7 + text] - sites["logits"][others[text]]
        np.testing.assert_allclose([found.values[text].sum(), found.total[text]], difference, 1e-4)

        # The norm with its scale held is linear, so a part's share is what its removal takes.
        final, norm = sites["resid.2"], final_norm(reference)
        is_centred, gain = "gpt" in family, norm.weight.detach().numpy() + ("gemma" in family)
        scale = np.sqrt(np.mean((final - is_centred * final.mean()) ** 2) + model.config.norm_eps)
        rows = reference.lm_head.weight.detach().numpy()

        direction = gain / scale * (rows[7 + text] - rows[others[text]])

        def share(x, direction=direction, centre=is_centred):
            return pytest.approx((x - centre * x.mean()) @ direction, abs=1e-4)

        assert found["input"][text] == share(sites["resid.0"])
        assert found["m0"][text] == share(sites["m0"])
        layer = [found[name][text] for name in found.names if name.startswith("a1.")]
        assert sum(layer) == share(sites["a1"])
        factor = 1  # What an output norm multiplies each feature of the heads' sum by.
        if model.config.output_norms:
            bias = reference.model.layers[1].self_attn.o_proj.bias
            factor = sites["a1"] / (
                sites["a1.h*"].sum(0) + (0 if bias is None else bias.data.numpy())
            )
        assert found["a1.h2"][text] == share(factor * sites["a1.h*"][2])


def test_neurons_share_their_mlps_attribution(pair_of):
    model, reference = pair_of("llama")
    nodes, neurons = (
        direct_logit_attribution(model, TEXTS, level=x, centre=False) for x in ("node", "neuron")
    )
    sites = run_hooked(reference, TEXTS[0])
    np.testing.assert_allclose(neurons.values.sum(1)[0], sites["logits"][-1].max(), rtol=1e-4)
    frame = neurons.to_frame()
    summed = frame[frame["name"].str.startswith("m1.")].groupby("text")["attribution"].sum()
    np.testing.assert_allclose(summed, nodes["m1"], atol=1e-5)
    down = reference.model.layers[1].mlp.down_proj.weight.data.numpy()
    row = (
        reference.lm_head.weight.data[sites["logits"][-1].argmax()]
        * reference.model.norm.weight.data
    )
    scale = np.sqrt(np.mean(sites["resid.2"][-1] ** 2) + model.config.norm_eps)
    expected = sites["m1.neurons"][-1, 5] * down[:, 5] @ row.numpy() / scale
    assert neurons["m1.n5"][0] == pytest.approx(expected, abs=1e-5)


def test_a_centred_logit_is_the_mean_of_its_differences(pair_of):
    model = pair_of("gemma2")[0]
    centred = direct_logit_attribution(model, TEXTS[0], 0)
    others = list(range(1, tiny.VOCAB))
    each = direct_logit_attribution(model, [TEXTS[0]] * len(others), 0, others)
    np.testing.assert_allclose(centred.values[0], each.values.sum(0) / tiny.VOCAB, atol=1e-5)
    np.testing.assert_allclose(centred.total, each.total.sum() / tiny.VOCAB, atol=1e-5)


@pytest.mark.filterwarnings("error:Glyph")
def test_figures_show_tokens_as_text(pair_of):
    model, texts = pair_of("llama")[0], ["$ \n$", "ab"]
    shown = ["\\$", "\N{MIDDLE DOT}", "\\n", "\\$"]
    seen = forward(model, texts, cache="a*.pattern")
    figure = seen.plot_attention("a1.h2")
    assert labels(figure)[0] == shown
    short = seen.plot_attention("a1", text=1)
    np.testing.assert_array_equal(
        short.axes[2].images[0].get_array(), seen["a1.pattern"][1, 2, :2, :2]
    )
    assert [each.split("\n")[0] for each in labels(logit_lens(model, texts).plot())[0]] == shown
    found = direct_logit_attribution(model, texts, "<", "$")
    figure = found.plot(1)
    assert labels(figure)[0] == ["0", "1", "2", "3", "MLP"]
    cells = figure.axes[0].images[0].get_array()
    assert (cells[1, 2], cells[0, 4]) == (found["a1.h2"][1], found["m0"][1])
    assert "&lt;" in found._repr_html_()
    with pytest.raises(InputError, match="no pattern to draw"):
        forward(model, texts).plot_attention()


def test_targets_are_checked(gpt2):
    text = "The capital of France is"
    with pytest.raises(InputError, match=r"must be one token, and ' New York' is 2"):
        logit_lens(gpt2, text, " New York")
    with pytest.raises(InputError, match="2 tokens for 1 text"):
        direct_logit_attribution(gpt2, text, [" Paris", " Rome"])
    with pytest.raises(InputError, match=r"probably mean ' Paris'.*\n.*--accept=spacing"):
        direct_logit_attribution(gpt2, text, "Paris")
    assert direct_logit_attribution(gpt2, text, "Paris", accept="spacing").targets == ("Paris",)


def test_logits_that_are_nan_give_no_ranks(pair_of):
    model, edit = pair_of("llama")[0], {"m1": lambda x: x**0.5}
    with pytest.raises(InputError, match="NaN or infinite"):
        logit_lens(model, TEXTS, edit=edit)
    with pytest.raises(InputError, match="NaN or infinite"):
        forward(model, TEXTS, edit=edit).top_tokens()
