"""Reports of scores by place, drawn from hand-made scores."""

import dataclasses
import html
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.patches import PathPatch

from circuitjax import Circuit
from circuitjax.api.compare_runs import compare_runs
from circuitjax.figures import place_labels, style
from circuitjax.parts.graph import Graph
from circuitjax.parts.kinds import parts_of
from circuitjax.reports import compare_runs as comparison
from circuitjax.reports import draw
from circuitjax.reports.attribution import attribute, estimates, places
from tests import made
from tests.reports import drawn

RUNS = Path(__file__).parents[1] / "data/releases/814adfa/finished"
GRAPH = Graph(n_layers=2, n_heads=2, n_kv_readers=2, d_mlp=3, d_model=8)
SPANS = ("IO", "S2", "END")
NODES = {"a0.h1@S2": -2, "a0.h0@S2": -0.5, "m0@IO": 1, "a1.h0@END": -3, "a1.h1@END": 0.25}
EDGES = {"input->m0@S2": -1, "m0->a1.h0<v>@S2": -2, "m0->a1.h1<q>@S2": 0.5, "a1.h0->logits@END": -4}

pytestmark = pytest.mark.filterwarnings("ignore::circuitjax.errors.InputWarning")


def placed(values, level="node", spans=SPANS, **fields):
    names = parts_of(GRAPH, level).names
    by_span = np.array([[values.get(f"{n}@{p}", 0.0) for n in names] for p in spans], float)
    own = {"spans": np.array(spans), "span_texts": np.array([f" t{p}" for p in spans])}
    own |= {"by_span": by_span, "stream_by_span": np.zeros((len(spans), 2))}
    return made.scores(level, names, by_span.sum(0), shape=GRAPH.shape, **(own | fields))


def linked():
    between = np.zeros((3, 3, 2, 2, 3))
    between[1, 2, 1, 0, 2], between[0, 2, 1, 0, 1], between[2, 2, 1, 0, 0] = -3, 1, -9
    return placed(EDGES, "edge", between_spans=between)


def sections(scores):
    found = [*places.sections(scores, "Score"), *estimates.sections(scores)]
    found += attribute._circuit(scores, RUNS / "nodes", None)
    return {section.name or "table": section for section in found}


def maps(section):
    panels = [axes for axes in section.figure.axes if axes.images]
    return {axes.get_title(): axes.images[0].get_array().tolist() for axes in panels}


def labels(ticks):
    return [tick.get_text() for tick in ticks]


def run(folder, scores, **audit):
    shutil.copytree(RUNS / "nodes", folder)
    scores.save(folder / "scores.npz")
    manifest = json.loads((folder / "run.json").read_text())
    manifest["audit"] |= {"clean": 3, "corrupted": -3, "best_label_accuracy": 1} | audit
    (folder / "run.json").write_text(json.dumps(manifest))
    return folder


def report(folder):
    return html.unescape(draw.write_report(folder).read_text("utf-8"))


def test_the_maps_have_layers_up_and_places_across():
    found = sections(placed(NODES, stream_by_span=np.array([[1, 2], [3, 4], [5, 6]])))
    assert maps(found["layers_by_place"]) == {
        "Residual stream": [[1, 3, 5], [2, 4, 6]],
        "MLP": [[1, 0, 0], [0, 0, 0]],
        "Attention": [[0, -2.5, 0], [0, 0, -2.75]],
    }
    first, *_, bar = found["layers_by_place"].figure.axes
    assert labels(first.get_xticklabels()) == ["“ tIO”  IO", "“ tS2”  S2", "“ tEND”  END"]
    assert not first.yaxis_inverted() and "not linear" in bar.get_ylabel()
    heads = labels(found["heads_by_place"].figure.axes[0].get_yticklabels())
    rows = dict(zip(heads, maps(found["heads_by_place"])[""], strict=True))
    assert rows["a0.h1"] == [0, -2, 0] and rows["a1.h0"] == [0, 0, -3]
    assert found["table"].table["name"].tolist() == sorted(NODES, key=lambda n: -abs(NODES[n]))


@pytest.mark.parametrize(
    ("level", "values"), [("edge", EDGES), ("neuron", {"m0.n0@S2": -2, "m0.n2@S2": 0.5})]
)
def test_an_mlp_sums_its_edges_or_its_neurons(level, values):
    assert maps(sections(placed(values, level))["layers_by_place"])["MLP"][0] == [0, -1.5, 0]


