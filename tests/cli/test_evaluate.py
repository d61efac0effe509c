import dataclasses
import html
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import circuitjax
from circuitjax import Circuit, Scores
from circuitjax.cli.main import main
from circuitjax.models.model import LazyModel
from tests import tiny

pytestmark = pytest.mark.accept("foreign_ids")

FRACTIONS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    """A tiny model, pairs that it answers as it likes, and their edge scores."""
    folder = tmp_path_factory.mktemp("evaluate")
    model = circuitjax.load_model(tiny.save(tiny.hugging_face("llama", layers=3), folder / "model"))
    rows = []
    for clean, corrupted in zip("abcdefgh", "stuvwxyz", strict=True):
        prompts = f"on {clean}.", f"on {corrupted}."
        logits = model.transformer(np.array([model.tokenizer.encode(p) for p in prompts]))[:, -1]
        order = np.argsort(logits[1, :256] - logits[0, :256]).tolist()
        rows.append((*prompts, order[0], order[-1]))
    columns = ["clean", "corrupted", "correct_idx", "incorrect_idx"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "pairs.csv")
    flags = [f"--model={folder}/model", f"--data={folder}/pairs.csv", "--num_eval=4"]
    main(["attribute", *flags, "--level=edge", "--method=eap_ig", f"--out={folder}/scores"])
    return folder, flags, model, circuitjax.load_task(model, folder / "pairs.csv", num_eval=4)


def test_the_files_follow_mibs_definitions(setup, tmp_path, monkeypatch, capsys):
    folder, flags, model, task = setup
    command = ["evaluate", *flags, f"--scores={folder}/scores", f"--out={tmp_path}", "--top_n=60"]
    main([*command, "--sizes=77"])
    summary = json.loads((tmp_path / "summary.json").read_text())
    curve = pd.read_csv(tmp_path / "faithfulness.csv")
    circuit = Circuit.of(Scores.load(folder / "scores"))
    held_out, count = dataclasses.replace(task, examples=task.held_out), len(circuit.kept)
    for area, ranking, keys in (
        ("cpr", "helpful", circuit.scores),
        ("cmd", "absolute", -abs(circuit.scores)),
    ):
        ranks = keys.argsort(kind="stable").argsort()
        masks = [ranks < int(share * count) for share in [0, *FRACTIONS]]
        masks = [dataclasses.replace(circuit, kept=mask).connected().kept for mask in masks]
        means = np.asarray(circuitjax.patch(model, held_out, np.stack(masks))).mean(1)
        expected = (means[1:] - means[0]) / (means[-1] - means[0])
        line = curve[(curve.ranking == ranking) & (curve.requested != 77)]
        np.testing.assert_allclose(line.faithfulness, expected, atol=1e-4)
        assert line.kept.tolist() == [mask.sum() for mask in masks[1:]]
        heights = expected if area == "cpr" else abs(1 - expected)
        by_hand = (np.diff(FRACTIONS) * (heights[1:] + heights[:-1]) / 2).sum()
        assert summary[area] == pytest.approx(by_hand, abs=1e-4)
        assert summary[f"{area}_low"] < summary[area] < summary[f"{area}_high"]
    assert (summary["corrupted"], summary["clean"]) == pytest.approx(means[[0, -1]], abs=1e-4)
    assert summary["random_cpr"] < summary["cpr"] and (curve.requested == 77).sum() == 3
    exported = Circuit.load(tmp_path / "circuit.json")
    np.testing.assert_array_equal(exported.kept, circuit.select(top_n=60).connected().kept)
    assert f"keeps {exported.size} of {count} edges (of the 60 requested" in " ".join(
        capsys.readouterr().out.split()
    )
    assert "CMD is" in (tmp_path / "report.html").read_text()

    monkeypatch.setattr(
        LazyModel, "load", lambda _: pytest.fail("A finished run read the weights.")
    )
    main([*command, "--sizes=77"])
    with pytest.raises(SystemExit, match="sizes was"):
        main(command)


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.draws
def test_a_run_gives_its_model_and_its_split(setup, tmp_path):
    folder, flags, _, _ = setup
    run, selection = str(folder / "scores"), ["--top_n=30", "--greedy", "--num_random=0"]
    with pytest.raises(SystemExit, match=r"scored the file pairs\.csv. .* --data=FILE"):
        main(["evaluate", run, f"--out={tmp_path}/short"])
    main(["evaluate", *flags, f"--scores={run}", *selection, f"--out={tmp_path}/long"])
    renamed = shutil.copy(folder / "pairs.csv", tmp_path / "renamed.csv")
    for name, data in ("short", flags[1]), ("copy", f"--data={renamed}"):
        main(["evaluate", run, data, *selection, f"--out={tmp_path}/{name}"])
        assert summary_of(tmp_path / name) == summary_of(tmp_path / "long")
    assert summary_of(tmp_path / "short")["held_out"] is True
    page, circuit = (
        (tmp_path / "short/report.html").read_text(),
        Circuit.load(tmp_path / "short/circuit.json"),
    )
    listed = pd.read_csv(tmp_path / "short/circuit.csv")["name"]
    assert sorted(listed) == sorted(circuit.names[circuit.kept]) and html.escape(listed[0]) in page
    assert "were held out" in page and "on a." in page
    assert (tmp_path / "short/figures/circuit.pdf").read_bytes().startswith(b"%PDF")

    pd.read_csv(renamed)[::-1].to_csv(tmp_path / "pairs.csv", index=False)
    with pytest.raises(SystemExit, match="does not give the pairs"):
        main(["evaluate", run, f"--data={tmp_path}/pairs.csv", f"--out={tmp_path}/edited"])
    edited = [flags[0], f"--data={tmp_path}/pairs.csv", flags[2], f"--scores={run}", *selection]
    with pytest.raises(SystemExit, match="flatter"):  # Its first rows are now the scored ones.
        main(["evaluate", *edited, f"--out={tmp_path}/edited"])
    main(["evaluate", run, flags[1], "--seed=1", *selection, f"--out={tmp_path}/seed"])
    assert [summary_of(tmp_path / "seed")[key] for key in ("held_out", "num_examples")] == [True, 4]
    pd.read_csv(renamed)[:4].to_csv(tmp_path / "other.csv", index=False)
    main(["evaluate", run, f"--data={tmp_path}/other.csv", *selection, f"--out={tmp_path}/other"])
    assert summary_of(tmp_path / "other")["held_out"] is True
    with pytest.raises(SystemExit, match="is a run of evaluate"):
        main(["evaluate", f"{tmp_path}/long", f"--out={tmp_path}/again"])


@pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
def test_a_run_that_held_nothing_out_gets_new_pairs_or_stops(setup, tmp_path):
    _, flags, model, _ = setup
    pairs = ["--task=addition", "--digits=1", "--seed=3", "--bos=always", "--metric=logprob"]
    main(["attribute", flags[0], *pairs, "--num_examples=3", f"--out={tmp_path}/built_in"])
    main(["evaluate", f"{tmp_path}/built_in", "--num_examples=4", f"--out={tmp_path}/new"])
    task = circuitjax.load_task(model, "addition", num_examples=7, digits=1, seed=3, bos="always")
    new = dataclasses.replace(task, examples=task.examples[3:])
    expected = float(circuitjax.patch(model, new, np.ones(15, bool), metric="logprob").mean())
    found = summary_of(tmp_path / "new")
    assert (found["held_out"], found["clean"]) == (True, pytest.approx(expected, abs=1e-4))

    (tmp_path / "mine.py").write_text("def mine(logits, right, wrong):\n    return logits[right]")
    own = [flags[1], f"--metric={tmp_path}/mine.py:mine"]
    main(["attribute", flags[0], *own, f"--out={tmp_path}/file"])
    with pytest.raises(SystemExit, match=r"your own metric, function mine\. Give it as --metric"):
        main(["evaluate", f"{tmp_path}/file", flags[1], f"--out={tmp_path}/seen"])
    command = ["evaluate", f"{tmp_path}/file", *own, f"--out={tmp_path}/seen"]
    with pytest.raises(SystemExit, match="flatter any circuit"):
        main(command)
    main([*command, "--accept=scored_pairs"])
    assert "were not held out" in (tmp_path / "seen/report.html").read_text()
    (tmp_path / "mine.py").write_text(
        "def mine(logits, right, wrong):\n    return 2 * logits[right]"
    )
    with pytest.raises(SystemExit, match="metric"):
        main([*command, "--accept=scored_pairs", f"--out={tmp_path}/changed"])


def test_a_files_unscored_rows_are_evaluated_and_shared_keys_stay_shared(setup, tmp_path):
    flags = setup[1][:2]
    scoring = ["--num_examples=3", "--level=edge", "--shared_kv", f"--out={tmp_path}/scores"]
    main(["attribute", *flags, *scoring])
    main(["evaluate", f"{tmp_path}/scores", flags[1], "--top_n=60", f"--out={tmp_path}/run"])
    assert [summary_of(tmp_path / "run")[key] for key in ("held_out", "num_examples")] == [True, 5]
    names, page = (
        pd.read_csv(tmp_path / "run/circuit.csv")["name"],
        (tmp_path / "run/report.html").read_text(),
    )
    assert names.str.contains(".kv").any() and all(html.escape(name) in page for name in names)


