"""Scores, and their file."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from circuitjax import storage
from circuitjax.choices import END
from circuitjax.errors import InputError, suggestion
from circuitjax.figures import display
from circuitjax.parts.dictionaries import Records, records_of, to_text
from circuitjax.parts.features import stored_parts
from circuitjax.parts.graph import Shape
from circuitjax.parts.kinds import Parts, Stream, at_places, link_names, unknown_place
from circuitjax.parts.names import Name, parse, split
from circuitjax.parts.ranking import largest, ranking_keys

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

SCORES = "scores.npz"


def _detail(name: str, about: str) -> Any:
    return property(lambda scores: scores.details.get(name), doc=about)


# The settings that a file keeps, so that scores of an edited model are not taken for the model's.
_EDIT = "edit", "edit_digest"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Scores:
    """A score for each node, edge, neuron or feature. A part that helps the task is negative.

    Attributes:
      level: `"node"`, `"edge"`, `"neuron"`, `"expert"` or `"feature"`.
      names: [parts], such as `a9.h9`, `m0->a3.h0<v>`, `m0.n17` or `m3.f120`.
      mean: [parts], over the examples.
      per_example: [examples, parts] in input order, or None if they were not kept. A gradient
        method's scores of features are a SciPy sparse array, here and by span.
      metric: The name of the metric.
      method: The name of the method.
      parts: All of the model's parts of this kind, scored or not, and any places that they were
        scored at. It is None for a plain list, such as `by_place()` gives.
      settings: How the scores were made, which `evaluate` compares with its own settings. `load`
        takes them from a run's folder, and `save` leaves them out.
      details: Whatever else the run found, by its name in the file. Those that are listed below
        are attributes too, and are None where a run lacks them.

    >>> scores = Scores("node", np.array(["a0.h0", "a0.h1", "m0"]), np.array([2.0, -3.0, 1.0]))
    >>> scores.top(1), scores.top(1, ranking="signed")
    ({'a0.h1': -3.0}, {'a0.h0': 2.0})
    """

    level: str
    names: np.ndarray
    mean: np.ndarray
    per_example: Any = None
    metric: str = ""
    method: str = "eap"
    parts: Parts | None = None
    settings: Mapping[str, Any] | None = None
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    clean = _detail("clean", "[examples], a gradient method's metric on the clean prompts.")
    corrupted = _detail("corrupted", "[examples], the same on the corrupted prompts.")
    conservation_error = _detail(
        "conservation_error",
        "[examples], for `secant`: the input's score less the metric's change.",
    )
    kept = _detail("kept", "[parts], the circuit that the method chose.")
    estimate = _detail("estimate", "[parts], beside exact scores: their approximation.")
    estimate_method = _detail("estimate_method", "The name of that approximation.")

    span_texts = _detail("span_texts", "[places], the text at each place in one example.")
    by_span = _detail(
        "by_span", "[places, parts]. An example that lacks a place counts as 0 there."
    )
    per_example_by_span = _detail("per_example_by_span", "[examples, places, parts].")
    stream_by_span = _detail("stream_by_span", "[places, layers], of the stream into each layer.")
    per_example_stream_by_span = _detail(
        "per_example_stream_by_span", "[examples, places, layers]."
    )
    estimate_by_span = _detail("estimate_by_span", "[places, parts], beside exact scores by place.")
    between_spans = _detail(
        "between_spans", "[source span, destination span, layers, heads, 3], of q, k and v edges."
    )

    checked = _detail("checked", "The parts that a spot check patched: top ones, then random ones.")
    checked_exact = _detail("checked_exact", "[checked], the mean effect of patching each.")
    checked_is_top = _detail("checked_is_top", "[checked], whether each was chosen for its score.")

    variance_explained = _detail("variance_explained", "[dictionaries], on these prompts.")
    active_features = _detail("active_features", "[dictionaries], the mean number at a token.")
    described = _detail("described", "The features with the largest scores.")
    fires_on = _detail("fires_on", "[described, 5], the task's tokens where each is most active.")
    fires_on_activation = _detail("fires_on_activation", "[described, 5], its activation there.")
    promotes = _detail("promotes", "[described, 5], the tokens that it raises most directly.")

    @property
    def shape(self) -> Shape | None:
        """The sizes of the model."""
        return self.parts.graph.shape if self.parts else None

    @property
    def num_parts(self) -> int | None:
        """How many parts of this kind the model has."""
        return self.parts.per_place if self.parts else None

    @property
    def spans(self) -> np.ndarray | None:
        """[places], for scores by place: the spans' names, or the positions from "-15" to "-1"."""
        return np.array(self.parts.places) if self.parts and self.parts.places else None

    @property
    def dictionaries(self) -> Records | None:
        """For features, each dictionary's `site`, `size` and `source`."""
        return self.parts.dictionaries or None if self.parts else None

    def with_details(self, **details: Any) -> "Scores":
        """The same with more details, or other ones. None stands for a detail that it lacks."""
        joined = {name: x for name, x in {**self.details, **details}.items() if x is not None}
        return dataclasses.replace(self, details=joined)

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
        if not len(indices := np.flatnonzero(self.names == name)):
            indices = np.flatnonzero(self.names == (name := str(parsed := parse(name))))
        if len(indices):
            return float(self.mean[indices[0]])
        if parsed.place and self.spans is not None:
            return self._at_place(parsed)
        if self.parts:
            self.parts.whole.find([name])
            raise InputError(f"{name} is not among the {len(self.names):,} that were scored.")
        raise InputError(f"There is no {self.level} {name!r}.{suggestion(name, self.names)}")

    def __contains__(self, name: object) -> bool:
        try:
            self[name]  # type: ignore[index]
        except (InputError, TypeError):
            return False
        return True

    def _repr_html_(self) -> str:
        from circuitjax.figures import viewer  # These import matplotlib.
        from circuitjax.results.plots import viewers

        title = f"{self.method} scores of {self.level}s, on {self.metric or 'a metric'}"
        return display.table(title, self.to_frame()) + viewer.inline(viewers.of_scores(self))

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
        rows, estimate = (
            None if x is None else x[..., index, :]
            for x in (self.per_example_by_span, self.estimate_by_span)
        )
        return self._plain(self.names, self.by_span[index], rows, estimate, scored_parts(self))

    def by_place(self) -> "Scores":
        """The same as a flat list, with names such as `a9.h9@END` and `a9.h9<v>@IO->END`.

        Of a gradient method's features, only those with a score are listed.
        """
        places = self._places()
        assert self.parts is not None
        mean, rows = self.by_span.ravel(), self.per_example_by_span
        rows = None if rows is None else rows.reshape(rows.shape[0], -1)
        if self.dictionaries and self.estimate is None:
            listed = np.flatnonzero(mean)
            rows = None if rows is None else rows.tocsr()[:, listed]
            return self._plain(self.parts.names_at(listed), mean[listed], rows)
        if self.parts.has_links:
            return self._plain(self.parts.names, np.append(mean, links_of(self)))
        estimate = None if self.estimate_by_span is None else self.estimate_by_span.ravel()
        return self._plain(at_places(self.names, places), mean, rows, estimate)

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
        from circuitjax.results.plots import choose  # It imports matplotlib.

        return choose.of_scores(self, kind)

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
        own = "level", "names", "mean", "per_example", "metric", "method"
        entries = {name: getattr(self, name) for name in (*own, "shape", "num_parts", "spans")}
        entries["dictionaries"] = self.dictionaries and to_text(self.dictionaries)
        entries |= {name: (self.settings or {}).get(name) for name in _EDIT}
        entries = {name: x for name, x in entries.items() if x is not None}
        storage.write_arrays(storage.local_path(path), **entries, **self.details)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Scores":
        """Reads a `scores.npz`, given itself or its folder."""
        path = storage.local_path(path)
        path = path / SCORES if path.is_dir() else path
        try:
            scores = scores_of(storage.read_arrays(path))
        except KeyError as error:
            raise InputError(f"{path} is not a file of scores: it lacks {error}.") from error
        if path.name != SCORES or not path.with_name(storage.MANIFEST).exists():
            return scores
        return dataclasses.replace(scores, settings=_run_settings(path.parent))

    def _plain(
        self,
        names: np.ndarray,
        mean: np.ndarray,
        per_example: Any = None,
        estimate: np.ndarray | None = None,
        parts: Parts | None = None,
    ) -> "Scores":
        """Scores of the same run, with no places."""
        plain = dataclasses.replace(
            self, names=names, mean=mean, per_example=per_example, parts=parts, details={}
        )
        of_run = "clean", "corrupted", "conservation_error", "fingerprints", "estimate_method"
        return plain.with_details(estimate=estimate, **{x: self.details.get(x) for x in of_run})

    def _places(self) -> list[str]:
        if self.spans is None:
            raise InputError('These scores have no places. Pass by="position" or by="span".')
        return self.spans.tolist()

    def _place_index(self, place: str) -> int:
        if place == END and END not in self._places() and "-1" in self._places():
            place = "-1"
        if place not in self._places():
            raise unknown_place(place, self._places())
        return self._places().index(place)

    def _at_place(self, name: Name) -> float:
        part, place, origin = name
        indices = [self._place_index(each) for each in (origin, place) if each]
        if origin:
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
    """All parts of the kind that was scored, with no places."""
    if scores.parts is None:
        raise InputError("These scores lack their model's shape. Make them with `attribute`.")
    return scores.parts.whole


