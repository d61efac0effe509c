import itertools

import numpy as np
import pandas as pd
import pytest

import circuitjax
from circuitjax.cli import binary
from circuitjax.memory.edges import MemoryEdges
from circuitjax.runs.folder import digest
from experiments import compare_methods
from tests import tiny

WORDS = {"mine": ["abca", "bdeb", "cfgc"], "yours": ["abda", "=deb", "CFGC"]}


def test_both_tables_follow_from_the_circuits(tmp_path, monkeypatch):
    model = circuitjax.load_model(
        tiny.save(tiny.hugging_face("gpt2", layers=3), tmp_path / "model")
    )
    for name, words in WORDS.items():
        pd.DataFrame({"original": words, "background": "qqqq", "self": "zzzz"}).to_csv(
            tmp_path / f"{name}.csv"
        )
    pairs = {
        "clean": WORDS["mine"],
        "corrupted": ["xbca", "bxeb", "cfxc"],
        "correct": " a",
        "incorrect": " b",
    }
    pd.DataFrame(pairs).to_csv(tmp_path / "pairs.csv")
    out = tmp_path / "run"
    flags = [f"--model={tmp_path}/model", f"--tasks={tmp_path}/pairs.csv", f"--out={out}"]
    flags += [
        f"--skills={tmp_path}/mine.csv,{tmp_path}/yours.csv",
        "--num_examples=3",
        "--train_steps=5",
    ]
    binary.run("", compare_methods.define, compare_methods.run, flags)
    texts, recovery, overlap, layers = (
        pd.read_csv(out / f"{n}.csv") for n in ("texts", "recovery", "overlap", "layers")
    )
    sizes = texts.pivot(index=["task", "original"], columns="method", values="edges")
    assert (sizes.acdc == sizes.eap).all() and (sizes.acdc == sizes.learned).all()
    assert texts.keeps_token[texts.method == "greedy"].all()

    def masks(kind, name, method):
        saved = np.load(out / kind / digest(name) / f"{method}-0.001-0.npz")
        return MemoryEdges(3, 4).unpack(saved["deleted"])

    for method in ("acdc", "eap", "learned"):
        kept = []
        for keep, clean, corrupted in zip(
            masks("tasks", "pairs", method), WORDS["mine"], pairs["corrupted"], strict=True
        ):
            other = circuitjax.decompose(model, corrupted + " ").senders
            both = np.stack([keep, keep | True])
            kept.append(
                len(
                    set(
                        circuitjax.masked_logits(model, clean + " ", both, replacement=other)
                        .argmax(1)
                        .tolist()
                    )
                )
                == 1
            )
        assert recovery.set_index("method").kept[method] == pytest.approx(np.mean(kept))
        graphs = {name: masks("skills", name, method).all(0) for name in WORDS}
        for a, b in itertools.permutations(WORDS):
            row = overlap.set_index(["method", "skill"]).loc[method, a]
            assert row.overlap == pytest.approx((graphs[a] & graphs[b]).sum() / graphs[a].sum())
            by_layer = layers.query("method == @method and skill == @a").edges
            assert by_layer.tolist() == graphs[a].reshape(3, -1).sum(1)[1:].tolist()
    triples = [text for word in WORDS["mine"] for text in (word, "qqqq", "zzzz")]
    kept = circuitjax.prune(model, triples).mask() > 0
    count = (kept[::3] & ~kept[1::3] & ~kept[2::3]).all(0).sum()
    assert layers.query("method == 'skill paths' and skill == 'mine'").edges.sum() == count > 0
    assert "Table 11" in (out / "report.html").read_text()

    monkeypatch.setattr(
        "circuitjax.methods.acdc.removal_loop",
        lambda *_: pytest.fail("A saved circuit was searched."),
    )
    (out / "recovery.csv").unlink()
    binary.run("", compare_methods.define, compare_methods.run, flags)
    pd.testing.assert_frame_equal(pd.read_csv(out / "recovery.csv"), recovery)
