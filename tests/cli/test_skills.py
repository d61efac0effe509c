import json

import numpy as np
import pandas as pd
import pytest
from scipy import special

import circuitjax
from circuitjax.cli.main import main
from circuitjax.memory.edges import MemoryEdges
from circuitjax.models.model import LazyModel
from circuitjax.studies.skills import key_circuits, sensitivity
from circuitjax.studies.skills.records import Records
from tests import tiny

WORDS = ["abca", "bdeb", "cfgc", "=hi=", "<b><"]
EDGES = MemoryEdges(3, 4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A user's own skill, and another, on a tiny model."""
    folder = tmp_path_factory.mktemp("skills")
    model = tiny.save(tiny.hugging_face("gpt2", layers=3), folder / "model")
    for name, words in (("mine", WORDS), ("<yours>", [word.upper() for word in WORDS[:3]])):
        rows = {"original": words, "background": [w[:3] for w in words], "self": "z"}
        pd.DataFrame(rows).to_csv(folder / f"{name.strip('<>')}.csv")
    skills = f"--skills={folder}/mine.csv,<yours>={folder}/yours.csv"
    command = ["skills", f"--model={model}", skills, f"--out={folder}/run", "--num_examples=5"]
    with pytest.warns(circuitjax.InputWarning, match="<yours> has only 3 samples"):
        main([*command, "--delta=0.1"])
    return folder, command, circuitjax.load_model(model)


@pytest.mark.oracle
def test_removal_from_the_full_graph_is_that_of_masked_logits(run):
    folder, _, model = run
    edges = pd.read_csv(folder / "run/edges.csv").query("skill == 'mine'")
    ends = [9 * edges[f"{x}_layer"] + edges[f"{x}_circuit"] - 1 for x in ("receiver", "sender")]
    masks = np.stack([EDGES.valid()] * 2)
    masks[1, *ends] = False
    chances = special.softmax([circuitjax.masked_logits(model, word, masks) for word in WORDS], -1)
    tokens = chances.argmax(-1)
    full, without = chances[np.arange(5), :, tokens[:, 0]].T
    row = pd.read_csv(folder / "run/full_removal.csv").set_index(["skill", "of_skill"])
    row = row.loc["mine", "mine"]
    assert row["change"] == pytest.approx((without - full).mean(), abs=1e-5) != 0
    assert row["kept"] == (tokens[:, 0] == tokens[:, 1]).mean()
    assert row["edges_removed"] == len(edges)
    assert row["beyond_random"] == pytest.approx(row["change"] - row["random_change"])
    strongest = edges["name"][edges["effect"].idxmax()].replace(">", "&gt;")
    assert strongest in (folder / "run/report.html").read_text()


def test_random_edges_join_the_same_layers_and_are_other_edges():
    graph = np.random.default_rng(0).random(EDGES.count) < 0.3
    drawn = EDGES.drawn_like(graph, np.random.default_rng(1), avoid=True)
    dense = [EDGES.unpack(np.packbits(~each)).reshape(3, 9, 3, 9) for each in (graph, drawn)]
    np.testing.assert_array_equal(dense[0].sum((1, 3)), dense[1].sum((1, 3)))
    assert not (graph & drawn).any()
    assert 0.2 < EDGES.drawn_like(graph, np.random.default_rng(1))[graph].mean() < 0.45


def test_the_files_agree_with_the_kernels_called_by_hand(run):
    folder, _, model = run
    assert "&gt; has only 3 samples" in (folder / "run/report.html").read_text("utf-8")
    saved = np.load(folder / "run/graphs.npz")
    assert saved["roles"].tolist() == ["original", "background", "self"]
    assert saved["skill"].tolist() == ["mine"] * 5 + ["<yours>"] * 3
    assert saved["text"][3].tolist() == ["=hi=", "=hi", "z"] and saved["senders"] == "live"
    kept = EDGES.unpack(saved["deleted"][:5])
    effects = (kept[:, 0] & ~kept[:, 1] & ~kept[:, 2]).mean(0)
    paths = json.loads((folder / "run/skill_paths.json").read_text())["mine"]
    assert {tuple(p["nodes"]): p["effect"] for p in paths if len(p["nodes"]) == 2} == {
        tuple(13 * (i // 9) + i % 9 + 1 for i in (s, r)): effects[r, s]
        for r, s in np.argwhere(effects > 0.1)
    }
    # 3 of 5 is the least count whose interval lies above 0.1.
    survived = [
        circuitjax.masked_logits(model, word, graph & (effects < 0.6)).argmax() == answer
        for word, graph, answer in zip(WORDS, kept[:, 0], saved["answer"], strict=False)
    ]
    removal = pd.read_csv(folder / "run/removal.csv").query("skill == 'mine'").set_index("removed")
    own = removal[removal["of_skill"] == "mine"]
    assert own["kept"]["skill graph"] == np.mean(survived) < removal["kept"]["nothing"] == 1
    assert own["edges_removed"].nunique() == 1
    assert removal["edges_removed"]["everything"] == removal["edges_removed"].max() > 0
    page = (folder / "run/report.html").read_text()
    assert "&lt;yours&gt;" in page and "<yours>" not in page and "<b><" not in page


def test_another_analysis_needs_no_weights_and_other_samples_another_folder(run, monkeypatch):
    folder, command, _ = run
    monkeypatch.setattr(LazyModel, "load", None)
    main([*command, "--delta=0.1"])
    with pytest.raises(SystemExit, match="seed was 0"):
        main([*command, "--seed=1"])
    main(["skills", f"--graphs={folder}/run", f"--out={folder}/again", "--delta=0.1"])
    for name in ("skill_paths.json", "edges.csv"):
        assert (folder / "again" / name).read_text() == (folder / "run" / name).read_text()
    assert not (folder / "again/removal.csv").exists()


def test_faithfulness_and_key_circuits_of_one_sample(run, monkeypatch):
    folder, _, model = run
    monkeypatch.setattr(key_circuits, "KEY_EDGES", 0)
    settings = circuitjax.SkillSettings(
        num_examples=1, delta=0.0, parts=["faithfulness", "circuits"]
    )
    tables = circuitjax.study_skills(model, settings=settings, graphs=folder / "run")
    assert tables["skills"]["num_samples"].tolist() == [1, 1]
    original, background, own = EDGES.unpack(Records.load(folder / "run").deleted[0])
    masks = np.stack([EDGES.valid(), original, original & ~background & ~own])
    whole, graph, skill = special.softmax(circuitjax.masked_logits(model, WORDS[0], masks), -1)
    row = tables["faithfulness"].iloc[0]
    assert row["kl_from_model"] == pytest.approx(special.rel_entr(whole, skill).sum(), abs=1e-4)
    assert row["kl_from_graph"] == pytest.approx(special.rel_entr(graph, skill).sum(), abs=1e-4)

    circuits = circuitjax.decompose(model, WORDS[0])
    row = tables["attention"].iloc[0]
    layer, circuit = json.loads(row["circuit"])
    pattern = circuits.patterns[layer, circuit]
    assert row["name"] == EDGES.names[9 * layer + circuit - 1]
    assert row["previous"] == pytest.approx(np.mean([pattern[i + 1, i] for i in range(3)]))
    assert (row["key_token"], row["key_text"]) == (pytest.approx(pattern[3, 1]), "b")
    row = tables["similarity"].iloc[1]
    first, second = (circuits.outputs[(*json.loads(row[n]), -1)] for n in ("circuit", "other"))
    cosine = first @ second / np.linalg.norm(first) / np.linalg.norm(second)
    assert row["cosine"] == pytest.approx(cosine, abs=1e-5)


def test_sensitivity_to_backgrounds_and_strategies(run, monkeypatch):
    folder, _, model = run
    records = Records.load(folder / "run")
    arrays = dict(np.load(folder / "run/graphs.npz"))
    np.savez(folder / "named.npz", **arrays | {"skill": ["induction"] * 5 + ["previous_token"] * 3})
    monkeypatch.setattr(sensitivity, "STRATEGIES", dict(list(sensitivity.STRATEGIES.items())[:2]))
    flags = ["--parts=backgrounds,strategies", "--delta=0.1", f"--model={folder}/model"]
    main(["skills", f"--graphs={folder}/named.npz", f"--out={folder}/more", *flags])

    hp = pd.read_csv(folder / "more/backgrounds.csv").set_index(["graph", "form", "other"])["hp"]
    first = EDGES.unpack(records.deleted[:5, 1])
    second = circuitjax.prune(model, [word[1:] for word in WORDS], progress=False).mask()
    expected = (first != second).sum((1, 2)) / np.maximum((1 * first + second).sum((1, 2)), 1)
    assert hp["background graphs", "drop_last", "drop_first"] == pytest.approx(expected.mean())
    strategies = pd.read_csv(folder / "more/strategies.csv").groupby("strategy")["hamming"].sum()
    assert strategies["breadth1"] == 0 < strategies["breadth2"]


def test_strategies_take_short_texts_from_each_skill_in_turn():
    texts = [(1, 2), (1, 2), (3, 4), (5, 6), (7,) * 31, (8,) * 30, (9,)]
    ids = np.array([[[*text, *[-1] * (31 - len(text))]] * 3 for text in texts])
    records = Records(EDGES, None, None, np.array([*"aaaabbb"]), token_ids=ids)
    chosen = sensitivity.strategy_texts(records, circuitjax.SkillSettings(num_strategy_texts=3))
    assert chosen == [(1, 2), (8,) * 30, (3, 4)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "either skills and a model, or graphs"),
        (["--skills=induction"], "either skills and a model, or graphs"),
        (["--graphs=missing.npz"], "Cannot read missing.npz"),
        (["--graphs=a.npz", "--delta=70"], "share"),
        (["--graphs=a.npz", "--parts=all"], "removal"),
        (["--graphs=a.npz", "--sizes=5"], "NAME=COUNT"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tmp_path, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["skills", f"--out={tmp_path}/run", *flags])
    assert not (tmp_path / "run").exists()


def test_two_runs_of_skills_are_compared_by_their_edges(run, tmp_path):
    folder, _, _ = run
    main(["skills", f"--graphs={folder}/run", f"--out={tmp_path}/high", "--delta=0.01"])
    main(["report", f"{folder}/run", f"{tmp_path}/high", f"--out={tmp_path}/both"])
    found = pd.read_csv(tmp_path / "both/agreement.csv").set_index("task").loc["mine"]
    low, high = (pd.read_csv(f / "edges.csv") for f in (folder / "run", tmp_path / "high"))
    sizes = [(edges["skill"] == "mine").sum() for edges in (low, high)]
    assert [found["first_kept"], found["second_kept"]] == sizes and found["both_kept"] == min(sizes)
