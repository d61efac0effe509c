"""The report of `circuitjax evaluate`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from circuitjax import storage
from circuitjax.errors import InputError
from circuitjax.figures.display import counted
from circuitjax.intervals import describe
from circuitjax.parts.kinds import Edges
from circuitjax.reports import examples
from circuitjax.reports.page import Section, write_page
from circuitjax.results import evidence
from circuitjax.results.circuit import Circuit
from circuitjax.results.evaluation import CHECKS_FILE, has_checks
from circuitjax.results.place_scores import place_word
from circuitjax.results.plots import viewers
from circuitjax.results.plots.curves import curves, parts_in_words
from circuitjax.results.scores import Scores
from circuitjax.runs.folder import read_manifest
from circuitjax.runs.summary import read_summary

_ORDERS = {"absolute": "largest absolute scores first", "helpful": "most helpful parts first"}
_FAITHFULNESS = (
    "Faithfulness = (circuit - empty circuit) / (model - empty circuit), of the mean metric."
)
_CHECKS = (
    "Drop is the faithfulness that the circuit loses without the part, with its 95% interval. "
    "Frequency is the share of resamples of the scored pairs that select the part again."
)
_HELD_OUT = {
    True: "These examples were held out: none of them was used to make the scores.",
    False: "These examples were not held out: some were used to make the scores.",
    None: "It is not known whether these examples were used to find the circuit.",
}


def write(folder: Path, survey: Path | None = None) -> None:
    """Draws the page from `run.json`, `summary.json`, `faithfulness.csv` and `circuit.json`."""
    manifest, summary = read_manifest(folder), read_summary(folder)
    if "method" not in manifest:
        raise InputError("Its manifest has no results.")
    curve = storage.read_table(folder / "faithfulness.csv")
    text = (
        f"{_FAITHFULNESS} Each line adds parts in one order. Bands are 95% intervals over the "
        "examples. A circuit keeps fewer parts than requested where some have no path from the "
        "input to the logits."
    )
    sections, places = [], manifest["settings"].get("places", ())
    if not evidence.inability(summary):
        no_curve = evidence.why_no_curve(summary)
        if _has_circuit(summary):
            sections.append(_circuit_section(folder, manifest, summary, survey))
        if has_checks(summary):
            table = storage.read_table(folder / CHECKS_FILE)
            sections.append(Section("Checks of each part", _CHECKS, table))
        if not no_curve:
            figure = curves(curve, summary, places)
            title, names = "Faithfulness by size", {"value": "Mean metric"}
            sections.append(Section(title, text, curve, figure, "faithfulness", headings=names))
    model, task, method = manifest["settings"]["model"], manifest["task"], manifest["method"]
    title = f"Circuits of {model} on {task}: {method}"
    write_page(folder, title, sections, findings(summary, places))


def findings(summary: Mapping[str, Any], places: Sequence[str] = ()) -> list[str]:
    """The result in a few sentences, with the reason in place of any number that says nothing.

    `places` are those of a circuit by place.
    """
    parts = parts_in_words(summary, places)
    found = [
        f"Over {counted(summary['num_examples'], 'example')}, {summary['metric']} is "
        f"{summary['clean']:.3f} for the model and {summary['corrupted']:.3f} for the empty "
        f"circuit, in which every part is removed. {_HELD_OUT[summary.get('held_out')]}"
    ]
    if repeated := summary.get("num_scored_left_out"):
        found.append(f"{counted(repeated, 'pair')} that repeated a scored one had to be left out.")
    if unable := evidence.inability(summary):
        return [unable, *found]
    no_curve = evidence.why_no_curve(summary)
    if _has_circuit(summary):
        found = [_circuit(summary, parts), *found, *_checks(summary["circuit"], parts)]
    found += [no_curve] if no_curve else _areas(summary, parts)
    if places:
        level, measures = summary["level"], "sizes" if no_curve else "sizes, CPR and CMD"
        found.append(
            f"Each {level} counts once for each {place_word(places)}, and there are "
            f"{len(places):,}. So {measures} cannot be compared with those of a circuit of whole "
            f"{level}s."
        )
    if not no_curve and summary["level"] == "feature":
        found.append(
            f"The curve's sizes are shares of the {summary['scored_parts']:,} {parts} that have a "
            "score, and random ones are drawn from those. So CPR and CMD cannot be compared with "
            "those of other kinds of part."
        )
    elif not no_curve and summary["scored_parts"] < summary["parts"] / 2:
        scored = f"Only {summary['scored_parts']:,} {parts} have a score"
        if places:
            scored += (
                " other than 0. A part scores 0 if it was not scored, or where corrupting it "
                "changes nothing, as before the prompts differ"
            )
        found.append(
            f"{scored}. The curve adds the others in an arbitrary order, so its later "
            "points, CPR and CMD say little."
        )
    if summary["circuit"]["faithfulness_low"] is None:
        found.append("There is only one distinct example, so nothing has an interval.")
    if summary["sign_flipped"]:
        found.append(
            "Helpful parts are negative in the file, so the signs of its scores were flipped."
        )
    return found


def _has_circuit(summary: Mapping[str, Any]) -> bool:
    """With no ranking of all parts, the search for a size finds only an arbitrary circuit."""
    return not evidence.why_no_curve(summary) or summary["circuit"]["origin"] != "smallest faithful"


def _areas(summary: Mapping[str, Any], parts: str) -> list[str]:
    """CPR rewards overshooting, so CMD is always given with it."""
    meanings = {
        "cpr": "The circuit performance ratio (CPR) judges the whole ranking. It is the area under "
        "the faithfulness curve that adds the most helpful parts first, so higher is better. "
        "CPR is",
        "cmd": "The circuit-model distance (CMD) is the area between 1 and the curve that adds the "
        "largest absolute scores first, so 0 is a perfect match. CMD is",
    }
    found = []
    for area, meaning in meanings.items():
        random = summary.get(f"random_{area}")
        baseline = "" if random is None else f", against {random:.3f} for random {parts}"
        found.append(f"{meaning} {describe(summary, area, '.3f')}{baseline}.")
    return found


def _circuit(summary: Mapping[str, Any], parts: str) -> str:
    circuit = summary["circuit"]
    requested = circuit["requested"]
    asked = ""
    if requested != circuit["kept"]:
        asked = f" (of the {requested:,} requested, those on a path from the input to the logits)"
    has_interval = circuit["faithfulness_low"] is not None
    brackets = " Brackets give 95% intervals over the examples." if has_interval else ""
    more = ""
    if (tested := circuit.get("num_examples", summary["num_examples"])) < summary["num_examples"]:
        more = f" It was measured on the {tested:,} examples that did not choose its size."
    if circuit.get("random_faithfulness") is not None:
        by_chance = describe(circuit, "random_faithfulness", ".3f")
        more += f" Random connected circuits of its size have {by_chance}."
    return (
        f"{_origin(circuit)} keeps {circuit['kept']:,} of {summary['parts']:,} "
        f"{parts}{asked}. Its faithfulness is "
        f"{describe(circuit, 'faithfulness', '.3f')}, where 1 is the model and 0 the empty circuit."
        f"{more}{brackets}"
    )


def _checks(circuit: Mapping[str, Any], parts: str) -> Iterator[str]:
    if "accuracy" in circuit:
        own, model, without = (
            describe(circuit, name, ".0%")
            for name in ("accuracy", "model_accuracy", "accuracy_without")
        )
        yield (
            f"The circuit alone gets {own} of the examples right, with a mean metric of "
            f"{circuit['metric']:.3f}. The model gets {model}, and {without} without the circuit."
        )
    if "needed_parts" in circuit:
        yield (
            f"Minimality: faithfulness surely falls when any one of {circuit['needed_parts']:,.0f} "
            f"of its {circuit['kept']:,} {parts} is removed."
        )
    if "incompleteness" in circuit:
        yield (
            "Completeness: with the same parts removed from both, the circuit and the model differ "
            f"in faithfulness by up to {describe(circuit, 'incompleteness', '.3f')}."
        )
    if "mean_frequency" in circuit:
        yield (
            f"Stability: on average, one of its {parts} is selected again in "
            f"{circuit['mean_frequency']:.0%} of resamples of the scored pairs."
        )


def _origin(circuit: Mapping[str, Any]) -> str:
    if circuit["origin"] != "smallest faithful":
        return f"The {circuit['origin']} circuit"
    where = " on other pairs" if circuit.get("is_size_held_out") else ""
    order = f"with the {_ORDERS[circuit['ranking']]}, " if "ranking" in circuit else ""
    return (
        f"Of the sizes tried, {order}the smallest circuit that reaches a faithfulness of 0.9{where}"
    )


def _circuit_section(
    folder: Path, manifest: Mapping[str, Any], summary: Mapping[str, Any], survey: Path | None
) -> Section:
    circuit = Circuit.load(folder / "circuit.json")
    if (n_kv_readers := manifest.get("n_kv_readers")) not in (None, circuit.shape.n_kv_readers):
        # That file repeats an edge into a shared key or value for each of its query heads.
        names, values = storage.read_table(folder / "circuit.csv").to_numpy().T
        edges = Edges(circuit.shape._replace(n_kv_readers=n_kv_readers).graph)
        listed = Scores(circuit.level, names.astype(str), values.astype(float), parts=edges)
        circuit = Circuit.of(listed.with_details(kept=np.ones(len(names), bool)))
    graphs = examples.added(viewers.of_circuit(circuit), folder, survey)
    figure = graphs[0].figure() if graphs else None
    parts = parts_in_words(summary, circuit.places)
    text = (
        f"The circuit keeps {summary['circuit']['kept']:,} of {summary['parts']:,} {parts}. "
        "circuit.json holds them all. In that file, a helpful part is positive."
    )
    return Section("The circuit", text, circuit.to_frame(), figure, "circuit", graphs)
