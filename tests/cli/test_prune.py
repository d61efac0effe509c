import contextlib
import io
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

import circuitjax
from circuitjax.cli import binary, prune
from circuitjax.cli.main import main
from circuitjax.memory.edges import MemoryEdges
from circuitjax.memory.search.batch import Batch
from circuitjax.models.model import LazyModel
from circuitjax.runs import checkpoints
from tests import tiny

TEXTS = 'text\nRed\n"=1,<b>"\nRed\n'

# The command, saving after every step, and killed outright at its fifth.
KILLED = """
import itertools, os, signal
from circuitjax.cli.main import main
from circuitjax.memory.search.batch import Batch
from circuitjax.runs import checkpoints

checkpoints.SAVE_EVERY_S, steps, step = 0, itertools.count(1), Batch.prune_receiver
Batch.prune_receiver = lambda *arguments: (
    os.kill(os.getpid(), signal.SIGKILL) if next(steps) == 5 else step(*arguments)
)
main()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tiny.hugging_face("llama", layers=3), tmp_path_factory.mktemp("model"))


@pytest.fixture
def command(model, tmp_path):
    (tmp_path / "texts.csv").write_text(TEXTS)
    return ["prune", f"--model={model}", f"--data={tmp_path}/texts.csv", f"--out={tmp_path}/run"]


def expected(model, **how):
    texts = ["Red", "=1,<b>", "Red"]
    return circuitjax.prune(circuitjax.load_model(model), texts, progress=False, **how)


def test_a_run_and_its_files(model, command, tmp_path, capsys, monkeypatch):
    main(command)
    printed, graphs = capsys.readouterr(), expected(model)
    assert f"{str(graphs.predicted_text[1])!r}: {graphs.edges_kept[1]} of 243" in printed.out
    assert "3 of 3 graphs (100%)" in printed.out
    with np.load(tmp_path / "run/graphs.npz") as saved:
        assert saved["deleted"].dtype == np.uint8 and saved["deleted"].shape == (3, 31)
        np.testing.assert_array_equal(saved["deleted"], graphs.deleted)
        assert saved["token_ids"][0, 3:].tolist() == [-1] * 3
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert manifest["share_keeping_token"] == 1 and manifest["conventions"]["bos"] == "auto"
    assert "'=1,<b>" in (tmp_path / "run/graphs.csv").read_text()
    assert "=1,&lt;b&gt;" in (tmp_path / "run/report.html").read_text()
    assert not (tmp_path / "run/state").exists()

    monkeypatch.setattr(LazyModel, "load", None)
    main(command)
    assert capsys.readouterr().out == printed.out
    with pytest.raises(SystemExit, match="order was 'breadth1' and is now 'depth'"):
        main([*command, "--order=depth"])


def test_a_killed_search_carries_on_to_the_same_graphs(model, command, tmp_path, monkeypatch):
    killed = subprocess.run([sys.executable, "-c", KILLED, *command], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    lines = filter(None, killed.stderr.splitlines())
    assert all(line.startswith((b"Trying", b"search")) for line in lines), killed.stderr
    whole, receivers, step = expected(model), [], Batch.prune_receiver
    monkeypatch.setattr(
        Batch, "prune_receiver", lambda batch, r: (receivers.append(r), step(batch, r))
    )
    main(command)
    assert receivers == list(range(13, 27))
    np.testing.assert_array_equal(circuitjax.Graphs.load(tmp_path / "run").deleted, whole.deleted)


def test_an_interrupt_in_a_later_pass_and_a_damaged_state(model, command, tmp_path, monkeypatch):
    whole, listed = expected(model, repeat=True), Batch.prune_listed

    def interrupt_after_one(*arguments):
        listed(*arguments)
        monkeypatch.setattr(
            Batch, "verify", lambda _: signal.default_int_handler(signal.SIGINT, None)
        )
        monkeypatch.setattr(checkpoints, "SAVE_EVERY_S", 0)

    monkeypatch.setattr(Batch, "prune_listed", interrupt_after_one)
    with pytest.raises(SystemExit, match="130"):
        main([*command, "--repeat"])
    monkeypatch.undo()
    (manifest,) = (tmp_path / "run/state").rglob("latest.npz")
    shutil.copytree(tmp_path / "run", tmp_path / "damaged")
    (tmp_path / "damaged" / manifest.relative_to(tmp_path / "run")).write_text("{")
    with pytest.warns(circuitjax.InputWarning, match="Making it again"):
        again = expected(model, repeat=True, out=tmp_path / "damaged")
    np.testing.assert_array_equal(again.deleted, whole.deleted)
    monkeypatch.setattr(Batch, "prune_receiver", None)
    main([*command, "--repeat"])
    np.testing.assert_array_equal(circuitjax.Graphs.load(tmp_path / "run").deleted, whole.deleted)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,text\n1,Red\n2,\n", "row 3: The text is empty"),
        ('text\nRed\n""\nfox\n', "row 3: The text is empty"),
        ('{"text": "Red"}\n{"text": ""}\n', "row 2: The text is empty"),
        ('{"text": "Red"}\n{"text": null}\n', "row 2: The text is empty"),
        (f"text\nRed\n{'x' * 300}\n", "row 3: The text has 300 tokens"),
        ("prompt\nRed\n", "text"),
    ],
)
def test_a_bad_row_is_refused_before_any_work(command, tmp_path, content, cause):
    (tmp_path / "texts.csv").write_text(content)
    with pytest.raises(SystemExit, match=cause):
        main(command)
    assert not (tmp_path / "run").exists()


def test_an_empty_data_flag_is_a_mistake(model, tmp_path):
    with pytest.raises(SystemExit, match="Give either"):
        main(["prune", f"--model={model}", "--data=", f"--out={tmp_path}/run"])


def test_the_summary_fits_any_terminal_and_never_rounds_up_to_all(tmp_path, monkeypatch):
    zeros, texts = np.zeros((250, 2), np.uint8), np.full(250, "蓝")
    keeps_token = np.arange(250) > 0
    graphs = circuitjax.Graphs(
        zeros, zeros, texts, zeros, texts, keeps_token, zeros, 2, 1, "live", 1
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    graphs.save("~/graphs.npz")
    assert (tmp_path / "graphs.npz").exists()
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        binary.run("", lambda _: None, lambda _: prune._print(circuitjax.Graphs.load("~")), [])
    terminal.seek(0)
    printed = terminal.read()
    assert r"'\u84dd': 9 of 9 edges" in printed and "249 of 250 graphs (99%)" in printed


def test_edges_are_named_and_the_token_s_probability_is_given(model, command, tmp_path, capsys):
    main(command)
    graphs, printed = circuitjax.Graphs.load(tmp_path / "run"), capsys.readouterr().out
    edges, mask = graphs.edges(0), graphs.mask(0)
    layer = "a#.h0 a#.h1 a#.h2 a#.h3 m# a#.h0+m# a#.h1+m# a#.h2+m# a#.h3+m#"
    names = [name for index in "012" for name in layer.replace("#", index).split()]
    assert edges["name"].tolist() == [f"{names[s]}->{names[r]}" for r, s in np.argwhere(mask)]
    assert (9 * edges["sender_layer"] + edges["sender_circuit"] - 1 == mask.nonzero()[1]).all()
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "run/edges.csv"), graphs.edges())
    logits = circuitjax.masked_logits(model, "Red", np.stack([mask | True, mask, mask & False]))
    expected = special.softmax(logits, axis=1)[:, graphs.predicted[0]]
    np.testing.assert_allclose(graphs.probability[0], expected, atol=1e-5)
    assert f"{100 * graphs.probability[0, 2]:.3g}% in the empty one" in " ".join(printed.split())
    layout, rng = MemoryEdges(3, 4), np.random.default_rng([0, *graphs.token_ids[0, :3]])
    drawn = [layout.drawn_like(mask[layout.valid()], rng) for _ in range(3)]
    logits = circuitjax.masked_logits(model, "Red", layout.unpack(np.packbits(~np.array(drawn), 1)))
    row, token = pd.read_csv(tmp_path / "run/graphs.csv").iloc[0], graphs.predicted[0]
    chance = special.softmax(logits, axis=1)[:, token].mean()
    assert row["random_probability"] == pytest.approx(chance, rel=1e-4) != row["pruned_probability"]
    assert row["random_keeps_token"] == pytest.approx((logits.argmax(1) == token).mean())
    assert edges["receiver"][0] in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_a_dry_run_plans_the_order_that_was_asked_for(capsys):
    def petaflop(order):
        card = Path(__file__).parents[2] / "models/gpt2.toml"
        main(["prune", f"--model={card}", "--dry_run", "--prompt_tokens=8", f"--order={order}"])
        return float(re.search(r"is (\S+) PFLOP", capsys.readouterr().out)[1])

    assert petaflop("depth") == pytest.approx(0.184, rel=0.01)
    assert petaflop("breadth1") == pytest.approx(0.0142, rel=0.01)
