import dataclasses
import inspect
import json
import pkgutil

import numpy as np
import pandas as pd
import pytest

import circuitjax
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
    inputs,
    ours,
    results,
    runner,
    search,
    suites,
    timing,
    workload,
)
from experiments.benchmarks.cases import Case
from experiments.benchmarks.results import Outcome
from experiments.benchmarks.suites import Sizes
from experiments.benchmarks.workload import Job
from tests import tiny

ROWS = np.arange(12.0).reshape(4, 3)
CASES = {case.name: case for case in suites.all_cases(Sizes())}


def check(**arrays):
    theirs = Outcome(dataclasses.replace(CASES["hooks_nodes"], job=Job(count=2)), arrays=arrays)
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
    with pytest.raises(InputError, match="A suite is 'sweeps'"):
        suites.choose(Sizes(), ["sweeps"], [], with_peers=False)


def test_masks_are_distinct_and_start_in_the_first_layer():
    keep = workload.random_masks(64, 12, 12)
    assert len(np.unique(keep, axis=0)) == 64
    assert set((~keep).sum(1)) == {16} and set((~keep).argmax(1) // 13) == {0}
    np.testing.assert_array_equal(workload.random_masks(8, 12, 12), keep[:8])


def test_every_case_has_a_function_and_comes_after_its_reference():
    pytest.importorskip("torch")
    names = list(CASES)
    assert len(names) == len(suites.all_cases(Sizes()))
    for place, case in enumerate(CASES.values()):
        assert case.reference is None or case.reference in names[:place]
        assert set(case.baselines) <= set(names)
        if not case.is_peer:
            function = pkgutil.resolve_name(f"experiments.benchmarks.{case.function}")
            inspect.signature(function).bind(case.job, **case.arguments)


def test_a_rate_is_the_median_of_the_passes_after_the_first(monkeypatch):
    seconds = iter([9, 1, 4, 2])
    monkeypatch.setattr(timing, "timed", lambda work: (work(), next(seconds)))
    _, found = timing.measure(list, units=8, repeats=3)
    assert [found[name] for name in ("first_s", "rate_low", "rate", "rate_high")] == [9, 2, 4, 8]


def test_a_failed_case_is_recorded_and_the_next_has_its_own_memory(tmp_path):
    broken = Case("sweep", "broken", "workload.missing")
    # Any function of a job that returns a dict is a case, and this one needs only NumPy.
    light = Case("sweep", "light", "workload.dataclasses.asdict", Job(count=3))
    dead = Case("sweep", "dead", "workload.missing", variables={"PYTHONHASHSEED": "none"})
    with pytest.raises(SystemExit, match="Failed: broken, dead"):  # noqa: SIM117
        with runner.benchmark(tmp_path, "benchmark") as running:
            running.run([broken, dead, light])

    first, second, third = json.loads((tmp_path / "benchmark.json").read_text())["cases"]
    assert "has no attribute 'missing'" in first["error"]
    assert second["error"].startswith("Exit status")
    assert third["values"]["count"] == 3
    assert 0.01 < third["values"]["peak_gb"] < 0.1  # With JAX imported, this process is larger.
    status = pd.read_csv(tmp_path / "benchmark.csv").groupby("case").status.first().to_dict()
    assert status == {"broken": "failed", "dead": "failed", "light": "ok"}
    with pytest.raises(InputError, match="already holds"), runner.benchmark(tmp_path, "benchmark"):
        pass


def test_the_hooks_give_the_reference_scores_and_ablations(data):
    pytest.importorskip("torch")
    from experiments.benchmarks import hooks

    source = find_model(workload.MODEL)
    expected = np.load(data / "node_scores.npz")
    answers = pd.read_csv(data / "ioi16.csv")[["correct_idx", "incorrect_idx"]].to_numpy()
    arrays = (expected["clean_tokens"], expected["corrupted_tokens"], answers)
    model, pairs = hooks.load(str(source.folder)), workload.Tokens(*arrays).first(2)
    scores = hooks.node_scores(model, "eap", pairs, 32)
    np.testing.assert_allclose(scores, expected["per_example"][:2], rtol=0, atol=2e-4)

    sets = json.loads((data / "zero_ablation.json").read_text()).values()
    names = Nodes(graph_of(source.config)).names
    keep = np.array([~np.isin(names, ablated["components"]) for ablated in sets])
    metric = [ablated["logit_diff"][:2] for ablated in sets]
    np.testing.assert_allclose(
        hooks.zero_ablation(model, keep, pairs, 64), metric, rtol=0, atol=2e-4
    )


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
    inputs.write_ioi(tmp_path, 3)
    monkeypatch.setenv(workload.FOLDER_VARIABLE, str(tmp_path))
    job = Job(count=3, pairs="apart")
    examples, theirs = inputs.load_pairs(source, job).examples, workload.ioi(job)
    assert [list(each.corrupted) for each in examples] == theirs.corrupted_BT.tolist()
    for copies in 1, 10:
        task = inputs.load_pairs(source, job.but(copies=copies))
        assert Pairs.of(source, task, None).suffix_lengths == [15 * copies] * 3


def test_padding_and_ablated_parts_are_not_useful_work(monkeypatch):
    model = tiny.model("gpt2")
    examples = [Example((1,) * size, (2,) * size, (3,), (4,)) for size in (2, 6)]
    task = Task("two", tuple(examples))
    packed = counts.attribution(model, task, Job(), 1)
    monkeypatch.setattr(counts.planning, "_packed", lambda *_: [])
    plain = counts.attribution(model, task, Job(), 1)
    assert packed["padding"] == 0 and plain["padding"] == pytest.approx(4 / 12)
    assert packed["useful_gflops"] == plain["useful_gflops"]
    nothing, intact = (counts.sweep_flops(model, task, np.full((1, 10), x)) for x in (False, True))
    assert nothing == pytest.approx(2 * 2 * 16 * tiny.VOCAB)
    assert intact == pytest.approx(sweep_flops(model.config, examples))
    top_apart = np.arange(10) != np.array([[5], [6]])
    both, one = (counts.sweep_flops(model, task, keep) for keep in (top_apart, top_apart[:1]))
    first_layer = 6 * cost.token_flops(model.config) / 2  # The short prompt starts the long one.
    assert 2 * one - both == pytest.approx(first_layer)


def test_the_chart_has_only_tools_that_agree():
    def outcome(name, rate, error=""):
        return Outcome(
            CASES[name], dict.fromkeys(("rate", "rate_low", "rate_high"), rate), error=error
        )

    own = [outcome("edges", 40), outcome("sweep", 100), outcome("lens_edges", 1, "It differs.")]
    assert chart.draw(own) is None
    (panel,) = chart.draw([*own, outcome("auto_circuit_edges", 2)]).axes
    assert [label.get_text() for label in panel.get_yticklabels()] == ["circuitjax", "auto-circuit"]
    assert [bar.get_width() for bar in panel.patches] == [40, 2]


@pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_hooks_give_the_same_attribution_graphs(family, tmp_path):
    pytest.importorskip("torch")
    from experiments.benchmarks import graph_hooks, hooks

    folder = tiny.save(tiny.hugging_face(family, layers=3), tmp_path)
    tokens = np.random.default_rng(0).integers(0, 256, (3, graph_work.TOKENS + 1))
    graphs = map(
        ours.plain, circuitjax.explain(folder, tokens[:, :-1], target=tokens[:, -1], progress=False)
    )
    theirs = graph_hooks.graphs(hooks.load(str(folder)), tokens, 2)
    for found, expected in zip(theirs, graphs, strict=True):
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=0, atol=1e-4)
    before = graph_work.fingerprint(found)
    found.weights_RS[np.abs(found.attribution_E).argmax(), 0] += 1
    assert np.abs(graph_work.fingerprint(found) - before).max() > CASES["hooks_graphs"].tolerance


