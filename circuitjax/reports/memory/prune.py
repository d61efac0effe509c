"""The report of `circuitjax prune`. Axes: L layer, X memory circuit of a layer."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from circuitjax.choices import KEY_EDGES
from circuitjax.figures import skill_figures, style
from circuitjax.memory.edges import MemoryEdges
from circuitjax.memory.graphs import Graphs
from circuitjax.reports.memory import prune_findings
from circuitjax.reports.page import Section, write_page
from circuitjax.reports.prompt_graphs.neuron_graph import ending
from circuitjax.runs.folder import read_manifest


def write(folder: Path) -> None:
    """Draws the page from `run.json` and `graphs.npz`."""
    manifest, graphs = read_manifest(folder), Graphs.load(folder)
    edges = MemoryEdges(graphs.n_layers, graphs.n_heads)
    counts_RS = sum(graphs.mask(slice(i, i + 64)).sum(0) for i in range(0, len(graphs), 64))
    shape = edges.n_layers, edges.width
    share_LXLX = np.where(edges.valid(), counts_RS / len(graphs), 0).reshape(*shape, *shape)
    text = (
        "keeps_token says whether the pruned graph still gives the model's token. slack is the "
        "top token's lead over the next token in the pruned graph, in logits. Under a loss "
        "criterion, it is the loss's distance from its bound, in nats. "
        "The probabilities are those of the predicted token."
    )
    sections = [*_each_graph(graphs), Section("All the texts", text, graphs.to_frame())]
    mean = "The mean over the texts." if len(graphs) > 1 else ""
    figure = _between_layers(share_LXLX.sum((1, 3)))
    sections.append(Section("Edges kept between layers", mean, None, figure, "layers"))
    if len(graphs) > 1:  # With one text, its drawing shows the same.
        figure = _by_circuit(share_LXLX.sum((2, 3)), share_LXLX.sum((0, 1)), edges.n_heads)
        sections.append(Section("Edges kept by circuit", mean, None, figure, "circuits"))
    findings = [
        *prune_findings.findings(graphs),
        f"{graphs.keeps_token.sum():,} of {len(graphs):,} graphs keep the model's next token in "
        "the full masked forward pass.",
    ]
    example = f"{ending(str(graphs.text[0]), 400)!r} -> {str(graphs.predicted_text[0])!r}"
    title = f"Pruned memory circuits of {manifest['settings']['model']}"
    write_page(folder, title, sections, findings, manifest["warnings"], [example])


def _each_graph(graphs: Graphs) -> Iterator[Section]:
    """The first texts' graphs, drawn, and listed by receiver."""
    drawn = np.flatnonzero(graphs.edges_kept)[: prune_findings.DESCRIBED].tolist()
    for index in drawn:
        edges = graphs.edges(index)
        text = (
            f"Edges run upward. A node with more than {KEY_EDGES} incoming edges is orange, and "
            "shows their number. The table lists every edge by its receiver, whose layer "
            "and circuit are its index in Chen et al. (2024)."
        )
        by_receiver = edges.groupby(["receiver", "receiver_layer", "receiver_circuit"], sort=False)
        table = by_receiver["sender"].agg(edges="size", senders=", ".join).reset_index()
        table.columns = table.columns.str.removeprefix("receiver_")
        figure = skill_figures.skill_graph(edges, graphs.n_layers, graphs.n_heads)
        title = f"The graph of {prune_findings.shortened(str(graphs.text[index]))!r}"
        yield Section(title, text if index == drawn[0] else "", table, figure, f"graph{index + 1}")


def _between_layers(kept_LL: np.ndarray) -> Figure:
    figure, axes = style.panel(4.6, 3.6)
    edges_LL = np.where(np.tri(len(kept_LL), k=-1, dtype=bool), kept_LL, np.nan)
    image = axes.imshow(edges_LL, cmap=style.SEQUENTIAL, vmin=0)
    axes.locator_params(integer=True)
    axes.set(xlabel="Sender's layer", ylabel="Receiver's layer")
    figure.colorbar(image, label="Edges kept")
    return figure


def _by_circuit(received_LX: np.ndarray, sent_LX: np.ndarray, n_heads: int) -> Figure:
    layers, width = received_LX.shape
    figure, (panels,) = style.panels(1, 2, (4.6, 1.5 + 0.15 * layers), sharey=True)
    extent = 0.5, width + 0.5, layers - 0.5, -0.5
    for axes, kept, name in zip(panels, (received_LX, sent_LX), ("in", "out"), strict=True):
        image = axes.imshow(kept, cmap=style.SEQUENTIAL, vmin=0, extent=extent, aspect="auto")
        axes.locator_params(integer=True)
        axes.set_title(f"Edges {name}")
        skill_figures.name_circuits(axes, n_heads, most=13)
        figure.colorbar(image)
    panels[0].set_ylabel("Layer")
    return figure
