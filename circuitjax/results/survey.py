"""What a survey finds in a corpus."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from circuitjax import storage
from circuitjax.errors import InputError, suggestion
from circuitjax.parts import names
from circuitjax.parts.dictionaries import Records

if TYPE_CHECKING:
    import pandas as pd

ARRAYS, TOP = "survey.npz", "top.csv"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """What `survey` gives. Any function takes it as an `ablation`.

    Attributes:
      arrays: The contents of `survey.npz`.
      settings: How it was made.
      folder: Where it is saved, if it is.
    """

    arrays: Mapping[str, np.ndarray]
    settings: Mapping[str, Any]
    folder: Path | None = None
    _examples: "pd.DataFrame | None" = None

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Survey":
        """Opens the folder of a finished survey."""
        path = storage.local_path(folder).resolve()
        if not (path / ARRAYS).is_file():
            raise InputError(
                f"{folder} holds no finished survey. Make one with `circuitjax survey`."
            )
        settings = json.loads((path / storage.MANIFEST).read_bytes())["settings"]
        return cls(storage.read_arrays(path / ARRAYS), settings, path)

    @property
    def loss(self) -> float:
        """The mean over all predicted tokens, in nats."""
        return float(self.arrays["loss"])

    @property
    def num_texts(self) -> int:
        """How many texts had any tokens."""
        return int(self.arrays["num_texts"])

    @property
    def num_tokens(self) -> int:
        """How many tokens were predicted. The means and the rates of firing are over as many."""
        return int(self.arrays["num_tokens"])

    @property
    def mean(self) -> dict[str, np.ndarray]:
        """Each site's mean over all tokens after each text's first."""
        return self._by_site("mean")

    @property
    def first(self) -> dict[str, np.ndarray]:
        """Each site's mean over the texts' first tokens."""
        return self._by_site("first")

    @property
    def firing(self) -> dict[str, np.ndarray]:
        """For neurons and features, the share of those later tokens at which each is above 0.

        For experts or their gates it is the load: the share of those tokens that choose each.
        """
        return self._by_site("firing")

    def top(self, name: str) -> "pd.DataFrame":
        """The texts in which a neuron, a feature or an expert's gate is largest, in falling order.

        A row has the `text`'s index, the token's `position`, the `activation` there, and the
        `context`, which is the text up to that token.
        """
        part, table = str(names.parse(name)).removesuffix(".gate"), self.to_frame()
        if part not in self.arrays["parts"]:
            raise InputError(
                f"{part!r:.60} is not a neuron, a feature or an expert of this survey, whose sites "
                f"are {', '.join(self.mean) or 'none'}.{suggestion(part, self.arrays['parts'])}"
            )
        return table[table["part"] == part].drop(columns="part").reset_index(drop=True)

    def to_frame(self) -> "pd.DataFrame":
        """The top examples of every neuron and feature, which the column `part` names."""
        return self._table

    def constants(self, sites: Iterable[str]) -> dict[str, np.ndarray]:
        """As `passes.means.constants` gives them, with a row for each group of `Groups()`."""
        found = {site: self.arrays[f"layers/{site}"][:, [0, 1, 1]] for site in sites}
        return found | {"token": self.arrays["token"][[0, 1, 1]]}

    def feature_means(self, records: Records) -> list[tuple[np.ndarray, ...]]:
        """Likewise for each dictionary's features and error."""
        for record in records:
            if f"dictionary/{record.site}/{record.digest}/features" not in self.arrays:
                raise InputError(
                    f"The survey has no means of {record.source}. Survey with that dictionary."
                )
        keys = (f"dictionary/{record.site}/{record.digest}" for record in records)
        return [
            tuple(self.arrays[f"{key}/{x}"][[0, 1, 1]] for x in ("features", "error"))
            for key in keys
        ]

    @functools.cached_property
    def digest(self) -> str:
        """What identifies its means."""
        return hashlib.sha256(self.arrays["layers/mlp"].tobytes()).hexdigest()[:16]

    def __repr__(self) -> str:
        return (
            f"Survey(loss={self.loss:.4f} nats over {self.num_tokens:,} tokens of "
            f"{self.num_texts:,} texts, sites={list(self.mean)})"
        )

    @functools.cached_property
    def _table(self) -> "pd.DataFrame":
        if self._examples is not None or self.folder is None:
            return self._examples
        return storage.read_table(self.folder / TOP, ["part", "context"])

    def _by_site(self, kind: str) -> dict[str, np.ndarray]:
        own = (name for name in self.arrays if name.startswith(f"{kind}/"))
        return {name.partition("/")[2]: self.arrays[name] for name in own}
