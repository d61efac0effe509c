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
from circuitjax.models import cost
from circuitjax.models.dictionaries.load import Dictionary, weight_bytes
from circuitjax.models.model import Model
from circuitjax.parts.features import dictionary_settings
from circuitjax.parts.kinds import Parts
from circuitjax.passes.loop import Driver
from circuitjax.passes.pairs import Pairs
from circuitjax.passes.patcher import Patcher
from circuitjax.requests.method import METHODS, Method, row_of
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
        shared, own = self.pairs.prefix_rows(), sum(self.pairs.suffix_lengths)
        flops = (shared + self.passes * own) * cost.token_flops(self.model.config)
        return flops + 3 * own * weight_bytes(self.dictionaries) / 4

    def settings(self) -> dict[str, Any]:
        """What the scores depend on, besides the model, the task and the metric."""
        own = {"level": self.parts.level, "per_example": self.per_example}
        return (
            self.method.settings()
            | self.pairs.steering.settings()
            | own
            | dictionary_settings(self.parts)
        )

    def scores(
        self,
        mean: np.ndarray,
        per_example: Any = None,
        names: np.ndarray | None = None,
        metric: str | None = None,
        **details: Any,
    ) -> Scores:
        """The scores of the parts with these `names`, or by default of all of them."""

        def narrow(x: Any) -> Any:
            return x.astype(np.float32) if isinstance(x, np.ndarray) and x.dtype == float else x

        if places := self.pairs.places:
            texts = sample_texts(places, self.pairs.examples, self.model.tokenizer)
            details["span_texts"] = np.array(texts)
        return Scores(
            self.parts.level,
            self.parts.whole.names if names is None else names,
            mean.astype(np.float32),
            narrow(per_example),
            metric or self.pairs.metric.name,
            self.method.name,
            self.parts,
        ).with_details(**{name: narrow(x) for name, x in details.items()})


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
    pairs.check_parts(parts)
    if per_example and not row.scores_examples:
        raise InputError(f"{method.name} has no scores for each example: leave out per_example.")
    if parts.places and not row.scores_places:
        able = ", ".join(name for name, each in METHODS.items() if each.scores_places)
        raise InputError(f"{method.name} has no scores by position or span. These do: {able}.")
    if parts.dictionaries and not row.scores_features:
        able = ", ".join(name for name, each in METHODS.items() if each.scores_features)
        raise InputError(f"{method.name} has no scores of features. These do: {able}.")
    if row.is_local and pairs.metric.is_distance:
        raise InputError(
            f"{method.name} cannot use the metric {pairs.metric.name}: it takes the gradient on "
            "the clean run, where a distance from that run is least, so every score would be "
            "0. Use the method secant, or another metric."
        )
    if row.is_search and batch_size:
        raise InputError(f"{method.name} runs all the examples at once: leave out batch_size.")
    kind = pkgutil.resolve_name(f"{__package__}.{row.scorer}")
    return kind(model, pairs, parts, method, per_example, batch_size, dictionaries)
