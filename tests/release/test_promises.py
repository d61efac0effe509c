"""What a release stored still opens."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import circuitjax
from circuitjax.cli.main import main
from circuitjax.memory.search.search import SAFE_SLACK
from circuitjax.models import token_text
from circuitjax.runs import checkpoints
from tests.release import runs

ROOT = Path(__file__).parents[2]
RELEASES = sorted((ROOT / "tests/data/releases").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    """A copy of what the release stored, as the working folder."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    monkeypatch.syspath_prepend(ROOT / "experiments")
    return request.param


def result_files(folder):
    return json.loads((folder / "run.json").read_text())["files"]


@pytest.mark.parametrize("name", runs.FINISHED)
def test_a_finished_run_keeps_its_results_and_is_not_run_again(release, name, monkeypatch):
    monkeypatch.setattr(
        "circuitjax.models.loading.weights.read_transformer",
        lambda *_: pytest.fail("It was run again"),
    )
    folder = Path("finished", name)
    if name == "comparison":  # It is known by where its two runs were, so it is only drawn.
        main(["report", str(folder)])
    else:
        runs.run(name, folder, *runs.upgrade_steps(name))
    assert (folder / "report.html").exists() and not list(folder.rglob("*.damaged"))
    for file in result_files(release / folder):
        assert (folder / file).read_bytes() == (release / folder / file).read_bytes(), file


def test_stored_results_open_in_python(release):
    scores = circuitjax.Scores.load("finished/edges")
    with np.load("finished/edges/scores.npz") as stored:
        np.testing.assert_array_equal(scores.per_example, stored["per_example"])
    summary = json.loads(Path("finished/evaluate/summary.json").read_text())
    circuit = circuitjax.Circuit.load("finished/evaluate/circuit.json")
    assert circuit.size == summary["circuit"]["kept"] > 0
    graphs = circuitjax.Graphs.load("finished/prune")
    assert (
        graphs.edges_kept.tolist() == pd.read_csv("finished/prune/graphs.csv").edges_kept.tolist()
    )


@pytest.mark.parametrize("name", runs.KILLED)
def test_a_killed_run_carries_on_to_the_finished_results(release, name, monkeypatch):
    load, loaded = checkpoints.Checkpoints.load, []
    monkeypatch.setattr(
        checkpoints.Checkpoints, "load", lambda self: loaded.append(load(self)) or loaded[-1]
    )
    # The releases wrote a part of a character as U+FFFD, as the changelog says.
    monkeypatch.setattr(token_text, "alone", lambda tokenizer, tokens: tokenizer.pieces(tokens))
    folder, expected = Path("killed", name), release / "finished" / name
    had_state = name != "reuse" and (release.name, name) != ("6c20f17", "prune")
    runs.run(name, folder, *runs.upgrade_steps(name))
    assert not list(folder.rglob("*.damaged"))
    assert any(loaded) or not had_state
    # These are now decided by other rules, from the same saved work.
    kept = {"evaluate": ["faithfulness.csv"], "skills": ["graphs.npz", "skill_paths.json"]}
    for file in kept.get(name, result_files(expected)):
        assert_alike(folder / file, expected / file)


@pytest.mark.parametrize("release", [ROOT / "tests/data/releases/814adfa"], indirect=True)
def test_a_damaged_state_of_the_first_release_is_made_again(release):
    for manifest in Path("killed/acdc/state").rglob("_METADATA"):
        manifest.write_text("{")
    with pytest.warns(circuitjax.InputWarning, match="Making it again"):
        assert checkpoints.Checkpoints(Path("killed/acdc/state/search")).load() is None
    assert Path("killed/acdc/state/search.damaged").exists()


def assert_alike(found, expected):
    """Equal up to float32's rounding, which differs between processors."""
    if expected.suffix == ".npz":
        with np.load(found) as ours, np.load(expected) as theirs:
            for name, array in theirs.items():
                if name == "format_version":
                    continue
                if array.dtype.kind == "f":
                    # A slack is a difference of logits. The release's own code gives one that is
                    # 1.7e-5 from its stored value on another processor.
                    limit = SAFE_SLACK if name == "slack" else 1e-5
                    np.testing.assert_allclose(ours[name], array, atol=limit, err_msg=name)
                else:
                    np.testing.assert_array_equal(ours[name], array, err_msg=name)
    elif expected.suffix == ".csv":
        theirs, ours = pd.read_csv(expected), pd.read_csv(found)
        if expected.name == "scores.csv":  # It is sorted by size, which rounding may change.
            theirs, ours = (table.set_index("name").sort_index() for table in (theirs, ours))
        pd.testing.assert_frame_equal(ours[theirs.columns], theirs, atol=1e-3)
    else:
        ours, theirs = (dict(leaves(json.loads(path.read_text()))) for path in (found, expected))
        theirs.pop(("format_version",), None)
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, abs=1e-3)


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(inner, (*path, key))
