"""The memory of a pass, from the shapes that the sublayers declare. It reads no weights."""

import dataclasses
import math
from collections.abc import Iterable

from circuitjax.hardware.devices import Hardware, MemoryEstimate
from circuitjax.models import cost
from circuitjax.models.model import Model, hardware_of
from circuitjax.parts.dictionaries import Records
from circuitjax.parts.sites import site_width, token_shape
from circuitjax.parts.sublayers import mlp_of, sublayers


@dataclasses.dataclass(frozen=True)
class Planner:
    """A pass adds up the bytes of what one example holds, and `fit` says how many fit at once."""

    model: Model
    dictionaries: Records = ()

    @property
    def hardware(self) -> Hardware:
        return hardware_of(self.model)

    @property
    def narrow(self) -> int:
        """The bytes of a number in the model's `activation_dtype`."""
        is_narrow = self.model.dtype == "bfloat16" and self.hardware.tuning.bfloat16_activations
        return 2 if is_narrow else 4

    @property
    def weights(self) -> int:
        """The model's and the dictionaries' weights, on each device."""
        config = self.model.config
        own = cost.weight_bytes(config, self.model.dtype, self.hardware.shards)
        for x in self.dictionaries:  # A transcoder has only a shard of its encoder there.
            matrix = 4 * x.size * site_width(config, x.site)
            own += matrix // self.hardware.shards if x.reads else 2 * matrix
        return own

    def recorded(self, tokens: float, sites: Iterable[str]) -> float:
        """These sites of every layer."""
        config = self.model.config
        return 4 * tokens * config.n_layers * sum(math.prod(token_shape(config, x)) for x in sites)

    def past(self, tokens: float) -> float:
        """Every layer's keys, which are float32, and values."""
        numbers = sum(each.past for each in sublayers(self.model.config))
        return (4 + self.narrow) / 2 * tokens * self.model.config.n_layers * numbers

    def backward(self, tokens: float, runs: int) -> float:
        """What a backward pass keeps of every layer, where it looks at that many runs."""
        kept = (each.kept(runs) for each in sublayers(self.model.config))
        return tokens * self.model.config.n_layers * sum(self.narrow * a + 4 * b for a, b in kept)

    def layer(self, tokens: float, keys: int) -> float:
        """One copy of the widest activations of a layer, for tokens that see that many keys."""
        return 4 * tokens * sum(each.work(keys) for each in sublayers(self.model.config))

    def features(self, tokens: float) -> float:
        """One copy of the largest dictionary's features."""
        return 4 * tokens * max((each.size for each in self.dictionaries), default=0)

    def logits(self, tokens: float) -> float:
        return 4 * tokens * self.model.config.vocab_size

    def fit(
        self,
        what: str,
        wanted: float,
        each: float,
        *,
        fixed: float = 0,
        at_once: int = 1,
        asked: int | None = None,
        setting: str = "batch_size",
    ) -> MemoryEstimate:
        """The `asked` batch, or as much of the `wanted` one as fits. Refuses what cannot fit.

        Args:
          what: The kind of batch, for messages.
          wanted: The examples that would fill a device.
          each: The bytes of one example.
          fixed: The bytes of a batch of any size, beside the layer that a loop copies.
          at_once: How many batches are in progress.
          asked: The batch that the user gave as the option named `setting`.
        """
        fixed += 1.4 * cost.layer_bytes(self.model.config, self.hardware.shards)
        wanted *= mlp_of(self.model.config).batch_factor
        estimate = MemoryEstimate(what, int(wanted), self.weights, at_once * fixed, at_once * each)
        return self.hardware.fit(estimate, asked, setting)
