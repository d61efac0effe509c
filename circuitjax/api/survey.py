"""`survey`: one pass over a corpus, for its loss and what each site does on it."""

import collections
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
import pandas as pd

from circuitjax import storage
from circuitjax.api.circuited import Circuited
from circuitjax.api.dictionaries import dictionaries_for
from circuitjax.errors import InputError, warn
from circuitjax.hardware import sharding, threads
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.methods.top_examples import Top
from circuitjax.models.chat import check_chat
from circuitjax.models.dictionaries import load
from circuitjax.models.model import Model, ModelSource, as_model, model_settings
from circuitjax.models.tokenizer import Tokens
from circuitjax.parts.features import dictionary_settings
from circuitjax.parts.names import parse_all
from circuitjax.parts.sites import BY_KEY, Site, expanded, parse_site
from circuitjax.passes import batching, corpus, means
from circuitjax.passes.corpus import Piece
from circuitjax.passes.loop import Loop, State, Step
from circuitjax.passes.planner import Planner
from circuitjax.passes.steering import Steering
from circuitjax.requests.calls import SurveyRequest
from circuitjax.requests.request import takes
from circuitjax.results.circuit import Circuit
from circuitjax.results.survey import ARRAYS, TOP, Survey
from circuitjax.runs.folder import STATE, Run
from circuitjax.runs.protocol import RequestedJob, run_job
from circuitjax.tasks.corpus import corpus_of, identity
from circuitjax.tasks.prompts import encode_prompt
from circuitjax.tasks.tables.reading import is_blank
from circuitjax.tasks.task import Task

