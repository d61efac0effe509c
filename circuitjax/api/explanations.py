"""What `explain` returns: the prompts' graphs, and the tables that sum them up."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from circuitjax.errors import check_integer
from circuitjax.figures import display
from circuitjax.methods.neuron_graphs import promotion
from circuitjax.models import token_text
from circuitjax.models.dictionaries.load import Dictionary, transcoders_in
from circuitjax.models.model import Model
from circuitjax.results import influence
from circuitjax.results.attribution_graph import AttributionGraph, FeatureGraph

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REUSE_PERCENTS = (50, 75, 90, 95, 96, 97, 98, 99, 100)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Explanations:
    """One attribution graph for each text, in input order: index it, or iterate over it.

    Over transcoders, features take the place of neurons in every table.

    Attributes:
      summary: A row for each text: its target, the shares of the target's value, and the target's
        probability before and after the ablations.
      neurons: A row for each neuron that any graph holds, from the one that recurs most. The first
        position counts only in a text of one token. In a run with a folder, it also has the tokens
        that drawn neurons promote.
      reuse: For each percentage P, the neurons that are in at least P% of the graphs, and the mean
        share of a graph's neurons that they are: Equation 2 of Li and Subramani.
    """

    summary: pd.DataFrame
    neurons: pd.DataFrame
    reuse: pd.DataFrame
    _graphs: Sequence[AttributionGraph | Path]

    def __len__(self) -> int:
        return len(self._graphs)

    def __getitem__(self, index: int) -> AttributionGraph:
        """One text's graph. A run with a folder reads it from there, and keeps none in memory."""
        graph = self._graphs[check_integer("The index", index)]
        return AttributionGraph.load(graph) if isinstance(graph, Path) else graph

    def __iter__(self) -> Iterator[AttributionGraph]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"Explanations(texts={len(self):,}, distinct neurons={len(self.neurons):,})"

    def _repr_html_(self) -> str:
        return display.table(repr(self), self.summary)

    def to_frame(self) -> pd.DataFrame:
        """A copy of `summary`."""
        return self.summary.copy()

    def plot(self, text: int = 0, top_n: int = 20) -> "Figure":
        """Draws the graph of the `text` with that index, with its `top_n` largest neurons."""
        return self[check_integer("text", text, least=0, most=len(self) - 1)].plot(top_n)


class Tally:
    """Takes graphs one by one, and keeps only what the tables need. Axes: E neuron, X percent."""

    def __init__(self) -> None:
        self._letter = "n"
        self._rows: dict[int, dict[str, Any]] = {}
        self._circuits: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def add(self, index: int, graph: AttributionGraph, pruned: influence.Pruned) -> None:
        is_later, is_drawn = graph.is_later_neuron, np.isin(range(len(graph.names)), pruned.nodes)
        keys = graph.layer.astype(np.int64) << 32 | graph.neuron
        keys_E, inverse = np.unique(keys[is_later], return_inverse=True)
        # A neuron counts once in a graph, at however many positions it is.
        attribution_E = np.bincount(inverse, graph.attribution[is_later])
        self._circuits[index] = keys_E, attribution_E, np.isin(keys_E, keys[is_drawn])
        self._rows[index] = {
            "graph": index,
            "text": graph.text,
            "target": graph.target_text,
            "predicted": graph.predicted_text,
            "probability": graph.probability,
            "ablated": len(graph.ablated),
            "ablated_probability": graph.ablated_probability,
            "random_probability": graph.random_probability,
            "target_value": graph.target_value,
            **influence.shares(graph),
            "share_drawn": pruned.share,
            "neurons": int((graph.neuron >= 0).sum()),
            "neurons_drawn": int((is_later & is_drawn).sum()),
            "edges_drawn": len(pruned.weight),
        }
        if isinstance(graph, FeatureGraph):
            self._letter, scores = "f", ("replacement_score", "completeness_score")
            self._rows[index] |= {name: getattr(graph, name) for name in scores}

    def tables(self) -> dict[str, pd.DataFrame]:
        """The fields of `Explanations`."""
        order, count = sorted(self._rows), len(self._rows)
        circuits, attributions, drawn = zip(*(self._circuits[i] for i in order), strict=True)
        keys_E, inverse = np.unique(np.concatenate(circuits), return_inverse=True)
        graphs_E = np.bincount(inverse)
        layer_E, index_E = np.divmod(keys_E, 2**32)
        neurons = pd.DataFrame(
            {
                "name": [*map(f"m{{}}.{self._letter}{{}}".format, layer_E, index_E)],
                "layer": layer_E,
                "neuron": index_E,
                "graphs": graphs_E,
                "share_of_graphs": graphs_E / count,
                "drawn_in": np.bincount(inverse, np.concatenate(drawn)).astype(int),
                "mean_attribution": np.bincount(inverse, np.concatenate(attributions)) / count,
            }
        ).sort_values(["graphs", "mean_attribution"], key=lambda x: -x.abs(), ignore_index=True)
        sizes = [len(circuit) for circuit in circuits]
        overlap_E = np.bincount(inverse, 1 / np.repeat(sizes, sizes)) / count
        is_shared_XE = 100 * graphs_E >= count * np.array(REUSE_PERCENTS)[:, None]
        reuse = {
            "percent": REUSE_PERCENTS,
            "shared_neurons": is_shared_XE.sum(1),
            "reuse": (is_shared_XE * overlap_E).sum(1),
        }
        summary = pd.DataFrame([self._rows[index] for index in order])
        return {"summary": summary, "neurons": neurons, "reuse": pd.DataFrame(reuse)}


def with_promoted_tokens(
    model: Model, neurons: pd.DataFrame, dictionaries: Sequence[Dictionary] = ()
) -> pd.DataFrame:
    """Adds the tokens that each neuron raises and lowers when it is positive, as JSON lists.

    Each takes a product with the whole unembedding, so a neuron that is never drawn and does not
    recur in half of several graphs gets none.
    """
    is_wanted = (neurons.drawn_in > 0) | ((neurons.graphs > 1) & (neurons.share_of_graphs >= 0.5))
    units_E2 = neurons[is_wanted][["layer", "neuron"]].to_numpy()
    if files := transcoders_in(dictionaries):
        tokens_E2C = promotion.feature_extremes(model, files, units_E2)
    else:
        tokens_E2C = promotion.extreme_tokens(model, units_E2)
    neurons = neurons.assign(promotes="", suppresses="")
    for side, column in enumerate(("promotes", "suppresses")):
        pieces = (token_text.alone(model.tokenizer, each) for each in tokens_E2C[:, side].tolist())
        neurons.loc[is_wanted, column] = [json.dumps(each, ensure_ascii=False) for each in pieces]
    return neurons
