"""What the report of `circuitjax attribute` shows for the features of dictionaries."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from circuitjax.figures import charts, place_maps
from circuitjax.parts.features import Features
from circuitjax.reports.page import Section
from circuitjax.results.feature_table import feature_table
from circuitjax.results.place_scores import place_texts, place_word
from circuitjax.results.scores import Scores, scored_parts


def sections(scores: Scores, label: str) -> Iterator[Section]:
    """The top features' tokens, the dictionaries, and any map by place. `label` names a score."""
    if scores.described is not None:
        text = (
            "Fires on lists the tokens on which a feature is most active in a sample of the clean "
            "and corrupted prompts, each with its largest activation. Promotes lists the tokens "
            "whose logits it raises most directly, which says little about an early layer."
        )
        yield Section("What the top features are", text, feature_table(scores))
    table, figure = _dictionaries(scores), None
    text = (
        "Variance explained is the share of a site's variance on these prompts that its dictionary "
        "reconstructs, and active features is how many fire at a token."
    )
    if "error_score" in table:
        text += (
            " The rest of the site is its error. Features score is the sum of the features' "
            "scores. They can cancel each other."
        )
        both = charts.stack(table, "of", features_score="All features", error_score="The error")
        figure = charts.bars(both, "site", "value", "of", label=label)
    yield Section("The dictionaries", text, table, figure, "dictionaries")
    if scores.spans is not None and scores.by_span is not None and scores.by_span.any():
        word = place_word(scores.spans)
        text = (
            f"The features and errors with the largest score at any {word}. Blue helps the task, "
            f"and red works against it. The text under a {word} is from one example."
        )
        shown, names = place_maps.strongest([scores.by_span]), scores.names.tolist()
        figure = place_maps.parts(place_texts(scores), names, scores.by_span, shown, label)
        yield Section(f"Features by {word}", text, None, figure, "features_by_place")


def findings(scores: Scores) -> list[str]:
    """How much of the effect the dictionaries leave unexplained."""
    table, in_all = _dictionaries(scores), np.abs(scores.mean).sum()
    if "error_score" not in table or not in_all:
        return []
    in_errors = table["error_score"].abs().sum()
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
        sums = np.add.reduceat(scores.mean, parts.starts[:-1], dtype=float)
        errors = scores.mean[parts.errors].astype(float)
        table["features_score"] = sums - errors
        table["error_score"] = errors
    return table.assign(source=[record.source for record in parts.dictionaries])