def test_what_exact_did_not_patch_is_not_drawn_as_zero():
    whole = placed(NODES)
    some = np.isin(whole.names, ["a0.h1", "m0"])
    by_span, estimate = whole.by_span[:, some], np.array([[0, 1.1], [2, 0], [0, 0]])
    scores = dataclasses.replace(whole, names=whole.names[some], mean=by_span.sum(0))
    scores = scores.with_details(by_span=by_span, estimate_by_span=estimate, estimate_method="eap")
    found = sections(scores)
    assert maps(found["layers_by_place"])["Attention"] == [[0, -2, 0], [None] * 3]
    assert "Only 2 of 6 nodes were scored" in found["layers_by_place"].text
    axes = found["agreement_by_place"].figure.axes[0]
    assert axes.collections[0].get_offsets().tolist() == [[1, 1.1], [-2, 2]]
    assert labels(axes.texts) == ["a0.h1@S2"]
    assert "2 scores that are not 0, eap has the right sign for 50%" in "".join(
        attribute.method_findings(scores)
    )


def test_a_long_prompt_shows_its_strongest_positions_and_then_all():
    spans = tuple(map(str, range(-300, 0)))
    values = {f"m0@{p}": -0.01 for p in spans} | {"m1@-297": -5, "a1.h0@-1": -0.02}
    found = sections(placed(values, spans=spans))
    ticks = labels(found["layers_by_place"].figure.axes[2].get_xticklabels())
    assert len(ticks) == 40 and {"“ t-297”  -297", "“ t-1”  -1"} <= set(ticks)
    assert "Only the 40 of 300 positions" in found["layers_by_place"].text
    everything = found["layers_at_all_places"]
    assert maps(everything)["MLP"][1][3] == -5
    axes = everything.figure.axes[2]
    ticks = dict(zip(axes.get_xticks(), labels(axes.get_xticklabels()), strict=True))
    assert len(ticks) <= 40 and ticks[299] == "“ t-1”  -1"
    assert found["circuit_by_place"].figure.get_figwidth() < 16


def test_the_page_says_why_the_first_places_are_blank():
    said = sections(placed({"a1.h0@END": -3}))["layers_by_place"].text
    assert "blank at the first 2 spans (IO to S2). Where the clean and the corrupted" in said
    assert "blank" not in sections(placed(NODES))["layers_by_place"].text


def test_any_text_stays_text(tmp_path):
    spans, texts = ("$^^$", "<b>", "終"), np.array(["$\\x$", "</td><script>\n", "東京"])
    scores = placed({"a0.h0@$^^$": -1, "a1.h0@終": 2}, spans=spans, span_texts=texts)
    checked = {"checked_exact": np.array([1.0, -2.0]), "checked_is_top": np.array([True, False])}
    scores = scores.with_details(checked=np.array(["a0.h0@$^^$", "a1.h0@終"]), **checked)
    raw = draw.write_report(run(tmp_path / "run", scores)).read_text("utf-8")
    assert "</td><script>" not in raw and "“</td><script>\\n”" in html.unescape(raw)
    assert "“東京”" in raw
    for name in "layers_by_place", "circuit_by_place", "spot_check":
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Glyph")
            sections(scores)[name].figure.draw_without_rendering()
    assert place_labels.legible("東") in ("東", "\\u6771") and place_labels.legible("é") == "é"


def test_the_circuit_follows_values_from_span_to_span_and_leaves_out_loose_edges():
    scores = linked()
    scores.between_spans[0, 2, 1, 0, 0] = 0.7
    section = sections(scores)["circuit_by_place"]
    drawn.assert_clear(section.figure)
    assert drawn.ends(section.figure) == {
        "input->m0@S2": ("input@S2", "m0@S2"),
        "m0->a1.h0<v>@S2": ("m0@S2", "a1.h0<v>@S2"),
        "a1.h0<v>@S2->END": ("a1.h0<v>@S2", "a1.h0@END"),
        "a1.h0<q>@IO->END": (None, "a1.h0@END"),
        "a1.h0->logits@END": ("a1.h0@END", "logits@END"),
    }
    (axes,) = section.figure.axes
    lines = {x.get_gid(): x for x in axes.patches if isinstance(x, PathPatch)}
    query, value = lines["a1.h0<q>@IO->END"], lines["a1.h0<v>@S2->END"]
    assert [to_hex(x.get_edgecolor()) for x in (query, value)] == [style.RED, style.BLUE]
    assert (
        query.get_linestyle() != value.get_linestyle()
        and "A dashed line" in section.graphs[0].about
    )
    assert {"“ tIO”\nIO", "q", "v"} <= set(labels(axes.texts))
    loose = placed({"m0->m1@S2": -1}, "edge")
    assert "circuit_by_place" not in sections(loose)


