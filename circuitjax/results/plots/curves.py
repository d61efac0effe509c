"""The figure of an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuitjax.figures import style
from circuitjax.results.place_scores import place_word

_LINES = {
    "absolute": "Largest absolute score first (gives CMD)",
    "helpful": "Most helpful first (gives CPR)",
    "random": "Random order",
}


def curves(curve: pd.DataFrame, summary: Mapping[str, Any], places: Sequence[str]) -> Figure:
    """Faithfulness against size, with a line for each ranking."""
    figure, axes = style.panel(6.0, 3.8)
    for index, (ranking, label) in enumerate(_LINES.items()):
        line = curve[(curve["ranking"] == ranking) & (curve["requested"] > 0)]
        look = style.series(index)
        if len(line):
            axes.plot(line["requested"], line["faithfulness"], label=label, markersize=4, **look)
            ends = line["faithfulness_low"], line["faithfulness_high"]
            axes.fill_between(line["requested"], *ends, color=look["color"], alpha=0.2, linewidth=0)
    circuit = summary["circuit"]
    if circuit["requested"]:
        point = circuit["requested"], circuit["faithfulness"]
        axes.plot(*point, "*", color=style.BLACK, markersize=11, label="The reported circuit")
    mark_levels(axes)
    label = f"{parts_in_words(summary, places).capitalize()} requested (log scale)"
    axes.set(xscale="log", xlabel=label, ylabel="Faithfulness")
    figure.legend(loc="outside upper center", ncols=2, **style.LEGEND)
    return figure


def mark_levels(axes: Axes) -> None:
    """Lines at the model's faithfulness, and at that of a circuit that counts as faithful."""
    axes.axhline(1, linestyle="--", **style.GUIDE)
    axes.axhline(0.9, linestyle=":", label="Faithful (0.9)", **style.GUIDE)


def parts_in_words(summary: Mapping[str, Any], places: Sequence[str]) -> str:
    """What the counts are of, such as `nodes` or `nodes by span`."""
    return f"{summary['level']}s by {place_word(places)}" if places else f"{summary['level']}s"
