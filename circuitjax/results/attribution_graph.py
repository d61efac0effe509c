"""The attribution graph of one prompt, and its file. Axes: S source, R target, E neuron."""

import dataclasses
import os
from collections.abc import Container
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from circuitjax import storage
from circuitjax.errors import InputError, check_integer
from circuitjax.figures import display

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

BIAS, REST, LOGIT = "bias", "rest", "logit"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AttributionGraph:
    """Why a model gave one token its logit, as a graph of MLP neurons. Made by `explain`.

    The nodes are `input@0` ... for the tokens; `bias` for all biases and position embeddings;
    `rest` for all neurons that are not in the graph; neurons such as `m9.n3026@4`; and `logit`.
    Every edge leads to a later node, and the weights into a node sum to its activation.

    Attributes:
      names: [nodes].
      layer: [nodes]. It is -1 for a token, `bias` and `rest`, and the model's depth for `logit`.
      position: [nodes], from 0. It is -1 for `bias` and `rest`.
      neuron: [nodes], the index within the MLP, or -1 for any other node.
      activation: [nodes]. It is 1 for a token, `bias` and `rest`, and `target_value` for `logit`.
      attribution: [nodes], the activation times the target's gradient, in logits. A helpful node's
        is positive. Those of the tokens and `bias` sum to `target_value`. That of `rest` counts
        only its edges into the graph.
      source: [edges], as indices into `names`.
      target: [edges], likewise.
      weight: [edges], the part of the target's activation that comes directly from the source.
      target_value: The target token's logit minus the mean logit, before any cap.
      text: The prompt's tokens, decoded.
      token_ids: [positions].
      tokens: [positions], each one's text.
      target_id: The token that is explained.
      target_text: Its text.
      predicted_text: The text of the model's most likely token.
      probability: The target token's probability.
      ablated: The most helpful neurons after the first position.
      ablated_probability: The probability with those set to zero in the real model.
      random: As many random neurons, at the same layers and positions.
      random_probability: The probability with those set to zero.
    """

    names: np.ndarray
    layer: np.ndarray
    position: np.ndarray
    neuron: np.ndarray
    activation: np.ndarray
    attribution: np.ndarray
    source: np.ndarray
    target: np.ndarray
    weight: np.ndarray
    target_value: float
    text: str
    token_ids: np.ndarray
    tokens: np.ndarray
    target_id: int
    target_text: str
    predicted_text: str
    probability: float
    ablated: np.ndarray
    ablated_probability: float
    random: np.ndarray
    random_probability: float

    unit: ClassVar[str] = "neuron"

    def __repr__(self) -> str:
        return (
            f"AttributionGraph({self.text[-60:]!r} -> {self.target_text!r}, "
            f"{self.unit}s={(self.neuron >= 0).sum():,}, edges={len(self.weight):,})"
        )

    def _repr_html_(self) -> str:
        from circuitjax.figures import viewer  # These import matplotlib.
        from circuitjax.results.plots.prompt_graph import for_viewer

        return display.table(repr(self), self.to_frame()) + viewer.inline([for_viewer(self)])

    @property
    def logit_weights(self) -> np.ndarray:
        """How much each of the logits counts in influence. They are the last nodes."""
        return np.ones(1)

    @property
    def logit(self) -> int:
        """The index of the target's node."""
        return len(self.names) - len(self.logit_weights)

    @property
    def is_error(self) -> np.ndarray:
        """[nodes], true for transcoders' errors."""
        return (self.neuron < 0) & (self.layer >= 0) & (self.layer < self.layer[-1])

    @property
    def is_later_neuron(self) -> np.ndarray:
        """[nodes], true for the neurons after the first position."""
        return (self.neuron >= 0) & ~is_first(self.position, len(self.tokens))

    def top(self, count: int = 10) -> list[str]:
        """The names of the most helpful neurons after the first position, best first."""
        order = np.argsort(-self.attribution, kind="stable")
        is_helpful = self.is_later_neuron & (self.attribution > 0)
        return self.names[order[is_helpful[order]][: check_integer("count", count, 0)]].tolist()

    def matrix(self) -> np.ndarray:
        """The weights as a dense matrix [target, source]."""
        weights_RS = np.zeros((len(self.names), len(self.names)), np.float32)
        weights_RS[self.target, self.source] = self.weight
        return weights_RS

    def to_frame(self) -> "pd.DataFrame":
        """A row for each node, from the largest absolute attribution."""
        import pandas as pd

        token = np.where(self.position >= 0, self.tokens[self.position], "")
        columns = {"activation": self.activation, "attribution": self.attribution}
        frame = pd.DataFrame({"name": self.names, "token": token, **columns})
        return frame.sort_values("attribution", key=lambda x: -x.abs(), kind="stable")

    def plot(self, top_n: int = 20) -> "Figure":
        """Draws the `top_n` neurons of largest absolute attribution, by token and layer.

        Each node has its two strongest edges in, and its strongest edge out.
        """
        from circuitjax.results.plots import choose  # It imports matplotlib.

        return choose.of_prompt(self, top_n)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "AttributionGraph":
        """Reads one of a run's `graphs/0.npz`, `graphs/1.npz` ..."""
        arrays = storage.read_arrays(storage.local_path(path))
        kind = kind_of(arrays)
        names = [field.name for field in dataclasses.fields(kind)]
        if lacking := [name for name in names if name not in arrays]:
            raise InputError(f"{path} was not made by explain: it lacks {', '.join(lacking)}.")
        return kind(**storage.unwrapped({name: arrays[name] for name in names}))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FeatureGraph(AttributionGraph):
    """An `AttributionGraph` whose units are transcoders' features, as circuit-tracer's are.

    The nodes are `input@0` ...; `rest` for the features beyond `top_n`, if there are any; errors
    such as `m9.error@4`; features such as `m9.f120@4`, whose index is in `neuron`; and the
    likeliest logits such as `logit.464`. The first of those is the target.

    Attributes:
      constant: [nodes], the part of a feature's or a logit's activation that no node carries. It
        comes from biases, position embeddings and the first position's MLPs. With the weights into
        the node, it sums to the activation.
      logit_ids: [logits], their tokens.
      logit_texts: [logits].
      logit_probabilities: [logits].
      replacement_score: The tokens' share of the influence of tokens, errors and `rest`.
      completeness_score: The share of each node's incoming weight that is from neither an error nor
        `rest`, averaged by the nodes' influence.
    """

    constant: np.ndarray
    logit_ids: np.ndarray
    logit_texts: np.ndarray
    logit_probabilities: np.ndarray
    replacement_score: float = np.nan
    completeness_score: float = np.nan

    unit: ClassVar[str] = "feature"

    @property
    def logit_weights(self) -> np.ndarray:
        return self.logit_probabilities


