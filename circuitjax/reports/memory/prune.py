"""The report of `circuitjax prune`. Axes: L layer, X memory circuit of a layer."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from circuitjax.figures import skill_figures, style, values
from circuitjax.figures.display import ending
from circuitjax.memory.edges import MemoryEdges
from circuitjax.memory.graphs import Graphs
from circuitjax.reports.memory import prune_findings
from circuitjax.reports.page import Section, write_page
from circuitjax.runs.folder import read_manifest

_MOST_DRAWN = 12


def write(folder: Path) -> None:
    """Draws the page from `run.json` and `graphs.npz`."""
    manifest, graphs = read_manifest(folder), Graphs.load(folder)
    edges = MemoryEdges(graphs.n_layers, graphs.n_heads)
    counts_RS = sum(graphs.mask(slice(i, i + 64)).sum(0) for i in range(0, len(graphs), 64))
    shape = edges.n_layers, edges.width
    share_LXLX = np.where(edges.valid(), counts_RS / len(graphs), 0).reshape(*shape, *shape)
    text = (
        "Keeps token says whether the pruned graph still gives the model's token. Slack is the "
        "top token's lead over the next token in the pruned graph, in logits. Under a loss "
        "criterion, it is the loss's distance from its bound, in nats. "
        "The probabilities are those of the predicted token."
    )
    sections = [*_each_graph(graphs), Section("All the texts", text, graphs.to_frame())]
    mean = "The mean over the texts." if len(graphs) > 1 else ""
    figure = _between_layers(share_LXLX.sum((1, 3)))
    sections.append(Section("Edges kept between layers", mean, None, figure, "layers"))
    if len(graphs) > 1:  # With one text, its drawing shows the same.
        figure = _by_circuit(share_LXLX.sum((2, 3)), share_LXLX.sum((0, 1)), edges)
        sections.append(Section("Edges kept by circuit", mean, None, figure, "circuits"))
    findings = [
        *prune_findings.findings(graphs),
        f"{graphs.keeps_token.sum():,} of {len(graphs):,} graphs keep the model's next token in "
        "the full masked forward pass.",
    ]
    example = f"{ending(str(graphs.text[0]), 400)!r} -> {str(graphs.predicted_text[0])!r}"
    title = f"Pruned memory circuits of {manifest['settings']['model']}"
    write_page(folder, title, sections, findings, examples=[example])


def _each_graph(graphs: Graphs) -> Iterator[Section]:
    """The viewer, with the figure of each of the first texts' graphs."""
    drawn = np.flatnonzero(graphs.edges_kept)[:_MOST_DRAWN].tolist()
    shown = [
        skill_figures.memory_graph(repr(ending(str(graphs.text[i]), 60)), graphs.edges(i))
        for i in drawn
    ]
    for index, graph in list(zip(drawn, shown, strict=True))[: prune_findings.DESCRIBED]:
        yield Section("The graphs", "", None, graph.figure(), f"graph{index + 1}", shown)


def _between_layers(kept_LL: np.ndarray) -> Figure:
    figure, axes = style.panel(4.6, 3.6)
    edges_LL = np.where(np.tri(len(kept_LL), k=-1, dtype=bool), kept_LL, np.nan)
    image = axes.imshow(edges_LL, cmap=style.SEQUENTIAL, vmin=0, origin="lower")
    axes.locator_params(integer=True)
    axes.set(xlabel="Sender's layer", ylabel="Receiver's layer")
    figure.colorbar(image, label="Edges kept")
    return figure


def _by_circuit(received_LX: np.ndarray, sent_LX: np.ndarray, edges: MemoryEdges) -> Figure:
    names_LX, step = edges.names.reshape(sent_LX.shape), -(-edges.width // 27)
    labels = [name.replace("a0.", "").replace("m0", "m") for name in names_LX[0, ::step]]
    figure, (panels,) = style.panels(1, 2, (4.6, 1.5 + 0.15 * edges.n_layers), sharey=True)
    for axes, kept, name in zip(panels, (received_LX, sent_LX), ("in", "out"), strict=True):
        image = axes.imshow(kept, cmap=style.SEQUENTIAL, vmin=0, origin="lower", aspect="auto")
        values.name(image, names_LX)
        axes.locator_params(integer=True)
        axes.set_xticks(range(0, edges.width, step), labels, rotation=90)
        axes.set(title=f"Edges {name}", xlabel="A head (h), the MLP (m), or a head through the MLP")
        figure.colorbar(image)
    panels[0].set_ylabel("Layer")
    return figure
