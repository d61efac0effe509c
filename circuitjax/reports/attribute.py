"""The report of `circuitjax attribute`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from circuitjax.circuit import Scores
from circuitjax.errors import InputError
from circuitjax.graph import Graph
from circuitjax.reports import style
from circuitjax.reports.page import Section, write_page
from circuitjax.runs.folder import read_manifest

_SHOWN = 20


def write(folder: Path) -> None:
    """Draws the page from `run.json` and `scores.npz`."""
    manifest, scores = read_manifest(folder), Scores.load(folder)
    if "audit" not in manifest:
        raise InputError("Its manifest has no results.")
    sizes, audit, settings = manifest["architecture"], manifest["audit"], manifest["settings"]
    kv_readers = sizes["n_kv_heads" if settings["shared_kv"] else "n_heads"]
    graph = Graph(
        sizes["n_layers"], sizes["n_heads"], kv_readers, sizes["d_mlp"], sizes["parallel"]
    )
    helpful = ", ".join(n for n, x in scores.top(3, ranking="helpful").items() if x < 0) or "none"
    harmful = ", ".join(n for n, x in scores.top(3, ranking="signed").items() if x > 0) or "none"
    summed = {"node": "", "edge": " A node's score is the sum of its outgoing edges'."}
    sections = [
        Section(
            "The largest scores",
            "A score estimates how the metric changes when that part alone is corrupted."
            + " Lines span the middle 80% of the examples." * (scores.per_example is not None),
            table=scores.to_frame().head(_SHOWN),
            figure=_largest(scores),
            name="largest",
        ),
        Section(
            "Heads and MLPs",
            "Blue helps the task, and red works against it."
            + summed.get(scores.level, " An MLP shows the sum of its neurons' scores."),
            figure=_heat_map(_by_node(graph, scores), scores.metric),
            name="heads",
        ),
    ]
    findings = [
        f"Over {manifest['num_examples']:,} examples, {scores.metric} is "
        f"{np.mean(scores.clean):.3g} on the clean prompts and "  # type: ignore[arg-type]
        f"{np.mean(scores.corrupted):.3g} on the corrupted ones.",  # type: ignore[arg-type]
        f"On {audit['sampled']} of them, accuracy is {audit['top_token_accuracy']:.0%} by top "
        f"token and {audit['best_label_accuracy']:.0%} by best label.",
        f"The {scores.level}s that help most: {helpful}. Those most against the task: {harmful}.",
    ]
    title = f"Attribution of {settings['model']} on {manifest['task']}"
    write_page(folder, title, sections, findings=findings, warnings=manifest["warnings"])


def _by_node(graph: Graph, scores: Scores) -> np.ndarray:
    """Mean scores [layers, heads + 1], from any level."""
    mean = np.bincount(graph.edges[0], scores.mean)[1:] if scores.level == "edge" else scores.mean
    heads, mlp = np.split(mean.reshape(graph.n_layers, -1), [graph.n_heads], axis=1)
    return np.column_stack([heads, mlp.sum(1)])


def _largest(scores: Scores) -> Figure:
    order = np.argsort(-np.abs(scores.mean), kind="stable")[:_SHOWN]
    figure, ((axes,),) = style.panels(size=(6.0, 4.0))
    places, means = np.arange(len(order)), scores.mean[order]
    axes.barh(places, means, color=np.where(means < 0, style.BLUE, style.RED))
    if scores.per_example is not None:
        low, high = np.quantile(scores.per_example[:, order], [0.1, 0.9], axis=0)
        axes.hlines(places, low, high, color=style.BLACK, linewidth=1)
    axes.set_yticks(places, scores.names[order])
    axes.invert_yaxis()
    axes.set_xlabel(f"Change in {style.plain(scores.metric)} if corrupted")
    return figure


def _heat_map(nodes_LC: np.ndarray, metric: str) -> Figure:
    layers, columns = nodes_LC.shape
    figure, ((axes,),) = style.panels(size=(1.5 + 0.3 * columns, 0.6 + 0.25 * layers))
    reach = np.abs(nodes_LC).max() or 1.0
    image = axes.imshow(nodes_LC, cmap=style.DIVERGING, vmin=-reach, vmax=reach, aspect="auto")
    axes.axvline(columns - 1.5, color=style.BLACK, linewidth=0.8)
    axes.set_xticks(range(columns), [*map(str, range(columns - 1)), "MLP"])
    axes.set_yticks(range(layers))
    axes.set(xlabel="Head", ylabel="Layer")
    figure.colorbar(image, label=f"Change in {style.plain(metric)}")
    return figure
