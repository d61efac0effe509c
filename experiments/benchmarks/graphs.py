"""circuitjax's attribution graphs, through its public function and with its default batch size."""

import functools
import time
import warnings
from typing import Any

import numpy as np

from circuitjax.api.explain import explain
from circuitjax.errors import InputWarning
from circuitjax.models.model import Model, load_model
from circuitjax.results.attribution_graph import AttributionGraph

from . import graph_work, timing, workload

_LONG_TOKENS = 1000


def short_prompts(count: int, repeats: int) -> dict[str, Any]:
    """The starts of the IOI prompts, each with its next token as the target."""
    tokens_BT = workload.Workload.read(count).clean_BT[:, : graph_work.TOKENS + 1]
    return measure(load_model(workload.MODEL), tokens_BT, repeats)


def long_prompt() -> dict[str, Any]:
    """One graph of IOI prompts joined to 1,000 tokens, with compiling. It is run for its memory."""
    tokens = np.resize(workload.Workload.read(_LONG_TOKENS).clean_BT[:, 1:], _LONG_TOKENS)
    model, start = load_model(workload.MODEL), time.perf_counter()
    explain(model, tokens.tolist(), top_n=graph_work.TOP_N, progress=False)
    return {"tokens": len(tokens), "seconds": time.perf_counter() - start}


def measure(model: Model, tokens_BT: np.ndarray, repeats: int) -> dict[str, Any]:
    """Times the graphs, their ablations and their pruning. Each row's last token is its target."""
    sizes: dict[str, Any] = {"top_n": graph_work.TOP_N, "num_ablated": graph_work.NUM_ABLATED}
    work = functools.partial(
        explain, model, tokens_BT[:, :-1], target=tokens_BT[:, -1], progress=False, **sizes
    )
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # Of unlikely targets.
        graphs, rates = timing.measure_compiled(work, work, len(tokens_BT), repeats)
    rows = np.stack([graph_work.fingerprint(plain(graph)) for graph in graphs])
    return {"examples": len(rows), **rates, "seconds_per_graph": 1 / rates["rate"], "rows": rows}


def plain(graph: AttributionGraph) -> graph_work.Graph:
    """The part that the hooks compute too: all but the nodes `bias` and `rest`."""
    is_neuron, is_source = graph.neuron >= 0, graph.position >= 0
    is_source[-1] = False
    return graph_work.Graph(
        np.c_[graph.layer, graph.position, graph.neuron][is_neuron],
        graph.activation[is_neuron],
        graph.attribution[is_neuron],
        graph.matrix()[np.ix_(graph.layer >= 0, is_source)],
    )
