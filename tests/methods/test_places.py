"""Scores by position and by span, on pairs of any lengths, against hooks and brute force."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest

import circuitjax
from circuitjax import InputError, InputWarning, Method, attribute
from circuitjax.models.model import find_model
from circuitjax.results import spot_checks
from circuitjax.tasks.task import Example, Task
from tests import place_oracles, span_task, tiny

CARDS = Path(__file__).parents[2] / "models"
TASK = span_task.task()
PLACES = [*span_task.SPANS, "ANSWER"]


def both(family, folder):
    reference = tiny.hugging_face(family)
    model = circuitjax.load_model(tiny.save(reference, folder))
    return tiny.retuned(model, tiny.RECORDS[family]), reference.double()


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiny.CORE)
def test_parts_and_the_stream_match_hooks(family, tmp_path):
    model, reference = both(family, tmp_path)
    level, by = ("neuron", "position") if family in ("gpt2", "gemma2") else ("node", "span")
    found = attribute(model, TASK, level=level, by=by, per_example=True, method="eap")
    places = found.spans.tolist()
    assert places == (PLACES if by == "span" else [*map(str, range(-7, 0)), "ANSWER"])
    for name, kind in ("by_span", level), ("stream_by_span", "stream"):
        expected = np.array(
            [place_oracles.scores(reference, e, places, kind) for e in TASK.examples]
        )
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(getattr(found, f"per_example_{name}"), expected, atol=2e-4)
        np.testing.assert_allclose(getattr(found, name), expected.mean(0), atol=2e-4)


@pytest.mark.oracle
@pytest.mark.parametrize("family", tiny.CORE)
def test_edges_within_and_between_spans_match_brute_force(family):
    model = tiny.retuned(tiny.model(family), tiny.RECORDS[family])
    found = attribute(model, TASK, level="edge", by="span", per_example=True, method="eap")
    plain = [place_oracles.Edges(model, example) for example in TASK.examples]
    where = [place_oracles.at_places(each.example, PLACES, each.fed) for each in plain]
    rng = np.random.default_rng(0)
    for row, (each, here_PT) in enumerate(zip(plain, where, strict=True)):
        for place, edge in zip(range(5), rng.integers(len(found.names), size=5), strict=True):
            expected = each.edge_score(found.names[edge], here_PT[place])
            assert found.per_example_by_span[row, place, edge] == pytest.approx(expected, abs=1e-4)
    largest = 0
    routes = [(0, 1), (0, 3), (1, 2), (2, 1), (1, 3), (2, 2), (3, 4), (1, 4), (3, 0)]
    for (source, destination), kind in itertools.product(routes, range(3)):
        layer, head = rng.integers(2) if destination > 2 else 0, rng.integers(4)
        expected = np.mean(
            [
                each.link_score(layer, head, "qkv"[kind], here[source], here[destination])
                for each, here in zip(plain, where, strict=True)
            ]
        )
        name = f"a{layer}.h{head}<{'qkv'[kind]}>@{PLACES[source]}->{PLACES[destination]}"
        assert found[name] == pytest.approx(expected, abs=5e-5), name
        largest = max(largest, abs(expected))
    assert largest > 0.003


def test_a_saturated_softmax_is_recomputed_without_losing_digits():
    model = tiny.model("gpt2")
    model.transformer.blocks.q.weight[...] *= 40
    example = TASK.examples[0]
    found = attribute(
        model, dataclasses.replace(TASK, examples=(example,)), level="edge", method="eap", by="span"
    )
    plain, here_PT = (
        place_oracles.Edges(model, example),
        place_oracles.at_places(example, PLACES, ()),
    )
    q, k, _ = plain.qkv[0, 0]
    assert np.diff(np.sort(plain.model.layers[0].logits(q, k)[2:])[:, -2:]).max() > 20
    for source, head, kind in itertools.product(range(3), range(4), range(2)):
        expected = sum(plain.link_score(0, head, "qk"[kind], here_PT[source], t) for t in here_PT)
        scores = found.between_spans[source, :, 0, head, kind]
        assert scores.sum() == pytest.approx(expected, abs=2e-4, rel=1e-3)


@pytest.mark.parametrize(
    ("level", "method"),
    [
        ("neuron", Method("secant")),
        ("edge", Method("relp")),
        ("node", Method("eap_ig", ig_steps=2, ig_over="activations")),
        ("edge", Method("eap_ig", ig_steps=2, ig_over="activations")),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_gradient_methods_places_sum_to_its_whole_scores(level, method):
    model = tiny.model("llama")
    whole = attribute(model, TASK, level=level, method=method)
    placed = attribute(model, TASK, level=level, method=method, by="span", per_example=False)
    assert np.abs(whole.mean).max() > 0.01 and np.abs(placed.stream_by_span).max(0).all()
    assert placed.names.tolist() == whole.names.tolist() and placed.per_example is None
    np.testing.assert_allclose(placed.by_span.sum(0), whole.mean, atol=2e-5)
    np.testing.assert_allclose(placed.mean, whole.mean, atol=2e-5)
    np.testing.assert_allclose(placed.corrupted, whole.corrupted, atol=1e-5)


def test_a_heads_value_edges_from_a_span_sum_to_the_edges_into_its_values_there():
    # OLMo 2 has no input norm, so a value's change is linear in its edges'.
    model = tiny.model("olmo2")
    found = attribute(model, TASK, level="edge", method="eap", by="span")
    into_values = found.by_span[:, np.strings.endswith(found.names, "->a0.h2<v>")].sum(1)
    assert np.abs(into_values).max() > 0.01
    np.testing.assert_allclose(found.between_spans[:, :, 0, 2, 2].sum(1), into_values, atol=1e-5)


@pytest.mark.oracle
@pytest.mark.parametrize(("family", "level"), [("gpt2", "node"), ("gemma2", "neuron")])
def test_exact_patching_matches_hooks(family, level, tmp_path):
    model, reference = both(family, tmp_path)
    method = Method("exact", top_n=4)
    found = attribute(model, TASK, level=level, method=method, by="span", per_example=True)
    names = attribute(model, TASK, level=level).names.tolist()
    for row, example in enumerate(TASK.examples):
        here_PT = place_oracles.at_places(example, PLACES, example.correct[:-1])

        def effect(kind, size, index, here_T, example=example):
            keep = np.ones((2, len(here_T), size), bool)
            keep[1, here_T, index] = False
            return np.diff([place_oracles.patched(reference, example, x, kind) for x in keep])[0]

        for column, index in enumerate(map(names.index, found.names)):
            expected = [effect(level, len(names), index, x) for x in (*here_PT, here_PT.any(0))]
            scores = *found.per_example_by_span[row, :, column], found.per_example[row, column]
            np.testing.assert_allclose(scores, expected, atol=1e-4)
        expected = [
            [effect("stream", 2, layer, here_T) for layer in range(2)] for here_T in here_PT
        ]
        np.testing.assert_allclose(found.per_example_stream_by_span[row], expected, atol=1e-4)
    assert np.abs(found.by_span.sum(0) - found.mean).max() > 1e-3


@pytest.mark.oracle
def test_exact_patching_of_edges_matches_the_plain_model():
    model = tiny.model("qwen3")
    found = attribute(model, TASK, level="edge", method=Method("exact", top_n=3), by="position")
    plain = [place_oracles.Edges(model, example) for example in TASK.examples]
    for (place, at), (column, name) in itertools.product(
        *map(enumerate, (found.spans, found.names))
    ):
        effects = []
        for each in plain:
            (here_T,) = place_oracles.at_places(each.example, [at], each.fed)
            share = {name: here_T[:, None]}
            effects.append(each.metric(lambda edge, s=share: s.get(edge, 0)) - each.metric())
        assert found.by_span[place, column] == pytest.approx(np.mean(effects), abs=1e-4)


def test_a_spot_check_gives_exact_patchings_values_and_warns_where_they_differ():
    model = tiny.model("gpt2")
    exact = attribute(model, TASK, method="exact", by="span")
    with pytest.warns(InputWarning, match=r"off by more than a factor of 2.*The worst: \S+@"):
        found = attribute(model, TASK, by="span", spot_check=6, method="eap")
    assert found.checked[:6].tolist() == list(found.by_place().top(6))
    assert found.checked_is_top.tolist() == [True] * 6 + [False] * 6
    assert len(set(found.checked)) == 12
    np.testing.assert_allclose(found.checked_exact, [exact[n] for n in found.checked], atol=1e-5)
    estimates = np.array([found[name] for name in found.checked])
    near, opposite = (found.with_details(checked_exact=x * estimates) for x in (1.5, -1))
    assert spot_checks.concern(near, by_rank=False) is None
    assert "12 of 12" in spot_checks.concern(opposite, by_rank=False)


def test_a_spot_check_is_added_to_a_finished_run_and_then_stays(tmp_path, monkeypatch):
    model = tiny.model("gpt2")
    plain = attribute(model, TASK, by="span", out=tmp_path)
    monkeypatch.setattr("circuitjax.methods.eap.score_batch", None)
    for count in 2, None:
        found = attribute(model, TASK, by="span", out=tmp_path, spot_check=count)
        assert len(found.checked) == 4
        np.testing.assert_array_equal(found.per_example_by_span, plain.per_example_by_span)


def test_scores_by_place_are_looked_up_saved_and_listed(tmp_path):
    found = attribute(tiny.model("gpt2"), TASK, by="span", out=tmp_path)
    assert found["a1.h2@END"] == found.at("END")["a1.h2"] == found.by_span[3, 7] != 0
    assert found["resid.1@A"] == found.stream_by_span[1, 1] and "m0@B" in found
    assert "m0@C" not in found and "m7@B" not in found
    assert found.span_texts.tolist() == ["()", "*", "%&", "#", ""]
    with pytest.raises(InputError, match=r"no place 'ENDE' here\. Did you mean END"):
        found["m0@ENDE"]
    stored = np.load(tmp_path / "scores.npz")
    assert stored["per_example_by_span"].shape == (4, 5, 10) and stored["spans"].tolist() == PLACES
    np.testing.assert_allclose(stored["per_example"], stored["per_example_by_span"].sum(1))
    first = (tmp_path / "scores_by_place.csv").read_text().splitlines()[1]
    assert first.startswith(f"{next(iter(found.by_place().top(1)))},")
    with pytest.raises(InputError, match="by"):
        attribute(tiny.model("gpt2"), TASK, by="position", out=tmp_path)
    renamed = [dataclasses.replace(e, spans=("A", *e.spans[1:])) for e in TASK.examples]
    with pytest.raises(InputError, match="spans_digest"):
        task = dataclasses.replace(TASK, examples=tuple(renamed))
        attribute(tiny.model("gpt2"), task, by="span", out=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "token"}, "position"),
        ({"by": "span", "task": tiny.task()}, "needs named spans"),
        ({"by": "span", "method": "acdc"}, "acdc has no scores by position or span"),
        ({"method": "exact", "spot_check": 2}, "exact is not one"),
        ({"spot_check": -1}, "spot_check"),
    ],
)
def test_what_cannot_be_done_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        attribute(tiny.model("gpt2"), **{"task": TASK} | options)


def test_a_request_that_cannot_fit_is_refused_before_the_weights_are_read(tmp_path):
    model = find_model(str(CARDS / "llama-3.2-3b.toml"), config_only=True)
    task = tiny.task(count=2, lengths=(3000, 3000))
    with pytest.raises(InputError, match=r"edge scores at 3,000 places.*needs about"):
        attribute(model, task, level="edge", by="position", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["eap", "relp", "gim"])
def test_gpt2_matches_the_authors_programs(gpt2, data, method):
    stored = np.load(data / "backward_rules.npz")
    found = attribute(gpt2, reference_task(stored), method=method, by="position")
    tolerance = 1e-3 if method == "relp" else 2e-4
    np.testing.assert_allclose(found.per_example_by_span, stored[method], atol=tolerance)
    streams = found.per_example_stream_by_span
    np.testing.assert_allclose(streams, stored[f"{method}_stream"], atol=tolerance)


def test_relp_follows_exact_patching_of_gpt2s_mlps_where_eap_does_not(gpt2, data):
    stored = np.load(data / "backward_rules.npz")
    task = reference_task(stored)
    names = [f"m{layer}@{position}" for position in range(-5, 0) for layer in range(12)]
    keep = np.ones((61, 15, 156), bool)
    keep[np.arange(60), np.arange(10, 15).repeat(12), np.tile(np.arange(12, 156, 13), 5)] = False
    values = circuitjax.ablate(gpt2, task, keep, ablation="counterfactual", by="position").metric
    effects = values[:-1] - values[-1]
    np.testing.assert_allclose(effects.T.reshape(4, 5, 12), stored["exact_mlp"][:, 10:], atol=2e-4)
    relp, eap = (attribute(gpt2, task, method=m, by="position") for m in ("relp", "eap"))
    assert np.corrcoef([relp[name] for name in names], effects.mean(1))[0, 1] > 0.95
    assert np.corrcoef([eap[name] for name in names], effects.mean(1))[0, 1] < 0


def reference_task(stored):
    columns = ("clean_tokens", "corrupted_tokens", "correct_idx", "incorrect_idx")
    rows = zip(*(stored[name].tolist() for name in columns), strict=True)
    return Task("ioi", tuple(Example(tuple(a), tuple(b), (c,), (d,)) for a, b, c, d in rows))
