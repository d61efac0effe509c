"""The report of `circuitjax attribute`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from circuitjax.api.audit import Audit
from circuitjax.errors import InputError
from circuitjax.figures import charts, style, values
from circuitjax.parts.ranking import largest
from circuitjax.reports import examples
from circuitjax.reports.attribution import estimates, features, places
from circuitjax.reports.page import Section, write_page
from circuitjax.requests.method import METHODS, is_share, is_signed
from circuitjax.results import conservation, spot_checks
from circuitjax.results.place_scores import place_word
from circuitjax.results.plots import score_figures, viewers
from circuitjax.results.scores import Scores, example_scores
from circuitjax.runs.folder import read_manifest

_SUMS = {
    "node": "",
    "neuron": " An MLP shows the sum of its neurons' scores.",
    "expert": " An MLP shows the sum of its experts' scores.",
    "edge": " The left map sums the scores of each node's outgoing edges. The right one shows its "
    "direct effect alone. They differ where later nodes amplify that effect or undo it.",
}
_MOST_POINTS, _MOST_NODES = 500, 20


def write(folder: Path, survey: Path | None = None) -> None:
    """Draws the page from `run.json`, `scores.npz` and any `activity.json`."""
    manifest, scores = read_manifest(folder), Scores.load(folder)
    if "audit" not in manifest or scores.shape is None:
        raise InputError("Its manifest has no results.")
    sections = (
        [*_circuit(scores, folder, survey), *_sections(scores)] if _has_scores(scores) else []
    )
    title = f"Attribution of {manifest['settings']['model']} on {manifest['task']}: {scores.method}"
    write_page(folder, title, sections, _findings(scores, manifest["audit"]))


def _has_scores(scores: Scores) -> bool:
    """A part's scores at its places may cancel."""
    return bool(scores.mean.any() or (scores.by_span is not None and scores.by_span.any()))


def _sections(scores: Scores) -> list[Section]:
    meaning, label = _meaning(scores), score_figures.label_of(scores)
    if scores.per_example is not None and scores.per_example.shape[0] > 1:
        meaning += " Lines span the middle 80% of the examples."
    table = scores.to_frame().head(score_figures.BARS)
    sections = [
        *([] if scores.dictionaries else [_by_node(scores)]),
        Section("The largest scores", meaning, table, score_figures.bars(scores), "largest"),
        *(features.sections if scores.dictionaries else places.sections)(scores, label),
        *_spread(scores, label),
    ]
    if scores.estimate is not None:
        text = "Each point is one part. On the line, the approximation is exact."
        if is_share(scores.estimate_method):
            text = "Each point is one part. On the line, its share equals its effect alone."
        titles = "Exact patching", scores.estimate_method
        figure = charts.scatter({"": scores.to_frame()}, "score", "estimate", titles)
        sections.append(Section("The approximation", text, None, figure, "agreement"))
    return [*sections, *estimates.sections(scores)]


def _by_node(scores: Scores) -> Section:
    text = "This method tells how much a part matters, and not whether it helps."
    if is_signed(scores.method):
        text = "Blue helps the task, and red works against it."
    text += _SUMS[scores.level]
    table = viewers.node_scores(scores).to_frame().query("score != 0").head(_MOST_NODES)
    table.insert(0, "rank", range(1, len(table) + 1))
    figure = score_figures.node_map(scores)
    return Section("Heads and MLPs", text, table, figure, "heads", is_open=True)


def _findings(scores: Scores, audit: dict[str, Any]) -> list[str]:
    """The parts that matter, or why none is named, and then the metric and the accuracy."""
    count, metric, ends = audit["sampled"], audit["metric"], (audit["clean"], audit["corrupted"])
    if scores.clean is not None and scores.corrupted is not None and scores.metric == metric:
        count, ends = len(scores.clean), (scores.clean.mean(), scores.corrupted.mean())
    top_token, best_label = audit["top_token_accuracy"], audit["best_label_accuracy"]
    found = [
        f"Over {count:,} examples, {metric} is {ends[0]:.3g} on the clean prompts and "
        f"{ends[1]:.3g} on the corrupted ones."
    ]
    if top_token is not None:  # A `Readout` has none.
        by_label = f", and beats the wrong answers in {best_label:.0%}"
        found.append(
            f"In a sample of {audit['sampled']}, the correct answer is the model's top prediction "
            f"in {top_token:.0%}{by_label if audit.get('has_wrong_answers', True) else ''}."
        )
    if audit["examples"] == 1:
        found = [
            f"On the one example, {metric} is {ends[0]:.3g} on the clean prompt and {ends[1]:.3g} "
            "on the corrupted one.",
            "One example gives no accuracy and no spread. The scores describe that pair of "
            "prompts, and are no evidence about the task.",
        ]
    is_unable = ends[0] <= ends[1] or not Audit(**audit).beats_chance
    if not _has_scores(scores):
        answer = ["Every score is 0, so no part is found. Check the pairs and the metric."]
    elif is_unable:
        answer = [
            "These examples do not show that the model can do the task, so the scores are no "
            "evidence of a circuit for it. They show only which parts matter most to its output."
        ]
    else:
        answer = [f"These {_top(scores)}"]
        if scores.level in ("edge", "neuron", "expert"):
            nodes = viewers.node_scores(scores)
            is_head = np.strings.startswith(nodes.names, "a")
            heads = dataclasses.replace(nodes, names=nodes.names[is_head], mean=nodes.mean[is_head])
            summed = "With their edges' scores summed" if scores.level == "edge" else "Taken whole"
            answer.append(f"{summed}, these heads {_top(heads)}")
    more = method_findings(scores, is_aligned=bool(audit.get("alignment")))
    if _has_scores(scores) and not is_unable and is_signed(scores.method):
        more = [*(features.findings(scores) if scores.dictionaries else []), *more]
        answer += (by_place := places.findings(scores))[:1]
        more = [*by_place[1:], *more]
    return [*found, *answer, *more] if audit["examples"] == 1 else [*answer, *found, *more]


