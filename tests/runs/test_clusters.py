"""What shared file systems, other systems' files and several processes do to a run's folder."""

import errno
import shutil
from pathlib import Path

import filelock
import jax
import numpy as np
import pytest

import circuitjax
from circuitjax.cli import binary
from circuitjax.passes import means
from circuitjax.runs import checkpoints
from circuitjax.runs.folder import open_run
from circuitjax.studies.reuse import worker
from tests import tiny

SETTINGS = {"top_k": [30], "thresholds": [50], "num_controls": 2}


def task_named(name):
    return circuitjax.Task(name, tiny.task().examples, tiny.task(seed=1).examples)


def study(out, name="random", **settings):
    settings = circuitjax.ReuseSettings(
        **SETTINGS | {"parts": ["reuse"], "unrelated_control": False} | settings
    )
    return circuitjax.study_reuse(tiny.model("gpt2"), [task_named(name)], settings, out=out)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="Only Linux lists mapped files")
def test_no_file_is_removed_while_it_is_mapped(tmp_path, monkeypatch):
    remove, removed = shutil.rmtree, []

    def like_nfs(path):
        assert str(path) not in Path("/proc/self/maps").read_text()
        removed.append(path.name)
        remove(path)

    monkeypatch.setattr(shutil, "rmtree", like_nfs)
    study(tmp_path / "reuse")
    circuitjax.attribute(tiny.model("gpt2"), tiny.task(), out=tmp_path / "scores")
    assert removed == ["node_state", "state"]


def test_a_failed_clean_up_ends_no_run(tmp_path, monkeypatch):
    def busy(path):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(shutil, "rmtree", busy)
    assert len(study(tmp_path / "reuse")["reuse"]) == 1
    scores = circuitjax.attribute(tiny.model("gpt2"), tiny.task(), out=tmp_path / "scores")
    np.testing.assert_array_equal(circuitjax.Scores.load(tmp_path / "scores").mean, scores.mean)


def test_a_task_named_state_keeps_its_results(tmp_path):
    for _ in range(2):
        study(tmp_path, "state")
        assert circuitjax.Scores.load(tmp_path / "state").per_example.shape == (5, 10)


def test_state_is_saved_as_plain_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SAVE_EVERY_S", 0)
    checkpoints.Checkpoints(tmp_path).offer(lambda: {"done": jax.numpy.arange(3)})
    (file,) = tmp_path.iterdir()
    assert np.load(file)["done"].tolist() == [0, 1, 2]


def test_a_lock_left_without_flock_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)
    (tmp_path / ".lock").write_text("4321\nanother-host\n")
    with pytest.raises(
        circuitjax.InputError, match=rf"no job is running.*delete {tmp_path}/\.lock"
    ):
        open_run(tmp_path, "attribute", {}).__enter__()


@pytest.mark.parametrize("name", [".DS_Store", "._run.json", "Thumbs.db", ".nfs0001"])
def test_a_folder_with_only_a_systems_file_is_empty(tmp_path, name):
    (tmp_path / name).write_text("theirs")
    with open_run(tmp_path, "attribute", {}):
        assert (tmp_path / name).read_text() == "theirs"


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run"), "hdfs:///run"])
def test_a_url_is_not_taken_for_a_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = circuitjax.Scores("node", np.array(["m0"]), np.ones(1))
    for write in scores.save, lambda out: open_run(out, "attribute", {}).__enter__():
        with pytest.raises(circuitjax.InputError, match=r"is a URL.*mount the bucket"):
            write(url)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("is_shared", [False, True])
def test_only_a_lone_process_gets_a_cache_and_it_is_limited(is_shared, tmp_path, monkeypatch):
    settings = {"jax_compilation_cache_dir": None, "jax_compilation_cache_max_size": -1}
    monkeypatch.setattr(type(jax.config), "values", settings)
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(binary, "_is_shared", lambda: is_shared)
    binary._keep_compiled_kernels()
    assert (settings["jax_compilation_cache_dir"] is None) == is_shared
    assert (settings["jax_compilation_cache_max_size"] > 0) != is_shared


def test_means_are_recorded_once_for_all_chunks_of_masks(monkeypatch):
    record, calls = means.constants, []
    monkeypatch.setattr(means, "constants", lambda *a, **k: calls.append(1) or record(*a, **k))
    monkeypatch.setattr(worker, "_MASKS_PER_SAVE", (1, 1))
    assert len(study(None, parts=["necessity"], ablation="mean")["ablations"]) > 1
    assert len(calls) == 1