def test_the_search_has_32_texts_of_two_tokens_and_one():
    source = find_model(workload.SMALL_MODEL)
    for name, count in ("many_texts", 32), ("one_text", 1):
        texts = search.two_token_texts(source, CASES[name].job.count)
        assert [len(source.tokenizer.encode(text)) for text in set(texts)] == [2] * count


def test_the_hooks_survey_what_each_text_gives_alone(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    from experiments.benchmarks import hooks, survey_hooks

    monkeypatch.setattr(survey_hooks, "_BATCH_SIZE", 2)
    monkeypatch.setattr(survey_hooks, "_LOGIT_ROWS", 4)
    folder = tiny.save(tiny.hugging_face("gpt2"), tmp_path)
    model, rng = hooks.load(str(folder)), np.random.default_rng(0)
    ids = [rng.integers(0, 256, size).tolist() for size in (7, 2, 5, 2, 9)]
    found = survey_hooks.survey(model, ids, layer=1, top_n=3)

    losses = [float(model(x, labels=x).loss) for x in (torch.tensor([text]) for text in ids)]
    assert found.loss == pytest.approx(np.average(losses, weights=[6, 1, 4, 1, 8]), abs=1e-5)
    seen = circuitjax.forward(folder, ids, cache="m1.n*")
    neurons_BTF = np.asarray(seen["m1.n*"])
    neurons_NF = neurons_BTF[:, 1:][seen.mask[:, 1:]]
    np.testing.assert_allclose(found.mean_F, neurons_NF.mean(0), atol=1e-5)
    np.testing.assert_allclose(found.firing_rate_F, (neurons_NF > 0).mean(0))
    largest_BF = [row_TF[1 : len(x)].max(0) for row_TF, x in zip(neurons_BTF, ids, strict=True)]
    np.testing.assert_allclose(found.top_XF, np.sort(largest_BF, 0)[:-4:-1], atol=1e-5)
    at_places_XF = neurons_BTF[found.text_XF, found.position_XF, np.arange(neurons_NF.shape[1])]
    np.testing.assert_allclose(at_places_XF, found.top_XF, atol=1e-5)
