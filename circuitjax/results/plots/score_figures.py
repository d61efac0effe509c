"""Figures of scores, for the report of `attribute` and for `Scores.plot`."""

import numpy as np
from matplotlib.figure import Figure

from circuitjax.figures import charts, style
from circuitjax.parts.kinds import Nodes
from circuitjax.parts.ranking import largest
from circuitjax.requests.method import METHODS, is_signed
from circuitjax.results.scores import Scores, by_node, example_scores, scored_parts

BARS = 20


def label_of(scores: Scores) -> str:
    """What a score is, as the label of an axis."""
    if scores.method not in METHODS or not is_signed(scores.method):
        return f"Score by {style.plain(scores.method)}"
    start = "Share of the change" if METHODS[scores.method].is_share else "Change"
    return f"{start} in {'-kl' if scores.metric == 'kl' else style.plain(scores.metric)}"


def bars(scores: Scores) -> Figure:
    """The largest scores. Where examples were kept, a line spans the middle 80% of them."""
    order = largest(scores.mean, BARS)
    figure, axes = style.panel(6.0, 4.0)
    rows, means = np.arange(len(order)), scores.mean[order]
    axes.barh(rows, means, color=np.where(means < 0, style.BLUE, style.RED))
    if scores.per_example is not None:
        low, high = np.quantile(example_scores(scores, order), [0.1, 0.9], axis=0)
        axes.hlines(rows, low, high, color=style.BLACK, linewidth=1)
    axes.set_yticks(rows, scores.names[order])
    axes.invert_yaxis()
    axes.set_xlabel(label_of(scores))
    if is_signed(scores.method):
        axes.set_title("A part that helps the task is negative", fontsize=9)
    return figure


def node_map(scores: Scores) -> Figure:
    """Layers by heads and the MLP. Beside it, edge scores show each node's edge to the logits."""
    maps = {"": by_node(scores)}
    if scores.level == "edge":
        is_direct = np.strings.endswith(scores.names, "->logits")
        direct = Scores("edge", scores.names, scores.mean * is_direct, parts=scores.parts)
        maps = {"All outgoing edges": maps[""], "Only the edge to the logits": by_node(direct)}
    layers, columns = next(iter(maps.values())).shape
    figure, (panels,) = style.panels(1, len(maps), (1.5 + 0.3 * columns, 0.6 + 0.25 * layers))
    names = Nodes(scored_parts(scores).graph).names.reshape(layers, columns)
    for axes, (title, nodes_LP) in zip(panels, maps.items(), strict=True):
        charts.score_map(axes, nodes_LP, names, label_of(scores), signed=is_signed(scores.method))
        axes.axvline(columns - 1.5, color=style.BLACK, linewidth=0.8)
        axes.set_xticks(range(columns), [*map(str, range(columns - 1)), "MLP"])
        axes.set_yticks(range(layers))
        axes.set(xlabel="Head", ylabel="Layer")
        axes.set_title(title, fontsize=10)
    return figure
