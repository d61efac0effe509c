import dataclasses
import functools
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import circuitjax
from circuitjax import InputError, Method, Scores
from circuitjax.hardware import tuning
from circuitjax.models import token_text
from circuitjax.runs.rows import SparseRows
from tests import span_task, tiny
from tests.features import plain
from tests.features.plain import Sae

pytestmark = [
    pytest.mark.filterwarnings("ignore::circuitjax.InputWarning"),
    pytest.mark.accept("poor_dictionary"),
]
TASK, CLOSE = span_task.task(), {"rtol": 1e-4, "atol": 2e-5}


def score(setup, task=TASK, model=None, **options):
    options.setdefault("dictionary", setup.folder)
    return circuitjax.attribute(
        model or setup.model, task, level="feature", progress=False, **options
    )


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2", "olmo2"])
def test_scores_equal_hooks_on_hugging_face_at_every_kind_of_site(setup_of, family):
    setup = setup_of(family)
    scores = score(setup, method="eap", by="span")
    assert scores.names.tolist() == [name for sae in setup.saes for name in sae.names]
    found_BPE, spans = scores.per_example_by_span.toarray(), scores.spans.tolist()
    for example, found_PE in zip(TASK.examples, found_BPE, strict=True):
        by_token = plain.scores_by_token(setup.reference, example, setup.saes)
        own = [*example.spans, "ANSWER"][: len(by_token)]
        expected = np.equal.outer(spans, own) @ by_token
        np.testing.assert_allclose(found_PE, expected, **CLOSE)
    assert np.abs(found_BPE).max() > 0.05
    np.testing.assert_allclose(scores.per_example.toarray(), found_BPE.sum(1), **CLOSE)
    np.testing.assert_allclose(scores.mean, found_BPE.sum(1).mean(0), **CLOSE)


@pytest.mark.oracle
def test_integrated_gradients_move_one_site_at_a_time(setup_of):
    setup, method = setup_of("gpt2"), Method("eap_ig", ig_steps=2, ig_over="activations")
    saes = [sae for sae in setup.saes if sae.site in ("a0.z", "m0", "resid.2")]
    found = score(setup, method=method, dictionary=[setup.folder / sae.site for sae in saes])
    expected = [
        np.mean([plain.scores_by_token(setup.reference, each, saes, x) for x in (1, 0.5)], 0).sum(0)
        for each in TASK.examples
    ]
    np.testing.assert_allclose(found.per_example.toarray(), expected, **CLOSE)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("method", "record"),
    [("secant", tuning.CPU), ("eap_ig", tuning.CPU), ("gim", tuning.ACCELERATOR)],
    ids=tiny.name_of,
)
def test_an_exact_dictionary_s_features_sum_to_the_node_s_score(tmp_path, method, record):
    model, task = tiny.retuned(tiny.model("gemma2"), record), tiny.task(7)
    for site, width in ("a0.z", 24), ("m0", 16), ("resid.1", 16):
        Sae.exact(site, width).save(tmp_path / site)
    how = {"method": method, "by": "position", "progress": False}
    nodes = circuitjax.attribute(model, task, **how)
    found = circuitjax.attribute(model, task, level="feature", dictionary=tmp_path, **how)
    z, mlp, stream = np.split(found.per_example_by_span.toarray(), [49, 82], axis=-1)
    expected = nodes.per_example_by_span
    np.testing.assert_allclose(z[..., :-1].sum(-1), expected[..., :4].sum(-1), **CLOSE)
    np.testing.assert_allclose(mlp[..., :-1].sum(-1), expected[..., 4], **CLOSE)
    np.testing.assert_allclose(stream.sum(-1), nodes.per_example_stream_by_span[..., 1], **CLOSE)
    np.testing.assert_allclose([x[..., -1] for x in (z, mlp, stream)], 0, atol=1e-5)
    np.testing.assert_allclose(found.stream_by_span, nodes.stream_by_span, **CLOSE)
    np.testing.assert_allclose(found.clean, nodes.clean, **CLOSE)
    np.testing.assert_allclose(found.variance_explained, 1, atol=1e-6)


