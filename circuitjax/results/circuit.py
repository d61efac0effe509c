"""A circuit: the parts that are kept, and the scores that chose them."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from circuitjax import storage
from circuitjax.choices import CIRCUIT_RANKINGS, HELPFUL_SIGNS
from circuitjax.errors import InputError, check_integer, check_number, one_of
from circuitjax.figures import display
from circuitjax.parts import patterns
from circuitjax.parts.config import Config
from circuitjax.parts.dictionaries import Records
from circuitjax.parts.graph import Shape, graph_of
from circuitjax.parts.kinds import Nodes, Parts
from circuitjax.parts.names import may_overlap, parse_all
from circuitjax.parts.ranking import ranking_keys
from circuitjax.results import dot, exchange
from circuitjax.results.scores import Scores, links_of

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """A set of parts of one kind. Made by `Circuit.of`, `Circuit.from_names` or `load`.

    Attributes:
      parts: All of its model's parts of this kind, at any places.
      kept: bool [parts], a mask for `patch`.
      scores: [parts]. A helpful part is negative, and one that was not scored is 0.
      oriented: False if that sign is only assumed, as for another tool's file.
      settings: How its scores were made, as in `Scores`. Its file keeps the `method`, the `metric`
        and the `ablation`.
      fingerprints: A hash of each scored prompt, by which `evaluate` knows it. Its file keeps them.

    >>> from circuitjax.parts.kinds import Edges
    >>> parts = Edges(Shape(n_layers=1, n_heads=1, n_kv_readers=1, d_model=8, parallel=False).graph)
    >>> names = np.array(["input->m0", "a0.h0->logits", "m0->logits"])
    >>> circuit = Circuit.of(Scores("edge", names, np.array([-1.0, -3.0, -2.0]), parts=parts))
    >>> chosen = circuit.select(top_n=3).connected()
    >>> chosen.names[chosen.kept].tolist()
    ['input->m0', 'm0->logits']
    """

    parts: Parts
    kept: np.ndarray
    scores: np.ndarray
    oriented: bool = True
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fingerprints: np.ndarray | None = None

    @classmethod
    def of(cls, scores: Scores) -> "Circuit":
        """The circuit that the method chose. If it chose none, nothing is kept until `select`.

        Scores by position or by span give a circuit by place.
        """
        if not isinstance(scores, Scores):
            raise InputError(f"scores is a {type(scores).__name__}; give what `attribute` returns.")
        if scores.parts is None:
            raise InputError("Give the scores that `attribute` returned, without `by_place()`.")
        parts, places = scores.parts.whole, scores.parts.places
        indices = parts.find(scores.names)
        kept_PE, values_PE = (np.zeros((len(places) or 1, parts.size), x) for x in (bool, float))
        values_PE[:, indices] = scores.by_span if places else scores.mean
        if scores.kept is not None:
            kept_PE[:, indices] = scores.kept
        links = links_of(scores)
        values, kept = np.append(values_PE, links), np.append(kept_PE, np.zeros_like(links, bool))
        if not np.isfinite(values).all():
            raise InputError("Some of these scores are not finite.")
        settings = {"metric": scores.metric, "method": scores.method, **(scores.settings or {})}
        return cls(scores.parts, kept, values, True, settings, scores.details.get("fingerprints"))

    @classmethod
    def from_names(
        cls, model: Any, names: str | Iterable[str], task: Any = None, *, dictionary: Any = None
    ) -> "Circuit":
        """A circuit built by hand. Its level is that of the finest parts among the names.

        Args:
          model: From `load_model`, or what it takes. Its weights are not read.
          names: Nodes (`a9.h9`), neurons (`m9.n3026`), edges (`a8.h6->a9.h9<q>`) or edges between
            spans (`a9.h9<v>@IO->END`). `*` is any text. A part is kept at a span (`a9.h9@END`), at
            a position (`@4`, or `@-1` for the last), in a range (`@2:5`), or else everywhere.
            Among edges, a node stands for all its outgoing edges, and brings the input's with it.
          task: From `load_task`. Edges between spans, and a `*` in a span's name, need its spans.
          dictionary: As in `attribute`. The names are then of features (`m3.f120`), errors
            (`m3.error`) or whole sites (`m3`).

        >>> Circuit.from_names("openai-community/gpt2", ["a9.h9", "m*"]).size
        13
        """
        from circuitjax.models.dictionaries.load import features_of, open_dictionaries
        from circuitjax.models.model import as_model

        model, listed = as_model(model), parse_all(names)
        graph = graph_of(model.config, shared_kv=patterns.shares_kv(listed))
        if task is not None and not hasattr(task, "spans"):
            raise InputError(f"task is a {type(task).__name__}; make one with `load_task`.")
        opened = () if dictionary is None else open_dictionaries(model, dictionary)
        records = features_of(model, opened).dictionaries
        parts = patterns.parts_named(graph, listed, task.spans if task else (), records)
        kept = patterns.matching(parts, listed)
        return cls(parts, kept, np.zeros(len(kept)))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, helpful: str = "auto") -> "Circuit":
        """Reads EAP-IG's graph JSON, in which helpful parts are `"positive"` or `"negative"`.

        With `"auto"` they are taken to be positive, as MIB has them, until `evaluate` tries both.
        """
        one_of("helpful", helpful, HELPFUL_SIGNS)
        found = exchange.read_json(storage.local_path(path))
        scores = found.importance if helpful == "negative" else 0 - found.importance
        oriented = found.oriented or helpful != "auto"
        return cls(found.parts, found.kept, scores, oriented, found.settings, found.fingerprints)

    def __repr__(self) -> str:
        where = f" at {len(self.places):,} places" if self.places else ""
        return f"Circuit({self.size:,} of {len(self.kept):,} {self.level}s{where}; {self.shape})"

    def _repr_html_(self) -> str:
        from circuitjax.figures import viewer  # These import matplotlib.
        from circuitjax.results.plots import viewers

        return display.table(repr(self), self.to_frame()) + viewer.inline(viewers.of_circuit(self))

    @property
    def level(self) -> str:
        """`"node"`, `"edge"`, `"neuron"`, `"expert"` or `"feature"`."""
        return self.parts.level

    @property
    def shape(self) -> Shape:
        """The sizes of its model."""
        return self.parts.graph.shape

    @property
    def places(self) -> tuple[str, ...]:
        """Any spans or positions. A part is kept at a token if any place there keeps it."""
        return self.parts.places

    @property
    def dictionaries(self) -> Records:
        """For features, each dictionary's `site`, `size`, and the `source` that it is read from."""
        return self.parts.dictionaries

    @property
    def names(self) -> np.ndarray:
        """[parts], kept or not."""
        return self.parts.names

    @property
    def size(self) -> int:
        """How many parts are kept."""
        return int(self.kept.sum())

    def select(
        self,
        *,
        top_n: int | None = None,
        threshold: float | None = None,
        greedy: bool = False,
        ranking: str = "absolute",
    ) -> "Circuit":
        """Keeps the best `top_n` parts, or those whose score reaches `threshold`.

        Args:
          top_n: How many to keep. Ties go to those kept now, then to the earlier name.
          threshold: The least size of a score, not negative.
          greedy: With `top_n`, take each time the best edge into the logits or a node reached.
          ranking: `"absolute"` puts the largest scores first, and `"helpful"` the most negative.
        """
        one_of("ranking", ranking, CIRCUIT_RANKINGS)
        keys = ranking_keys(self.scores, ranking)
        if (top_n is None) == (threshold is None) or (greedy and top_n is None):
            raise InputError("Give either top_n, with greedy or without, or threshold.")
        if top_n is None:
            if not check_number("threshold", threshold) >= 0:
                raise InputError(f"threshold is {threshold}; it is the size of a score, from 0 up.")
            return dataclasses.replace(self, kept=-keys >= threshold)
        if check_integer("top_n", top_n, least=0) > len(keys):
            raise InputError(f"top_n is {top_n:,}, and there are {len(keys):,} {self.level}s.")
        order = np.lexsort((~self.kept, keys))
        if greedy:
            return dataclasses.replace(self, kept=self.parts.grown(order, top_n))
        kept = np.zeros(len(keys), bool)
        kept[order[:top_n]] = True
        return dataclasses.replace(self, kept=kept)

    def keeping(self, names: Iterable[str]) -> "Circuit":
        """The same, with exactly these parts kept. They are written as for `from_names`."""
        return dataclasses.replace(self, kept=patterns.matching(self.parts, parse_all(names)))

    def complement(self) -> "Circuit":
        """The circuit of all the other parts. Running it ablates this one's."""
        return dataclasses.replace(self, kept=~self.kept)

    def __and__(self, other: "Circuit") -> "Circuit":
        """The parts that both keep. Like `|` and `-`, it has the first circuit's scores."""
        return dataclasses.replace(self, kept=self.kept & self._kept_by(other))

    def __or__(self, other: "Circuit") -> "Circuit":
        return dataclasses.replace(self, kept=self.kept | self._kept_by(other))

    def __sub__(self, other: "Circuit") -> "Circuit":
        return dataclasses.replace(self, kept=self.kept & ~self._kept_by(other))

    def _kept_by(self, other: "Circuit") -> np.ndarray:
        """The other circuit as a mask of this one's parts."""
        if not isinstance(other, Circuit):
            raise InputError(f"A circuit combines with a circuit, and this is {other!r:.60}.")
        ours, theirs = ((x.level, x.shape, x.dictionaries, {*x.places}) for x in (self, other))
        if ours != theirs:
            raise InputError(
                f"{self!r} and {other!r} are not of the same parts at the same places. Make one "
                "from the other with `keeping`, or compare their `nodes`."
            )
        kept_E = np.zeros_like(self.kept)
        kept_E[self.parts.find(other.parts.names_at(np.flatnonzero(other.kept)))] = True
        return kept_E

    @property
    def nodes(self) -> list[str]:
        """The heads and MLPs that its kept parts belong to or join, from the first layer up."""
        kept_E = self.kept[: len(self.places or [""]) * self.parts.per_place]
        is_kept = self.parts.whole.nodes_of(kept_E.reshape(-1, self.parts.per_place).max(0))
        return Nodes(self.parts.graph).names[is_kept].tolist()

    def connected(self) -> "Circuit":
        """The same without dangling nodes: those that have no edge in, or none out."""
        parts = self.parts
        if not may_overlap(self.places):
            return dataclasses.replace(self, kept=parts.connected(self.kept))
        # Only a task tells whether `END` and `-1` are one token, so a path may change its place.
        kept_PE = self.kept.reshape(len(self.places), -1)
        is_connected_E = parts.whole.connected(kept_PE.max(0))
        return dataclasses.replace(self, kept=(kept_PE & is_connected_E).ravel())

    def to_frame(self) -> "pd.DataFrame":
        """The `name` and `score` of each kept part, from the largest absolute score."""
        return kept_scores(self).to_frame()

    def plot(self, top_n: int = 60) -> "Figure":
        """Draws the kept parts that are on a path from the input to the logits.

        Of more than `top_n` edges, it draws the largest, and paths that join them to both ends.
        """
        from circuitjax.results.plots import choose  # It imports matplotlib.

        return choose.of_circuit(self, top_n)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes Graphviz to a `.dot` or `.gv` file, or EAP-IG's graph to `.json` or `.json.gz`.

        There a helpful part is positive, as MIB's evaluator expects. EAP-IG has no MLP neurons,
        features or places, so only `load` reads the JSON of a circuit that has any of them.
        """
        path = storage.local_path(path)
        is_drawing = path.suffix.lower() in (".dot", ".gv")
        if not (is_drawing or path.name.lower().endswith((".json", ".json.gz"))):
            raise InputError(f"Cannot tell a format from {path.name}: use .json, .json.gz or .dot.")
        write = dot.write_dot if is_drawing else exchange.write_json
        own = self.parts, self.kept, 0 - self.scores, self.oriented, self.fingerprints
        write(path, exchange.Contents(*own, self.settings))


def kept_scores(circuit: Circuit) -> Scores:
    """The scores of only the kept parts."""
    names = circuit.parts.names_at(np.flatnonzero(circuit.kept))
    return Scores(circuit.level, names, circuit.scores[circuit.kept], parts=circuit.parts.whole)


def parts_for(circuit: Circuit, config: Config) -> Parts:
    """The model's parts of the kind that a circuit is made of. Refuses another architecture."""
    shape = circuit.shape
    graph = graph_of(config, shared_kv=shape.n_kv_readers != shape.n_heads)
    if shape._replace(d_model=shape.d_model or config.d_model) != graph.shape:  # 0 is unknown.
        raise InputError(f"The circuit is for a model with {shape}; this one has {graph.shape}.")
    parts = dataclasses.replace(circuit.parts, graph=graph)
    if parts.size != len(circuit.kept):
        raise InputError(
            f"The circuit is for a model with {len(circuit.kept):,} parts at the level "
            f"{parts.level}; this one has {parts.size:,}."
        )
    return parts
