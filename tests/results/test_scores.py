import numpy as np
import pytest

from circuitjax import InputError, Scores
from tests import made

SCORES = made.scores(
    "node",
    np.array(["a0.h0", "a0.h1", "m0"]),
    np.array([2.0, -3.0, 1.0]),
    np.array([[1.0, -2.0, 1.0], [3.0, -4.0, 1.0]]),
    metric="logit_diff",
)


def test_signed_and_absolute_rankings_choose_differently():
    assert list(SCORES.top(1)) == ["a0.h1"]
    assert list(SCORES.top(1, ranking="signed")) == ["a0.h0"]
    assert list(SCORES.top(3, ranking="helpful")) == ["a0.h1", "m0", "a0.h0"]


def test_frames():
    assert SCORES.to_frame().to_numpy().tolist() == [["a0.h1", -3], ["a0.h0", 2], ["m0", 1]]
    assert SCORES.to_frame(per_example=True)["a0.h1"].tolist() == [-2, -4]


def test_saved_scores_load_whole(tmp_path):
    SCORES.save(tmp_path / "scores.npz")
    for name, value in vars(Scores.load(tmp_path)).items():
        np.testing.assert_array_equal(value, getattr(SCORES, name))


def test_another_file_is_refused(tmp_path):
    np.savez(tmp_path / "other.npz", x=[1])
    with pytest.raises(InputError, match="not a file of scores"):
        Scores.load(tmp_path / "other.npz")
