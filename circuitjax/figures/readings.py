"""Figures of attention patterns, the logit lens and direct attributions."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from circuitjax.errors import InputError
from circuitjax.figures import diagram_layout, display, place_labels, style, viewer
from circuitjax.parts.ranking import largest

_MOST_PATTERNS = 256
_MOST_LABELS = 64
_MOST_CELLS = 1_000_000
_LENS_POSITIONS = 16
_BARS = 15


def _figure(width: float, height: float) -> style.NotebookFigure:
    return style.NotebookFigure((width, height), layout="constrained")


def attention(patterns: Mapping[str, np.ndarray], tokens: Sequence[str]) -> Figure:
    """A panel for each head's [queries, keys]. In a long text, only some tokens are labelled."""
    if len(patterns) > _MOST_PATTERNS:
        raise InputError(f"{len(patterns):,} heads are too many to draw. Name a layer, such as a0.")
    columns = min(len(patterns), max(4, math.isqrt(len(patterns))))
    rows = math.ceil(len(patterns) / columns)
    most = _MOST_LABELS if len(patterns) <= 16 else _MOST_LABELS // 4
    stride = math.ceil(len(tokens) / most)
    at = range((len(tokens) - 1) % stride, len(tokens), stride)
    side = max(1.5, (0.2 if len(patterns) == 1 and len(at) < 32 else 0.13) * len(at))
    figure = _figure(columns * side + 2.2, rows * (side + 0.3) + 1.2)
    labels = [_label(tokens[place], 14) for place in at]
    for place, (name, pattern_TU) in enumerate(patterns.items()):
        panel = figure.add_subplot(rows, columns, place + 1)
        image = panel.imshow(pattern_TU, cmap="Blues", vmin=0, vmax=1)
        panel.set_title(name, fontsize=9)
        panel.set_xticks(at, labels, rotation=90)
        panel.set_yticks(at, labels)
        is_lowest, is_leftmost = place + columns >= len(patterns), place % columns == 0
        panel.tick_params(labelsize=8, length=2, labelbottom=is_lowest, labelleft=is_leftmost)
    figure.supxlabel("Key: the token attended to", fontsize=9)
    figure.supylabel("Query: the token that attends", fontsize=9)
    bar = figure.colorbar(image, ax=figure.axes, shrink=0.7 / math.sqrt(rows))
    bar.set_label("Attention probability", fontsize=9)
    bar.ax.tick_params(labelsize=8)
    figure.viewer = lambda: _attention_viewer(patterns, tokens)
    return place_labels.in_any_script(figure)


def _attention_viewer(patterns: Mapping[str, np.ndarray], tokens: Sequence[str]) -> str:
    """A box for each head. Too many values for a notebook leave it the still figure."""
    if len(patterns) * len(tokens) ** 2 > _MOST_CELLS:
        return ""
    layers = itertools.groupby(patterns, lambda name: name.partition(".")[0])
    drawing = diagram_layout.of_rows([list(heads) for _, heads in layers])
    drawing["title"] = display.counted(len(patterns), "head")
    attention = {name: viewer.lower_triangle(each) for name, each in patterns.items()}
    prompt = {"title": "The prompt", "tokens": list(tokens), "attention": attention}
    graph = viewer.Graph("Attention", "Select a head.", [drawing], activity=[prompt])
    return viewer.inline([graph], next(iter(patterns)))