def kind_of(arrays: Container[str]) -> type[AttributionGraph]:
    """The class of the graph that a file with these arrays holds."""
    return FeatureGraph if "logit_ids" in arrays else AttributionGraph


def excerpt(graph: AttributionGraph, nodes: np.ndarray) -> AttributionGraph:
    """Some of a graph's nodes, in their order and with the edges among them."""
    index = np.full(len(graph.names), -1, np.int32)
    index[nodes] = range(len(nodes))
    is_kept = (index >= 0)[graph.source] & (index >= 0)[graph.target]
    by_node = "names", "layer", "position", "neuron", "activation", "attribution", "constant"
    fields = {name: x[nodes] for name, x in vars(graph).items() if name in by_node}
    fields |= {end: index[getattr(graph, end)[is_kept]] for end in ("source", "target")}
    return dataclasses.replace(graph, **fields, weight=graph.weight[is_kept])


def is_first(position: np.ndarray, length: int) -> np.ndarray:
    """Whether nodes are at the attention sink. A prompt of one token has no such place apart."""
    return (position == 0) & (length > 1)


def neuron_names(neurons_E3: np.ndarray, letter: str = "n") -> np.ndarray:
    """The names of rows of (layer, position, index).

    >>> neuron_names(np.array([[9, 4, 3026]])).tolist()
    ['m9.n3026@4']
    """
    return np.array(
        [f"m{layer}.{letter}{index}@{at}" for layer, at, index in neurons_E3.tolist()], str
    )


def assemble(
    neurons_E3: np.ndarray,
    *,
    activation_R: np.ndarray,
    attribution_S: np.ndarray,
    weights_RS: np.ndarray,
    from_biases_R: np.ndarray,
    n_layers: int,
    **fields: Any,
) -> AttributionGraph:
    """A graph from its weights, which lead from tokens and neurons to neurons and the logit.

    `rest` gets what the other sources leave of each activation.
    """
    length, (layer_E, position_E, index_E) = len(fields["tokens"]), neurons_E3.T
    layer_S, layer_R = np.r_[[-1] * length, layer_E], np.r_[layer_E, n_layers]
    weights_RS = np.where(layer_S < layer_R[:, None], weights_RS, 0)
    rest_R = activation_R - from_biases_R - weights_RS.sum(1, dtype=np.float64)
    rest_R[layer_R == 0] = 0  # No neuron is below these, so what is left is rounding.
    all_RS = np.insert(weights_RS, [length, length], np.c_[from_biases_R, rest_R], axis=1)
    rows, source = np.nonzero(all_RS)

    value, (tokens_T, attribution_E) = activation_R[-1], np.split(attribution_S, [length])
    active_E = np.where(activation_R[:-1] == 0, np.inf, activation_R[:-1])
    gradient_R = np.r_[attribution_E / active_E, 1]
    bias = value - tokens_T.sum(dtype=np.float64)
    inputs = [f"input@{position}" for position in range(length)]
    return AttributionGraph(
        names=np.array([*inputs, BIAS, REST, *neuron_names(neurons_E3), LOGIT]),
        layer=np.r_[[-1] * (length + 2), layer_R].astype(np.int32),
        position=np.r_[:length, -1, -1, position_E, length - 1].astype(np.int32),
        neuron=np.r_[[-1] * (length + 2), index_E, -1].astype(np.int32),
        activation=np.r_[np.ones(length + 2), activation_R].astype(np.float32),
        attribution=np.r_[tokens_T, bias, gradient_R @ rest_R, attribution_E, value].astype("f4"),
        source=source.astype(np.int32),
        target=(rows + length + 2).astype(np.int32),
        weight=all_RS[rows, source],
        target_value=float(value),
        **fields,
    )
