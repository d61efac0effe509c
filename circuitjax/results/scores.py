"""Scores, and their file."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from circuitjax import storage
from circuitjax.errors import InputError, one_of, suggestion
from circuitjax.figures import display
from circuitjax.parts import features
from circuitjax.parts.features import Features, Records
from circuitjax.parts.graph import Shape
from circuitjax.parts.kinds import (
    Edges,
    Neurons,
    Parts,
    Stream,
    at_places,
    link_names,
    stored_parts,
    unknown_place,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

SCORES = "scores.npz"

RANKINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "absolute": lambda x: -np.abs(x),
    "signed": np.negative,
    "helpful": np.positive,
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """A score for each node, edge, neuron or feature. A part that helps the task is negative.

    Attributes:
      level: `"node"`, `"edge"`, `"neuron"` or `"feature"`.
      names: [parts], such as `a9.h9`, `m0->a3.h0<v>`, `m0.n17` or `m3.f120`.
      mean: [parts], over the examples.
      per_example: [examples, parts] in input order, or None if they were not kept. A gradient
        method's scores of features are a SciPy sparse array, here and by span.
      metric: The name of the metric.
      clean: [examples], the metric on the clean prompts. Only gradient methods give it.
      corrupted: [examples], the metric of the same answers on the corrupted prompts. Likewise.
      conservation_error: [examples], for `secant`: the input's score less the change in the metric.
        It is 0 up to rounding, unless the pairs are aligned.
      fingerprints: [examples, 2], a hash of each scored prompt, by which `evaluate` knows them.
      method: The name of the method.
      shape: The sizes of the model.
      kept: [parts], the circuit that the method chose, if it chose one.
      estimate: [parts], beside exact scores: their approximation.
      estimate_method: The name of that approximation.
      num_parts: For scores of only some neurons, how many heads and neurons the model has.
      settings: How the scores were made, which `evaluate` compares with its own settings. `load`
        takes them from a run's folder, and `save` leaves them out.
      spans: [places], for scores by place: the spans' names, or the positions from "-15" to "-1".
      span_texts: [places], the text at each place in one example.
      by_span: [places, parts], the mean score at each place. For a gradient method these sum to
        `mean`. An example that lacks a place counts as 0 there.
      per_example_by_span: [examples, places, parts], where examples are kept.
      stream_by_span: [places, layers], the mean score of the residual stream that enters a layer.
      per_example_stream_by_span: [examples, places, layers], where examples are kept.
      estimate_by_span: [places, parts], beside exact scores by place: their approximation.
      between_spans: [source span, destination span, layers, heads, 3], for edges by span: the mean
        scores of each head's q, k and v edges from one span to another.
      checked: The parts that a spot check patched exactly: those with the largest scores, then
        as many random ones.
      checked_exact: [checked], the mean change in the metric when each was patched.
      checked_is_top: [checked], whether each was chosen for its large score.
      dictionaries: For features, each dictionary's `site`, `size` and `source`.
      variance_explained: [dictionaries], the share that each reconstructs on these prompts.
      active_features: [dictionaries], how many fire at a token, on average.
      described: The features with the largest scores, which the next three describe.
      fires_on: [described, 5], the task's tokens on which each is most active. Some may be empty.
      fires_on_activation: [described, 5], its largest activation on each of those.
      promotes: [described, 5], the tokens whose logits it raises most on the direct path.

    >>> scores = Scores("node", np.array(["a0.h0", "a0.h1", "m0"]), np.array([2.0, -3.0, 1.0]))
    >>> scores.top(1), scores.top(1, ranking="signed")
    ({'a0.h1': -3.0}, {'a0.h0': 2.0})
    """

    level: str
    names: np.ndarray
    mean: np.ndarray
    per_example: Any = None
    metric: str = ""
    clean: np.ndarray | None = None
    corrupted: np.ndarray | None = None
    method: str = "eap"
    shape: Shape | None = None
    kept: np.ndarray | None = None
    estimate: np.ndarray | None = None
    estimate_method: str | None = None
    num_parts: int | None = None
    settings: Mapping[str, Any] | None = None
    spans: np.ndarray | None = None
    span_texts: np.ndarray | None = None
    by_span: np.ndarray | None = None
    per_example_by_span: Any = None
    stream_by_span: np.ndarray | None = None
    per_example_stream_by_span: np.ndarray | None = None
    estimate_by_span: np.ndarray | None = None
    between_spans: np.ndarray | None = None
    checked: np.ndarray | None = None
    checked_exact: np.ndarray | None = None
    checked_is_top: np.ndarray | None = None
    dictionaries: Records | None = None
    variance_explained: np.ndarray | None = None
    active_features: np.ndarray | None = None
    described: np.ndarray | None = None
    fires_on: np.ndarray | None = None
    fires_on_activation: np.ndarray | None = None
    promotes: np.ndarray | None = None
    conservation_error: np.ndarray | None = None
    fingerprints: np.ndarray | None = None

    def __repr__(self) -> str:
        where = "" if self.spans is None else f" at {display.counted(len(self.spans), 'place')}"
        top = ", ".join(f"{self.names[i]} {self.mean[i]:+.3g}" for i in largest(self.mean, 3))
        about = f"{self.method} on {self.metric}" if self.metric else self.method
        parts = display.counted(len(self.names), self.level)
        return f"Scores({parts}{where}, {about}; largest: {top})"

    def __getitem__(self, name: str) -> float:
        """The mean score of one part, such as `a9.h9`, `a9.h9@END` or `resid.8@-1`."""
        if not isinstance(name, str):
            raise TypeError(f"Scores are looked up by name, and not by {name!r}.")
        if len(indices := np.flatnonzero(self.names == name)):
            return float(self.mean[indices[0]])
        if "@" in name and self.spans is not None:
            return self._at_place(*name.split("@", 1))
        if self.shape and (self.num_parts or self.level != Neurons.level):
            scored_parts(self).find([name])
            raise InputError(f"{name} is not among the {len(self.names):,} that were scored.")
        raise InputError(f"There is no {self.level} {name!r}.{suggestion(name, self.names)}")

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        if "@" not in name or self.spans is None:
            return bool((self.names == name).any())
        try:
            self[name]
        except InputError:
            return False
        return True

    def _repr_html_(self) -> str:
        title = f"{self.method} scores of {self.level}s, on {self.metric or 'a metric'}"
        beside = display.heat_map(by_node(self)) if self.shape and not self.dictionaries else ""
        return display.table(title, self.to_frame(), beside)

    def top(self, n: int = 10, *, ranking: str = "absolute") -> dict[str, float]:
        """The first `n` names with their mean scores. Ties go to the earlier name.

        `ranking` puts first the largest magnitude (`"absolute"`), the most positive (`"signed"`)
        or the most negative (`"helpful"`).
        """
        return {str(self.names[i]): float(self.mean[i]) for i in self._order(ranking)[:n]}

    def at(self, place: str | int) -> "Scores":
        """The scores at one span, or at one position counted from the end, such as -1.

        Their names have no place, so a circuit of them keeps its parts at every position.
        """
        index = self._place_index(str(place))
        assert self.by_span is not None
        fields: dict[str, Any] = {
            name: None if (x := getattr(self, f"{name}_by_span")) is None else x[..., index, :]
            for name in ("per_example", "estimate")
        }
        return self._plain(self.names, self.by_span[index], shape=self.shape, **fields)

    def by_place(self) -> "Scores":
        """The same as a flat list, with names such as `a9.h9@END` and `a9.h9<v>@IO->END`.

        Of a gradient method's features, only those with a score are listed.
        """
        places = self._places()
        assert self.by_span is not None
        mean = self.by_span.ravel()
        if self.dictionaries and self.estimate is None:
            listed, rows = np.flatnonzero(mean), self.per_example_by_span
            names = dataclasses.replace(scored_parts(self), places=tuple(places)).names_at(listed)
            rows = None if rows is None else rows.reshape(rows.shape[0], -1).tocsr()[:, listed]
            return self._plain(names, mean[listed], per_example=rows)
        if self.between_spans is not None:
            linked = Edges(scored_parts(self).graph, tuple(places), has_links=True)
            return self._plain(linked.names, np.append(mean, links_of(self)))
        rows, estimate = self.per_example_by_span, self.estimate_by_span
        return self._plain(
            at_places(self.names, places),
            mean,
            per_example=None if rows is None else rows.reshape(len(rows), -1),
            estimate=None if estimate is None else estimate.ravel(),
        )

    def to_frame(self, *, per_example: bool = False) -> "pd.DataFrame":
        """`name`, `score` and any `kept` or `estimate`, largest magnitude first.

        With `per_example`, a row for each example instead. Sparse scores then have a row for each
        `example`, `name` and `score` that is not 0.
        """
        import pandas as pd

        if not per_example:
            order = self._order("absolute")
            columns = {"name": self.names, "score": self.mean}
            columns |= {n: x for n in ("kept", "estimate") if (x := getattr(self, n)) is not None}
            return pd.DataFrame({name: column[order] for name, column in columns.items()})
        if self.per_example is None:
            raise InputError("These scores are means only. Pass per_example=True to `attribute`.")
        if isinstance(self.per_example, np.ndarray):
            return pd.DataFrame(self.per_example, columns=self.names).rename_axis("example")
        entries = self.per_example.tocoo()
        columns = {"example": entries.row, "name": self.names[entries.col], "score": entries.data}
        return pd.DataFrame(columns)

    def plot(self, kind: str | None = None) -> "Figure":
        """One of the report's figures.

        Args:
          kind: `"heads"` maps the scores by layer and head, and `"places"` by layer and place.
            `"bars"` shows the 20 largest, and `"circuit"` draws the largest as a graph.
            `"circuit_by_place"` gives that graph a column for each place. The default is `"places"`
            if the scores have any, `"bars"` for features, and otherwise `"heads"`.
        """
        from circuitjax.reports import plots

        return plots.of_scores(self, kind)

    def agreement(self) -> dict[str, float]:
        """How well `estimate` agrees with exact scores, over the parts that were patched.

        Returns:
          The share with the `same_sign`, and the `mean_error`'s size. Where there are parts enough,
          the `pearson` and `spearman` correlations, and the share of the ten largest that are also
          the estimate's ten (`top_10`).
        """
        import pandas as pd

        if self.estimate is None:
            raise InputError(f"Only exact scores have an estimate, and these are {self.method}'s.")
        both = pd.DataFrame({"exact": self.mean, "estimate": self.estimate}, dtype=float)
        found = {
            "same_sign": float(np.mean(np.sign(self.mean) == np.sign(self.estimate))),
            "mean_error": float(np.abs(self.mean - self.estimate).mean()),
        }
        if both.nunique().min() > 2:
            found |= {kind: float(both.corr(kind).iloc[0, 1]) for kind in ("pearson", "spearman")}
        if len(both) >= 20:
            exact, estimated = (set(both[name].abs().nlargest(10).index) for name in both)
            found["top_10"] = len(exact & estimated) / 10
        return found

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an `.npz` with an entry for each attribute that is not None."""
        dictionaries = self.dictionaries and features.to_text(self.dictionaries)
        fields = vars(self) | {"settings": None, "dictionaries": dictionaries}
        arrays = {name: value for name, value in fields.items() if value is not None}
        storage.write_arrays(storage.local_path(path), **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Scores":
        """Reads a `scores.npz`, given itself or its folder."""
        path = storage.local_path(path)
        path = path / SCORES if path.is_dir() else path
        try:
            scores = scores_of(storage.read_arrays(path))
        except TypeError as error:
            raise InputError(f"{path} is not a file of scores: {error}") from error
        if path.name != SCORES or not path.with_name(storage.MANIFEST).exists():
            return scores
        return dataclasses.replace(scores, settings=_run_settings(path.parent))

    def _plain(self, names: np.ndarray, mean: np.ndarray, **fields: Any) -> "Scores":
        """Scores of the same run, with no places."""
        same = (
            "metric",
            "clean",
            "corrupted",
            "conservation_error",
            "fingerprints",
            "method",
            "estimate_method",
            "num_parts",
            "settings",
            "dictionaries",
        )
        return Scores(self.level, names, mean, **{n: getattr(self, n) for n in same}, **fields)

    def _places(self) -> list[str]:
        if self.spans is None:
            raise InputError('These scores have no places. Pass by="position" or by="span".')
        return self.spans.tolist()

    def _place_index(self, place: str) -> int:
        if place not in self._places():
            raise unknown_place(place, self._places())
        return self._places().index(place)

    def _at_place(self, part: str, place: str) -> float:
        indices = [self._place_index(each) for each in place.split("->", 1)]
        if len(indices) == 2:
            if self.between_spans is None:
                raise InputError("Only a gradient method's edges by span go between two spans.")
            names, values = link_names(scored_parts(self).graph), self.between_spans[*indices]
        elif is_stream(part) and self.stream_by_span is not None:
            names, values = Stream(scored_parts(self).graph).names, self.stream_by_span[*indices]
        else:
            return self.at(place)[part]
        return Scores("part", names, values.ravel())[part]

    def _order(self, ranking: str) -> np.ndarray:
        return np.argsort(ranking_keys(self.mean, ranking), kind="stable")


def scored_parts(scores: Scores) -> Parts:
    """All parts of the kind that was scored."""
    if scores.shape is None:
        raise InputError("These scores lack their model's shape. Make them with `attribute`.")
    if scores.dictionaries:
        return Features(scores.shape.graph, dictionaries=scores.dictionaries)
    parts = stored_parts(scores.shape, scores.level, scores.num_parts or len(scores.names))
    is_guessed = isinstance(parts, Neurons) and scores.num_parts is None
    if is_guessed and not np.array_equal(np.sort(parts.names), np.sort(scores.names)):
        raise InputError("These scores are of only some neurons, so they need `num_parts`.")
    return parts


def by_node(scores: Scores) -> np.ndarray:
    """Mean scores [layers, heads + 1]: the sum of a node's outgoing edges, or of its neurons."""
    parts, mean_E = scored_parts(scores), scores.mean
    if len(mean_E) < parts.size:
        mean_E = np.bincount(parts.find(scores.names), mean_E, parts.size)
    return parts.by_node(mean_E)


def is_stream(name: str) -> bool:
    """Whether a name is that of the residual stream, and not of one of its features."""
    return name.startswith("resid") and not features.is_feature(name)


def example_scores(scores: Scores, indices: np.ndarray) -> np.ndarray:
    """Some parts' scores [examples, indices] as a plain array, even if they are stored sparsely."""
    if isinstance(scores.per_example, np.ndarray):
        return scores.per_example[:, indices]
    return scores.per_example.tocsr()[:, indices].toarray()


def links_of(scores: Scores) -> np.ndarray:
    """The scores of the edges between two different spans, in the order of `Edges.names`."""
    if (between := scores.between_spans) is None:
        return np.zeros(0, scores.mean.dtype)
    return between[~np.eye(len(between), dtype=bool)].ravel()


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` largest magnitudes. Ties go to the earlier one."""
    return np.argsort(-np.abs(values), kind="stable")[:count]


def scores_of(arrays: Mapping[str, np.ndarray]) -> Scores:
    """The scores that a file's arrays hold."""
    fields: dict[str, Any] = storage.unwrapped(arrays)
    if "shape" in fields:
        fields["shape"] = Shape(*fields["shape"].tolist())
    if "dictionaries" in fields:
        fields["dictionaries"] = features.records_of(json.loads(fields["dictionaries"]))
    return Scores(**fields)


def ranking_keys(scores: np.ndarray, ranking: str) -> np.ndarray:
    """Keys under which the best part is the least."""
    one_of("ranking", ranking, RANKINGS)
    return RANKINGS[ranking](scores)


def _run_settings(folder: Path) -> dict[str, Any] | None:
    """A damaged manifest must not keep a user from the scores beside it."""
    try:
        return json.loads((folder / storage.MANIFEST).read_bytes())["settings"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