def test_a_circuits_sign_is_found_by_trying_both(setup):
    folder, _, model, task = setup
    scores = Scores.load(folder / "scores")
    expected = circuitjax.evaluate(model, task, scores, num_random=0)
    for sign in (1, -1):
        circuit = dataclasses.replace(Circuit.of(scores), scores=sign * scores.mean, oriented=False)
        found = circuitjax.evaluate(model, task, circuit, num_random=0)
        assert (found.cpr, found.summary["sign_flipped"]) == (expected.cpr, sign < 0)


@pytest.mark.parametrize(
    ("method", "said"),
    [
        (["--method=exact", "--level=edge", "--top_n=20"], "Its correlation with the truth"),
        (["--method=acdc", "--threshold=0.05"], "The circuit keeps"),
        (["--method=greedy", "--ablation=mean"], "The circuit keeps"),
        (["--method=learned", "--sparsity=0.6", "--train_steps=3"], "keeps 6 of 15 nodes"),
    ],
)
def test_every_methods_scores_can_be_evaluated(setup, method, said, tmp_path, capsys):
    flags = setup[1]
    main(["attribute", *flags, *method, f"--out={tmp_path}/scores"])
    assert said in capsys.readouterr().out and said in (tmp_path / "scores/report.html").read_text()
    main(["evaluate", *flags, f"--scores={tmp_path}/scores", f"--out={tmp_path}/run"])
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert (settings["ablation"] == "mean") == ("--ablation=mean" in method)
    circuit, kept = (
        json.loads((tmp_path / "run/summary.json").read_text())["circuit"],
        Scores.load(tmp_path / "scores").kept,
    )
    if kept is not None:
        assert (circuit["origin"], circuit["kept"]) == ("given", kept.sum())
    else:
        assert circuit["origin"] == "smallest faithful"


@pytest.mark.parametrize(
    ("flags", "selection"),
    [
        ([], None),
        (["--greedy", "--top_n=30"], {"greedy": True, "top_n": 30}),
        (["--threshold=0.1"], {"threshold": 0.1}),
    ],
)
def test_a_file_is_evaluated_without_its_dangling_nodes(setup, flags, selection, tmp_path):
    circuit = Circuit.of(Scores.load(setup[0] / "scores")).select(top_n=12)
    circuit.save(tmp_path / "given.json")
    main(
        ["evaluate", *setup[1], f"--circuit={tmp_path}/given.json", f"--out={tmp_path}/run", *flags]
    )
    asked = circuit.select(**selection) if selection else circuit
    found = json.loads((tmp_path / "run/summary.json").read_text())["circuit"]
    assert (found["requested"], found["kept"]) == (asked.size, asked.connected().size)
    assert selection or found["kept"] < 12


def test_a_circuit_for_another_architecture_is_refused(setup, tmp_path):
    circuit = Circuit.of(Scores.load(setup[0] / "scores"))
    parts = dataclasses.replace(circuit.parts, graph=circuit.shape._replace(d_model=8).graph)
    dataclasses.replace(circuit, parts=parts).save(tmp_path / "other.json")
    with pytest.raises(SystemExit, match=r"4 heads, width 8; this one has 3 layers .* width 16"):
        main(["evaluate", *setup[1], f"--circuit={tmp_path}/other.json", f"--out={tmp_path}/run"])
    assert not (tmp_path / "run").exists()


def test_eap_igs_own_graph_evaluates(gpt2, reference_data):
    circuit = Circuit.load(reference_data / "tasks" / "ioi-eap-ig.json.gz")
    task = circuitjax.load_task(gpt2, "ioi", num_examples=4)
    found = circuitjax.evaluate(gpt2, task, circuit, num_random=0)
    assert found.summary["sign_flipped"] and found.cpr > 1 and found.circuit.size == 756


def test_a_circuits_file_knows_the_metric_of_its_scores(tmp_path):
    model, task = tiny.model("gpt2"), tiny.task()
    task = dataclasses.replace(task, held_out=tiny.task(seed=1).examples)
    scores = circuitjax.attribute(model, task, metric="logprob")
    circuitjax.Circuit.of(scores).select(top_n=3).save(tmp_path / "circuit.json")
    loaded = circuitjax.Circuit.load(tmp_path / "circuit.json")
    assert circuitjax.evaluate(model, task, loaded, num_random=0).summary["metric"] == "logprob"
