"""A run's folder loses no result, and its shared files leak no path."""

import json

import numpy as np
import pandas as pd
import pytest

import circuitjax
from circuitjax.cli.main import main
from circuitjax.runs import saved
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tiny.hugging_face("gpt2"), tmp_path_factory.mktemp("secret") / "small")


def test_a_second_damaged_file_does_not_replace_the_first(tmp_path):
    for text in "first", "second":
        (tmp_path / "a.npz").write_text(text)
        assert saved.read(tmp_path / "a.npz") is None
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["first", "second"]


def test_a_damaged_graph_of_the_same_size_is_made_again_and_no_path_is_shared(folder, tmp_path):
    main(["explain", f"--model={folder}", "--text=abc", "--top_n=9", f"--out={tmp_path}"])
    for name in "report.html", "neuronpedia/0.json":
        text = (tmp_path / name).read_text("utf-8")
        assert "secret" not in text and "of small" in text
    graph = tmp_path / "graphs/0.npz"
    weights, data = np.load(graph)["weight"], graph.read_bytes()
    graph.write_bytes(data[:100] + bytes(len(data) - 200) + data[-100:])
    again = circuitjax.explain(folder, "abc", top_n=9, out=tmp_path)
    np.testing.assert_allclose(again[0].weight, weights)


def test_other_parts_keep_the_earlier_tables_and_paths(folder, tmp_path):
    (tmp_path / "own.csv").write_text("original,background,self\nab,a,b\ncd,c,d\n")

    def run(**options):
        settings = circuitjax.SkillSettings(**options)
        return circuitjax.study_skills(
            folder, [tmp_path / "own.csv"], settings, out=tmp_path / "run"
        )

    first = run(parts=["paths", "faithfulness"])["faithfulness"]
    for parts in ["circuits"], []:
        pd.testing.assert_frame_equal(run(parts=parts)["faithfulness"], first, check_dtype=False)
        assert "skill_paths.json" in json.loads((tmp_path / "run/run.json").read_text())["files"]
    assert "faithfulness" not in run(parts=[], delta=0.5)  # It was of another analysis.
    assert not (tmp_path / "run/skill_paths.json").exists()


def test_scores_of_two_metrics_are_compared_by_rank_alone(folder, tmp_path):
    for metric in "logit_diff", "prob_diff":
        circuitjax.attribute(folder, tiny.task(), metric=metric, out=tmp_path / metric)
    main(["report", f"{tmp_path}/logit_diff", f"{tmp_path}/prob_diff", f"--out={tmp_path}/both"])
    agreement, differences = (
        pd.read_csv(tmp_path / f"both/{n}.csv") for n in ("agreement", "differences")
    )
    assert agreement["pearson"].isna().all() and agreement["spearman"].notna().all()
    moved = (differences["first_rank"] - differences["second_rank"]).abs()
    assert differences["difference"].isna().all() and moved.is_monotonic_decreasing