def test_scores_are_sparse_in_memory_and_in_their_file(setup_of, tmp_path):
    setup, size = setup_of("gpt2"), 20_000
    sae = Sae.random("m0", 16, size, k=4).save(tmp_path / "wide")
    task = tiny.task(200, lengths=(5, 5))
    score(setup, tiny.task(2), dictionary=sae)  # Imports and reads what any run does.
    tracemalloc.start()
    scores = score(setup, task, dictionary=sae, by="position", out=tmp_path / "run", batch_size=4)
    peak, dense = tracemalloc.get_traced_memory()[1], 4 * 200 * 5 * size
    tracemalloc.stop()
    assert peak < dense / 2 and (tmp_path / "run/scores.npz").stat().st_size < dense / 20
    again = Scores.load(tmp_path / "run")
    assert again.dictionaries == scores.dictionaries and again.per_example.shape == (200, size + 1)
    assert 0 < again.per_example_by_span.nnz <= 200 * 5 * (2 * 4 + 1)
    top = next(iter(again.by_place().top(1)))
    part, place = top.split("@")
    column = again.at(place).per_example.tocsr()[:, [again.names.tolist().index(part)]]
    assert again[top] == pytest.approx(column.mean(), rel=1e-5)
    table = again.to_frame(per_example=True)
    assert table["score"][table["name"] == part].sum() / 200 == pytest.approx(again[part], rel=1e-4)


def test_rows_that_a_resumed_run_wrote_twice_count_once(tmp_path):
    rows, whole = SparseRows(tmp_path / "rows", (3, 4)), np.arange(12.0).reshape(3, 4)
    for indices in [2, 0], [0, 1]:
        rows.write(indices, sparse.csr_array(whole[indices]))
    again = SparseRows(tmp_path / "rows", (3, 4))
    assert again.is_resumed and not rows.is_resumed
    np.testing.assert_array_equal(again.whole().toarray(), whole)
    (tmp_path / "rows/0.npz").unlink()
    assert not SparseRows(tmp_path / "rows", (3, 4)).is_resumed


@pytest.mark.oracle
def test_top_features_come_with_the_tokens_that_they_fire_on_and_promote(setup_of):
    setup = setup_of("gemma2")
    scores, saes = score(setup), {sae.site: sae for sae in setup.saes}
    texts = [text for each in TASK.examples for text in (each.clean, each.corrupted)]
    seen = [plain.run(setup.reference, text, setup.saes)[1] for text in texts]
    layer = setup.reference.model.layers[0]
    pieces = functools.partial(token_text.alone, setup.model.tokenizer)
    unembedding = (
        setup.reference.lm_head.weight * (1 + setup.reference.model.norm.weight)
    ).detach()
    assert "a0.z" in {name.rpartition(".")[0] for name in scores.described}
    for index, name in enumerate(scores.described):
        site, _, number = name.rpartition(".f")
        firings = [
            (float(size), token)
            for text, sites in zip(texts, seen, strict=True)
            for token, size in list(
                zip(text, saes[site].split(sites[site].detach())[0][:, int(number)], strict=True)
            )[1:]
        ]
        assert scores.fires_on_activation[index, 0] == pytest.approx(max(firings)[0], abs=1e-4)
        assert scores.fires_on[index, 0] == pieces([max(firings)[1]])[0]
        row = saes[site].weights["W_dec"][int(number)]
        if site == "a0.z":
            gain = 1 + layer.post_attention_layernorm.weight.detach().numpy()
            row = layer.self_attn.o_proj.weight.detach().numpy() @ row * gain
        best = np.argsort(-(unembedding.numpy() @ row)[:257])[:5]
        assert scores.promotes[index].tolist() == pieces(best.tolist())


def test_what_features_cannot_do_is_refused(setup_of, tmp_path):
    setup = setup_of("gpt2")
    with pytest.raises(InputError, match="acdc has no scores of features"):
        score(setup, method="acdc")
    with pytest.raises(InputError, match="both --level=feature and --dictionary"):
        score(setup, dictionary=None)
    with pytest.raises(InputError, match="both --level=feature and --dictionary"):
        circuitjax.attribute(setup.model, TASK, dictionary=setup.folder)
    sae = Sae.random("m0", 16)
    scores = score(setup, dictionary=sae.save(tmp_path / "sae"), out=tmp_path / "run")
    with pytest.raises(InputError, match=r"The dictionaries have m0\.f0 to m0\.f11"):
        scores["m0.f12"]
    with pytest.raises(InputError, match=r"dictionaries\.m0\.digest was"):
        other = dataclasses.replace(sae, k=2).save(tmp_path / "other")
        score(setup, dictionary=other, out=tmp_path / "run")
