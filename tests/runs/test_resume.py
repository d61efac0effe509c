import functools
import json
import os
import shutil
import signal

import numpy as np
import pytest

import circuitjax
from circuitjax import storage
from circuitjax.cli.main import main
from circuitjax.methods import eap
from circuitjax.models.loading import hub
from circuitjax.runs import checkpoints
from tests import tiny
from tests.features.plain import Sae
from tests.runs import stopping

pytestmark = pytest.mark.accept("poor_dictionary", "scored_pairs")

# How many times each command is killed on its way. More make a slower and closer test.
KILLS = int(os.environ.get("CIRCUITJAX_TEST_KILLS", "3"))

COMMANDS = {
    "edges": "attribute --data={pairs} --level=edge --per_example --batch_size=3",
    "exact": "attribute --data={pairs} --method=exact --top_n=2",
    "places": "attribute --data={pairs} --by=position --spot_check=2 --batch_size=3",
    "features": "attribute --data={pairs} --level=feature --dictionary={sae} --batch_size=3",
    "acdc": "attribute --data={pairs} --method=acdc --threshold=0.01",
    "learned": "attribute --data={pairs} --method=learned --train_steps=3",
    "evaluate": "evaluate --data={pairs} --scores={scores} --num_random=0",
    "reuse": "reuse --tasks={pairs} --num_eval=2 --batch_size=3 --top_k=30 --thresholds=50",
    "prune": "prune --text=Red --text=fox --batch_size=1",
    "skills": "skills --skills={triples} --nocluster --parts=paths",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("resume")
    tiny.save(tiny.hugging_face("llama", num_attention_heads=2), home / "model")
    Sae.exact("m0", 16).save(home / "sae")
    rows = [f"{i}a,{i}b, x, y" for i in range(8)]
    (home / "pairs.csv").write_text("\n".join(["clean,corrupted,correct,incorrect", *rows]))
    (home / "triples.csv").write_text("original,background,self\nab,a,b\ncd,c,d\n")
    model = circuitjax.load_model(home / "model")
    scores = circuitjax.attribute(model, circuitjax.load_task(model, home / "pairs.csv"))
    scores.save(home / "scores.npz")
    return home


def command(home, name):
    paths = {"pairs": "pairs.csv", "triples": "triples.csv", "scores": "scores.npz", "sae": "sae"}
    words = COMMANDS[name].format(**{key: home / file for key, file in paths.items()}).split()
    return [*words, f"--model={home}/model"]


def results(out):
    names = [*json.loads((out / "run.json").read_text())["files"], *out.glob("*/scores.npz")]
    return {(out / name).relative_to(out): (out / name).read_bytes() for name in names}


@functools.cache
def unbroken(home, name, run):
    out = home / f"{name}_unbroken_{run.__name__}"
    status, errors, changes = run(command(home, name), out)
    assert status == 0, errors
    return results(out), changes


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_killed_again_and_again_ends_with_the_same_bytes(home, tmp_path, name):
    kill_again_and_again(home, tmp_path, name, stopping.run_here)


def test_a_process_killed_again_and_again_ends_with_the_same_bytes(home, tmp_path):
    kill_again_and_again(home, tmp_path, "edges", stopping.run)


def kill_again_and_again(home, tmp_path, name, run):
    expected, changes = unbroken(home, name, run)
    moment, kills = changes // (KILLS + 1) + 1, 0
    while True:
        status, errors, last = run(command(home, name), tmp_path / "run", "SIGKILL", moment)
        if status != -signal.SIGKILL:
            break
        moment, kills = moment + 1, kills + 1  # So that the kills fall at other places in a save.
    assert status == 0 and "Warning: Cannot" not in errors, errors
    assert kills >= 2 and last < changes
    assert results(tmp_path / "run") == expected


def test_signals_and_a_full_disk_stop_a_run_with_a_message_and_lose_nothing(home, tmp_path):
    expected, changes = unbroken(home, "edges", stopping.run)
    for fault, moment, wanted in [
        ("SIGINT", changes // 3, 130),
        ("SIGTERM", changes // 3, 143),
        ("disk", changes // 6, 1),
    ]:
        status, errors, _ = stopping.run(command(home, "edges"), tmp_path / "run", fault, moment)
        assert status == wanted and "carries on" in errors and "Traceback" not in errors, errors
    assert stopping.run(command(home, "edges"), tmp_path / "run")[0] == 0
    assert results(tmp_path / "run") == expected


@pytest.mark.parametrize("name", ["edges", "evaluate", "reuse", "prune", "skills"])
def test_a_truncated_result_is_made_again(home, tmp_path, name, monkeypatch):
    monkeypatch.setattr("circuitjax.reports.draw.ensure_report", lambda folder: None)
    flags = [*command(home, name), f"--out={tmp_path}"]
    main(flags)
    expected = results(tmp_path)
    for path in [*map(tmp_path.joinpath, expected), *tmp_path.rglob("*.npz")]:
        path.write_bytes(path.read_bytes()[:40])
    main(flags)
    assert results(tmp_path) == expected


def stopped_after_two_batches(home, out, monkeypatch):
    """The model, the task, and a list that counts the batches from then on."""
    model = circuitjax.load_model(home / "model")
    task, kernel, calls = circuitjax.load_task(model, home / "pairs.csv"), eap.score_batch, []
    offer = checkpoints.Checkpoints.offer

    def stop(self, state):
        if state()["done"].sum() == 4:
            monkeypatch.setattr(checkpoints, "SAVE_EVERY_S", 0)
            offer(self, state)
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints.Checkpoints, "offer", stop)
    with pytest.raises(KeyboardInterrupt):
        circuitjax.attribute(model, task, batch_size=2, out=out)
    monkeypatch.undo()
    monkeypatch.setattr(eap, "score_batch", lambda *a, **k: calls.append(1) or kernel(*a, **k))
    return model, task, calls


@pytest.mark.parametrize(("batch_size", "batches"), [(None, 2), (1, 4), (3, 2)])
def test_only_what_is_left_is_run_at_any_batch_size(
    home, tmp_path, monkeypatch, batch_size, batches
):
    model, task, calls = stopped_after_two_batches(home, tmp_path, monkeypatch)
    scores = circuitjax.attribute(model, task, batch_size=batch_size, out=tmp_path)
    assert len(calls) == batches
    expected = circuitjax.Scores.load(home / "scores.npz")
    np.testing.assert_allclose(scores.per_example, expected.per_example, atol=1e-5)
    np.testing.assert_allclose(scores.mean, expected.mean, atol=1e-5)


def test_truncated_rows_are_computed_again(home, tmp_path, monkeypatch):
    model, task, calls = stopped_after_two_batches(home, tmp_path, monkeypatch)
    os.truncate(tmp_path / "state/rows", 30)
    scores = circuitjax.attribute(model, task, out=tmp_path)
    assert len(calls) == 4 and np.abs(scores.per_example).sum(1).all()


def test_other_weights_or_data_are_refused_by_name(home, tmp_path):
    flags = [*command(home, "edges"), f"--out={tmp_path}/run"]
    main(flags)
    shutil.copytree(home, tmp_path / "other")
    tiny.save(tiny.hugging_face("llama", seed=1, num_attention_heads=2), tmp_path / "other/model")
    with pytest.raises(SystemExit, match="model_commit was 'local-"):
        main([*flags, f"--model={tmp_path}/other/model"])
    pairs = tmp_path / "other/pairs.csv"
    pairs.write_text(pairs.read_text().replace("7a", "9a"))
    with pytest.raises(SystemExit, match="tokens_digest was"):
        main([*flags, f"--data={pairs}"])
    with pytest.raises(SystemExit, match="matmul_precision was 'highest' and is now 'high'"):
        main([*flags, "--matmul_precision=high"])
    (tmp_path / "run/run.json").write_text('{"format_ver')
    with pytest.raises(SystemExit, match=r"run\.json is damaged"):
        main(flags)


def test_a_file_of_a_later_format_is_refused_and_left_alone(home, tmp_path, monkeypatch):
    flags = [*command(home, "prune"), f"--out={tmp_path}"]
    main(flags)
    arrays = storage.read_arrays(tmp_path / "graphs.npz")
    with monkeypatch.context() as later:
        later.setattr(storage, "FORMAT_VERSION", 3)
        storage.write_arrays(tmp_path / "graphs.npz", **arrays)
    with pytest.raises(SystemExit, match=r"graphs\.npz has format version 3"):
        main(flags)
    assert (tmp_path / "graphs.npz").exists()


@pytest.mark.parametrize(("name", "table"), [("edges", "scores.csv"), ("prune", "graphs.csv")])
def test_an_edited_table_is_kept_and_costs_no_work(home, tmp_path, monkeypatch, name, table):
    monkeypatch.setattr("circuitjax.reports.draw.ensure_report", lambda folder: None)
    flags = [*command(home, name), f"--out={tmp_path}"]
    main(flags)
    expected = results(tmp_path)
    (tmp_path / table).write_text("my notes")
    monkeypatch.setattr("circuitjax.models.model.LazyModel.load", None)
    main(flags)
    assert results(tmp_path) == expected
    assert (tmp_path / f"{table}.damaged").read_text() == "my notes"


@pytest.mark.parametrize(("name", "table"), [("edges", "scores.csv"), ("prune", "graphs.csv")])
def test_a_table_that_cannot_be_restored_costs_no_work(home, tmp_path, monkeypatch, name, table):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("circuitjax.reports.draw.ensure_report", lambda folder: None)
    flags = [*command(home, name), f"--out={tmp_path}"]
    main(flags)
    expected = results(tmp_path)
    (tmp_path / table).unlink()
    monkeypatch.setattr("circuitjax.models.model.LazyModel.load", None)
    with monkeypatch.context() as disk, pytest.raises(SystemExit, match="No space"):
        disk.setattr(storage, "write_table", full)
        main(flags)
    main(flags)
    assert results(tmp_path) == expected


def test_one_changed_byte_of_large_local_weights_is_noticed(home, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "_REMEMBERED_BYTES", 0)
    folder = shutil.copytree(home / "model", tmp_path / "model")
    before = hub.fetch(str(folder), None).commit
    assert hub.fetch(str(folder), None).commit == before and any((tmp_path / "cache").iterdir())
    content = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert hub.fetch(str(folder), None).commit != before
