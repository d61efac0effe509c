import numpy as np
import pandas as pd
import pytest
from scipy import stats

import circuitjax
from circuitjax.cli.main import main
from tests import tiny

pytestmark = [
    pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning"),
    pytest.mark.accept("scored_pairs"),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    home, model = tmp_path_factory.mktemp("runs"), tiny.model("llama")
    edges = circuitjax.attribute(model, tiny.task(), level="edge", out=home / "a")
    circuitjax.attribute(model, tiny.task(), level="edge", metric="logprob", out=home / "b")
    circuitjax.attribute(model, tiny.task(), level="edge", method="eap", out=home / "eap")
    circuitjax.attribute(model, tiny.task(), out=home / "nodes")
    circuitjax.attribute(tiny.model("llama", layers=3), tiny.task(), out=home / "deeper")
    circuitjax.evaluate(model, tiny.task(), edges, top_n=30, num_random=0, out=home / "chosen")
    for text in "Red", "fox":
        circuitjax.prune(model, text, out=home / text, progress=False)
    return home


def compare(home, first, second):
    main(["report", str(home / first), str(home / second)])
    folder = home / f"{first}-vs-{second}"
    assert (folder / "report.html").exists()
    return {path.stem: pd.read_csv(path) for path in folder.glob("*.csv")}


def test_overlap_differences_and_rank_agreement(runs, capsys):
    tables, (a, b) = compare(runs, "a", "b"), (circuitjax.Scores.load(runs / n) for n in "ab")
    spearman = stats.spearmanr(a.mean, b.mean).statistic
    assert tables["agreement"]["spearman"][0] == pytest.approx(spearman) and spearman < 0.95
    assert f"{spearman:.3f} by rank" in " ".join(capsys.readouterr().out.split())
    for size, share in tables["overlap"][["top_n", "shared"]].itertuples(index=False):
        assert share == len(a.top(size).keys() & b.top(size).keys()) / size
    assert tables["settings"].to_numpy().tolist() == [["metric", "logit_diff", "logprob"]]
    tables, b = compare(runs, "a", "eap"), circuitjax.Scores.load(runs / "eap")
    most = tables["differences"].iloc[0]
    assert most["name"] == a.names[np.abs(a.mean - b.mean).argmax()]
    assert most["difference"] == pytest.approx(b[most["name"]] - a[most["name"]])


def test_other_levels_meet_at_the_nodes_and_other_commands_by_their_circuits(runs):
    tables = compare(runs, "a", "nodes")
    assert tables["agreement"]["kind"][0] == "node"
    assert tables["differences"]["difference"].abs().max() < 1e-4
    assert compare(runs, "a", "chosen")["agreement"]["spearman"][0] == pytest.approx(1)
    found = compare(runs, "Red", "fox")["agreement"].iloc[0]
    first, second = (circuitjax.Graphs.load(runs / text).mask(0) for text in ("Red", "fox"))
    assert (found["first_kept"], found["both_kept"]) == (first.sum(), (first & second).sum())


@pytest.mark.parametrize(
    ("other", "message"),
    [("deeper", "2 layers .* 3 layers"), ("Red", "memory edges"), ("absent", "is not a run")],
)
def test_what_cannot_be_compared_is_refused(runs, other, message):
    with pytest.raises(SystemExit, match=message):
        compare(runs, "nodes", other)
    assert not (runs / f"nodes-vs-{other}").exists()


def test_results_show_in_a_notebook_with_text_as_text(runs):
    model, scores = tiny.model("llama"), circuitjax.Scores.load(runs / "a")
    shown = scores._repr_html_()
    assert next(iter(scores.top(1))).replace("<", "&lt;").replace(">", "&gt;") in shown
    assert "<iframe" in shown and "<script" not in shown
    graphs = circuitjax.prune(model, "<b>", progress=False)
    assert "&lt;b&gt;" in graphs._repr_html_()
    found = circuitjax.evaluate(model, tiny.task(), scores, num_random=0)
    assert f"CPR {found.cpr:.3f}" in found._repr_html_()
    outcomes = circuitjax.ablate(model, tiny.task(), np.ones((1, 10), bool))
    assert f"{outcomes.metric.mean():.3g}" in outcomes._repr_html_()


def test_a_run_of_a_few_parts_is_ranked_against_all_of_the_other(runs):
    model, few = tiny.model("llama"), circuitjax.Method("exact", top_n=10)
    exact = circuitjax.attribute(model, tiny.task(), level="edge", method=few, out=runs / "few")
    with pytest.warns(circuitjax.InputWarning, match="Only 10 edges were scored in both"):
        overlap = compare(runs, "few", "b")["overlap"].set_index("top_n")["shared"]
    shared = exact.top(5).keys() & circuitjax.Scores.load(runs / "b").top(5).keys()
    assert overlap.index.max() == 5 and overlap[5] == len(shared) / 5
    with pytest.raises(SystemExit, match="only if all"):
        compare(runs, "few", "nodes")
    with pytest.raises(SystemExit, match="second was"):
        main(["report", f"{runs}/few", f"{runs}/a", f"--out={runs}/few-vs-b"])


def test_a_method_with_no_sign_claims_none(runs):
    circuitjax.attribute(tiny.model("llama"), tiny.task(), method="acdc", out=runs / "acdc")
    main(["report", f"{runs}/acdc"])
    page = (runs / "acdc/report.html").read_text("utf-8")
    assert "matter most" in page and "help most" not in page and "Blue helps" not in page
    assert compare(runs, "acdc", "nodes")["largest"][["first", "second"]].min(axis=None) >= 0


def test_a_comparison_shows_only_the_last_names_of_its_folders(data, tmp_path):
    runs = data / "releases/6c20f17/finished"
    main(["report", str(runs / "edges"), str(runs / "learned"), f"--out={tmp_path}/both"])
    assert str(runs) not in (tmp_path / "both/report.html").read_text("utf-8")


def test_the_curves_of_several_models_are_compared_by_the_share_of_their_parts(runs, capsys):
    found = {}
    for name, layers in ("nodes", 2), ("deeper", 3):
        model, scores = tiny.model("llama", layers=layers), circuitjax.Scores.load(runs / name)
        options = {"metric": "kl", "num_random": 0, "out": runs / f"{name}_test"}
        found[f"{name}_test"] = circuitjax.evaluate(model, tiny.task(), scores, **options)
    with pytest.warns(circuitjax.InputWarning, match="Only the curves are compared"):
        tables = compare(runs, *found)
    printed = " ".join(capsys.readouterr().out.split())
    assert tables.keys() == {"circuits", "curves"}
    for name, curve in tables["curves"].groupby(tables["curves"]["run"]):
        np.testing.assert_allclose(curve["faithfulness"], found[name].curve["faithfulness"])
        assert f"{name} (" in printed and f"CPR is {found[name].cpr:.3f}" in printed
    assert tables["curves"]["run"].nunique() == 2
    folders = [str(runs / name) for name in (*found, "chosen")]
    main(["report", *folders, f"--out={runs}/three"])
    page = (runs / "three/report.html").read_text("utf-8")
    assert "Faithfulness by size" in page and "chosen has no curve" in page
    assert str(runs) not in page
    with pytest.raises(SystemExit, match="Only runs of evaluate"):
        main(["report", *folders, str(runs / "a")])
