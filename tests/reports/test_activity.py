"""What a run records of its parts for its page, and how tokens of any script read there."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch

import circuitjax
from circuitjax import InputError, InputWarning
from circuitjax.api import activity
from circuitjax.cli.main import main
from circuitjax.models import token_text
from circuitjax.models.tokenizer import byte_tokenizer
from circuitjax.reports import draw
from tests import tiny
from tests.features.plain import Sae

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")


@pytest.mark.parametrize("length", [5, 43])
def test_patterns_and_activations_are_those_of_hooks(pair_of, length):
    model, reference = pair_of("llama")
    ids, neurons = np.random.default_rng(0).integers(97, 123, length).tolist(), []
    hook = reference.model.layers[1].mlp.down_proj.register_forward_pre_hook(
        lambda _, given: neurons.append(given[0][0, :, 3].numpy())
    )
    with torch.no_grad():
        pattern = reference(torch.tensor([ids]), output_attentions=True).attentions[1][0, 2].numpy()
    hook.remove()
    found = activity.of_prompt(model, "", tuple(ids), ["a1.h2@END", "m1.n3", "m0", "m0->logits"])
    assert [*found["attention"], *found["activations"]] == ["a1.h2", "m1.n3"]
    start = max(0, length - 40)
    assert len(found["tokens"]) == len(found["attention"]["a1.h2"]) == length - start + bool(start)
    for query in start, length - 1:
        row = [
            *([pattern[query, :start].sum()] if start else []),
            *pattern[query, start : query + 1],
        ]
        np.testing.assert_allclose(found["attention"]["a1.h2"][query - length], row, atol=0.006)
    shown = found["activations"]["m1.n3"][start - length :]
    np.testing.assert_allclose(shown, neurons[0][start:], rtol=0.01, atol=1e-6)


@pytest.mark.accept("poor_dictionary")
def test_a_features_activations_are_recorded_on_both_prompts(pair_of, tmp_path):
    model, sae = pair_of("llama")[0], Sae.exact("m0", pair_of("llama")[0].config.d_model)
    sae.save(tmp_path / "sae")
    (tmp_path / "pairs.csv").write_text("clean,corrupted,correct,incorrect\nRed,Rod, c, d\n")
    flags = [f"--dictionary={tmp_path}/sae", f"--data={tmp_path}/pairs.csv", "--level=feature"]
    main(["attribute", f"--model={model.name}", *flags, f"--out={tmp_path}/run"])
    (name,) = circuitjax.Scores.load(tmp_path / "run").top(1)
    for text, prompt in zip(["Red", "Rod"], activity.read(tmp_path / "run")[0], strict=True):
        seen = circuitjax.forward(model, text, cache=name, dictionary=tmp_path / "sae")
        assert prompt["tokens"] == seen.tokens[0]
        np.testing.assert_allclose(prompt["activations"][name], seen[name][0], rtol=0.01)


def test_an_edited_model_is_recorded_and_a_lost_record_is_made_again(pair_of, tmp_path):
    model = pair_of("llama")[0]
    (tmp_path / "pairs.csv").write_text("clean,corrupted,correct,incorrect\nRed,Rod, c, d\n")
    (tmp_path / "edit.py").write_text("EDIT = {'a1.h0.q': lambda x: 0 * x}")
    flags = [f"--data={tmp_path}/pairs.csv", f"--edit={tmp_path}/edit.py:EDIT"]
    for _ in range(2):
        main(["attribute", f"--model={model.name}", *flags, f"--out={tmp_path}/run"])
        clean, _ = activity.read(tmp_path / "run")[0]
        even = 1 / len(clean["tokens"])  # A head whose query is 0 attends to all tokens alike.
        np.testing.assert_allclose(clean["attention"]["a1.h0"][-1], even, atol=0.006)
        (tmp_path / "run" / activity.ACTIVITY).unlink()


def test_a_token_reads_as_its_characters_or_else_as_its_bytes():
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("ש 東")
    assert token_text.in_context(tokenizer, tokens) == [*"שש 東東東"]
    assert token_text.in_context(tokenizer, tokens[:-1]) == [*"שש ", r"\xe6", r"\x9d"]
    assert token_text.alone(tokenizer, tokens[2:]) == [" ", r"\xe6", r"\x9d", r"\xb1"]


@pytest.mark.parametrize("sites", ["m0.neurons,m1.neurons", "resid.1"])
def test_a_survey_has_a_page_and_gives_a_graph_its_top_examples(pair_of, tmp_path, sites):
    model, texts = pair_of("llama")[0], ["--text=<b>old", "--text=Red fox"]
    main(["survey", f"--model={model.name}", *texts, f"--sites={sites}", f"--out={tmp_path}/s"])
    found, page = (
        circuitjax.Survey.load(tmp_path / "s"),
        (tmp_path / "s/report.html").read_text("utf-8"),
    )
    assert f"The loss is {found.loss:.4f} nats" in page and "<b>old" not in page
    if "neurons" in sites:
        (name,) = circuitjax.explain(model, "abc", top_n=9, out=tmp_path / "run")[0].top(1)
        page = draw.write_report(tmp_path / "run", tmp_path / "s").read_text("utf-8")
        (graph,) = json.loads(re.search('id="graphs"[^>]*>(.*?)</script>', page)[1])
        top = found.top(neuron := name.partition("@")[0])
        assert graph["examples"][neuron] == top[["activation", "context"]].to_numpy().tolist()


def test_a_graph_and_scores_by_position_name_the_characters_of_their_tokens():
    model = tiny.model("llama")
    assert circuitjax.explain(model, "a東", top_n=5)[0].tokens[-4:].tolist() == [*"a東東東"]
    pair = {"clean": "東a", "corrupted": "東b", "correct": " c", "incorrect": " d"}
    scores = circuitjax.attribute(model, circuitjax.load_task(model, [pair]), by="position")
    assert "東東東a" in "".join(scores.span_texts)


def test_a_survey_that_does_not_fit_the_page_is_named(tmp_path):
    circuitjax.explain(tiny.model("gpt2"), "abc", top_n=9, out=tmp_path / "run")
    with pytest.raises(InputError, match=r"Cannot read .*top\.csv"):
        draw.write_report(tmp_path / "run", tmp_path)
    table = pd.DataFrame({"part": ["m9.n9"], "activation": 1.0, "context": "a"})
    table.drop(columns="context").to_csv(tmp_path / "top.csv")
    with pytest.raises(InputError, match="it lacks context"):
        draw.write_report(tmp_path / "run", tmp_path)
    table.to_csv(tmp_path / "top.csv")
    with pytest.warns(InputWarning, match="no example of a neuron or feature on this page"):
        draw.write_report(tmp_path / "run", tmp_path)
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    manifest["settings"]["model_commit"] = "other"
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="surveyed other weights"):
        draw.write_report(tmp_path / "run", tmp_path)
