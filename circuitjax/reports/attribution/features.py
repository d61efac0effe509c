"""What the report of `circuitjax attribute` shows for the features of dictionaries."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from circuitjax.figures import charts, place_maps, style
from circuitjax.parts.features import Features
from circuitjax.parts.ranking import largest
from circuitjax.reports.page import Section
from circuitjax.results.feature_table import feature_table
from circuitjax.results.place_scores import place_texts, place_word
from circuitjax.results.scores import Scores, scored_parts

_MAPPED = 26


def sections(scores: Scores, label: str) -> Iterator[Section]:
    """The top features' tokens, the dictionaries, and any map by place. `label` names a score."""
    if scores.described is not None:
        text = (
            "fires_on lists the tokens on which a feature is most active in a sample of the clean "
            "and corrupted prompts, each with its largest activation. promotes lists the tokens "
            "whose logits it raises most directly, which says little about an early layer."
        )
        yield Section("What the top features are", text, feature_table(scores))
    table, figure = _dictionaries(scores), None
    text = (
        "variance_explained is the share of a site's variance on these prompts that its dictionary "
        "reconstructs, and active_features is how many fire at a token."
    )
    if "error_score" in table:
        text += (
            " The rest of the site is its error. features_score is the sum of the features' "
            "scores. They can cancel each other."
        )
        figure = _bars(table, label)
    yield Section("The dictionaries", text, table, figure, "dictionaries")
    if scores.spans is not None and scores.by_span is not None and scores.by_span.any():
        word = place_word(scores.spans)
        text = (
            f"The features and errors with the largest score at any {word}. Blue helps the task, "
            f"and red works against it. The text under a {word} is from one example."
        )
        yield Section(f"Features by {word}", text, None, _map(scores, label), "features_by_place")


def findings(scores: Scores) -> list[str]:
    """How much of the effect the dictionaries leave unexplained."""
    if "error_score" not in (table := _dictionaries(scores)):
        return []
    in_errors, in_all = table["error_score"].abs().sum(), np.abs(scores.mean).sum()
    if not in_all:
        return []
    return [
        f"The dictionaries' errors, which no feature explains, hold {in_errors / in_all:.0%} of "
        "the sum of the absolute scores."
    ]


def _dictionaries(scores: Scores) -> pd.DataFrame:
    parts = scored_parts(scores)
    assert isinstance(parts, Features)
    table = pd.DataFrame(parts.dictionaries)[["site", "size"]]
    table["variance_explained"] = scores.variance_explained
    table["active_features"] = scores.active_features
    if scores.estimate is None:  # Exact effects do not add up.
        errors = scores.mean[parts.errors].astype(float)
        table["features_score"] = (
            np.add.reduceat(scores.mean, parts.starts[:-1], dtype=float) - errors
        )
        table["error_score"] = errors
    return table.assign(source=[record.source for record in parts.dictionaries])


def _bars(table: pd.DataFrame, label: str) -> Figure:
    figure, axes = style.panel(max(3.0, 1.5 + 0.45 * len(table)), 2.8)
    at = np.arange(len(table))
    axes.bar(at - 0.2, table["features_score"], 0.4, color=style.BLUE, label="All features")
    axes.bar(at + 0.2, table["error_score"], 0.4, color=style.GREY, label="The error")
    axes.axhline(0, **style.GUIDE)
    axes.set_xticks(at, table["site"], rotation=45 if table["site"].str.len().max() > 4 else 0)
    axes.set(xlabel="Site", ylabel=label)
    axes.legend(**style.LEGEND)
    return figure


def _map(scores: Scores, label: str) -> Figure:
    sizes_E = np.abs(scores.by_span).max(0)
    top = np.sort(largest(sizes_E, min(_MAPPED, int(np.count_nonzero(sizes_E)))))
    shown = place_maps.strongest([scores.by_span[:, top]])
    figure, axes = style.panel(2.8 + 0.2 * max(12, len(shown)), max(3.0, 1.2 + 0.17 * len(top)))
    charts.score_map(axes, scores.by_span[np.ix_(shown, top)].T, label, origin="lower")
    axes.set_yticks(range(len(top)), scores.names[top])
    place_maps.mark_places(axes, place_texts(scores), shown)
    return figure
