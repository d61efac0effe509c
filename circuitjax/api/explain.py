"""Attribution graphs of prompts, with their input checked and their results saved."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import threadpoolctl

from circuitjax import storage
from circuitjax.api.dictionaries import started, tested
from circuitjax.api.explanations import Explanations, Tally, with_promoted_tokens
from circuitjax.errors import InputError, noting, warn
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods.neuron_graphs import plan
from circuitjax.methods.neuron_graphs.feature_tracing import FeatureTracer
from circuitjax.methods.neuron_graphs.nodes import TOP_TOKEN
from circuitjax.methods.neuron_graphs.tracing import Tracer
from circuitjax.models.dictionaries import load
from circuitjax.models.model import Model, ModelSource, as_model, hardware_of, model_settings
from circuitjax.models.tokenizer import Tokens
from circuitjax.parts.features import Features, dictionary_settings
from circuitjax.parts.sublayers import Mlp, require_mlp
from circuitjax.passes.loop import Loop, State, Step
from circuitjax.passes.planner import Planner
from circuitjax.passes.steering import Steering
from circuitjax.requests.calls import ExplainRequest
from circuitjax.requests.request import takes
from circuitjax.results import influence, neuronpedia
from circuitjax.results.attribution_graph import AttributionGraph, kind_of
from circuitjax.results.influence import Thresholds
from circuitjax.runs import tables
from circuitjax.runs.folder import Run, digest
from circuitjax.runs.protocol import RequestedJob, run_job
from circuitjax.tasks.prompts import Prompts, Texts, encode_prompts
from circuitjax.tasks.targets import read_targets

GRAPH, EXPORT = "graphs/{}.npz", "neuronpedia/{}.json"
_NEURONS, _FEATURES = 300, 7_500  # The defaults of top_n.
_MOST_UPLOADED_BYTES = 100 * 2**20


@takes(ExplainRequest)
def explain(model: ModelSource, texts: Prompts, request: ExplainRequest) -> Explanations:
    """Finds, for each text, the graph of MLP neurons that gives the next token its logit.

    The target f is that token's logit minus the mean logit. A node's attribution is a ∂f/∂a, so a
    helpful one is positive. The edge from s to t is a_s ∂a_t/∂a_s, through no MLP in between.
    As in Transluce's neuron graphs, gradients follow RelP's rules and patterns are constants.
    With a `dictionary` of transcoders, it is circuit-tracer's graph of their features.

    Args:
      model: From `load_model`, or what it takes.
      texts: A text, a list of token ids, or a sequence of either. `target` may be a token's id, or
        a list with one token for each text.

    >>> graph = explain("EleutherAI/pythia-14m", "New York", top_n=50, progress=False)[0]
    >>> graph.names[[0, 1, -1]].tolist(), int((graph.neuron >= 0).sum())
    (['input@0', 'input@1', 'logit'], 50)
    """
    return run_job(Explain.of(as_model(model), texts, request), request.out, request.progress)


@dataclasses.dataclass
class Explain(RequestedJob[Explanations]):
    """A call of `explain`. The graphs that are in its folder are the work that is done."""

    command = "explain"
    uses_state = False

    model: Model
    texts: Sequence[Tokens]
    targets: Sequence[int]
    request: ExplainRequest
    thresholds: Thresholds
    dictionaries: Sequence[load.Dictionary] = ()
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, model: Model, texts: Prompts | Texts, request: ExplainRequest) -> "Explain":
        """Checks every text and target."""
        dictionaries = _transcoders(model, request.dictionary)
        thresholds = Thresholds(request.node_threshold, request.edge_threshold)
        given = texts if isinstance(texts, Texts) else Texts(())
        with noting() as warnings:
            tokens = encode_prompts(model, texts, **request.prompting)
            tokens = started(model, tokens, dictionaries, request.bos)
            targets = read_targets(
                model,
                "The target",
                given.targets or request.target,
                tokens,
                TOP_TOKEN,
                starts_answer=bool(request.chat) and not request.prefill,
                places=given.places,
            )
        warnings = [*given.warnings, *warnings]
        return cls(model, tokens, targets.tolist(), request, thresholds, dictionaries, warnings)

    @property
    def features(self) -> Features:
        return load.features_of(self.model, self.dictionaries)

    @property
    def top_n(self) -> int:
        return self.request.top_n or (_FEATURES if self.dictionaries else _NEURONS)

    @functools.cached_property
    def buckets(self) -> list[plan.Bucket]:
        lengths, records = [*map(len, self.texts)], self.features.dictionaries
        sizes = self.top_n, self.batch_size
        if records:
            return plan.feature_plan(Planner(self.model, records), lengths, *sizes)
        return plan.plan(self.model, lengths, *sizes)

    @functools.cached_property
    def steering(self) -> Steering:
        steering = Steering.of(self.model, self.request.edit, (), self.dictionaries)
        steering.check_additive("a prompt's graph", scales_only=True)
        steering.check_places([(len(text), ()) for text in self.texts])
        return steering

    def memory(self) -> list[MemoryEstimate]:
        return [bucket.memory for bucket in self.buckets]

    def settings(self) -> dict[str, Any]:
        inputs = {"texts": digest(self.texts), "targets": digest(self.targets)}
        sizes = {"top_n": self.top_n, "num_ablated": self.request.num_ablated}
        sizes["seed"] = self.request.seed
        model = model_settings(self.model) | self.steering.settings()
        return model | self.request.prompting | inputs | sizes | dictionary_settings(self.features)

    def analysis(self) -> dict[str, Any]:
        return {"pruning": vars(self.thresholds)}

    def input_warnings(self) -> Sequence[str]:
        return self.warnings

    def compute(self, run: Run) -> Explanations:
        tally, graphs = Tally(), dict[int, AttributionGraph | Path]()
        request, records = self.request, self.features.dictionaries
        model, texts = self.model, self.texts
        given = model, texts, self.targets, request.num_ablated, request.seed, self.steering
        dictionaries = tested(model, self.dictionaries, texts, show=False)
        tracer = FeatureTracer(*given, dictionaries) if dictionaries else Tracer(*given)
        scan = records[0].source if records else None

        def take(index: int, graph: AttributionGraph) -> None:
            pruned = influence.prune(graph, self.thresholds)
            tally.add(index, graph, pruned)
            graphs[index] = graph if run.folder is None else run.folder / GRAPH.format(index)
            if run.folder is not None:
                value = neuronpedia.export(graph, pruned, self.thresholds, self.model.name, scan)
                _write_export(run.folder / EXPORT.format(index), value)

        def steps(_: State | None) -> Iterator[Step]:
            for index in range(len(self.texts)):
                if arrays := run.read(GRAPH.format(index)):
                    take(index, kind_of(arrays)(**storage.unwrapped(arrays)))
            yield Step(len(graphs), dict)
            for bucket in self.buckets:
                # A batch runs whole again, so that its graphs round as an unbroken run's do.
                left = [batch for batch in bucket.batches if set(batch) - graphs.keys()]
                for found in tracer.graphs(bucket, left) if left else ():
                    for index, graph in found:
                        run.write(GRAPH.format(index), vars(graph))
                        take(index, graph)
                    yield Step(len(graphs), dict)

        if run.folder is not None:  # Other thresholds replace the exports one by one.
            run.mark_unfinished()
        # NumPy's idle threads spin, on the cores that a CPU's kernels need.
        with threadpoolctl.threadpool_limits(1 if hardware_of(self.model).is_cpu else None, "blas"):
            run.run(Loop(None, "explain", len(self.texts), "text", steps))
        found = tally.tables()
        if run.folder is not None:
            found["neurons"] = with_promoted_tokens(self.model, found["neurons"], dictionaries)
        result = Explanations(**found, _graphs=[graphs[i] for i in range(len(self.texts))])
        self._warn(result)
        return result

    def save(self, run: Run, result: Explanations) -> Explanations:
        tables.write_tables(run, {n: getattr(result, n) for n in ("summary", "neurons", "reuse")})
        for index in range(len(result)):
            run.result(GRAPH.format(index))
            run.result(EXPORT.format(index))
        run.record(num_examples=len(result))
        return result

    def load(self, run: Run) -> Explanations | None:
        if (found := tables.load_tables(run)) is None:
            return None
        names = [GRAPH.format(index) for index in range(len(self.texts))]
        if not all(map(run.read, names)):  # One may be damaged, and still have its size.
            return None
        return Explanations(**found, _graphs=[run.path / name for name in names])

    def _warn(self, result: Explanations) -> None:
        count, summary = len(result), result.summary
        if repeats := count - len(set(zip(self.texts, self.targets, strict=True))):
            warn(f"{repeats:,} of {count:,} texts repeat an earlier one, which raises the reuse.")
        if spaced := [text for text in summary.text if text.endswith(" ")]:
            warn(
                f"{len(spaced):,} of {count:,} texts end in a space, such as {spaced[0][-40:]!r}. "
                "Most tokenizers put a space at the start of the next word's token."
            )
        unspaced = summary[" " + summary.target == summary.predicted]
        if len(unspaced):
            warn(
                f"The target is {unspaced.target.iloc[0]!r}, and the model predicts another token, "
                f"{unspaced.predicted.iloc[0]!r}. For that one, start the target with a space."
            )
        if low := int((summary.target_value <= 0).sum()):
            warn(
                f"In {low:,} of {count:,} texts the target's logit is below the mean logit. There, "
                "a positive share of the target is a part that lowers it."
            )


def _write_export(path: Path, value: dict[str, Any]) -> None:
    data = storage.to_json(value, separators=(",", ":"), allow_nan=False).encode()
    if len(data) > _MOST_UPLOADED_BYTES:
        warn("An exported graph is over Neuronpedia's limit of 100 MiB. Lower the thresholds.")
    with storage.atomic(path) as file:
        file.write(data)


def _transcoders(model: Model, given: load.Sources | None) -> list[load.Dictionary]:
    if given is None:
        require_mlp(Mlp, model.config.n_experts, "A prompt's graph of neurons")
        return []
    if not load.transcoders_in(found := load.open_dictionaries(model, given)):
        raise InputError(
            "A prompt's graph needs a set of transcoders, and this dictionary is an "
            "autoencoder. Use `attribute` with level=feature for that."
        )
    return found
