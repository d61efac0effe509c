"""Pruned graphs of memory circuits, and their file."""

import dataclasses
import os
from typing import TYPE_CHECKING

import numpy as np

from circuitjax import storage
from circuitjax.errors import InputError, check_integer
from circuitjax.figures import display
from circuitjax.memory.edges import MemoryEdges

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

GRAPHS = "graphs.npz"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graphs:
    """One graph for each text, in input order. Made by `prune`.

    Attributes:
      deleted: uint8 [texts, bytes]: a bit for each edge, 1 if deleted, in the row-major order of
        the edges of a mask, most significant bit first.
      token_ids: [texts, longest], padded with -1.
      text: [texts], the tokens decoded.
      predicted: [texts], the unmodified model's next token.
      predicted_text: [texts], that token decoded.
      keeps_token: [texts], whether it is also the top token of the full masked pass.
      slack: [texts], by how much the criterion holds in that pass, in logits or nats.
      n_layers: Of the model.
      n_heads: Of the model.
      senders: What the graphs were searched under, as for `masked_logits`.
      mlp_norms: Likewise.
      probability: [texts, 3], of the predicted token in the full, the pruned and the empty graph.
        It is None for graphs that were only searched, as are the next two.
      random_probability: [texts], its mean in three random graphs, each with as many edges between
        each two layers as the pruned one.
      random_keeps_token: [texts], the share of those graphs whose top token it is.
    """

    deleted: np.ndarray
    token_ids: np.ndarray
    text: np.ndarray
    predicted: np.ndarray
    predicted_text: np.ndarray
    keeps_token: np.ndarray
    slack: np.ndarray
    n_layers: int
    n_heads: int
    senders: str
    mlp_norms: int
    probability: np.ndarray | None = None
    random_probability: np.ndarray | None = None
    random_keeps_token: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.deleted)

    def __repr__(self) -> str:
        return f"Graphs(texts={len(self)}, median edges kept={np.median(self.edges_kept):,.0f})"

    def _repr_html_(self) -> str:
        return display.table(repr(self), self.to_frame())

    @property
    def edges_kept(self) -> np.ndarray:
        """[texts]."""
        deleted = np.bitwise_count(self.deleted).sum(-1, dtype=np.int64)
        return MemoryEdges(self.n_layers, self.n_heads).count - deleted

    def mask(self, index: int | slice = slice(None)) -> np.ndarray:
        """Dense masks [..., receiver, sender] for `masked_logits`, true where an edge is kept."""
        return MemoryEdges(self.n_layers, self.n_heads).unpack(self.deleted[index])

    def edges(self, text: int | None = None) -> "pd.DataFrame":
        """A row for each kept edge of the `text` with that index, or of every text.

        A circuit is a head `a3.h0`, an MLP `m3`, or a head through its MLP, `a3.h0+m3`. The columns
        are `text`, `name`, `sender`, `receiver`, and each end's `_layer` and `_circuit`, which is
        its index in the paper.
        """
        import pandas as pd

        edges, chosen = MemoryEdges(self.n_layers, self.n_heads), list(range(len(self)))
        if text is not None:
            chosen = [check_integer("text", text, least=0, most=len(self) - 1)]
        tables = {index: edges.table(edges.kept(self.deleted[index])) for index in chosen}
        return pd.concat(tables, names=["text"]).reset_index("text").reset_index(drop=True)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each text."""
        import pandas as pd

        table = pd.DataFrame(
            {
                "text": self.text,
                "tokens": (self.token_ids >= 0).sum(1),
                "predicted": self.predicted_text,
                "edges_kept": self.edges_kept,
                "keeps_token": self.keeps_token,
                "slack": self.slack,
            }
        )
        if self.probability is not None:
            table[[f"{graph}_probability" for graph in ("full", "pruned", "empty")]] = (
                self.probability
            )
        random = {name: x for name, x in vars(self).items() if name.startswith("random_")}
        return table.assign(**random).dropna(axis=1, how="all")

    def plot(self, text: int = 0) -> "Figure":
        """Draws, of the `text` with that index, the 30 kept edges that are on the most paths."""
        from circuitjax.figures.skill_figures import skill_graph  # It imports matplotlib.

        if (edges := self.edges(text)).empty:
            raise InputError(
                f"The graph of text {text} keeps no edge, so there is nothing to draw."
            )
        return skill_graph(edges)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an `.npz` with an entry for each attribute."""
        arrays = {name: value for name, value in vars(self).items() if value is not None}
        storage.write_arrays(storage.local_path(path), **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Graphs":
        """Reads a `graphs.npz`, given itself or its folder."""
        path = storage.local_path(path)
        path = path / GRAPHS if path.is_dir() else path
        arrays = storage.read_arrays(path)
        names = [field.name for field in dataclasses.fields(cls)]
        if lacking := [name for name in names[: names.index("probability")] if name not in arrays]:
            raise InputError(f"{path} was not made by prune: it lacks {', '.join(lacking)}.")
        return cls(**storage.unwrapped({name: arrays[name] for name in names if name in arrays}))
