"""`survey`: one pass over a corpus, for its loss and what each site does on it."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from circuitjax import storage
from circuitjax.api.circuited import Circuited
from circuitjax.api.dictionaries import opened, tested
from circuitjax.errors import InputError, warn
from circuitjax.hardware import sharding, threads
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods.corpus_totals import Totals
from circuitjax.models.block import unmarked
from circuitjax.models.chat import check_chat
from circuitjax.models.dictionaries import load
from circuitjax.models.model import Model, ModelSource, as_model, hardware_of, model_settings
from circuitjax.models.tokenizer import Tokens
from circuitjax.parts.features import Features, dictionary_settings
from circuitjax.parts.names import parse_all
from circuitjax.parts.sites import BY_KEY, Site, expanded, parse_site
from circuitjax.passes import ablated, batching, corpus, means
from circuitjax.passes.corpus import Piece
from circuitjax.passes.loop import Loop, State, Step
from circuitjax.passes.planner import Planner
from circuitjax.passes.steering import Steering
from circuitjax.requests.calls import SurveyRequest
from circuitjax.requests.request import takes
from circuitjax.results.circuit import Circuit, parts_for
from circuitjax.results.survey import ARRAYS, TOP, Survey
from circuitjax.runs.folder import STATE, Run
from circuitjax.runs.protocol import RequestedJob, run_job
from circuitjax.tasks.corpus import corpus_of, identity
from circuitjax.tasks.prompts import encode_prompt
from circuitjax.tasks.tables.reading import is_blank
from circuitjax.tasks.task import Task

# The texts are read and packed in windows of about this many batches.
_WINDOW_BATCHES = 64


@takes(SurveyRequest)
def survey(model: ModelSource, texts: Any, request: SurveyRequest) -> Survey:
    """Streams a corpus through the model, in constant memory and on all devices.

    It finds the loss, each site's mean, how often each neuron or feature fires, and the texts in
    which it is largest. A text's first token has a mean of its own, and is in no other figure.

    Args:
      model: From `load_model`, or what it takes.
      texts: The path of a file of texts, or any iterable of texts or of lists of token ids.

    >>> texts = ["One, two, three", "New York"]
    >>> found = survey("EleutherAI/pythia-14m", texts, sites=["m3.neurons"])
    >>> found.mean["m3.neurons"].shape, found.top("m3.n10").shape
    ((512,), (2, 4))
    """
    job = Surveying(as_model(model), corpus_of(texts), request)
    return run_job(job, request.out, request.progress)


@dataclasses.dataclass
class Surveying(RequestedJob[Survey]):
    """A call of `survey`."""

    command = "survey"

    model: Model
    texts: Iterable[Any]
    request: SurveyRequest

    @functools.cached_property
    def dictionaries(self) -> list[load.Dictionary]:
        return opened(self.model, self.request.dictionary)

    @functools.cached_property
    def sites(self) -> dict[str, Site]:
        config, records = self.model.config, self._features.dictionaries
        sites = {
            name.replace("<", ".").rstrip(">"): parse_site(config, name, records)
            for given in parse_all(self.request.sites)
            for name in expanded(config, str(given), records)
        }
        for name, site in sites.items():
            if site.place != ":" or site.kind in (*BY_KEY, "logits"):
                raise InputError(
                    f"A survey cannot take {name}. It sums over all tokens, so a site has no @, "
                    "and is neither a pattern nor logits."
                )
        return sites

    @functools.cached_property
    def totals(self) -> Totals:
        return Totals(self.model, self.sites, self._features, self.request.top_n)

    @functools.cached_property
    def circuit(self) -> Circuit | None:
        circuit = self.request.circuit
        circuit = Circuit.load(circuit) if isinstance(circuit, str | os.PathLike) else circuit
        if getattr(circuit, "places", ()):
            raise InputError("A corpus has no places, and this circuit's parts are at places.")
        return circuit

    @functools.cached_property
    def steering(self) -> Steering:
        return Steering.of(self.model, self.request.edit, (), self.dictionaries)

    @functools.cached_property
    def _features(self) -> Features:
        return load.features_of(self.model, self.dictionaries)

    @functools.cached_property
    def _identity(self) -> tuple[int, str]:
        return (0, "") if isinstance(self.texts, Iterator) else identity(self.texts)

    @property
    def _most_tokens(self) -> int:
        return min(self.request.max_tokens, self.model.config.max_positions)

    def memory(self) -> list[MemoryEstimate]:
        check_chat(self.model, self.request.chat, self.request.prefill)
        return [self._fit(corpus.ROW_TOKENS), self._fit(corpus.row_length(self._most_tokens))]

    def settings(self) -> dict[str, Any]:
        if self.request.out is not None and isinstance(self.texts, Iterator):
            raise InputError("A run in a folder reads its texts again, so give a file or a list.")
        own: dict[str, Any] = {"texts": self._identity[1], "sites": [*self.sites]}
        own |= {"top_n": self.request.top_n, "max_tokens": self._most_tokens}
        if isinstance(self.circuit, Circuit):
            digest = hashlib.sha256(self.circuit.kept.tobytes()).hexdigest()[:16]
            own["circuit"] = f"{self.circuit!r} {digest}"
            own |= means.settings(self.request.ablation or "zero", self.model)
        own |= self.request.prompting | self.steering.settings()
        return model_settings(self.model) | own | dictionary_settings(self._features)

    def compute(self, run: Run) -> Survey:
        loop = Loop("survey", "survey", self._identity[0], " texts", self._steps)
        state = (run / STATE).run(loop)
        if not state.get("sums/count", [0, 0])[1]:
            raise InputError("No text has two tokens, so there is nothing to survey.")
        if not np.isfinite(state["sums/loss"]).all():
            raise InputError("The loss is NaN or infinite. Check any edit.")
        if more := int(state["sums/count"][0] - state["texts"]):
            warn(f"Texts of over {self._most_tokens:,} tokens were cut, into {more:,} more pieces.")
        return Survey(self.totals.arrays(state), self.settings(), None, self.totals.examples(state))

    def save(self, run: Run, result: Survey) -> Survey:
        storage.write_table(run.result(TOP), result.to_frame())
        storage.write_arrays(run.result(ARRAYS), **result.arrays)
        run.record(num_examples=result.num_texts, num_tokens=result.num_tokens, loss=result.loss)
        return dataclasses.replace(result, folder=run.path)

    def load(self, run: Run) -> Survey | None:
        arrays = run.read(ARRAYS) if run.finished else None
        return Survey(arrays, run.manifest["settings"], run.path) if arrays else None

    def _fit(self, length: int) -> MemoryEstimate:
        """How many rows of that length a batch has."""
        planner, config = Planner(self.model, self._features.dictionaries), self.model.config
        followed = (len(self.totals.wanted.neurons) + 1) * config.d_mlp
        followed += 3 * config.d_model * len(self.dictionaries)
        each = 4 * (planner.layer(length, length) + planner.features(length))
        each += 8 * length * followed
        if isinstance(self.circuit, Circuit):
            each += ablated.memory(planner, parts_for(self.circuit, config), length)
        return planner.fit(
            f"a survey in rows of {length} tokens",
            max(1, planner.hardware.tuning.batch_rows // length),
            each,
            fixed=2 * planner.logits(corpus.LOGITS_AT_ONCE),
            at_once=planner.hardware.host_threads,
            asked=self.batch_size,
        )

    def _encoded(self, index: int, text: Any) -> Tokens:
        """A corpus may hold any character, and the model sees what its tokenizer makes of it."""
        try:
            if is_blank(text) or (isinstance(text, Sized) and not len(text)):
                return ()
            if isinstance(text, str) and self.model.tokenizer.has_text and not self.request.chat:
                text.encode()  # Half of a character would fail in the tokenizer.
                return self.model.tokenizer.encode_prompt(text, self.request.bos)
            return encode_prompt(self.model, text, **self.request.prompting, any_length=True)
        except (InputError, UnicodeError) as error:
            raise InputError(f"Text {index + 1:,}: {error}") from error

    def _window(self, texts: Iterator[tuple[int, Any]], size: float) -> tuple[int, list[Piece]]:
        """How many more texts it takes to reach `size` tokens, or the end, and their pieces."""
        most, pieces, count = self._most_tokens, list[Piece](), 0
        for index, text in texts:
            tokens = self._encoded(index, text)
            tokens, count = self.steering.marked(tokens, len(tokens)), count + 1
            has_bos = tokens and unmarked(tokens[0]) == self.model.tokenizer.bos_id
            bos = tokens[:1] if has_bos else ()
            for at in range(len(bos), len(tokens), step := most - len(bos)):  # Each has any BOS.
                pieces.append(Piece(index, at - len(bos), bos + tokens[at : at + step]))
            if (size := size - len(tokens)) <= 0:
                break
        return count, pieces

    def _steps(self, saved: State | None) -> Iterator[Step]:
        """Beside the totals, the state has the window's texts, and which of its pieces are done.

        So a run can carry on with other devices, which pack the rest in another way.
        """
        state = saved or {"window": np.zeros(2, int), "done": np.zeros(0, bool)}
        start, end = state["window"].tolist()
        yield Step(start, state.copy)
        hardware, mesh = hardware_of(self.model), sharding.mesh_of(self.model.transformer)
        size = _WINDOW_BATCHES * hardware.replicas * self._fit(corpus.ROW_TOKENS).batch
        texts, kernel = itertools.islice(enumerate(self.texts), start, None), None
        count, pieces = self._window(itertools.islice(texts, end - start), math.inf)

        def job(kernel: Any, length: int, batches: Any) -> Iterator[tuple[Any, Any]]:
            arrays = [corpus.arrays_of(each, (self._fit(length).batch, length)) for each in batches]
            yield batches, kernel(sharding.scatter(mesh, arrays))

        while True:
            numbers = {piece[:2]: number for number, piece in enumerate(pieces)}
            left = [x for x, is_done in zip(pieces, state["done"], strict=True) if not is_done]
            kernel = kernel or (left and self._kernel(left[:64]))
            jobs = (job(kernel, *each) for each in self._rounds(left, hardware.replicas))
            for batches, outputs in threads.fetched(jobs, hardware):
                for rows, found in zip(batches, sharding.gather(mesh, outputs), strict=False):
                    own = [piece for row in rows for piece in row]
                    self.totals.add(state, own, *found)
                    state["done"][[numbers[piece[:2]] for piece in own]] = True
                yield Step(start + int(count * state["done"].mean()), state.copy)
            start += count
            count, pieces = self._window(texts, size * corpus.ROW_TOKENS)
            if not count:
                return
            state["window"] = np.array([start, start + count])
            state["done"] = np.zeros(len(pieces), bool)

    def _rounds(self, pieces: list[Piece], replicas: int) -> Iterator[tuple[int, Any]]:
        """The length of some rows, and a batch of them for each replica."""
        by_length = collections.defaultdict(list)
        for piece in pieces:
            by_length[corpus.row_length(len(piece.tokens))].append(piece)
        for length, own in by_length.items():
            batches = batching.chunks(corpus.packed_rows(own, length), self._fit(length).batch)
            yield from ((length, each) for each in batching.chunks(batches, replicas))

    def _kernel(self, sample: list[Piece]) -> Any:
        """`corpus.summarise` of a batch. New dictionaries are first tested on the sample."""
        model, request = self.model, self.request
        ids = [tuple(map(unmarked, piece.tokens)) for piece in sample]
        used = tested(model, self.dictionaries, ids, request.progress)
        own = self.circuit, request.ablation, request.edit, used
        circuited = Circuited.of(model, Task.of_prompts(ids), *own)
        net = model.transformer.changed(None, self.steering.layers)
        rest = circuited and circuited.ablation, load.weights_of(model, used)
        return lambda rows: corpus.summarise(net, rows, *rest, wanted=self.totals.wanted)
