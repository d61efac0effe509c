"""What every method's file defines: a subclass of `Scorer`, which its row in the table names."""

import abc
import dataclasses
import functools
import pkgutil
from collections.abc import Sequence
from typing import Any

import numpy as np

from circuitjax.errors import InputError
from circuitjax.hardware.devices import MemoryEstimate
from circuitjax.method_table import METHODS, Method, row_of
from circuitjax.models import cost
from circuitjax.models.dictionaries.load import Dictionary, weight_bytes
from circuitjax.models.model import Model
from circuitjax.parts.features import Features, dictionary_settings
from circuitjax.parts.kinds import Parts
from circuitjax.passes import packing
from circuitjax.passes.loop import Driver
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.results.scores import Scores
from circuitjax.tasks.places import sample_texts


@dataclasses.dataclass(frozen=True)
class Scorer(abc.ABC):
    """A method, set to score some parts on some pairs. Only `score` reads the weights."""

    model: Model
    pairs: Pairs
    parts: Parts
    method: Method
    per_example: bool
    batch_size: int | None
    dictionaries: Sequence[Dictionary] = ()

    def __post_init__(self) -> None:  # noqa: B027
        """Refuses what only this method cannot do."""

    @abc.abstractmethod
    def memory(self) -> list[MemoryEstimate]:
        """The memory of each kind of batch in its plan. Refuses what would not fit."""

    @abc.abstractmethod
    def score(self, driver: Driver) -> Scores:
        """Gives its long work to the driver as loops, and makes scores of their last states."""

    @property
    def row_size(self) -> int:
        """How many scores an example has."""
        return self.parts.size

    @property
    def passes(self) -> float:
        """About how many forward and backward passes one example takes, for a forecast.

        By default each part is patched in turn, and its pass runs half the layers.
        """
        return self.parts.size / 2

    def flops(self) -> float:
        """About the arithmetic of scoring: the prefixes once, and each pass over the suffixes."""
        config, suffixes = self.model.config, self.pairs.suffix_lengths
        shared = packing.count_rows([self.pairs.prefix(*each) for each in enumerate(suffixes)])
        flops = (shared + self.passes * sum(suffixes)) * cost.token_flops(config)
        return flops + 3 * sum(suffixes) * weight_bytes(self.dictionaries) / 4

    def settings(self) -> dict[str, Any]:
        """What the scores depend on, besides the model, the task and the metric."""
        own = {"level": self.parts.level, "per_example": self.per_example}
        return self.method.settings() | own | dictionary_settings(self.parts)

    def scores(self, mean_E: np.ndarray, **fields: Any) -> Scores:
        """`Scores` with the fields that all methods fill alike, and with any others."""
        parts = self.parts
        common: dict[str, Any] = {
            "names": parts.whole.names,
            "metric": self.pairs.metric.name,
            "method": self.method.name,
        }
        if isinstance(parts, Features):
            common["dictionaries"] = parts.dictionaries
        if places := self.pairs.places:
            texts = sample_texts(places, self.pairs.examples, self.model.tokenizer)
            common |= {"spans": np.array(places.names), "span_texts": np.array(texts)}
        fields["mean"] = mean_E.astype(np.float32)
        for name, x in fields.items():
            if isinstance(x, np.ndarray) and x.dtype == np.float64:
                fields[name] = x.astype(np.float32)
        return Scores(parts.level, shape=parts.graph.shape, **common | fields)


class MaskScorer(Scorer):
    """A method that runs the model under masks."""

    @property
    def differentiates_masks(self) -> bool:
        return False

    @functools.cached_property
    def patcher(self) -> Patcher:
        return Patcher(
            self.model,
            self.pairs,
            self.parts,
            self.method.ablation,
            self.batch_size,
            together=self.method.is_search,
            gradient=self.differentiates_masks,
            dictionaries=self.dictionaries,
        )

    def memory(self) -> list[MemoryEstimate]:
        return self.patcher.plan.memory


def scorer_for(
    model: Model,
    pairs: Pairs,
    parts: Parts,
    method: Method,
    *,
    per_example: bool,
    batch_size: int | None,
    dictionaries: Sequence[Dictionary] = (),
) -> Any:
    """An instance of the method's own `Scorer`. Refuses what its row says it cannot do."""
    row = row_of(method.name)
    if per_example and not row.scores_examples:
        raise InputError(f"{method.name} has no scores for each example: leave out per_example.")
    if parts.places and not row.scores_places:
        able = ", ".join(name for name, each in METHODS.items() if each.scores_places)
        raise InputError(f"{method.name} has no scores by position or span. These do: {able}.")
    if isinstance(parts, Features) and not row.scores_features:
        able = ", ".join(name for name, each in METHODS.items() if each.scores_features)
        raise InputError(f"{method.name} has no scores of features. These do: {able}.")
    if row.is_local and pairs.metric.name == "kl":
        raise InputError(
            f"{method.name} cannot use the metric kl: it takes the gradient on the clean run, "
            "where KL from the clean run is at its minimum, so every score would be 0. Use the "
            "method secant, or another metric."
        )
    if row.is_search and batch_size:
        raise InputError(f"{method.name} runs all the examples at once: leave out batch_size.")
    kind = pkgutil.resolve_name(f"{__package__}.{row.scorer}")
    return kind(model, pairs, parts, method, per_example, batch_size, dictionaries)
