"""Views of scores by place: their sums by node, and the largest of them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from circuitjax.choices import ANSWER, OTHER
from circuitjax.parts.kinds import link_names
from circuitjax.parts.patterns import is_position
from circuitjax.results.scores import Scores, ranking_keys, scored_parts


class Placed(NamedTuple):
    """A part's score at a place. An edge between two spans also has the span that it comes from."""

    part: str
    place: str
    score: float
    origin: str | None = None

    @property
    def name(self) -> str:
        route = self.place if self.origin is None else f"{self.origin}->{self.place}"
        return f"{self.part}@{route}"


def place_word(places: Iterable[str]) -> str:
    """What to call one of these places.

    >>> place_word(["-2", "-1", "ANSWER"]), place_word(["S2", "END"]), place_word(["S2", "-1"])
    ('position', 'span', 'place')
    """
    kinds = {"position" if is_position(x) else "span" for x in places if x not in (ANSWER, OTHER)}
    return kinds.pop() if len(kinds) == 1 else "place"


def nodes_by_place(scores: Scores) -> np.ndarray:
    """`by_node` at each place: [places, layers, heads + 1]. NaN where no part was scored."""
    assert scores.by_span is not None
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
