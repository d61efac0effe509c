"""What pruned graphs show, in sentences that name their edges."""

import numpy as np

from circuitjax.figures.display import ending
from circuitjax.memory.edges import MemoryEdges
from circuitjax.memory.graphs import Graphs

DESCRIBED = 3
_NAMED = 4

CIRCUITS_IN_WORDS = (
    "A memory circuit is one term of what a layer adds to the residual stream. a3.h0 is the output "
    "of head 0 in layer 3. m3 is that layer's MLP, as if the layer had no attention. a3.h0+m3 is "
    "the MLP's response to that head's output alone. An edge carries one circuit's output into a "
    "later circuit's input."
)


def findings(graphs: Graphs) -> list[str]:
    """The first texts one by one, and then all of them."""
    kept, count = graphs.edges_kept, MemoryEdges(graphs.n_layers, graphs.n_heads).count
    found = [of_text(graphs, index) for index in range(min(len(graphs), DESCRIBED))]
    if len(graphs) > 1:
        found.append(
            f"The median graph keeps {np.median(kept):,.0f} of {count:,} edges, and the graphs "
            f"range from {kept.min():,} to {kept.max():,}."
        )
    if graphs.random_keeps_token is not None:
        found.append(
            "Of random graphs with as many edges between each two layers, "
            f"{graphs.random_keeps_token.mean():.0%} keep the model's token."
        )
    return [*found, CIRCUITS_IN_WORDS]


def of_text(graphs: Graphs, index: int) -> str:
    text, token = str(graphs.text[index]), str(graphs.predicted_text[index])
    edges, count = graphs.edges(index), MemoryEdges(graphs.n_layers, graphs.n_heads).count
    said = (
        f"After {ending(text, 60)!r} the model predicts {token!r}, and the search keeps "
        f"{len(edges):,} of {count:,} edges."
    )
    if graphs.probability is not None:
        full, pruned, empty = graphs.probability[index]
        said += (
            f" The token's probability is {_percent(full)} in the full graph, {_percent(pruned)} "
            f"in the pruned one and {_percent(empty)} in the empty one."
        )
    if graphs.random_probability is not None:
        said += (
            f" In random graphs of its size, it is {_percent(graphs.random_probability[index])}."
        )
    if len(edges) > _NAMED:
        senders, receivers = (
            ", ".join(f"{name} ({n})" for name, n in edges[end].value_counts()[:_NAMED].items())
            for end in ("sender", "receiver")
        )
        return f"{said} The most edges leave {senders}, and the most enter {receivers}."
    return f"{said} They are {', '.join(edges['name'])}." if len(edges) else said


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share >= 1e-5 else "under 0.001%"
