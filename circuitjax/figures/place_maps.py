"""Heat maps of scores by place: layers by places, and parts by places."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuitjax.figures import charts, place_labels, style
from circuitjax.parts.ranking import largest

# For each place, in order, one example's text there, which may be empty.
Texts = Mapping[str, str]

MOST_LABELLED = 40
_MOST_PARTS = 26
_WIDEST_ROW = 20
_PREFIXES = {"Residual stream": "resid.", "MLP": "m", "Attention": "a"}


def strongest(maps: Sequence[np.ndarray]) -> np.ndarray:
    """The places that fit on an axis, in order: those whose scores are largest in some map."""
    sizes_XP = np.array([np.nan_to_num(np.abs(map_PL)).max(1) for map_PL in maps])
    shares_XP = sizes_XP / np.maximum(sizes_XP.max(1, keepdims=True), np.finfo(np.float32).tiny)
    return np.sort(largest(shares_XP.max(0), MOST_LABELLED))


def layers(texts: Texts, maps: Mapping[str, np.ndarray], shown: np.ndarray, label: str) -> Figure:
    """A panel for each map [places, layers], at the places `shown`. Each has its own scale."""
    n_layers = next(iter(maps.values())).shape[1]
    height = min(3.4, 1.0 + 0.14 * n_layers)
    if len(shown) <= _WIDEST_ROW:
        figure, panels = style.panels(1, len(maps), (1.6 + 0.17 * max(8, len(shown)), height + 0.8))
    else:
        figure, panels = style.panels(len(maps), 1, (9.5, height + 0.3), sharex=True)
    for panel, (title, map_PL) in zip(panels.flat, maps.items(), strict=True):
        rows = [f"{_PREFIXES[title]}{layer}" for layer in range(n_layers)]
        charts.score_map(panel, map_PL[shown].T, _named(rows, texts, shown), label)
        panel.set_title(title, fontsize=10)
        panel.set_ylabel("Layer", fontsize=9)
        panel.set_yticks(range(0, n_layers, -(-n_layers // 16)))
        _mark_places(panel, texts, shown)
        panel.tick_params(labelbottom=panel in panels[-1])
    return figure


def parts(
    texts: Texts, names: Sequence[str], scores_PE: np.ndarray, shown: np.ndarray, label: str
) -> Figure:
    """The parts with the largest score at any place. Those that peak at one place are together."""
    scores_EP = scores_PE[shown].T
    sizes_EP = np.nan_to_num(np.abs(scores_EP))
    top = largest(sizes_EP.max(1), min(_MOST_PARTS, int(sizes_EP.any(1).sum())))
    top = top[np.lexsort((top, sizes_EP[top].argmax(1)))]
    figure, axes = style.panel(2.6 + 0.2 * max(12, len(shown)), max(3.0, 1.2 + 0.17 * len(top)))
    rows = [names[i] for i in top]
    charts.score_map(axes, scores_EP[top], _named(rows, texts, shown), label)
    axes.set_yticks(range(len(top)), rows)
    axes.set_yticks(np.arange(len(top)) - 0.5, minor=True)
    axes.tick_params(which="minor", length=0)
    axes.grid(which="minor", axis="y", color="white", linewidth=0.8)
    _mark_places(axes, texts, shown)
    return figure


def _named(names: Sequence[str], texts: Texts, shown: np.ndarray) -> list[list[str]]:
    places = np.array(list(texts))[shown]
    return [[f"{name}@{place}" for place in places] for name in names]


def _mark_places(axes: Axes, texts: Texts, shown: np.ndarray) -> None:
    """Labels as many places as fit, counted from the last, and marks where some were left out."""
    at = list(range(len(shown) - 1, -1, -len(shown) // MOST_LABELLED))[::-1]
    places = list(texts.items())
    place_labels.name_places(axes, [places[i] for i in shown[at]], at)
    for gap in np.flatnonzero(np.diff(shown) > 1):
        axes.axvline(gap + 0.5, linestyle=":", **style.GUIDE)
