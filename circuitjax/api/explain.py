"""Attribution graphs of prompts, with their input checked and their results saved."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from circuitjax import storage
from circuitjax.api.explanations import Explanations, Tally, with_promoted_tokens
from circuitjax.doubts import Accept, accepts
from circuitjax.errors import check_integer, warn
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods.neuron_graphs import plan
from circuitjax.methods.neuron_graphs.nodes import TOP_TOKEN
from circuitjax.methods.neuron_graphs.tracing import Tracer
from circuitjax.models.model import Model, as_model, model_settings
from circuitjax.models.tokenizer import Tokens
from circuitjax.passes.loop import Loop, State, Step
from circuitjax.results import influence, neuronpedia
from circuitjax.results.attribution_graph import AttributionGraph
from circuitjax.results.influence import Thresholds
from circuitjax.runs import tables
from circuitjax.runs.folder import Run, digest
from circuitjax.runs.protocol import Job, run_job
from circuitjax.tasks.prompts import Prompts, encode_prompts
from circuitjax.tasks.targets import Targets, read_targets

GRAPH, EXPORT = "graphs/{}.npz", "neuronpedia/{}.json"
_MOST_UPLOADED_BYTES = 100 * 2**20


@accepts
def explain(
    model: Model | str | os.PathLike[str],
    texts: Prompts,
    *,
    target: Targets | None = None,
    top_n: int = 300,
    num_ablated: int = 20,
    node_threshold: float = 0.8,
    edge_threshold: float = 0.98,
    bos: str = "auto",
    chat: bool = False,
    prefill: str = "",
    seed: int = 0,
    batch_size: int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    accept: Accept = (),
) -> Explanations:
    """Finds, for each text, the graph of MLP neurons that gives the next token its logit.

    The target f is that token's logit minus the mean logit. A node's attribution is a ∂f/∂a, so a
    helpful one is positive. The edge from s to t is a_s ∂a_t/∂a_s, through no MLP in between.
    As in Transluce's neuron graphs, gradients follow RelP's rules and patterns are constants.

    Args:
      model: From `load_model`, or what it takes.
      texts: One string, or a list in which each is a string or token ids.
      target: The token to explain, as its text or its id, or a list with one for each text. By
        default, the one that the model predicts.
      top_n: How many neurons a graph holds: those of largest absolute attribution.
      num_ablated: How many of the most helpful neurons are zeroed in the real model, as a test.
      node_threshold: The share of influence that the drawn nodes must reach.
      edge_threshold: The same for the drawn edges.
      bos: For strings: `"auto"` (as the tokenizer does), `"always"` or `"never"`.
      chat: Whether each text is a user's message, to be put in the model's chat template.
      prefill: With `chat`, the start of the model's answer.
      seed: Of the random neurons that are zeroed for comparison.
      batch_size: The most texts in a batch. By default chosen to fit in memory.
      out: A folder to save in. The same call carries on from it, or returns its finished graphs.
      progress: Whether to show a progress bar.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.

    >>> graph = explain("EleutherAI/pythia-14m", "New York", top_n=50, progress=False)[0]
    >>> graph.names[[0, 1, -1]].tolist(), int((graph.neuron >= 0).sum())
    (['input@0', 'input@1', 'logit'], 50)
    """
    model = as_model(model)
    prompting: dict[str, Any] = {"bos": bos, "chat": bool(chat), "prefill": prefill}
    tokens = encode_prompts(model, texts, **prompting)
    targets = read_targets(
        model, "target", target, tokens, TOP_TOKEN, starts_answer=chat and not prefill
    ).tolist()
    sizes, thresholds = (top_n, num_ablated, seed), Thresholds(node_threshold, edge_threshold)
    job = Explain(model, tokens, targets, prompting, *sizes, thresholds, batch_size)
    return run_job(job, out, progress)


@dataclasses.dataclass
class Explain(Job[Explanations]):
    """A call of `explain`. The graphs that are in its folder are the work that is done."""

    command = "explain"
    uses_state = False

    model: Model
    texts: Sequence[Tokens]
    targets: Sequence[int]
    prompting: Mapping[str, Any]  # The `bos`, `chat` and `prefill` that made the texts' tokens.
    top_n: int
    num_ablated: int
    seed: int
    thresholds: Thresholds
    batch_size: int | None
    warnings: Sequence[str] = ()

    @functools.cached_property
    def buckets(self) -> list[plan.Bucket]:
        for name, least in ("top_n", 1), ("num_ablated", 1), ("seed", 0):
            check_integer(name, getattr(self, name), least)
        return plan.plan(self.model, [*map(len, self.texts)], self.top_n, self.batch_size)

    def memory(self) -> list[MemoryEstimate]:
        return [bucket.memory for bucket in self.buckets]

    def settings(self) -> dict[str, Any]:
        inputs = {"texts": digest(self.texts), "targets": digest(self.targets)}
        sizes = {"top_n": self.top_n, "num_ablated": self.num_ablated, "seed": self.seed}
        return model_settings(self.model) | dict(self.prompting) | inputs | sizes

    def analysis(self) -> dict[str, Any]:
        return {"pruning": vars(self.thresholds)}

    def input_warnings(self) -> Sequence[str]:
        return self.warnings

    def compute(self, run: Run) -> Explanations:
        tally, graphs = Tally(), dict[int, AttributionGraph | Path]()
        tracer = Tracer(self.model, self.texts, self.targets, self.num_ablated, self.seed)

        def take(index: int, graph: AttributionGraph) -> None:
            pruned = influence.prune(graph, self.thresholds)
            tally.add(index, graph, pruned)
            graphs[index] = graph if run.folder is None else run.folder / GRAPH.format(index)
            if run.folder is not None:
                value = neuronpedia.export(graph, pruned, self.thresholds, self.model.name)
                _write_export(run.folder / EXPORT.format(index), value)

        def steps(_: State | None) -> Iterator[Step]:
            for index in range(len(self.texts)):
                if arrays := run.read(GRAPH.format(index)):
                    take(index, AttributionGraph(**storage.unwrapped(arrays)))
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
        run.run(Loop(None, "explain", len(self.texts), "text", steps))
        found = tally.tables()
        if run.folder is not None:
            found["neurons"] = with_promoted_tokens(self.model, found["neurons"])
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
        if (found := tables.TablesJob.load(self, run)) is None:  # type: ignore[arg-type]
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
