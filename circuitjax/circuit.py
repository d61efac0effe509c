"""A circuit: the nodes or edges that are kept, with the scores that they were chosen by."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from circuitjax import exchange, selection
from circuitjax.errors import InputError
from circuitjax.graph import Shape
from circuitjax.scores import Scores, ranking_keys


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """A set of nodes or edges. Made by `Circuit.of(scores)` or `Circuit.load(file)`.

    Attributes:
      level: `"node"` or `"edge"`.
      shape: The sizes of its model.
      kept: bool [N], a mask for `patch`.
      scores: [N]. A helpful part is negative, and one that was not scored is 0.

    >>> shape = Shape(n_layers=1, n_heads=1, n_kv_readers=1, d_model=8, parallel=False)
    >>> names = np.array(["input->m0", "a0.h0->logits", "m0->logits"])
    >>> circuit = Circuit.of(Scores("edge", names, np.array([-1.0, -3.0, -2.0]), shape=shape))
    >>> chosen = circuit.select(top_n=3).connected()
    >>> chosen.names[chosen.kept].tolist()
    ['input->m0', 'm0->logits']
    """

    level: str
    shape: Shape
    kept: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, scores: Scores) -> "Circuit":
        """The circuit that the method chose. If it chose none, nothing is kept until `select`."""
        if scores.level == "neuron":
            raise InputError("A circuit has nodes or edges, and these scores are of neurons.")
        if scores.shape is None:
            raise InputError("These scores lack their model's shape. Make them with `attribute`.")
        names = scores.shape.graph.names(scores.level)
        by_name = np.argsort(names)
        places = by_name[np.searchsorted(names, scores.names, sorter=by_name) % len(names)]
        if len(strays := scores.names[names[places] != scores.names]):
            raise InputError(f"A model with {scores.shape} has no {scores.level} {strays[0]}.")
        if not np.isfinite(scores.mean).all():
            raise InputError("Some of these scores are not finite.")
        kept, values = np.zeros(len(names), bool), np.zeros(len(names))
        kept[places], values[places] = False if scores.kept is None else scores.kept, scores.mean
        return cls(scores.level, scores.shape, kept, values)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Circuit":
        """Reads EAP-IG's graph JSON, taking its helpful parts to be positive, as MIB does."""
        level, shape, kept, importance = exchange.read_json(Path(path).expanduser())
        return cls(level, shape, kept, 0 - importance)

    def __repr__(self) -> str:
        return f"Circuit({self.size:,} of {len(self.kept):,} {self.level}s; {self.shape})"

    @property
    def names(self) -> np.ndarray:
        """[N], kept or not."""
        return self.shape.graph.names(self.level)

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
          threshold: The least size of a score, in the direction of the ranking.
          greedy: With `top_n`, take each time the best edge into the logits or a node reached.
          ranking: As in `Scores.top`.
        """
        keys = ranking_keys(self.scores, ranking)
        if (top_n is None) == (threshold is None) or (greedy and top_n is None):
            raise InputError("Give either top_n, with greedy or without, or threshold.")
        if top_n is None:
            return dataclasses.replace(self, kept=-keys >= threshold)
        if not 0 <= top_n <= len(keys):
            raise InputError(f"top_n is {top_n:,}, and there are {len(keys):,} {self.level}s.")
        if greedy and self.level == "node":
            raise InputError("Greedy selection follows edges, and these scores are of nodes.")
        order, kept = np.lexsort((~self.kept, keys)), np.zeros(len(keys), bool)
        kept[order[:top_n]] = True
        return dataclasses.replace(
            self, kept=selection.grow(self.shape.graph, order, top_n) if greedy else kept
        )

    def connected(self) -> "Circuit":
        """The same without dangling nodes: those that have no edge in, or none out."""
        if self.level == "node":
            return self
        return dataclasses.replace(self, kept=selection.connected(self.shape.graph, self.kept))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes Graphviz to a `.dot` or `.gv` file, and otherwise EAP-IG's graph JSON.

        There a helpful part is positive, as MIB's evaluator expects.
        """
        path = Path(path).expanduser()
        is_drawing = path.suffix.lower() in (".dot", ".gv")
        write = exchange.write_dot if is_drawing else exchange.write_json
        write(path, exchange.Contents(self.level, self.shape, self.kept, 0 - self.scores))
