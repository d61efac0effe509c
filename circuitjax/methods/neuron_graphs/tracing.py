"""Runs a plan's batches, and makes each prompt's graph from what the kernels give."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from circuitjax.errors import InputError
from circuitjax.hardware import sharding, threads
from circuitjax.methods.neuron_graphs import ablation, edges
from circuitjax.methods.neuron_graphs.edges import Carried
from circuitjax.methods.neuron_graphs.linear import Linearized
from circuitjax.methods.neuron_graphs.nodes import Nodes, PromptBatch, find_nodes
from circuitjax.methods.neuron_graphs.plan import Bucket, batches_at_once
from circuitjax.models import token_text
from circuitjax.models.model import Model, hardware_of
from circuitjax.models.tokenizer import Tokens
from circuitjax.parts.config import Config
from circuitjax.passes.batching import chunks
from circuitjax.passes.steering import Steering
from circuitjax.results import attribution_graph
from circuitjax.results.attribution_graph import AttributionGraph
from circuitjax.tasks.tokens import padded

Found = list[tuple[int, AttributionGraph]]


@dataclasses.dataclass(frozen=True)
class Tracer:
    """Makes the graphs of some prompts. Each target is a token id or `TOP_TOKEN`."""

    model: Model
    texts: Sequence[Tokens]
    targets: Sequence[int]
    num_ablated: int
    seed: int
    steering: Steering = dataclasses.field(default_factory=Steering)

    def graphs(self, bucket: Bucket, batches: Sequence[list[int]]) -> Iterator[Found]:
        """Each prompt's index and graph, for one round of batches at a time."""
        hardware, _ = hardware_of(self.model), self.model.transformer  # Loads before any thread.

        def job(batches: Sequence[list[int]]) -> Iterator[Found]:
            yield self._trace(bucket, batches)  # It runs on the thread that asks for it.

        jobs = map(job, self._rounds(batches))
        return threads.interleaved(jobs, batches_at_once(hardware, bucket.length))

    def _rounds(self, batches: Sequence[list[int]]) -> Sequence[Sequence[list[int]]]:
        return chunks(batches, hardware_of(self.model).replicas)

    def _trace(self, bucket: Bucket, batches: Sequence[list[int]]) -> Found:
        net, size = (
            self.model.transformer.changed(None, self.steering.layers),
            len(bucket.batches[0]),
        )
        mesh = sharding.mesh_of(net)
        placed = sharding.scatter(mesh, [self._prompts(b, size, bucket.length) for b in batches])
        on_device, linearized = find_nodes(net, placed, top_n=bucket.top_n)
        found = sharding.gather(mesh, on_device)
        each = [
            [
                _Prompt(self.texts[i], Nodes(*(x[row] for x in nodes)), bucket.length)
                for row, i in enumerate(batch)
            ]
            for batch, nodes in zip(batches, found, strict=False)
        ]
        lists = [np.stack([*map(self._neuron_ablations, prompts)]) for prompts in each]
        neurons = sharding.scatter(mesh, [np.resize(x, (size, *x.shape[1:])) for x in lists])
        ablated = ablation.ablated_probability(
            net, placed._replace(target=on_device.target), neurons
        )
        self._fill_weights(bucket, linearized, each)
        return [
            (index, self._graph(prompt, neurons_ME3, probability_M))
            for parts in zip(batches, each, lists, sharding.gather(mesh, ablated), strict=False)
            for index, prompt, neurons_ME3, probability_M in zip(*parts, strict=False)
        ]

    def _prompts(self, batch: list[int], size: int, length: int) -> PromptBatch:
        filled = np.resize(batch, size)
        texts = [self.steering.marked(self.texts[i], len(self.texts[i])) for i in filled]
        last_B = np.array([len(text) - 1 for text in texts], np.int32)
        target_B = np.array([self.targets[index] for index in filled], np.int32)
        return PromptBatch(padded(texts, (size, length)), last_B, target_B)

    def _neuron_ablations(self, prompt: "_Prompt") -> np.ndarray:
        attribution_E = prompt.nodes.attribution[prompt.is_real_E]
        lists_ME3 = self._ablations(
            prompt.tokens, prompt.neurons_E3, attribution_E, self.model.config.d_mlp
        )
        return lists_ME3[:, : len(prompt.nodes.layer)]

    def _ablations(
        self, tokens: Tokens, neurons_E3: np.ndarray, attribution_E: np.ndarray, among: Any
    ) -> np.ndarray:
        """[2, E, 3]: the most helpful units after the first position, and random ones."""
        is_open_E = (attribution_E > 0) & ~attribution_graph.is_first(neurons_E3[:, 1], len(tokens))
        order_E = np.argsort(-attribution_E, kind="stable")
        top_E3 = neurons_E3[order_E[is_open_E[order_E]][: self.num_ablated]]
        rng = np.random.default_rng([self.seed, *tokens])
        lists_ME3 = np.full((2, self.num_ablated, 3), ablation.NO_NEURON)
        lists_ME3[0, : len(top_E3)] = top_E3
        lists_ME3[1, : len(top_E3)] = ablation.matched_random(top_E3, among, rng)
        return lists_ME3.astype(np.int32)

    def _fill_weights(
        self, bucket: Bucket, linearized: Linearized, each: list[list["_Prompt"]]
    ) -> None:
        """Computes every edge, from whichever of their two ends takes fewer rows."""
        net, config = self.model.transformer, self.model.config
        ways = {
            upward: [[prompt.carried(config, upward) for prompt in prompts] for prompts in each]
            for upward in (True, False)
        }
        upward = edges.is_upward_cheaper(*([*itertools.chain(*way)] for way in ways.values()))
        made = [edges.make_chunks(x, bucket.shape, upward=upward) for x in ways[upward]]
        how = {"rows": bucket.shape.rows, "upward": upward}
        for replica, chunk, (x_YRZX, _) in edges.run_chunks(net, linearized, made, **how):
            for row, _, width_Z, members_ZX, x_RZX in zip(*chunk, x_YRZX, strict=True):
                weights_RS = each[replica][row].weights_RS
                by_member = weights_RS if upward else weights_RS.T
                by_member[:, members_ZX[width_Z > 0]] = x_RZX[:, width_Z > 0]

    def _graph(
        self, prompt: "_Prompt", neurons_ME3: np.ndarray, probability_M: np.ndarray
    ) -> AttributionGraph:
        nodes = prompt.nodes
        self._check_finite(prompt.tokens, prompt.weights_RS, nodes.activation)
        return attribution_graph.assemble(
            prompt.neurons_E3,
            activation_R=nodes.activation[prompt.targets],
            attribution_S=np.r_[nodes.token_attribution, nodes.attribution][prompt.sources],
            weights_RS=prompt.weights_RS[prompt.targets][:, prompt.sources],
            from_biases_R=nodes.from_biases[prompt.targets],
            n_layers=self.model.config.n_layers,
            **self._described(prompt.tokens, nodes.target, nodes.predicted, nodes.probability),
            **ablation.results(neurons_ME3, probability_M, "n"),
        )

    def _check_finite(self, tokens: Tokens, *arrays: np.ndarray) -> None:
        if not all(np.isfinite(each).all() for each in arrays):
            raise InputError(
                f"The model's activations for {self.model.tokenizer.decode(tokens)!r:.60} are not "
                "finite. Check its weights, and those of any dictionary."
            )

    def _described(
        self, tokens: Tokens, target: int, predicted: int, probability: float
    ) -> dict[str, Any]:
        """A graph's fields about its prompt and its target."""
        tokenizer = self.model.tokenizer
        return {
            "text": tokenizer.decode(tokens),
            "token_ids": np.array(tokens, np.int32),
            "tokens": np.array(token_text.in_context(tokenizer, tokens)),
            "target_id": int(target),
            "target_text": token_text.alone(tokenizer, [target])[0],
            "predicted_text": token_text.alone(tokenizer, [predicted])[0],
            "probability": float(probability),
        }


