"""A model's graph of heads and MLPs."""

import dataclasses

from circuitjax.errors import InputError
from circuitjax.parts.config import Config
from circuitjax.parts.graph import Graph, make_graph
from circuitjax.parts.kinds import Parts
from circuitjax.results.circuit import Circuit, circuit_parts


def graph_of(config: Config, *, shared_kv: bool = False) -> Graph:
    """With `shared_kv`, query heads that share a kv head share its k and v readers too."""
    n_kv_readers = config.n_kv_heads if shared_kv else config.n_heads
    return make_graph(
        config.n_layers, config.n_heads, n_kv_readers, config.d_mlp, config.parallel, config.d_model
    )


def parts_for(circuit: Circuit, config: Config) -> Parts:
    """The model's parts of the kind that a circuit is made of. Refuses another architecture."""
    shape = circuit.shape
    graph = graph_of(config, shared_kv=shape.n_kv_readers != shape.n_heads)
    if shape._replace(d_model=shape.d_model or config.d_model) != graph.shape:  # 0 is unknown.
        raise InputError(f"The circuit is for a model with {shape}; this one has {graph.shape}.")
    parts = dataclasses.replace(circuit_parts(circuit), graph=graph)
    if parts.size != len(circuit.kept):
        raise InputError(
            f"The circuit is for a model with {len(circuit.kept):,} {parts.level}s; this one has "
            f"{parts.size:,}."
        )
    return parts
