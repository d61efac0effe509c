"""Views of scores by place: their sums by node, and the largest of them."""

from collections.abc import Iterable

import numpy as np

from circuitjax.choices import ANSWER, OTHER
from circuitjax.parts.kinds import link_names
from circuitjax.parts.names import Placed, is_span
from circuitjax.parts.ranking import ranking_keys
from circuitjax.results.scores import Scores, scored_parts


def place_word(places: Iterable[str]) -> str:
    """What to call one of these places.

    >>> place_word(["-2", "-1", "ANSWER"]), place_word(["S2", "END"]), place_word(["S2", "-1"])
    ('position', 'span', 'place')
    """
    kinds = {"span" if is_span(x) else "position" for x in places if x not in (ANSWER, OTHER)}
    return kinds.pop() if len(kinds) == 1 else "place"


def nodes_by_place(scores: Scores) -> np.ndarray:
    """`by_node` at each place: [places, layers, heads + 1]. NaN where no part was scored."""
    parts = scored_parts(scores)
    indices = parts.find(scores.names)

    def summed(values_E: np.ndarray) -> np.ndarray:
        return parts.by_node(np.bincount(indices, values_E, parts.size))

    is_scored_LQ = summed(np.ones(len(indices))) > 0
    return np.where(is_scored_LQ, [summed(values_E) for values_E in scores.by_span], np.nan)


def top_within(scores: Scores, count: int, ranking: str = "absolute") -> list[Placed]:
    """The first `count` parts at one place. The ranking's other sign, and 0, are left out."""
    assert scores.spans is not None and scores.by_span is not None
    return [
        Placed(str(scores.names[e]), str(scores.spans[p]), float(scores.by_span[p, e]))
        for p, e in _first(scores.by_span, count, ranking)
    ]


def top_between(scores: Scores, count: int, ranking: str = "absolute") -> list[Placed]:
    """Likewise, the heads' q, k and v edges from one span to another, if any were scored."""
    if scores.between_spans is None or scores.spans is None:
        return []
    names, spans = link_names(scored_parts(scores).graph), scores.spans.tolist()
    is_between_PP1 = ~np.eye(len(spans), dtype=bool)[..., None]
    links_PPE = is_between_PP1 * scores.between_spans.reshape(len(spans), len(spans), -1)
    return [
        Placed(str(names[e]), spans[to], float(links_PPE[origin, to, e]), spans[origin])
        for origin, to, e in _first(links_PPE, count, ranking)
    ]


def _first(values: np.ndarray, count: int, ranking: str) -> np.ndarray:
    keys = ranking_keys(values, ranking).ravel()
    ranked = np.flatnonzero(keys < 0)
    order = ranked[np.argsort(keys[ranked], kind="stable")[:count]]
    return np.column_stack(np.unravel_index(order, values.shape))


def place_texts(scores: Scores) -> dict[str, str]:
    """For each place, one example's text there, or the empty text."""
    assert scores.spans is not None
    texts = [""] * len(scores.spans) if scores.span_texts is None else scores.span_texts.tolist()
    return dict(zip(scores.spans.tolist(), texts, strict=True))
