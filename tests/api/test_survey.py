"""`survey`, against hooks on one text at a time."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import circuitjax
from circuitjax import Circuit, InputError, InputWarning
from circuitjax.api import survey
from circuitjax.passes import corpus
from circuitjax.runs import checkpoints
from circuitjax.tasks import corpus as files
from tests import hook_patching, tiny
from tests.features.plain import Sae

RNG = np.random.default_rng(0)
TEXTS = [RNG.integers(0, 256, size).tolist() for size in (*RNG.integers(1, 40, 30), 128)]
LINES = ["".join(RNG.choice([*"abcdefg"], size)) for size in RNG.integers(2, 60, 40)]


def loss_of(runs, texts):
    pairs = zip(runs, texts, strict=True)
    losses = [-x["logits"][0].log_softmax(-1)[range(len(ids) - 1), ids[1:]] for x, ids in pairs]
    return torch.cat(losses).mean().item()


@pytest.mark.oracle
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_it_matches_hooks(pair_of, family):
    model, reference = pair_of(family)
    sites = ["m1.neurons", "a0.z", "resid.*", "m0.n3", "a1.h2"]
    found = circuitjax.survey(model, iter(TEXTS), sites=sites, top_n=5, batch_size=2)
    runs = [hook_patching.run(reference, ids) for ids in TEXTS]
    assert found.loss == pytest.approx(loss_of(runs, TEXTS), abs=1e-4)
    assert (found.num_texts, found.num_tokens) == (31, sum(map(len, TEXTS)) - 31)

    def site(name):
        return [x[name][0].detach().numpy() for x in runs]

    wanted = {name: site(name) for name in sites[:2]}
    wanted["resid.*"] = [
        np.stack(x, 1) for x in zip(*(site(f"resid.{i}") for i in range(3)), strict=True)
    ]
    wanted |= {
        "m0.n3": [x[:, 3] for x in site("m0.neurons")],
        "a1.h2": [x[:, 2] for x in site("a1.h*")],
    }
    for name, each in wanted.items():
        later = np.concatenate([x[1:] for x in each])
        np.testing.assert_allclose(found.mean[name], later.mean(0), atol=1e-4)
        np.testing.assert_allclose(found.first[name], np.mean([x[0] for x in each], 0), atol=1e-4)
        if name.startswith("m"):
            np.testing.assert_allclose(found.firing[name], (later > 0).mean(0), atol=2e-3)
    for name, each in (
        ("m1.n7", [x[:, 7] for x in wanted["m1.neurons"]]),
        ("m0.n3", wanted["m0.n3"]),
    ):
        best = [(x[1:].max(), i, 1 + x[1:].argmax()) for i, x in enumerate(each) if len(x) > 1]
        values, texts, positions = zip(*sorted(best, reverse=True)[:5], strict=True)
        top = found.top(name)
        assert (tuple(top.text), tuple(top.position)) == (texts, positions)
        np.testing.assert_allclose(top.activation, values, atol=1e-4)
        assert top.context[0] == model.tokenizer.decode(TEXTS[texts[0]][: positions[0] + 1][-16:])
    with pytest.raises(InputError, match="a feature or an expert of this survey"):
        found.top("m0.n4")


@pytest.mark.oracle
def test_the_loss_without_some_parts(pair_of):
    model, reference = pair_of("gpt_neox")
    circuit = Circuit.from_names(model, ["a0.h1", "m1"]).complement()
    zeros = dict.fromkeys(hook_patching.nodes(reference), 0)

    def change(name, x, spans):
        return torch.cat([x[:, :1], 2 * x[:, 1:]], 1) if name == "m0" else x

    runs = [hook_patching.masked(reference, ids, circuit.kept, zeros, change) for ids in TEXTS]
    found = circuitjax.survey(model, TEXTS, circuit=circuit, edit={"m0@1:": lambda x: 2 * x})
    assert found.loss == pytest.approx(loss_of(runs, TEXTS), abs=1e-4)
    edges, means = (
        Circuit.from_names(model, "m0->logits").complement(),
        circuitjax.survey(model, TEXTS),
    )
    how = {"circuit": edges, "ablation": means}
    logits = circuitjax.forward(model, TEXTS[-1], cache="logits", **how)["logits"]
    wanted = loss_of([{"logits": torch.tensor(np.array(logits))}], TEXTS[-1:])
    assert circuitjax.survey(model, TEXTS[-1:], **how).loss == pytest.approx(wanted, abs=1e-4)


@pytest.mark.accept("poor_dictionary")
def test_features_and_texts_in_pieces(tmp_path):
    model, texts = tiny.model("gpt_neox"), [TEXTS[-1][:20], [], TEXTS[-1][20:30]]
    Sae.random("m1", 16).save(tmp_path)
    with pytest.warns(InputWarning, match="over 10 tokens were cut, into 1 more"):
        found = circuitjax.survey(model, texts, sites="m1.f*", dictionary=tmp_path, max_tokens=10)
    pieces = np.reshape(TEXTS[-1][:30], (3, 10))
    features = np.array(
        circuitjax.forward(model, pieces, cache="m1.f*", dictionary=tmp_path)["m1.f*"]
    )
    np.testing.assert_allclose(found.mean["m1.f*"], features[:, 1:].mean((0, 1)), atol=1e-4)
    features[:, 0] = 0
    for unit, each in enumerate(features.reshape(30, -1).T):
        best = [
            (x.max(), text, x.argmax()) for text, x in ((0, each[:20]), (2, each[20:])) if x.any()
        ]
        top = found.top(f"m1.f{unit}")
        assert [*zip(top.text, top.position, strict=True)] == [
            x[1:] for x in sorted(best, reverse=True)
        ]


def test_each_piece_of_a_long_text_starts_with_its_bos():
    model, ids = tiny.model("gpt_neox"), TEXTS[-1][:18]
    with pytest.warns(InputWarning, match="were cut"):
        found = circuitjax.survey(model, [[256, *ids]], sites="m1.n0", max_tokens=10)
    apart = circuitjax.survey(model, [[256, *ids[:9]], [256, *ids[9:]]], sites="m1.n0")
    assert found.num_tokens == 18 and found.loss == pytest.approx(apart.loss)
    best = apart.top("m1.n0").iloc[0]
    assert found.top("m1.n0").position.tolist() == [9 * best.text + best.position]


def test_a_stopped_survey_carries_on_and_its_folder_is_an_ablation(tmp_path, monkeypatch):
    model, how = tiny.model("gpt_neox"), {"sites": ["m1.neurons"], "batch_size": 1}
    monkeypatch.setattr(survey, "_WINDOW_BATCHES", 3)
    monkeypatch.setattr(checkpoints, "SAVE_EVERY_S", 0)
    kernel, calls = corpus.summarise, []

    def counted(*arguments, **options):
        calls.append(None)
        if len(calls) == stop:
            raise KeyboardInterrupt
        return kernel(*arguments, **options)

    monkeypatch.setattr(corpus, "summarise", counted)
    stop = 0
    whole = circuitjax.survey(model, LINES, **how)
    total, stop = len(calls), len(calls) + 8
    with pytest.raises(KeyboardInterrupt):
        circuitjax.survey(model, LINES, out=tmp_path, **how)
    before = len(calls)
    circuitjax.survey(model, LINES, out=tmp_path, **how | {"batch_size": 2})  # It packs otherwise.
    assert len(calls) - before < total - 4
    found = circuitjax.Survey.load(tmp_path)
    assert found.loss == pytest.approx(whole.loss) and found.num_texts == 40
    pd.testing.assert_frame_equal(found.to_frame(), whole.to_frame(), check_dtype=False)

    task, keep = tiny.task(), np.arange(10) % 2
    by_folder = circuitjax.ablate(model, task, keep, ablation=str(tmp_path)).metric
    by_object = circuitjax.ablate(model, task, keep, ablation=whole).metric
    np.testing.assert_allclose(by_folder, by_object, atol=1e-5)
    with pytest.raises(InputError, match="other settings: texts"):
        circuitjax.survey(model, LINES[1:], out=tmp_path, **how)
    with pytest.raises(InputError, match="its means are not those"):
        circuitjax.ablate(tiny.model("gpt_neox", seed=1), task, keep, ablation=whole)


@pytest.mark.parametrize("whole_bytes", [0, 2**20])
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.csv", "a.txt", "a.csv.gz"])
def test_small_and_large_files_give_the_same_texts(tmp_path, monkeypatch, name, whole_bytes):
    monkeypatch.setattr(files, "_WHOLE_BYTES", whole_bytes)
    texts, path = ['He said "007", twice', "NA", " caf\u00e9"], tmp_path / name
    frame = pd.DataFrame({"id": [1, 2, 3], "Text": texts})
    writers = {
        "parquet": frame.to_parquet,
        "jsonl": lambda x: x.write_text("".join(json.dumps({"text": t}) + "\n" for t in texts)),
        "csv": lambda x: frame.to_csv(x, index=False),
        "txt": lambda x: x.write_bytes("\r\n".join(texts).encode("utf-8-sig")),
    }
    writers[name.split(".")[1]](path)
    assert list(files.corpus_of(str(path))) == texts


@pytest.mark.parametrize(
    "texts, how, message",
    [
        ([[1], ""], {}, "No text has two tokens"),
        ("my data/missing.jsonl.gz", {}, "No such file"),
        (["a.txt", "b.txt"], {}, "These texts are paths"),
        (["ab\ud800"], {}, "Text 1: .* surrogates"),
        ([[1, 2], [1, 999]], {}, "Text 2: 999 is not a token id"),
        (LINES, {"sites": "m0@-1"}, "has no @"),
        (iter(LINES), {"out": "unused"}, "give a file or a list"),
    ],
)
def test_refusals(texts, how, message):
    with pytest.raises(InputError, match=message):
        circuitjax.survey(tiny.model("gpt_neox"), texts, **how)
