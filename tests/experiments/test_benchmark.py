import json

import numpy as np
import pandas as pd
import pytest

from circuitjax.api.explain import explain
from circuitjax.errors import InputError
from circuitjax.models import cost
from circuitjax.models.model import find_model
from circuitjax.parts.graph import graph_of
from circuitjax.parts.kinds import Nodes
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.tree_sweep import sweep_flops
from circuitjax.tasks.task import Example, Task
from experiments.benchmarks import (
    chart,
    counts,
    graph_work,
    graphs,
    results,
    runner,
    suites,
    workload,
)
from experiments.benchmarks.cases import Case, Sizes
from experiments.benchmarks.results import Outcome
from tests import tiny

ROWS = np.arange(12.0).reshape(4, 3)
CASES = {case.name: case for case in suites.all_cases(Sizes())}


def check(**arrays):
    theirs = Outcome(CASES["hooks_nodes"], {"examples": 2}, arrays)
    return results.checked(theirs, Outcome(CASES["nodes"], arrays={"rows": ROWS}))


@pytest.mark.parametrize("kind, scores", [("rows", ROWS[:2]), ("mean", ROWS[:2].mean(0))])
def test_scores_are_checked_against_the_same_examples(kind, scores):
    near, far = (check(**{kind: scores - np.array([0, gap, 0])}) for gap in (1e-4, 3e-4))
    assert not near.error
    assert near.values["difference"] == pytest.approx(1e-4)
    assert "differs from nodes by 3.0e-04" in far.error
    assert "not finite" in check(**{kind: scores * np.array([1, np.nan, 1])}).error
    assert "shape" in check(**{kind: scores[..., :1]}).error


def test_a_case_is_not_passed_when_its_reference_failed():
    theirs = Outcome(CASES["hooks_nodes"], arrays={"rows": ROWS})
    assert "nodes failed" in results.checked(theirs, Outcome(CASES["nodes"], error="Killed")).error


def test_ratios_leave_out_a_baseline_that_disagrees():
    outcomes = results.with_ratios(
        [
            Outcome(CASES["peak_xla"], {"gflops": 400.0}),
            Outcome(CASES["edges"], {"rate": 40.0, "useful_gflops": 100.0}),
            Outcome(CASES["hooks_nodes"], {"rate": 16.0}),
            Outcome(CASES["auto_circuit_edges"], {"rate": 2.0}),
            Outcome(CASES["lens_edges"], {"rate": 0.2}, error="It differs."),
            Outcome(CASES["tested_circuit"], {"cold": {"evaluate_s": 900.0}}),
        ]
    )
    table = results.tidy(outcomes).set_index(["case", "quantity"])
    assert table.loc["edges"].value.to_dict() == {
        "rate": 40,
        "useful_gflops": 100,
        "speedup.hooks_nodes": 2.5,
        "speedup.auto_circuit_edges": 20,
        "share_of_peak": 0.25,
    }
    assert table.loc["tested_circuit"].value.to_dict() == {"cold.evaluate_s": 900}
    printed = results.summary(outcomes)
    for part in ("25%", "2.50 times as fast as hooks_nodes", "lens_edges FAILED"):
        assert part in printed


def test_the_peak_is_the_best_of_rounds_between_the_suites():
    chosen = suites.choose(Sizes(), suites.SUITES, ["nodes", "sweep"], with_peers=False)
    turns = [case.name for case in suites.schedule(chosen)]
    assert turns == ["peak_xla", "nodes", "peak_xla", "float64", "sweep", "peak_xla"]
    best = None
    for gflops in 130, 170, 150:
        best = results.best_round(best, Outcome(CASES["peak_xla"], {"gflops": gflops}))
    assert best.values == {"gflops": 170, "rounds": [130, 170, 150]}
    failed = Outcome(CASES["peak_xla"], error="Killed")
    assert results.best_round(best, failed).error == "Killed"
    others = (
        Outcome(CASES["peak_torch"], {"gflops": 9}),
        Outcome(CASES["nodes"], {"useful_gflops": 8}),
    )
    assert "share_of_peak" not in results.with_ratios([failed, *others])[2].values


