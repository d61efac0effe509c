"""Attribution scores."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from circuitjax.errors import InputError
from circuitjax.runs import files

if TYPE_CHECKING:
    import pandas as pd

RANKINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "absolute": lambda x: -np.abs(x),
    "signed": np.negative,
    "helpful": np.positive,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """A score for each node, edge or neuron. A part that helps the task is negative.

    Attributes:
      level: `"node"`, `"edge"` or `"neuron"`.
      names: [N], such as `a9.h9`, `m0->a3.h0<v>` or `m0.n17`.
      mean: [N], over the examples.
      per_example: [examples, N] in input order, or None if they were not kept.
      metric: The name of the metric.
      clean: [examples], the metric on the clean prompts.
      corrupted: [examples], the metric of the same answers on the corrupted prompts.

    >>> scores = Scores("node", np.array(["a0.h0", "a0.h1", "m0"]), np.array([2.0, -3.0, 1.0]))
    >>> scores.top(1), scores.top(1, ranking="signed")
    ({'a0.h1': -3.0}, {'a0.h0': 2.0})
    """

    level: str
    names: np.ndarray = dataclasses.field(repr=False)
    mean: np.ndarray = dataclasses.field(repr=False)
    per_example: np.ndarray | None = dataclasses.field(default=None, repr=False)
    metric: str = ""
    clean: np.ndarray | None = dataclasses.field(default=None, repr=False)
    corrupted: np.ndarray | None = dataclasses.field(default=None, repr=False)

    def top(self, n: int = 10, *, ranking: str = "absolute") -> dict[str, float]:
        """The first `n` names with their mean scores. Ties go to the earlier name.

        `ranking` puts first the largest magnitude (`"absolute"`), the most positive (`"signed"`)
        or the most negative (`"helpful"`).
        """
        return {str(self.names[i]): float(self.mean[i]) for i in self._order(ranking)[:n]}

    def to_frame(self, *, per_example: bool = False) -> "pd.DataFrame":
        """`name` and `score`, largest magnitude first; or a row for each example."""
        import pandas as pd

        if not per_example:
            order = self._order("absolute")
            return pd.DataFrame({"name": self.names[order], "score": self.mean[order]})
        if self.per_example is None:
            raise InputError("These scores are means only. Pass per_example=True to `attribute`.")
        return pd.DataFrame(self.per_example, columns=self.names).rename_axis("example")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an `.npz` with an entry for each attribute that is not None."""
        arrays = {name: value for name, value in vars(self).items() if value is not None}
        files.write_arrays(Path(path), **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Scores":
        """Reads a `scores.npz`, given itself or its folder."""
        path = Path(path) / "scores.npz" if Path(path).is_dir() else Path(path)
        arrays = files.read_arrays(path)
        try:
            level, metric = str(arrays.pop("level")), str(arrays.pop("metric"))
            return cls(level=level, metric=metric, **arrays)
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} is not a file of scores: {error}") from error

    def _order(self, ranking: str) -> np.ndarray:
        if ranking not in RANKINGS:
            raise InputError(f"ranking is {ranking!r}; use one of {', '.join(RANKINGS)}.")
        return np.argsort(RANKINGS[ranking](self.mean), kind="stable")