def _top(scores: Scores) -> str:
    """The end of a sentence about the parts that matter most."""
    helpful = ", ".join(n for n, x in scores.top(3, ranking="helpful").items() if x < 0) or "none"
    harmful = ", ".join(n for n, x in scores.top(3, ranking="signed").items() if x > 0) or "none"
    if is_signed(scores.method):
        return f"help most: {helpful}. These are most against the task: {harmful}."
    return f"matter most, for the task or against it: {helpful}."


def method_findings(scores: Scores, *, is_aligned: bool = False) -> list[str]:
    """What a method found besides its scores. Aligned pairs have prompts of unequal length."""
    found = []
    if (error_B := scores.conservation_error) is not None:
        assert scores.clean is not None and scores.corrupted is not None
        ends = scores.clean, scores.corrupted
        found.append(conservation.finding(error_B, *ends, is_aligned=is_aligned))
    if scores.checked is not None:
        found.append(spot_checks.finding(scores, by_rank=is_share(scores.method)))
    if scores.kept is not None:
        kept = f"{scores.kept.sum():,} of {len(scores.kept):,}"
        found.append(f"The circuit keeps {kept} {scores.level}s.")
    if scores.estimate is not None and (scores.mean.any() or scores.estimate.any()):
        found += _agreement(scores, f"On these {len(scores.names):,} {scores.level}s")
    if scores.spans is not None and (flat := estimates.patched_by_place(scores)):
        which = f"By {place_word(scores.spans)}, on the {len(flat.names):,} scores that are not 0"
        found.append(" ".join(_agreement(flat, which)))
    return found


def _agreement(scores: Scores, which: str) -> list[str]:
    found = scores.agreement()
    said = f"{which}, {scores.estimate_method} has the right sign for {found['same_sign']:.0%}"
    if not is_share(scores.estimate_method):  # A share is not meant to have an effect's size.
        said += f", and is off by {found['mean_error']:.3g} on average"
    sentences = [f"{said}."]
    if "pearson" in found:
        sentences.append(
            f"Its correlation with the truth is {found['pearson']:.2f} "
            f"({found['spearman']:.2f} by rank)."
        )
    if "top_10" in found:
        sentences.append(f"{10 * found['top_10']:.0f} of the ten largest are among its own ten.")
    return sentences


def _meaning(scores: Scores) -> str:
    if (row := METHODS.get(scores.method)) is None:
        return f"The scores are from {scores.method}, which is not a method of circuitjax."
    return f"A score is {row.meaning}."


def _circuit(scores: Scores, folder: Path, survey: Path | None) -> Iterator[Section]:
    """The viewer, with the figure of each of its graphs."""
    graphs = examples.added(viewers.of_scores(scores), folder, survey)
    if not graphs:
        yield Section("The circuit", "No scored edge is on a path from the input to the logits.")
    for graph in graphs:
        name = "circuit_by_place" if graph.drawings[graph.first]["columns"] else "circuit"
        yield Section("The circuit", figure=graph.figure(), name=name, graphs=graphs)


def _spread(scores: Scores, label: str) -> Iterator[Section]:
    """The metric and the largest scores of each example, where the run stored them."""
    has_metric, has_scores = scores.clean is not None, scores.per_example is not None
    stored = scores.per_example if scores.clean is None else scores.clean
    if stored is None or stored.shape[0] == 1:
        return
    figure, (panels,) = style.panels(1, has_metric + has_scores, size=(4.8, 3.2))
    text = []
    if scores.clean is not None and scores.corrupted is not None:
        bins = np.histogram_bin_edges([*scores.clean, *scores.corrupted], 30)
        for name, colour in ("clean", style.BLUE), ("corrupted", style.ORANGE):
            bars: Any = panels[0].hist(getattr(scores, name), bins, color=colour, alpha=0.7)[2]
            bars.set_label(name)
        panels[0].set(xlabel=style.plain(scores.metric), ylabel="Examples")
        panels[0].locator_params(axis="y", integer=True)
        panels[0].legend(**style.LEGEND)
        text.append("The metric on each pair of prompts.")
    if scores.per_example is not None:
        order = largest(scores.mean, score_figures.BARS // 2)
        step = -(-stored.shape[0] // _MOST_POINTS)
        values_BE = example_scores(scores, order)[::step]
        jitter_BE = np.random.default_rng(0).uniform(-0.3, 0.3, values_BE.shape)
        places_BE, size = np.arange(len(order)) + jitter_BE, 5 if len(values_BE) > 40 else 16
        colours = np.where(values_BE < 0, style.BLUE, style.RED).ravel()
        look: dict[str, Any] = {"alpha": 0.5, "linewidths": 0, "rasterized": True}
        points = panels[-1].scatter(values_BE, places_BE, size, colours, **look)
        values.name(points, np.broadcast_to(scores.names[order], values_BE.shape))
        panels[-1].axvline(0, **style.GUIDE)
        panels[-1].set_yticks(range(len(order)), scores.names[order])
        panels[-1].set(xlabel=label, ylim=(len(order) - 0.5, -0.5))
        text.append("The largest scores, with a point for each example.")
    else:
        text.append("With --per_example, the scores' own spread is shown too.")
    yield Section("The spread across examples", " ".join(text), None, figure, "spread")
