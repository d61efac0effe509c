"""The examples, with few prompts."""

import re

import pytest

import circuitjax
from examples import direction, factual_recall, ioi_circuit, subspace, train_dictionaries
from tests import tiny

pytestmark = pytest.mark.accept("poor_dictionary")


def test_the_ioi_heads_act_where_the_paper_says_and_recover_most_of_the_behaviour(capsys):
    ioi_circuit.main(num_examples=16)
    printed = capsys.readouterr().out
    for role, (span, _) in ioi_circuit.ROLES.items():
        assert f"{role} heads act at {span}:" in printed
    assert 60 < int(re.search(r"recover (\d+)%", printed)[1]) < 130


def test_a_fact_moves_from_the_subject_to_the_last_token():
    stream = factual_recall.main(circuitjax.Method())
    assert stream[1].idxmin() == "subject" and stream[11].idxmin() == "END"


def test_the_trained_subspace_brings_the_corrupted_answer_on_held_out_pairs():
    before, after = subspace.main(epochs=1)
    assert after < 0.9 * before


def test_a_few_edges_write_the_direction_of_sentiment():
    circuit = direction.main().summary["circuit"]
    assert circuit["faithfulness"] > 0.3 > 0.05 > circuit["random_faithfulness"]


def test_the_trained_dictionaries_load_and_reconstruct_other_prompts(tmp_path):
    model = tiny.save(tiny.hugging_face("gpt2"), tmp_path / "model")
    train_dictionaries.main(tmp_path / "saes", str(model), count=8, size=64, k=8, steps=200)
    task = circuitjax.load_task(model, "ioi", num_examples=4)
    scores = circuitjax.attribute(model, task, level="feature", dictionary=tmp_path / "saes")
    assert [record.site for record in scores.dictionaries] == ["m0", "m1"]
    assert scores.variance_explained.min() > 0.8 and scores.active_features.max() <= 8


def test_the_trained_transcoders_load_and_predict_other_prompts(tmp_path):
    model, sizes = tiny.save(tiny.hugging_face("gpt2"), tmp_path / "model"), {"size": 64, "k": 8}
    train_dictionaries.main(tmp_path / "set", str(model), 8, **sizes, steps=200, transcoders=True)
    task = circuitjax.load_task(model, "ioi", num_examples=4)
    scores = circuitjax.attribute(model, task, level="feature", dictionary=tmp_path / "set")
    assert scores.variance_explained.min() > 0.5 and scores.active_features.tolist() == [8, 8]