# The texts are read and packed in windows of about this many batches.
_WINDOW_BATCHES = 64
# Every survey has the means of these, so that any circuit can be ablated to them.
_ABLATED = "resid", "z", "neurons", "mlp"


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
        given = self.request.dictionary
        return [] if given is None else load.open_dictionaries(self.model, given)

    @functools.cached_property
    def sites(self) -> dict[str, Site]:
        config, records = self.model.config, self._features.dictionaries
        names = (
            x
            for name in parse_all(self.request.sites)
            for x in expanded(config, str(name), records)
        )
        sites = {
            name.replace("<", ".").rstrip(">"): parse_site(config, name, records) for name in names
        }
        for name, site in sites.items():
            if site.place != ":" or site.kind in (*BY_KEY, "logits"):
                raise InputError(
                    f"A survey cannot take {name}. It sums over all tokens, so a site has no @, "
                    "and is neither a pattern nor logits."
                )
        return sites

    @functools.cached_property
    def wanted(self) -> corpus.Wanted:
        config, sites = self.model.config, self.sites.values()
        kinds = {*_ABLATED, *(site.kind for site in sites if not site.width)}
        neurons = {i for site in sites if site.kind == "neurons" for i in site.layers(config)}
        return corpus.Wanted(
            tuple(sorted(kinds)), tuple(sorted(neurons)), tuple(self._features.locations)
        )

    @functools.cached_property
    def circuit(self) -> Circuit | None:
        circuit = self.request.circuit
        circuit = Circuit.load(circuit) if isinstance(circuit, str) else circuit
        if getattr(circuit, "places", ()):
            raise InputError("A corpus has no places, and this circuit's parts are at places.")
        return circuit

    @functools.cached_property
    def steering(self) -> Steering:
        return Steering.of(self.model, self.request.edit, (), self.dictionaries)

    @functools.cached_property
    def _features(self) -> Any:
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
            own["circuit"] = (
                f"{self.circuit!r} {hashlib.sha256(self.circuit.kept.tobytes()).hexdigest()[:16]}"
            )
            own |= means.settings(self.request.ablation or "zero", self.model)
        own |= (
            self.request.prompting | self.steering.settings() | dictionary_settings(self._features)
        )
        return model_settings(self.model) | own

    def compute(self, run: Run) -> Survey:
        loop = Loop("survey", "survey", self._identity[0], " texts", self._steps)
        state = (run / STATE).run(loop)
        if not state.get("sums/count", [0, 0])[1]:
            raise InputError("No text has two tokens, so there is nothing to survey.")
        if not np.isfinite(state["sums/loss"]).all():
            raise InputError("The loss is NaN or infinite. Check any edit.")
        if cut := int(state["cut"]):
            warn(f"{cut:,} texts have over {self._most_tokens:,} tokens, and were run in pieces.")
        arrays, examples = self._found(state)
        return Survey(arrays, self.settings(), None, examples)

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
        followed = (len(self.wanted.neurons) + 1) * config.d_mlp + 3 * config.d_model * len(
            self.dictionaries
        )
        each = (
            4 * planner.layer(length, length) + 8 * length * followed + 4 * planner.features(length)
        )
        if isinstance(self.circuit, Circuit):
            streams = self.circuit.parts.graph.n_sources + 5 * config.n_heads
            each += planner.recorded(length, _ABLATED) + 6 * length * config.d_model * streams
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
                return self.model.tokenizer.encode_prompt(text, self.request.bos)
            return encode_prompt(self.model, text, **self.request.prompting, any_length=True)
        except InputError as error:
            raise InputError(f"Text {index + 1:,}: {error}") from error

    def _windows(self, start: int) -> Iterator[tuple[int, list[Piece]]]:
        """From the text `start` on, some texts' pieces at a time, and the next text's index."""
        most, pieces, room = self._most_tokens, list[Piece](), 0
        size = _WINDOW_BATCHES * corpus.ROW_TOKENS * self._fit(corpus.ROW_TOKENS).batch
        size *= Planner(self.model).hardware.replicas
        for index, text in enumerate(itertools.islice(self.texts, start, None), start):
            tokens = self._encoded(index, text)
            tokens = self.steering.marked(tokens, len(tokens))
            pieces += [
                Piece(index, at, tokens[at : at + most]) for at in range(0, len(tokens), most)
            ]
            if (room := room + len(tokens)) >= size:
                yield index + 1, pieces
                pieces, room = [], 0
        if pieces:
            yield index + 1, pieces

    def _steps(self, saved: State | None) -> Iterator[Step]:
        """The state has the window's first text, and how many of its rounds are in the sums."""
        model, hardware = self.model, Planner(self.model).hardware
        state = saved or {name: np.zeros((), int) for name in ("start", "rounds", "texts", "cut")}
        yield Step(int(state["start"]), state.copy)
        mesh, kernel = sharding.mesh_of(model.transformer), None

        def job(length: int, batches: Any) -> Iterator[tuple[Any, Any]]:
            shape = self._fit(length).batch, length
            rows = sharding.scatter(mesh, [corpus.arrays_of(each, shape) for each in batches])
            yield batches, kernel(rows)  # type: ignore[misc]

        for end, pieces in self._windows(int(state["start"])):
            kernel = kernel or self._kernel([piece.tokens for piece in pieces[:64]])
            rounds, start = [*self._rounds(pieces, hardware.replicas)], int(state["start"])
            jobs = itertools.starmap(job, rounds[int(state["rounds"]) :])
            for batches, outputs in threads.fetched(jobs, hardware):
                for rows, found in zip(batches, sharding.gather(mesh, outputs), strict=False):
                    self._add(state, [piece for row in rows for piece in row], *found)
                state["rounds"] = state["rounds"] + 1
                yield Step(start + (end - start) * int(state["rounds"]) // len(rounds), state.copy)
            state |= {"start": np.array(end), "rounds": np.zeros((), int)}
        yield Step(int(state["start"]), state.copy)

    def _rounds(self, pieces: list[Piece], replicas: int) -> Iterator[tuple[int, Any]]:
        """The length of some rows, and a batch of them for each replica."""
        by_length = collections.defaultdict(list)
        for piece in pieces:
            by_length[corpus.row_length(len(piece.tokens))].append(piece)
        for length, own in by_length.items():
            batches = batching.chunks(corpus.packed_rows(own, length), self._fit(length).batch)
            yield from ((length, each) for each in batching.chunks(batches, replicas))

    def _kernel(self, sample: list[Tokens]) -> Any:
        """`corpus.summarise` of a batch. New dictionaries are first tested on the sample."""
        model, request, ids = (
            self.model,
            self.request,
            [tuple(map(corpus.unmarked, x)) for x in sample],
        )
        dictionaries = dictionaries_for(
            model, self.dictionaries or None, ids, show=request.progress
        )
        circuited = Circuited.of(
            model,
            Task.of_prompts(ids),
            self.circuit,
            request.ablation,
            request.edit,
            dictionaries,
            2**corpus.MARK,
        )
        net = model.transformer.changed(None, self.steering.layers)
        rest = circuited and circuited.ablation, load.weights_of(model, dictionaries)
        return lambda rows: corpus.summarise(net, rows, *rest, wanted=self.wanted)

    def _add(self, state: State, pieces: list[Piece], sums: State, firing: list[Any]) -> None:
        for name, x in sums.items():
            state[f"sums/{name}"] = state.get(f"sums/{name}", 0) + x.astype(np.float64)
        state["texts"] = state["texts"] + sum(piece.start == 0 for piece in pieces)
        state["cut"] = state["cut"] + sum(piece.start == self._most_tokens for piece in pieces)
        for number, (count_X, largest_SX, at_SX) in enumerate(firing):
            state[f"fired/{number}"] = state.get(f"fired/{number}", 0) + count_X.astype(np.int64)
            keys = [f"top/{number}/{field}" for field in Top._fields]
            if keys[0] not in state:
                state |= zip(keys, Top.empty(len(count_X), self.request.top_n), strict=True)
            floor = -np.inf if number < len(self.wanted.neurons) else 0  # Most features are just 0.
            Top(*(state[key] for key in keys)).add(pieces, largest_SX, at_SX, floor)

    def _found(self, state: State) -> tuple[State, pd.DataFrame]:
        """The result's arrays and its top examples."""
        config, count_2, neurons = self.model.config, state["sums/count"], self.wanted.neurons
        records, tables = self._features.dictionaries, dict[tuple[int, str], set[int]]()

        def mean(name: str, axis: int = 0) -> np.ndarray:
            sums_2 = np.moveaxis(state[f"sums/{name}"], axis, -1)
            return np.moveaxis(sums_2 / count_2, -1, axis).astype(np.float32)

        arrays = {f"layers/{kind}": mean(f"layers/{kind}", 1) for kind in _ABLATED}
        arrays |= {"token": mean("token"), "loss": state["sums/loss"][0] / count_2[1]}
        arrays |= {"num_texts": state["texts"], "num_tokens": count_2[1].astype(np.int64)}
        for (number, record), kind in itertools.product(enumerate(records), ("features", "error")):
            arrays[f"dictionary/{record.site}/{record.digest}/{kind}"] = mean(f"{kind}/{number}")
        for name, site in self.sites.items():
            owner, _, kind = site.kind.rpartition(".")
            unit: Any = ... if site.unit is None else site.unit
            if owner:
                number = [record.site for record in records].index(owner)
                x_L2, followed = (
                    mean(f"{kind}/{number}")[None],
                    {len(neurons) + number: f"{owner}.f"},
                )
            else:
                x_L2, own = mean(f"layers/{kind}", 1), site.layers(config)
                x_L2 = (np.vstack([x_L2, mean("final")[None]]) if kind == "resid" else x_L2)[own]
                followed = {neurons.index(i): f"m{i}.n" for i in own if kind == "neurons"}
            layer: Any = slice(None) if site.layer is None else 0
            arrays[f"first/{name}"], arrays[f"mean/{name}"] = (x_L2[layer, i, unit] for i in (0, 1))
            if kind in ("neurons", "features"):
                fired_LX = np.stack([state[f"fired/{number}"] for number in followed])
                arrays[f"firing/{name}"] = (fired_LX / count_2[1])[layer, unit]
                for number, prefix in followed.items():
                    units = np.arange(fired_LX.shape[1])[unit].reshape(-1).tolist()
                    tables.setdefault((number, prefix), set()).update(units)
        frames = [self._examples(state, i, name, sorted(x)) for (i, name), x in tables.items()]
        arrays["parts"] = np.array(
            [f"{key[1]}{i}" for key, units in tables.items() for i in units], str
        )
        columns = ["part", "text", "position", "activation", "context"]
        return arrays, pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(
            columns=columns
        )

    def _examples(self, state: State, number: int, prefix: str, units: list[int]) -> pd.DataFrame:
        top = Top(*(state[f"top/{number}/{field}"][units] for field in Top._fields))
        order_XP = np.lexsort((top.text, -top.activation))
        rows, ranks = np.nonzero(np.isfinite(np.take_along_axis(top.activation, order_XP, 1)))
        where = rows, order_XP[rows, ranks]
        contexts, which = np.unique(top.context[where], axis=0, return_inverse=True)
        texts = self.model.tokenizer.backend.decode_batch(
            [x[x >= 0].tolist() for x in contexts], False
        )
        found = {name: getattr(top, name)[where] for name in ("text", "position", "activation")}
        parts = np.strings.add(prefix, np.array(units).astype(str))[rows]
        return pd.DataFrame({"part": parts, **found, "context": np.array(texts, object)[which]})
