"""Faithful pruning of texts, with its input checked and its results saved."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from circuitjax import storage
from circuitjax.doubts import Accept, accepts
from circuitjax.errors import InputError
from circuitjax.hardware.devices import MemoryEstimate, matmul_precision
from circuitjax.memory import inputs
from circuitjax.memory.edges import MemoryEdges, convention_of
from circuitjax.memory.graphs import GRAPHS, Graphs
from circuitjax.memory.masking import last_logits
from circuitjax.memory.search import plan, rivals, search
from circuitjax.memory.search.batch import Batch
from circuitjax.memory.search.criteria import Criterion
from circuitjax.models.chat import check_chat
from circuitjax.models.model import Model, as_model, hardware_of, model_settings
from circuitjax.models.tokenizer import Tokens
from circuitjax.passes.loop import State
from circuitjax.runs.folder import STATE, Run, digest
from circuitjax.runs.progress import duration, progress_bar
from circuitjax.runs.protocol import Job, run_job
from circuitjax.runs.workspace import Workspace
from circuitjax.tasks.prompts import encode_prompt
from circuitjax.tasks.tokens import bucket, padded

# How many texts have their edges in edges.csv. `Graphs.edges` gives any text's.
LISTED_TEXTS = 100


@accepts
def prune(
    model: Model | str | os.PathLike[str],
    texts: str | Sequence[inputs.Text],
    *,
    preset: str = "paper",
    senders: str | None = None,
    mlp_norms: int | None = None,
    order: str = "breadth1",
    criterion: str = "top",
    top_n: int = 1,
    loss_bound: float | None = None,
    repeat: bool = False,
    bos: str = "auto",
    chat: bool = False,
    prefill: str = "",
    seed: int = 0,
    batch_size: int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    accept: Accept = (),
) -> Graphs:
    """Finds, for each text, a small graph of memory circuits that keeps the model's next token.

    This is Algorithm 1 of Chen et al.: each edge in turn is deleted, and stays deleted if the
    criterion still holds. Every graph is then verified with the full masked forward pass.

    Args:
      model: From `load_model` in float32, or what it takes.
      texts: One string, or a list in which each is a string or token ids.
      preset: `"paper"` or `"authors"`, whose code differs from their text. It sets the next two.
      senders: As for `masked_logits`.
      mlp_norms: As for `masked_logits`.
      order: `"breadth1"` (receivers upward), `"breadth2"` (each layer's in reverse), `"breadth3"`
        (downward), `"breadth4"` (at random) or `"depth"` (by sender). The first two are fastest.
      criterion: `"top"` keeps the `top_n` tokens in their order. `"loss_increase"` lets the top
        token's loss rise by `loss_bound` (default 5), and `"loss_ratio"` to `loss_bound` times
        the model's own (default 1).
      top_n: See `criterion`.
      loss_bound: See `criterion`.
      repeat: Whether to go over the kept edges again until none can go.
      bos: For strings: `"auto"` (as the tokenizer does), `"always"` or `"never"`.
      chat: Whether to put each text in the model's chat template, as a user's message.
      prefill: With `chat`, the text that starts the model's answer.
      seed: Of the order `"breadth4"`.
      batch_size: The most texts that advance together. By default, a resumed search's own.
      out: A folder to save in. The same call carries on from it, or returns its finished graphs.
      progress: Whether to say how long the search will take, and show a bar.
      accept: The kinds of doubtful input that are meant, by the names that their errors give.

    >>> import circuitjax
    >>> graphs = prune(circuitjax.load_model("EleutherAI/pythia-70m"), "New York", progress=False)
    >>> bool(graphs.keeps_token.all()), graphs.mask(0).shape
    (True, (102, 102))
    """
    model = as_model(model, dtype="float32")
    strategy = plan.Strategy(
        convention_of(preset, senders, mlp_norms),
        Criterion(criterion, top_n, loss_bound),
        order,
        repeat,
        seed,
    )
    # A table or a mapping would give its column names as the texts.
    if not isinstance(texts, Iterable) or isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise InputError(f"texts is a {type(texts).__name__}; give a string or a list of texts.")
    numbered = enumerate([texts] if isinstance(texts, str) else texts, 1)
    tokens = encode_texts(model, numbered, bos, chat, prefill)
    return run_job(Prune(model, tokens, strategy, batch_size, bos, chat, prefill), out, progress)


def encode_texts(
    model: Model,
    numbered: Iterable[tuple[int, inputs.Text]],
    bos: str,
    chat: bool,
    prefill: str,
    noun: str = "Text",
) -> list[Tokens]:
    """Each text's checked token ids. An error gives the number of the first bad one."""
    check_chat(model, chat, prefill)
    if not chat:
        return inputs.read_each(model, numbered, bos, noun)
    tokens = []
    for number, text in numbered:
        try:
            tokens.append(encode_prompt(model, text, bos=bos, chat=True, prefill=prefill))
        except InputError as error:
            raise InputError(f"{noun} {number}: {error}") from error
    return tokens


@dataclasses.dataclass
class Prune(Job[Graphs]):
    """A call of `prune`. Each distinct text is searched once."""

    command = "prune"

    model: Model
    texts: Sequence[Tokens]
    strategy: plan.Strategy
    batch_size: int | None
    bos: str = "auto"
    chat: bool = False
    prefill: str = ""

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
        lengths = [*map(len, self.distinct)]
        return {
            "the search alone, for one pass": plan.pass_flops(
                self.model.config, self.strategy, lengths
            )
        }

    def settings(self) -> dict[str, Any]:
        chat = {"chat": bool(self.chat), "prefill": self.prefill}
        texts = {"texts": digest(self.texts)} | {name: x for name, x in chat.items() if x}
        return model_settings(self.model) | texts | self.strategy.settings()

    def compute(self, run: Run) -> Graphs:
        graphs, edges = self.graphs(run / STATE), MemoryEdges.of(self.model.config)

        @functools.cache
        def probabilities(text: Tokens) -> np.ndarray:
            kept_E = edges.kept(graphs.deleted[row_of[text]])
            masks = [np.ones_like(kept_E), kept_E, np.zeros_like(kept_E)]
            logits_MV = last_logits(self.model, text, masks, self.strategy.convention)
            return special.softmax(logits_MV, axis=1)[:, graphs.predicted[row_of[text]]]

        row_of = {text: row for row, text in enumerate(self.texts)}
        return dataclasses.replace(graphs, probability=np.array([*map(probabilities, self.texts)]))

    def save(self, run: Run, result: Graphs) -> Graphs:
        result.save(run.result(GRAPHS))
        for name, table in _tables(result).items():
            storage.write_table(run.result(name), table)
        run.record(
            conventions={
                "bos": self.bos,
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
            predicted_text=np.array(tokenizer.pieces(columns["predicted"][rows].tolist())),
            **dataclasses.asdict(MemoryEdges.of(self.model.config)),
            **dataclasses.asdict(self.strategy.convention),
            **{name: column[rows] for name, column in columns.items()},
        )

    def _search(self, batches: list[list[int]], workspace: Workspace) -> list[State]:
        net, config = self.model.transformer, self.model.config
        vocabulary = rivals.prepare(net)
        lengths = [[len(self.distinct[index]) for index in batch] for batch in batches]
        if workspace.progress:
            seconds = plan.expected_seconds(config, hardware_of(self.model), self.strategy, lengths)
            count = sum(map(len, batches))
            texts = f"each of {count:,} distinct texts" if count > 1 else "the text"
            end = " for the first pass." if self.strategy.repeat else "."
            edges = MemoryEdges.of(config).count
            workspace.announce(
                f"Trying {edges:,} edges for {texts}: about {duration(seconds)}{end}"
            )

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