def test_chosen_cases_bring_their_references():
    chosen = suites.choose(Sizes(), suites.SUITES, ["lens_edges"], with_peers=True)
    assert [case.name for case in chosen] == ["peak_xla", "edge_reference", "lens_edges"]
    chosen = suites.choose(Sizes(), ["attribution"], [], with_peers=False)
    assert {case.environment for case in chosen} == {"jax", "torch"}
    assert {case.suite for case in chosen} == {"machine", "attribution"}
    with pytest.raises(InputError, match="--peers"):
        suites.choose(Sizes(), suites.SUITES, ["lens_edges"], with_peers=False)
    with pytest.raises(InputError, match="no suite 'sweeps'"):
        suites.choose(Sizes(), ["sweeps"], [], with_peers=False)


def test_masks_are_distinct_and_start_in_the_first_layer():
    keep = workload.random_masks(64)
    assert len(np.unique(keep, axis=0)) == 64
    assert set((~keep).sum(1)) == {16} and set((~keep).argmax(1) // 13) == {0}
    np.testing.assert_array_equal(workload.random_masks(8), keep[:8])


def test_a_failed_case_is_recorded_and_the_next_has_its_own_memory(tmp_path):
    broken = Case("sweep", "broken", "workload.missing")
    # Any function that returns a dict is a case, and this one is instant.
    light = Case("sweep", "light", "timing._rates", {"seconds": [1, 4, 2], "units": 8})
    sizes = Sizes(num_examples=2, sweep_examples=2)
    runner.run_cases([broken, light], sizes, tmp_path)

    first, second = json.loads((tmp_path / "benchmark.json").read_text())["cases"]
    assert "has no attribute 'missing'" in first["error"]
    assert [second["values"][name] for name in ("rate_low", "rate", "rate_high")] == [2, 4, 8]
    assert 0.01 < second["values"]["peak_gb"] < 0.1  # With JAX imported, this process is larger.
    table = pd.read_csv(tmp_path / "benchmark.csv")
    assert table.groupby("case").status.first().to_dict() == {"broken": "failed", "light": "ok"}
    with pytest.raises(InputError, match="already holds"):
        runner.run_cases([light], sizes, tmp_path)


def test_the_hooks_give_the_reference_scores_and_ablations(data):
    pytest.importorskip("torch")
    from experiments.benchmarks import hooks

    source = find_model(workload.MODEL)
    expected = np.load(data / "node_scores.npz")
    answers = pd.read_csv(data / "ioi16.csv")[["correct_idx", "incorrect_idx"]].to_numpy()
    arrays = (expected["clean_tokens"], expected["corrupted_tokens"], answers)
    pairs = workload.Workload(str(source.folder), *(array[:2] for array in arrays), [], [])
    model = hooks.load(pairs.folder)
    scores = hooks.node_scores(model, pairs, 2)
    np.testing.assert_allclose(scores, expected["per_example"][:2], rtol=0, atol=2e-4)

    sets = json.loads((data / "zero_ablation.json").read_text()).values()
    names = Nodes(graph_of(source.config)).names
    keep = np.array([~np.isin(names, ablated["components"]) for ablated in sets])
    metric = [ablated["logit_diff"][:2] for ablated in sets]
    np.testing.assert_allclose(hooks.zero_ablation(model, pairs, keep), metric, rtol=0, atol=2e-4)


def test_growth_and_each_dtypes_own_peak():
    outcomes = results.with_ratios(
        [
            Outcome(CASES["peak_xla"], {"gflops": 400.0}),
            Outcome(CASES["peak_bfloat16"], {"gflops": 800.0}),
            Outcome(CASES["bfloat16"], {"useful_gflops": 200.0}),
            Outcome(CASES["many_masks_tenth"], {"rate": 1, "pass_s": 2.0, "peak_gb": 1.0}),
            Outcome(CASES["many_masks"], {"rate": 1, "pass_s": 19.0, "peak_gb": 1.1}),
        ]
    )
    assert outcomes[2].values["share_of_peak"] == 0.25
    assert "9.5 times the time of many_masks_tenth, and 1.10 times" in results.summary(outcomes)
    chosen = suites.choose(Sizes(), [], ["bfloat16", "hooks_nodes"], with_peers=False)
    assert {"peak_bfloat16", "nodes"} < {case.name for case in chosen}


def test_hard_pairs_share_nothing_and_are_the_same_for_the_hooks(tmp_path, monkeypatch):
    source = find_model(workload.MODEL)
    workload.write(tmp_path / "pairs.npz", 3)
    monkeypatch.setenv(workload.VARIABLE, str(tmp_path / "pairs.npz"))
    ours, theirs = workload.load_pairs(source, 3, "apart"), workload.Workload.read(3, "apart")
    assert [list(each.corrupted) for each in ours.examples] == theirs.corrupted_BT.tolist()
    for copies in 1, 10:
        task = workload.load_pairs(source, 3, "apart", copies)
        assert Pairs.of(source, task, None).suffix_lengths == [15 * copies] * 3


def test_padding_and_ablated_parts_are_not_useful_work():
    model = tiny.model("gpt2")
    examples = [Example((1,) * size, (2,) * size, (3,), (4,)) for size in (2, 6)]
    task = Task("two", tuple(examples))
    assert counts.attribution(model, task, "node").padding == pytest.approx(4 / 12)
    nothing, intact = (counts.sweep(model, task, np.full((1, 10), kept)) for kept in (False, True))
    assert nothing.flops == pytest.approx(2 * 2 * 16 * tiny.VOCAB)
    assert intact.flops == pytest.approx(sweep_flops(model.config, examples))
    top_apart = np.arange(10) != np.array([[5], [6]])
    both, one = (counts.sweep(model, task, keep).flops for keep in (top_apart, top_apart[:1]))
    first_layer = 6 * cost.token_flops(model.config) / 2  # The short prompt starts the long one.
    assert 2 * one - both == pytest.approx(first_layer)


def test_the_chart_has_only_tools_that_agree():
    def outcome(name, rate, error=""):
        return Outcome(
            CASES[name], dict.fromkeys(("rate", "rate_low", "rate_high"), rate), error=error
        )

    ours = [outcome("edges", 40), outcome("sweep", 100), outcome("lens_edges", 1, "It differs.")]
    assert chart.draw(ours) is None
    (panel,) = chart.draw([*ours, outcome("auto_circuit_edges", 2)]).axes
    assert [label.get_text() for label in panel.get_yticklabels()] == ["circuitjax", "auto-circuit"]
    assert [bar.get_width() for bar in panel.patches] == [40, 2]


@pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_hooks_give_the_same_attribution_graphs(family, tmp_path):
    pytest.importorskip("torch")
    from experiments.benchmarks import graph_hooks, hooks

    folder = tiny.save(tiny.hugging_face(family, layers=3), tmp_path)
    tokens = np.random.default_rng(0).integers(0, 256, (3, graph_work.TOKENS + 1))
    ours = map(graphs.plain, explain(folder, tokens[:, :-1], target=tokens[:, -1], progress=False))
    theirs = graph_hooks.graphs(hooks.load(str(folder)), tokens, 2)
    for found, expected in zip(theirs, ours, strict=True):
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=0, atol=1e-4)
    before = graph_work.fingerprint(found)
    found.weights_RS[np.abs(found.attribution_E).argmax(), 0] += 1
    assert np.abs(graph_work.fingerprint(found) - before).max() > CASES["hooks_graphs"].tolerance
