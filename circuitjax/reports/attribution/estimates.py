"""Estimates against exact patching: a spot check, or an exact run by place."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from circuitjax.figures import charts, place_labels, style
from circuitjax.reports.page import Section
from circuitjax.requests.method import is_share
from circuitjax.results import spot_checks
from circuitjax.results.place_scores import place_word
from circuitjax.results.scores import Scores

_MOST_NAMED = 12


def sections(scores: Scores) -> Iterator[Section]:
    """The comparisons that these scores have the numbers for."""
    if scores.checked is not None:
        table = spot_checks.table(scores, by_rank=is_share(scores.method))
        groups = {"Top parts": table[table["is_top"]], "Random parts": table[~table["is_top"]]}
        text = f"Each point is a part that was also patched exactly. {_count(table, scores.method)}"
        figure = _scatter(table, groups, scores.method)
        yield Section("The spot check", text, table, figure, "spot_check")
    if (flat := patched_by_place(scores)) is not None:
        assert scores.spans is not None
        checked = Scores(flat.level, flat.names, flat.estimate)
        checked = checked.with_details(checked=flat.names, checked_exact=flat.mean)
        table = spot_checks.table(checked, by_rank=is_share(scores.estimate_method))
        table, word = table.drop(columns="is_top"), place_word(scores.spans)
        text = f"Each point is one part at one {word}. {_count(table, scores.estimate_method)}"
        figure = _scatter(table, {f"A part at a {word}": table}, str(scores.estimate_method))
        title = f"The approximation by {word}"
        yield Section(title, text, _worst_first(table), figure, "agreement_by_place")


def patched_by_place(scores: Scores) -> Scores | None:
    """Exact scores by place as a flat list, less those where estimate and truth are both 0.

    Those are mostly before the prompts differ, and would flatter the estimate.
    """
    if scores.estimate_by_span is None:
        return None
    flat = scores.by_place()
    if not (counts_E := (flat.mean != 0) | (flat.estimate != 0)).any():
        return None
    counted = Scores(flat.level, flat.names[counts_E], flat.mean[counts_E])
    return counted.with_details(
        estimate=flat.estimate[counts_E], estimate_method=flat.estimate_method
    )


def _count(table: pd.DataFrame, method: str | None) -> str:
    rule = (
        "On the line, the score is the exact effect. A score disagrees if it "
        f"{spot_checks.rule(by_rank=is_share(method))}, unless its error is under a tenth of the "
        "largest exact effect."
    )
    if not (count := table["disagrees"].sum()):
        return f"{rule} None disagrees."
    named = f", and the worst {_MOST_NAMED} named" if count > _MOST_NAMED else " and named"
    return f"{rule} Those that disagree, {count:,} of {len(table):,}, are circled{named}."


def _worst_first(table: pd.DataFrame) -> pd.DataFrame:
    error = (table["estimate"] - table["exact"]).abs()
    return table.iloc[np.lexsort((-error, ~table["disagrees"]))]


def _scatter(table: pd.DataFrame, groups: dict[str, pd.DataFrame], method: str) -> Figure:
    """Names stand in a column beside the plot, where they cannot cover each other or a point."""
    wrong = _worst_first(table[table["disagrees"]])
    figure = charts.scatter(
        groups, "exact", "estimate", ["Exact patching", f"Estimate by {method}"]
    )
    axes = figure.axes[0]
    if len(wrong):
        figure.set_figwidth(6.2)
        points = wrong["exact"], wrong["estimate"]
        axes.scatter(*points, s=80, facecolors="none", edgecolors=style.RED, label="Disagrees")
    named = wrong.head(_MOST_NAMED).sort_values("estimate")
    for index, (name, x, y) in enumerate(named[["name", "exact", "estimate"]].to_numpy()):
        axes.annotate(
            place_labels.legible(name, 36),
            (x, y),
            (1.03, (index + 1) / (len(named) + 1)),
            textcoords="axes fraction",
            arrowprops={"arrowstyle": "-", "relpos": (0, 0.5), "color": "#bbbbbb", "lw": 0.5},
            size=8,
            va="center",
            **place_labels.font(),
        )
    axes.legend(**style.LEGEND)
    return figure
