"""Faithful pruning of texts, with its input checked and its results saved."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from circuitjax import storage
from circuitjax.errors import InputError
from circuitjax.hardware.devices import MemoryEstimate, matmul_precision
from circuitjax.memory.edges import DRAWS, PRESETS, Convention, MemoryEdges
from circuitjax.memory.graphs import GRAPHS, Graphs
from circuitjax.memory.masking import last_logits
from circuitjax.memory.search import plan, rivals, search
from circuitjax.memory.search.batch import Batch
from circuitjax.memory.search.criteria import Criterion
from circuitjax.models import token_text
from circuitjax.models.model import Model, ModelSource, as_model, hardware_of, model_settings
from circuitjax.models.tokenizer import Tokens
from circuitjax.passes.loop import State
from circuitjax.requests.calls import Prompting, PruneRequest
from circuitjax.requests.request import takes
from circuitjax.runs.folder import STATE, Run, digest
from circuitjax.runs.progress import progress_bar
from circuitjax.runs.protocol import Job, run_job
from circuitjax.runs.workspace import Workspace
from circuitjax.tasks.prompts import Prompts, Texts, encode_prompts
from circuitjax.tasks.tokens import bucket, padded

# How many texts have their edges in edges.csv. `Graphs.edges` gives any text's.
LISTED_TEXTS = 100


@takes(PruneRequest)
def prune(model: ModelSource, texts: Prompts, request: PruneRequest) -> Graphs:
    """Finds, for each text, a small graph of memory circuits that keeps the model's next token.

    This is Algorithm 1 of Chen et al.: each edge in turn is deleted, and stays deleted if the
    criterion still holds. Every graph is then verified with the full masked forward pass.

    Args:
      model: From `load_model` in float32, or what it takes.
      texts: A text, a list of token ids, or a sequence of either.

    >>> import circuitjax
    >>> graphs = prune(circuitjax.load_model("EleutherAI/pythia-70m"), "New York", progress=False)
    >>> bool(graphs.keeps_token.all()), graphs.mask(0).shape
    (True, (102, 102))
    """
    job = Prune.of(as_model(model, dtype="float32"), texts, request)
    return run_job(job, request.out, request.progress)


@dataclasses.dataclass
class Prune(Job[Graphs]):
    """A call of `prune`. Each distinct text is searched once."""

    command = "prune"

    model: Model
    texts: Sequence[Tokens]
    strategy: plan.Strategy
    batch_size: int | None
    prompting: Prompting = dataclasses.field(default_factory=Prompting)
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, model: Model, texts: Prompts | Texts, request: PruneRequest) -> "Prune":
        """Checks the strategy and every text."""
        preset = PRESETS[request.preset]
        strategy = plan.Strategy(
            Convention(request.senders or preset.senders, request.mlp_norms or preset.mlp_norms),
            Criterion(request.criterion, request.top_n, request.loss_bound),
            request.order,
            request.repeat,
            request.seed,
        )
        tokens = encode_prompts(model, texts, **request.prompting)
        warnings = texts.warnings if isinstance(texts, Texts) else ()
        return cls(model, tokens, strategy, request.batch_size, request, warnings)

    @functools.cached_property
    def distinct(self) -> list[Tokens]:
        return list(dict.fromkeys(self.texts))

    @functools.cached_property
    def batches(self) -> list[list[int]]:
        """The plan, as indices into `distinct`."""
        check_searchable(self.model)
        if not self.texts:
            raise InputError("There are no texts.")
        if self.strategy.criterion.top_n >= (vocabulary := self.model.config.vocab_size):
            raise InputError(f"top_n must be below the vocabulary's {vocabulary:,}.")
        lengths = [*map(len, self.distinct)]
        return plan.batches(self.model.config, hardware_of(self.model), lengths, self.batch_size)

    def memory(self) -> list[MemoryEstimate]:
        config, hardware = self.model.config, hardware_of(self.model)
        shapes = ((bucket(len(self.distinct[b[0]])), len(b)) for b in self.batches)
        return [plan.fit(config, hardware, *shape) for shape in dict.fromkeys(shapes)]

    def arithmetic(self) -> dict[str, float]:
        flops = plan.pass_flops(self.model.config, self.strategy, [*map(len, self.distinct)])
        return {"the search alone, for one pass": flops}

    def settings(self) -> dict[str, Any]:
        texts = {"chat": bool(self.prompting.chat), "prefill": self.prompting.prefill}
        texts["texts"] = digest(self.texts)
        return model_settings(self.model) | texts | self.strategy.settings()

    def input_warnings(self) -> Sequence[str]:
        return self.warnings

    def compute(self, run: Run) -> Graphs:
        graphs, edges = self.graphs(run / STATE), MemoryEdges.of(self.model.config)

        @functools.cache
        def tested(text: Tokens) -> dict[str, Any]:
            kept_E, token = edges.kept(graphs.deleted[row_of[text]]), graphs.predicted[row_of[text]]
            rng = np.random.default_rng([self.strategy.seed, *text])
            masks = [np.ones_like(kept_E), kept_E, np.zeros_like(kept_E)]
            masks += [edges.drawn_like(kept_E, rng) for _ in range(DRAWS)]
            logits_MV = last_logits(self.model, text, masks, self.strategy.convention)
            chances_M = special.softmax(logits_MV, axis=1)[:, token]
            return {
                "probability": chances_M[:-DRAWS],
                "random_probability": chances_M[-DRAWS:].mean(),
                "random_keeps_token": (logits_MV[-DRAWS:].argmax(1) == token).mean(),
            }

        row_of = {text: row for row, text in enumerate(self.texts)}
        rows = [*map(tested, self.texts)]
        columns: dict[str, Any] = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        return dataclasses.replace(graphs, **columns)

    def save(self, run: Run, result: Graphs) -> Graphs:
        result.save(run.result(GRAPHS))
        for name, table in _tables(result).items():
            storage.write_table(run.result(name), table)
        run.record(
            conventions={
                "bos": self.prompting.bos,
                "safe_slack": search.SAFE_SLACK,
                "safe_share": search.SAFE_SHARE,
            },
            num_examples=len(result),
            left_out={},
            candidates=MemoryEdges.of(self.model.config).count,
            share_keeping_token=float(result.keeps_token.mean()),
        )
        return result

    def load(self, run: Run) -> Graphs | None:
        if not (arrays := run.read(GRAPHS)):
            return None
        graphs = Graphs(**storage.unwrapped(arrays))
        if not run.finished:
            for name, table in _tables(graphs).items():
                run.restore_table(name, table)
        return graphs

    def graphs(self, workspace: Workspace) -> Graphs:
        """Searches the texts that are in none of the workspace's finished batches."""
        found = workspace.read_all()
        done = {index for batch in found for index in batch["texts"].tolist()}
        left = [[index for index in batch if index not in done] for batch in self.batches]
        found += self._search([batch for batch in left if batch], workspace) if any(left) else []
        columns: State = {
            name: np.concatenate([batch[name] for batch in found]) for name in found[0]
        }
        row_of = {self.distinct[index]: row for row, index in enumerate(columns.pop("texts"))}
        rows, tokenizer = [row_of[text] for text in self.texts], self.model.tokenizer
        return Graphs(
            token_ids=padded(self.texts, (len(rows), max(map(len, self.texts))), fill=-1),
            text=np.array([tokenizer.decode(text) for text in self.texts]),
            predicted_text=np.array(
                token_text.alone(tokenizer, columns["predicted"][rows].tolist())
            ),
            **dataclasses.asdict(MemoryEdges.of(self.model.config)),
            **dataclasses.asdict(self.strategy.convention),
            **{name: column[rows] for name, column in columns.items()},
        )

    def _search(self, batches: list[list[int]], workspace: Workspace) -> list[State]:
        net = self.model.transformer
        vocabulary = rivals.prepare(net)
        lengths = [[len(self.distinct[index]) for index in batch] for batch in batches]

        def search_batch(indices: list[int]) -> State:
            batch = Batch(net, vocabulary, self.strategy, [self.distinct[i] for i in indices])
            found = workspace.run(search.search_loop(digest(indices), batch), bar)
            return found | {"texts": np.array(indices)}

        with progress_bar(sum(map(sum, lengths)), "search", None, show=workspace.progress) as bar:
            return [workspace.once(digest(b), functools.partial(search_batch, b)) for b in batches]


def _tables(graphs: Graphs) -> dict[str, pd.DataFrame]:
    listed = [graphs.edges(index) for index in range(min(len(graphs), LISTED_TEXTS))]
    return {"graphs.csv": graphs.to_frame(), "edges.csv": pd.concat(listed)}


def check_searchable(model: Model) -> None:
    """Refuses, with no weights read, a model or a precision that the search cannot use."""
    if matmul_precision() not in ("highest", "float32"):
        raise InputError(
            f"The search needs the matmul precision highest, and not {matmul_precision()}: many "
            "of its decisions turn on less than that rounding."
        )
    if model.dtype == "bfloat16":
        raise InputError(
            "The search needs float32 weights: many of its decisions turn on less than bfloat16's "
            "rounding. Use the dtype float32."
        )
    if model.config.n_layers < 2:
        raise InputError("This model has one layer, and so no edges between memory circuits.")
