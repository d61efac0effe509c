"""Makes each prompt's graph over transcoders. Axes: E is a feature at a position."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from circuitjax.methods.neuron_graphs import ablation, linear
from circuitjax.methods.neuron_graphs.linear import Ends
from circuitjax.methods.neuron_graphs.meeting import Meeting
from circuitjax.methods.neuron_graphs.plan import Bucket, check_host
from circuitjax.methods.neuron_graphs.replacement import Replaced, Replacement
from circuitjax.methods.neuron_graphs.tracing import Found, Tracer
from circuitjax.models import token_text
from circuitjax.models.dictionaries.load import Dictionary
from circuitjax.models.tokenizer import Tokens
from circuitjax.passes import transcoding
from circuitjax.results import influence
from circuitjax.results.attribution_graph import LOGIT, REST, FeatureGraph, neuron_names

# Gemma Scope 2's transcoders of chat models were not trained on these first tokens of a turn.
_GEMMA_3_TURN = 2, 105, 2364, 107
_DENSITY = 0.25  # A feature reaches about half of the layers and half of the positions.


@dataclasses.dataclass(frozen=True)
class FeatureTracer(Tracer):
    """A `Tracer` whose graphs hold the features of a set of transcoders."""

    dictionaries: Sequence[Dictionary] = ()

    @functools.cached_property
    def replacement(self) -> Replacement:
        net = self.model.transformer.changed(None, self.steering.layers)
        return Replacement.of(self.model, net, self.dictionaries)

    def graphs(self, bucket: Bucket, batches: Sequence[list[int]]) -> Iterator[Found]:
        _ = self.replacement  # Loads before any thread.
        return super().graphs(bucket, batches)

    def _rounds(self, batches: Sequence[list[int]]) -> Sequence[Sequence[list[int]]]:
        return [[batch] for batch in batches]

    def _trace(self, bucket: Bucket, batches: Sequence[list[int]]) -> Found:
        """The passes through the model take a batch at once. Edges take each prompt in turn."""
        (batch,), size, is_chat = batches, len(bucket.batches[0]), self.model.name.endswith("-it")
        prompts, texts = self._prompts(batch, size, bucket.length), self.texts
        is_turn_B = [is_chat and texts[i][:4] == _GEMMA_3_TURN for i in np.resize(batch, size)]
        runs = self.replacement.run(prompts, [len(_GEMMA_3_TURN) if x else 1 for x in is_turn_B])
        each, lists = [], []
        for index, run in zip(batch, runs, strict=False):
            self._check_finite(tokens := texts[index], run.errors, run.attribution)
            each.append(nodes := _Nodes(self.replacement, run, len(tokens), bucket.top_n))
            units = nodes.chosen_E3, nodes.attribution_E, nodes.active_E3
            lists.append(self._ablations(tokens, *units))
        prompts = prompts._replace(target=np.array([run.seen.logit_ids[0] for run in runs]))
        ablated_BM = self.replacement.ablated_probability(
            prompts, np.resize(lists, (size, *lists[0].shape))
        )
        tests = (ablation.results(x, ablated_BM[row], "f") for row, x in enumerate(lists))
        return [
            (index, self._feature_graph(bucket, texts[index], nodes, test))
            for index, nodes, test in zip(batch, each, tests, strict=True)
        ]

    def _feature_graph(
        self, bucket: Bucket, tokens: Tokens, nodes: "_Nodes", test: dict[str, Any]
    ) -> FeatureGraph:
        seen, count = nodes.run.seen, len(nodes.chosen_E3)
        check_host(count, _DENSITY * (1 + self.model.config.n_layers * len(tokens) / max(count, 1)))
        (sources, written_S, owners), (targets, read_R) = nodes.sources(), nodes.targets()
        meeting = Meeting(self.replacement, nodes.run.frozen, sources, targets, bucket.shape)
        weights_RS = meeting.weights(owners, (written_S, read_R))
        del meeting, sources
        graph = FeatureGraph(
            **nodes.fields(weights_RS),
            target_value=float(seen.values[0]),
            **self._described(tokens, seen.logit_ids[0], seen.predicted, seen.probabilities[0]),
            **test,
            logit_ids=seen.logit_ids,
            logit_texts=np.array(token_text.alone(self.model.tokenizer, seen.logit_ids.tolist())),
            logit_probabilities=seen.probabilities,
        )
        return dataclasses.replace(graph, **influence.scores(graph))


class _Nodes:
    """One prompt's nodes. Of more than `top_n` features, those of largest attribution are chosen.

    Attributes:
      active_E3: The layer, the position and the index of every active feature.
      chosen_E3: Those of the features in the graph. The other arrays of axis E are of these.
      rest: The other features, as [T, X] for each layer, if there are any.
    """

    def __init__(self, model: Replacement, run: Replaced, length: int, top_n: int) -> None:
        self.model, self.run, self.length = model, run, length
        listed = [each.tocoo() for each in run.features]
        self.active_E3 = np.concatenate(
            [np.c_[np.full(x.nnz, layer), x.row, x.col] for layer, x in enumerate(listed)]
        )
        is_chosen = np.zeros(len(self.active_E3), bool)
        is_chosen[np.argsort(-np.abs(run.attribution[:, 1]), kind="stable")[:top_n]] = True
        self.chosen_E3, self.attribution_E = (
            self.active_E3[is_chosen],
            run.attribution[is_chosen, 0],
        )
        self.activation_E = np.concatenate([x.data for x in listed])[is_chosen]
        self.rest_attribution = [] if is_chosen.all() else [run.attribution[~is_chosen, 0].sum()]
        self.rest = [
            sparse.csr_array((x.data[is_left], (x.row[is_left], x.col[is_left])), x.shape)
            for layer, x in enumerate(listed if self.rest_attribution else ())
            for is_left in [~is_chosen[self.active_E3[:, 0] == layer]]
        ]
        self.n_layers, self.stages = len(listed), linear.stages(model.net.config, model.skips)
        self.first_error = length + bool(self.rest)
        self.first_feature = self.first_error + self.n_layers * length

    def sources(self) -> tuple[Ends, np.ndarray, sparse.csr_array]:
        """Each vector that is written to the stream, its layer, and the matrix of their owners."""
        run, length, at_T = self.run, self.length, np.arange(self.length)
        # Each piece has its layer, and its vectors' nodes, positions and values.
        pieces = [(-1, at_T, at_T, run.seen.embedded[:length])]
        rest_LTD = transcoding.decode(self.model.files, self.rest) if self.rest else None
        for layer, stored in enumerate(self.model.files):
            errors_T = self.first_error + layer * length + at_T
            pieces.append((layer, errors_T, at_T, run.errors[layer, :length]))
            if rest_LTD is not None:
                pieces.append((layer, np.full(length, length), at_T, rest_LTD[layer, :length]))
            own_E = np.flatnonzero(self.chosen_E3[:, 0] == layer)
            _, at_E, index_E = self.chosen_E3[own_E].T
            written_EWD = self.activation_E[own_E, None, None] * stored.decoder_rows(index_E)
            by_layer = enumerate(written_EWD.swapaxes(0, 1), layer)
            pieces += [(to, self.first_feature + own_E, at_E, x_ED) for to, x_ED in by_layer]
        pieces.sort(key=lambda piece: piece[0])
        layers, *columns = zip(*pieces, strict=True)
        layer_S = np.repeat(layers, [len(nodes) for nodes in columns[0]])
        node_S, at_S, vector_SD = map(np.concatenate, columns)
        entries = np.ones(len(node_S), np.float32), (node_S, np.arange(len(node_S)))
        shape = self.first_feature + len(self.chosen_E3), len(node_S)
        ends = Ends(vector_SD, self.stages * (layer_S + 1), at_S)
        return ends, layer_S, sparse.csr_array(entries, shape)

    def targets(self) -> tuple[Ends, np.ndarray]:
        """The features' and the logits' gradients at the stream, and their layers."""
        seen, (layer_E, at_E, index_E), reads = self.run.seen, self.chosen_E3.T, []
        for layer, stored in enumerate(self.model.files):
            rows_ED, own_E = stored.w_enc[index_E[layer_E == layer]], at_E[layer_E == layer]
            reads.append(self.model.at_stream(layer, rows_ED, seen.scale[layer, own_E]))
        top_C = np.full(len(seen.reads), self.n_layers)
        depth_E = self.stages * layer_E + (not self.model.net.config.parallel)
        at_R = np.r_[at_E, np.full(len(top_C), self.length - 1)]
        ends = Ends(np.vstack([*reads, seen.reads]), np.r_[depth_E, self.stages * top_C], at_R)
        return ends, np.r_[layer_E, top_C]

    def fields(self, weights_RS: sparse.csr_array) -> dict[str, Any]:
        """A graph's fields about its nodes and edges."""
        run, length, first = self.run, self.length, self.first_feature
        seen, rest, n_logits = run.seen, [-1] * bool(self.rest), len(run.seen.values)
        layer_Q, at_Q = np.divmod(np.arange(self.n_layers * length), length)
        layer_E, at_E, index_E = self.chosen_E3.T
        names = [f"input@{at}" for at in range(length)] + [REST] * len(rest)
        names += [f"m{layer}.error@{at}" for layer, at in zip(layer_Q, at_Q, strict=True)]
        names += [*neuron_names(self.chosen_E3, "f"), *(f"{LOGIT}.{i}" for i in seen.logit_ids)]
        tokens_T = (seen.embedded * run.grads[0]).sum(-1)[:length]
        errors_Q = (run.errors * run.grads[1:]).sum(-1)[:, :length].ravel()
        logits_C = seen.values * (np.arange(n_logits) == 0)
        attribution = np.r_[tokens_T, self.rest_attribution, errors_Q, self.attribution_E, logits_C]
        activation_R = np.r_[self.activation_E, seen.values]
        whole = {
            "layer": np.r_[[-1] * self.first_error, layer_Q, layer_E, [self.n_layers] * n_logits],
            "position": np.r_[:length, rest, at_Q, at_E, [length - 1] * n_logits],
            "neuron": np.r_[[-1] * first, index_E, [-1] * n_logits],
            "source": weights_RS.indices,
            "target": np.arange(first, len(names), dtype="i4").repeat(np.diff(weights_RS.indptr)),
        }
        real = {
            "activation": np.r_[np.ones(first), activation_R],
            "attribution": attribution,
            "weight": weights_RS.data,
            "constant": np.r_[np.zeros(first), activation_R - weights_RS.sum(1)],
        }
        return (
            {"names": np.array(names)}
            | {name: np.asarray(x, np.int32) for name, x in whole.items()}
            | {name: np.asarray(x, np.float32) for name, x in real.items()}
        )