class _Prompt:
    """One prompt of a batch on the host.

    Attributes:
      sources: Which of the kernels' sources are not padding.
      targets: Likewise.
      weights_RS: Its edges so far, from all the kernels' sources to all their targets.
    """

    def __init__(self, tokens: Tokens, nodes: Nodes, width: int) -> None:
        self.tokens, self.nodes, self.is_real_E = tokens, nodes, nodes.position < len(tokens)
        self.neurons_E3 = np.stack([nodes.layer, nodes.position, nodes.neuron], 1)[self.is_real_E]
        real_E, count = np.flatnonzero(self.is_real_E), len(nodes.layer)
        self.sources, self.targets = np.r_[: len(tokens), width + real_E], np.r_[real_E, count]
        self.weights_RS = np.zeros((count + 1, width + count), np.float32)

    def carried(self, config: Config, upward: bool) -> Carried:
        """Its sources, to go up, or its targets, to go down."""
        (layer_E, position_E, _), length = self.neurons_E3.T, len(self.tokens)
        if upward:
            layers_S = config.n_layers - np.r_[np.zeros(length, int), layer_E + 1]
            return Carried(self.sources, layers_S, length - np.r_[:length, position_E], length)
        layers_R = np.r_[layer_E + (not config.parallel), config.n_layers]
        return Carried(self.targets, layers_R, np.r_[position_E + 1, length], length)