def test_a_spot_check_tells_top_from_random_and_names_what_disagrees():
    scores = placed(
        NODES,
        checked=np.array(["a1.h0@END", "a0.h1@S2", "a1.h1@END"]),
        checked_exact=np.array([-2.5, 1.0, 0.2]),
        checked_is_top=np.array([True, True, False]),
    )
    axes = sections(scores)["spot_check"].figure.axes[0]
    assert {x.get_label().strip(): x.get_offsets().tolist() for x in axes.collections} == {
        "Top parts": [[-2.5, -3], [1, -2]],
        "Random parts": [[0.2, 0.25]],
        "Disagrees": [[1, -2]],
    }
    assert [(x.get_text(), x.xy) for x in axes.texts] == [("a0.h1@S2", (1, -2))]
    assert to_hex(axes.collections[2].get_edgecolor()[0]) == style.RED


def test_findings_name_places_only_on_evidence(tmp_path):
    said = report(run(tmp_path / "able", linked()))
    assert "By span, these help most: a1.h0->logits@END, m0->a1.h0<v>@S2, input->m0@S2." in said
    assert "help most: a1.h0<v>@S2->END. These are most against the task: a1.h0<k>@IO->END" in said
    assert "At END (in one example, “ tEND”), these heads help most: a1.h0." in said
    assert "help most" not in report(run(tmp_path / "unable", linked(), clean=-4))
    said = report(run(tmp_path / "zero", placed({})))
    assert "Every score is 0" in said and "by span" not in said
    said = report(run(tmp_path / "cancelling", placed({"m0@IO": 1, "m0@END": -1})))
    assert "Every score is 0" not in said and "these help most: m0@END" in said


def evaluation(folder, scores, kept):
    source = next(x.parent for x in RUNS.glob("*/faithfulness.csv"))
    shutil.copytree(source, folder)
    Circuit.of(scores).keeping(kept).save(folder / "circuit.json")
    manifest = json.loads((folder / "run.json").read_text())
    manifest["settings"]["places"] = scores.spans.tolist()
    (folder / "run.json").write_text(json.dumps(manifest))
    return folder


def test_an_evaluation_counts_parts_by_place(tmp_path):
    folder = evaluation(tmp_path / "run", linked(), ["input->m0@S2"])
    summary = json.loads((folder / "summary.json").read_text())
    summary |= {"level": "edge", "parts": 900, "scored_parts": 9, "beats_empty": True}
    (folder / "summary.json").write_text(json.dumps(summary))
    said = report(folder)
    assert "of 900 edges by span" in said and "Only 9 edges by span have a score other" in said
    assert "Each edge counts once for each span, and there are 3." in said


def compared(first, second):
    tables = compare_runs(first, second, first.parent / f"{first.name}-{second.name}")
    largest = tables["differences"].iloc[0]
    return " ".join(comparison.findings(tables)), (largest["name"], largest["difference"])


def test_runs_are_compared_by_place_only_where_the_places_are_the_same(tmp_path):
    moved = NODES | {"a1.h0@END": 0, "a1.h0@S2": -4}
    first = run(tmp_path / "first", placed(NODES))
    said, largest = compared(first, run(tmp_path / "same", placed(moved, spans=SPANS[::-1])))
    assert "18 nodes, compared by span" in said and largest == ("a1.h0@S2", -4)
    said, largest = compared(first, run(tmp_path / "edges", linked()))
    assert "18 nodes, compared by span" in said and largest == ("a0.h1@S2", 2)
    other = placed(moved, spans=(*SPANS, "S1"))
    whole = made.scores("node", other.names, other.mean, shape=GRAPH.shape)
    for name, scores in ("other", other), ("whole", whole):
        said, largest = compared(first, run(tmp_path / name, scores))
        assert "6 nodes, compared as whole parts" in said and largest == ("a1.h0", -1)


def test_evaluated_circuits_are_compared_by_place_too(tmp_path):
    first = evaluation(tmp_path / "first", linked(), ["m0->logits@S2", "a1.h0<v>@S2->END"])
    second = evaluation(tmp_path / "second", linked(), ["m0->logits@END", "a1.h0<v>@S2->END"])
    said, _ = compared(first, second)
    assert "compared by span" in said and "keep 2 and 2, of which 1 are in both" in said
    by_position = placed({"input->m0@-2": -1, "input->m0@-1": -5}, "edge", ("-2", "-1"))
    said, largest = compared(first, evaluation(tmp_path / "third", by_position, ["m0->logits@-1"]))
    assert "as whole parts" in said and "keep 1 and 1, of which 1 are in both" in said
    assert largest == ("input->m0", -5)