def composition(scores: pd.DataFrame, kind: str, n_heads: int) -> Figure:
    """Writing heads by reading heads, with a line between layers."""
    figure, starts = _figure(7.0, 6.0), np.arange(0, len(scores), n_heads)
    panel = figure.add_subplot()
    image = panel.imshow(scores, cmap="Blues")
    for axis, noun in (panel.xaxis, "reading"), (panel.yaxis, "writing"):
        axis.set_ticks(starts + (n_heads - 1) / 2, map(str, starts // n_heads))
        axis.set_ticks(starts - 0.5, minor=True)
        axis.set_label_text(f"Layer of the {noun} head")
    panel.tick_params(which="both", length=0)
    panel.grid(which="minor", color=style.GREY, linewidth=0.4)
    figure.colorbar(image, shrink=0.7).set_label(f"{kind.upper()}-composition")
    return figure


def lens(frame: pd.DataFrame) -> Figure:
    """One text's top tokens by layer and position, beside the target's rank at the end."""
    places = frame.drop_duplicates("position")
    is_cut, places = len(places) > _LENS_POSITIONS, places.tail(_LENS_POSITIONS)
    frame = frame[frame["position"].isin(places["position"])]
    chances_LT = frame.pivot(index="layer", columns="position", values="top_probability").to_numpy()
    width = max(2.0, 0.75 * len(places))
    figure = _figure(width + 4.0, 0.24 * len(chances_LT) + 1.6)
    grid, side = figure.subplots(1, 2, sharey=True, width_ratios=[width, 2.2])
    image = grid.imshow(chances_LT, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
    for row in frame.itertuples():
        at = row.position - places["position"].iloc[0], row.layer
        colour = "white" if row.top_probability > 0.6 else "black"
        grid.text(*at, _label(row.top_token, 11), ha="center", va="center", size=7, color=colour)
    labels = [f"{_label(row.token, 11)}\n{row.position}" for row in places.itertuples()]
    grid.set_xticks(range(len(places)), labels)
    grid.set_yticks(range(len(chances_LT)), ["embedding", *map(str, range(1, len(chances_LT)))])
    cut = f" (the last {_LENS_POSITIONS})" if is_cut else ""
    grid.set_xlabel(f"Token and position{cut}", fontsize=9)
    grid.set_ylabel("Layers run", fontsize=9)
    grid.set_title("The likeliest next token,\nshaded by its probability", fontsize=10)
    bar = figure.colorbar(image, ax=grid, pad=0.02)

    last = frame[frame["position"] == frame["position"].max()]
    side.plot(last["target_rank"], last["layer"], markersize=3.5, **style.series(0))
    side.set(xscale="log", xlim=(0.7, max(10, 1.5 * last["target_rank"].max())))
    side.set_title(_label(last["target"].iloc[0], 24), fontsize=10)
    side.set_xlabel(
        f"The target's rank at position {last['position'].iloc[0]}\n(log scale)", fontsize=9
    )
    side.spines[["top", "right"]].set_visible(False)
    for panel in grid, side, bar.ax:
        panel.tick_params(labelsize=8)
    return place_labels.in_any_script(figure)


def direct(names: Sequence[str], values: np.ndarray, title: str) -> Figure:
    """Heads and whole MLPs by layer, beside bars of the largest parts."""
    cells: dict[tuple[int, int], float] = {}
    for name, value in zip(names, values.tolist(), strict=True):
        if found := re.match(r"a(\d+)\.h(\d+)|m(\d+)", name):
            cell = (int(found[3]), -1) if found[3] else (int(found[1]), int(found[2]))
            cells[cell] = cells.get(cell, 0) + value
    n_layers, n_heads = (1 + max(each) for each in zip(*cells, strict=True))
    grid_LQ = np.zeros((n_layers, n_heads + 1))
    grid_LQ[tuple(zip(*cells, strict=True))] = list(cells.values())

    width = max(3.0, 0.26 * (n_heads + 1))
    figure = _figure(width + 5.2, max(3.8, 0.18 * n_layers + 1.4))
    figure.suptitle(place_labels.legible(title, 120), fontsize=10)
    grid, bars = figure.subplots(1, 2, width_ratios=[width, 3.0])
    reach = np.abs(grid_LQ).max() or 1.0
    image = grid.imshow(
        grid_LQ, cmap="RdBu", vmin=-reach, vmax=reach, origin="lower", aspect="auto"
    )
    grid.axvline(n_heads - 0.5, **style.GUIDE)
    grid.set_xticks(range(n_heads + 1), [*map(str, range(n_heads)), "MLP"])
    grid.set_yticks(range(n_layers))
    grid.set_xlabel("Head", fontsize=9)
    grid.set_ylabel("Layer", fontsize=9)
    bar = figure.colorbar(image, ax=grid, pad=0.02)

    order = largest(values, _BARS)[::-1]
    colours = np.where(values[order] > 0, style.BLUE, style.RED)
    bars.barh([names[place] for place in order], values[order], color=colours)
    bars.axvline(0, **style.GUIDE)
    bars.set_xlabel("Logits added (blue favours the target)", fontsize=9)
    bars.spines[["top", "right"]].set_visible(False)
    for panel in grid, bars, bar.ax:
        panel.tick_params(labelsize=8)
    return place_labels.in_any_script(figure)


def _label(text: str, most: int) -> str:
    r"""A token with its spaces shown, and with an escape for each character that no font has.

    >>> print(_label(" a\n$", 20))
    ·a\n\$
    """
    return place_labels.legible(
        place_labels.quoted(text)[1:-1].replace(" ", "\N{MIDDLE DOT}"), most
    )