def by_node(scores: Scores) -> np.ndarray:
    """Mean scores [layers, heads + 1]: the sum of a node's outgoing edges, or of its neurons."""
    parts, mean_E = scored_parts(scores), scores.mean
    if len(mean_E) < parts.size:
        mean_E = np.bincount(parts.find(scores.names), mean_E, parts.size)
    return parts.by_node(mean_E)


def is_stream(name: str) -> bool:
    """Whether a name is that of the residual stream, and not of one of its features."""
    return name.startswith("resid") and not split(name).is_feature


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


def scores_of(arrays: Mapping[str, np.ndarray]) -> Scores:
    """The scores that a file's arrays hold."""
    entries = storage.unwrapped(arrays)
    level, names, mean = (entries.pop(name) for name in ("level", "names", "mean"))
    own: dict[str, Any] = {
        name: entries.pop(name) for name in ("per_example", "metric", "method") if name in entries
    }
    count, records = entries.pop("num_parts", len(names)), entries.pop("dictionaries", None)
    places = tuple(map(str, entries.pop("spans", ())))
    own["settings"] = {name: entries.pop(name) for name in _EDIT if name in entries} or None
    if "shape" in entries:
        own["parts"] = stored_parts(
            Shape(*entries.pop("shape").tolist()).graph,
            level,
            places,
            count=count,
            has_links="between_spans" in entries,
            dictionaries=records_of(json.loads(records)) if records else (),
        )
    return Scores(level, names, mean, details=entries, **own)


def _run_settings(folder: Path) -> dict[str, Any] | None:
    """A damaged manifest must not keep a user from the scores beside it."""
    try:
        return json.loads((folder / storage.MANIFEST).read_bytes())["settings"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
